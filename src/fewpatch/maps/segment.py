"""From a slide to its map: choose the tiles, run the model, and join the tiles' tokens with no seams."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import torch
from scipy.special import softmax

from fewpatch.inference.classify import classify
from fewpatch.inference.devices import pick_device
from fewpatch.inference.model_data import require_mpp
from fewpatch.inference.precision import exact_runtime
from fewpatch.inference.predictions import Predictions
from fewpatch.maps.heatmap import Heatmap
from fewpatch.maps.scan_files import ScanSettings
from fewpatch.maps.tissue_map import FULL, TissueMap, split_blocks
from fewpatch.model.model import Model
from fewpatch.model.token_head import CONTEXT_SQUARES, choose_split, mix_with_neighbours
from fewpatch.patches.patchset import Mask
from fewpatch.patches.sources.slides import lay_grid, tiles_at
from fewpatch.slides.slide import Slide
from fewpatch.slides.tiling import Grid, Ints, reading_order, to_level0_px
from fewpatch.slides.tissue import NoTissue, Tissue, find_tissue
from fewpatch.slides.tokens import TokenGrid, Window

TILE_MODEL_SIDE = 10  # a model with no token head fills a grid of this many squares to a tile, to be clipped to tissue
BLOCK_TOKENS = 512  # the map is made a block at a time, so that memory does not grow with the slide
CONTEXT_MARGIN = math.ceil(3 * CONTEXT_SQUARES)  # of tokens around a block that bear on it
_EXTRA_WEIGHT = 1e-3  # an extra tile only fills what no regular one covers


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The `map`, the regular `tiles` behind it, how many of those were `unreadable`, and the precision used."""

    map: TissueMap
    tiles: Heatmap
    unreadable: int
    runtime: str


@dataclass(frozen=True, eq=False)
class Layout:
    """The tiles that a map of `tokens` is made from, at `x` and `y` in level-0 pixels, and which tokens are tissue.

    Each tile covers `side` by `side` tokens. An extra one is off the regular grid, and only fills gaps.
    """

    tokens: TokenGrid
    side: int
    on_tissue: Mask
    x: Ints
    y: Ints
    is_extra: Mask

    def take(self, tiles: Ints) -> "Layout":
        """The same map, from these of its tiles."""
        return replace(self, x=self.x[tiles], y=self.y[tiles], is_extra=self.is_extra[tiles])

    def list_windows(self) -> list[Window]:
        """The tokens that each tile covers."""
        return _list_windows(self.tokens, self.side, self.x, self.y)

    def join(self, found: Predictions, window: Window) -> npt.NDArray[np.uint8]:
        """A window of a TissueMap's levels, from the predictions for each tile."""
        joiner = _Joiner(found, *_find_corners(self.tokens, self.x, self.y), self.is_extra, self.side)
        return np.asarray(joiner.join(window) * self.on_tissue[window])


def lay_tokens(slide: Slide, model: Model) -> TokenGrid:
    """The grid of the model's map on this slide."""
    return lay_squares(slide, model.size_px, require_mpp(model), model.encoder.token_side if model.token_head else 0)


def lay_squares(slide: Slide, size_px: int, at_mpp: float, token_side: int) -> TokenGrid:
    """The grid of a map from tiles of `token_side` by `token_side` tokens, or for 0 from whole tiles."""
    extent = slide.stored.extent if slide.stored else to_level0_px(slide, size_px, at_mpp)
    side = token_side * choose_split(size_px * at_mpp / token_side) if token_side else TILE_MODEL_SIDE
    return TokenGrid(extent / side, slide.width, slide.height, slide.mpp)


def lay_tiles(slide: Slide, grid: Grid, tokens: TokenGrid, tissue: Tissue, wanted: Mask | None = None) -> Layout:
    """The tiles that map the slide's tissue or, with a mask over `tokens`, only the tissue in that."""
    side, on_tissue = round(grid.extent / tokens.step), tissue.cover(tokens)
    x, y = slide.stored.corners.T if slide.stored else grid.positions(*np.nonzero(tissue.tiles(grid)))
    if wanted is not None:
        on_tissue &= wanted
        touching = [wanted[window].any() for window in _list_windows(tokens, side, x, y)]
        x, y = x[touching], y[touching]
    extra_x, extra_y = (x[:0], y[:0]) if slide.stored else _place_extra_tiles(tokens, side, on_tissue, x, y)
    is_extra = np.arange(len(x) + len(extra_x)) >= len(x)
    return Layout(tokens, side, on_tissue, np.concatenate([x, extra_x]), np.concatenate([y, extra_y]), is_extra)


def segment_slide(
    model: Model, slide: Slide, settings: ScanSettings, device: str | torch.device, wanted: Mask | None = None
) -> Segmentation:
    """Map the slide's tissue or, with a mask over the grid of `lay_tokens`, only the tissue in that."""
    grid, tokens = lay_grid(slide, model.size_px, settings.mpp, settings.stride_px), lay_tokens(slide, model)
    layout = lay_tiles(slide, grid, tokens, _find_tissue_and_set_up(model, slide, settings, device), wanted)
    if not len(layout.x) or not layout.on_tissue.any():
        raise NoTissue(slide.path)
    layout = layout.take(reading_order(slide, layout.x, layout.y, grid.extent / model.size_px))
    x, y = layout.x, layout.y
    found = classify(model, tiles_at(slide, x, y, model.size_px, settings.mpp), device, settings.precision, tokens=True)
    levels = np.zeros((len(model.classes) + 1, *tokens.shape), np.uint8)
    for window in split_blocks(tokens.shape, BLOCK_TOKENS):
        if layout.on_tissue[window].any():
            levels[:, window[0], window[1]] = layout.join(found, window)
    if slide.stored and not levels.any():  # its tiles all lie where no tissue was found
        raise NoTissue(slide.path)
    kept = np.lexsort((x, y))
    kept = kept[found.valid[kept] & ~layout.is_extra[kept]]
    x, y = x[kept], y[kept]
    rows, columns = grid.find_nearest(x, y)
    tiles = Heatmap(grid, model.classes, rows, columns, found.probabilities[kept], found.unfamiliar[kept], (x, y))
    return Segmentation(TissueMap(tokens, model.classes, levels), tiles, int((~found.valid).sum()), found.runtime)


def _find_tissue_and_set_up(model: Model, slide: Slide, settings: ScanSettings, device: str | torch.device) -> Tissue:
    """Each takes about one core, so the encoder is made ready while the tissue is found."""
    with ThreadPoolExecutor(1) as pool:
        tissue = pool.submit(find_tissue, slide, settings.tissue if slide.has_pixels else "everything")
        if not slide.stored:
            exact_runtime(model.encoder, pick_device(device))
        return tissue.result()


def _list_windows(tokens: TokenGrid, side: int, x: Ints, y: Ints) -> list[Window]:
    corners = zip(*_find_corners(tokens, x, y), strict=True)
    return [np.s_[row : row + side, column : column + side] for row, column in corners]


def _find_corners(tokens: TokenGrid, x: Ints, y: Ints) -> tuple[Ints, Ints]:
    """The row and column of the token nearest to each tile's corner."""
    return np.rint(y / tokens.step).astype(np.int64), np.rint(x / tokens.step).astype(np.int64)


def _place_extra_tiles(tokens: TokenGrid, side: int, on_tissue: Mask, x: Ints, y: Ints) -> tuple[Ints, Ints]:
    """Tiles for the tissue that those at `x` and `y` leave: specks, and the strips at the slide's edges."""
    left = on_tissue.copy()
    for window in _list_windows(tokens, side, x, y):
        left[window] = False
    corners = np.unique(np.argwhere(left) // side, axis=0) * side
    rows, columns = np.unique(np.minimum(corners, np.subtract(tokens.shape, side)), axis=0).T
    # The last tokens may be slivers. At least half of what they see must be slide, or they would be taken for glass.
    last_x, last_y = np.ceil(np.array([tokens.width, tokens.height]) - (side - 0.5) * tokens.step)
    across, down = np.rint(columns * tokens.step).clip(max=last_x), np.rint(rows * tokens.step).clip(max=last_y)
    return across.astype(np.int64), down.astype(np.int64)


@dataclass(frozen=True, eq=False)
class _Joiner:
    """Tiles of `side` by `side` tokens, with their corners at `rows` and `columns` of the map."""

    found: Predictions
    rows: Ints
    columns: Ints
    is_extra: Mask
    side: int

    @property
    def split(self) -> int:
        """How many of the map's squares lie along one of the encoder's tokens."""
        return 1 if self.found.tokens is None else self.side // self.found.tokens.shape[1]

    def join(self, window: Window) -> npt.NDArray[np.uint8]:
        """The levels of one block of the map, (classes + 1, rows, columns). They are 0 where no tile could be read."""
        classes, margin = self.found.probabilities.shape[1], CONTEXT_MARGIN
        values, known = self._average_tiles(window, margin)
        logits = values[..., :classes]
        if self.found.tokens is not None:
            logits = mix_with_neighbours(logits, known, CONTEXT_SQUARES, self.split)
        inner = np.s_[margin:-margin, margin:-margin]
        channels = np.concatenate([softmax(logits[inner], axis=2), values[inner][..., -1:] > 0.5], axis=2)
        return np.asarray(np.rint(FULL * channels) * known[inner][..., None], np.uint8).transpose(2, 0, 1)

    def _average_tiles(self, window: Window, margin: int) -> tuple[npt.NDArray[np.float32], Mask]:
        """Each token's logits and its tile's flag, in a block and its margin; and which have any."""
        side, classes = self.side, self.found.probabilities.shape[1]
        border = margin + side  # so that every tile which reaches the margin fits whole
        rows, columns = self.rows - window[0].start + border, self.columns - window[1].start + border
        height, width = (part.stop - part.start + 2 * border for part in window)
        near = (rows >= 0) & (rows <= height - side) & (columns >= 0) & (columns <= width - side) & self.found.valid
        tiles = np.flatnonzero(near)
        stack = np.ones((len(tiles), side, side, classes + 2), np.float32)
        if self.found.tokens is None:
            stack[..., :classes] = np.log(self.found.probabilities[tiles].clip(1e-12))[:, None, None]
        else:
            stack[..., :classes] = self.found.tokens[tiles].repeat(self.split, 1).repeat(self.split, 2)
        stack[..., -2] = self.found.unfamiliar[tiles, None, None]
        ramp = np.minimum(np.arange(side) + 1, side - np.arange(side))  # where tiles overlap, their middles count most
        stack *= np.outer(ramp, ramp)[..., None].astype(np.float32)
        stack[self.is_extra[tiles]] *= _EXTRA_WEIGHT
        sums = np.zeros((height, width, stack.shape[-1]), np.float32)
        for row, column, tile in zip(rows[tiles], columns[tiles], stack, strict=True):
            sums[row : row + side, column : column + side] += tile
        sums = sums[side:-side, side:-side]
        return sums[..., :-1] / sums[..., -1:].clip(min=1e-12), sums[..., -1] > 0
