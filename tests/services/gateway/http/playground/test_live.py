"""The Camera and Screen buttons, with Chromium's fake devices."""

import base64
import io
import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.gateway import Gateway
from support.playground import MARKUP, ask, card

DELAY = re.compile(r"Delay \d+\.\d\d s")


@pytest.fixture
def sent(page):
    """The events that the page sends."""
    events = []

    def listen(socket):
        socket.on("framesent", lambda text: events.append(json.loads(text)))

    page.on("websocket", listen)
    yield events
    page.remove_listener("websocket", listen)
    page.goto("about:blank")


def share(page, button, question):
    page.get_by_role("button", name=button).click()
    expect(page.locator("#live-video")).to_be_visible()
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")


def count(events, kind):
    return sum(event["type"] == kind for event in events)


def wait_for_frames(page, events, more):
    goal = count(events, "conversation.item.create") + more
    for _ in range(600):
        if count(events, "conversation.item.create") >= goal:
            return
        page.wait_for_timeout(100)
    pytest.fail("The page sends no frames.")


def test_a_question_about_the_camera_repeats_with_its_delay_until_it_is_stopped(page, stack, sent):
    share(page, "Camera", "What is this?")
    expect(page.locator("article .note").nth(4)).to_contain_text(DELAY)
    expect(page.locator("#live-delay")).to_have_text(DELAY)
    expect(page.locator(".question:visible")).to_have_text(["What is this?"])
    [part] = sent[0]["item"]["content"]
    frame = Image.open(io.BytesIO(base64.b64decode(part["image_url"].split(",")[1])))
    assert (part["detail"], frame.width) == ("low", 512)
    assert frame.convert("L").getextrema()[1] > 50  # It is not the black of a video that has not begun.
    assert count(sent, "conversation.item.delete") >= 2
    assert {event["response"]["reasoning"]["effort"] for event in sent if "response" in event} == {"none"}
    page.keyboard.press("Escape")
    wait_for_frames(page, sent, 1)
    asked = count(sent, "response.create")
    wait_for_frames(page, sent, 2)
    assert count(sent, "response.create") == asked

    track = page.evaluate_handle("document.querySelector('#live-video').srcObject.getTracks()[0]")
    page.get_by_role("button", name="Stop sharing").click()
    assert track.evaluate("(track) => track.readyState") == "ended"
    expect(page.get_by_label("Detail")).to_have_value("auto")
    assert len(ask(page, "Hello")["messages"]) == 1
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_screen_is_asked_about_once_with_a_key_that_a_subprotocol_cannot_hold(page, tiny_stack, sent):
    key = "a/b+c=(%41)"
    with Gateway(tiny_stack, "--api-key", key) as gateway:
        page.goto(gateway.root)
        page.get_by_role("textbox", name="API key").fill(key)
        page.keyboard.press("Enter")
        page.get_by_label("Max tokens").fill("4")
        page.get_by_role("button", name="Screen").click()
        page.get_by_label("Repeat the question").uncheck()
        page.get_by_label("Message").fill("What is this?")
        page.keyboard.press("Enter")
        expect(page.locator("article .note")).to_contain_text(DELAY)
        wait_for_frames(page, sent, 2)
        assert count(sent, "response.create") == 1
        page.get_by_role("button", name="Screen").click()
        expect(page.locator("#live")).to_be_hidden()


def test_a_lost_connection_is_opened_again_and_a_refusal_ends_the_question(page, stack, sent):
    remember = """() => {
        const send = WebSocket.prototype.send;
        WebSocket.prototype.send = function (text) { window.socket = this; send.call(this, text); };
    }"""
    page.evaluate(remember)
    share(page, "Camera", MARKUP)
    expect(page.locator("article .note").first).to_contain_text(DELAY)
    expect(page.locator(".question").first).to_have_text(MARKUP)
    page.evaluate("socket.close()")
    expect(page.get_by_role("status")).to_have_text("The connection was lost. Connecting again.")
    expect(page.locator("#live-delay")).to_have_text(DELAY)
    page.get_by_label("Temperature").fill("1e9")
    expect(page.locator("article .note").last).to_contain_text("temperature")
    asked = count(sent, "response.create")
    wait_for_frames(page, sent, 2)
    assert count(sent, "response.create") == asked


def test_what_stops_sharing_is_explained(page, script):
    camera = page.get_by_role("button", name="Camera")
    camera.click()
    expect(page.get_by_role("alert")).to_contain_text("must pass WebSockets")
    expect(camera).to_have_attribute("aria-pressed", "false")
    deny = "() => { navigator.mediaDevices.getUserMedia = () => Promise.reject({name: 'NotAllowedError'}); }"
    page.evaluate(deny)
    camera.click()
    expect(page.get_by_role("alert")).to_contain_text("permission was not given")
    script.cards = [card(modalities=())]
    page.reload()
    expect(page.locator("#camera")).to_be_hidden()
    expect(page.locator("#screen")).to_be_hidden()
