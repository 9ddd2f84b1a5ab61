"""`fewpatch embed`: fill the cache ahead of time, on as many devices or nodes as there are."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fewpatch.console import log, progress
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors import Executor, spread
from fewpatch.inference.features import stream_features
from fewpatch.model.encoder import Encoder
from fewpatch.model.model import load_model
from fewpatch.patches.loading import load
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.sources.slides import SlideOptions
from fewpatch.retrieval.pool import encoder_of, field_of
from fewpatch.storage.cache import cache_folder, cap_bytes
from fewpatch.storage.files import PathLike, digest, exclusive

PIECE_PATCHES = 4096


@dataclass(frozen=True)
class Embedded:
    patches: int
    failed: int

    def summary(self) -> str:
        return f"{self.patches:,} patches are embedded in {cache_folder()}."


@dataclass(frozen=True, eq=False)
class _Work:
    """Sent to each worker once. It names the encoder, so that no weights need to travel."""

    pool: PatchSet
    model: Path | None
    backbone: str | None

    @cached_property
    def encoder(self) -> Encoder:
        model = load_model(self.model, allow_encoder=True) if self.model else None
        return encoder_of(model, self.backbone, self.pool.size_px)

    def __call__(self, piece: int, device: str) -> int:
        rows = np.arange(piece * PIECE_PATCHES, min((piece + 1) * PIECE_PATCHES, len(self.pool)))
        return sum(len(done) for done, _ in stream_features(self.encoder, self.pool.take(rows), device))


def embed(
    data: PathLike,
    *,
    model: PathLike | None = None,
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    slide_options: SlideOptions = SlideOptions(),
    executor: Executor = Executor(),
    device: str = "auto",
) -> Embedded:
    """Cache the features of every patch or tissue tile, for `train`, `suggest`, `search` and `view` to find.

    Those commands must then be given the same model or backbone, patch size and resolution.
    """
    path = None if model is None else Path(model).absolute()
    known = load_model(path, allow_encoder=True) if path else None
    size_px, at_mpp = field_of(known, backbone, patch_size, at_mpp)
    pool = load(data, mpp=mpp, size_px=size_px, at_mpp=at_mpp, tiles="all", skip_bad=True, slide_options=slide_options)
    needed = 2 * len(pool) * encoder_of(known, backbone, pool.size_px).width
    if needed > cap_bytes():
        raise InputError(f"{data}: it would not fit the cache. Set FEWPATCH_CACHE_GB={2 * needed // 10**9 + 1}.")
    pieces, done, failed = range(math.ceil(len(pool) / PIECE_PATCHES)), 0, pool.failed
    folder = cache_folder().absolute().with_name("fewpatch-jobs") / digest(pool.key)
    with (
        exclusive(folder / "lock", Path(data)),
        progress("Embedding patches", len(pool)) as advance,
        closing(spread(_Work(pool, path, backbone), pieces, executor, device, folder)) as outcomes,
    ):
        for _, outcome in outcomes:
            if isinstance(outcome, FewpatchError):
                log.warning(str(outcome))
                failed += 1
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                done += outcome
                advance(outcome)
    return Embedded(done, failed)
