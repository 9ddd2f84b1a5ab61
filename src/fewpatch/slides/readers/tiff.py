"""TIFF pyramids decoded tile by tile: OME-TIFF, and the plain kinds that this reads faster than OpenSlide does."""

import logging
import re
import threading
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from cachetools import LRUCache, cached
from defusedxml import ElementTree

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import Box, Facts, Pixels, UnreadableRegion, filled, flatten, paste

Page = Any  # tifffile.TiffPage or TiffFrame

TILE_CACHE_BYTES = 128 << 20  # for all slides together
MAX_TILE_PIXELS = 1 << 24
TAG_MPP_RANGE = (0.05, 5.0)  # other values are a screen's, a printer's or a flatbed's: 4,800 dpi is 5.3 µm/px

_JPEG = tifffile.COMPRESSION.JPEG
_MICRONS = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3}
_MICRONS_BY_TAG = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}  # inch, cm, mm, µm
_IMAGEJ_MICRONS = re.compile(r"^unit=(um|microns?|µm|\\u00B5m)$", re.MULTILINE | re.IGNORECASE)
_NOT_TISSUE = ("label", "macro", "overview", "thumbnail")

# tifffile would print its own line about a damaged file before our message about the same.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_tiles: LRUCache[Any, Pixels] = LRUCache(TILE_CACHE_BYTES, getsizeof=lambda tile: tile.nbytes)


class _Level:
    """One level's tiles or strips. Its colours may be interleaved, in planes of one page, or in three pages."""

    def __init__(self, path: Path, pages: Sequence[Page]) -> None:
        page = pages[0].keyframe
        self.path = path
        self.token = object()  # stands for this level in the cache, which must not keep a closed slide alive
        self.width, self.height = page.imagewidth, page.imagelength
        self.tile_width, self.tile_height = _get_tile_size(page)
        self.across, self.down = ceil(self.width / self.tile_width), ceil(self.height / self.tile_height)
        shape = -1, self.across * self.down
        self.offsets = np.concatenate([np.array(p.dataoffsets, np.int64) for p in pages]).reshape(shape)[:3]
        self.counts = np.concatenate([np.array(p.databytecounts, np.int64) for p in pages]).reshape(shape)[:3]
        self.decode, self.tables, self.is_jpeg = page.decode, page.jpegtables, page.compression == _JPEG
        self.premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples

    @cached(_tiles, key=lambda level, index: (level.token, index), lock=threading.Lock())
    def read_tile(self, index: int) -> Pixels:
        planes = [self._plane(index, plane) for plane in range(len(self.counts))]
        return flatten(planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2), self.premultiplied)

    def _plane(self, index: int, plane: int) -> Pixels:
        # No handle is kept, so threads share no file position and a large cohort holds no file open.
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offsets[plane, index])
            data = file.read(self.counts[plane, index])
        if self.is_jpeg and b"\xff\xd9" not in data[-64:]:  # the decoder would fill the rest with grey
            raise ValueError("a JPEG tile is cut short")
        pixels: Pixels = self.decode(data, index, jpegtables=self.tables)[0][0]
        return pixels


class TiffPyramid:
    """A TIFF's levels, each given as its pages. `facts` are those that the pages do not hold."""

    def __init__(self, path: Path, levels: Sequence[Sequence[Page]], **facts: Any) -> None:
        self._levels = [_Level(path, pages) for pages in levels]
        width, height = self._levels[0].width, self._levels[0].height
        # The longer side gives the ratio that the rounding of a level's size disturbs least.
        downsamples = tuple(max(width, height) / max(level.width, level.height) for level in self._levels)
        self.facts = Facts(width, height, downsamples, **facts)

    def read(self, level: int, box: Box) -> Pixels:
        """A box in the level's own pixels. Where the scanner stored no tile, it is background."""
        x, y, width, height = box
        stored = self._levels[level]
        across, down = stored.tile_width, stored.tile_height
        pixels = filled(width, height, self.facts.background)
        inside = pixels[: max(stored.height - y, 0), : max(stored.width - x, 0)]  # edge tiles hold padding
        for row in range(max(y // down, 0), min(ceil((y + height) / down), stored.down)):
            for column in range(max(x // across, 0), min(ceil((x + width) / across), stored.across)):
                index = row * stored.across + column
                try:
                    if stored.counts[0, index]:
                        paste(inside, stored.read_tile(index), column * across - x, row * down - y)
                except (OSError, RuntimeError, ValueError) as error:
                    raise UnreadableRegion(str(error)) from error
        return pixels


def _get_tile_size(page: Page) -> tuple[int, int]:
    return (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)


def is_decodable(page: Page) -> bool:
    """Whether the page is 8-bit colour or grey, in pieces of bounded size that tifffile turns into RGB."""
    kinds = tifffile.PHOTOMETRIC
    colours = {kinds.RGB: (3, 4), kinds.MINISBLACK: (1, 3), kinds.YCBCR: (3,) if page.compression == _JPEG else ()}
    width, height = _get_tile_size(page)
    return bool(
        page.dtype == np.uint8
        and page.bitspersample == 8
        and page.imagedepth == 1
        and page.samplesperpixel in colours.get(page.photometric, ())
        and page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.compression != tifffile.COMPRESSION.APERIO_JP2000_YCBC
        and 0 < width * height <= MAX_TILE_PIXELS
    )


def check_complete(path: Path, pages: Sequence[Page]) -> None:
    """Refuse a file that was cut short."""
    if max(np.add(page.dataoffsets, page.databytecounts).max() for page in pages) > path.stat().st_size:
        raise InputError(f"{path}: the file ends before its pixels do. Copy or download it again.")


def find_levels(tiff: tifffile.TiffFile) -> list[Page]:
    """The first page and its smaller copies. A label or macro image is not tiled, or has another shape."""
    first = tiff.pages.first
    levels = [first]
    others = [page.aspage() for page in (*tiff.pages[1:], *(first.pages or ()))]
    for page in sorted(others, key=lambda page: -page.imagewidth):
        scale = page.imagewidth / first.imagewidth
        same_shape = abs(first.imagelength * scale - page.imagelength) <= 2 + first.imagelength / first.imagewidth
        is_copy = page.is_tiled and (page.is_reduced or tiff.is_svs)
        if is_copy and same_shape and page.imagewidth < levels[-1].imagewidth:
            levels.append(page)
    return levels


def read_tag_mpp(page: Page) -> tuple[float, float] | None:
    """µm/px across and down by the resolution tags, or None unless they are plausible for a microscope."""
    unit_um = 1.0 if _IMAGEJ_MICRONS.search(page.description) else _MICRONS_BY_TAG.get(page.resolutionunit, 0.0)
    across = page.tags.valueof("XResolution", (0, 1))[:2]
    down = page.tags.valueof("YResolution", across)[:2]
    x, y = (round(unit_um * units / pixels, 6) if pixels else 0.0 for pixels, units in (across, down))
    return (x, y or x) if TAG_MPP_RANGE[0] <= x <= TAG_MPP_RANGE[1] else None


def open_ome(path: Path, tiff: tifffile.TiffFile) -> TiffPyramid:
    """The largest picture of an OME-TIFF that is not its label or overview."""
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image")
    scenes = [(i, s) for i, s in enumerate(tiff.series) if not (s.name or "").lower().startswith(_NOT_TISSUE)]
    index, series = max(scenes or enumerate(tiff.series), key=lambda scene: scene[1].size)
    if sum(other.size > series.size / 4 for _, other in scenes) > 1:
        log.warning(f"{path}: holds several scans, and only the largest is read. Export each to a file of its own.")
    levels = [list(level.pages) for level in series.levels]
    page = series.keyframe
    one_picture = len(levels[0]) == 1 or (len(levels[0]) == series.sizes.get("channel") == 3 * page.samplesperpixel)
    if not one_picture or not is_decodable(page) or any(p is None or p.parent is not tiff for p in levels[0]):
        raise InputError(
            f"{path}: holds {series.dtype} values with axes {series.axes} and shape {series.shape}, not one tiled "
            "8-bit brightfield picture in one file. Export one plane as a tiled RGB OME-TIFF, for example from QuPath."
        )
    check_complete(path, [page for pages in levels for page in pages])
    pixels = images[index].find("{*}Pixels") if index < len(images) else None
    if pixels is None or not pixels.get("PhysicalSizeX"):
        return TiffPyramid(path, levels, mpp_xy=read_tag_mpp(page))
    x, y = (
        float(pixels.get(name)) * _MICRONS.get(pixels.get(f"{name}Unit", "µm"), 0.0)
        for name in ("PhysicalSizeX", "PhysicalSizeY" if pixels.get("PhysicalSizeY") else "PhysicalSizeX")
    )
    return TiffPyramid(path, levels, mpp_xy=(x, y), mpp_source="OME metadata")
