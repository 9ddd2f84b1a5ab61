"""Outlines, tiles and lesions on known shapes."""

import json
import math

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fewpatch.maps.heatmap import Heatmap, read_tiles
from fewpatch.maps.outlines import outlines
from fewpatch.maps.overlays import region_features, tile_features
from fewpatch.maps.tissue_map import FULL, TissueMap
from fewpatch.maps.verdict.lesions import find_lesions
from fewpatch.slides.tiling import Grid
from fewpatch.slides.tokens import TokenGrid
from fewpatch.storage.files import write_csv

COLOURS = (0, 0, 200), (200, 0, 0)


def heatmap(*lines, stride=200, extent=200, mpp=0.5):
    """Tiles of 0.1 mm. A digit is the tumour's probability in tenths, "?" an unfamiliar 0.8, and a space glass."""
    letters = np.array([list(line) for line in lines])
    rows, columns = np.nonzero(letters != " ")
    tumour = np.array([int(letter.replace("?", "8")) / 10 for letter in letters[rows, columns]])
    grid = Grid((0, 0), stride, extent, *letters.shape, mpp)
    probabilities = np.column_stack([1 - tumour, tumour])
    return Heatmap(grid, ("normal", "tumour"), rows, columns, probabilities, letters[rows, columns] == "?")


def lesions_of(tiles):
    layers = tiles.probabilities[:, 1], np.ones(len(tiles), bool), tiles.unfamiliar
    return find_lesions(tiles.squares, *map(tiles.layer, layers), threshold=0.5)


@given(
    arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(-1, 2), fill=st.nothing())
)
def test_outlines_equal_the_union_of_squares(groups):
    shapes = outlines(groups)
    assert len(shapes) == groups.max() + 1
    for group, shape in enumerate(shapes):
        naive = shapely.union_all([shapely.box(x, y, x + 1, y + 1) for y, x in np.argwhere(groups == group)])
        assert shape.is_valid
        assert shape.symmetric_difference(naive).area == 0


def test_regions_keep_holes_and_outline_unfamiliar_tissue_over_its_class():
    tiles = heatmap("9999 ", "91?9 ", "9999 ")
    levels = np.rint([FULL * tiles.layer(values) for values in (*tiles.probabilities.T, tiles.unfamiliar)])
    tissue_map = TissueMap(tiles.squares, tiles.classes, levels.astype(np.uint8))
    features = [json.loads(text) for text in region_features(tissue_map, COLOURS, (100, 40))]
    shapes = {
        f["properties"]["classification"]["name"].removesuffix(": predicted"): shapely.geometry.shape(f["geometry"])
        for f in features
    }
    assert shapes["tumour"].equals(shapely.box(-100, -40, 700, 560) - shapely.box(100, 160, 300, 360))
    assert shapes["normal"].equals(shapely.box(100, 160, 300, 360))
    assert shapes["Unfamiliar*"].equals(shapely.box(300, 160, 500, 360))
    assert [f["properties"]["measurements"]["area_mm2"] for f in features] == [0.01, 0.11, 0.01]


def test_speckled_regions_are_coarsened_and_keep_their_areas(monkeypatch):
    tumour = np.random.default_rng(0).random((201, 151)) < 0.2
    levels = FULL * np.array([~tumour, tumour, np.zeros_like(tumour)], np.uint8)
    tissue_map = TissueMap(TokenGrid(16, 151 * 16 - 5, 201 * 16, 0.5), ("normal", "tumour"), levels)
    monkeypatch.setattr("fewpatch.maps.overlays.MAX_CORNERS", 5000)
    shapes = shapely.from_geojson(list(region_features(tissue_map, COLOURS, (0, 0))))
    assert shapely.get_num_coordinates(shapes).sum() < 3 * 5000
    assert shapely.union_all(shapes).equals(shapely.box(0, 0, 151 * 16 - 5, 201 * 16))
    assert shapes[1].area / shapely.area(shapes).sum() == pytest.approx(0.2, abs=0.015)


def test_overlapping_tiles_count_only_their_centres():
    overlapping = heatmap("9?", stride=100, extent=400)
    features = [json.loads(text) for text in tile_features(overlapping, COLOURS, (0, 0))]
    assert [shapely.geometry.shape(f["geometry"]).bounds for f in features] == [
        (150, 150, 250, 250),
        (250, 150, 350, 250),
    ]
    assert [f["properties"]["measurements"]["unfamiliar"] for f in features] == [0, 1]
    assert overlapping.squares.measure_mm2(overlapping.layer(overlapping.unfamiliar)) == pytest.approx(0.0025)


def test_a_heatmap_survives_its_table(tmp_path):
    written = heatmap(" 9?", "13 ", stride=100)
    write_csv(tmp_path / "tiles.csv", written.table())
    read = read_tiles(tmp_path / "tiles.csv", written.grid, written.classes)
    for field in "rows", "columns", "probabilities", "unfamiliar":
        np.testing.assert_allclose(getattr(read, field), getattr(written, field))


def test_known_shapes():
    lesions = lesions_of(heatmap("999900777", "999900707", "999900777", "000000000", "?0600 040", "060000000"))
    block, ring, corners = lesions.table.to_dict("records")
    assert block == pytest.approx(
        {
            "lesion": 1,
            "area_mm2": 0.12,
            "diameter_mm": 0.5,
            "solidity": 1,
            "eccentricity": math.sqrt(1 - (3 / 4) ** 2),
            "mean_probability": 0.9,
            "unfamiliar_share": 0,
            "centre_x": 400,
            "centre_y": 300,
        }
    )
    assert (ring["area_mm2"], ring["solidity"], ring["eccentricity"]) == pytest.approx((0.08, 8 / 9, 0))
    assert ring["diameter_mm"] == pytest.approx(0.3 * math.sqrt(2))
    assert (corners["area_mm2"], corners["unfamiliar_share"]) == pytest.approx((0.03, 1 / 3))
    expected = {
        "lesion_count": 3,
        "lesion_area_mm2": 0.23,
        "confident_area_mm2": 0.12,
        "lesion_share": 23 / 53,
        "largest_diameter_mm": 0.5,
        "max_probability": 0.9,
        "mean_probability": (12 * 0.9 + 8 * 0.7 + 0.8 + 2 * 0.6 + 0.4) / 53,
    }
    assert {name: lesions.features[name] for name in expected} == pytest.approx(expected)


def test_a_slanted_lesion_has_the_eccentricity_of_its_pixels():
    from skimage.measure import regionprops

    lines = "9900", "0990", "0099"
    fine = np.kron(np.array([list(line) for line in lines]) == "9", np.ones((50, 50), int))
    found = lesions_of(heatmap(*lines)).features["largest_eccentricity"]
    assert found == pytest.approx(regionprops(fine)[0].eccentricity, abs=1e-3)


def test_sizes_are_physical():
    coarse, fine = heatmap("990", "090"), heatmap("990", "090", stride=400, extent=400, mpp=0.25)
    assert lesions_of(coarse).features == pytest.approx(lesions_of(fine).features)


def test_no_lesion():
    lesions = lesions_of(heatmap("04", "0 "))
    assert lesions.table.empty
    assert {name for name, value in lesions.features.items() if value} == {"max_probability", "mean_probability"}
