"""A slide's tissue mask with its annotations outlined, to check by eye that they line up."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import shapely
from PIL import Image, ImageDraw

from fewpatch.patches.options import SlideOptions
from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.slides.annotations.regions import read_annotations
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.slide import Slide
from fewpatch.slides.tissue import draw_tissue, find_tissue

PREVIEW_PX = 1024
_NO_CLASS = (128, 128, 128)


@dataclass(frozen=True)
class Preview:
    """One slide's picture, with the colour of each class in it."""

    image: Image.Image
    tissue_mm2: float
    legend: dict[str, Colour]


def draw_preview(slide: Slide, file: Path | None, options: SlideOptions, colours: Mapping[str, Colour]) -> Preview:
    """Draw one slide and its annotation `file`. `colours` are by class."""
    tissue = find_tissue(slide, options.tissue)
    image = Image.fromarray(draw_tissue(slide, tissue, max_px=PREVIEW_PX))
    annotations = read_annotations(file, slide, options.annotation_offset) if file else None
    shapes = (*annotations.regions, *annotations.marks) if annotations else ()
    folded = {fold_class(name): colour for name, colour in colours.items()}
    legend = {shape.label: folded.get(fold_class(shape.label), _NO_CLASS) for shape in shapes}
    scale, inset = (image.width / slide.width, image.height / slide.height), max(slide.width, slide.height) / 300
    outlines = []
    for shape in shapes:
        # Each is drawn just inside its own edge, so that a region in a hole does not hide under the one around it.
        inner = shape.geometry.buffer(-inset)
        drawn = inner if inner.area else shape.geometry.buffer(0 if shape.geometry.area else inset / 2)
        rings = shapely.get_rings(shapely.get_parts(drawn))
        outlines += [((shapely.get_coordinates(ring) * scale).ravel().tolist(), legend[shape.label]) for ring in rings]
    pen, width = ImageDraw.Draw(image), max(round(max(image.size) / 200), 1)
    for points, _ in outlines:  # a dark edge tells an annotation from the tissue's outline, whatever its colour
        pen.line(points, "#202020", width + 2, joint="curve")
    for points, colour in outlines:
        pen.line(points, colour, width, joint="curve")
    return Preview(image, tissue.area_mm2, dict(sorted(legend.items())))
