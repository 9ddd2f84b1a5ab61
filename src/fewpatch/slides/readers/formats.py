"""Telling slides from other files, and opening each with the library that reads it best."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openslide
import tifffile
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides.readers import tiff as tiffs
from fewpatch.slides.readers.images import IMAGE_SUFFIXES, TIFF_SUFFIXES, read_image
from fewpatch.slides.readers.pyramid import Box, Facts, Pixels, filled, paste
from fewpatch.slides.readers.scanners import OpenSlidePyramid

MAX_PATCH_SIDE_PX = 2048  # a plain image with a longer side is a slide
SCANNER_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".dcm"})


def is_slide(path: Path) -> bool:
    """Whether this is a scanner's file, a tiled TIFF, a large plain image or one DICOM slide's folder.

    Only headers are read. A damaged scanner's file counts, so that opening it can say what is wrong.
    """
    suffix = path.suffix.lower()
    if path.is_dir():
        series = _group_dicom(path.iterdir())
        return len(series) == 1 and len(series[0]) > 1
    try:
        if suffix in TIFF_SUFFIXES:
            with tifffile.TiffFile(path) as tiff:
                # An OME file may begin with the label, which must not pass for a patch.
                pages = [series.keyframe for series in tiff.series] if tiff.is_ome else [tiff.pages.first]
                longest = max(max(page.imagewidth, page.imagelength) for page in pages)
                return longest > MAX_PATCH_SIDE_PX or any(page.is_tiled or page.subifds for page in pages)
        if suffix in IMAGE_SUFFIXES:
            with Image.open(path) as image:
                return max(image.size) > MAX_PATCH_SIDE_PX
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return True
    except Exception:  # parsers raise all kinds on a damaged header; whoever reads it as an image will name it
        return False
    return suffix in SCANNER_SUFFIXES


def distinct_slides(paths: Iterable[Path]) -> list[Path]:
    """These slides, sorted, with each DICOM series named once: by its folder if it has one to itself."""
    paths = set(paths)
    slides = {path for path in paths if not _is_dicom(path)}
    for files in _group_dicom(paths):
        folder = files[0].parent
        alone = len(files) > 1 and len(files) == sum(map(_is_dicom, folder.iterdir()))
        slides.add(folder if alone else files[0])
    return sorted(slides)


def _is_dicom(path: Path) -> bool:
    return path.suffix.lower() == ".dcm" and not path.name.startswith(".") and path.is_file()


def _group_dicom(paths: Iterable[Path]) -> list[list[Path]]:
    """The DICOM files among these, by slide, the largest file first. One that does not open stands alone."""
    series: dict[object, list[Path]] = {}
    for path in sorted(filter(_is_dicom, paths), key=lambda path: (-path.stat().st_size, path)):
        name: object = path
        with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as handle:
            name = path.parent, handle.properties.get("dicom.SeriesInstanceUID", path)
        series.setdefault(name, []).append(path)
    return list(series.values())


def find_main_file(path: Path) -> Path:
    """The file to open for a slide that may be named by its DICOM folder."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(f"{path}: no such file. Check the path.")
    series = _group_dicom(path.iterdir())
    if len(series) != 1:
        raise InputError(f"{path}: this folder holds {len(series)} DICOM slides, not one. Name a slide file.")
    return series[0][0]


class ImagePyramid:
    """A plain image, held whole."""

    def __init__(self, path: Path, mpp_xy: tuple[float, float] | None = None) -> None:
        self._pixels = read_image(path)
        height, width, _ = self._pixels.shape
        self.facts = Facts(width, height, mpp_xy=mpp_xy, held_bytes=self._pixels.nbytes)

    def read(self, level: int, box: Box) -> Pixels:
        """A box of the only level. What lies beyond the image is background."""
        pixels = filled(box[2], box[3], self.facts.background)
        paste(pixels, self._pixels, -box[0], -box[1])
        return pixels


Pyramid = tiffs.TiffPyramid | OpenSlidePyramid | ImagePyramid


def open_pyramid(path: Path) -> Pyramid:
    """Open a slide file with the reader that suits it."""
    try:
        vendor = openslide.OpenSlide.detect_format(path)
        if vendor in ("aperio", "generic-tiff") or (not vendor and path.suffix.lower() in {*TIFF_SUFFIXES, ".svs"}):
            return _open_tiff(path, vendor)
        return OpenSlidePyramid(path) if vendor or path.suffix.lower() in SCANNER_SUFFIXES else ImagePyramid(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # parsers raise all kinds on a damaged header
        raise InputError(
            f"{path}: cannot be opened as a slide ({error}). If it is damaged or incomplete, copy it again, with any "
            "folder that belongs to it; otherwise export it as a tiled OME-TIFF."
        ) from error


def _open_tiff(path: Path, vendor: str | None) -> Pyramid:
    with tifffile.TiffFile(path) as tiff:
        if tiff.is_ome:
            return tiffs.open_ome(path, tiff)
        pages = tiffs.find_levels(tiff)
        tiffs.check_complete(path, pages)
        levels, decodable = [[page] for page in pages], all(map(tiffs.is_decodable, pages))
        sparse, mpp_xy = any(0 in page.databytecounts for page in pages), tiffs.read_tag_mpp(pages[0])
        if not vendor or (vendor != "aperio" and decodable and not sparse):
            return tiffs.TiffPyramid(path, levels, mpp_xy=mpp_xy) if decodable else ImagePyramid(path, mpp_xy)
        # OpenSlide finds the bounds of a sparse TIFF, and mends the absent tiles of Aperio's upper levels.
        pyramid = OpenSlidePyramid(path)
        if vendor != "aperio":
            pyramid.facts = replace(pyramid.facts, mpp_xy=mpp_xy, mpp_source=Facts.mpp_source)
        if not decodable or (sparse and vendor == "aperio"):
            return pyramid
        told = pyramid.facts
        return tiffs.TiffPyramid(path, levels, mpp_xy=told.mpp_xy, mpp_source=told.mpp_source, bounds=told.bounds)
