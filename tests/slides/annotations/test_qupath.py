import json
import math

import numpy as np
import pytest
import shapely
from made_slides import box, feature, write_geojson

from fewpatch.slides.annotations import qupath
from fewpatch.slides.annotations.regions import read_annotations

SQUARE = shapely.box(10, 20, 74, 84)


def test_tiles_are_locked_and_marked_by_their_class_alone(tmp_path):
    classes, colours = ['50% "a"', "间质"], [(1, 2, 3), (4, 5, 6)]
    tiles = qupath.format_tiles([100, 164], [50, 50], 64, [[0.25, 0.75], [1, 0]], classes, colours, origin=(10, 20))
    qupath.write_features(tmp_path / "a.geojson", tiles)
    first, _ = json.loads((tmp_path / "a.geojson").read_bytes())["features"]
    assert first["geometry"]["coordinates"] == [box(90, 30, 154, 94, 1)]
    assert first["properties"] == {
        "objectType": "tile",
        "classification": {"name": "间质: predicted", "color": [4, 5, 6]},
        "isLocked": True,
        "measurements": {'prob_50% "a"': 0.25, "prob_间质": 0.75},
    }


@pytest.mark.parametrize(
    "geometry", [shapely.MultiPolygon([SQUARE]), shapely.GeometryCollection([SQUARE, shapely.Point(0, 0)])]
)
def test_one_part_is_written_as_a_polygon(geometry):
    measured = {"n": np.float32(2), "bad": math.nan}
    written = json.loads(qupath.format_area(geometry, label="a", measurements=measured, origin=(10, 20)))
    assert written["geometry"]["type"] == "Polygon"
    assert shapely.geometry.shape(written["geometry"]).bounds == (0, 0, 64, 64)
    assert written["properties"]["measurements"] == {"n": 2}
    assert "isLocked" not in written["properties"]


@pytest.mark.parametrize(
    ("label", "parts"),
    [
        ("tumour", ["tumour"]),
        ("grade:3", ["grade", "3"]),
        (":a::b\nc:", ["a", "b c"]),
        ("Unfamiliar*", ["Unfamiliar*"]),
    ],
)
def test_a_prediction_is_no_label_even_when_only_its_class_comes_back(tmp_path, label, parts):
    written = json.loads(qupath.format_area(SQUARE, label=label, predicted=True))
    assert written["properties"]["classification"]["name"].split(": ") == [*parts, "predicted"]
    assert written["properties"]["isLocked"]
    split = feature(None, box(1, 1, 2, 2), classification={"names": [*parts, "predicted"]})
    derived = feature(None, box(1, 1, 2, 2), classification={"names": [*parts, "predicted", "Positive"]})
    read = read_annotations(write_geojson(tmp_path / "a.geojson", written, split, derived))
    assert (read.regions, read.skipped) == ((), {"predicted": 3})


def test_a_prediction_that_the_user_reclassified_is_a_label(tmp_path):
    written = json.loads(qupath.format_area(SQUARE, label="a", predicted=True, measurements={"area_mm2": 1}))
    written["properties"]["classification"]["name"] = "b"
    assert read_annotations(write_geojson(tmp_path / "a.geojson", written)).regions[0].label == "b"
