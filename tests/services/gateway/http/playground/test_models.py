"""How the page follows the server's model cards."""

import pytest
from playwright.sync_api import expect

from support.playground import MARKUP, ask, attached, card, delta, ending, last, pick
from support.sounds import babble

ANSWER = [delta(content="Yes."), *ending()]


def test_a_model_whose_generation_config_does_not_sample_is_greedy(page, stack):
    assert ask(page, "Hello")["temperature"] == 0
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0")
    page.get_by_label("Temperature").fill("0.5")
    assert ask(page, "Hello")["temperature"] == 0.5


def test_video_and_sound_are_refused_before_the_upload_if_the_model_takes_neither(page, stack):
    expect(page.locator("#invitation")).to_have_text("Drop, paste or attach an image or a PDF")
    for name, kind, noun in [("hum.wav", "audio/wav", "a sound"), ("clip.mp4", "video/mp4", "a video")]:
        pick(page, name, b"It is never read.", kind)
        expect(page.get_by_role("alert")).to_have_text(f"{name} is {noun}, which this model does not take.")
    expect(attached(page)).to_have_count(0)


@pytest.mark.parametrize(
    ("modalities", "invitation", "types"),
    [
        (["image"], "Drop, paste or attach an image or a PDF", ["image/*", "application/pdf"]),
        (["audio"], "Drop, paste or attach a sound", ["audio/*"]),
        (
            None,
            "Drop, paste or attach an image, a video, a sound or a PDF",
            ["image/*", "video/*", "audio/*", "application/pdf"],
        ),
        ([], "This model takes text only", []),
    ],
)
def test_the_page_offers_only_the_media_that_the_model_takes(page, script, modalities, invitation, types):
    script.cards = [card(modalities=modalities)]
    page.reload()
    expect(page.locator("#invitation")).to_have_text(invitation)
    assert [kind for kind in page.locator("#files").get_attribute("accept").split(",") if "/" in kind] == types
    expect(page.locator("#attach")).to_be_visible(visible=bool(types))
    expect(page.locator("#corner-hint")).to_be_visible(visible="image/*" in types)
    expect(page.get_by_label("Detail")).to_be_visible(visible="image/*" in types)


def test_sending_goes_on_after_the_server_returns_under_another_name(page, script):
    script.replies = [ANSWER] * 3
    page.get_by_label("Model").select_option(index=1)
    script.cards = [card("other"), card(MARKUP)]
    assert ask(page, "The selected model is still there")["model"] == MARKUP
    script.cards = [card("renamed", do_sample=True)]
    body = ask(page, "Now it is gone")
    assert (body["model"], len(body["messages"]), body.get("temperature")) == ("renamed", 3, None)
    expect(page.get_by_label("Model")).to_have_value("renamed")
    expect(last(page, ".note")).to_have_text(f"The server no longer has {MARKUP}, so renamed answered.")
    ask(page, "And again")
    expect(last(page, ".note")).to_be_hidden()


def test_files_that_the_new_model_does_not_take_are_named_and_not_uploaded(page, script):
    script.replies = [ANSWER]
    pick(page, "earlier.wav", babble(1).wav, "audio/wav")
    ask(page, "First")
    pick(page, "draft.wav", babble(1).wav, "audio/wav")
    expect(attached(page)).to_have_count(1)
    script.cards = [card("deaf", modalities=["image"])]
    page.keyboard.press("Enter")
    for text in ("earlier.wav is a sound, which this model does not take.", "Begin a new chat", "draft.wav is a sound"):
        expect(page.get_by_role("alert")).to_contain_text(text)
    assert len(script.bodies) == 1

    script.cards = [card()]
    pick(page, "later.wav", babble(1).wav, "audio/wav")
    expect(attached(page)).to_have_text(["draft.wav", "later.wav"])
