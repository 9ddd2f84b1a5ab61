"""Painting on a slide, and what is drawn and said of it."""

import re

import made_maps
import made_slides
import numpy as np
import pytest
import shapely
import viewing
from browsing import MARKUP
from playwright.sync_api import expect

from fewpatch.model.model import load_model
from fewpatch.viewer.learning.screen import BOX_OVER_TISSUE

pytestmark = pytest.mark.slow


def class_colours(viewer):
    return [each["colour"] for each in viewer.get("state").json()["classes"]]


def drawn_shapes(viewer):
    shapes = viewer.get("slides/0/shapes").json()["shapes"]
    return [shapely.Polygon(np.reshape(ring, (-1, 2))) for shape in shapes for ring in shape["rings"]]


def set_width(tab, text):
    tab("#brush").fill("0")
    while tab("#brush-size").inner_text() != text:
        assert tab("#brush").input_value() != tab("#brush").get_attribute("max")
        tab.press("]")


def test_from_strokes_to_outlines_areas_and_a_model(tmp_path, visit):
    made_maps.write_slide(tmp_path / "slides" / "one.tif")
    with viewing.opened(tmp_path / "slides", size_px=made_maps.SIDE) as viewer:
        tab = visit(viewer.address)
        tab.add_class(MARKUP)
        set_width(tab, "20 µm")
        tab.drag((295, 112), (345, 112))
        tab.add_class("stroma")
        tab.drag((60, 60), (240, 60), (240, 170), (390, 170), (390, 260), (60, 260))
        tab.saved("2 shapes")
        viewer.settle()
        tumour, stroma = class_colours(viewer)
        expect(tab("#source")).to_have_text(viewer.get("state").json()["map"]["text"])
        expect(tab("#grain")).to_have_text("Fine map of this view.")
        tab.shows("#heat", 300, 112, tumour)
        tab.shows("#heat", 300, 68, stroma)  # in the same tile
        tab.shows("#heat", 8, 8, None)

        mm2 = viewer.get("slides/0/areas").json()["mm2"]
        assert mm2[0] == pytest.approx(made_maps.mm2(made_maps.LESION), rel=0.3)
        expect(tab(".area").first).to_contain_text(f"{MARKUP}{mm2[0]:.3g} mm²")
        tab("#layer").select_option("uncertainty")
        expect(tab("#ramp")).to_contain_text("Toss-up")
        tab.press("h")
        tab.shows("#heat", 300, 112, None)
        assert tab("img[src=x]").count() == 0

        tab("#save").click()
        path, command = tab("#result code").first.inner_text(), tab("#result code").last.inner_text()
        assert set(load_model(path).classes) == {MARKUP, "stroma"} and command.startswith("fewpatch predict")
        tab.press("Escape")
        tab("#export").click()
        expect(tab("#result h1")).to_contain_text("2 shapes exported")
        tab.press("Escape", "z")
        expect(tab("#areas")).to_be_hidden()


def test_the_fine_map_follows_the_view_once_it_is_narrow_enough(viewer, visit):
    viewer.paint("purple", [(100, 80), (100, 230)], 15)
    viewer.paint("pink", [(220, 130), (360, 130)], 15)
    viewer.session.screen.fine_tiles = 100 // BOX_OVER_TISSUE  # the slide is 14 by 10
    tab = visit(viewer.address)
    expect(tab("#grain")).to_contain_text("Zoom in on tissue for the fine map")
    tab("#zoom-in").click()
    expect(tab("#grain")).to_have_text("Fine map of this view.")
    tab("#zoom-fit").click()
    expect(tab("#grain")).to_contain_text("Zoom in on tissue for the fine map")


def test_an_accuracy_that_is_only_an_upper_bound_is_shown_as_a_range(viewer, tab):
    for name, x in ("purple", 64), ("pink", 192):
        for y in 64, 96, 128:
            viewer.label(name, viewer.row(x, y))
    expect(tab("#accuracy .figure")).to_have_text(re.compile(r"^\d+% to 100%$"))
    for name, x in ("purple", 64), ("pink", 192):
        viewer.label(name, viewer.row(x, 64, slide=1))
    expect(tab("#accuracy .figure")).to_contain_text("100% balanced")


def test_a_stroke_is_as_wide_as_its_cursor_says_and_is_drawn_at_once(viewer, tab):
    purple = class_colours(viewer)[0]
    tab.press("b")
    set_width(tab, "20 µm")
    tab.drag((200, 120), (320, 120), release=False)
    px_in_20_um = tab.on_screen(40, 0)[0] - tab.on_screen(0, 0)[0]
    assert tab("#cursor").bounding_box()["width"] == pytest.approx(px_in_20_um, abs=1)
    microns = int(tab("#scale span").inner_text().removesuffix(" µm"))
    assert tab("#scale i").bounding_box()["width"] == pytest.approx(px_in_20_um * microns / 20, abs=1)
    tab.shows("#labels", 260, 135, purple)
    tab.shows("#labels", 260, 145, None)
    tab.press("2", "]", "v")  # a stroke keeps the class and width that it began with
    tab.page.mouse.up()
    tab.saved("1 shape")
    assert drawn_shapes(viewer)[0].bounds == pytest.approx((180, 100, 340, 140), abs=1)

    tab.press("e", "[")
    tab.drag((260, 80), (260, 160))
    tab.saved()
    assert not shapely.intersects_xy(drawn_shapes(viewer), 260, 120).any()
    tab.page.reload()
    tab.shows("#labels", 210, 120, purple)
    tab.shows("#labels", 260, 120, None)
    tab.press("z")
    tab.shows("#labels", 260, 120, purple)


def test_a_pinch_a_moved_slide_and_a_cancelled_stroke_leave_no_label(viewer, tab):
    devtools = tab.page.context.new_cdp_session(tab.page)

    def touch(kind, *points):
        fingers = [{"x": x, "y": y, "id": i} for i, (x, y) in enumerate(points)]
        devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})

    tab.press("b")
    touch("touchStart", tab.on_screen(80, 80))
    touch("touchEnd")
    tab.saved("1 shape")
    tab.drag((200, 120), (320, 120), release=False)
    tab.press("Escape")
    tab.page.mouse.up()

    (x, y), scale = tab.on_screen(224, 128), tab("#scale").evaluate("(bar) => bar.innerHTML")
    for tool in "bt":
        tab.press(tool)
        touch("touchStart", (x, y))
        touch("touchStart", (x, y), (x + 40, y))
        touch("touchMove", (x - 20, y), (x + 60, y))
        touch("touchEnd")
    tab.until(lambda: tab("#scale").evaluate("(bar) => bar.innerHTML") != scale)
    tab.page.keyboard.down("Shift")
    tab.drag((200, 120), (320, 120))
    tab.saved("1 shape")
    tab.page.keyboard.up("Shift")
    tab.press("z")
    tab.saved("0 labels")


def test_the_page_says_whose_map_is_on_show_and_tells_slides_apart(tmp_path, model, visit):
    for seed, case in enumerate(["case-1", "case-2"]):
        made_slides.write_slide(tmp_path / "slides" / case / "HE.svs", made_slides.picture(seed=seed))
    with viewing.opened(tmp_path / "slides", model=model) as viewer:
        tab = visit(viewer.address)
        expect(tab("#slides b")).to_have_text([re.compile("case-1"), re.compile("case-2")])
        before = viewer.get("state").json()["map"]["text"]
        expect(tab("#source")).to_have_text(before)
        tab.add_class("new")
        tab.label_tiles((64, 64), (96, 64))
        tab.saved("2 labels")
        expect(tab("#source")).not_to_have_text(before)
        tab.shows("#heat", 80, 80, class_colours(viewer)[-1])
        tab("#from-model").check()
        expect(tab("#source")).to_contain_text("without your corrections")
        tab.shows("#heat", 80, 80, class_colours(viewer)[load_model(model).classes.index("tumour")])
