"""The whole loop in headless Chromium."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import viewing
from playwright.sync_api import expect, sync_playwright

from fewpatch.commands.load import load
from fewpatch.model.model import load_model

MARKUP = "<img src=x onerror=alert(1)>"
WIDTH, HEIGHT = 448, 320  # of the generated slides

expect.set_options(timeout=30_000)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tab(browser):
    """Opens an address. No page may raise an error, break its policy, or ask another server for anything."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 720}), []

    def open_tab(address):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(address.split("?")[0]) or faults.append(request.url))
        page.goto(address)
        expect(page.locator("#saved")).to_have_text("All saved")
        return page

    yield open_tab
    context.close()
    assert faults == []


@pytest.fixture
def server(slides):
    """`view` in a process of its own, and the address that it printed."""
    command = [sys.executable, "-m", "viewing", slides]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[1] / "support", stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def add_class(page, name):
    page.get_by_label("New class").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#classes").get_by_title(name, exact=True)).to_be_visible()
    expect(page.get_by_label("New class")).not_to_be_focused()


def on_screen(page, x, y):
    """Where the middle of the tile at level-0 (x, y) is, with the slide fitted to the view."""
    expect(page.locator("#overlay[data-predicted]")).to_be_visible()
    box = page.locator("#overlay").bounding_box()
    scale = min(box["width"] / WIDTH, box["height"] / HEIGHT)
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    return middle[0] + scale * (x + 16 - WIDTH / 2), middle[1] + scale * (y + 16 - HEIGHT / 2)


def overlay_colour(page, x, y):
    script = """([x, y]) => {
        const canvas = document.querySelector("#overlay"), box = canvas.getBoundingClientRect();
        return [...canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data];
    }"""
    return page.evaluate(script, on_screen(page, x, y))


def count(page, labels):
    expect(page.locator("#label-count")).to_have_text(re.compile(f"^{labels} label"))
    expect(page.locator("#saved")).to_have_text("All saved")


def answer(page, key):
    current = page.locator("#current")
    expect(current).to_be_visible()
    row = current.get_attribute("data-row")
    expect(page.locator("#context img")).to_have_js_property("complete", True)
    page.keyboard.press(key)
    expect(current).not_to_have_attribute("data-row", row)
    return row


def test_from_unlabelled_slides_to_a_model(slides, tab):
    with viewing.opened(slides) as viewer:
        page = tab(viewer.address)
        add_class(page, MARKUP)
        page.mouse.click(*on_screen(page, 64, 64))
        count(page, 1)
        add_class(page, "pink")
        page.mouse.move(*on_screen(page, 192, 96))
        page.mouse.down()
        page.mouse.move(*on_screen(page, 288, 96))
        page.mouse.up()
        count(page, 5)
        assert viewer.labels() == {"one.tif@64,64": MARKUP} | {f"one.tif@{x},96": "pink" for x in range(192, 289, 32)}
        assert page.locator("#classes img").count() == 0

        expect(page.locator("#overlay")).not_to_have_attribute("data-predicted", "0")
        assert overlay_colour(page, 64, 192)[:3] == pytest.approx([213, 94, 0], abs=6)
        assert overlay_colour(page, 352, 160)[:3] == pytest.approx([0, 114, 178], abs=6)
        assert overlay_colour(page, 352, 256)[3] == 0
        microns = int(page.inner_text("#scale span").removesuffix(" µm"))
        tile_px = on_screen(page, 32, 0)[0] - on_screen(page, 0, 0)[0]
        assert page.locator("#scale i").bounding_box()["width"] == pytest.approx(tile_px * microns / 16, abs=1)
        page.select_option("#layer", "uncertainty")
        expect(page.locator("#ramp")).to_contain_text("Toss-up")

        page.keyboard.press("e")
        page.mouse.click(*on_screen(page, 192, 96))
        count(page, 4)
        page.keyboard.press("z")
        count(page, 5)

        page.locator("#slides").get_by_title("two").click()
        page.keyboard.press("f")
        page.mouse.click(*on_screen(page, 64, 128))
        expect(page.locator("#query-name")).to_have_text("two.tif@64,128")
        page.check("#only-unlabelled")
        expect(page.locator("#similar .grid b")).to_have_count(0)
        cards = page.locator("#similar .grid button")
        cards.nth(0).click()
        cards.nth(5).click(modifiers=["Shift"])
        page.keyboard.press("1")
        count(page, 11)
        expect(page.locator("#accuracy")).to_contain_text("Suggested patches are harder than average")

        page.get_by_role("button", name="Suggested").click()
        answer(page, "s")
        row = answer(page, "2")
        count(page, 12)
        page.keyboard.press("z")
        count(page, 11)
        expect(page.locator("#current")).to_have_attribute("data-row", row)

        page.get_by_label(f"Rename {MARKUP}").click()
        page.get_by_label("New name").fill("purple 1")
        page.keyboard.press("Enter")
        expect(page.locator("#answers")).to_contain_text("purple 1")
        page.click("#save")
        assert load_model(page.locator("#result code").first.inner_text()).classes == ("purple 1", "pink")
        page.get_by_role("button", name="Done").click()
        page.click("#export")
        expect(page.locator("#result h1")).to_have_text("11 labels exported")
        assert len(load(page.locator("#result code").first.inner_text(), size_px=32)) == 11


def test_a_stroke_keeps_its_class_and_a_failed_one_is_not_hidden(slides, tab):
    with viewing.opened(slides) as viewer:
        page = tab(viewer.address)
        add_class(page, "purple")
        page.mouse.move(*on_screen(page, 64, 64))
        page.mouse.down()
        page.keyboard.press("v")
        page.mouse.up()
        count(page, 1)
        page.keyboard.press("b")
        page.route(re.compile("/api/actions"), lambda route: route.abort(), times=1)
        page.mouse.click(*on_screen(page, 96, 96))
        expect(page.locator("#saved")).to_have_text("Not saved")
        page.mouse.click(*on_screen(page, 96, 160))
        count(page, 2)
        expect(page.locator("#alarm")).to_contain_text("Not saved: 1 earlier change")
        page.click("#alarm")
        expect(page.locator("#alarm")).to_be_hidden()


def test_a_patch_folder_opens_on_suggestions(tmp_path, tab):
    folder = tiny.write_patches(tmp_path / "patches")[0] / "dark"
    with viewing.opened(folder) as viewer:
        page = tab(viewer.address)
        expect(page.locator("#slides")).to_be_hidden()
        add_class(page, "dark")
        row = answer(page, "1")
        assert viewer.labels() == {f"{row}.png": "dark"}
        page.get_by_role("button", name="Patches").click()
        expect(page.locator("#range")).to_have_text("1–8 of 8")
        page.keyboard.press("a")
        page.keyboard.press("1")
        count(page, 8)
        page.get_by_role("button", name="Suggested").click()
        expect(page.locator("#no-suggestion")).to_contain_text("Every patch is labelled")


def test_two_tabs_and_a_killed_server_lose_no_saved_label(slides, server, tab):
    process, address = server
    first, second = tab(address), tab(address)
    add_class(first, "purple")
    add_class(second, "pink")
    for x in 64, 96:
        first.mouse.click(*on_screen(first, x, 64))
        second.mouse.click(*on_screen(second, x + 128, 64))
    count(first, 4)
    first.reload()
    count(first, 4)
    first.keyboard.press("z")  # its own last action, not the other tab's
    count(second, 3)
    process.kill()
    process.wait()
    second.mouse.click(*on_screen(second, 288, 64))
    expect(second.locator("#saved")).to_have_text("Not saved")
    expect(second.locator("#alarm")).to_contain_text("The viewer has stopped")
    expect(second.locator("#label-count")).to_have_text("3 labels")
    with viewing.opened(slides) as viewer:
        assert viewer.labels() == {"one.tif@64,64": "purple", "one.tif@192,64": "pink", "one.tif@224,64": "pink"}


@pytest.mark.skipif(os.name == "nt", reason="Ctrl-C cannot be sent to one process")
def test_ctrl_c_stops_it_cleanly(server):
    process, _ = server
    process.send_signal(signal.SIGINT)
    assert "Your labels are kept in" in process.communicate(timeout=30)[0] and process.returncode == 0
