"""Finding tissue by its colour against the slide's own glass.

No threshold is taken from the split between dark and light pixels, as Otsu's is: that loses fat, and cuts a picture
that is all tissue in two.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt
from PIL import Image

from fewpatch.console import log
from fewpatch.slides.readers.pyramid import Pixels
from fewpatch.slides.slide import Slide
from fewpatch.slides.tiling import Grid, Ints

Mask = npt.NDArray[np.bool_]
TissueRule = Literal["detect", "keep-ink", "everything"]

MASK_MPP = 4.0  # the walls of fat cells are still seen
MAX_MASK_PIXELS = 24_000_000
MIN_TISSUE_SHARE = 0.03  # of a tile; a patch of fat is mostly empty
MAX_HOLE_UM2 = 25_000  # the inside of a large fat cell

_BAND_PIXELS = 1 << 18
_INK_FRINGE_PX = 3
_TISSUE_TINT, _INK_TINT = (0, 158, 115), (230, 159, 0)


@dataclass(frozen=True, eq=False)
class Tissue:
    """Masks of tissue and of pen ink that span a level-0 frame of `width` by `height` pixels, `mpp` µm each."""

    mask: Mask
    ink: Mask
    width: int
    height: int
    mpp: float

    @property
    def area_mm2(self) -> float:
        """The area of the tissue mask."""
        return float(self.mask.mean()) * self.width * self.height * self.mpp**2 / 1e6

    def tiles(self, grid: Grid) -> Mask:
        """Which tiles hold tissue: (rows, columns)."""
        x, y = grid.positions(np.arange(grid.rows), np.arange(grid.columns))
        left, right = _find_inner_span(x, grid.extent, self.width, self.mask.shape[1])
        top, bottom = _find_inner_span(y, grid.extent, self.height, self.mask.shape[0])
        kept = np.zeros(grid.shape, bool)
        for row, (first, last) in enumerate(zip(top, bottom, strict=True)):
            sums = np.concatenate([[0], self.mask[first:last].sum(axis=0).cumsum()])
            kept[row] = sums[right] - sums[left] >= MIN_TISSUE_SHARE * (right - left) * (last - first)
        return kept


def _find_inner_span(starts: Ints, extent: int, side: int, mask_side: int) -> tuple[Ints, Ints]:
    """The mask pixels well inside each tile, so that the blurred edge of a neighbour's tissue does not count."""
    scale = mask_side / side
    middle = np.minimum((starts + extent / 2) * scale, mask_side - 1).astype(np.int64)
    first, last = np.ceil(starts * scale + 0.5), np.floor((starts + extent) * scale - 0.5)
    return np.minimum(first.astype(np.int64), middle), np.maximum(last.astype(np.int64), middle + 1)


def find_tissue(slide: Slide, rule: TissueRule = "detect") -> Tissue:
    """Every piece of tissue, however small. "keep-ink" is for blue and green stains, which look like ink.

    What cannot be read counts as tissue, so that a scan reaches it and reports it.
    """
    if rule == "everything":
        return Tissue(np.ones((1, 1), bool), np.zeros((1, 1), bool), slide.width, slide.height, slide.mpp)
    from scipy import ndimage

    downsample = max(MASK_MPP / slide.mpp, math.sqrt(slide.width * slide.height / MAX_MASK_PIXELS), 1)
    # A level that is a little coarser than wanted saves reading one that is many times larger.
    downsample = max(downsample, slide.downsamples[slide.level_for(1.3 * downsample)])
    pixels, damaged = slide.overview(downsample)
    glass = _measure_glass(pixels)
    is_grey = not np.ptp(_sample(pixels), axis=-1).any()
    stained, vivid, ink = (np.empty(damaged.shape, bool) for _ in range(3))
    step = max(_BAND_PIXELS // pixels.shape[1], 1)
    for top in range(0, len(pixels), step):
        band = slice(top, top + step)
        stained[band], vivid[band], ink[band] = _classify(pixels[band], glass, is_grey, rule == "keep-ink")
    del pixels

    # Strokes are wide; a lone blue or black pixel is a nucleus or pigment.
    ink = _grow(~_grow(~ink, 1), 1)
    mask = stained & (vivid | ~_grow(ink, _INK_FRINGE_PX)) & ~ink
    gaps, count = ndimage.label(~mask)
    sizes = np.zeros(count + 1, np.int64)
    np.add.at(sizes, gaps.ravel(), 1)  # bincount would copy the labels as int64
    is_hole = sizes * (downsample * slide.mpp) ** 2 <= MAX_HOLE_UM2
    is_hole[np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]])] = False
    mask |= is_hole[gaps] | damaged
    ink &= ~mask
    if np.count_nonzero(ink) > np.count_nonzero(mask):
        log.warning(
            f"{slide.path}: more was left out as pen ink than was kept as tissue. Look at the mask that `inspect` "
            "draws; for a blue or green stain, give --tissue keep-ink."
        )
    return Tissue(mask, ink, slide.width, slide.height, slide.mpp)


def _sample(pixels: Pixels) -> Pixels:
    step = max(round(math.sqrt(pixels.shape[0] * pixels.shape[1] / 100_000)), 1)
    return pixels[::step, ::step]


def _measure_glass(pixels: Pixels) -> npt.NDArray[np.float32]:
    """The usual colour of bright, even, nearly grey pixels, or white where there are none."""
    sample = _sample(pixels).astype(np.int16)
    here, beside = sample[:, 1:], sample[:, :-1]
    low, high = here.min(axis=-1), here.max(axis=-1)
    is_glass = (low > 170) & (high - low < 24) & (np.abs(here - beside).max(axis=-1) <= 2)
    is_glass &= low < 254  # pure white is what scanners put where they did not look
    if is_glass.sum() <= 0.01 * is_glass.size:
        return np.full(3, 250, np.float32)
    return np.asarray(np.median(here[is_glass], axis=0), np.float32)


def _classify(pixels: Pixels, glass: npt.NDArray[np.float32], is_grey: bool, keep_ink: bool) -> tuple[Mask, Mask, Mask]:
    """Which pixels are stained, which of those are plainly H&E, and which have the colour of ink."""
    red, green, blue = (pixels[..., channel] * (255 / glass[channel]) for channel in range(3))
    low, high = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    depth, chroma = 255 - low, high - low
    magenta = np.minimum(red, blue) - green  # both haematoxylin and eosin take out green most
    # Dust, shadows and the coverslip's edge are grey, so the darker a pixel is, the more colour it must have.
    stained = (depth >= 10) & ((magenta >= 1.5 + 0.04 * depth) | (chroma >= 8 + 0.12 * depth))
    if is_grey:
        stained = depth >= 20
    ink = (high < 80) & (chroma < 25) & (magenta < 8)
    if not keep_ink:
        ink |= green - red > np.maximum(0.16 * depth, 12)
        ink |= (high < 105) & (green > red + 3)
        ink |= (blue - np.maximum(red, green) > np.maximum(0.4 * depth, 50)) & (magenta < 0.08 * depth)
    return stained, magenta >= 20, ink


def _grow(mask: Mask, steps: int) -> Mask:
    """Dilate by a square. Shifted copies are many times faster here than scipy's general filter."""
    mask = mask.copy()
    for _ in range(steps):
        for view in mask, mask.T:
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return mask


def tissue_preview(slide: Slide, tissue: Tissue | None = None, grid: Grid | None = None, max_px: int = 1024) -> Pixels:
    """A thumbnail with the tissue outlined in green, the rest dimmed and ink in orange.

    With a grid, the outline is that of the tiles which are kept.
    """
    tissue = tissue or find_tissue(slide)
    picture = slide.thumbnail(max_px)
    height, width, _ = picture.shape

    def fit(mask: Mask) -> Mask:
        return np.asarray(Image.fromarray(mask).convert("L").resize((width, height), Image.Resampling.BOX)) > 64

    kept = fit(tissue.mask)
    if grid is not None:
        x, y = (np.arange(width) + 0.5) * slide.width / width, (np.arange(height) + 0.5) * slide.height / height
        margin = (grid.extent - grid.stride) / 2  # overlapping tiles are each drawn as their middle
        rows, columns = grid.tile_indices(np.floor(x - margin), np.floor(y - margin))
        padded = np.pad(tissue.tiles(grid), 1)
        kept = padded[np.ix_(rows.clip(-1, grid.rows) + 1, columns.clip(-1, grid.columns) + 1)]
    picture[~kept] = picture[~kept] * 0.8
    picture[fit(tissue.ink)] = _INK_TINT
    picture[_grow(kept, 2) & ~kept] = _TISSUE_TINT
    return picture
