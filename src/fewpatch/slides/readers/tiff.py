"""TIFF pyramids decoded tile by tile: OME-TIFF, QPTIFF, and the plain kinds that OpenSlide reads more slowly."""

import threading
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF

from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import Box, Facts, Pixels, UnreadableRegion, make_canvas, paste
from fewpatch.slides.readers.samples import Encoding, Samples, is_ycbcr, measure_white, refuse_dark_field
from fewpatch.slides.readers.tiff_layout import CONVERT, Layout, Page, Planes, has_alpha

TILE_CACHE_BYTES = 128 << 20  # for all slides together
MAX_TILE_PIXELS = 1 << 24

_DECODING_ERRORS = (OSError, RuntimeError, ValueError)
_JPEG_2000 = (33003, 33004, 33005, 34712)
_SAMPLED_TILES = 24

_tiles: LRUCache[Any, Pixels] = LRUCache(TILE_CACHE_BYTES, getsizeof=lambda tile: tile.nbytes)


class _Level:
    """One level's tiles or strips. Its colours may be interleaved, in planes of one page, or in three pages."""

    def __init__(self, path: Path, pages: Planes) -> None:
        page = mend_tags(pages[0].keyframe)
        self.path = path
        self.token = object()  # stands for this level in the cache, which must not keep a closed slide alive
        self.width, self.height = page.imagewidth, page.imagelength
        self.tile_width, self.tile_height = _get_tile_size(page)
        self.across, self.down = ceil(self.width / self.tile_width), ceil(self.height / self.tile_height)
        shape = -1, self.across * self.down
        self.offsets = np.concatenate([np.array(p.dataoffsets, np.int64) for p in pages]).reshape(shape)
        self.counts = np.concatenate([np.array(p.databytecounts, np.int64) for p in pages]).reshape(shape)
        self.tables = [p.jpegtables for p in pages for _ in range(len(self.counts) // len(pages))]
        self.decode, self.is_jpeg = page.decode, page.compression == COMPRESSION.JPEG

    def read_samples(self, index: int) -> Samples:
        planes = [self._plane(index, plane) for plane in range(len(self.counts))]
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)

    def sample(self) -> Samples:
        """Some pixels of tiles all over the level, in one row. Damaged tiles are passed over, unless all are."""
        stored = np.flatnonzero(self.counts[0])
        found, cause = [], "none is stored"
        for index in np.random.default_rng(0).permutation(stored)[:_SAMPLED_TILES]:
            row, column = divmod(index, self.across)
            inside = np.s_[: self.height - row * self.tile_height : 3, : self.width - column * self.tile_width : 3]
            try:
                found.append(np.concatenate(self.read_samples(index)[inside]))
            except _DECODING_ERRORS as error:
                cause = str(error)
        if not found:
            raise InputError(f"{self.path}: its tiles cannot be decoded ({cause}). {CONVERT}")
        return np.concatenate(found)[np.newaxis]

    def _plane(self, index: int, plane: int) -> Samples:
        # No handle is kept, so threads share no file position and a large cohort holds no file open.
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offsets[plane, index])
            data = file.read(self.counts[plane, index])
        if self.is_jpeg and b"\xff\xd9" not in data[-64:]:  # the decoder would fill the rest with grey
            raise ValueError("a JPEG tile is cut short")
        samples: Samples = self.decode(data, index, jpegtables=self.tables[plane])[0][0]
        return samples


class TiffPyramid:
    """The levels of a TIFF's `layout`. `bounds` is its scanned part in level-0 pixels, if that is not all of it."""

    def __init__(self, path: Path, layout: Layout, bounds: Box | None = None) -> None:
        self._levels = [_Level(path, pages) for pages in layout.levels]
        width, height = self._levels[0].width, self._levels[0].height
        # The longer side gives the ratio that the rounding of a level's size disturbs least.
        downsamples = tuple(max(width, height) / max(level.width, level.height) for level in self._levels)
        self.facts = Facts(width, height, downsamples, layout.mpp_xy, layout.mpp_source, bounds)
        page = layout.page
        if page.dtype == np.uint8 and page.photometric != PHOTOMETRIC.MINISBLACK and not _may_hide_ycbcr(page):
            self._encoding = choose_encoding(path, layout, None)
        else:
            samples = self._levels[0].sample()
            self._encoding = choose_encoding(path, layout, samples)
            refuse_dark_field(path, replace(self._encoding, has_alpha=False).to_rgb(samples))

    def read(self, level: int, box: Box) -> Pixels:
        """A box in the level's own pixels. Where the scanner stored no tile, it is background."""
        x, y, width, height = box
        stored = self._levels[level]
        across, down = stored.tile_width, stored.tile_height
        pixels = make_canvas(width, height, self.facts.background)
        inside = pixels[: max(stored.height - y, 0), : max(stored.width - x, 0)]  # edge tiles hold padding
        for row in range(max(y // down, 0), min(ceil((y + height) / down), stored.down)):
            for column in range(max(x // across, 0), min(ceil((x + width) / across), stored.across)):
                index = row * stored.across + column
                if stored.counts[0, index]:
                    paste(inside, self._read_tile(stored, index), column * across - x, row * down - y)
        return pixels

    @cached(_tiles, key=lambda _, level, index: (level.token, index), lock=threading.Lock())
    def _read_tile(self, level: _Level, index: int) -> Pixels:
        try:
            return self._encoding.to_rgb(level.read_samples(index))
        except _DECODING_ERRORS as error:
            raise UnreadableRegion(str(error)) from error


def choose_encoding(path: Path, layout: Layout, samples: Samples | None) -> Encoding:
    """How to read a TIFF's colours: by its tags, and by `samples` of its pixels where the tags cannot tell."""
    page = layout.page
    premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    encoding = Encoding(layout.order, has_alpha=has_alpha(page), premultiplied=premultiplied)
    if samples is None:
        return encoding
    encoding = replace(encoding, white=measure_white(path, samples[..., layout.order]))
    if _may_hide_ycbcr(page):
        return replace(encoding, ycbcr=is_ycbcr(replace(encoding, has_alpha=False).to_rgb(samples)))
    return encoding


def _may_hide_ycbcr(page: Page) -> bool:
    """libvips puts YCbCr in JPEG 2000 under the very tags that Bio-Formats uses for RGB."""
    if page.samplesperpixel < 3 or page.software.startswith("OME Bio-Formats"):
        return False
    if page.compression == COMPRESSION.JPEG:
        return bool(page.planarconfig == PLANARCONFIG.SEPARATE)
    is_doubtful = page.compression in _JPEG_2000[:2] or page.photometric == PHOTOMETRIC.YCBCR
    return bool(is_doubtful and page.compression in _JPEG_2000)


def mend_tags(page: Page) -> Page:
    """Let tifffile decode Bio-Formats' JPEG, whose planes of red, green and blue are tagged as subsampled YCbCr."""
    if page.compression in (COMPRESSION.JPEG, *_JPEG_2000) and page.photometric != PHOTOMETRIC.MINISBLACK:
        if page.planarconfig == PLANARCONFIG.SEPARATE:
            page.photometric, page.subsampling = PHOTOMETRIC.MINISBLACK, (1, 1)
        elif page.compression in _JPEG_2000:
            page.subsampling = (1, 1)  # a codestream holds its own
    return page


def _get_tile_size(page: Page) -> tuple[int, int]:
    return (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)


def has_plain_samples(page: Page) -> bool:
    """Whether tifffile decodes the page to grey or colour samples. A palette or CMYK needs another reader."""
    is_coded_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression in (COMPRESSION.JPEG, *_JPEG_2000)
    is_colour = is_coded_ycbcr or page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK)
    has_codec = page.compression in TIFF.DECOMPRESSORS
    return bool(is_colour and has_codec and page.bitspersample >= 8 and page.imagedepth == 1)


def is_decodable(page: Page) -> bool:
    """Whether `TiffPyramid` can read the page: plain samples, in pieces of bounded size."""
    width, height = _get_tile_size(page)
    return has_plain_samples(page) and 0 < width * height <= MAX_TILE_PIXELS
