"""Attaching files, and the errors about them."""

import numpy as np
import pytest
from playwright.sync_api import expect
from starlette.responses import JSONResponse

from support import pdfs
from support.images import noise, saved
from support.playground import (
    MARKUP,
    ask,
    attached,
    delta,
    ending,
    item,
    last,
    pick,
)
from support.videos import sound_file, video_file


def test_a_refused_file_is_named_and_does_not_fail_later_turns(page, stack):
    ask(page, "Hello")
    pick(page, "broken.png", b"not an image")
    ask(page, "What is this?")
    expect(page.get_by_role("alert")).to_contain_text("broken.png is damaged")
    expect(page.get_by_label("Message")).to_have_value("What is this?")
    page.get_by_role("button", name="Remove broken.png").press("Enter")
    body = ask(page, "Never mind")
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]
    expect(page.locator(".report")).to_have_count(2)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_pasted_dropped_and_picked_files_are_sent_with_the_settings(page, script):
    paste = """async (bytes) => {
        const image = new Blob([new Uint8Array(bytes)], {type: "image/png"});
        await navigator.clipboard.write([new ClipboardItem({"image/png": image})]);
    }"""
    drop = """(bytes) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "clip.MKV"));
        dataTransfer.items.add(new File(["text"], "notes.txt", {type: "text/plain"}));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(paste, list(saved(noise(8, 8))))
    page.get_by_label("Message").press("ControlOrMeta+v")
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 8)
    page.evaluate(drop, list(video_file([noise(16, 16)] * 3, "matroska", "libvpx")))
    expect(page.get_by_role("alert")).to_have_text("notes.txt is not an image, a video, a sound or a PDF.")
    pick(page, "hum.wav", sound_file(np.zeros((1, 8000), np.float32), 8000), "audio/wav")
    page.get_by_label("Model").select_option(index=1)
    page.get_by_label("Max tokens").fill("")
    page.get_by_label("Temperature").fill("0.25")
    video = item(1, modality="video", encoded_tiles=[2], cached_tiles=[1])
    sound = item(2, modality="audio", width=0, height=0, resized=None, encoded_tiles=[], cached_tiles=[0, 1])
    script.replies = [[delta(content="Three."), *ending(item(), video, sound)]]
    body = ask(page, "How many?")
    assert [part["type"] for part in body["messages"][0]["content"]] == ["image_url", "video_url", "audio_url", "text"]
    assert (body["model"], body["temperature"], body.get("max_completion_tokens")) == (MARKUP, 0.25, None)
    keys = ["1 tile encoded", "1 tile encoded", "1 tile cached", "the rest in the prefix cache", "2 tiles cached"]
    assert last(page, "figure li").all_text_contents() == keys
    expect(last(page, "video")).to_have_js_property("videoWidth", 16)
    expect(last(page, "audio")).to_have_js_property("duration", 1)


def test_every_bad_file_is_named_and_its_error_goes_when_it_is_removed(page, stack):
    files = {
        "broken.png": b"not an image",
        "good.png": saved(noise(64, 64, seed=7304)),
        "half.jpg": saved(noise(256, 256), "JPEG")[:9000],  # Its header is whole, so only decoding finds the fault.
        "empty.png": b"",
    }
    for name, data in files.items():
        pick(page, name, data)
    ask(page, "What are these?")
    bad = ["broken.png", "half.jpg", "empty.png"]
    while bad:
        expect(page.locator("#attachments .bad .name")).to_have_text(bad)
        errors = page.get_by_role("alert").text_content()
        assert [line.split()[0] for line in errors.splitlines()] == bad
        assert "messages[" not in errors
        page.get_by_role("button", name=f"Remove {bad.pop(0)}").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    ask(page, "What is this?")
    assert last(page, "figure .name").all_text_contents() == ["good.png"]


def test_an_error_about_the_whole_request_goes_when_a_file_is_removed(page, script):
    script.replies = [JSONResponse({"error": {"message": "Too many images.", "param": "messages"}}, 400)]
    pick(page, "one.png", saved(noise(8, 8)))
    ask(page, "What is this?")
    expect(page.get_by_role("alert")).to_have_text("Too many images.")
    page.get_by_role("button", name="Remove one.png").click()
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize(
    ("focus", "text", "expected"),
    [
        ("#text", "a caption", "See a caption"),
        ("main", "a caption", "See a caption"),
        ("#text", "/home/me/image.png", "See "),  # A file manager adds the path. Chromium names the picture image.png.
    ],
)
def test_a_paste_keeps_both_its_text_and_its_picture(page, script, focus, text, expected):
    copy = """async ([text, bytes]) => navigator.clipboard.write([new ClipboardItem({
        "text/plain": new Blob([text], {type: "text/plain"}),
        "image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"}),
    })])"""
    page.evaluate(copy, [text, list(saved(noise(8, 8)))])
    page.get_by_label("Message").fill("See ")
    page.locator(focus).press("ControlOrMeta+v")
    expect(attached(page)).to_have_text(["image.png"])
    expect(page.get_by_label("Message")).to_have_value(expected)


def test_containers_that_a_browser_does_not_know_are_offered_and_sent(page, script):
    types = {"a.avi": "application/octet-stream", "b.ts": "text/vnd.trolltech.linguist", "c.MTS": "model/vnd.mts"}
    assert {".avi", ".ts", ".mts"} <= set(page.locator("#files").get_attribute("accept").split(","))
    for name, kind in types.items():
        pick(page, name, b"Only the server can read this.", kind)
    script.replies = [[delta(content="Three."), *ending()]]
    assert [part["type"] for part in ask(page, "")["messages"][0]["content"]] == ["video_url"] * 3
    expect(last(page, ".no-preview")).to_have_text([f"No preview of {name}" for name in types])


def test_a_pdf_is_answered_as_its_pages_and_a_locked_one_is_named(page, stack):
    pick(page, "secret.pdf", pdfs.numbered(1, password="x"), "application/pdf")
    pick(page, "report.PDF", pdfs.numbered(2), "")
    ask(page, "What is this?")
    expect(page.get_by_role("alert")).to_contain_text("secret.pdf is locked with a password.")
    page.get_by_role("button", name="Remove secret.pdf").press("Enter")
    body = ask(page, "What is this?")
    assert body["messages"][0]["content"][0]["type"] == "file"
    expect(last(page, "figure .name")).to_have_text(["report.PDF, page 1", "report.PDF, page 2"])
    expect(last(page, "figure .tiles .cell")).to_have_count(32)
    page.get_by_label("Detail").select_option("low")
    pick(page, "brief.pdf", pdfs.numbered(1), "application/pdf")
    ask(page, "And this?")
    expect(last(page, "figure").last).to_contain_text("brief.pdf, page 1")
    expect(last(page, "figure").last).to_contain_text("16 tokens")
