"""An encoder's features for a PatchSet, through the embedding cache on disk; or those of its feature files."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd
import torch
from torch import Tensor

from fewpatch import __version__
from fewpatch.console import log, progress
from fewpatch.inference.devices import pick_device
from fewpatch.inference.precision import fast_runtime
from fewpatch.inference.runtime import run_encoder
from fewpatch.model.encoder import Encoder
from fewpatch.model.stored_features import check_origin
from fewpatch.patches.patchset import Mask, PatchSet, Rows, split_rows
from fewpatch.slides.feature_files import FLOAT16_MAX, read_features
from fewpatch.storage import cache
from fewpatch.storage.files import digest
from fewpatch.storage.formats import DamagedFile, FileFormat

Features = npt.NDArray[np.float16]

SHARD_FORMAT = FileFormat("features", 1)
CODE_VERSION = 2  # raise it with any change that gives other pixels or features for the same file and encoder
SHARD_ROWS = 1024  # the most that a killed run loses


class Extracted(NamedTuple):
    """The `features` (n, width) of the patches at positions `rows`. Those that are not `valid` mean nothing."""

    rows: Rows
    features: Features
    valid: Mask


def extract_features(encoder: Encoder, patches: PatchSet, device: str | torch.device = "auto") -> Extracted:
    """The features of every patch, in order. Only patches that this encoder has not met before are computed."""
    features, valid = np.empty((len(patches), encoder.width), np.float16), np.empty(len(patches), bool)
    with progress("Embedding patches", len(patches)) as advance:
        for some in stream_features(encoder, patches, device):
            features[some.rows], valid[some.rows] = some.features, some.valid
            advance(len(some.rows))
    return Extracted(np.arange(len(patches)), features, valid)


def stream_features(
    encoder: Encoder, patches: PatchSet, device: str | torch.device = "auto", must_cache: bool = False
) -> Iterator[Extracted]:
    """Yield features until each patch has come once: the cached ones, then the rest in order.

    A cache that cannot be written costs only time, so it is a warning. With `must_cache` it is a CacheError.
    """
    check_origin(encoder, patches)
    if patches.origin:
        yield from _read_stored(patches)
        return
    device = pick_device(device)
    # The device is not in the key: a GPU may embed for a laptop.
    key = digest(__version__, CODE_VERSION, encoder.key(), patches.size_px, patches.mpp)
    folder = cache.cache_folder() / "embeddings" / key
    keys = pd.Index(patches.table["key"].to_numpy(object))
    missing = np.ones(len(patches), bool)
    for shard in sorted(folder.glob("[!.]*.safetensors")):
        found = _read_shard(shard, keys, missing) if missing.any() else None
        if found:
            missing[found.rows] = False
            yield found
    if not missing.any():
        return
    rows, todo = np.flatnonzero(missing), patches.take(missing)
    runtime = fast_runtime(encoder, device)
    unsaved: list[Extracted] = []
    try:
        for positions, features, valid in run_encoder(runtime, todo):
            unsaved.append(Extracted(rows[positions], features.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().numpy(), valid))
            yield unsaved[-1]
            if sum(len(some.rows) for some in unsaved) >= SHARD_ROWS:
                _write_shard(folder, keys, unsaved, must_cache)
                unsaved = []
    finally:
        if unsaved:
            _write_shard(folder, keys, unsaved, must_cache)


def _read_stored(patches: PatchSet) -> Iterator[Extracted]:
    numbers = patches.table["feature_row"].to_numpy()
    for file, own in patches.table.groupby("feature_file", sort=False).indices.items():
        own = own[np.argsort(numbers[own])]
        for part in split_rows(len(own), SHARD_ROWS):
            yield Extracted(own[part], read_features(Path(file), numbers[own[part]]), np.ones(len(part), bool))


def _read_shard(path: Path, keys: pd.Index, missing: Mask) -> Extracted | None:
    """The wanted patches that a shard holds. A damaged shard is deleted."""
    with suppress(DamagedFile, KeyError):
        held = pd.Index((SHARD_FORMAT.read_header(path) or {})["keys"], dtype=object)
        places = keys.get_indexer_for(held)
        rows = np.unique(places[(places >= 0) & missing[places]])
        if not len(rows):
            return None
        features = cache.read(SHARD_FORMAT, path)["features"]
        return Extracted(rows, features[held.get_indexer(keys[rows])], np.ones(len(rows), bool))
    with suppress(OSError):
        path.unlink()
    return None


def _write_shard(folder: Path, keys: pd.Index, parts: list[Extracted], must_cache: bool) -> None:
    """A damaged tile is never cached, so that the next run finds the damage too."""
    rows, features, valid = (np.concatenate(column) for column in zip(*parts, strict=True))
    distinct, first = np.unique(keys[rows[valid]].tolist(), return_index=True)
    header = {"keys": distinct.tolist()}
    try:
        cache.write(
            SHARD_FORMAT, folder / f"{digest(header)}.safetensors", header, {"features": features[valid][first]}
        )
    except cache.CacheError as error:
        if must_cache:
            raise
        log.warning(str(error))


def stream_tokens(encoder: Encoder, patches: PatchSet, device: torch.device) -> Iterator[Tensor | None]:
    """Each patch's tokens, (token width, side, side), or None if it cannot be read. They are too large to cache."""
    runtime = fast_runtime(encoder, device)
    for _, outputs, valid in run_encoder(runtime, patches, torch.eye(encoder.token_width)):
        tokens = outputs[:, encoder.width :].unflatten(1, (encoder.token_side, encoder.token_side, -1))
        yield from (one.permute(2, 0, 1) if is_valid else None for one, is_valid in zip(tokens, valid, strict=True))
