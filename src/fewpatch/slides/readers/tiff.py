"""TIFF pyramids decoded tile by tile: OME-TIFF, and the plain kinds that this reads faster than OpenSlide does."""

import itertools
import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import Box, Facts, Pixels, Pyramid, UnreadableRegion, filled, paste

Page = Any  # tifffile.TiffPage or TiffFrame

TILE_CACHE_BYTES = 128 << 20  # for all slides together
MAX_TILE_PIXELS = 1 << 24
TAG_SOURCE = "TIFF resolution tags"

_JPEG = tifffile.COMPRESSION.JPEG
_APERIO_YCBCR = tifffile.COMPRESSION.APERIO_JP2000_YCBC
_MICRONS = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3}
_NOT_TISSUE = ("label", "macro", "overview", "thumbnail")

# tifffile would print its own line about a damaged file before our message about the same.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class _TileCache:
    """The decoded tiles used last, up to a number of bytes."""

    def __init__(self) -> None:
        self._tiles: OrderedDict[tuple[int, int], Pixels] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: tuple[int, int]) -> Pixels | None:
        with self._lock:
            if key in self._tiles:
                self._tiles.move_to_end(key)
            return self._tiles.get(key)

    def put(self, key: tuple[int, int], tile: Pixels) -> None:
        with self._lock:
            if self._tiles.setdefault(key, tile) is tile:
                self._bytes += tile.nbytes
            while self._bytes > TILE_CACHE_BYTES:
                self._bytes -= self._tiles.popitem(last=False)[1].nbytes


_cache = _TileCache()
_serial = itertools.count()


class _Level:
    """One level's tiles or strips. Its colours may be interleaved, in planes of one page, or in three pages."""

    def __init__(self, path: Path, pages: Sequence[Page]) -> None:
        page = pages[0].keyframe
        self.path, self.serial = path, next(_serial)
        self.width, self.height = page.imagewidth, page.imagelength
        self.tile_width, self.tile_height = _tile_size(page)
        self.across, self.down = -(-self.width // self.tile_width), -(-self.height // self.tile_height)
        shape = -1, self.across * self.down
        self.offsets = np.concatenate([np.array(p.dataoffsets, np.int64) for p in pages]).reshape(shape)[:3]
        self.counts = np.concatenate([np.array(p.databytecounts, np.int64) for p in pages]).reshape(shape)[:3]
        self.decode, self.tables, self.is_jpeg = page.decode, page.jpegtables, page.compression == _JPEG
        self.premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples

    def tile(self, index: int) -> Pixels | None:
        """(height, width, 3), or None where the scanner stored nothing."""
        tile = _cache.get((self.serial, index))
        if tile is None and self.counts[0, index]:
            planes = [self._plane(index, plane) for plane in range(len(self.counts))]
            tile = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
            if tile.shape[2] == 1:
                tile = tile.repeat(3, axis=2)
            elif tile.shape[2] == 4:
                alpha = tile[..., 3:].astype(np.uint16)
                colour = tile[..., :3] if self.premultiplied else tile[..., :3] * alpha // 255
                tile = np.minimum(colour + (255 - alpha), 255).astype(np.uint8)
            _cache.put((self.serial, index), tile)
        return tile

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
    def __init__(self, path: Path, levels: Sequence[Sequence[Page]], **facts: Any) -> None:
        self._levels = [_Level(path, pages) for pages in levels]
        width, height = self._levels[0].width, self._levels[0].height
        # The longer side gives the ratio that the rounding of a level's size disturbs least.
        downsamples = tuple(max(width, height) / max(level.width, level.height) for level in self._levels)
        self.facts = Facts(width, height, downsamples, **facts)

    def read(self, level: int, box: Box) -> Pixels:
        x, y, width, height = box
        stored = self._levels[level]
        across, down = stored.tile_width, stored.tile_height
        pixels = filled(width, height, self.facts.background)
        inside = pixels[: max(stored.height - y, 0), : max(stored.width - x, 0)]  # edge tiles hold padding
        for row in range(max(y // down, 0), min(-(-(y + height) // down), stored.down)):
            for column in range(max(x // across, 0), min(-(-(x + width) // across), stored.across)):
                try:
                    tile = stored.tile(row * stored.across + column)
                except (OSError, RuntimeError, ValueError) as error:
                    raise UnreadableRegion(str(error)) from error
                if tile is not None:
                    paste(inside, tile, column * across - x, row * down - y)
        return pixels


def _tile_size(page: Page) -> tuple[int, int]:
    return (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)


def is_decodable(page: Page) -> bool:
    """Whether the page is 8-bit colour or grey, in pieces of bounded size that tifffile turns into RGB."""
    kinds = tifffile.PHOTOMETRIC
    colours = {kinds.RGB: (3, 4), kinds.MINISBLACK: (1, 3), kinds.YCBCR: (3,) if page.compression == _JPEG else ()}
    width, height = _tile_size(page)
    return bool(
        page.dtype == np.uint8
        and page.bitspersample == 8
        and page.imagedepth == 1
        and page.samplesperpixel in colours.get(page.photometric, ())
        and page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.compression != _APERIO_YCBCR
        and 0 < width * height <= MAX_TILE_PIXELS
    )


def check_complete(path: Path, pages: Sequence[Page]) -> None:
    size = path.stat().st_size
    if any(np.add(page.dataoffsets, page.databytecounts).max() > size for page in pages):
        raise InputError(f"{path}: the file ends before its pixels do. Copy or download it again.")


def level_pages(tiff: tifffile.TiffFile) -> list[Page]:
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


def tag_mpp(page: Page) -> tuple[float, float] | None:
    """µm/px by the resolution tags, plausible or not."""
    if "XResolution" not in page.tags or page.resolutionunit == tifffile.RESUNIT.NONE:
        return None
    x, y = page.get_resolution(tifffile.RESUNIT.MICROMETER)
    return (1 / x, 1 / y) if x and y else None


def open_ome(path: Path, tiff: tifffile.TiffFile) -> Pyramid:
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
        return TiffPyramid(path, levels, mpp_xy=tag_mpp(page), mpp_source=TAG_SOURCE)
    x, y = (
        float(pixels.get(name)) * _MICRONS.get(pixels.get(f"{name}Unit", "µm"), 0.0)
        for name in ("PhysicalSizeX", "PhysicalSizeY" if pixels.get("PhysicalSizeY") else "PhysicalSizeX")
    )
    return TiffPyramid(path, levels, mpp_xy=(x, y), mpp_source="OME metadata")
