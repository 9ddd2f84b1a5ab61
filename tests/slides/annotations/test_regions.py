import gzip
import json
import math
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from made_slides import box, feature, write_asap, write_geojson, write_imagescope

from fewpatch.errors import InputError
from fewpatch.slides.annotations import files, qupath
from fewpatch.slides.annotations import regions as annotations
from fewpatch.slides.annotations.regions import read_annotations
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
        totals[region.label] = totals.get(region.label, 0) + region.geometry.area / 64**2
    return totals


def labelled(tmp_path, *features):
    places, notes = label_tiles(read_annotations(write_geojson(tmp_path / "a.geojson", *features)), GRID, 640, 448)
    return {(row.x, row.y): row.label for row in places.itertuples()}, " ".join(notes)


@pytest.mark.parametrize("suffix", [".geojson", ".json", ".geojson.gz", ".geojson.zip", ".zip", ".GEOJSON"])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: [f], lambda f: {"features": [f]}])
def test_every_form_of_geojson_is_known_and_read(tmp_path, suffix, wrap):
    data = json.dumps(wrap(feature(" Tumör ", OUTER, HOLE)), ensure_ascii=False).encode("utf-8-sig")
    path = tmp_path / f"a{suffix}"
    if suffix.endswith("zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.geojson", data)
    else:
        path.write_bytes(gzip.compress(data) if suffix.endswith("gz") else data)
    assert files.sniff_format(path) == "readable"
    assert areas(path) == {"Tumör": 12}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("label", ["Tumör", "Nécrose à 5 µm"])
def test_text_in_any_usual_encoding_is_read(tmp_path, encoding, label):
    (tmp_path / "a.json").write_text(json.dumps([feature(label, OUTER)], ensure_ascii=False), "utf-8")
    write_asap(tmp_path / "a.xml", (label, OUTER))
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), encoding)
        assert (files.sniff_format(path), areas(path)) == ("readable", {label: 16})


def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path):
    path = write_asap(tmp_path / "a.xml", ("Опухоль", OUTER))
    path.write_text('<?xml version="1.0" encoding="windows-1251"?>' + path.read_text("utf-8"), "cp1251")
    assert areas(path) == {"Опухоль": 16}


@pytest.mark.parametrize("as_text", [json.dumps, repr])
def test_properties_that_became_text_are_read(tmp_path, as_text):
    drawn = feature(None, OUTER, classification=as_text({"name": "Tumor", "color": [1, 2, 3]}))
    predicted = feature("a", OTHER, metadata=as_text({"fewpatch": "prediction"}))
    (region,) = read_annotations(write_geojson(tmp_path / "a.geojson", drawn, predicted)).regions
    assert (region.label, region.colour) == ("Tumor", (1, 2, 3))


def test_regions_keep_their_colours_and_names(tmp_path):
    old = feature(None, OTHER, classification={"name": "b", "colorRGB": -3670016})
    geojson = write_geojson(
        tmp_path / "a.geojson", feature("a", OUTER, name="Core 1"), old, feature(None, HOLE, classification="c")
    )
    asap = write_asap(tmp_path / "a.xml", ("a", OUTER), ("b", OTHER))
    groups = '<AnnotationGroups><Group Name="a" Color="#0102ff"/></AnnotationGroups></ASAP'
    asap.write_text(asap.read_text().replace("Type=", 'Name="n" Color="#F4FA58" Type=').replace("</ASAP", groups))
    scope = write_imagescope(tmp_path / "b.xml", ('a" LineColor="65281', [(OUTER, {"Text": "edge"})]))
    found = [
        (region.colour, region.name) for path in (geojson, asap, scope) for region in read_annotations(path).regions
    ]
    assert found[:3] == [((200, 0, 0), "Core 1"), ((200, 0, 0), None), (None, None)]
    assert found[3:] == [((1, 2, 255), "n"), ((244, 250, 88), "n"), ((1, 255, 0), "edge")]


def test_classified_points_and_lines_are_marks_moved_and_clipped_like_regions(tmp_path):
    path = write_geojson(
        tmp_path / "a.geojson",
        feature("Ignore*", OUTER),
        feature("a", 100, 100, kind="Point"),
        feature("b", [1, 2], [3, 4], [900, 4], kind="MultiPoint"),
        feature("c", [0, 0], [900, 0], kind="LineString"),
        feature("d", 900, 900, kind="Point"),
    )
    read = read_annotations(path, SimpleNamespace(width=640, height=448), offset=(10, 20))
    wanted = ["POINT (110 120)", "MULTIPOINT (11 22, 13 24)", "LINESTRING (10 20, 640 20)"]
    assert [(mark.id, mark.label) for mark in read.marks] == [("2", "a"), ("3", "b"), ("4", "c")]
    assert shapely.equals([mark.geometry for mark in read.marks], shapely.from_wkt(wanted)).all()
    assert (read.regions, read.skipped) == ((), {"ignored": 1, "outside": 1})
    assert [area.bounds for area in read.ignored] == [(74, 84, 330, 340)]


@pytest.mark.parametrize("tumour", ["_0", "Tumor", "metastases"])
def test_camelyon_groups(tmp_path, tumour):
    path = write_asap(tmp_path / "a.xml", ("None", HOLE), (tumour, OUTER), ("None", OTHER), ("normal", box(1, 1, 2, 2)))
    assert areas(path) == {"Tumor": 12, "normal": 1}
    assert [area.bounds for area in read_annotations(path).undecided] == [(320, 64, 576, 256)]
    tiles, _ = label_tiles(read_annotations(path), GRID, 640, 448)
    assert tiles["label"].value_counts().to_dict() == {"Tumor": 11, "normal": 1}


def test_all_that_is_skipped_is_counted(tmp_path):
    path = write_geojson(
        tmp_path / "a.geojson",
        feature(None, OUTER, classification={"names": ["Tumor", "High"]}),
        feature("Ignore*", HOLE),
        feature("Region*", box(0, 0, 3, 9)),
        feature(None, 3, 4, kind="Point"),
        feature(None, OTHER),
        feature("a", OTHER, objectType="cell"),
        feature("a", OTHER, objectType="tile", measurements=[{"name": "prob_a", "value": 1}]),
        feature("a", OTHER, metadata={"fewpatch": "prediction"}),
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
        ("a.xml", b""),
        ("a.xml", b'<!DOCTYPE a [<!ENTITY e "text">]><Annotations>&e;</Annotations>'),
    ],
    ids=range(9),
)
def test_bad_and_oversized_files_are_named(tmp_path, monkeypatch, name, data):
    monkeypatch.setattr(files, "MAX_ANNOTATION_BYTES", 200_000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=name):
        read_annotations(tmp_path / name)


@pytest.mark.parametrize("name, text", [("a.geojson", "[{}, {}, {}, "), ("a.xml", "<a><b/><b/><b/>")])
def test_too_many_parts_are_refused_before_parsing(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr("fewpatch.slides.annotations.files.MAX_NODES", 3)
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


def test_a_small_region_gives_a_centred_patch_and_a_tiny_one_only_if_its_class_has_none(tmp_path):
    small, tiny, tinier = box(110, 110, 150, 150, 1), box(300, 300, 310, 310, 1), box(400, 100, 404, 104, 1)
    found, _ = labelled(tmp_path, feature("a", small), feature("b", tinier), feature("b", tiny))
    assert found == {(98, 98): "a", (273, 273): "b"}
    assert labelled(tmp_path, feature("a", small), feature("a", tiny))[0] == {(98, 98): "a"}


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


def test_class_colours_are_distinct_and_stable():
    assert len(set(class_colours(100))) == 100
    assert class_colours(100)[:15] == class_colours(15)


def test_real_exports(shared):
    found = {path.stem: read_annotations(path) for path in (shared / "annotations").glob("*/*")}
    counts = {name: len(read.regions) for name, read in found.items() if read.regions}
    asap = {"CMU-1_classification": 4, "CMU-1_detection": 23, "CMU-1_segmentation": 4}
    assert counts == {**asap, "qupath-polygon-cell-classified": 4}
    assert {why for read in found.values() for why in read.skipped} == {"no class", "not an area"}
    assert sorted(mark.label for read in found.values() for mark in read.marks) == ["benign", "cell"]
    nuclei = read_annotations(shared / "slides/monusac_A9K0_3.xml").regions
    assert [region.label for region in nuclei] == ["Neutrophil"] * 5
    assert nuclei[0].geometry.area == pytest.approx(836.5, rel=0.01)  # ImageScope's own figure
