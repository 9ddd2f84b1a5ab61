"""Generated patches, on which faster forms of a network are calibrated and checked. They are the same on every call."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from fewpatch.slides.colours import STAINS
from fewpatch.slides.readers.pyramid import Pixels

GLASS = 245
CONTRAST = 0.7  # sharp shapes are harsher than tissue, and would widen the ranges that int8 must span
MOST_STAIN = (3, 2, 0.3)  # the optical density of each of STAINS


def generate_patches(count: int, side_px: int) -> Pixels:
    """Heaps of stained discs and fibres, (count, side, side, 3), that vary in size, strength and sharpness."""
    rng = np.random.default_rng(0)
    return np.stack([_draw_patch(rng, side_px) for _ in range(count)])


def _draw_patch(rng: np.random.Generator, side_px: int) -> Pixels:
    canvas_px, shapes = 2 * side_px, int(10 ** rng.uniform(1.5, 3.5))
    radii = canvas_px / shapes**0.5 * rng.uniform(0.3, 1.2) * rng.lognormal(0, 0.6, shapes)
    radii = np.sort(radii)[::-1, None]  # the small lie on top
    stretch = np.exp(rng.uniform(0, 2.2) * rng.random((shapes, 1)))
    angles = rng.uniform(0, np.pi) + rng.normal(0, rng.uniform(0.1, 1.5), (shapes, 1))
    around = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    rings = radii * (np.cos(around) * stretch + 1j * np.sin(around) / stretch) * np.exp(1j * angles)
    rings += canvas_px * (rng.random((shapes, 1)) + 1j * rng.random((shapes, 1)))
    is_stained = rng.random((shapes, 1)) > rng.uniform(0, 0.5)
    amounts = np.where(is_stained, rng.random((shapes, 3)) ** rng.uniform(0.7, 3, 3), 0) * rng.uniform(0.3, 1)
    colours = (GLASS * np.exp(-(amounts * MOST_STAIN) @ STAINS)).clip(0, 255).astype(int)
    canvas = Image.new("RGB", (canvas_px, canvas_px), (GLASS,) * 3)
    pen = ImageDraw.Draw(canvas)
    for ring, colour in zip(rings.view(float).tolist(), colours.tolist(), strict=True):
        pen.polygon(ring, tuple(colour))
    pixels = np.asarray(canvas.filter(ImageFilter.GaussianBlur(rng.uniform(0, 3))).reduce(2))
    noisy = (pixels + rng.normal(0, rng.uniform(0, 6), pixels.shape)).clip(0, 255)
    return np.asarray(CONTRAST * noisy + (1 - CONTRAST) * noisy.mean((0, 1)), np.uint8)
