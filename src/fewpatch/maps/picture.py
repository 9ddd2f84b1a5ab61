"""heatmap.png: the calls over the slide's thumbnail, with a legend and a scale bar."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageDraw, PngImagePlugin

from fewpatch.maps.heatmap import OFF_TISSUE, Heatmap
from fewpatch.reports.fonts import choose_font
from fewpatch.slides.colours import class_colours
from fewpatch.slides.readers.pyramid import Box, Colour
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import atomic

MIN_SIDE_PX, MAX_SIDE_PX = 1200, 3000
OPACITY = 0.68

_INK, _FAINT = (30, 30, 30), (110, 110, 110)
_HATCH = (60, 60, 60), (215, 215, 215)


def make_thumbnail(slide: Slide, heatmap: Heatmap) -> Image.Image:
    """The slide within its bounds, large enough to give each tile two pixels where the limit allows."""
    x, y, width, height = slide.bounds
    side = min(max(2 * max(width, height) // heatmap.grid.stride, MIN_SIDE_PX), MAX_SIDE_PX)
    downsample = max(width, height) / side
    whole = Image.fromarray(slide.overview(max(downsample, max(slide.width, slide.height) / (2 * MAX_SIDE_PX), 1))[0])
    across, down = whole.width / slide.width, whole.height / slide.height
    box = x * across, y * down, (x + width) * across, (y + height) * down
    size = max(round(width / downsample), 1), max(round(height / downsample), 1)
    return whole.resize(size, Image.Resampling.BICUBIC, tuple(np.clip(box, 0, whole.size * 2)))


def sample_tile_values(
    heatmap: Heatmap, values: npt.NDArray[np.integer], bounds: Box, size: tuple[int, int]
) -> npt.NDArray[np.int32]:
    """The value of the tile under each pixel of a picture of `bounds`: (height, width), OFF_TISSUE where none is."""
    tiles = np.pad(heatmap.layer(values.astype(np.int32), OFF_TISSUE), 1, constant_values=OFF_TISSUE)
    places = []
    for axis in (1, 0):
        centres = bounds[axis] + (np.arange(size[axis]) + 0.5) * bounds[2 + axis] / size[axis]
        numbers = (centres - heatmap.origin[axis]) // heatmap.grid.stride + 1
        places.append(numbers.clip(0, tiles.shape[1 - axis] - 1).astype(np.int64))
    return tiles[np.ix_(*places)]


def tint(background: Image.Image, calls: npt.NDArray[np.int32], colours: Sequence[Colour]) -> Image.Image:
    """Each pixel in its call's colour, or hatched where the call is len(colours).

    The tissue under the colours is made grey, so that a class looks the same on any stain.
    """
    height, width = calls.shape
    period = max(min(height // 2, 10), max(height, width) // 75, 2)  # still seen when a report shrinks the picture
    stripes = (np.arange(height, dtype=np.int16)[:, None] + np.arange(width, dtype=np.int16)) % period >= period / 3
    numbers = np.where(calls == len(colours), calls + stripes, calls)
    paint = Image.fromarray(np.array([*colours, *_HATCH], np.uint8).take(numbers, axis=0))
    painted = Image.blend(background.convert("L").convert("RGB"), paint, OPACITY)
    return Image.composite(painted, background, Image.fromarray(calls != OFF_TISSUE))


def write_picture(path: Path, heatmap: Heatmap, background: Image.Image, bounds: Box, notice: str | None) -> None:
    """The map has the background's size and lies at the top left. The legend is also stored as text in the file."""
    colours = class_colours(len(heatmap.classes))
    unit = max(background.size) // 60  # the height of a letter
    names, areas = [*heatmap.classes, "unfamiliar, not called"], [area_text(area) for area in heatmap.areas_mm2()]
    notes = textwrap.wrap(notice or "", 36)

    def length(text: str) -> int:
        shown, font = choose_font(text, unit)
        return math.ceil(font.getlength(shown))

    line = unit * 8 // 5
    column = max(max(map(length, names)) + max(map(length, areas)) + 3 * unit, max(map(length, notes), default=0))
    left = background.width + unit
    size = left + column + unit, max(background.height, (len(names) + len(notes) + 4) * line)
    page = Image.new("RGB", size, "white")
    page.paste(tint(background, sample_tile_values(heatmap, heatmap.calls, bounds, background.size), colours))
    draw = ImageDraw.Draw(page)

    def write(x: int, y: int, text: str, colour: Colour = _INK, anchor: str = "lm") -> None:
        shown, font = choose_font(" ".join(text.split()), unit)
        draw.text((x, y), shown, colour, font, anchor)

    swatch = Image.new("RGB", (unit, unit), (170, 170, 170))  # about as dark as tissue
    for number, (name, area) in enumerate(zip(names, areas, strict=True)):
        y = (number + 1) * line
        page.paste(tint(swatch, np.full((unit, unit), number, np.int32), colours), (left, y - unit // 2))
        write(left + unit * 3 // 2, y, name)
        write(left + column, y, area, _FAINT, "rm")
    um_per_px = bounds[2] * heatmap.grid.mpp / background.width
    bar_um, y = round_length(column * um_per_px), (len(names) + 2) * line
    draw.rectangle((left, y - unit // 4, left + round(bar_um / um_per_px) - 1, y), _INK)
    write(left, y + unit, f"{bar_um / 1000:g} mm" if bar_um >= 1000 else f"{bar_um:g} µm")
    for number, note in enumerate(notes):
        write(left, y + (number + 2) * line - unit // 2, note, _FAINT)

    legend = PngImagePlugin.PngInfo()
    hexes = ["#" + bytes(colour).hex() for colour in colours]
    legend.add_itxt("Description", "\n".join(map("\t".join, zip([*hexes, "hatched"], names, areas, strict=True))))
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
