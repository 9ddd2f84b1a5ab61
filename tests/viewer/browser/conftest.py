"""The page in headless Chromium, on a real server."""

import os
import shutil

import browsing
import pytest
import tiny
import viewing
from playwright.sync_api import sync_playwright
from tunnel import Tunnel


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, since Playwright keeps an event loop running in the main thread."""
    program = shutil.which("chromium")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens an address. No page may raise an error, break its policy, or ask another server for anything."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 720}), []
    context.set_default_timeout(1000 * browsing.TIMEOUT_S)

    def open_tab(address, wait=True):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(address.split("?")[0]) or faults.append(request.url))
        page.goto(address)
        tab = browsing.Tab(page)
        if wait:
            tab.saved()
        return tab

    yield open_tab
    context.close()
    assert faults == []


@pytest.fixture
def viewer(slides):
    """A viewer of the two slides, with the classes purple and pink and no labels."""
    with viewing.opened(slides) as viewer:
        for name in "purple", "pink":
            viewer.change("add", name=name)
        yield viewer


@pytest.fixture
def tab(viewer, visit):
    return visit(viewer.address)


@pytest.fixture
def tunnel():
    with Tunnel() as tunnel:
        yield tunnel


@pytest.fixture
def folders(tmp_path):
    """Class folders of 12 dark and 12 pink patches."""
    return tiny.write_patches(tmp_path / "patches", per_class=12, classes=("dark", "pink"))[0]
