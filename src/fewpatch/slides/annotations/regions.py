"""Annotations: the labelled regions of one slide in level-0 pixels, with a count of all that was skipped."""

import gzip
import itertools
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from fewpatch.errors import InputError
from fewpatch.slides.annotations.geojson import parse_geojson
from fewpatch.slides.annotations.shapes import Geometry, Shape, Skip, keep_areas
from fewpatch.slides.annotations.xml_formats import parse_xml
from fewpatch.slides.slide import Slide, slide_name

ANNOTATION_SUFFIXES = (".geojson", ".geojson.gz", ".geojson.zip", ".xml", ".json", ".json.gz", ".json.zip", ".zip")
MAX_ANNOTATION_BYTES = 256 << 20  # after unpacking
MAX_SHAPES = 1_000_000
MAX_NODES = 10_000_000  # XML tags, or JSON lists and objects: about one for each vertex
MAX_OVERLAPS = 500_000  # pairs of shapes whose boxes meet
NESTED_SHARE = 0.9  # of a region's area; outlines drawn by hand stray a little over the edge

_READ_ERRORS = OSError, EOFError, LookupError, RuntimeError, SyntaxError, ValueError, zipfile.BadZipFile, zlib.error
_SKIPPED: dict[Skip, str] = {
    "not an area": "points and lines",
    "no class": "regions with no class",
    "ignored": "regions whose class ends in *",
    "predicted": "fewpatch's own predictions, which are not labels",
    "detection": "cells and other detections",
    "malformed": "objects whose outline or class cannot be read",
    "excluded": "regions that an exclusion covers wholly",
    "outside": "regions beyond the slide (is this the wrong slide, or is --annotation-offset needed?)",
}


@dataclass(frozen=True)
class Region:
    """A labelled area. `id` is its place in the file, from 1."""

    id: str
    label: str
    area: Geometry


@dataclass(frozen=True)
class Annotations:
    """`undecided` are areas that were drawn but given no class to learn: they are not unannotated tissue either."""

    path: Path
    regions: tuple[Region, ...]
    undecided: tuple[Geometry, ...]
    skipped: Counter[Skip]

    def notes(self) -> list[str]:
        """One sentence for each kind of object that was skipped, with its count."""
        return [f"skipped {what}: {self.skipped[why]:,}." for why, what in _SKIPPED.items() if self.skipped[why]]


def find_annotations(slide_path: Path) -> Path | None:
    """The annotation file beside a slide: for a.ome.tif, one named a.ome, a.ome.tif or a. Two are refused."""
    name = slide_name(slide_path)
    stems = dict.fromkeys([name, slide_path.name, name.removesuffix(".ome")])
    found: list[Path] = []
    for suffix, stem in itertools.product(ANNOTATION_SUFFIXES, stems):
        spellings = (slide_path.with_name(stem + spelling) for spelling in (suffix, suffix.upper()))
        found += itertools.islice(filter(Path.is_file, spellings), 1)
    # A bare .json or .zip is as often a scanner's sidecar or the packed slide, so it yields to the others.
    found = [path for path in found if path.suffix.lower() != ".zip" or _packs_annotations(path)]
    certain = [path for path in found if ".geojson" in path.name.lower() or path.suffix.lower() == ".xml"]
    found = certain or found
    if len(found) > 1:
        names = " and ".join(path.name for path in found)
        raise InputError(f"{slide_path}: both {names} could be its annotations. Keep one beside it.")
    return found[0] if found else None


def _packs_annotations(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(_list_members(archive))
    except _READ_ERRORS:
        return True  # reading it will say what is wrong


def _list_members(archive: zipfile.ZipFile) -> list[str]:
    names = archive.namelist()
    return [name for name in names if name.lower().endswith((".geojson", ".json")) and "__MACOSX" not in name]


def _unpack(path: Path) -> bytes:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = _list_members(archive)
            if len(names) != 1:
                raise ValueError(f"it packs {len(names)} GeoJSON files, not one")
            if archive.getinfo(names[0]).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is not packed by the usual deflate method")  # the others unpack without bound
            with archive.open(names[0]) as member:
                data = member.read(MAX_ANNOTATION_BYTES + 1)
    else:
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            data = file.read(MAX_ANNOTATION_BYTES + 1)
    if len(data) > MAX_ANNOTATION_BYTES:
        raise ValueError(f"it holds more than {MAX_ANNOTATION_BYTES >> 20} MB")
    return data


def _read_shapes(path: Path) -> list[Shape]:
    try:
        parse, openings = (parse_xml, b"<") if path.suffix.lower() == ".xml" else (parse_geojson, b"[{")
        data = _unpack(path)
        if sum(map(data.count, openings)) > MAX_NODES:  # counted first, since parsing takes 100 bytes for each
            raise ValueError(f"it holds more than {MAX_NODES:,} vertices and other parts")
        shapes = list(itertools.islice(parse(data), MAX_SHAPES + 1))
        if len(shapes) > MAX_SHAPES:
            raise ValueError(f"it holds more than {MAX_SHAPES:,} objects")
    except _READ_ERRORS as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(
            f"{path}: cannot be read as annotations ({cause}). Export the annotations again, without detections, "
            "as QuPath GeoJSON, ASAP XML or ImageScope XML; or move this file away from the slide."
        ) from error
    return shapes


def read_annotations(path: Path, slide: Slide | None = None, offset: tuple[float, float] | None = None) -> Annotations:
    """Read regions with their holes and exclusions cut out, clipped to the slide if one is given.

    `offset` is added to every point. By default that is the slide's bounds for GeoJSON, since QuPath measures from
    them, and nothing for XML.
    """
    if offset is None:
        offset = slide.bounds[:2] if slide and path.suffix.lower() != ".xml" else (0, 0)
    skipped: Counter[Skip] = Counter()
    drawn: dict[int, Shape] = {}
    undecided: list[Geometry] = []
    exclusions: list[Shape] = []
    for number, shape in enumerate(_read_shapes(path), 1):
        if shape.area is None or not shape.area.area:
            skipped[shape.skip or "not an area"] += 1
            continue
        if any(offset):
            shape = replace(shape, area=shapely.transform(shape.area, lambda xy: xy + offset))
        if shape.excludes:
            exclusions.append(shape)
        if shape.skip or not (shape.label or shape.excludes):
            skipped[shape.skip or "no class"] += 1
            undecided.append(shape.area)
        elif not shape.excludes:
            drawn[number] = shape

    frame = shapely.box(0, 0, slide.width, slide.height) if slide else None
    regions = []
    near = find_neighbours(path, [shape.area for shape in drawn.values()], [shape.area for shape in exclusions])
    for (number, shape), others in zip(drawn.items(), near, strict=True):
        area: Geometry = shape.area
        cuts = [exclusions[i].area for i in others if exclusions[i].layer in (None, shape.layer)]
        cuts = [cut for cut in cuts if not is_nested(area, cut)]  # an island drawn inside an exclusion stays
        if cuts:
            area = area.difference(shapely.union_all(cuts))
        on_slide = area if frame is None or frame.covers(area) else area.intersection(frame)
        if on_slide.area:
            regions.append(Region(str(number), shape.label, keep_areas(on_slide)))
        else:
            skipped["outside" if area.area else "excluded"] += 1
    return Annotations(path, tuple(regions), tuple(undecided), skipped)


def is_nested(inner: Geometry, outer: Geometry) -> bool:
    """Whether `inner` is clearly the smaller and lies within `outer`."""
    if inner.area >= NESTED_SHARE * outer.area:
        return False
    shapely.prepare(outer)
    return bool(outer.covers(inner) or outer.intersection(inner).area >= NESTED_SHARE * inner.area)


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
