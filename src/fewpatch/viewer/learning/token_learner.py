"""The quick fit on tokens. Unlike that of `train`, it keeps one projection, and needs no augmented copy of a label."""

import math
import threading
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from cachetools import LRUCache, cachedmethod

from fewpatch.inference.augmented_copies import augment_copies
from fewpatch.inference.projection import Embeddings, sample_rows
from fewpatch.model.encoder import Encoder
from fewpatch.model.token_head import add_context
from fewpatch.slides.annotations.regions import Annotations, Region
from fewpatch.slides.annotations.shapes import Geometry
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.training.probe.tokens import (
    PENALTY_C,
    TOKENS_PER_TILE,
    balance_classes,
    choose_tiles,
    fit_token_projection,
    pair_tokens,
    weigh_tokens,
)
from fewpatch.viewer.labels.history import History
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.learning.given_model import GivenModel
from fewpatch.viewer.learning.linear import Linear, fit_offsets
from fewpatch.viewer.learning.token_cache import UNREADABLE, Tile, TokenCache

SAMPLE_TILES = 48  # from which the projection is learnt
MAX_TILES = 192  # under labels, so that a refit stays quick
MAX_SHAPE_TILES = 32
WHOLE_TILE_WEIGHT = 2  # as in `train`: its mean token and its bag


@dataclass(frozen=True, eq=False)
class Lesson:
    """The tokens of a tile that teach the class `target`, by a weight for each token."""

    tile: Tile
    target: int
    weights: Embeddings


@dataclass(frozen=True, eq=False)
class _Basis:
    """`tokens @ matrix + shift` has the inputs of a fit, and from column `dimensions` on any given model's logits.

    `sample` has them for some tokens of the pool.
    """

    matrix: torch.Tensor
    shift: torch.Tensor
    dimensions: int
    sample: Embeddings


class TokenLearner:
    """Fits token heads on the tokens that the cache holds. It never encodes one, except to `prepare`."""

    def __init__(self, history: History, encoder: Encoder, cache: TokenCache, given: GivenModel | None) -> None:
        self._history, self._encoder, self._cache, self._given = history, encoder, cache, given
        self._basis: _Basis | None = None
        self._lock = threading.Lock()
        self._covers: LRUCache[object, list[tuple[Tile, Embeddings]]] = LRUCache(4 * MAX_TILES)
        self._inputs: LRUCache[Tile, Embeddings] = LRUCache(2 * MAX_TILES)
        self._lessons: tuple[int, list[Lesson]] = -1, []
        self._head: tuple[object, Linear | None] = None, None

    @property
    def prepared(self) -> bool:
        """Whether `prepare` has finished."""
        return self._basis is not None

    def prepare(self) -> None:
        """Learn the projection, from tokens of a sample of the pool."""
        pool, rng = self._history.pool, np.random.default_rng(0)
        tiles = pool.take(sample_rows(pool, SAMPLE_TILES))
        both = zip(self._cache.stream(tiles), self._cache.stream(augment_copies(tiles, 1)), strict=True)
        pairs = np.concatenate(
            [
                rng.permutation(pair_tokens(plain, rotated, tiles))[:TOKENS_PER_TILE]
                for plain, rotated in both
                if plain is not None and rotated is not None
            ]
        )
        projection, tokens = fit_token_projection(pairs), torch.from_numpy(pairs[:, 0]).float()
        matrix = projection.matrix / ((tokens - projection.centre) @ projection.matrix).norm(dim=1).mean().clamp(1e-8)
        shift, dimensions = -projection.centre @ matrix, matrix.shape[1]
        head = self._given and self._given.model.token_head
        if head:
            matrix, shift = torch.cat([matrix, head.weight], dim=1), torch.cat([shift, head.bias])
        self._basis = _Basis(matrix, shift, dimensions, (tokens @ matrix + shift).numpy())

    def list_lessons(self, now: Snapshot) -> list[Lesson]:
        """What the labels teach, on at most MAX_TILES tiles, shared out as `train` does."""
        with self._lock:
            if self._lessons[0] != now.taught:
                self._lessons = now.taught, self._choose_lessons(now)
            return self._lessons[1]

    def _choose_lessons(self, now: Snapshot) -> list[Lesson]:
        shapes = [
            (slide, int(shape.label), shape.geometry)
            for slide, drawing in enumerate(now.drawings)
            for shape in (*drawing.strokes, *drawing.own)
        ]
        if len(shapes) > MAX_TILES:
            table = pd.DataFrame([shape[:2] for shape in shapes], columns=["owner", "label"])
            is_own = [index >= len(d.strokes) for d in now.drawings for index in range(len(d.strokes) + len(d.own))]
            chosen = choose_tiles(table.assign(region=is_own, x=table.index, y=0), MAX_TILES)
            shapes = [shapes[index] for index in chosen.index]
        lessons, regions = [], []
        for region, (slide, target, geometry) in enumerate(shapes):
            for tile, weights in self._cover(slide, geometry):
                lessons.append(Lesson(tile, target, weights))
                regions.append(region)
        rows = now.choose_rows(np.flatnonzero(now.whole), MAX_TILES)
        corners = now.pool.table[["x", "y"]].iloc[rows].to_numpy().tolist()
        for row, corner in zip(rows.tolist(), corners, strict=True):
            slide = int(self._history.owners[row])
            tile = Tile(slide, *corner) if slide >= 0 else Tile(slide, row, 0)
            lessons.append(Lesson(tile, int(now.targets[row]), self._weigh_whole_tile()))
            regions.append(len(shapes) + row)
        if len({lesson.tile for lesson in lessons}) <= MAX_TILES:
            return lessons
        table = pd.DataFrame([(*one.tile, one.target) for one in lessons], columns=["owner", "x", "y", "label"])
        kept = set(choose_tiles(table.assign(region=regions), MAX_TILES)[["owner", "x", "y"]].itertuples(index=False))
        return [lesson for lesson in lessons if lesson.tile in kept]

    def _weigh_whole_tile(self) -> Embeddings:
        count = self._encoder.token_side**2
        chosen = np.random.default_rng(0).permutation(count) < TOKENS_PER_TILE // 2
        return np.asarray(chosen * WHOLE_TILE_WEIGHT / chosen.sum(), np.float32)

    @cachedmethod(lambda self: self._covers)
    def _cover(self, slide: int, geometry: Geometry) -> list[tuple[Tile, Embeddings]]:
        """Some tiles under one shape, each with its tokens' weights."""
        canvas, shape, rng = self._history.canvases[slide], (Region("1", "shape", geometry),), np.random.default_rng(0)
        drawn = Annotations(canvas.slide.path, *((shape, ()) if geometry.area else ((), shape)))
        labels, side = SlideLabels(canvas.slide, drawn, canvas.grid.extent), self._encoder.token_side
        corners = rng.permutation(labels.list_tiles()[["x", "y"]].to_numpy())[:MAX_SHAPE_TILES].tolist()
        covers = [(Tile(slide, x, y), weigh_tokens(labels, (x, y), side, ["shape"], rng)[:, 0]) for x, y in corners]
        return [(tile, weights) for tile, weights in covers if weights.any()]

    def list_missing(self, now: Snapshot) -> list[Tile]:
        """The labelled tiles whose tokens a fit still waits for."""
        tiles = dict.fromkeys(lesson.tile for lesson in self.list_lessons(now))
        missing = [tile for tile in tiles if tile not in self._inputs and self._cache.get(tile) is None]
        return missing if self.prepared else list(tiles)

    def fit(self, now: Snapshot, from_model: bool = False) -> Linear | None:
        """A head on tokens, from the labelled tiles that have theirs. `from_model` leaves out corrections."""
        lessons = [] if from_model and self._given else self.list_lessons(now)
        with self._lock:
            found = [(lesson, self._project(lesson.tile)) for lesson in lessons]
            taught = [(lesson, inputs) for lesson, inputs in found if inputs is not None]
            key = now.taught, from_model, [lesson for lesson, _ in taught]
            if self._head[0] != key:
                self._head = key, self._fit_lessons(now, taught, from_model)
            return self._head[1]

    def _project(self, tile: Tile) -> Embeddings | None:
        inputs, tokens = self._inputs.get(tile), self._cache.get(tile)
        if inputs is None and tokens is not None and tokens is not UNREADABLE and self._basis:
            projected = tokens.permute(1, 2, 0).float() @ self._basis.matrix + self._basis.shift
            tile_um = self._history.pool.size_px * (self._history.pool.mpp or 0)
            inputs = add_context(projected.numpy(), tile_um).reshape(-1, projected.shape[2])
            self._inputs[tile] = inputs
        return inputs

    def _fit_lessons(self, now: Snapshot, taught: list[tuple[Lesson, Embeddings]], from_model: bool) -> Linear | None:
        lineup = self._given.line_up(now, corrected=not from_model) if self._given else None
        head = self._given and self._given.model.token_head
        base = None
        if lineup and head:
            base = Linear(head.weight.numpy() @ lineup.spread, head.bias.numpy() @ lineup.spread, lineup.targets)
        targets = base.targets if base else sorted({lesson.target for lesson, _ in taught})
        if not taught or len(targets) < 2:
            return base
        assert self._basis
        basis, columns = self._basis, np.eye(len(targets), dtype=np.float32)
        values = np.concatenate([inputs[lesson.weights > 0] for lesson, inputs in taught])
        weights = np.concatenate(
            [np.outer(one.weights[one.weights > 0], columns[targets.index(one.target)]) for one, _ in taught]
        )
        present = weights.any(0)
        weights[:, present] = balance_classes(weights[:, present])
        c = PENALTY_C / math.sqrt(weights.sum())
        if lineup and base:
            inputs, logits = np.hsplit(np.concatenate([values, basis.sample]), [basis.dimensions])
            found = lineup.correct(np.ascontiguousarray(inputs), logits, weights, c)
        else:
            found = fit_offsets(values[:, : basis.dimensions], weights, np.zeros_like(weights), c, targets)
        matrix, shift = basis.matrix[:, : basis.dimensions].numpy(), basis.shift[: basis.dimensions].numpy()
        weight, bias = matrix @ found.weight, found(shift)
        return Linear(weight + base.weight, bias + base.bias, targets) if base else Linear(weight, bias, targets)
