"""Ordinary image files as 8-bit RGB, whatever their depth, channels or transparency."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, UnidentifiedImageError

from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import MICRONS_PER_INCH, Pixels, judge_density
from fewpatch.slides.readers.samples import Encoding, Samples, measure_white, refuse_dark_field
from fewpatch.slides.readers.tiff import choose_encoding, has_plain_samples, mend_tags
from fewpatch.slides.readers.tiff_layout import Layout, read_layout

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf8", ".tf2", ".qptiff", ".ptif"})
IMAGE_SUFFIXES = TIFF_SUFFIXES | {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2", ".gif"}
MAX_IMAGE_PIXELS = 175_000_000

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "JPEG2000", "GIF")
_GREY_MODES = frozenset({"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"})


@dataclass(frozen=True)
class Header:
    """What an image says of itself. `mpp` is None unless it states a plausible one."""

    width: int
    height: int
    grey: bool
    mpp: float | None = None
    tiled: bool = False


def read_header(path: Path) -> Header:
    """Size, colour and resolution, without decoding any pixels."""
    with _explain_errors(path):
        if _is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                layout = read_layout(path, tiff)
                page, mpp = layout.page, layout.mpp_xy[0] if layout.mpp_xy else None
                grey = len(layout.order) == 1 or page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
                return Header(page.imagewidth, page.imagelength, grey, mpp, page.is_tiled)
        with Image.open(path, formats=_FORMATS) as image:
            return Header(image.width, image.height, image.mode in _GREY_MODES, _read_density(image))


def _read_density(image: Image.Image) -> float | None:
    x, y = (MICRONS_PER_INCH / float(dpi) if dpi else 0.0 for dpi in image.info.get("dpi", (0, 0)))
    mpp_xy = judge_density(x, y)
    return mpp_xy[0] if mpp_xy else None


def read_image(path: Path) -> Pixels:
    """The main picture, or the first of several, as (height, width, 3). ICC profiles are not applied."""
    with _explain_errors(path):
        if _is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                layout = read_layout(path, tiff)
                if has_plain_samples(layout.page):
                    return _read_tiff(path, layout)
        with Image.open(path, formats=_FORMATS) as image:
            _check_size(*image.size)
            if image.format == "PNG" and ";16" in str(image.tile):  # Pillow would keep only the high byte
                return _to_rgb(path, imagecodecs.png_decode(path.read_bytes()))
            if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):  # likewise
                return _to_rgb(path, imagecodecs.jpeg2k_decode(path.read_bytes()))
            if image.mode.startswith(("I", "F")):
                return _to_rgb(path, np.asarray(image))
            if image.has_transparency_data:
                return _to_rgb(path, np.asarray(image.convert("RGBA")))
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: over {MAX_IMAGE_PIXELS:,} pixels, too large. Save it as a tiled TIFF.") from None
    except Exception as error:  # each decoder has its own exceptions, and damaged files reach most of them
        cause = "it is not in a known format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{path}: cannot read this image ({cause}). Copy it again, or remove it.") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def _is_tiff(path: Path) -> bool:
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def _read_tiff(path: Path, layout: Layout) -> Pixels:
    page, pages = mend_tags(layout.page), layout.levels[0]
    _check_size(page.imagewidth, page.imagelength * max(1, page.samplesperpixel // 4))
    planes = [np.atleast_3d(plane.asarray(maxworkers=1)) for plane in pages]
    samples = np.moveaxis(planes[0], 0, -1) if page.axes == "SYX" else np.concatenate(planes, axis=2)
    pixels = choose_encoding(path, layout, samples).to_rgb(samples)
    if len(pages) > 1:
        refuse_dark_field(path, pixels)
    return pixels


def _to_rgb(path: Path, samples: Samples) -> Pixels:
    samples = np.atleast_3d(samples)
    order = (0,) if samples.shape[2] < 3 else (0, 1, 2)
    white = measure_white(path, samples[..., order])
    return Encoding(order, white, has_alpha=samples.shape[2] > len(order)).to_rgb(samples)
