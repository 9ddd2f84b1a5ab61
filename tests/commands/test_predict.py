import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import made_slides as made
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from PIL import Image

from fewpatch.commands.predict import predict
from fewpatch.errors import InputError
from fewpatch.executors import Executor
from fewpatch.maps.cohort import list_cohort
from fewpatch.maps.picture import OPACITY, round_length
from fewpatch.maps.scan_files import read_scan
from fewpatch.model.model import load_model
from fewpatch.patches.options import DataOptions
from fewpatch.patches.problems import Problems
from fewpatch.reports.fonts import choose_font
from fewpatch.slides.annotations.regions import read_annotations
from fewpatch.slides.slide import Slide

TILE_MM2 = 0.016**2


def regions(folder):
    features = json.loads((folder / "regions.geojson").read_bytes())["features"]
    return {
        f["properties"]["classification"]["name"].removesuffix(": predicted"): shapely.geometry.shape(f["geometry"])
        for f in features
    }


def drawn(letter, shift=(0, 0)):
    return shapely.union_all(
        [shapely.box(*np.subtract(xy, shift), *np.subtract(xy, shift) + 64) for xy in made.cells(letter)]
    )


@pytest.fixture
def slide(tmp_path):
    return made.write_slide(tmp_path / "slides" / "one.tif")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_patches(model, tmp_path, out):
    (folder := tmp_path / "patches").mkdir()
    for name, left in ("a", 64), ("b", 192):
        Image.fromarray(made.picture()[64:96, left : left + 32]).save(folder / f"{name}.png")
    (folder / "broken.png").write_bytes(b"not a picture")
    result = predict(model, folder, out)
    table = pd.read_csv(out / "patches.csv")
    assert list(table) == ["path", "label", "prob_stroma", "prob_tumour", "unfamiliar"]
    assert table[["path", "label"]].to_numpy().tolist() == [["a.png", "tumour"], ["b.png", "stroma"]]
    assert result.failed == 1
    assert "broken.png" in result.summary()


def test_a_slide_gives_every_file(model, slide, out):
    result = predict(model, slide, out, notice="Generated <tissue>")
    tiles = pd.read_csv(out / "one" / "tiles.csv")
    assert list(tiles) == ["minx", "miny", "width", "height", "label", "prob_stroma", "prob_tumour", "unfamiliar"]
    for label, letter in ("tumour", "a"), ("stroma", "b"):
        called = tiles[tiles["label"] == label]
        assert set(zip(called["minx"] // 64 * 64, called["miny"] // 64 * 64, strict=True)) == made.cells(letter)
        assert regions(out / "one")[label].equals(drawn(letter))
    row = pd.read_csv(result.path).iloc[0]
    assert (row["area_mm2_tumour"], row["tissue_mm2"]) == pytest.approx((20 * TILE_MM2, 44 * TILE_MM2))
    assert "Generated &lt;tissue&gt;" in result.report.read_text(encoding="utf-8")

    with tifffile.TiffFile(out / "one" / "probabilities.ome.tif") as tiff:
        pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")
        assert float(pixels.get("PhysicalSizeX")) == 8
        assert [level.shape for level in tiff.series[0].levels] == [(3, 20, 28), (3, 10, 14)]
        planes = tiff.asarray()
    assert np.array_equal(planes[1, tiles["miny"] // 16, tiles["minx"] // 16] > 127, tiles["label"] == "tumour")
    assert planes.any(0).sum() == 4 * len(tiles)

    with Image.open(out / "one" / "heatmap.png") as page:
        stroma, tumour, glass = (
            page.getpixel((x * 1200 // 448, y * 1200 // 448)) for x, y in [(350, 96), (96, 220), (220, 220)]
        )
    for seen, letter, colour in zip((stroma, tumour), "ba", load_model(model).colours, strict=True):
        assert np.allclose(seen, np.average([made.COLOURS[letter], colour], 0, [1 - OPACITY, OPACITY]), atol=15)
    assert glass == made.GLASS


def test_the_same_picture_at_twice_the_resolution(model, slide, out):
    made.write_slide(slide.with_name("fine.tif"), made.picture().repeat(2, 0).repeat(2, 1), 0.25)
    table = predict(model, slide.parent, out).table
    coarse, fine = (pd.read_csv(out / name / "tiles.csv") for name in ("one", "fine"))
    fine[["minx", "miny", "width", "height"]] //= 2
    pd.testing.assert_frame_equal(coarse, fine, atol=1e-3)
    assert table["area_mm2_tumour"].nunique() == 1


def test_a_stride_does_not_count_areas_twice(model, slide, out):
    table = predict(model, slide, out, stride=8).table
    shapes = regions(out / "one")
    assert table["tissue_mm2"][0] == pytest.approx(
        shapely.union_all(list(shapes.values())).area * 0.5**2 / 1e6, abs=1e-6
    )
    assert shapes["tumour"].contains(drawn("a").buffer(-16))
    assert shapely.union_all(list(shapes.values())).centroid.distance(drawn("ab").centroid) < 8


def test_annotations_in_and_regions_out_line_up_on_a_slide_with_bounds(model, slide, out):
    made.write_leica(slide, made.picture(), 64, 32)
    annotation = made.feature("tumour", *shapely.geometry.mapping(drawn("a", (64, 32)))["coordinates"])
    made.write_geojson(slide.with_suffix(".geojson"), annotation)
    with Slide(slide) as opened:
        assert opened.bounds[:2] == (64, 32)
        assert read_annotations(slide.with_suffix(".geojson"), opened).regions[0].geometry.equals(drawn("a"))
    predict(model, slide, out)
    assert regions(out / "one")["tumour"].equals(shapely.geometry.shape(annotation["geometry"]))
    assert pd.read_csv(out / "one" / "tiles.csv")[["minx", "miny"]].min().tolist() == [64, 64]
    first = json.loads((out / "one" / "tiles.geojson").read_bytes())["features"][0]
    assert first["geometry"]["coordinates"][0][0] == [0, 32]
    assert read_scan(out / "one").origin == (64, 32)


def test_a_sparse_tiff_is_not_shifted_and_a_scan_that_was_is_made_again(model, slide, out):
    made.unscan(made.write_slide(slide, levels=(1,)), 64, 32, 448, 320)
    predict(model, slide, out)
    assert regions(out / "one")["tumour"].equals(drawn("a")) and read_scan(out / "one").origin == (0, 0)
    record = json.loads((out / "one" / "scan.json").read_bytes())
    del record["qupath_origin"]
    (out / "one" / "scan.json").write_text(json.dumps(record), encoding="utf-8")
    assert predict(model, slide, out).scanned == 1


@pytest.mark.parametrize("name", ["tiles.geojson", "regions.geojson"])
def test_predictions_are_never_read_back_as_labels(model, slide, out, name):
    predict(model, slide, out)
    annotations = read_annotations(out / "one" / name)
    assert not annotations.regions
    assert annotations.skipped["predicted"]


def test_results_are_never_taken_for_slides(model, slide):
    predict(model, slide.parent, slide.parent)
    assert list_cohort(slide.parent, DataOptions().at(32, 0.5), Problems(""))[0]["source"].tolist() == [str(slide)]


def test_unfamiliar_tissue_is_flagged_and_still_measured(wary_model, slide, out):
    pixels = made.picture()
    pixels[64:192, 192:384] = np.random.default_rng(0).integers((150, 0, 150), (256, 120, 256), (128, 192, 3))
    result = predict(wary_model, made.write_slide(slide, pixels), out)
    assert regions(out / "one")["Unfamiliar*"].contains(drawn("b"))
    row = result.table.iloc[0]
    assert row["area_mm2_stroma"] + row["area_mm2_tumour"] == pytest.approx(44 * TILE_MM2)
    assert row["unfamiliar_mm2"] >= 24 * TILE_MM2 - 1e-6 and row["unlike_training"] == 1
    assert "Unlike the training tissue" in result.summary()


def test_names_in_any_script_survive(model, slide, out):
    renamed = load_model(model)
    renamed.classes = names = ('Строма, é "1" & <b>', "腫瘍")
    result = predict(renamed, slide, out)
    assert set(pd.read_csv(out / "one" / "tiles.csv")["label"]) == set(regions(out / "one")) == set(names)
    with Image.open(out / "one" / "heatmap.png") as page:
        assert all(name in page.text["Description"] for name in names)
    channels = ElementTree.fromstring(tifffile.tiffcomment(out / "one" / "probabilities.ome.tif")).findall(
        ".//{*}Channel"
    )
    assert [channel.get("Name") for channel in channels] == [*names, "unfamiliar"]
    report = result.report.read_text(encoding="utf-8")
    assert "腫瘍" in report
    assert "&amp; &lt;b&gt;" in report
    assert choose_font(names[0], 20)[0] == names[0]
    assert choose_font("a\U0010fffd", 20)[0] == "a[U+10FFFD]"


@pytest.mark.slow
def test_a_rerun_scans_only_what_changed(model, wary_model, slide, out):
    assert predict(model, slide, out).scanned == 1
    assert predict(model, slide, out).skipped == 1
    made.write_slide(slide, made.picture(seed=1))
    assert predict(model, slide, out).scanned == 1
    assert predict(wary_model, slide, out).scanned == 1
    assert predict(wary_model, slide, out, stride=16).scanned == 1


def test_a_changed_mpp_is_a_changed_slide(model, slide, out):
    made.write_slide(slide, mpp=None)
    assert [predict(model, slide, out, mpp=mpp).scanned for mpp in (0.5, 0.5, 0.25)] == [1, 0, 1]


@pytest.mark.parametrize("name, left", [("regions.geojson", None), ("tiles.csv", b"minx"), ("scan.json", b"{")])
def test_a_damaged_folder_is_not_finished(model, slide, out, name, left):
    predict(model, slide, out)
    path = out / "one" / name
    whole = path.read_bytes()
    path.write_bytes(left) if left else path.unlink()
    assert predict(model, slide, out).scanned == 1
    assert path.read_bytes() == whole


def test_slides_after_one_that_fails_in_its_scan_are_scanned(model, slide, out):
    made.write_slide(slide.with_name("blank.tif"), made.picture(["...."] * 3))
    result = predict(model, slide.parent, out)
    assert (result.scanned, result.table["status"].tolist()) == (1, ["failed", "done"])


def test_unreadable_tiles_are_left_out_up_to_a_limit(model, slide, out):
    result = predict(model, made.corrupt_tile(slide, 64, 64), out)
    assert result.table[["tiles", "unreadable_tiles"]].iloc[0].tolist() == [43, 1]
    assert "1 of one" in result.summary()
    assert regions(out / "one")["tumour"].equals(drawn("a") - shapely.box(64, 64, 96, 96))
    for x in range(96, 320, 32):
        made.corrupt_tile(slide, x, 64)
    with pytest.raises(InputError, match="over the limit"):
        predict(model, slide, out)


def test_slides_with_one_stem_get_folders_of_their_own(model, slide, out):
    made.write_slide(slide.parent / "second" / "ONE.tif", made.picture(seed=1))
    assert set(predict(model, slide.parent, out).table["slide"]) == {"one.tif", "second_ONE.tif"}


def test_the_table_gathers_runs_of_one_method_only(model, wary_model, slide, out, caplog):
    other = made.write_slide(slide.with_name("two.tif"), made.picture(seed=1))
    predict(model, slide, out)
    assert predict(model, other, out).table["slide"].tolist() == ["one", "two"]
    assert predict(wary_model, other, out).table["slide"].tolist() == ["two"]
    assert "one came from another model" in caplog.text


def test_training_slides_and_patients_are_marked(model, training_slide, slide, out):
    shutil.copy(training_slide, slide.with_name("renamed.tif"))
    assert predict(model, slide.parent, out).table["trained_on"].tolist() == ["", "slide"]
    slide.with_name("patients.csv").write_text("slide,patient\none,P-train\n", encoding="utf-8")
    result = predict(model, slide.parent, out)
    assert (result.scanned, result.table["trained_on"].tolist()) == (0, ["patient", "slide"])


def test_a_sheet_gives_resolution_and_patient(model, slide, out):
    made.write_slide(slide, mpp=None)
    sheet = slide.with_name("cohort.csv")
    sheet.write_text("path,patient,mpp\none.tif,007,0.5\ngone.tif,8,\n", encoding="utf-8")
    result = predict(model, sheet, out)
    assert result.table[["patient", "mpp"]].iloc[0].tolist() == ["007", 0.5]
    assert result.failed == 1
    assert "gone.tif" in result.summary()


def test_refusals(model, slide, out):
    with pytest.raises(InputError, match="Give 1 to 32"):
        predict(model, slide, out, stride=33)
    unscaled = load_model(model)
    unscaled.mpp = None
    with pytest.raises(InputError, match="Train it again with --mpp"):
        predict(unscaled, slide, out)
    (out / "one").mkdir(parents=True)
    with pytest.raises(InputError, match="was not written by"):
        predict(model, slide, out)


def test_a_newer_scan_is_refused(model, slide, out):
    predict(model, slide, out)
    (out / "one" / "scan.json").write_text('{"version": 3}', encoding="utf-8")
    with pytest.raises(InputError, match="format 3 is newer"):
        predict(model, slide, out)


@pytest.mark.slow
def test_a_worker_gives_the_same_result(model, slide, out, tmp_path):
    predict(model, slide, out)
    predict(model, slide, tmp_path / "spread", executor=Executor(jobs=1))
    here, there = (pd.read_csv(folder / "one" / "tiles.csv") for folder in (out, tmp_path / "spread"))
    pd.testing.assert_frame_equal(here, there, atol=1e-5)


@pytest.mark.slow
def test_a_scan_imports_no_slow_library(model, slide, out):
    code = (
        "import sys; from fewpatch.commands.predict import predict; predict(*sys.argv[1:]);"
        "assert not {'sklearn', 'matplotlib', 'skimage', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, model, slide, out], check=True)


@pytest.mark.parametrize("most, length", [(1000, 1000), (999, 500), (499, 200), (0.15, 0.1)])
def test_scale_bar_lengths(most, length):
    assert round_length(most) == pytest.approx(length)


def test_a_forgotten_mpp_costs_no_finished_scan(model, slide, out):
    made.write_slide(slide, mpp=None)
    predict(model, slide, out, mpp=0.5)
    with pytest.raises(InputError, match="--mpp"):
        predict(model, slide, out)
    assert pd.read_csv(out / "slides.csv")["status"].tolist() == ["failed"]
    assert predict(model, slide, out, mpp=0.5).skipped == 1


def test_a_single_slide_keeps_its_patient(model, slide, out):
    slide.with_name("patients.csv").write_text("slide,patient\none,P-train\n", encoding="utf-8")
    assert predict(model, slide, out).table["trained_on"].tolist() == ["patient"]
