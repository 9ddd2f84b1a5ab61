import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from made_slides import (
    annotated_slide,
    box,
    cells,
    corrupt_tile,
    feature,
    picture,
    write_asap,
    write_geojson,
    write_leica,
    write_slide,
)

from fewpatch.commands.load import load
from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.patients import fill_slides
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.file_kinds import BLANK_ROW
from fewpatch.patches.sources.slide_places import find_tissue_places
from fewpatch.patches.sources.slides import cut_slides, lay_grid, patches_at
from fewpatch.slides import open_slides, tiling
from fewpatch.slides.readers import tiff
from fewpatch.slides.slide import Slide
from fewpatch.slides.tiling import reading_order

PIXELS = picture()


def cut(*paths, tiles="labelled", skip_bad=False, **options):
    rows = pd.DataFrame({"id": [path.name for path in paths], "source": list(map(str, paths)), **BLANK_ROW})
    problems = Problems("slides", skip_bad)
    chosen = DataOptions(None, FieldOfView(64, 0.5), slides=SlideOptions(**options), tiles=tiles)
    [patches] = cut_slides(paths[0], rows.assign(features=""), chosen, problems)
    return replace(patches, table=fill_slides(patches.table), problems=tuple(problems.found))


def tile_slide(slide, size_px, at_mpp, stride_px, rule):
    grid = lay_grid(slide, size_px, at_mpp, stride_px)
    x, y = find_tissue_places(slide, grid, rule)[["x", "y"]].to_numpy().T
    order = reading_order(slide, x, y, 1)
    return grid, patches_at(slide, x[order], y[order], size_px, at_mpp)


def corners(patches, label=None):
    table = patches.table if label is None else patches.table[patches.table["label"] == label]
    return set(zip(table["x"], table["y"], strict=True))


def everything(patches):
    return patches.read(range(len(patches)))


def expected(patches):
    return np.stack([PIXELS[row.y : row.y + 64, row.x : row.x + 64] for row in patches.table.itertuples()])


def test_annotated_patches_have_their_labels_pixels_and_columns(tmp_path):
    patches = cut(annotated_slide(tmp_path / "case 1.tif"))
    assert (corners(patches, "a"), corners(patches, "b")) == (cells("a"), cells("b"))
    assert patches.classes == ("a", "b") and patches.problems == ()
    shuffled = pickle.loads(pickle.dumps(patches.take([7, 0, 3, 3])))
    assert np.array_equal(everything(shuffled), expected(shuffled))
    first = patches.table.iloc[0]
    assert first[["id", "slide", "region", "extent"]].tolist() == ["case 1.tif@64,64", "case 1", "1", 64]
    assert patches.table["key"].is_unique
    assert cut(annotated_slide(tmp_path / "moved/case 1.tif")).key == patches.key


def test_twice_the_resolution_gives_the_same_patches(tmp_path):
    fine = cut(write_slide(tmp_path / "a.tif", PIXELS.repeat(2, 0).repeat(2, 1), 0.25), tiles="all")
    coarse = cut(write_slide(tmp_path / "b.tif"), tiles="all")
    assert corners(fine) == cells(cell=128)
    assert np.array_equal(everything(fine), everything(coarse))


def test_unannotated_tissue_is_unlabelled_unless_asked_and_annotations_override_the_mask(tmp_path):
    path = write_slide(tmp_path / "a.tif")
    drawn = feature("a", box(1, 1, 3, 3)), feature("glass", box(0, 4, 2, 5)), feature(None, box(5, 1, 6, 3))
    write_geojson(tmp_path / "a.geojson", *drawn)
    assert len(cut(path)) == 6
    every = cut(path, tiles="all")
    assert corners(every, "") == cells("b") | {(64, 192)} and len(corners(every, "glass")) == 2
    assert corners(cut(path, unannotated="normal"), "normal") == {c for c in corners(every, "") if c[0] != 320}


def test_qupath_positions_start_at_the_bounds_and_xml_positions_do_not(tmp_path):
    path = write_leica(tmp_path / "a.scn", picture(), 64, 64)
    write_geojson(tmp_path / "a.geojson", feature("b", box(2, 0, 5, 2)))
    assert corners(cut(path)) == cells("b")
    moved = cut(path, annotation_offset=(0, 0))
    assert corners(moved) == {(128, 64), (192, 64), (256, 64)} and "nothing was scanned: 3" in moved.problems[0].message
    (tmp_path / "a.geojson").unlink()
    write_asap(tmp_path / "a.xml", ("b", box(3, 1, 6, 3)))
    assert corners(cut(path)) == cells("b")


def test_regions_beyond_the_slide_and_missing_files_are_told(tmp_path):
    path = write_slide(tmp_path / "a.tif")
    assert len(cut(path)) == 0 and "a.geojson" in cut(path).problems[0].message
    write_geojson(tmp_path / "a.geojson", feature("a", box(20, 20, 24, 24)))
    assert "offset needed?): 1" in cut(path).problems[0].message
    with pytest.raises(InputError, match="beyond the slide"):
        cut(path, unannotated="normal")


def test_the_cap_is_seeded_and_spread_over_regions(tmp_path):
    path = write_slide(tmp_path / "a.tif")
    write_geojson(tmp_path / "a.geojson", feature("a", box(0, 0, 7, 4)), feature("a", box(0, 4, 2, 5)))
    capped = cut(path, max_per_class=6)
    assert capped.table["region"].value_counts().to_dict() == {"1": 4, "2": 2}
    assert "6 of 30" in capped.problems[0].message
    assert capped.key == cut(path, max_per_class=6).key != cut(path, max_per_class=6, seed=1).key


@pytest.mark.parametrize("tiles", ["labelled", "all"])
def test_a_corrupt_tile_is_left_out_with_a_count_and_many_fail_the_slide(tmp_path, tiles):
    path = corrupt_tile(annotated_slide(tmp_path / "a.tif"), 140, 70)
    if tiles == "all":
        path.with_suffix(".geojson").unlink()
    patches = cut(path, tiles=tiles)
    assert corners(patches) == cells() - {(128, 64)} and "cannot be read: 1," in patches.problems[0].message
    assert np.array_equal(everything(patches), expected(patches))
    for x, y in cells("b"):
        corrupt_tile(path, x, y)
    with pytest.raises(InputError, match="limit of 5%"):
        cut(path, tiles=tiles)


def test_a_scan_learns_which_tiles_were_unreadable(tmp_path, caplog):
    _, patches = tile_slide(Slide(corrupt_tile(write_slide(tmp_path / "a.tif"), 140, 70)), 64, 0.5, 64, "detect")
    same = (everything(patches) == expected(patches)).all(axis=(1, 2, 3))
    assert (
        np.flatnonzero(~patches.read_checked(range(len(patches))).valid).tolist()
        == np.flatnonzero(~same).tolist()
        == [1]
    )
    assert patches.take([5, 4, 1]).read_checked(range(3)).valid.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("pixels", "cause"), [(picture(["..", ".."]), "no tissue"), (PIXELS[64:112, 64:112], "smaller than one patch")]
)
def test_one_bad_slide_is_named_and_can_be_skipped(tmp_path, pixels, cause):
    paths = write_slide(tmp_path / "bad.tif", pixels), write_slide(tmp_path / "good.tif")
    with pytest.raises(InputError, match=rf"bad\.tif.*{cause}"):
        cut(*paths, tiles="all")
    patches = cut(*paths, tiles="all", skip_bad=True)
    assert patches.failed == 1 and cause in patches.problems[0].message
    assert np.array_equal(everything(patches), expected(patches))


def test_overlapping_tiles_decode_each_stored_tile_about_once(tmp_path, monkeypatch):
    slide = Slide(write_slide(tmp_path / "a.tif", picture(["a" * 32] * 4)))
    monkeypatch.setattr(tiling, "_STRIPE_PX", 512)
    grid, patches = tile_slide(slide, 64, 0.5, 16, "detect")
    assert (grid.stride, grid.extent, len(patches)) == (16, 64, 13 * 125)
    decoded, plane = [], tiff._Level._plane
    monkeypatch.setattr(tiff._Level, "_plane", lambda *args: decoded.append(1) or plane(*args))
    monkeypatch.setattr(tiff, "TILE_CACHE_BYTES", 80 * 32 * 32 * 3)  # less than two rows of the slide
    for start in range(0, len(patches), 25):
        patches.read(range(start, start + 25))
    assert 512 <= len(decoded) < 1.15 * 512


def test_few_slides_stay_open_and_equal_names_get_distinct_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(open_slides, "MAX_OPEN_SLIDES", 2)
    patches = cut(*(annotated_slide(tmp_path / str(n) / "a.tif") for n in range(4)))
    assert np.array_equal(everything(patches), expected(patches)) and patches.table["id"].is_unique
    assert sum(slide._pyramid is not None for slide in patches.reader.slides) == 2


def test_a_table_names_positions(tmp_path):
    a = write_slide(tmp_path / "a.tif")
    b = shutil.copy(a, tmp_path / "b.tif")
    table = tmp_path / "labels.csv"
    table.write_text(f"path,x,y,extent,label\n{a},70,65,64,x\n{b},200,90,,y\n{a},64,64,128,\n")
    patches = load(table, size_px=64, at_mpp=0.5)
    assert patches.table["id"].tolist() == ["a.tif@70,65", "b.tif@200,90", "a.tif@96,96"]
    assert patches.targets.tolist() == [0, 1, -1]
    assert np.array_equal(everything(patches), expected(patches))
    with pytest.raises(InputError, match="y = 400"):
        patches_at(Slide(a), [0], [400], 64, 0.5)


def test_real_slides(shared):
    folder = shared / "slides"
    assert 100 < len(load(folder / "CMU-1-Small-Region.svs", tiles="all")) < 140
    nuclei = cut(folder / "monusac_A9K0_3.svs")  # outlines far smaller than a patch
    assert len(nuclei.drawn[0].shapes) == 5 and len(nuclei) == len(nuclei.classes) > 0
    for name, cause in ("dicom/camelyon-overview.dcm", "too coarse"), ("tcga-cr-7395-01a-01-ts1.svs", "--mpp"):
        with pytest.raises(InputError, match=cause):
            cut(folder / name)


def test_an_unreadable_lesion_never_becomes_unannotated_tissue(tmp_path):
    path = write_slide(tmp_path / "a.tif")
    write_geojson(tmp_path / "a.geojson", feature("a", box(1, 1, 3, 3)), feature("a", [[192, 64], [None, 0], [0]]))
    assert len(cut(path)) == 4
    with pytest.raises(InputError, match="would be 'normal'"):
        cut(path, unannotated="normal")


def test_cells_from_old_qupath_are_not_regions(tmp_path):
    path = write_slide(tmp_path / "a.tif")
    cell = feature("b", box(1, 1, 2, 2), objectType=None) | {"id": "PathCellObject"}
    write_geojson(tmp_path / "a.geojson", feature("a", box(1, 1, 3, 3)), cell)
    assert cut(path).table["label"].tolist() == ["a"] * 4


@pytest.mark.parametrize("name", ["a.tif - Image0.geojson", "A.GEOJSON", "annotations/a.geojson"])
def test_an_outlined_lesion_keeps_its_class_under_any_usual_name(tmp_path, name):
    write_slide(tmp_path / "a.tif")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write_geojson(tmp_path / name, feature("b", box(3, 1, 6, 3)))
    patches = load(tmp_path, size_px=64, slide_options=SlideOptions(unannotated="normal"))
    assert (corners(patches, "b"), corners(patches, "normal")) == (cells("b"), cells("a"))


@pytest.mark.parametrize("name", ["export.geojson", "a.qpdata"])
def test_an_unused_file_is_named_and_stops_unannotated(tmp_path, name):
    path = write_slide(tmp_path / "a.tif")
    write_geojson(tmp_path / name, feature("b", box(3, 1, 6, 3)))
    assert name in str(cut(path).problems[0])
    with pytest.raises(InputError, match=name):
        cut(path, unannotated="normal", skip_bad=True)


def test_outlines_that_miss_the_tissue_stop_unannotated(tmp_path):
    path = write_slide(tmp_path / "a.tif")
    write_geojson(tmp_path / "a.geojson", feature("b", box(0, 4, 2, 5)))
    with pytest.raises(InputError, match="bare glass"):
        cut(path, unannotated="normal")


def test_a_class_that_qupath_respelled_is_the_same_class(tmp_path):
    write_slide(tmp_path / "a.tif")
    returned = feature(None, box(3, 1, 6, 3), classification={"names": ["grade", "3"]})
    write_geojson(tmp_path / "a.geojson", feature("grade:3", box(1, 1, 3, 3)), returned)
    patches = load(tmp_path, size_px=64)
    assert patches.classes == ("grade: 3",)
    assert patches.with_classes(["normal", "grade:3"]).targets.tolist() == [1] * 10
