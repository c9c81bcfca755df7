import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from support.needs import need
from support.playground import Script


@pytest.fixture(scope="package")
def tab():
    """One browser tab for all the tests, since each new tab starts a process."""
    need(chromium := shutil.which("chromium"), "chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        fake_camera = ["--use-fake-device-for-media-stream=fps=5", "--use-fake-ui-for-media-stream"]
        arguments = ["--disable-gpu", "--disable-quic", *fake_camera]
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def page(tab):
    """Fails its test on an exception in a script, or on anything that the page's policy blocks."""
    faults = []
    listeners = {
        "pageerror": faults.append,
        "console": lambda message: "Content Security" in message.text and faults.append(message.text),
    }
    tab.set_viewport_size({"width": 1280, "height": 720})
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults


@pytest.fixture
def script(page):
    """A server for each test, since a request that one test leaves open would take or count as the next one's."""
    with closing(Script()) as script:
        page.goto(script.root)
        expect(page.get_by_label("Model")).to_have_value("base")
        yield script


@pytest.fixture
def stack(tiny_stack, page):
    page.goto(tiny_stack.root)
    expect(page.get_by_label("Model")).to_have_value(tiny_stack.model)
    page.get_by_label("Max tokens").fill("8")
    return tiny_stack
