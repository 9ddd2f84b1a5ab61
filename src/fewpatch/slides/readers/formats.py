"""Telling slides from other files, and opening each with the library that reads it best."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide
import tifffile
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides.feature_files import FEATURES_SUFFIX
from fewpatch.slides.readers.images import IMAGE_SUFFIXES, TIFF_SUFFIXES, read_header, read_image
from fewpatch.slides.readers.pyramid import Box, Facts, Pixels, make_canvas, paste
from fewpatch.slides.readers.scanners import OpenSlidePyramid
from fewpatch.slides.readers.tiff import TiffPyramid, is_decodable
from fewpatch.slides.readers.tiff_layout import CONVERT, Layout, list_pages, read_layout

MAX_PATCH_SIDE_PX = 2048  # a plain image with a longer side is a slide
SCANNER_SUFFIXES = frozenset(
    {".svs", ".avs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".dcm"}
)

# Slides that nothing here reads. They count as slides, so that none is passed over in silence.
_BY_BIO_FORMATS = ".vsi .nd2 .lif .lof .xlef .zvi .ims .im3 .lsm .oib .oif .oir .afi .ndpis .jpx .j2k"
_BY_THEIR_MAKERS = ".kfb .kfbf .sdpc .dyqx .tmap .mds .mdsx .ibl .tron .csp .rts .vmic .zif .dzi .szi .iris .n5"
FOREIGN_FORMATS = {
    **dict.fromkeys(_BY_BIO_FORMATS.split(), CONVERT),
    **dict.fromkeys(_BY_THEIR_MAKERS.split(), "Export it as SVS or a tiled TIFF from the software that made it."),
    **dict.fromkeys((".isyntax", ".i2syntax"), "Export it as TIFF or DICOM from Philips' software."),
    ".zarr": "Convert it to a tiled RGB OME-TIFF, for example with QuPath 0.6 or later.",
}


def is_slide(path: Path) -> bool:
    """Whether this is a scanner's file, a tiled TIFF, a large plain image or one DICOM slide's folder.

    Only headers are read. A damaged scanner's file counts, so that opening it can say what is wrong.
    """
    suffix = path.suffix.lower()
    if suffix in FOREIGN_FORMATS:
        return True
    if path.is_dir():
        series = _group_dicom(path.iterdir())
        return len(series) == 1 and len(series[0]) > 1
    try:
        if suffix in TIFF_SUFFIXES:
            with tifffile.TiffFile(path) as tiff:
                pages = list_pages(tiff)  # the first may be a label or a preview, which must not pass for a patch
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


def merge_dicom_series(paths: Iterable[Path]) -> list[Path]:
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


def explain_foreign(path: Path) -> str:
    """The message for a slide in one of the FOREIGN_FORMATS."""
    suffix = path.suffix.lower()
    return f"{path}: {suffix} slides are not supported. {FOREIGN_FORMATS[suffix]}"


def find_main_file(path: Path) -> Path:
    """The file to open for a slide that may be named by its DICOM folder."""
    if path.suffix.lower() in FOREIGN_FORMATS:
        raise InputError(explain_foreign(path))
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

    def __init__(self, path: Path) -> None:
        self._pixels = read_image(path)
        height, width, _ = self._pixels.shape
        mpp = read_header(path).mpp
        self.facts = Facts(width, height, mpp_xy=(mpp, mpp) if mpp else None, held_bytes=self._pixels.nbytes)

    def read(self, level: int, box: Box) -> Pixels:
        """A box of the only level. What lies beyond the image is background."""
        pixels = make_canvas(box[2], box[3], self.facts.background)
        paste(pixels, self._pixels, -box[0], -box[1])
        return pixels


Pyramid = TiffPyramid | OpenSlidePyramid | ImagePyramid


def open_pyramid(path: Path) -> Pyramid:
    """Open a slide file with the reader that suits it."""
    if path.suffix == FEATURES_SUFFIX:
        raise InputError(f"{path}: this is no slide. If it holds a slide's features, give its folder as --features.")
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
        layout = read_layout(path, tiff)
        pages = [page for planes in layout.levels for page in planes]
        if max(np.add(page.dataoffsets, page.databytecounts).max() for page in pages) > path.stat().st_size:
            raise InputError(f"{path}: the file ends before its pixels do. Copy or download it again.")
        if layout.pictures > 1:
            raise InputError(
                f"{path}: holds {layout.pictures} scans or focal planes, and a slide is one. Give each its own file, "
                "for example with `bfconvert -noflat -series 0 -z 0`."
            )
        decodable = all(is_decodable(page.keyframe) for page in pages)
        if vendor and not tiff.is_ome and layout.page is tiff.pages.first and _suits_openslide(layout):
            # OpenSlide mends the absent tiles of Aperio's upper levels, and finds the bounds of other sparse TIFFs.
            sparse = any(0 in page.databytecounts for page in pages)
            is_own_coding = layout.page.compression == tifffile.COMPRESSION.APERIO_JP2000_YCBC
            if not decodable or (vendor == "aperio" and (sparse or is_own_coding)):
                pyramid = OpenSlidePyramid(path)
                pyramid.facts = replace(pyramid.facts, mpp_xy=layout.mpp_xy, mpp_source=layout.mpp_source)
                return pyramid
            if sparse:
                with suppress(openslide.OpenSlideError):  # a compression that only we decode
                    return TiffPyramid(path, layout, OpenSlidePyramid(path).facts.bounds)
        return TiffPyramid(path, layout) if decodable else ImagePyramid(path)


def _suits_openslide(layout: Layout) -> bool:
    """OpenSlide would show only the first of three pages, and only the high byte of 12 bits."""
    return len(layout.levels[0]) == 1 and layout.page.bitspersample <= 8
