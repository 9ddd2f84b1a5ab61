"""`fewpatch embed`: fill the cache ahead of time, on as many devices or nodes as there are."""

from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fewpatch.console import log, progress
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors import Executor, spread
from fewpatch.inference.features import stream_features
from fewpatch.model.encoder import Encoder
from fewpatch.model.model import load_model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.patchset import PatchSet, Rows, split_rows
from fewpatch.retrieval.pool import choose_encoder, open_pool
from fewpatch.storage.cache import CacheError, cache_folder, cap_bytes, writing
from fewpatch.storage.files import PathLike, digest
from fewpatch.storage.outputs import exclusive

PIECE_PATCHES = 4096


@dataclass(frozen=True)
class Embedded:
    """Counts of the patches now in the cache, and of the inputs that could not be read."""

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
        return choose_encoder(model, self.backbone, self.pool.size_px)

    def __call__(self, rows: Rows, device: str) -> int:
        stream = stream_features(self.encoder, self.pool.take(rows), device, must_cache=True)
        return sum(int(some.valid.sum()) for some in stream)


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
    """Fill the embedding cache ahead of `train`, `suggest`, `search` or `view`, on many devices or nodes.

    Args:
        data, mpp, at_mpp, patch_size, slide_options: What to read, and how. Give later commands the same. See `load`.
        model, backbone, device: See `search`.
        executor: Where the work runs.

    Returns:
        The number of patches embedded, and of inputs that `failed`.

    Raises:
        InputError: The features would not fit the cache.
        FewpatchError: The cache cannot be written, as on a full disk.

    Example:
        >>> fewpatch.embed("slides", executor=fewpatch.Executor("slurm", jobs=16))
    """
    path = None if model is None else Path(model).absolute()
    options = DataOptions(mpp, FieldOfView(patch_size, at_mpp), slides=slide_options)
    opened = open_pool(data, options, load_model(path, allow_encoder=True) if path else None, backbone)
    pool, needed = opened.patches, 2 * len(opened.patches) * opened.encoder.width
    if needed > cap_bytes():
        raise InputError(f"{data}: it would not fit the cache. Set FEWPATCH_CACHE_GB={2 * needed // 10**9 + 1}.")
    pieces, done, failed = split_rows(len(pool), PIECE_PATCHES), 0, pool.failed
    folder = cache_folder().absolute().with_name("fewpatch-jobs") / digest(pool.key)
    with writing():  # before any work is done
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    with (
        exclusive(folder / "lock", Path(data)),
        progress("Embedding patches", len(pool)) as advance,
        closing(spread(_Work(pool, path, backbone), pieces, executor, device, folder)) as outcomes,
    ):
        for _, outcome in outcomes:
            if isinstance(outcome, FewpatchError) and not isinstance(outcome, CacheError):
                log.warning(str(outcome))
                failed += 1
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                done += outcome
                advance(outcome)
    return Embedded(done, failed)
