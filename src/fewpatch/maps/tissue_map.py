"""TissueMap: a probability for every token of tissue. Outlines, pictures, lesions and areas all come from it."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt
import shapely

from fewpatch.maps.outlines import outlines
from fewpatch.patches.patchset import Mask
from fewpatch.slides.tokens import TokenGrid, Window

OFF_TISSUE = -1
FULL = 255
_BAND_ROWS = 256


@dataclass(frozen=True, eq=False)
class TissueMap:
    """`levels` is (classes + 1, rows, columns), from 0 to FULL: each class's probability, then `unfamiliar`.

    Off tissue, all are 0.
    """

    grid: TokenGrid
    classes: tuple[str, ...]
    levels: npt.NDArray[np.uint8]

    @cached_property
    def calls(self) -> npt.NDArray[np.int16]:
        """Each token's likeliest class, or OFF_TISSUE."""
        calls = np.empty(self.grid.shape, np.int16)
        for top in range(0, len(calls), _BAND_ROWS):
            band = self.levels[:-1, top : top + _BAND_ROWS]
            calls[top : top + _BAND_ROWS] = np.where(band.any(0), band.argmax(0), OFF_TISSUE)
        return calls

    @property
    def unfamiliar(self) -> Mask:
        return np.asarray(self.levels[-1] > 0)


def trace_groups(
    grid: TokenGrid, groups: npt.NDArray[np.integer], window: Window = np.s_[0:, 0:]
) -> npt.NDArray[np.object_]:
    """A MultiPolygon in level-0 pixels for each value 0, 1, ... in a window of `groups`. Negative ones are in none."""
    corner = window[1].start, window[0].start
    return np.asarray(shapely.transform(outlines(groups[window]), lambda xy: grid.to_level0(xy + corner)))


def split_blocks(shape: tuple[int, int], side: int) -> list[Window]:
    """Windows of at most `side` by `side` that cover a grid."""
    starts = itertools.product(range(0, shape[0], side), range(0, shape[1], side))
    return [np.s_[top : min(top + side, shape[0]), left : min(left + side, shape[1])] for top, left in starts]
