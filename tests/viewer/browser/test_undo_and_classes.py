"""Undo acts only on what is on show, and says what it did. Classes are renamed, merged and deleted."""

import pytest
from browsing import MARKUP
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_undo_shows_where_it_acts_and_takes_one_step(viewer, tab):
    tab.label_tiles((64, 64))
    tab.label_tiles((96, 128))
    viewer.label("pink", viewer.row(192, 64))  # as another browser tab would
    tab.saved("3 labels")
    for leave in lambda: tab.open_slide(1), lambda: tab.go_to("Patches"):
        leave()
        tab.press("z")
        tab.says("That change was made here")
        expect(tab("#slides button").first).to_have_attribute("aria-pressed", "true")
        expect(tab("#mark")).to_be_visible()
        tab.saved("3 labels")
    mark = tab("#mark").bounding_box()
    assert (mark["x"], mark["y"]) == pytest.approx(tab.on_screen(96, 128), abs=2)

    tab("#undo").dblclick()
    tab.says("Undone: Labelled 1 patch purple on one")
    tab.saved("2 labels")
    assert viewer.labels() == {"one.tif@64,64": "purple", "one.tif@192,64": "pink"}
    tab.press("z", "z")
    tab.saved("1 label")
    expect(tab("#undo")).to_be_disabled()
    tab("#redo").dblclick()
    tab.says("Redone: Labelled 1 patch purple on one")
    tab.saved("2 labels")
    tab.press("Control+Shift+z")
    tab.saved("3 labels")

    tab.press("e")
    tab.drag((340, 170), (340, -15))  # where there is nothing to erase, and off the slide
    tab.saved()
    tab.press("z")
    tab.saved("2 labels")


def test_classes_are_renamed_merged_and_deleted_and_each_can_be_undone(viewer, tab):
    names = tab("#classes .choose span")
    tab.label_tiles((64, 64))
    tab.add_class("other")
    tab.label_tiles((192, 64))
    tab.type_name("purple", "dropped")
    tab.press("Escape")
    tab.type_name("purple", MARKUP)
    viewer.change("rename", target=1, name="stroma")  # news must not close the box
    expect(names).to_have_text(["purple", "stroma", "other"])
    tab("#data-name").click()
    tab.saved()
    assert viewer.labels()["one.tif@64,64"] == MARKUP
    tab.press("z")
    tab.says(f"Undone: Renamed purple to {MARKUP}")
    tab.saved("2 labels")
    expect(names).to_have_text(["purple", "stroma", "other"])
    tab.press("y")

    tab.page.get_by_label(f"Merge or delete {MARKUP}").click()
    assert tab("img[src=x]").count() == 0
    tab("#merge-into").select_option(label="other")
    tab("#merge").click()
    expect(names).to_have_text(["stroma", "other"])
    assert set(viewer.labels().values()) == {"other"}
    tab.press("1")
    tab.label_tiles((224, 64))
    tab.saved("3 labels")
    assert viewer.labels()["one.tif@224,64"] == "stroma"

    tab.page.get_by_label("Merge or delete stroma").click()
    tab("#delete").click()
    tab.saved("2 labels")
    tab.label_tiles((256, 64))
    tab.says("Choose a class first")
    tab.press("z")
    tab.says("Undone: Deleted the class stroma")
    tab.saved("3 labels")
