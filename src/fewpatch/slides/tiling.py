"""Grid: the square tiles that a slide is cut into, at whole level-0 pixels."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.slides.slide import Slide
from fewpatch.slides.stored_tiles import StoredTiles

Ints = npt.NDArray[np.int64]

MAX_ENLARGEMENT = 2.2  # a 20× scan may stand in for a 40× one, with a warning
MAX_TILES = 50_000_000
_WARN_ENLARGEMENT = 1.25
_SAME_FIELD = 1.4  # scanners differ by less than this at one magnification, and magnifications by more
_STRIPE_PX = 8192


@dataclass(frozen=True)
class Grid:
    """Tile (row, column) has side `extent` and its top-left corner at origin + stride × (column, row).

    All lengths are level-0 pixels, which are `mpp` µm each. Every tile lies wholly on the slide.
    """

    origin: tuple[int, int]
    stride: int
    extent: int
    rows: int
    columns: int
    mpp: float

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, columns)."""
        return self.rows, self.columns

    def positions(self, rows: npt.ArrayLike, columns: npt.ArrayLike) -> tuple[Ints, Ints]:
        """The top-left corners (x, y) of these tiles."""
        x, y = self.origin
        return x + np.asarray(columns, np.int64) * self.stride, y + np.asarray(rows, np.int64) * self.stride

    def tile_indices(self, x: npt.ArrayLike, y: npt.ArrayLike) -> tuple[Ints, Ints]:
        """The (rows, columns) of the tiles whose top-left corners are at, or last before, these positions."""
        left, top = self.origin
        return (np.asarray(y, np.int64) - top) // self.stride, (np.asarray(x, np.int64) - left) // self.stride

    def find_nearest(self, x: Ints, y: Ints) -> tuple[Ints, Ints]:
        """The (rows, columns) of the tiles whose top-left corners are nearest to these positions."""
        rows, columns = self.tile_indices(x + self.stride // 2, y + self.stride // 2)
        return rows.clip(0, self.rows - 1), columns.clip(0, self.columns - 1)


def to_level0_px(slide: Slide, length_px: int, at_mpp: float) -> int:
    """The level-0 length of `length_px` pixels at `at_mpp`.

    It is a multiple of the nearest power of two to the scale. So a scan at twice the resolution gets exactly twice
    the length, and tiles start on whole pixels of the level that they are read from.
    """
    scale = at_mpp / slide.mpp
    unit: int = 2 ** max(round(math.log2(scale)), 0)
    return unit * max(round(length_px * scale / unit), 1)


def patch_extent(slide: Slide, size_px: int, at_mpp: float) -> int:
    """A patch's side in level-0 pixels. A slide that lacks the detail is refused."""
    if size_px < 1 or not 0 < at_mpp < math.inf:
        raise InputError(f"{slide.path}: cannot cut patches of {size_px} px at {at_mpp} µm/px. Give positive values.")
    if slide.mpp > MAX_ENLARGEMENT * at_mpp:
        raise InputError(
            f"{slide.path}: its finest level is {slide.mpp:.3g} µm/px, far too coarse for patches at {at_mpp:.3g} "
            "µm/px. Use the full-resolution scan."
        )
    if slide.mpp > _WARN_ENLARGEMENT * at_mpp:
        log.warning(f"{slide.path}: enlarged from {slide.mpp:.3g} to {at_mpp:.3g} µm/px, so fine detail is missing.")
    return to_level0_px(slide, size_px, at_mpp)


def make_grid(slide: Slide, size_px: int, at_mpp: float, stride_px: int | None = None) -> Grid:
    """The grid of patches of `size_px` at `at_mpp`, `stride_px` of their own pixels apart, from level-0 (0, 0).

    For a slide with stored tiles, it is the lattice that lies nearest to those, and may reach past the slide.
    """
    if slide.stored:
        return _fit_grid(slide, slide.stored, size_px * at_mpp)
    extent = patch_extent(slide, size_px, at_mpp)
    if stride_px is not None and stride_px < 1:
        raise InputError(f"{slide.path}: the stride is {stride_px} px. Give 1 or more.")
    stride = to_level0_px(slide, stride_px or size_px, at_mpp)
    rows, columns = (max((side - extent) // stride + 1, 0) for side in (slide.height, slide.width))
    if rows * columns > MAX_TILES:
        raise InputError(f"{slide.path}: {rows * columns:,} tiles are more than {MAX_TILES:,}. Use a larger stride.")
    return Grid((0, 0), stride, extent, rows, columns, slide.mpp)


def _fit_grid(slide: Slide, tiles: StoredTiles, side_um: float) -> Grid:
    own_um = tiles.extent * slide.mpp
    if not 1 / _SAME_FIELD < own_um / side_um < _SAME_FIELD:
        raise InputError(
            f"{tiles.file.path}: its tiles are {own_um:.0f} µm wide, but those of the model or the other slides are "
            f"{side_um:.0f}. Extract all features at one magnification, and check the slide's µm/px."
        )
    x, y = (tiles.corners[0] % tiles.stride).tolist()
    columns, rows = (tiles.corners.max(0) // tiles.stride + 1).tolist()
    if rows * columns > MAX_TILES:
        raise InputError(f"{tiles.file.path}: its coords span over {MAX_TILES:,} tiles. Check that they are pixels.")
    return Grid((x, y), tiles.stride, tiles.extent, rows, columns, slide.mpp)


def reading_order(slide: Slide, x: Ints, y: Ints, downsample: float) -> Ints:
    """An order of positions that decodes each stored tile about once: row by row, down one stripe after another.

    A stripe is narrow enough for the stored tiles of one row to be still in the cache when the next row needs them.
    """
    stripe = round(_STRIPE_PX * slide.downsamples[slide.level_for(downsample)])
    return np.lexsort((x, y, x // stripe)).astype(np.int64)
