"""The fine map of a part of a slide, made as `predict` makes it, from tokens that are worked out in the background."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from cachetools import LRUCache

from fewpatch.console import log
from fewpatch.errors import FewpatchError
from fewpatch.evaluation.intervals import Floats
from fewpatch.inference.predictions import Predictions
from fewpatch.inference.projection import Embeddings
from fewpatch.maps.segment import CONTEXT_MARGIN, Layout, lay_squares, lay_tiles
from fewpatch.model.token_head import add_context_to_each
from fewpatch.patches.patchset import UNLABELLED, Rows
from fewpatch.slides.readers.pyramid import Box
from fewpatch.slides.tiling import Ints
from fewpatch.slides.tissue import TissueRule, find_tissue
from fewpatch.slides.tokens import TokenGrid, Window
from fewpatch.viewer.labels.history import History
from fewpatch.viewer.learning.embedder import Embedder
from fewpatch.viewer.learning.linear import Linear
from fewpatch.viewer.learning.token_cache import UNREADABLE, Tile, TokenCache
from fewpatch.viewer.learning.token_learner import MAX_TILES as MAX_LABELLED_TILES
from fewpatch.viewer.learning.token_learner import TokenLearner

MAX_TILES_IN_VIEW = 256
WITH_MARGIN = 1.5  # the tiles around a view give it context
MAX_LAYOUT_BYTES = 256 << 20
TILES_AT_ONCE = 16
PURPOSES = "labels", "view", "saving", "areas"  # in the order that they are served


@dataclass(frozen=True, eq=False)
class Piece:
    """A `window` of a slide's map on `grid`. `levels` (classes, rows, columns) are as a TissueMap's."""

    grid: TokenGrid
    window: Window
    levels: npt.NDArray[np.uint8]
    targets: list[int]

    @cached_property
    def calls(self) -> Rows:
        """Each square's likeliest target, or UNLABELLED off tissue and where there are no tokens yet."""
        return np.where(self.levels.any(0), np.array(self.targets)[self.levels.argmax(0)], UNLABELLED)


class _Logits(NamedTuple):
    """The `values` (tiles, side, side, classes) of the tiles of a `layout`. Other tiles are still `pending`."""

    layout: Layout
    values: Embeddings | None
    pending: int


class FineMaps:
    """A box with about `most_tiles` of tissue can be mapped. While its thread encodes tokens, the embedder waits."""

    def __init__(
        self, history: History, embedder: Embedder, cache: TokenCache, learner: TokenLearner, tissue: TissueRule
    ) -> None:
        self._history, self._embedder, self._cache, self._learner = history, embedder, cache, learner
        # A view and a small slide, each with its margin, must fit in the cache beside the labels.
        self.most_tiles = max(min(MAX_TILES_IN_VIEW, (cache.capacity - MAX_LABELLED_TILES) // 4), 0)
        self.problem, self._tissue = "", tissue
        self._layouts: LRUCache[int, Layout] = LRUCache(MAX_LAYOUT_BYTES, _measure_bytes)
        self._wanted: dict[str, Sequence[Tile]] = dict.fromkeys(PURPOSES, ())
        self._wanted_layouts: list[int] = []
        self._news, self._stopped = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="fewpatch-tokens", daemon=True)

    def start(self) -> None:
        """Begin, in a thread."""
        self._thread.start()

    def stop(self) -> None:
        """Stop, and wait for the thread."""
        with self._news:
            self._stopped = True
            self._news.notify_all()
        self._thread.join()

    def lay_squares(self, slide: int) -> TokenGrid:
        """The grid of this slide's map."""
        pool, side = self._history.pool, self._embedder.encoder.token_side
        assert pool.mpp
        return lay_squares(self._history.canvases[slide].slide, pool.size_px, pool.mpp, side)

    def fetch(self, purpose: str, tiles: Sequence[Tile], timeout_s: float | None) -> int:
        """Have these tiles encoded, in place of those last wanted for the purpose. Returns how many still are not."""
        with self._news:
            self._wanted[purpose] = tiles
            self._news.notify_all()
            self._news.wait_for(lambda: self._stopped or not self._count_missing(tiles), timeout_s)
            return 0 if self._stopped else self._count_missing(tiles)

    def _count_missing(self, tiles: Sequence[Tile]) -> int:
        return sum(self._cache.get(tile) is None for tile in tiles) if self._learner.prepared else len(tiles)

    def _find_layout(self, slide: int) -> Layout | None:
        """The slide's layout, or None while it is being made."""
        with self._news:
            if slide not in self._layouts:
                self._wanted_layouts.append(slide)
                self._news.notify_all()
            return self._layouts.get(slide)

    def _read_logits(self, purpose: str, slide: int, layout: Layout, head: Linear | None) -> _Logits:
        """Apply the head to the layout's tiles whose tokens are there, and have the others encoded."""
        tiles = [Tile(slide, x, y) for x, y in zip(layout.x.tolist(), layout.y.tolist(), strict=True)]
        found = [self._cache.get(tile) for tile in tiles]
        missing = [tile for tile, tokens in zip(tiles, found, strict=True) if tokens is None]
        self.fetch(purpose, missing, 0)
        pending = 0 if self._stopped else len(missing)
        ready = {at: tokens for at, tokens in enumerate(found) if tokens is not None and tokens is not UNREADABLE}
        if head is None or not ready:
            return _Logits(layout, None, pending)
        # In NumPy, on one thread: for each tile, torch's threads would wait for a core that is embedding.
        logits = np.stack([head(tokens.permute(1, 2, 0).float().numpy()) for tokens in ready.values()])
        return _Logits(layout.take(np.array(list(ready))), logits, pending)

    def render(self, purpose: str, slide: int, box: Box, head: Linear | None) -> tuple[Piece | None, int]:
        """The map of a level-0 box as far as its tokens are there, and how many tiles it still waits for.

        There is none of a box that holds too much tissue, or none.
        """
        layout = self._find_layout(slide)
        if layout is None:
            return None, int(not self._stopped)
        window = _find_window(layout.tokens, box)
        near = _find_tiles(layout, window)
        if not layout.on_tissue[window].any() or len(near) > WITH_MARGIN * self.most_tiles:
            return None, 0
        layout, logits, pending = self._read_logits(purpose, slide, layout.take(near), head)
        if head is None or logits is None:
            return None, pending
        unused = np.zeros((len(logits), len(head.targets)), np.float32)
        found = Predictions(unused, unused[:, 0], np.ones(len(logits), bool), tokens=logits.astype(np.float16))
        return Piece(layout.tokens, window, layout.join(found, window)[:-1], head.targets), pending

    def estimate_areas(self, slide: int, head: Linear | None) -> tuple[Floats | None, int]:
        """The mm² of each of the head's classes, from tiles spread evenly over the slide, and how many it waits for."""
        whole = self._find_layout(slide)
        if whole is None:
            return None, int(not self._stopped)
        sample, logits, pending = self._read_logits("areas", slide, _sample_tiles(whole, self.most_tiles), head)
        if logits is None or pending:
            return None, pending
        _, side, _, classes = logits.shape
        calls = add_context_to_each(logits, sample.side * sample.tokens.step_um).argmax(3)
        split, tissue = sample.side // side, np.stack([sample.on_tissue[window] for window in sample.list_windows()])
        counts = np.bincount(calls.repeat(split, 1).repeat(split, 2)[tissue], minlength=classes)
        return counts / max(counts.sum(), 1) * np.count_nonzero(whole.on_tissue) * whole.tokens.step_um**2 / 1e6, 0

    def _run(self) -> None:
        try:
            for work in iter(self._wait_for_work, None):
                self._embedder.go.clear()
                work()
        except Exception as error:  # labelling goes on, so the page must say why the fine map does not
            self.problem = f"Fine maps stopped ({error}). Labels are still being saved."
            log.warning(self.problem, exc_info=None if isinstance(error, FewpatchError) else error)
        finally:
            self._embedder.go.set()
            with self._news:
                self._stopped = True
                self._news.notify_all()

    def _wait_for_work(self) -> Callable[[], None] | None:
        with self._news:
            self._news.notify_all()
            while not self._stopped:
                work = self._choose_work()
                if work:
                    return work
                self._embedder.go.set()
                self._news.wait()
        return None

    def _choose_work(self) -> Callable[[], None] | None:
        self._wanted_layouts = [slide for slide in self._wanted_layouts[-2:] if slide not in self._layouts]
        if self._wanted_layouts:
            return partial(self._lay_out, self._wanted_layouts.pop())
        if not self._learner.prepared and (self._layouts or any(self._wanted.values())):
            return self._learner.prepare
        for purpose in PURPOSES:
            tiles = self._wanted[purpose] = [tile for tile in self._wanted[purpose] if self._cache.get(tile) is None]
            if tiles:
                return partial(self._cache.encode, [t for t in tiles if t.slide == tiles[0].slide][:TILES_AT_ONCE])
        return None

    def _lay_out(self, slide: int) -> None:
        canvas = self._history.canvases[slide]
        layout = lay_tiles(canvas.slide, canvas.grid, self.lay_squares(slide), find_tissue(canvas.slide, self._tissue))
        with self._news:
            self._layouts[slide] = layout


def _measure_bytes(layout: Layout) -> int:
    return min(layout.on_tissue.nbytes + layout.x.nbytes + layout.y.nbytes, MAX_LAYOUT_BYTES // 2)


def _sample_tiles(layout: Layout, count: int) -> Layout:
    """At most so many regular tiles: one at random from each of as many squarish groups."""
    regular = layout.take(np.flatnonzero(~layout.is_extra))
    total = len(regular.x)
    if total <= count:
        return regular
    band = layout.side * layout.tokens.step * math.ceil(math.sqrt(total / count))
    order = np.lexsort((regular.y, regular.x, regular.y // band))
    edges = np.linspace(0, total, count + 1).round().astype(np.int64)
    return regular.take(order[np.random.default_rng(0).integers(edges[:-1], edges[1:])])


def _find_window(grid: TokenGrid, box: Box) -> Window:
    x, y, width, height = box
    rows, columns = (
        slice(*np.clip([math.floor(start / grid.step), math.ceil((start + length) / grid.step)], 0, count).tolist())
        for start, length, count in zip((y, x), (height, width), grid.shape, strict=True)
    )
    return rows, columns


def _find_tiles(layout: Layout, window: Window) -> Ints:
    """The tiles that bear on a window, the nearest to its middle first."""
    offsets, near = [], np.ones(len(layout.x), bool)
    for corners, part in zip((layout.y, layout.x), window, strict=True):
        offsets.append(abs(corners / layout.tokens.step + layout.side / 2 - (part.start + part.stop) / 2))
        near &= offsets[-1] < (part.stop - part.start + layout.side) / 2 + CONTEXT_MARGIN + 0.5
    tiles = np.flatnonzero(near)
    return np.asarray(tiles[np.argsort(np.hypot(offsets[0][tiles], offsets[1][tiles]), kind="stable")])
