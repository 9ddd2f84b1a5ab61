"""The pixels of patches that lie on slides."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from fewpatch.errors import InputError
from fewpatch.patches.patchset import Read, Rows
from fewpatch.slides.open_slides import OpenSlides
from fewpatch.slides.readers.pyramid import UnreadableRegion
from fewpatch.slides.slide import Slide

MAX_UNREADABLE_SHARE = 0.05
_ONE_STORED_TILE = 4  # patches that one bad tile in the file can spoil: allowed however small the slide


class SlideReader:
    """Reads patches by number. `places` has one row for each: its slide's index, x, y and extent in level-0 pixels.

    A patch that cannot be read comes back as background, and not valid, until its slide has lost too many.
    One that is `required`, as a labelled patch is, raises instead.
    """

    def __init__(self, slides: Sequence[Slide], places: Rows, size_px: int, required: npt.ArrayLike) -> None:
        self.slides, self.places, self.size_px = list(slides), places, size_px
        self._required = np.asarray(required, bool)
        self._lost: list[set[int]] = [set() for _ in slides]
        self._totals = np.bincount(places[:, 0], minlength=len(slides))
        self._open = OpenSlides()

    def __call__(self, numbers: Rows) -> Read:
        pixels, valid = np.empty((len(numbers), self.size_px, self.size_px, 3), np.uint8), np.ones(len(numbers), bool)
        # Patches are numbered in reading order, so sorted neighbours find each other's stored tiles in the cache.
        for position in np.lexsort((numbers, self.places[numbers, 0])):
            number = int(numbers[position])
            index, x, y, extent = self.places[number].tolist()
            slide = self._open.use(self.slides[index])
            try:
                pixels[position] = slide.read(x, y, extent, extent, self.size_px, self.size_px)
            except UnreadableRegion:
                if self._required[number]:
                    raise
                pixels[position], valid[position] = slide.background, False
                self._count_loss(index, number)
        return Read(pixels, valid)

    def _count_loss(self, index: int, number: int) -> None:
        """Refuse a slide on which too many patches are lost for the rest to be trusted."""
        self._lost[index].add(number)
        lost, total = len(self._lost[index]), int(self._totals[index])
        if lost > max(MAX_UNREADABLE_SHARE * total, _ONE_STORED_TILE) or lost == total:
            raise InputError(
                f"{self.slides[index].path}: {lost:,} of {total:,} patches cannot be read, which is over the limit of "
                f"{MAX_UNREADABLE_SHARE:.0%}. Copy or scan the slide again."
            )
