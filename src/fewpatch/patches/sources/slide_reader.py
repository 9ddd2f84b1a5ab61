"""The pixels of patches that lie on slides, and the record of those that could not be read."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.patches.patchset import PatchSet, Pixels, Reader, Rows
from fewpatch.slides.readers.pyramid import UnreadableRegion
from fewpatch.slides.slide import Slide

MAX_OPEN_SLIDES = 64
MAX_HELD_BYTES = 1 << 30  # of plain images, which are held whole while open
MAX_UNREADABLE_SHARE = 0.05
_ONE_TILE = 4  # patches that a single bad tile can spoil: allowed however small the slide


def check_unreadable(slide: Slide, unreadable: int, total: int) -> None:
    """Refuse a slide on which too many patches are lost for the rest to be trusted."""
    if unreadable > max(MAX_UNREADABLE_SHARE * total, _ONE_TILE) or unreadable == total > 0:
        raise InputError(
            f"{slide.path}: {unreadable:,} of {total:,} patches cannot be read, which is over the limit of "
            f"{MAX_UNREADABLE_SHARE:.0%}. Copy or scan the slide again."
        )


class SlideReader:
    """Reads patches by number. `places` has one row for each: its slide's index, x, y and extent in level-0 pixels.

    A patch that cannot be read raises if it is `labelled`. Otherwise it comes back as background and its number
    joins `unreadable`, with a warning, until the slide has too many. See `unreadable_rows`.
    """

    def __init__(self, slides: Sequence[Slide], places: Rows, size_px: int, labelled: Sequence[bool]) -> None:
        self.slides, self.places, self.size_px = list(slides), places, size_px
        self._labelled = np.asarray(labelled, bool)
        self._totals = np.bincount(places[:, 0], minlength=len(slides))
        self._unreadable: set[int] = set()
        self._lost: Counter[int] = Counter()
        self._open: OrderedDict[int, Slide] = OrderedDict()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    @property
    def unreadable(self) -> frozenset[int]:
        with self._lock:
            return frozenset(self._unreadable)

    def __call__(self, numbers: Rows) -> Pixels:
        pixels = np.empty((len(numbers), self.size_px, self.size_px, 3), np.uint8)
        # Patches are numbered in reading order, so sorted neighbours find each other's tiles in the cache.
        for position in np.lexsort((numbers, self.places[numbers, 0])):
            number = int(numbers[position])
            index, x, y, extent = self.places[number].tolist()
            slide = self._use(index)
            try:
                pixels[position] = slide.read(x, y, extent, extent, self.size_px, self.size_px)
            except UnreadableRegion as error:
                if self._labelled[number]:
                    raise
                pixels[position] = slide.background
                self._record(index, number, error)
        return pixels

    def _use(self, index: int) -> Slide:
        with self._lock:
            if index in self._open:
                self._open.move_to_end(index)
            else:
                held = self._open.values()
                while len(held) >= MAX_OPEN_SLIDES or sum(slide.held_bytes for slide in held) > MAX_HELD_BYTES:
                    self._open.popitem(last=False)[1].close()
                self._open[index] = self.slides[index]
        return self.slides[index]

    def _record(self, index: int, number: int, error: UnreadableRegion) -> None:
        with self._lock:
            if not self._lost[index]:
                log.warning(str(error))
            self._lost[index] += number not in self._unreadable
            self._unreadable.add(number)
            check_unreadable(self.slides[index], self._lost[index], int(self._totals[index]))


def unreadable_rows(patches: PatchSet) -> Rows:
    """The positions in `patches` that have so far been read as blank background because the slide is damaged there.

    Whoever reads unlabelled tiles calls this afterwards, and leaves those out of the result.
    """
    return np.flatnonzero(patches.table.index.isin(list(unreadable_numbers(patches.reader)))).astype(np.int64)


def unreadable_numbers(reader: Reader) -> Collection[int]:
    """A reader that reads slides, or wraps one that does, lists these as its `unreadable`."""
    return getattr(reader, "unreadable", ())
