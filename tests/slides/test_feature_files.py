"""Reading feature files, and placing their tiles on slides."""

import h5py
import made_features
import made_slides
import numpy as np
import pytest
from made_features import TILE, TOOLS

from fewpatch.errors import InputError
from fewpatch.slides.feature_files import read_feature_file, read_features
from fewpatch.slides.feature_slides import open_with_features
from fewpatch.slides.stored_tiles import NO_TILE


@pytest.mark.parametrize("tool", TOOLS)
def test_tiles_are_placed_in_level_0_pixels(tool, tmp_path):
    slide = made_slides.write_slide(tmp_path / "s.tif", mpp=0.2527)
    file = made_features.write_features(tmp_path / "s.h5", tool, mpp=0.2527)
    tiles = open_with_features(slide, file, None, False).stored
    assert np.array_equal(tiles.corners, made_features.lay_tiles(tool))
    assert (tiles.extent, tiles.stride, tiles.file.origin.tool) == (TILE, TILE, tool)


def test_a_point_finds_the_tile_that_holds_it_as_a_loop_does(tmp_path):
    file = made_features.write_features(tmp_path / "s.h5", "CLAM")
    tiles = open_with_features(file, file, 0.5, False).stored
    points = np.random.default_rng(0).uniform(0, 400, (300, 2))
    for point, row in zip(points, tiles.locate(points), strict=True):
        distances = [np.abs(corner + TILE / 2 - point).max() for corner in tiles.corners]
        assert row == (np.argmin(distances) if min(distances) <= TILE / 2 + 1 else NO_TILE)


@pytest.mark.parametrize("rows", [[7, 2, 7, 30], [5, 4, 3], [0]])
def test_rows_come_in_the_order_asked_for(rows, tmp_path):
    path = made_features.write_features(tmp_path / "s.h5", "TRIDENT")
    with h5py.File(path) as file:
        assert np.array_equal(read_features(path, np.array(rows)), file["features"][:][rows].astype(np.float16))


def test_a_file_alone_shows_where_its_tiles_lie(tmp_path):
    file = made_features.write_features(tmp_path / "s.h5", "TRIDENT")
    slide = open_with_features(file, file, None, False)
    shown = slide.read(0, 0, slide.width, slide.height, 7 * 8, 5 * 8)[4::8, 4::8, 0] < 250
    assert shown.tolist() == [[letter != "." for letter in row] for row in made_slides.LAYOUT]
    assert slide.stored.is_nominal and not open_with_features(file, file, 0.46, False).stored.is_nominal


GOOD = {"features": np.ones((4, 3)), "coords": np.array([[0, 0], [0, 8], [8, 0], [8, 8]])}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"coords": GOOD["coords"]}, "no array named features"),
        ({"features": np.ones(768)}, r"shape \(768,\)"),
        (GOOD | {"features": np.ones((5, 3))}, r"\(5, 3\) and coords of shape \(4, 2\)"),
        ({"features": np.ones(0), "coords": np.ones((0, 2))}, "holds no tiles"),
        (GOOD | {"coords": GOOD["coords"] - 4}, "negative"),
        (GOOD | {"coords": np.zeros((4, 2))}, "the same coords"),
        ({"features": np.ones((1, 3)), "coords": np.ones((1, 2))}, "too few to tell"),
        ({"feats": GOOD["features"], "coords": GOOD["coords"]}, "no unit"),
        (GOOD | {"features": np.full((4, 3), np.nan)}, "NaN or huge"),
        (GOOD | {"features": np.full((4, 3), 1e6)}, "NaN or huge"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(arrays, message, tmp_path):
    path = tmp_path / "bad.h5"
    with h5py.File(path, "w") as file:
        file.update(arrays)
    with pytest.raises(InputError, match=f"bad.h5: .*{message}"):
        open_with_features(path, path, 0.5, False)
        read_features(path, np.arange(4))


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    path = made_features.write_features(tmp_path / "s.h5", "STAMP")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="Copy it again"):
        read_feature_file(path)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_file_of_a_larger_slide_is_refused(tool, tmp_path):
    slide = made_slides.write_slide(tmp_path / "s.tif", made_slides.picture(("ab", "ab")))
    with pytest.raises(InputError, match="Check that it is this slide's"):
        open_with_features(slide, made_features.write_features(tmp_path / "s.h5", tool), None, False)
