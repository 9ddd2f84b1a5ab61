"""The JPEG pictures that the page shows. All come from a slide's pyramid, never from its label or macro image."""

import io
from contextlib import suppress

from PIL import Image

from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.slides.open_slides import OpenSlides
from fewpatch.slides.readers.pyramid import Box, Pixels, UnreadableRegion, make_canvas
from fewpatch.slides.slide import Slide

TILE_PX = 256
THUMBNAIL_PX = 256
SURROUNDINGS = 3  # patches along a side of the picture that shows one in its place


class Pictures:
    """Slides are known by their index, and patches by their row in the pool."""

    def __init__(self, pool: PatchSet, slides: list[Slide], owners: Rows) -> None:
        self._pool, self._slides, self._owners = pool, slides, owners
        self._open = OpenSlides()

    def tile(self, index: int, halvings: int, column: int, row: int) -> bytes | None:
        """A tile of the slide's frame at 2^halvings level-0 pixels to the pixel, or None if it lies beyond it."""
        slide, scale = self._slides[index], 2**halvings
        x, y = column * TILE_PX * scale, row * TILE_PX * scale
        width, height = min(TILE_PX * scale, slide.width - x), min(TILE_PX * scale, slide.height - y)
        if width <= 0 or height <= 0:
            return None
        return self._read(slide, (x, y, width, height), -(-width // scale), -(-height // scale))

    def thumbnail(self, index: int) -> bytes:
        slide = self._slides[index]
        width, height = (max(side * THUMBNAIL_PX // max(slide.bounds[2:]), 1) for side in slide.bounds[2:])
        return self._read(slide, slide.bounds, width, height)

    def patch(self, row: int, surroundings: bool) -> bytes:
        """The patch. With `surroundings`, one from a slide is the middle of a larger square.

        InputError if it cannot be read, so that nobody labels a blank.
        """
        if self._owners[row] < 0:
            return _encode_jpeg(self._pool.read([row])[0])
        x, y, extent = (int(self._pool.table[name].iat[row]) for name in ("x", "y", "extent"))
        across = SURROUNDINGS if surroundings else 1
        margin, side_px = across // 2 * extent, across * self._pool.size_px
        box = x - margin, y - margin, across * extent, across * extent
        slide = self._open.use(self._slides[self._owners[row]])
        with suppress(UnreadableRegion):
            return _encode_jpeg(slide.read(*box, side_px, side_px))
        pixels, size_px = make_canvas(side_px, side_px, slide.background), self._pool.size_px
        middle = slice(across // 2 * size_px, (across // 2 + 1) * size_px)
        pixels[middle, middle] = slide.read(x, y, extent, extent, size_px, size_px)
        return _encode_jpeg(pixels)

    def _read(self, slide: Slide, box: Box, width: int, height: int) -> bytes:
        with suppress(UnreadableRegion):
            return _encode_jpeg(self._open.use(slide).read(*box, width, height))
        return _encode_jpeg(make_canvas(width, height, slide.background))


def _encode_jpeg(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=90, subsampling=0)
    return buffer.getvalue()
