"""Sets made from other sets, and decoding every patch once: to prove it readable, digest it and keep it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fewpatch.console import progress
from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import Cuts, FieldOfView, cut_square, plan_cuts
from fewpatch.patches.patchset import COLUMNS, PatchSet, Read, Reader, Rows, list_classes, split_rows
from fewpatch.patches.problems import Problems
from fewpatch.slides.readers.pyramid import Pixels
from fewpatch.storage.files import digest
from fewpatch.threads import READ_THREADS, map_in_threads

MAX_KEPT_BYTES = 1 << 30  # sets with more pixels than this are read from their files each time

_BYTES_PER_TASK = 2 << 20


@dataclass(frozen=True, eq=False)
class MemoryReader:
    """Reads decoded pixels."""

    pixels: Pixels

    def __call__(self, rows: Rows) -> Read:
        return Read.whole(self.pixels[rows])


@dataclass(frozen=True, eq=False)
class _RefitReader:
    """Reads another set's patches and cuts them to a new field of view."""

    patches: PatchSet
    cuts: Cuts

    def __call__(self, rows: Rows) -> Read:
        originals, valid = self.patches.read_checked(self.cuts.images[rows])
        pixels = np.empty((len(rows), self.cuts.size_px, self.cuts.size_px, 3), np.uint8)
        for place, row in enumerate(rows):
            pixels[place] = cut_square(originals[place], self.cuts.boxes[row], self.cuts.size_px)
        return Read(pixels, valid)


@dataclass(frozen=True, eq=False)
class _JoinedReader:
    """Reads each patch from the set that it came from."""

    parts: Sequence[PatchSet]

    def __call__(self, rows: Rows) -> Read:
        side = self.parts[0].size_px
        pixels, valid = Read.whole(np.empty((len(rows), side, side, 3), np.uint8))
        starts = np.cumsum([0, *map(len, self.parts)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        for owner in np.unique(owners):
            own = owners == owner
            pixels[own], valid[own] = self.parts[owner].read_checked(rows[own] - starts[owner])
        return Read(pixels, valid)


def join_sets(parts: Sequence[PatchSet]) -> PatchSet:
    """Sets of one field of view, end to end."""
    if len(parts) == 1:
        return parts[0]
    table = pd.concat([part.table for part in parts], ignore_index=True)
    drawn = tuple(labels for part in parts for labels in part.drawn)
    given = {source: mpp for part in parts for source, mpp in part.given_mpp.items()}
    size_px, mpp = parts[0].size_px, parts[-1].mpp
    origin, reader = parts[0].origin, _JoinedReader(parts)
    for part in parts:
        if part.origin != origin:
            found, first = (one or "no feature files" for one in (part.origin, origin))
            raise InputError(f"{part.name}: it has {found}, but {parts[0].name} has {first}. Give one kind.")
    return PatchSet(table, list_classes(table), size_px, mpp, reader, drawn=drawn, given_mpp=given, origin=origin)


def refit(patches: PatchSet, field_of_view: FieldOfView, problems: Problems) -> PatchSet:
    """The patches at another field of view. Patches whose `key` is "" are decoded and digested even if they fit."""
    if patches.origin:  # stored tiles cannot be cut anew
        return patches
    side = patches.size_px
    images = patches.table[["id"]].assign(width=side, height=side, mpp=patches.mpp or np.nan)
    cuts = plan_cuts(images, field_of_view, problems)
    unchanged = cuts.size_px == side and (cuts.boxes == (0, 0, side)).all()
    if unchanged and (patches.table["key"] != "").all():
        return replace(patches, mpp=cuts.mpp)
    reader, table = _RefitReader(patches, cuts), list_cut_rows(patches.table, cuts)
    on_slide = (table["extent"] > 0).to_numpy()
    left, top, extent = np.rint(cuts.boxes.T * table["extent"].to_numpy() / side).astype(np.int64)
    table["x"] += np.where(on_slide, left, 0)
    table["y"] += np.where(on_slide, top, 0)
    table["extent"] = np.where(on_slide, extent, -1)
    if on_slide.all():  # a slide's tiles are known by their place, and there may be millions
        table["key"] = [digest(key, box) for key, box in zip(table["key"], cuts.boxes.tolist(), strict=True)]
        return PatchSet(table, patches.classes, cuts.size_px, cuts.mpp, reader)
    return decode_all(
        table, cuts, reader, reader, split_rows(len(table), 1 + _BYTES_PER_TASK // (3 * side**2)), problems
    )


def list_cut_rows(table: pd.DataFrame, cuts: Cuts) -> pd.DataFrame:
    """A row for each cut. Several from one image are told apart by their corner."""
    table = table.iloc[cuts.images].reset_index(drop=True)
    several = pd.Index(cuts.images).duplicated(keep=False)
    if several.any():
        table.loc[several, "id"] += [f"@{left:.0f},{top:.0f}" for left, top, _ in cuts.boxes[several]]
    return table


def decode_all(
    table: pd.DataFrame, cuts: Cuts, reader: Reader, read_batch: Reader, batches: Sequence[Rows], problems: Problems
) -> PatchSet:
    """Decode and digest each batch, leaving out those that fail. `reader` serves if the pixels are too many to keep."""
    shape = (len(table), cuts.size_px, cuts.size_px, 3)
    kept = np.zeros(shape, np.uint8) if math.prod(shape) <= MAX_KEPT_BYTES else None
    keys = [""] * len(table)
    errors: dict[int, str] = {}

    def decode(rows: Rows) -> None:
        try:
            pixels, valid = read_batch(rows)
        except InputError as error:
            errors[int(rows[0])] = str(error)
        else:
            for row in np.flatnonzero(valid):
                keys[rows[row]] = digest(pixels[row].data)
            if kept is not None:
                kept[rows] = pixels
        advance(len(rows))

    with progress("Reading patches", len(table)) as advance:
        run_batches(decode, batches, cuts.size_px)
    problems.reject_unreadable([errors[row] for row in sorted(errors)])
    table = table.assign(key=keys)[list(COLUMNS)]
    return PatchSet(
        table[table["key"] != ""], (), cuts.size_px, cuts.mpp, reader if kept is None else MemoryReader(kept)
    )


def run_batches(work: Callable[[Rows], None], batches: Sequence[Rows], size_px: int) -> None:
    """Run `work` on every batch, in threads. Small batches share a task, which costs about as much as a small patch."""

    def run_task(task: Rows) -> None:
        for index in task:
            work(batches[index])

    if batches:
        step = max(1, min(_BYTES_PER_TASK // (3 * size_px**2 * len(batches[0])), len(batches) // READ_THREADS))
        list(map_in_threads(run_task, split_rows(len(batches), step)))
