"""In Suggested and the grids, a label goes only to a patch that the user has seen and meant."""

import re

import pytest
import tiny
import viewing
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

ONE, TWO, UNDO = ("1", "Digit1"), ("2", "Digit2"), ("z", "KeyZ")


def labels_by_row(viewer):
    patches = viewer.get("patches", only="labelled", count=200).json()["patches"]
    return {patch["row"]: patch["label"] for patch in patches}


def rows_of(cards):
    return cards.evaluate_all("(all) => all.map((card) => Number(card.dataset.key))")


def test_suggested_labels_only_the_patch_that_was_seen(viewer, tab):
    tab.go_to("Suggested")
    first = tab.suggestion()
    tab("#answers button").first.click()
    second = tab.suggestion()
    tab.page.mouse.down(click_count=2)  # the second half of even a slow double click
    tab.page.mouse.up(click_count=2)
    tab.says("A double click counts once")

    tab.press_at_once(ONE, ONE)
    expect(tab("#toast")).to_contain_text(re.compile("only just appeared|has not loaded"))
    tab.saved("2 labels")
    assert labels_by_row(viewer) == {first: 0, second: 0}

    tab.suggestion()
    tab.press_at_once(UNDO, TWO)
    tab.saved("2 labels")
    assert labels_by_row(viewer) == {first: 0, second: 1}
    tab.press("7")
    tab.says("No class has the key 7")

    skipped = tab.suggestion()
    tab.press("s")
    tab.go_to("Patches")
    tab("#filter").select_option("skipped")
    assert rows_of(tab.cards(1)) == [skipped]


def test_suggested_carries_on_in_a_cut_but_not_without_the_picture(tmp_path, tunnel, visit):
    tiny.write_patches(tmp_path / "patches", classes=("dark",))
    for path in (tmp_path / "patches" / "dark").iterdir():
        path.rename(path.with_name(f"telltale-{path.name}"))
    with viewing.opened(tmp_path / "patches" / "dark") as viewer:
        tab = visit(tunnel.lead_to(viewer.address))
        expect(tab("#slides")).to_be_hidden()
        tab.add_class("tumour")
        rows = [tab.suggestion()]
        assert "telltale" not in tab("#suggested").inner_html()
        expect(tab("#pictures img").nth(1)).not_to_have_js_property("naturalWidth", 0)
        tunnel.cut()
        tab.press("1")
        rows.append(tab.suggestion())
        tab.press("1")
        expect(tab("#pictures img").first).to_have_class("failed")
        tab.press("1")
        tab.says("the picture has not loaded")
        expect(tab("#saved")).to_have_text("2 changes not saved yet")

        tunnel.restore()
        rows.append(tab.suggestion())
        tab.press("1")
        tab.saved("3 labels")
        assert labels_by_row(viewer) == dict.fromkeys(rows, 0)

        tab.go_to("Patches")
        tab.cards(8)
        tab.press("a", "1")
        tab.saved("8 labels")
        tab.go_to("Suggested")
        expect(tab("#no-suggestion")).to_contain_text("Every patch is labelled")


def test_a_grid_keeps_its_place_and_selects_within_one_listing(viewer, tab):
    tab.go_to("Patches")
    cards = tab.cards(60)
    cards.nth(50).click()
    scrolled = tab(".grid:visible").evaluate("(grid) => grid.scrollTop")
    tab.press_at_once(("End", "Numpad1"), ("ArrowDown", "Numpad2"))  # the keypad without Num Lock
    expect(tab("#patches .status")).to_contain_text("1 selected")
    with tab.page.expect_response(re.compile("/api/patches[?]")):
        tab.press_at_once(("2", "Numpad2"))
    tab.saved("1 label")
    assert labels_by_row(viewer) == {50: 1}
    expect(cards.nth(50)).to_contain_text("pink")
    expect(cards.nth(50)).to_be_focused()
    assert tab(".grid:visible").evaluate("(grid) => grid.scrollTop") == scrolled > 0

    cards.nth(49).click()
    tab("#later").evaluate("(button) => { button.click(); button.click(); button.click(); }")
    expect(tab("#range")).to_have_text("61–88 of 88")
    cards.nth(2).click(modifiers=["Shift"])
    expect(tab("#patches .status")).to_contain_text("1 selected")
    cards.nth(5).click(modifiers=["Shift"])
    expect(tab("#patches .status")).to_contain_text("4 selected")

    tab.press("f")
    expect(tab(".grid:visible button")).to_have_count(60)
    tab(".grid:visible button").nth(20).click()
    tab.press("f")
    tab(".grid:visible button").nth(1).click(modifiers=["Shift"])
    expect(tab("#similar .status")).to_contain_text("1 selected")

    tab.go_to("Patches")
    tab("#earlier").evaluate("(button) => { button.click(); button.click(); button.click(); }")
    expect(tab("#range")).to_have_text("1–60 of 88")
    expect(tab("#toast")).to_be_hidden()


def test_misfiled_patches_are_found_and_corrected_once_they_can_be_seen(folders, visit):
    for name in "0.png", "1.png":
        (folders / "dark" / name).rename(folders / "pink" / f"misfiled-{name}")
    with viewing.opened(folders) as viewer:
        tab = visit(viewer.address)
        tab.cards(24)
        tab("#filter").select_option(label="Predicted dark")
        tab.cards(12)
        tab("#filter").select_option(label="Suspected label errors, surest first")
        cards = tab.cards(2)
        expect(cards).to_have_text([re.compile(r"pink\d+% dark\?")] * 2)
        assert all("misfiled" in card.get_attribute("title") for card in cards.all())

        picture = re.compile(f"/api/patches/{rows_of(cards)[0]}/picture")
        tab.page.route(picture, lambda route: route.abort())
        tab.page.reload()
        expect(cards.first.locator("img")).to_have_class("failed")
        expect(cards.last.locator("img")).not_to_have_js_property("naturalWidth", 0)
        tab.press("a", "1")
        tab.says("1 patch whose picture has not loaded")
        tab.page.unroute(picture)
        tab.cards(1)
        tab.press("1")
        expect(tab("#range")).to_have_text("None")
        assert {label for name, label in viewer.labels().items() if "misfiled" in name} == {"dark"}

        tab.press("z")
        tab.says("Undone: Labelled 1 patch dark")
        expect(tab("#toast img")).to_have_count(1)
        tab.cards(1)
