"""Decoding every patch once: to prove it readable, to digest it, and to keep it if there is room."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.console import progress
from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import Cuts, FieldOfView, cut, plan_cuts
from fewpatch.patches.patchset import COLUMNS, PatchSet, Pixels, Reader, Rows
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.slide_reader import unreadable_numbers, unreadable_rows
from fewpatch.storage.files import digest

MAX_KEPT_BYTES = 1 << 30  # sets with more pixels than this are read from their files each time

_THREADS = min(16, os.cpu_count() or 1)
_BYTES_PER_TASK = 2 << 20


@dataclass(frozen=True, eq=False)
class Kept:
    """Reads from memory."""

    pixels: Pixels

    def __call__(self, rows: Rows) -> Pixels:
        return self.pixels[rows]


@dataclass(frozen=True, eq=False)
class Refitted:
    """Reads another reader's patches and cuts them to a new field."""

    reader: Reader
    rows: Rows
    boxes: npt.NDArray[np.float64]
    size_px: int

    @property
    def unreadable(self) -> Rows:
        return np.flatnonzero(np.isin(self.rows, list(unreadable_numbers(self.reader))))

    def __call__(self, rows: Rows) -> Pixels:
        out = np.empty((len(rows), self.size_px, self.size_px, 3), np.uint8)
        for place, pixels in enumerate(self.reader(self.rows[rows])):
            out[place] = cut(pixels, self.boxes[rows[place]], self.size_px)
        return out


@dataclass(frozen=True, eq=False)
class Joined:
    """Reads each patch from the set that it came from."""

    parts: Sequence[PatchSet]

    @property
    def unreadable(self) -> Rows:
        starts = np.cumsum([0, *map(len, self.parts)])
        return np.concatenate([starts[index] + unreadable_rows(part) for index, part in enumerate(self.parts)])

    def __call__(self, rows: Rows) -> Pixels:
        out = np.empty((len(rows), self.parts[0].size_px, self.parts[0].size_px, 3), np.uint8)
        starts = np.cumsum([0, *map(len, self.parts)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        for owner in np.unique(owners):
            out[owners == owner] = self.parts[owner].read(rows[owners == owner] - starts[owner])
        return out


def fitted(patches: PatchSet, field: FieldOfView, problems: Problems) -> PatchSet:
    """The patches in another field. Patches whose `key` is "" are decoded and digested even if they fit."""
    side = patches.size_px
    cuts = plan_cuts(patches.table[["id"]].assign(width=side, height=side, mpp=patches.mpp or np.nan), field, problems)
    same = cuts.size_px == side and bool((cuts.boxes == (0, 0, side)).all())
    if same and (patches.table["key"] != "").all():
        return PatchSet(patches.table, patches.classes, side, cuts.mpp, patches.reader)
    reader = Refitted(patches.reader, patches.table.index.to_numpy()[cuts.images], cuts.boxes, cuts.size_px)
    table = _cut_rows(patches.table, cuts)
    on_slide = (table["extent"] > 0).to_numpy()
    left, top, extent = np.rint(cuts.boxes.T * table["extent"].to_numpy() / side).astype(np.int64)
    table["x"] += left * on_slide
    table["y"] += top * on_slide
    table["extent"] = np.where(on_slide, extent, -1)
    if on_slide.all():  # a slide's tiles are known by their place, and there may be millions
        table["key"] = [digest(key, box) for key, box in zip(table["key"], cuts.boxes.tolist(), strict=True)]
        return PatchSet(table, patches.classes, cuts.size_px, cuts.mpp, reader)
    batches = np.array_split(np.arange(len(table)), min(len(table), 1 + len(table) * 3 * side**2 // _BYTES_PER_TASK))
    return _decoded(table, cuts, reader, reader, batches, problems)


def joined(parts: Sequence[PatchSet]) -> PatchSet:
    """Sets of one field, end to end. The classes are left for the caller to name."""
    if len(parts) == 1:
        return parts[0]
    table = pd.concat([part.table for part in parts], ignore_index=True)
    return PatchSet(table, (), parts[0].size_px, parts[-1].mpp, Joined(parts))


def _cut_rows(table: pd.DataFrame, cuts: Cuts) -> pd.DataFrame:
    """A row for each cut. Several from one image are told apart by their corner."""
    table = table.iloc[cuts.images].reset_index(drop=True)
    if (several := pd.Index(cuts.images).duplicated(keep=False)).any():
        table.loc[several, "id"] += [f"@{left:.0f},{top:.0f}" for left, top, _ in cuts.boxes[several]]
    return table


def _decoded(
    table: pd.DataFrame, cuts: Cuts, stream: Reader, read: Reader, batches: Sequence[Rows], problems: Problems
) -> PatchSet:
    """Digest what `read` gives for each batch. `stream` is the set's reader if the pixels are too many to keep."""
    shape = (len(table), cuts.size_px, cuts.size_px, 3)
    kept = np.zeros(shape, np.uint8) if len(table) * 3 * cuts.size_px**2 <= MAX_KEPT_BYTES else None
    keys = [""] * len(table)
    errors: dict[int, str] = {}

    def decode(rows: Rows) -> None:
        try:
            pixels = read(rows)
        except InputError as error:
            errors[int(rows[0])] = str(error)
        else:
            for row, patch in zip(rows, pixels, strict=True):
                keys[row] = digest(patch.data)
            if kept is not None:
                kept[rows] = pixels
        advance(len(rows))

    with progress("Reading patches", len(table)) as advance:
        _in_threads(decode, batches, cuts.size_px)
    problems.reject_unreadable([errors[row] for row in sorted(errors)])
    table = table.assign(key=keys)[list(COLUMNS)]
    return PatchSet(table[table["key"] != ""], (), cuts.size_px, cuts.mpp, stream if kept is None else Kept(kept))


def _runs(values: Rows) -> list[Rows]:
    """The positions of each run of equal values."""
    return np.split(np.arange(len(values)), np.flatnonzero(np.diff(values)) + 1) if len(values) else []


def _in_threads(work: Callable[[Rows], None], batches: Sequence[Rows], size_px: int) -> None:
    """Run `work` on every batch. Small batches share a task, since a task costs about as much as a small patch."""
    if not batches:
        return
    step = max(1, min(_BYTES_PER_TASK // (3 * size_px**2 * len(batches[0])), len(batches) // _THREADS))

    def task(start: int) -> None:
        for batch in batches[start : start + step]:
            work(batch)

    pool = ThreadPoolExecutor(_THREADS)
    try:
        list(pool.map(task, range(0, len(batches), step)))
    finally:
        pool.shutdown(cancel_futures=True)
