"""What every reader gives: the `facts` of a file, and `read(level, box)` for a box in that level's own pixels."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from fewpatch.errors import InputError

Pixels = npt.NDArray[np.uint8]
Box = tuple[int, int, int, int]  # x, y, width, height
Colour = tuple[int, int, int]


class UnreadableRegion(InputError):
    """Part of a slide cannot be decoded. The rest of it may still be read."""


@dataclass(frozen=True)
class Facts:
    """What a file says of itself. `downsamples` are in level-0 pixels for each level's pixel, finest first."""

    width: int
    height: int
    downsamples: tuple[float, ...] = (1.0,)
    mpp_xy: tuple[float, float] | None = None
    mpp_source: str = "TIFF resolution tags"
    bounds: Box | None = None
    background: Colour = (255, 255, 255)
    fingerprint: str = ""  # of pixels that lie in other files than the one opened
    held_bytes: int = 0


def paste(target: Pixels, source: Pixels, left: int, top: int) -> None:
    """Copy the part of `source` that falls on `target` when its corner is put at (left, top)."""
    x0, y0 = max(left, 0), max(top, 0)
    x1, y1 = min(left + source.shape[1], target.shape[1]), min(top + source.shape[0], target.shape[0])
    if x1 > x0 and y1 > y0:
        target[y0:y1, x0:x1] = source[y0 - top : y1 - top, x0 - left : x1 - left]


def filled(width: int, height: int, colour: Colour) -> Pixels:
    """A picture of one colour: (height, width, 3)."""
    pixels = np.empty((height, width, 3), np.uint8)
    pixels.reshape(height, 3 * width)[:] = np.frombuffer(bytes(colour) * width, np.uint8)  # by rows: far faster
    return pixels


def flatten(samples: Pixels, premultiplied: bool = False) -> Pixels:
    """Grey or RGB samples, (height, width, channels), as RGB. What an alpha channel makes transparent is white."""
    if samples.shape[2] in (2, 4):
        colour, alpha = samples[..., :-1], samples[..., -1:].astype(np.uint16)
        covered = colour if premultiplied else (colour * alpha + 127) // 255
        samples = np.minimum(covered + (255 - alpha), 255).astype(np.uint8)
    return samples.repeat(3, axis=2) if samples.shape[2] == 1 else np.ascontiguousarray(samples)
