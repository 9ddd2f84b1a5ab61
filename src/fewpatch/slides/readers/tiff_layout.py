"""What a TIFF's pages are: the scan and its levels, its colour channels, and its resolution. No pixel is decoded."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree

from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import MAX_MPP, MIN_MPP, Mpp, judge_density

Page = Any  # tifffile.TiffPage or TiffFrame
Planes = Sequence[Page]  # the pages of one size: one for all colours, or one for each

CONVERT = "Convert it to a tiled RGB OME-TIFF, with QuPath or Bio-Formats' bfconvert."

_MICRONS = {"m": 1e6, "cm": 1e4, "mm": 1e3, "nm": 1e-3, "å": 1e-4, "pm": 1e-6}
_MICRON = re.compile(r"([uµμ]|\\u00b5|\\u03bc)m|microns?|micromet(er|re)s?")
_MICRONS_BY_TAG = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}  # inch, cm, mm, µm
_NOT_TISSUE = re.compile(r"(^|\n|<ImageType>)(label|macro|overview|thumbnail|preview)\b", re.IGNORECASE)
_NEUTRAL_NAME = re.compile(r"(c|ch|channel)?[\W_\d]*|.*(bright|\bbf\b|rgb|trans).*")
_PRIMARIES = (0xFF0000, 0x00FF00, 0x0000FF)
_MAX_MACRO_PIXELS = 4096**2

# tifffile would print its own line about a damaged file before our message about the same.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Layout:
    """A TIFF's main picture. `levels` are finest first; `pictures` counts it with the other scans and focal planes."""

    levels: Sequence[Planes]
    order: tuple[int, ...]  # the channels that hold red, green and blue, or grey
    pictures: int
    mpp_xy: Mpp | None
    mpp_source: str

    @property
    def page(self) -> Page:
        """The page whose tags describe level 0."""
        return self.levels[0][0].keyframe


def list_pages(tiff: tifffile.TiffFile) -> list[Page]:
    """Every page with its sub-pages, the largest first."""
    tops = [page.aspage() for page in tiff.pages]
    pages = [*tops, *(below.aspage() for page in tops for below in page.pages or ())]
    return sorted(pages, key=lambda page: -_count_pixels(page))


def read_layout(path: Path, tiff: tifffile.TiffFile) -> Layout:
    """Find the largest picture that is no label or overview. Channels that are not colours are refused."""
    levels, others, pixels = _find_ome_scan(path, tiff) if tiff.is_ome else _find_plain_scan(tiff)
    page = levels[0][0].keyframe
    names, colours = _describe_channels(tiff, pixels)
    pictures = 1 + sum(_is_second_scan(other, page) for other in others)
    if page.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
        channels = len(levels[0]) * (page.samplesperpixel - has_alpha(page))
        order = _order_channels(path, channels, names, colours, in_pages=len(levels[0]) > 1)
    else:
        order = _match_primaries(names, colours) or (0, 1, 2)
        pictures += 0 if tiff.is_svs else len(levels[0]) - 1  # of Aperio's focal planes, OpenSlide too reads the first
        levels = [planes[:1] for planes in levels]
    return Layout(levels, order, pictures, *_read_resolution(page, pixels))


def has_alpha(page: Page) -> bool:
    """Whether the last sample is transparency, and not padding or one more channel."""
    return page.samplesperpixel in (2, 4) and any(page.extrasamples[-1:])


def _find_plain_scan(tiff: tifffile.TiffFile) -> tuple[list[Planes], list[Page], None]:
    by_shape: dict[tuple[int, ...], list[Page]] = {}
    pages = list_pages(tiff)
    for page in [page for page in pages if not page.is_mask and not _NOT_TISSUE.search(page.description)] or pages:
        by_shape.setdefault(page.shape, []).append(page)
    scan, *others = by_shape.values()
    levels: list[Planes] = [scan]
    for planes in others:
        page = planes[0]
        is_level = page.is_tiled and (page.is_reduced or tiff.is_svs) and _is_smaller_copy(page, scan[0])
        if is_level and len(planes) == len(scan) and page.imagewidth < levels[-1][0].imagewidth:
            levels.append(planes)
    return levels, [planes[0] for planes in others if planes[0].is_tiled == scan[0].is_tiled], None


def _find_ome_scan(path: Path, tiff: tifffile.TiffFile) -> tuple[list[Planes], list[Page], Any]:
    """The levels of the scan, the first page of each other picture, and the scan's `Pixels` element."""
    scenes = [series for series in tiff.series if not _NOT_TISSUE.match(series.name or "")] or tiff.series
    scan, *others = sorted(scenes, key=lambda series: -_count_pixels(series.keyframe))
    if any(page is None or page.parent is not tiff for page in scan.pages):
        raise InputError(f"{path}: its channels or planes lie in several files. {CONVERT}")
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    pixels = next((image for image, series in zip(images, tiff.series, strict=False) if series is scan), None)
    return [list(level.pages) for level in scan.levels], [series.keyframe for series in others], pixels


def _count_pixels(page: Page) -> int:
    return int(page.imagewidth) * int(page.imagelength)


def _is_smaller_copy(page: Page, scan: Page) -> bool:
    scale = page.imagewidth / scan.imagewidth
    slack_px = 2 + scan.imagelength / scan.imagewidth
    return bool(scale < 0.75 and abs(scan.imagelength * scale - page.imagelength) <= slack_px)


def _is_second_scan(page: Page, scan: Page) -> bool:
    is_large = _count_pixels(page) > min(_count_pixels(scan) / 4, _MAX_MACRO_PIXELS)
    return is_large and not page.is_reduced and not _is_smaller_copy(page, scan)


def _describe_channels(tiff: tifffile.TiffFile, pixels: Any) -> tuple[list[str], list[int]]:
    """The name of each channel that OME or ImageJ declares, and the 0xRRGGBB colours that they are shown in."""
    if pixels is not None:
        channels = pixels.findall("{*}Channel")
        names = [channel.get("Fluor") or channel.get("Name", "") for channel in channels]
        colours = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in channels]
        return names or [""] * int(pixels.get("SizeC", 1)), colours
    imagej = tiff.imagej_metadata or {}
    tables = np.reshape(imagej.get("LUTs", []), (-1, 3, 256)).astype(np.uint8)
    return [""] * imagej.get("channels", 0), [int.from_bytes(table[:, -1].tobytes()) for table in tables]


def _match_primaries(names: list[str], colours: list[int]) -> tuple[int, ...] | None:
    """The places of red, green and blue, if the names or else the colours give one channel to each."""
    words = [re.findall(r"\b(?:red|green|blue|[rgb])\b", name.lower().replace("_", " ")) for name in names]
    initials = [found[-1][0] if found else "" for found in words]
    if sorted(initials) == sorted("rgb"):
        return tuple(map(initials.index, "rgb"))
    return tuple(map(colours.index, _PRIMARIES)) if sorted(colours) == sorted(_PRIMARIES) else None


def _order_channels(path: Path, count: int, names: list[str], colours: list[int], in_pages: bool) -> tuple[int, ...]:
    """Grey channels make a picture if there is one, or if there are three that can be taken for colours."""
    if count == 1 and len(names) <= 1:
        return (0,)
    if count == 3 and (len(names) == 3 or not in_pages):
        order = _match_primaries(names, [])
        if not order and all(_NEUTRAL_NAME.fullmatch(name.lower()) for name in names):
            order = _match_primaries([], colours) if len(set(colours)) > 1 else (0, 1, 2)
        if order:
            return order
    named = f" ({', '.join(names[:4])})" if any(names) else ""
    raise InputError(
        f"{path}: holds {max(count, len(names))} grey channels or planes{named} that are not red, green and blue. "
        "Fluorescence and multiplex images cannot be read. If it is brightfield, export one plane as 8-bit RGB."
    )


def _read_resolution(page: Page, pixels: Any) -> tuple[Mpp | None, str]:
    """µm/px and its source: the first plausible one of OME's, Aperio's, ImageJ's and the resolution tags'."""
    across = page.tags.valueof("XResolution", (0, 1))[:2]
    down = page.tags.valueof("YResolution", across)[:2]
    x, y = (units / count if count else 0.0 for count, units in (across, down))  # units to a pixel
    stated = {}
    if pixels is not None:
        x_um, y_um = (
            float(pixels.get(size, 0)) * _convert_to_microns(pixels.get(f"{size}Unit", "µm"))
            for size in ("PhysicalSizeX", "PhysicalSizeY")
        )
        stated["OME metadata"] = x_um, y_um or x_um
    for value in re.findall(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
        mpp = float(value.replace(",", "."))
        stated["aperio metadata"] = mpp, mpp
    for unit in re.findall(r"^unit=(.+)$", page.description, re.MULTILINE):
        if _convert_to_microns(unit) <= _MICRONS["mm"]:  # ImageJ gives a printer's resolution in inches or cm
            stated["ImageJ metadata"] = x * _convert_to_microns(unit), y * _convert_to_microns(unit)
    for source, (x_um, y_um) in stated.items():
        if MIN_MPP <= x_um <= MAX_MPP:
            return (round(x_um, 6), round(y_um, 6)), source
    imagej_cm = re.search(r"^unit=cm$", page.description, re.MULTILINE)
    unit_um = _MICRONS["cm"] if imagej_cm else _MICRONS_BY_TAG.get(page.resolutionunit, 0.0)
    return judge_density(x * unit_um, y * unit_um), "TIFF resolution tags"


def _convert_to_microns(unit: str) -> float:
    unit = unit.strip().lower()
    return 1.0 if _MICRON.fullmatch(unit) else _MICRONS.get(unit, 0.0)
