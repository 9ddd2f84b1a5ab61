"""`fewpatch embed`: features for the cache or for other tools, on as many devices or nodes as there are."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.console import counted, log, progress
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors import Executor, spread
from fewpatch.exporters import features as files
from fewpatch.inference.features import Extracted, extract_features, stream_features
from fewpatch.model.encoder import Encoder
from fewpatch.model.model import Model, load_model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.patchset import PatchSet, Rows, split_rows
from fewpatch.reports.result import Result
from fewpatch.retrieval.pool import Pool, choose_encoder, open_pool
from fewpatch.storage.cache import CacheError, cache_folder, cap_bytes, writing
from fewpatch.storage.files import PathLike, digest
from fewpatch.storage.outputs import exclusive, output_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PIECE_PATCHES = 4096


@dataclass(frozen=True, eq=False)
class Embedded(Result):
    """Counts of the `patches` embedded and of the inputs that `failed`, and any `folder` that was written."""

    patches: int
    failed: int
    folder: Path | None
    _pool: Pool = field(repr=False)
    _device: str = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each patch, with the columns of a PatchSet's table."""
        return self._pool.patches.table.reset_index(drop=True)

    @cached_property
    def features(self) -> npt.NDArray[np.float32]:
        """(rows of `table`, width), read from the cache when first asked for. NaN where a tile cannot be read."""
        _, features, valid = extract_features(self._pool.encoder, self._pool.patches, self._device)
        return np.where(valid[:, None], features, np.float32(np.nan))

    def summary(self) -> str:
        if self.folder is None:
            return f"{self.patches:,} patches are embedded in {cache_folder()}."
        return f"{self.folder} has {self._pool.encoder.width:,} features for each of {counted(self.patches, 'patch')}."

    def plot(self) -> "Figure":
        """The count of each class's patches."""
        from fewpatch.reports import plots

        return plots.plot_counts(self.table["label"].replace("", "(no label)").value_counts().sort_index(), "Patches")


@dataclass(frozen=True, eq=False)
class _Work:
    """Sent to each worker once. It names the encoder's file, if there is one, so that no weights need to travel."""

    pool: PatchSet
    model: Path | Model | None
    backbone: str | None
    for_cache: bool

    @cached_property
    def encoder(self) -> Encoder:
        model = load_model(self.model, allow_encoder=True) if self.model else None
        return choose_encoder(model, self.backbone, self.pool)

    def __call__(self, rows: Rows, device: str) -> Extracted:
        if not self.for_cache:
            return extract_features(self.encoder, self.pool.take(rows), device)
        stream = stream_features(self.encoder, self.pool.take(rows), device, must_cache=True)
        valid = np.concatenate([some.valid for some in stream])
        return Extracted(rows, np.zeros((len(rows), 0), np.float16), valid)


_Runner = Callable[[list[Rows], Path], Iterator[tuple[Rows, Extracted]]]


def embed(
    data: Data,
    out: PathLike | None = None,
    *,
    model: PathLike | Model | None = None,
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    slide_options: SlideOptions = SlideOptions(),
    executor: Executor = Executor(),
    device: str = "auto",
) -> Embedded:
    """Compute the features of every patch or tissue tile, on many devices or nodes. Finished slides are skipped.

    Args:
        data, mpp, at_mpp, patch_size, slide_options: What to read, and how. See `load`.
        out: A folder for SLIDE.h5, as TRIDENT writes it, or for patches.csv and patches.npy. Without one, the
            features only fill the cache, for a later `train`, `suggest`, `search` or `view` with the same options.
        model, backbone, device: See `search`.
        executor: Where the work runs.

    Returns:
        The `features`, and a `table` of their patches. An input that fails stops no other, so check `failed`.

    Raises:
        InputError: `out` holds other files of those names, or without it the features would not fit the cache.
        FewpatchError: The cache cannot be written, as on a full disk.

    Example:
        >>> fewpatch.embed("slides", "features", backbone="uni2-h", executor=fewpatch.Executor("slurm", jobs=16))
        >>> embedded = fewpatch.embed("patches")
        >>> embedded.features.shape, embedded.table["label"]
    """
    source = model if model is None or isinstance(model, Model) else Path(model).absolute()
    options = DataOptions(mpp, FieldOfView(patch_size, at_mpp), slides=slide_options)
    if out is not None:  # or the tiles in a file would give its slide's annotations away
        options = replace(options, tiles="tissue")
    pool = open_pool(data, options, load_model(source, allow_encoder=True) if source else None, backbone)
    work, errors = _Work(pool.patches, source, backbone, for_cache=out is None), list[FewpatchError]()

    def run(pieces: list[Rows], folder: Path) -> Iterator[tuple[Rows, Extracted]]:
        with (
            progress("Embedding patches", sum(map(len, pieces))) as advance,
            closing(spread(work, pieces, executor, device, folder)) as outcomes,
        ):
            for rows, outcome in outcomes:
                if isinstance(outcome, FewpatchError) and not isinstance(outcome, CacheError):
                    log.warning(str(outcome))
                    errors.append(outcome)
                elif isinstance(outcome, Exception):
                    raise outcome
                else:
                    yield rows, outcome
                advance(len(rows))

    done = _fill_cache(pool, run) if out is None else _write_files(pool, run, Path(out))
    here = device if executor.kind == "local" else "auto"  # a cluster's devices are not this machine's
    return Embedded(done, pool.patches.failed + len(errors), None if out is None else Path(out), pool, here)


def _fill_cache(pool: Pool, run: _Runner) -> int:
    patches, needed = pool.patches, 2 * len(pool.patches) * pool.encoder.width
    if needed > cap_bytes():
        raise InputError(
            f"{patches.name}: it would not fit the cache. Give -o, or set FEWPATCH_CACHE_GB={2 * needed // 10**9 + 1}."
        )
    folder = cache_folder().absolute().with_name("fewpatch-jobs") / digest(patches.key)
    with writing():  # before any work is done
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    with exclusive(folder / "lock", Path(patches.name)):
        return sum(int(found.valid.sum()) for _, found in run(split_rows(len(patches), PIECE_PATCHES), folder))


def _write_files(pool: Pool, run: _Runner, out: Path) -> int:
    slides = files.plan_slide_files(pool.patches, pool.encoder)
    loose = np.flatnonzero(pool.patches.table["slide_key"] == "")
    names = [*(slide.name for slide in slides), *(files.PATCH_FILES if len(loose) else ())]
    with output_folder(out, "embed", names) as folder:
        waiting = {slide.rows[0]: slide for slide in slides if not slide.is_in(folder)}
        done = sum(len(slide.rows) for slide in slides if slide.rows[0] not in waiting)
        for rows, found in run([slide.rows for slide in waiting.values()], folder):
            files.write_slide_file(folder, waiting[rows[0]], pool.patches, pool.encoder, found)
            done += int(found.valid.sum())
        pieces = run([loose[part] for part in split_rows(len(loose), PIECE_PATCHES)], folder)
        in_order = sorted(pieces, key=lambda piece: piece[0][0])
        if in_order:
            rows = np.concatenate([rows for rows, _ in in_order])
            features = np.concatenate([found.features for _, found in in_order])
            files.write_patch_files(folder, pool.patches.take(rows), features)
            done += len(rows)
    return done
