"""What every reader gives: the `facts` of a file, and `read(level, box)` for a box in that level's own pixels."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from fewpatch.errors import InputError

Pixels = npt.NDArray[np.uint8]
Box = tuple[int, int, int, int]  # x, y, width, height
Colour = tuple[int, int, int]
Mpp = tuple[float, float]  # µm to a pixel, across and down

MIN_MPP, MAX_MPP = 0.05, 100.0
MICRONS_PER_INCH = 25_400


class UnreadableRegion(InputError):
    """Part of a slide cannot be decoded. The rest of it may still be read."""


@dataclass(frozen=True)
class Facts:
    """What a file says of itself. `downsamples` are in level-0 pixels for each level's pixel, finest first."""

    width: int
    height: int
    downsamples: tuple[float, ...] = (1.0,)
    mpp_xy: Mpp | None = None
    mpp_source: str = "the image's header"
    bounds: Box | None = None
    background: Colour = (255, 255, 255)
    fingerprint: str = ""  # of pixels that lie in other files than the one opened
    held_bytes: int = 0
    qupath_origin: tuple[int, int] = (0, 0)


def paste(target: Pixels, source: Pixels, left: int, top: int) -> None:
    """Copy the part of `source` that falls on `target` when its corner is put at (left, top)."""
    x0, y0 = max(left, 0), max(top, 0)
    x1, y1 = min(left + source.shape[1], target.shape[1]), min(top + source.shape[0], target.shape[0])
    if x1 > x0 and y1 > y0:
        target[y0:y1, x0:x1] = source[y0 - top : y1 - top, x0 - left : x1 - left]


def make_canvas(width: int, height: int, colour: Colour) -> Pixels:
    """A picture of one colour: (height, width, 3)."""
    pixels = np.empty((height, width, 3), np.uint8)
    pixels.reshape(height, 3 * width)[:] = np.frombuffer(bytes(colour) * width, np.uint8)  # by rows: far faster
    return pixels


def judge_density(x_um: float, y_um: float) -> Mpp | None:
    """µm/px from a header's pixels to the inch or cm, or None if that is a screen's, a printer's or a flatbed's."""
    if not MIN_MPP <= x_um <= 10:  # 2,400 dpi reads as 10.6 µm/px
        return None
    if x_um > 5 and round(MICRONS_PER_INCH / x_um) % 100 == 0:  # 4,800 dpi reads as 5.3
        return None
    return round(x_um, 6), round(y_um or x_um, 6)
