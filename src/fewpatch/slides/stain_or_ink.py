"""Telling stain from glass and from pen ink, in a picture of about 4 µm/px.

Colour alone cannot: trichrome is as blue as a pen, and old mounting medium is yellow. But stain follows the structure
of the tissue, whereas ink and glass are even, or let the pink and purple structure of H&E show through.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageFilter

from fewpatch.slides.readers.pyramid import Pixels
from fewpatch.threads import map_in_threads

Mask = npt.NDArray[np.bool_]
Values = npt.NDArray[Any]

_BAND_PIXELS = 1 << 16
_BLOCK_PX = 4  # neighbourhoods are measured on blocks of this side
_HUE_BLOCK_PX = 8  # JPEG keeps no finer changes of hue
_INK_FRINGE_PX = 3


@dataclass(frozen=True, eq=False)
class Marks:
    """Masks of the picture's shape. `veiled` is the part of `ink` that is blue or green and lies over tissue."""

    stain: Mask
    ink: Mask
    veiled: Mask


def find_marks(pixels: Pixels, keep_ink: bool) -> Marks:
    """Find stain and ink in (height, width, 3) pixels. With `keep_ink`, only black counts as ink."""
    sample = take_sample(pixels)
    glass, is_grey = _measure_glass(sample), not np.ptp(sample, axis=-1).any()
    masks = np.empty((7, *pixels.shape[:2]), bool)
    step = max(_BAND_PIXELS // pixels.shape[1], 8)

    def classify_band(top: int) -> None:
        masks[:, top : top + step] = _classify_pixels(pixels[top : top + step], glass, is_grey)

    list(map_in_threads(classify_band, range(0, len(pixels), step)))
    stained, vivid, cold, yellowish, black, dark, even = masks
    stained &= ~_keep_if_mostly(yellowish, even)
    ink = dark & _find_crowded(black, 0.45)
    veiled = np.zeros_like(ink)
    if not keep_ink and cold.any():
        on_glass = _keep_if_mostly(cold, even)
        veiled = (cold | dark) & ~on_glass & _find_crowded(cold, 0.3) & _find_veil(pixels, cold)
        ink |= on_glass | veiled
    ink = grow(~grow(~ink, 1), 3)  # strokes are wide: a lone blue or black pixel is a nucleus or pigment
    ink = ~grow(~ink, 2)  # and they have no gaps
    stain = stained & ~ink & (vivid | ~grow(ink, _INK_FRINGE_PX))
    return Marks(stain, ink, veiled & ink)


def take_sample(pixels: Pixels) -> Pixels:
    """About 100,000 evenly spaced pixels, as a smaller picture."""
    step = max(round(math.sqrt(pixels.shape[0] * pixels.shape[1] / 100_000)), 1)
    return pixels[::step, ::step]


def _measure_glass(sample: Pixels) -> Values:
    """The usual colour of bright, even pixels, or white where there are none."""
    here, beside = sample[:, 1:].astype(np.int16), sample[:, :-1]
    low, chroma = here.min(axis=-1), np.ptp(here, axis=-1)
    scanned = (low < 254) & (low + chroma > 0)  # scanners put pure white or black where they did not look
    even = scanned & (np.abs(here - beside).max(axis=-1) <= 2)
    tinted, grey = here[even & (low > 120) & (chroma < 72)], here[even & (low > 170) & (chroma < 24)]
    if len(tinted) > 0.05 * np.count_nonzero(scanned):
        glass = np.median(tinted, axis=0)
        if (np.percentile(here[scanned], 90, axis=0) <= glass + 8).all():  # tissue can only darken its glass
            return np.asarray(glass, np.float32)
    return np.asarray(np.median(grey, axis=0) if len(grey) > 0.01 * low.size else [250] * 3, np.float32)


def _classify_pixels(pixels: Pixels, glass: Values, is_grey: bool) -> tuple[Mask, ...]:
    """Which are stained, plainly H&E, blue or green, faintly yellow, black, dark, and like their neighbours."""
    red, green, blue = (np.minimum(pixels[..., channel] * (255 / glass[channel]), 255) for channel in range(3))
    warm_low, warm_high = np.minimum(red, green), np.maximum(red, green)
    low, high = np.minimum(warm_low, blue), np.maximum(warm_high, blue)
    depth, chroma = 255 - low, high - low
    magenta = np.minimum(red, blue) - green  # both haematoxylin and eosin take out green most
    # Dust, shadows and the coverslip's edge are grey, so the darker a pixel is, the more colour it must have.
    stained = (depth >= 10) & ((magenta >= 1.5 + 0.04 * depth) | (chroma >= 8 + 0.12 * depth))
    if is_grey:
        stained = depth >= 20
    cold = green - red > np.maximum(0.16 * depth, 12)
    cold |= (high < 105) & (green > red + 3)
    cold |= (blue - warm_high > np.minimum(np.maximum(0.4 * depth, 50), 20 + warm_high)) & (magenta < 0.08 * depth)
    yellowish = stained & (blue < warm_low) & (depth < 70)
    # Black ink dims all colours alike. Tissue that is as dark, such as lymphocytes, has lost far more of its green.
    black = (high < 95) & (green > (0.28 + high / 400) * high) & (blue - red < 20)
    black &= ~cold & ((blue > green) | (chroma < 16))  # DAB and melanin are brown
    even = _measure_roughness(pixels) <= 3 + depth / 25
    return stained, magenta >= 20, cold, yellowish, black | (high < 30), high < 120, even


def _measure_roughness(pixels: Pixels) -> Values:
    """How far red and green are from their neighbours' mean, along the smoother axis: an edge is not texture."""
    across, down = _measure_bends(pixels[..., 0].astype(np.int16) + pixels[..., 1])
    return np.asarray(np.minimum(np.abs(across), np.abs(down)))


def _measure_bends(values: Values) -> tuple[Values, Values]:
    """Second differences across and down."""
    padded, twice = np.pad(values, 1, mode="reflect"), 2 * values
    return padded[1:-1, :-2] + padded[1:-1, 2:] - twice, padded[:-2, 1:-1] + padded[2:, 1:-1] - twice


def _find_veil(pixels: Pixels, cold: Mask) -> Mask:
    """Where blue or green lies over H&E: density there varies less in red than in green. A blue stain's varies more."""
    from scipy.ndimage import uniform_filter

    blocks = np.asarray(Image.fromarray(pixels).reduce(_HUE_BLOCK_PX), np.float32)
    inside = np.asarray(_to_image(cold).reduce(_HUE_BLOCK_PX)) > 128
    veil, voters = np.zeros(inside.shape, np.float32), np.zeros(inside.shape, np.float32)
    reds, greens = (_measure_bends(np.log(blocks[..., channel] + 16)) for channel in (0, 1))
    for red, green, near in zip(reds, greens, _measure_bends(inside.astype(np.float32)), strict=True):
        votes = inside & (near == 0)  # at a stroke's edge it is the ink that varies
        voters += votes
        veil += votes & (np.abs(red) < 0.95 * np.abs(green)) & (blocks[..., 0] < 120)
    is_veiled = uniform_filter(veil, 9) > 0.5 * uniform_filter(voters, 9) + 1e-3
    return _enlarge(is_veiled, _HUE_BLOCK_PX, cold.shape)


def _keep_if_mostly(mask: Mask, quality: Mask) -> Mask:
    """The parts of `mask` in which most pixels have `quality`."""
    if not mask.any():
        return mask
    return mask & _enlarge(_measure_share(mask & quality) > 0.65 * _measure_share(mask), _BLOCK_PX, mask.shape)


def _find_crowded(mask: Mask, share: float) -> Mask:
    """In and beside the neighbourhoods of which `mask` covers more than `share`."""
    return _enlarge(grow(_measure_share(mask) > 255 * share, 1), _BLOCK_PX, mask.shape)


def _measure_share(mask: Mask) -> Pixels:
    """For each block, how much of it and its eight neighbours the mask covers, from 0 to 255."""
    return np.asarray(_to_image(mask).reduce(_BLOCK_PX).filter(ImageFilter.BoxBlur(1)))


def _to_image(mask: Mask) -> Image.Image:
    return Image.fromarray(mask.view(np.uint8) * np.uint8(255))


def _enlarge(blocks: Mask, side: int, shape: tuple[int, ...]) -> Mask:
    return blocks.repeat(side, axis=1).repeat(side, axis=0)[: shape[0], : shape[1]]


def grow(mask: Mask, steps: int) -> Mask:
    """Dilate by a square. Shifted copies are many times faster here than scipy's general filter."""
    mask = mask.copy()
    for _ in range(steps):
        for view in mask, mask.T:
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return mask
