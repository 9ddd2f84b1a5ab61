"""Keeping only a few of a cohort's slides open."""

import threading

from cachetools import LRUCache

from fewpatch.slides.slide import Slide

MAX_OPEN_SLIDES = 64
MAX_HELD_BYTES = 1 << 30  # of plain images, which are held whole while open


class OpenSlides(LRUCache[Slide, Slide]):
    """The slides used last. The others are closed, and reopen themselves when they are next read."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        super().__init__(MAX_HELD_BYTES)

    @staticmethod
    def getsizeof(slide: Slide) -> int:
        return min(max(slide.held_bytes, MAX_HELD_BYTES // MAX_OPEN_SLIDES), MAX_HELD_BYTES)

    def popitem(self) -> tuple[Slide, Slide]:
        slide, _ = super().popitem()
        slide.close()
        return slide, slide

    def use(self, slide: Slide) -> Slide:
        """Note that this slide is about to be read, and return it."""
        with self._lock:
            return self.setdefault(slide, slide)
