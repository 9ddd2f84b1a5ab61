"""Annotations: the labelled regions of one slide in level-0 pixels, with a count of all that was skipped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely

from fewpatch.errors import InputError
from fewpatch.slides.annotations.files import is_xml, read_shapes
from fewpatch.slides.annotations.shapes import Geometry, Shape, Skip, is_nested, keep_areas
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.slide import Slide

MAX_OVERLAPS = 500_000  # pairs of shapes whose boxes meet

_SKIPPED: dict[Skip, str] = {
    "not an area": "rulers, arrows, and points and lines with no class",
    "no class": "regions with no class",
    "ignored": "objects whose class ends in *",
    "predicted": "fewpatch's own predictions, which are not labels",
    "detection": "cells and other detections",
    "malformed": "objects whose outline or class cannot be read",
    "excluded": "regions that an exclusion covers wholly",
    "outside": "objects beyond the slide (is this the wrong slide, or is --annotation-offset needed?)",
}


@dataclass(frozen=True)
class Region:
    """A labelled area, point or line, in level-0 pixels.

    `id` is its place in the file, from 1. `colour` is the RGB that the file gives its class, and `name` its own name.
    """

    id: str
    label: str
    geometry: Geometry
    colour: Colour | None = None
    name: str | None = None


@dataclass(frozen=True)
class Annotations:
    """What one file says of its slide, in level-0 pixels.

    Attributes:
        regions: The classified areas, without their holes and exclusions.
        marks: The classified points and lines. They neither cut areas nor are cut by them.
        ignored: The areas of class `Ignore*`.
        undecided: All areas that were drawn but given no class to learn. They are not unannotated tissue either.
        pointers: Other things that may point at a lesion: points and lines with no class, and classified detections.
        skipped: How many objects gave no label, by cause.
        frames: The areas of other classes that end in `*`, such as `Region*`.
    """

    path: Path
    regions: tuple[Region, ...] = ()
    marks: tuple[Region, ...] = ()
    ignored: tuple[Geometry, ...] = ()
    undecided: tuple[Geometry, ...] = ()
    pointers: tuple[Shape, ...] = ()
    skipped: Counter[Skip] = field(default_factory=Counter)
    frames: tuple[Region, ...] = ()

    def notes(self) -> list[str]:
        """One sentence for each kind of object that was skipped, with its count."""
        return [f"skipped {what}: {self.skipped[why]:,}." for why, what in _SKIPPED.items() if self.skipped[why]]


def read_annotations(path: Path, slide: Slide | None = None, offset: tuple[float, float] | None = None) -> Annotations:
    """Read a file of QuPath, ASAP or ImageScope. InputError if it is none of them, damaged or too large.

    Args:
        path: The annotation file.
        slide: If given, regions and marks are clipped to it.
        offset: Level-0 (x, y) added to every point. By default that is the slide's `qupath_origin` for GeoJSON,
            and nothing for XML.
    """
    if offset is None:
        offset = slide.qupath_origin if slide and not is_xml(path) else (0, 0)
    shapes = read_shapes(path)
    if any(offset):
        moved = shapely.transform([shape.geometry for shape in shapes], lambda xy: xy + offset)
        shapes = [replace(shape, geometry=geometry) for shape, geometry in zip(shapes, moved, strict=True)]
    skipped: Counter[Skip] = Counter()
    labelled: dict[int, Shape] = {}
    undecided, exclusions, pointers, frames = [], [], [], []
    for number, shape in enumerate(shapes, 1):
        if shape.label and not (shape.skip or shape.excludes or shape.geometry.is_empty):
            labelled[number] = shape
        elif not shape.geometry.area:
            skipped[shape.skip or "not an area"] += 1
            if not (shape.geometry.is_empty or shape.excludes or shape.skip == "ignored"):
                pointers.append(shape)
        else:
            if shape.excludes:
                exclusions.append(shape)
            elif shape.skip == "ignored":
                frames.append(Region(str(number), shape.label, shape.geometry, name=shape.name))
            if shape.skip or not shape.excludes:
                skipped[shape.skip or "no class"] += 1
                if shape.label != "Region*":  # it only frames the part that was worked on
                    undecided.append(shape.geometry)

    frame = shapely.box(0, 0, slide.width, slide.height) if slide else None
    regions, marks = [], []
    uncovered = _cut_exclusions(path, list(labelled.values()), exclusions)
    for (number, shape), geometry in zip(labelled.items(), uncovered, strict=True):
        on_slide = geometry if frame is None or frame.covers(geometry) else geometry.intersection(frame)
        if on_slide.area:
            regions.append(Region(str(number), shape.label, keep_areas(on_slide), shape.colour, shape.name))
        elif not (shape.geometry.area or on_slide.is_empty):
            marks.append(Region(str(number), shape.label, on_slide, shape.colour, shape.name))
        else:
            skipped["excluded" if geometry.is_empty else "outside"] += 1
    ignored = tuple(shape.geometry for shape in exclusions if shape.skip == "ignored")
    return Annotations(
        path, tuple(regions), tuple(marks), ignored, tuple(undecided), tuple(pointers), skipped, tuple(frames)
    )


def _cut_exclusions(path: Path, shapes: list[Shape], exclusions: list[Shape]) -> Iterator[Geometry]:
    """What is left of each shape. Points and lines stay whole, and so does an island drawn inside an exclusion."""
    touching = find_neighbours(path, [shape.geometry for shape in shapes], [cut.geometry for cut in exclusions])
    for shape, near in zip(shapes, touching, strict=True):
        cuts = [exclusions[i].geometry for i in near if exclusions[i].layer in (None, shape.layer)]
        cuts = [cut for cut in cuts if shape.geometry.area and not is_nested(shape.geometry, cut)]
        yield shape.geometry.difference(shapely.union_all(cuts)) if cuts else shape.geometry


def find_neighbours(path: Path, areas: Sequence[Geometry], others: Sequence[Geometry]) -> Iterator[list[int]]:
    """For each area, the indices of the `others` that touch it."""
    tree, found, pairs = shapely.STRtree(others), [], 0
    for area in areas:  # boxes first, so that a file past the limit is refused before any real geometry
        found.append(np.sort(tree.query(area)))
        pairs += len(found[-1]) - 1
        if pairs > MAX_OVERLAPS:
            raise InputError(f"{path}: over {MAX_OVERLAPS:,} pairs of regions overlap. Merge or thin them out.")
    for area, near in zip(areas, found, strict=True):
        if len(near) > 1:
            shapely.prepare(area)
        yield near[shapely.intersects(area, tree.geometries[near])].tolist()
