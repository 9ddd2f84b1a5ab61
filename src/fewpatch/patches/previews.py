"""A slide's tissue mask with its annotations outlined, to check by eye that they line up."""

from dataclasses import dataclass
from pathlib import Path

import shapely
from PIL import Image, ImageDraw

from fewpatch.patches.options import SlideOptions
from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.slides.annotations.regions import read_annotations
from fewpatch.slides.colours import class_colours
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.slide import Slide
from fewpatch.slides.tissue import draw_tissue, find_tissue

PREVIEW_PX = 1024


@dataclass(frozen=True)
class Preview:
    """One slide's picture, with the colour of each class in it."""

    image: Image.Image
    tissue_mm2: float
    legend: dict[str, Colour]


def draw_preview(slide: Slide, file: Path | None, options: SlideOptions, palette: dict[str, int]) -> Preview:
    """Draw one slide and its annotation `file`. `palette` numbers the colours by folded class, and gains new ones."""
    tissue = find_tissue(slide, options.tissue)
    image = Image.fromarray(draw_tissue(slide, tissue, max_px=PREVIEW_PX))
    regions = read_annotations(file, slide, options.annotation_offset).regions if file else ()
    numbers = {region.label: palette.setdefault(fold_class(region.label), len(palette)) for region in regions}
    colours = class_colours(len(palette))
    legend = {label: colours[number] for label, number in sorted(numbers.items())}
    scale = image.width / slide.width, image.height / slide.height
    outlines = [
        ((shapely.get_coordinates(ring) * scale).ravel().tolist(), legend[region.label])
        for region in regions
        for ring in shapely.get_rings(shapely.get_parts(region.geometry))
    ]
    pen, width = ImageDraw.Draw(image), max(round(max(image.size) / 200), 1)
    for points, _ in outlines:  # a dark edge tells an annotation from the tissue's outline, whatever its colour
        pen.line(points, "#202020", width + 2, joint="curve")
    for points, colour in outlines:
        pen.line(points, colour, width, joint="curve")
    return Preview(image, tissue.area_mm2, legend)
