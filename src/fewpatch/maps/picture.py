"""Pictures of a map: its classes over the slide's thumbnail, and each class's probability."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageDraw, PngImagePlugin

from fewpatch.maps.measure import Areas
from fewpatch.maps.tissue_map import FULL, OFF_TISSUE, TissueMap
from fewpatch.patches.patchset import Mask
from fewpatch.reports.fonts import choose_font
from fewpatch.slides.readers.pyramid import Box, Colour
from fewpatch.slides.slide import Slide
from fewpatch.slides.tokens import TokenGrid
from fewpatch.storage.files import atomic

MIN_SIDE_PX, MAX_SIDE_PX = 1200, 3000
OPACITY = 0.3  # of a class's colour over the H&E; its edges are solid
PROBABILITY_PX = 1200

_INK, _FAINT, _GLASS = (30, 30, 30), (110, 110, 110), (225, 225, 225)


def make_thumbnail(slide: Slide, grid: TokenGrid) -> Image.Image:
    """The slide within its bounds, large enough to give each token a pixel where the limit allows."""
    x, y, width, height = slide.bounds
    side = min(max(round(max(width, height) / grid.step), MIN_SIDE_PX), MAX_SIDE_PX)
    downsample = max(width, height) / side
    whole = Image.fromarray(slide.overview(max(downsample, max(slide.width, slide.height) / (2 * MAX_SIDE_PX), 1))[0])
    across, down = whole.width / slide.width, whole.height / slide.height
    box = x * across, y * down, (x + width) * across, (y + height) * down
    size = max(round(width / downsample), 1), max(round(height / downsample), 1)
    return whole.resize(size, Image.Resampling.BICUBIC, tuple(np.clip(box, 0, whole.size * 2)))


def sample_tokens(
    grid: TokenGrid, values: npt.NDArray[Any], bounds: Box, size: tuple[int, int], off: int
) -> npt.NDArray[Any]:
    """The value of the token under each pixel of a picture of `bounds`: (height, width), and `off` beyond the grid."""
    rows, columns = (
        (
            (bounds[axis] + (np.arange(size[axis]) + 0.5) * bounds[2 + axis] / size[axis] - grid.origin[axis])
            // grid.step
        ).astype(np.int64)
        for axis in (1, 0)
    )
    sampled = values.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
    sampled[(rows < 0) | (rows >= grid.shape[0])] = off
    sampled[:, (columns < 0) | (columns >= grid.shape[1])] = off
    return np.asarray(sampled)


def tint(background: Image.Image, calls: npt.NDArray[np.integer], colours: Sequence[Colour]) -> Image.Image:
    """A light wash of each pixel's class, through which the tissue can be read, with a solid line at its edges."""
    edges = np.zeros(calls.shape, bool)
    for differences, values in (edges, calls), (edges.T, calls.T):
        differences[1:] |= values[1:] != values[:-1]
        differences[:-1] |= values[1:] != values[:-1]
    opacity = np.where(edges, np.uint8(255), np.uint8(255 * OPACITY)) * (calls != OFF_TISSUE)
    paint = Image.fromarray(np.array(colours, np.uint8).take(calls, axis=0))
    return Image.composite(paint, background, Image.fromarray(opacity))


def hatch(image: Image.Image, where: Mask) -> Image.Image:
    """Thin dark stripes over part of a picture."""
    period = max(min(image.height // 2, 10), max(image.size) // 75, 2)  # still seen when a report shrinks the picture
    diagonals = np.arange(image.height, dtype=np.int16)[:, None] + np.arange(image.width, dtype=np.int16)
    image.paste(_INK, mask=Image.fromarray(where & (diagonals % period < max(period / 8, 1))))
    return image


def write_probability_picture(path: Path, tissue_map: TissueMap, number: int, colour: Colour, bounds: Box) -> None:
    """One class's probability, from white at 0 to its colour at 1, with glass in grey and a key underneath."""
    width, height = (max(side * PROBABILITY_PX // max(bounds[2:]), 1) for side in bounds[2:])
    steps = sample_tokens(tissue_map.grid, tissue_map.levels[number], bounds, (width, height), 0).clip(min=1)
    steps[sample_tokens(tissue_map.grid, tissue_map.calls, bounds, (width, height), OFF_TISSUE) == OFF_TISSUE] = 0
    unit = PROBABILITY_PX // 60
    caption, font = choose_font(f"1    probability of {' '.join(tissue_map.classes[number].split())}", unit)
    page = Image.new("P", (max(width, 3 * unit + FULL + math.ceil(font.getlength(caption))), height + 2 * unit), 1)
    page.putpalette(
        bytes(_GLASS) + np.linspace((255, 255, 255), colour, FULL - 1).round().astype(np.uint8).tobytes() + bytes(_INK)
    )
    page.paste(Image.fromarray(steps.clip(max=FULL - 1), "P"))
    page.paste(
        Image.fromarray(np.tile(np.arange(1, FULL, dtype=np.uint8), (unit, 1)), "P"),
        (3 * unit // 2, height + unit // 2),
    )
    for x, text in (unit // 2, "0"), (2 * unit + FULL, caption):
        ImageDraw.Draw(page).text((x, height + unit), text, FULL, font, "lm")
    with atomic(path) as partial:
        page.save(partial, "PNG", compress_level=1)


def write_picture(
    path: Path,
    tissue_map: TissueMap,
    measured: Areas,
    colours: Sequence[Colour],
    background: Image.Image,
    bounds: Box,
    notice: str | None,
) -> None:
    """The map has the background's size and lies at the top left. The legend is also stored as text in the file."""
    unit = max(background.size) // 60  # the height of a letter
    names = [*tissue_map.classes, "of which unfamiliar"]
    areas = [area_text(area) for area in (*measured.class_mm2, measured.unfamiliar_mm2)]
    notes = textwrap.wrap(notice or "", 36)

    def length(text: str) -> int:
        shown, font = choose_font(" ".join(text.split()), unit)
        return math.ceil(font.getlength(shown))

    line = unit * 8 // 5
    column = max(
        max([length(text) for text in names]) + max([length(text) for text in areas]) + 3 * unit,
        max([length(text) for text in notes], default=0),
    )
    left = background.width + unit
    size = left + column + unit, max(background.height, (len(names) + len(notes) + 4) * line)
    page = Image.new("RGB", size, "white")
    calls = sample_tokens(tissue_map.grid, tissue_map.calls, bounds, background.size, OFF_TISSUE)
    unfamiliar = sample_tokens(tissue_map.grid, tissue_map.levels[-1], bounds, background.size, 0) > 0
    page.paste(hatch(tint(background, calls, colours), unfamiliar))
    draw = ImageDraw.Draw(page)

    def write(x: int, y: int, text: str, colour: Colour = _INK, anchor: str = "lm") -> None:
        shown, font = choose_font(" ".join(text.split()), unit)
        draw.text((x, y), shown, colour, font, anchor)

    swatches = [Image.new("RGB", (unit, unit), colour) for colour in (*colours, _GLASS)]
    hatch(swatches[-1], np.ones((unit, unit), bool))
    for number, (name, area) in enumerate(zip(names, areas, strict=True)):
        y = (number + 1) * line
        page.paste(swatches[number], (left, y - unit // 2))
        write(left + unit * 3 // 2, y, name)
        write(left + column, y, area, _FAINT, "rm")
    um_per_px = bounds[2] * tissue_map.grid.mpp / background.width
    bar_um, y = round_length(column * um_per_px), (len(names) + 2) * line
    draw.rectangle((left, y - unit // 4, left + round(bar_um / um_per_px) - 1, y), _INK)
    write(left, y + unit, f"{bar_um / 1000:g} mm" if bar_um >= 1000 else f"{bar_um:g} µm")
    for number, note in enumerate(notes):
        write(left, y + (number + 2) * line - unit // 2, note, _FAINT)

    legend = PngImagePlugin.PngInfo()
    hexes = ["#" + bytes(colour).hex() for colour in colours]
    legend.add_itxt(
        "Description", "\n".join("\t".join(row) for row in zip([*hexes, "hatched"], names, areas, strict=True))
    )
    with atomic(path) as partial:
        page.save(partial, "PNG", pnginfo=legend, compress_level=1)


def round_length(most: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that is no more than `most`."""
    power: float = 10.0 ** math.floor(math.log10(most))
    return max(step * power for step in (1, 2, 5) if step == 1 or step * power <= most)


def area_text(area_mm2: float) -> str:
    """An area with as many digits as a reader needs."""
    digits = 1 if area_mm2 >= 10 else 3
    return f"{area_mm2:,.{digits}f} mm²" if area_mm2 else "0 mm²"
