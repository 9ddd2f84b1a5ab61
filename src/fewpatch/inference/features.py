"""Embeddings: an encoder's features for a PatchSet, cached on disk under a key of pixels and encoder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pandas as pd
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional as F

from fewpatch.console import log, progress
from fewpatch.inference.devices import pick_device
from fewpatch.inference.runtime import choose_runtime, run_encoder
from fewpatch.model.encoder import Encoder
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.sources.slide_reader import unreadable_rows
from fewpatch.storage import cache
from fewpatch.storage.files import digest, write_bytes

Features = npt.NDArray[np.float16]

SHARD_ROWS = 1024  # the most that a killed run loses
CHECKED_PATCHES = 4
MIN_COSINE = 0.99
FLOAT16_MAX = 65504.0


def extract_features(encoder: Encoder, patches: PatchSet, device: str | torch.device = "auto") -> Features:
    """Features (len(patches), encoder.width). Only patches that this encoder has not met before are computed."""
    vectors = np.empty((len(patches), encoder.width), np.float16)
    with progress("Embedding patches", len(patches)) as advance:
        for rows, some in stream_features(encoder, patches, device):
            vectors[rows] = some
            advance(len(rows))
    return vectors


def stream_features(
    encoder: Encoder, patches: PatchSet, device: str | torch.device = "auto"
) -> Iterator[tuple[Rows, Features]]:
    """Yield (positions, their features) until each patch has come once: the cached ones, then the rest in order."""
    device = pick_device(device)
    key = digest(encoder.key(), patches.size_px, patches.mpp)  # not the device: a GPU may embed for a laptop
    folder = cache.cache_folder() / "embeddings" / key
    keys = pd.Index(patches.table["key"].to_numpy(object))
    missing = np.ones(len(patches), bool)
    for shard in sorted(folder.glob("[!.]*.safetensors")):
        if missing.any() and (found := _read_shard(shard, keys, missing)):
            missing[found[0]] = False
            yield found
    if not missing.any():
        return
    rows = np.flatnonzero(missing)
    todo = patches.take(rows)
    runtime = choose_runtime(encoder, todo, device, "auto", _close, CHECKED_PATCHES)
    unsaved: list[Features] = []
    saved = done = 0

    def save() -> None:
        nonlocal saved
        part, vectors, saved = todo.take(np.arange(saved, done)), np.concatenate(unsaved), done
        unsaved.clear()
        # A damaged tile is never cached, so that the next run finds the damage too.
        readable = np.delete(np.arange(len(part)), unreadable_rows(part))
        if len(readable):
            _write_shard(folder, part.table["key"].iloc[readable].tolist(), vectors[readable])

    try:
        for features in run_encoder(runtime, todo):
            vectors = features.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().numpy()
            start, done = done, done + len(vectors)
            unsaved.append(vectors)
            if done - saved >= SHARD_ROWS:
                save()
            yield rows[start:done], vectors
    finally:
        if sum(map(len, unsaved)) == done - saved > 0:  # Ctrl-C may land between the two
            save()


def _close(fast: Tensor, exact: Tensor) -> bool:
    return bool(F.cosine_similarity(fast, exact).min() >= MIN_COSINE)


def _read_shard(path: Path, keys: pd.Index, missing: npt.NDArray[np.bool_]) -> tuple[Rows, Features] | None:
    """The wanted patches that a shard holds. It is named by its content, so damage shows, and it is then dropped."""
    try:
        with safe_open(path, "np") as file:
            names = file.get_tensor("keys").tobytes()
            held = pd.Index(names.decode().split("\n"), dtype=object)
            places = keys.get_indexer_for(held)
            rows = np.unique(places[(places >= 0) & missing[places]])
            if not len(rows):
                return None
            vectors = file.get_tensor("vectors")
        if digest(names, vectors.data) == path.stem:
            with suppress(OSError):
                os.utime(path)
            return rows, vectors[held.get_indexer(keys[rows])]
    except (OSError, SafetensorError, ValueError):
        pass
    with suppress(OSError):
        path.unlink()
    return None


def _write_shard(folder: Path, keys: list[str], vectors: Features) -> None:
    distinct, first = np.unique(keys, return_index=True)
    names, vectors = "\n".join(distinct).encode(), vectors[first]
    data = safetensors.numpy.save({"keys": np.frombuffer(names, np.uint8), "vectors": vectors})
    try:
        write_bytes(folder / f"{digest(names, vectors.data)}.safetensors", data)
        cache.trim(cache.cap_bytes())
    except OSError as error:
        log.warning("Embeddings could not be cached in %s (%s). Set FEWPATCH_CACHE.", folder.parents[1], error.strerror)
