"""The page in a narrow window, after a reload, and on the way from a patch to its slide."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

COVERED = """(controls) => controls.filter((control) => {
    const {left, right, top, height} = control.getBoundingClientRect();
    return [left + 3, right - 3].some((x) => !control.contains(document.elementFromPoint(x, top + height / 2)));
}).map((control) => control.outerHTML)"""


def test_at_960_px_every_control_can_be_reached_and_the_patch_is_large(viewer, tab):
    tab.page.set_viewport_size({"width": 960, "height": 720})
    tab.type_name("pink", "purple")  # which is refused, and so the status is long and the banner is up
    tab.press("Enter")
    expect(tab("#alarm")).to_be_visible()
    for name in "Slide", "Patches", "Suggested":
        tab.go_to(name)
        if name == "Patches":
            tab.cards(60)
        if name == "Suggested":
            tab.suggestion()
        assert tab(":is(button, select, input):visible:not(.grid *)").evaluate_all(COVERED) == []
    assert tab("#context i").bounding_box()["width"] > 120


def test_a_patch_is_marked_on_its_slide_and_a_reload_keeps_tab_slide_and_view(viewer, tab):
    tab.go_to("Patches")
    tab("#later").click()
    tab("#patches").get_by_title("two.tif@256,128").click()
    tab("#patches").get_by_text("Show on slide").click()
    expect(tab("#slides button").last).to_have_attribute("aria-pressed", "true")
    expect(tab("#mark")).to_be_visible()
    mark = tab("#mark").bounding_box()

    tab.go_to("Patches")
    tab.page.reload()
    expect(tab("#range")).to_have_text("61–88 of 88")
    expect(tab("#patches")).to_be_visible()
    tab.go_to("Slide")
    tab.press("t")
    tab.page.mouse.move(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    expect(tab("#cursor")).to_be_visible()
    assert tab("#cursor").bounding_box() == pytest.approx(mark, abs=2)
    tab.page.mouse.down()
    tab.page.mouse.up()
    tab.saved("1 label")
    assert viewer.labels() == {"two.tif@256,128": "purple"}

    with tab.page.expect_request(lambda request: "/fine?x=0&y=0" in request.url):  # once the view has come to rest
        tab("#zoom-out").click()
        tab("#zoom-out").click()
    tab.press("f")
    tab.page.mouse.move(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    tab.page.mouse.down()
    tab.page.mouse.up()
    tab.page.reload()
    expect(tab("#query-name")).to_have_text("two.tif@256,128")
