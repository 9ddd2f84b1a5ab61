"""Tokens of the tiles that are in view or under a label. They are large, so only the last used are kept."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from cachetools import LRUCache

from fewpatch.errors import InputError
from fewpatch.inference.devices import pick_device
from fewpatch.model.encoder import Encoder
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.sources.slides import tiles_at
from fewpatch.training.probe.tokens import encode_tokens
from fewpatch.viewer.labels.drawing import Canvas

MAX_BYTES = 1 << 30
MAX_TILES = 2500  # enough for a view, a sample for areas, and an exact fit
UNREADABLE = torch.zeros(0)


class Tile(NamedTuple):
    """A slide's index, and a top-left corner in level-0 pixels. For an image file: -1, its row in the pool, and 0."""

    slide: int
    x: int
    y: int


class TokenCache:
    """Holds float16 tokens (width, side, side), or UNREADABLE, for `capacity` patches. Threads may share it."""

    def __init__(self, encoder: Encoder, pool: PatchSet, canvases: Sequence[Canvas], device: str) -> None:
        self._encoder, self._pool, self._canvases, self._device = encoder, pool, canvases, pick_device(device)
        self.capacity = 0
        if encoder.token_side:
            self.capacity = min(MAX_BYTES // (2 * encoder.token_width * encoder.token_side**2), MAX_TILES)
        self._kept: LRUCache[str, torch.Tensor] = LRUCache(self.capacity)
        self._lock = threading.Lock()

    def _name(self, tile: Tile) -> str:
        """As a PatchSet's `key`, so that a tile in view need not be encoded again for a fit."""
        if tile.slide < 0:
            return str(self._pool.table["key"].iat[tile.x])
        canvas = self._canvases[tile.slide]
        return f"{canvas.slide.key}:{canvas.grid.extent}:{tile.x},{tile.y}"

    def get(self, tile: Tile) -> torch.Tensor | None:
        """The tile's tokens, if they are kept."""
        with self._lock:
            return self._kept.get(self._name(tile))

    def encode(self, tiles: Sequence[Tile]) -> None:
        """Work out and keep the tokens of these tiles, which lie on one slide."""
        pool, (slides, x, y) = self._pool, np.array(tiles, np.int64).T
        if slides[0] < 0:
            patches = pool.take(x)
        else:
            patches = tiles_at(self._canvases[slides[0]].slide, x, y, pool.size_px, pool.mpp or 0)
            patches = replace(patches, table=pd.DataFrame({"key": list(map(self._name, tiles))}))
        try:
            list(self.stream(patches))
        except InputError:  # a reader refuses a set of which many are damaged
            if len(tiles) > 1:
                for tile in tiles:
                    self.encode([tile])
            else:
                with self._lock:
                    self._kept[self._name(tiles[0])] = UNREADABLE

    def stream(self, patches: PatchSet) -> Iterator[torch.Tensor | None]:
        """As `encode_tokens`. Only the patches that are not kept are encoded."""
        keys = patches.table["key"].tolist()
        with self._lock:
            found = [self._kept.get(key) for key in keys]
        missing = patches.take(np.array([tokens is None for tokens in found], bool))
        fresh = encode_tokens(self._encoder, self._device, missing)
        for key, tokens in zip(keys, found, strict=True):
            if tokens is None:
                encoded = next(fresh)
                tokens = UNREADABLE if encoded is None else encoded
                with self._lock:
                    self._kept[key] = tokens
            yield None if tokens is UNREADABLE else tokens
