"""Ordinary image files as 8-bit RGB, whatever their depth, channels or transparency."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import numpy.typing as npt
import tifffile
from PIL import Image, UnidentifiedImageError

from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import Pixels, flatten
from fewpatch.slides.readers.tiff import read_tag_mpp

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf8"})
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
                page = tiff.pages.first
                grey = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
                mpp, _ = read_tag_mpp(page) or (None, None)
                return Header(page.imagewidth, page.imagelength, grey and page.samplesperpixel < 3, mpp, page.is_tiled)
        with Image.open(path, formats=_FORMATS) as image:
            return Header(image.width, image.height, image.mode in _GREY_MODES)


def read_image(path: Path) -> Pixels:
    """The first frame as (height, width, 3). Transparency becomes white; ICC profiles are not applied."""
    with _explain_errors(path):
        if _is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                page = tiff.pages.first
                _check_size(page.imagewidth, page.imagelength * max(1, page.samplesperpixel // 4))
                direct = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.MINISBLACK)
                if direct and page.bitspersample >= 8:
                    samples = page.asarray(maxworkers=1)
                    return _to_rgb(path, np.moveaxis(samples, 0, -1) if page.axes == "SYX" else samples)
        with Image.open(path, formats=_FORMATS) as image:
            _check_size(*image.size)
            if image.format == "PNG" and ";16" in str(image.tile):  # Pillow would keep only the high byte
                return _to_rgb(path, imagecodecs.png_decode(path.read_bytes()))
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


def _to_rgb(path: Path, samples: npt.NDArray[Any]) -> Pixels:
    """Grey or RGB samples, with or without alpha, as (height, width) or (height, width, channels)."""
    samples = np.atleast_3d(samples)
    if samples.ndim != 3 or samples.shape[2] > 4 or not samples.size:
        raise InputError(f"{path}: an image of shape {samples.shape} is neither RGB nor grey. Export it as 8-bit RGB.")
    colours = 1 if samples.shape[2] < 3 else 3
    parts = [part for part in (samples[..., :colours], samples[..., colours:]) if part.size]  # alpha has its own range
    return flatten(np.concatenate([_to_bytes(path, part) for part in parts], axis=2))


def _to_bytes(path: Path, samples: npt.NDArray[Any]) -> Pixels:
    """Scale to 8 bits. Cameras store 10 to 14 bits in 16; bright-field images always use the top of their range."""
    if samples.dtype == np.uint8:
        return samples
    ranges = (1, 255) if samples.dtype.kind == "f" else (255, 1023, 4095, 16383, 65535)
    brightest = samples.max()
    full = next((top for top in ranges if brightest <= top), None)
    if full is None or samples.min() < 0:
        raise InputError(f"{path}: values from {samples.min()} to {brightest} are not colours. Export it as 8-bit RGB.")
    return np.asarray(np.rint(samples * np.float32(255 / full)), dtype=np.uint8)
