"""What `predict` writes of its map, on generated slides whose shapes are known."""

import json
import shutil

import made_maps as made
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import viewing
from command_line import run, succeed
from made_maps import COLOURS, LESION, SIDE, TISSUE, dice, disc, mm2, read_regions
from made_models import random_model
from PIL import Image

from fewpatch.commands.inspect import inspect
from fewpatch.commands.predict import predict
from fewpatch.errors import InputError
from fewpatch.maps import overlays
from fewpatch.maps.scan_files import read_scan
from fewpatch.maps.verdict.lesions import read_lesions
from fewpatch.model.model import load_model

LEFT, RIGHT = shapely.box(48, 48, 176, 272), shapely.box(240, 48, 400, 176)


@pytest.fixture
def slide(tmp_path):
    return made.write_slide(tmp_path / "slides" / "one.tif")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def near(area_mm2):
    return pytest.approx(area_mm2, abs=1e-6)


def save(path, size, seed=0, **shapes):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(made.paint(size, seed, **shapes)).save(path)
    return path


def has_colour(path, colour):
    with Image.open(path) as image:
        return (np.asarray(image.convert("RGB")) == colour).all(-1)


@pytest.mark.parametrize("mpp", [0.5, 0.37])
def test_every_file_tells_of_one_map(fine_model, slide, out, monkeypatch, mpp):
    monkeypatch.setattr(overlays, "REGION_BLOCK_TOKENS", 7)
    shapes = {"stroma": disc(300, 200, 500), "tumour": disc(420, 110, 170) | disc(200, 250, 90)}
    row = predict(fine_model, made.write_slide(slide, (459, 331), mpp, **shapes), out).table.iloc[0]
    regions, scan = read_regions(out / "one"), read_scan(out / "one")
    levels, lesions = (
        tifffile.imread(out / "one" / "probabilities.ome.tif"),
        read_lesions(out / "one", scan, "tumour", 0.5, True),
    )
    for number, name in enumerate(("stroma", "tumour")):
        area = row[f"area_mm2_{name}"]
        assert mm2(regions[name], mpp) == pytest.approx(area, rel=0.01)
        assert scan.map.measure_mm2(levels[number] > 127) == near(area)
    assert shapely.union_all(lesions.shapes).equals(regions["tumour"]) and len(lesions.table) == 2
    assert (lesions.features["lesion_area_mm2"], lesions.features["lesion_share"]) == near(
        (row["area_mm2_tumour"], row["share_tumour"])
    )
    assert (
        row["share_stroma"] + row["share_tumour"],
        row["area_mm2_stroma"] + row["area_mm2_tumour"],
    ) == pytest.approx((1, row["tissue_mm2"]), abs=2e-6)
    assert (regions["stroma"] | regions["tumour"]).bounds[1:] == (0, 459, 331)


def test_a_speck_too_small_for_any_tile_is_mapped(slide, out):
    speck = shapely.box(192, 96, 208, 128)
    row = predict(random_model(side=160), made.write_slide(slide, stroma=speck), out).table.iloc[0]
    assert (row["tiles"], row["tissue_mm2"]) == (0, near(mm2(speck)))
    for on_map in True, False:
        features = read_lesions(out / "one", read_scan(out / "one"), "a", 0.5, on_map).features
        assert np.isfinite(list(features.values())).all()


def test_a_large_picture_is_not_judged_by_its_centre(fine_model, tmp_path, out):
    whole, centre = shapely.box(0, 0, 11 * SIDE, 11 * SIDE), shapely.box(5 * SIDE, 5 * SIDE, 6 * SIDE, 6 * SIDE)
    path = save(tmp_path / "region.png", (11 * SIDE, 11 * SIDE), tumour=whole, stroma=centre)
    row = predict(fine_model, path, out, mpp=0.5).table.iloc[0]
    assert (row["tiles"], row["tissue_mm2"]) == (121, near(mm2(whole)))
    assert row["area_mm2_tumour"] / row["tissue_mm2"] == pytest.approx(120 / 121, abs=0.003)
    assert dice(read_regions(out / "region")["stroma"], centre) > 0.8


def test_a_core_saved_as_a_picture_is_measured(fine_model, tmp_path, out):
    core = disc(200, 190, 340)
    lesion = core & shapely.box(0, 0, 400, 144)
    path = save(tmp_path / "cores" / "A1.png", (400, 390), stroma=core, tumour=lesion)
    with pytest.raises(InputError, match=r"A1\.png.*--mpp"):
        predict(fine_model, path.parent, out)
    row = predict(fine_model, path.parent, out, mpp=0.5).table.iloc[0]
    assert row["tissue_mm2"] == pytest.approx(mm2(core), rel=0.05)
    assert row["share_tumour"] == pytest.approx(lesion.area / core.area, abs=0.04)


@pytest.mark.parametrize("small", [0, 3, 12])
def test_a_large_picture_among_patches_is_scanned_and_they_are_classified(fine_model, tmp_path, out, small):
    folder = save(tmp_path / "mixed" / "large.png", made.SIZE, stroma=TISSUE, tumour=LESION).parent
    for number in range(small):
        save(folder / f"{number}.png", (SIDE, SIDE), number, tumour=shapely.box(0, 0, SIDE, SIDE))
    (folder / "broken.png").write_bytes(b"no picture")
    result = predict(fine_model, folder, out, mpp=0.5)
    assert result.table.query("status == 'done'")["slide"].tolist() == ["large"]
    assert result.failed == 1 and "broken.png" in result.summary()
    if small:
        assert pd.read_csv(out / "patches.csv")["label"].tolist() == ["tumour"] * small


@pytest.mark.parametrize("name", ["Region*", "Tumour bed"])
def test_within_maps_only_the_regions_and_gives_each_a_row(fine_model, slide, out, name):
    on_glass = shapely.box(0, 0, 30, 30)
    made.annotate(
        slide, (name, LEFT), ("other", shapely.box(200, 200, 400, 280)), (name, RIGHT, "hot spot"), (name, on_glass)
    )
    succeed("predict", fine_model, slide, "-o", out, "--within", name.lower())
    regions, rows = read_regions(out / "one"), pd.read_csv(out / "by-region.csv")
    assert (regions["stroma"] | regions["tumour"]).equals(LEFT | RIGHT)
    assert rows[["region", "name"]].fillna("").to_numpy().tolist() == [[1, ""], [3, "hot spot"], [4, ""]]
    assert rows["tissue_mm2"].tolist() == near([mm2(LEFT), mm2(RIGHT), 0])
    assert rows["share_tumour"].tolist() == pytest.approx([0, LESION.area / RIGHT.area, np.nan], abs=0.04, nan_ok=True)
    assert pd.read_csv(out / "slides.csv")["tissue_mm2"][0] == near(mm2(LEFT | RIGHT))


def test_regions_that_overlap_count_once_in_the_slide_and_touching_ones_never_twice(fine_model, slide, out):
    halves = shapely.box(48, 48, 136, 176), shapely.box(136, 48, 240, 176)  # they meet in the middle of a token
    made.annotate(slide, *(("Region*", shape) for shape in (*halves, shapely.box(64, 64, 160, 160))))
    total = predict(fine_model, slide, out, within="Region*").table["tissue_mm2"][0]
    assert total == near(mm2(shapely.union_all(halves)))
    assert pd.read_csv(out / "by-region.csv")["tissue_mm2"][:2].sum() == near(total)


@pytest.mark.slow
def test_a_changed_region_is_scanned_again(fine_model, slide, out):
    made.annotate(slide, ("Region*", LEFT))
    assert [predict(fine_model, slide, out, within="Region*").scanned for _ in range(2)] == [1, 0]
    made.annotate(slide, ("Region*", LEFT), ("tumour", LESION))
    assert predict(fine_model, slide, out, within="Region*").scanned == 0
    made.annotate(slide, ("Region*", RIGHT))
    assert predict(fine_model, slide, out, within="Region*").table["tissue_mm2"][0] == near(mm2(RIGHT))
    assert predict(fine_model, slide, out).table["tissue_mm2"][0] == near(mm2(TISSUE))
    assert not (out / "by-region.csv").exists()


def test_within_is_refused_where_there_is_nothing_to_measure(fine_model, slide, tmp_path, out):
    def refusal(data):
        ran = run("predict", fine_model, data, "-o", out, "--within", "bed", "--mpp", 0.5)
        assert ran.code == 2
        return " ".join(ran.err.split())

    assert "no annotation file" in refusal(slide)
    assert "no region of 'bed'. Its classes are 'tumour'" in refusal(made.annotate(slide, ("tumour", LESION)))
    assert "in the regions of --within" in refusal(made.annotate(slide, ("bed", shapely.box(0, 0, 30, 30))))
    assert "these are patches" in refusal(save(tmp_path / "patch.png", (SIDE, SIDE), stroma=TISSUE))


@pytest.mark.parametrize("within", [None, "Region*", "bed"])
def test_ignored_regions_are_left_out(fine_model, slide, out, within):
    fold = shapely.box(256, 64, 384, 160)
    made.annotate(slide, ("Region*", TISSUE), ("bed", TISSUE), ("Ignore*", fold))
    row = predict(fine_model, slide, out, within=within).table.iloc[0]
    assert (row["tissue_mm2"], row["area_mm2_tumour"]) == near((mm2(TISSUE - fold), 0))
    assert read_regions(out / "one")["stroma"].equals(TISSUE - fold)
    if within:
        assert pd.read_csv(out / "by-region.csv")["tissue_mm2"][0] == row["tissue_mm2"]


def test_a_region_drawn_inside_an_ignored_one_is_measured_as_it_is_learned_from(fine_model, slide, out):
    made.annotate(slide, ("Ignore*", TISSUE), ("bed", RIGHT))
    assert predict(fine_model, slide, out, within="bed").table["tissue_mm2"][0] == near(mm2(RIGHT))


@pytest.mark.slow
def test_a_patients_slides_are_added_up(fine_model, slide, out):
    made.write_slide(slide.with_name("two.tif"), tumour=RIGHT)
    made.write_slide(slide.with_name("three.tif"), stroma=LEFT)
    shutil.copy(slide, slide.with_name("copy.tif"))
    predict(fine_model, slide.parent, out)
    assert not (out / "by-patient.csv").exists()
    slide.with_name("patients.csv").write_text("slide,patient\none,007\ncopy,007\ntwo,007\nthree,8\n", encoding="utf-8")
    slides = predict(fine_model, slide.parent, out).table.set_index("slide").loc[["one", "two"]]
    first, second = pd.read_csv(out / "by-patient.csv", dtype={"patient": str}).to_dict("records")
    assert [(row["patient"], row["slides"]) for row in (first, second)] == [("007", 2), ("8", 1)]
    assert (first["tissue_mm2"], second["tissue_mm2"]) == near((mm2(TISSUE) + mm2(RIGHT), mm2(LEFT)))
    assert first["share_tumour"] == pytest.approx(
        np.average(slides["share_tumour"], weights=slides["tissue_mm2"]), abs=1e-4
    )


def test_a_class_keeps_the_colour_of_its_annotations(fine_model, slide, out):
    assert load_model(fine_model).colours == (COLOURS["stroma"], COLOURS["tumour"])
    predict(fine_model, slide, out)
    for name in "regions.geojson", "tiles.geojson":
        features = made.read_features(out / "one" / name)
        found = {(made.class_of(one), tuple(one["properties"]["classification"]["color"])) for one in features}
        assert {pair for pair in found if pair[0] in COLOURS} == {
            (name, COLOURS[name]) for name in ("stroma", "tumour")
        }
    rows, columns = np.nonzero(has_colour(out / "one" / "heatmap.png", COLOURS["tumour"])[:, :1200])
    assert np.array([columns.min(), rows.min(), columns.max(), rows.max()]) * 448 / 1200 == pytest.approx(
        LESION.bounds, abs=made.TOKEN + 1
    )


def test_new_colours_reach_a_finished_scan(fine_model, slide, out):
    predict(fine_model, slide, out)
    model = load_model(fine_model)
    model.colours = (0, 90, 0), (1, 2, 250)
    predict(model, slide, out)
    assert has_colour(out / "one" / "heatmap.png", (1, 2, 250)).any()


@pytest.mark.slow
def test_the_viewer_has_the_same_colours(fine_model, outlined, slide, tmp_path):
    for number, (data, model) in enumerate([(outlined, None), (slide.parent, fine_model)]):
        with viewing.opened(data, SIDE, model, tmp_path / f"project-{number}") as viewer:
            classes = viewer.get("state").json()["classes"]
        assert {one["name"]: tuple(one["colour"]) for one in classes} == {
            name: COLOURS[name] for name in ("stroma", "tumour")
        }


def test_inspect_shows_a_region_inside_a_hole_in_its_own_colour(slide, out):
    made.annotate(slide, ("tumour", LESION), ("stroma", TISSUE - LESION))
    rows, columns = np.nonzero(
        has_colour(out / inspect(slide, out, patch_size=SIDE).slide_files[0].mask, COLOURS["tumour"])
    )
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx(LESION.bounds, abs=3)
    assert len(rows) > LESION.length


@pytest.mark.parametrize(
    "names", [("a/b", "a:b"), ("../..", "x" * 300), ("腫" * 60, "CON"), ("two\nlines", "unfamiliar")]
)
def test_each_class_has_a_probability_picture_whatever_its_name(fine_model, slide, out, names):
    model = load_model(fine_model)
    model.classes = names
    predict(model, slide, out)
    pictures = sorted((out / "one" / "probabilities").iterdir())
    assert [path.name[:2] for path in pictures] == ["1-", "2-"]
    white, places = (255, 255, 255), [(100, 200), (320, 112), (10, 10)]
    for path, expected in zip(pictures, [(COLOURS["stroma"], white), (white, COLOURS["tumour"])], strict=True):
        with Image.open(path) as image:
            *tissue, glass = (image.convert("RGB").getpixel((x * 1200 // 448, y * 1200 // 448)) for x, y in places)
        assert np.allclose(tissue, expected, atol=30) and glass == (225, 225, 225)


def test_regions_that_hold_no_token_get_empty_rows(fine_model, slide, out):
    beyond, tiny = disc(5000, 5000, 10), disc(300, 100, 3)
    made.annotate(slide, *(("Region*", shape) for shape in (LEFT, beyond, tiny, LESION)), ("Ignore*", LESION))
    predict(fine_model, slide, out, within="Region*")
    json.loads((out / "one" / "scan.json").read_bytes(), parse_constant=pytest.fail)
    assert pd.read_csv(out / "by-region.csv")["tissue_mm2"].tolist() == near([mm2(LEFT), 0, 0, 0])
