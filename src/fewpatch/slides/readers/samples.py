"""Stored samples as 8-bit RGB, whatever their depth, order, colour space or transparency."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides.readers.pyramid import Pixels

Samples = npt.NDArray[Any]  # (height, width, channels): grey or three colours, then perhaps alpha

_WHITES = (255, 1023, 4095, 16383, 65535)
_OVERSHOOT = 1.05  # sharpening and flat-field correction leave values a little above white


@dataclass(frozen=True)
class Encoding:
    """How to read samples. `order` gives the channels that hold red, green and blue, or the one that holds grey."""

    order: tuple[int, ...]
    white: int = 255
    ycbcr: bool = False
    has_alpha: bool = False
    premultiplied: bool = False

    def to_rgb(self, samples: Samples) -> Pixels:
        """(height, width, 3). What is transparent becomes white."""
        colour = samples if self.order == tuple(range(samples.shape[2])) else samples[..., self.order]
        colour = _to_bytes(colour, self.white)
        if self.ycbcr:
            height, width, _ = colour.shape
            colour = np.asarray(Image.frombytes("YCbCr", (width, height), colour.tobytes()).convert("RGB"))
        if self.has_alpha:
            alpha = samples[..., -1:]
            opaque = 255 if alpha.dtype == np.uint8 else _round_up_to_white(alpha, alpha.max()) or self.white
            alpha = _to_bytes(alpha, opaque).astype(np.uint16)
            covered = colour if self.premultiplied else (colour * alpha + 127) // 255
            colour = np.minimum(covered + (255 - alpha), 255).astype(np.uint8)
        return colour.repeat(3, axis=2) if colour.shape[2] == 1 else np.ascontiguousarray(colour)


def measure_white(path: Path, colours: Samples) -> int:
    """The value of white. Cameras store 10 to 14 bits in 16, and brightfield pictures use the top of their range."""
    if colours.dtype == np.uint8:
        return 255
    dark, bright = np.percentile(colours.max(axis=2), [2, 98])  # not the extremes: a sensor has hot pixels
    white = _round_up_to_white(colours, bright)
    if white is None or dark < 0:
        raise InputError(f"{path}: values from {dark:g} to {bright:g} are not colours. Export it as 8-bit RGB.")
    return white


def _round_up_to_white(samples: Samples, bright: float) -> int | None:
    whites = (1, *_WHITES) if samples.dtype.kind == "f" else _WHITES
    return next((white for white in whites if bright <= _OVERSHOOT * white), None)


def _to_bytes(samples: Samples, white: int) -> Pixels:
    if samples.dtype == np.uint8:
        return samples
    return np.asarray(np.rint(samples * np.float32(255 / white)).clip(0, 255), np.uint8)


def is_ycbcr(colours: Pixels) -> bool:
    """Whether three channels are luma and chroma. The palest pixels tell: their chroma is near 128, not near white."""
    palest = colours[colours[..., 0] >= np.percentile(colours[..., 0], 99)]
    first, *others = palest.mean(axis=0)
    return all(abs(other - 128) < abs(other - first) for other in others)


def refuse_dark_field(path: Path, pixels: Pixels) -> None:
    """Refuse a picture of light on darkness. Brightfield has pale pixels, also where black was put around it."""
    low, high = pixels.min(axis=2), pixels.max(axis=2)
    background, lit = np.median(high), low[high > 16]
    if background >= 48:
        return
    pale = 80 if background == 0 else 180  # pure black may have replaced the glass itself
    if not lit.size or np.percentile(lit, 90) < pale or np.array_equal(low, high):
        raise InputError(
            f"{path}: the background is dark, as in fluorescence or a mask, and only brightfield can be read. Leave "
            "this file out or, if it is brightfield, export it as 8-bit RGB on white."
        )
