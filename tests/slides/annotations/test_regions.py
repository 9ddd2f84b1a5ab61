import gzip
import json
import math
import zipfile

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from made_slides import box, feature, write_asap, write_geojson, write_imagescope

from fewpatch.errors import InputError
from fewpatch.slides.annotations import qupath
from fewpatch.slides.annotations import regions as annotations
from fewpatch.slides.annotations.regions import find_annotations, read_annotations
from fewpatch.slides.annotations.tile_labels import label_tiles
from fewpatch.slides.colours import class_colours
from fewpatch.slides.tiling import Grid

OUTER, HOLE, OTHER = box(1, 1, 5, 5), box(2, 2, 4, 4), box(5, 1, 9, 4)
ISLAND = box(2, 2, 3, 3)
GRID = Grid((0, 0), 64, 64, 7, 10, 0.5)


def areas(path):
    """Each class's area in tiles."""
    totals = {}
    for region in read_annotations(path).regions:
        totals[region.label] = totals.get(region.label, 0) + region.area.area / 64**2
    return totals


def labelled(tmp_path, *features):
    places, notes = label_tiles(read_annotations(write_geojson(tmp_path / "a.geojson", *features)), GRID, 640, 448)
    return {(row.x, row.y): row.label for row in places.itertuples()}, " ".join(notes)


@pytest.mark.parametrize("suffix", [".geojson", ".json", ".geojson.gz", ".geojson.zip", ".zip", ".GEOJSON"])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: [f], lambda f: {"features": [f]}])
def test_every_form_of_geojson_is_found_and_read(tmp_path, suffix, wrap):
    data = json.dumps(wrap(feature(" Tumör ", OUTER, HOLE)), ensure_ascii=False).encode("utf-8-sig")
    path = tmp_path / f"a{suffix}"
    if suffix.endswith("zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.geojson", data)
    else:
        path.write_bytes(gzip.compress(data) if suffix.endswith("gz") else data)
    assert areas(find_annotations(tmp_path / "a.ome.tif")) == {"Tumör": 12}


def test_two_annotation_files_are_refused(tmp_path):
    write_geojson(tmp_path / "a.geojson")
    write_asap(tmp_path / "a.xml")
    assert find_annotations(tmp_path / "b.svs") is None
    with pytest.raises(InputError, match=r"a\.geojson and a\.xml"):
        find_annotations(tmp_path / "a.svs")


def test_all_that_is_skipped_is_counted(tmp_path):
    path = write_geojson(
        tmp_path / "a.geojson",
        feature(None, OUTER, classification={"names": ["Tumor", "High"]}),
        feature("Ignore*", HOLE),
        feature("Region*", box(0, 0, 3, 9)),
        feature("a", 3, 4, kind="Point"),
        feature(None, OTHER),
        feature("a", OTHER, objectType="cell"),
        feature("a", OTHER, objectType="tile", measurements=[{"name": "prob_a", "value": 1}]),
        feature("a", OTHER, metadata=qupath.PREDICTION),
        feature("a", [[0, 0], [1, math.nan], [1, 1]]),
        None,
    )
    assert areas(path) == {"Tumor: High": 12}
    counts = {"ignored": 2, "not an area": 1, "no class": 1, "detection": 1, "predicted": 2, "malformed": 2}
    assert read_annotations(path).skipped == counts


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("tumour", "exclusion"), [("_0", "_2"), ("_1", "_2"), ("Tumor", "Exclusion")])
def test_asap_exclusions_cut_in_any_order_and_spare_islands(tmp_path, order, tumour, exclusion):
    regions = [(exclusion, HOLE), (tumour, OUTER), (tumour, ISLAND), ("None", OTHER)][::order]
    assert areas(write_asap(tmp_path / "a.xml", *regions)) == {"Tumor": 13}


def test_imagescope_labels_ellipses_and_negative_regions(tmp_path):
    path = write_imagescope(
        tmp_path / "a.xml",
        ("a", [(HOLE, {"NegativeROA": 1}), (OUTER, {"Text": "a remark"}), (OUTER[:2], {"Type": 4})]),
        ("Layer 2", [(OUTER, {"Text": "b"})]),
        ("", [(OTHER[::2][:2], {"Type": 2, "Text": "c"})]),
        ("3", [(OTHER[::2][:2], {"Type": 1})]),
    )
    assert areas(path) == pytest.approx({"a": 12, "b": 16, "c": 3 * math.pi, "3": 12}, rel=1e-3)
    named = '<Annotation Name=""><Attributes><Attribute Name="d" Value=""/></Attributes>'
    path.write_text(path.read_text("utf-8").replace('<Annotation Name="a">', named), "utf-8")
    assert areas(path)["d"] == 12


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.geojson", b'{"features": ['),
        ("a.geojson", b"[" * 100_000),
        ("a.json", b'{"scanner": 1}'),
        ("a.geojson.gz", gzip.compress(b"[" + b" " * 300_000 + b"]")),
        ("a.zip", b"PK"),
        ("a.xml", b"<Other/>"),
        ("a.xml", b"<Annotations>" * 100 + b"</Annotations>" * 100),
        ("a.xml", b'<?xml version="1.0" encoding="none"?><Annotations/>'),
        ("a.xml", b'<!DOCTYPE a [<!ENTITY e "text">]><Annotations>&e;</Annotations>'),
    ],
    ids=range(9),
)
def test_bad_and_oversized_files_are_named(tmp_path, monkeypatch, name, data):
    monkeypatch.setattr(annotations, "MAX_ANNOTATION_BYTES", 200_000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=name):
        read_annotations(tmp_path / name)


@pytest.mark.parametrize("name, text", [("a.geojson", "[{}, {}, {}, "), ("a.xml", "<a><b/><b/><b/>")])
def test_too_many_parts_are_refused_before_parsing(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr("fewpatch.slides.annotations.regions.MAX_NODES", 3)
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match="more than 3 vertices"):
        read_annotations(tmp_path / name)


def test_too_many_overlaps_and_scribbles_are_refused(tmp_path, monkeypatch):
    scribble = np.random.default_rng(0).uniform(0, 400, (3000, 2)).tolist()
    assert read_annotations(write_geojson(tmp_path / "a.geojson", feature("a", scribble))).skipped == {"malformed": 1}
    monkeypatch.setattr(annotations, "MAX_OVERLAPS", 50)
    with pytest.raises(InputError, match="overlap"):
        labelled(tmp_path, *(feature(label, OUTER) for label in "ab" * 5))


def test_a_bow_tie_keeps_both_lobes(tmp_path):
    found, _ = labelled(tmp_path, feature("a", [OUTER[i] for i in (0, 2, 1, 3, 0)]))
    assert areas(tmp_path / "a.geojson") == {"a": 8}
    assert len(found) == 8 and sum(x < 192 for x, _ in found) == 4


@pytest.mark.parametrize("order", [1, -1])
def test_a_nested_region_wins_and_conflicts_are_counted(tmp_path, order):
    features = [feature("a", OUTER), feature("b", HOLE), feature("c", box(4, 1, 9, 4))]
    found, notes = labelled(tmp_path, *features[::order])
    assert [list(found.values()).count(label) for label in "abc"] == [9, 4, 12]
    assert "overlap: 3." in notes


def test_a_small_region_gives_a_centred_patch_and_a_tiny_one_a_count(tmp_path):
    found, notes = labelled(
        tmp_path, feature("a", box(110, 110, 150, 150, 1)), feature("b", box(300, 300, 310, 310, 1))
    )
    assert found == {(98, 98): "a"}
    assert "no patch: 1 (b 1)" in notes


@given(st.lists(st.tuples(st.integers(0, 576), st.integers(0, 384)), min_size=1, max_size=8, unique=True))
def test_each_patch_sized_box_gives_exactly_its_patch(tmp_path_factory, corners):
    wanted = {corner: "ab"[i % 2] for i, corner in enumerate(corners)}
    boxes = [json.loads(qupath.format_area(shapely.box(x, y, x + 64, y + 64), label=c)) for (x, y), c in wanted.items()]
    assert labelled(tmp_path_factory.mktemp("boxes"), *boxes) == (wanted, "")


@given(st.floats(0, 640), st.floats(0, 448), st.floats(100, 300))
def test_tiles_agree_with_exact_areas(tmp_path_factory, x, y, radius):
    disc = shapely.Point(x, y).buffer(radius)
    found, _ = labelled(tmp_path_factory.mktemp("disc"), json.loads(qupath.format_area(disc, label="a")))
    for left in range(0, 640, 64):
        for top in range(0, 448, 64):
            share = disc.intersection(shapely.box(left, top, left + 64, top + 64)).area / 64**2
            assert ((left, top) in found) == (share > 0.5) or abs(share - 0.5) < 0.08


def test_written_features_are_what_qupath_imports_and_predictions_are_not_labels(tmp_path):
    classes = ['50% "a"', "间质"]
    tiles = qupath.format_tiles([100, 164], [50, 50], 64, [[0.25, 0.75], [1, 0]], classes, origin=(10, 20))
    mixed = shapely.GeometryCollection([shapely.box(10, 20, 74, 84), shapely.Point(0, 0)])
    region = qupath.format_area(mixed, label="a", measurements={"n": np.float32(2), "bad": math.nan}, origin=(10, 20))
    qupath.write_features(path := tmp_path / "a.geojson", [*tiles, region])
    first, second, third = json.loads(path.read_bytes())["features"]
    assert first["geometry"]["coordinates"] == [box(90, 30, 154, 94, 1)]
    assert first["properties"]["classification"] == {"name": "间质", "color": list(class_colours(2)[1])}
    assert second["properties"]["measurements"] == {'prob_50% "a"': 1, "prob_间质": 0}
    assert third["geometry"]["type"] == "MultiPolygon" and third["properties"]["measurements"] == {"n": 2}
    read = read_annotations(path)
    assert read.skipped == {"predicted": 2} and read.regions[0].area.bounds == (0, 0, 64, 64)


def test_class_colours_are_distinct_and_stable():
    assert len(set(class_colours(100))) == 100
    assert class_colours(100)[:15] == qupath.class_colours(15)


def test_real_exports(shared):
    found = {path.stem: read_annotations(path) for path in (shared / "annotations").glob("*/*")}
    counts = {name: len(read.regions) for name, read in found.items() if read.regions}
    asap = {"CMU-1_classification": 4, "CMU-1_detection": 23, "CMU-1_segmentation": 4}
    assert counts == {**asap, "qupath-polygon-cell-classified": 4}
    assert {why for read in found.values() for why in read.skipped} == {"no class", "not an area"}
    nuclei = read_annotations(shared / "slides/monusac_A9K0_3.xml").regions
    assert [region.label for region in nuclei] == ["Neutrophil"] * 5
    assert nuclei[0].area.area == pytest.approx(836.5, rel=0.01)  # ImageScope's own figure
