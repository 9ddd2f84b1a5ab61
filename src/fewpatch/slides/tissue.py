"""Finding tissue by its colour against the slide's own glass.

No threshold is taken from the split between dark and light pixels, as Otsu's is: that loses fat, and cuts a picture
that is all tissue in two.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import numpy.typing as npt
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import Pixels
from fewpatch.slides.readers.samples import refuse_dark_field
from fewpatch.slides.slide import Slide
from fewpatch.slides.stain_or_ink import Mask, find_marks, grow, take_sample
from fewpatch.slides.tiling import Grid, Ints
from fewpatch.slides.tokens import TokenGrid

TissueRule = Literal["detect", "keep-ink", "everything"]

MASK_MPP = 4.0  # the walls of fat cells are still seen
MAX_MASK_PIXELS = 24_000_000
MIN_TISSUE_SHARE = 0.03  # of a tile; a patch of fat is mostly empty
MAX_HOLE_UM2 = 25_000  # the inside of a large fat cell
MIN_LUMEN_UM2 = 3_000  # about 60 µm across; smaller clefts are part of the tissue's texture

_TISSUE_TINT, _INK_TINT = (0, 158, 115), (230, 159, 0)


@dataclass(frozen=True, eq=False)
class Tissue:
    """Masks of tissue and of pen ink that span a level-0 frame of `width` by `height` pixels, `mpp` µm each.

    `filled` says from 0 to 255 how much of each pixel of the mask is tissue, which is less than all at its edges.
    """

    filled: npt.NDArray[np.uint8]
    ink: Mask
    width: int
    height: int
    mpp: float

    @cached_property
    def mask(self) -> Mask:
        return self.filled > 0

    @property
    def area_mm2(self) -> float:
        """The area of the tissue mask."""
        return float(self.filled.mean()) / 255 * self.width * self.height * self.mpp**2 / 1e6

    def cover(self, tokens: TokenGrid) -> Mask:
        """Which tokens are at least half tissue: (rows, columns)."""
        (rows, columns), (height, width) = tokens.shape, self.filled.shape
        right, bottom = columns * tokens.step * width / self.width, rows * tokens.step * height / self.height
        padding = (0, max(math.ceil(bottom) - height, 0)), (0, max(math.ceil(right) - width, 0))
        image = Image.fromarray(np.pad(self.filled, padding, mode="edge"))
        return (
            np.asarray(
                image.resize(
                    (columns, rows),
                    Image.Resampling.BILINEAR if columns > width else Image.Resampling.BOX,
                    (0, 0, right, bottom),
                )
            )
            > 127
        )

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
    """Every piece of tissue, however small. With "keep-ink", nothing blue or green is taken for ink.

    What cannot be read counts as tissue, so that a scan reaches it and reports it.
    """
    if rule == "everything":
        return Tissue(np.full((1, 1), 255, np.uint8), np.zeros((1, 1), bool), slide.width, slide.height, slide.mpp)
    from scipy import ndimage

    downsample = max(MASK_MPP / slide.mpp, math.sqrt(slide.width * slide.height / MAX_MASK_PIXELS), 1)
    # A level that is a little coarser than wanted saves reading one that is many times larger.
    downsample = max(downsample, slide.downsamples[slide.level_for(1.3 * downsample)])
    pixels, damaged = slide.overview(downsample)
    refuse_dark_field(slide.path, take_sample(pixels))
    marks = find_marks(pixels, keep_ink=rule == "keep-ink")
    brightness = pixels[..., 1].copy()
    del pixels
    gaps, count = ndimage.label(~marks.stain)
    sizes = np.zeros(count + 1, np.int64)
    np.add.at(sizes, gaps.ravel(), 1)  # bincount would copy the labels as int64
    gap_um2 = sizes * (downsample * slide.mpp) ** 2
    is_hole = gap_um2 <= MAX_HOLE_UM2
    is_hole[np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]])] = False
    mask = marks.stain | (is_hole[gaps] & ~marks.ink) | damaged
    if np.count_nonzero(marks.veiled) > np.count_nonzero(mask):
        raise InputError(
            f"{slide.path}: most of its tissue seems to lie under blue or green ink. If that colour is a stain, give "
            "--tissue keep-ink; otherwise clean the slide and scan it again."
        )
    is_lumen = is_hole & (gap_um2 > MIN_LUMEN_UM2) & _find_walled(gaps, marks.stain, count)
    lumens = is_lumen[gaps] & mask & ~damaged
    del gaps
    filled = _measure_filling(mask & ~lumens, brightness)
    filled[lumens] = 1  # their tiles are read, but they add no area
    return Tissue(filled, marks.ink & ~damaged, slide.width, slide.height, slide.mpp)


def _find_walled(gaps: npt.NDArray[np.int32], stain: Mask, count: int) -> Mask:
    """Which of the numbered gaps are mostly edged by solid tissue, as lumens and tears are. Fat has thin walls."""
    solid = grow(~grow(~stain, 2), 3)
    edges = grow(stain, 1) & ~stain
    totals, on_solid = (np.bincount(gaps[where], minlength=count + 1) for where in (edges, edges & solid))
    return np.asarray(2 * on_solid > totals)


def _measure_filling(mask: Mask, brightness: npt.NDArray[np.uint8]) -> npt.NDArray[np.uint8]:
    """A pixel at the edge is as full as its brightness is near that of the tissue within, and not of the glass beside.

    Counted whole, those pixels would add half their width all round, which is a tenth of a small fragment's area.
    """
    inner, filled = ~grow(~mask, 1), mask * np.uint8(255)
    rows, columns = np.nonzero(mask & ~inner)
    sums, counts = np.zeros((2, 2, len(rows)), np.float32)
    for down, across in itertools.product((-1, 0, 1), repeat=2):
        beside = (rows + down).clip(0, mask.shape[0] - 1), (columns + across).clip(0, mask.shape[1] - 1)
        kinds = np.stack([inner[beside], ~mask[beside]])
        sums += kinds * brightness[beside]
        counts += kinds
    tissue, glass = sums / counts.clip(min=1)
    share = (glass - brightness[rows, columns]) / (glass - tissue).clip(min=1)
    filled[rows, columns] = np.where(counts.all(0) & (glass > tissue), 255 * share, 255).clip(1, 255)
    return filled


class NoTissue(InputError):
    """There is nothing to read on a slide, or in the part of it that was asked for."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: no tissue was found. Leave it out if it is blank; otherwise give --tissue keep-ink "
            "or --tissue everything."
        )


def draw_tissue(slide: Slide, tissue: Tissue | None = None, grid: Grid | None = None, max_px: int = 1024) -> Pixels:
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
    picture[grow(kept, 2) & ~kept] = _TISSUE_TINT
    return picture
