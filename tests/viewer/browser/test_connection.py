"""A connection that drops and comes back loses nothing, and the status is always true."""

import re
import subprocess
import sys
from pathlib import Path

import made_slides
import pytest
import viewing
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


@pytest.fixture
def tab(viewer, tunnel, visit):
    return visit(tunnel.lead_to(viewer.address))


def test_changes_made_in_a_cut_are_saved_in_order(viewer, tunnel, tab):
    tab.label_tiles((64, 64))
    tab.saved("1 label")
    tunnel.cut()
    tab.label_tiles((96, 64))
    tab.press("z", "2")
    tab.label_tiles((192, 64))
    tab.press("b")
    tab.drag((250, 150), (330, 150))
    tab.type_name("pink", "stroma")
    tab.press("Enter")
    expect(tab("#saved")).to_have_text("5 changes not saved yet")
    expect(tab("#alarm")).to_contain_text("No connection")
    expect(tab("#classes")).to_contain_text("stroma")
    tab.shows("#labels", 290, 150, viewer.get("state").json()["classes"][1]["colour"])

    tunnel.restore()
    tab.saved("1 shape")
    expect(tab("#alarm")).to_be_hidden()
    assert {"one.tif@64,64": "purple", "one.tif@192,64": "stroma"}.items() <= viewer.labels().items()
    assert "one.tif@96,64" not in viewer.labels()


def test_a_change_whose_reply_was_lost_is_applied_once(viewer, tunnel, tab):
    tunnel.cut_before_reply(b"POST /api/changes")
    tab.label_tiles((64, 64))
    expect(tab("#saved")).to_have_text("1 change not saved yet")
    assert viewer.labels() == {"one.tif@64,64": "purple"}
    viewer.label("pink", viewer.row(64, 64))  # which a second application would overrule
    tunnel.restore()
    tab.saved("1 label")
    assert viewer.labels() == {"one.tif@64,64": "pink"}
    tab.press("z")
    tab.says("Undone: Labelled 1 patch purple")


def test_a_slide_opened_in_a_cut_comes_alive(viewer, tunnel, tab):
    viewer.label("purple", viewer.row(64, 64))
    viewer.label("pink", viewer.row(192, 64))
    tab.saved("2 labels")
    tunnel.cut()
    with tab.page.expect_event("requestfailed", lambda request: "/slides/1/tiles/" in request.url):
        tab.open_slide(1)
    tab.press("t")
    tab.drag((80, 80))
    tab.says("Not labelled")
    expect(tab("#alarm")).to_be_visible()
    tab.shows("#deep-zoom canvas", 100, 150, None)

    tunnel.restore()
    tab.shows("#deep-zoom canvas", 100, 150, made_slides.COLOURS["a"])
    tab.shows("#heat", 100, 150, viewer.get("state").json()["classes"][0]["colour"])
    expect(tab("#alarm")).to_be_hidden()
    tab.label_tiles((64, 128))
    tab.saved("3 labels")
    assert viewer.labels()["two.tif@64,128"] == "purple"


def test_what_a_closed_or_reloaded_tab_left_is_saved(viewer, tunnel, tab, visit):
    other = visit(tab.page.url)
    tab.label_tiles((64, 64))
    other.label_tiles((64, 96))
    tab.saved("2 labels")
    other.saved("2 labels")
    tunnel.cut()
    tab.label_tiles((96, 64))
    other.label_tiles((96, 96))
    other.page.close()
    address = tab.page.url
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.page.goto("about:blank")

    tunnel.restore()
    tab.page.goto(address)
    tab.saved("4 labels")
    tab.press("z")
    tab.saved("3 labels")
    assert viewer.labels().keys() == {"one.tif@64,64", "one.tif@64,96", "one.tif@96,96"}
    assert tab.page.evaluate("localStorage.length") == 0


def test_a_killed_server_loses_nothing_and_its_old_address_is_explained(slides, tunnel, visit):
    command, folder = [sys.executable, "-m", "viewing", slides], Path(viewing.__file__).parent
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            old = visit(tunnel.lead_to(server.stdout.readline().strip()))
            old.add_class("purple")
            old.label_tiles((64, 64))
            old.saved("1 label")
        finally:
            server.kill()
    old.label_tiles((96, 64))
    with viewing.opened(slides) as viewer:
        address = tunnel.lead_to(viewer.address)
        expect(old("#alarm")).to_contain_text("the changes that wait here are saved")
        expect(old("#saved")).to_have_text("1 change not saved yet")
        visit(address).saved("2 labels")
        old.saved()
        old.page.reload()
        expect(old("body")).to_contain_text("fewpatch view")
        expect(old("body")).not_to_contain_text('"detail"')


def test_a_change_that_is_refused_or_cannot_be_written_is_not_hidden(viewer, tab):
    tab.type_name("pink", "purple")
    tab.press("Enter")
    tab.label_tiles((64, 64))
    expect(tab("#label-count")).to_have_text("1 label")
    expect(tab("#saved")).to_have_text("1 change not saved")
    expect(tab("#alarm")).to_contain_text("already a class named purple")
    expect(tab("#classes")).to_contain_text("pink")
    tab("#alarm button").click()
    tab.saved()

    changes = re.compile("/api/changes")
    tab.page.route(changes, lambda route: route.fulfill(status=500, json={"detail": "The disk is full."}))
    tab.label_tiles((96, 64))
    tab.label_tiles((96, 96))
    expect(tab("#alarm")).to_contain_text("The disk is full.")
    expect(tab("#saved")).to_have_text("2 changes not saved yet")
    tab("#alarm").get_by_text("Drop this change").click()
    tab.page.unroute(changes)
    expect(tab("#label-count")).to_have_text("2 labels")
    expect(tab("#saved")).to_have_text("1 change not saved")
    assert viewer.labels().keys() == {"one.tif@64,64", "one.tif@96,96"}
