"""Opening a slide together with its feature file, or the feature file alone where the slide is not at hand."""

import math
from pathlib import Path

import numpy as np

from fewpatch.errors import InputError
from fewpatch.slides.feature_files import FeatureFile, read_feature_file
from fewpatch.slides.readers.pyramid import Box, Facts, Pixels
from fewpatch.slides.slide import Slide
from fewpatch.slides.stored_tiles import NO_TILE, StoredTiles, place_tiles

_GLASS, _TILE = 255, 205  # grey levels
_LEVELS = 16


def open_with_features(source: Path, features: Path, mpp: float | None, override: bool) -> Slide:
    """The slide `source`, closed, with its `stored` tiles. If it is the feature file, it has no pixels of its own."""
    file = read_feature_file(features)
    if source == features:
        return _AbsentSlide(file, mpp, override)
    with Slide(source, mpp, override) as slide:
        slide.stored = place_tiles(file, slide.mpp)
    size = slide.width, slide.height
    if file.frame not in (None, size) or (slide.stored.corners.max(0) > np.add(size, slide.stored.extent)).any():
        right, bottom = file.frame or slide.stored.corners.max(0)
        raise InputError(
            f"{features}: it is of a slide that reaches to {right:,} by {bottom:,} px, but {source} has "
            f"{slide.width:,} by {slide.height:,}. Check that it is this slide's, and the slide's µm/px."
        )
    return slide


class _AbsentSlide(Slide):
    """It shows its tiles as grey squares. Its frame ends at the last of them, unless the file states one."""

    has_pixels = False

    def __init__(self, file: FeatureFile, given_mpp: float | None, override: bool) -> None:
        known = given_mpp if override else file.mpp or given_mpp
        mpp = known or file.nominal_mpp
        if mpp is None:
            raise InputError(
                f"{file.path}: it states no resolution. Give the slides themselves as DATA, or their µm/px at level 0 "
                "with --mpp or in a label table's mpp column."
            )
        tiles = place_tiles(file, mpp, is_nominal=known is None)
        self._footprint = _Footprint(tiles)
        super().__init__(file.path, mpp)
        self.stored = tiles

    def _open(self) -> "_Footprint":  # type: ignore[override]
        return self._footprint


class _Footprint:
    """A pyramid of any size that is drawn as it is read."""

    def __init__(self, tiles: StoredTiles) -> None:
        width, height = tiles.file.frame or (tiles.corners.max(0) + tiles.extent).tolist()
        self.facts = Facts(width, height, tuple(2.0**level for level in range(_LEVELS)))
        self._tiles = tiles

    def read(self, level: int, box: Box) -> Pixels:
        x, y, width, height = box
        step = math.ceil(self._tiles.extent / 2**level / 4)  # so few points in each tile are looked up
        rows, columns = np.mgrid[0:height:step, 0:width:step]
        points = (np.stack([x + columns, y + rows], axis=2) + step / 2) * 2**level
        greys = np.where(self._tiles.locate(points) == NO_TILE, _GLASS, _TILE).astype(np.uint8).reshape(rows.shape)
        return greys.repeat(step, 0).repeat(step, 1)[:height, :width, None].repeat(3, 2)
