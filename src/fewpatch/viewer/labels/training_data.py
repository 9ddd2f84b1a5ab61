"""The labels as files that `train` reads, and as the PatchSet that it would make of those."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from fewpatch.errors import InputError
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import PatchSet, list_classes
from fewpatch.patches.problems import Problems
from fewpatch.patches.readers import join_sets
from fewpatch.patches.sources.slide_places import find_places
from fewpatch.patches.tables.values import read_names
from fewpatch.patches.tables.writing import make_label_table
from fewpatch.slides.annotations.qupath import format_area, write_features
from fewpatch.slides.annotations.shapes import Geometry
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.slides.tiling import reading_order
from fewpatch.storage.files import PathLike
from fewpatch.viewer.labels.drawing import Drawing
from fewpatch.viewer.labels.snapshot import Snapshot

MAX_BOXES = 1000  # of one class on one slide; more are merged, since they would slow QuPath down


def list_labels(now: Snapshot) -> pd.DataFrame:
    """A row of the pool's table for each labelled patch. One that a stroke gives lies where `train` would cut it."""
    _require_readable_names([now.classes.names[target] for target in now.used])
    rows = np.flatnonzero(now.labelled)
    table = now.patches(rows).table.assign(region="").set_axis(rows)
    for drawing in now.drawings:
        if drawing.strokes:
            painted = drawing.painted[now.painted[drawing.painted["row"]]]
            table.loc[painted["row"], ["x", "y"]] = painted[["x", "y"]].to_numpy()
    return table.set_axis(now.pool.table.index[rows])


def _require_readable_names(names: list[str]) -> None:
    for name, read in zip(names, read_names(pd.Series(names, dtype=str, name="label")), strict=True):
        if read != name:
            raise InputError(f"A label table would read the class {name} as {read or 'no label'}. Rename the class.")


def list_labelled_slides(now: Snapshot) -> list[Drawing]:
    """The drawings of the slides that have any label."""
    return [one for one in now.drawings if one.shapes or now.whole[one.canvas.span].any()]


def write_outlines(path: Path, now: Snapshot, drawing: Drawing) -> None:
    """Write all the labels of one slide as QuPath's GeoJSON: its shapes, and a box for each whole tile."""
    origin, names = drawing.canvas.slide.qupath_origin, now.classes.names
    shapes = [(int(shape.label), shape.geometry, shape.name) for shape in drawing.shapes]
    shapes += [(target, box, None) for target, box in _outline_tiles(now, drawing)]
    features = (
        format_area(geometry, label=names[target], colour=now.colours[target], name=name, origin=origin)
        for target, geometry, name in shapes
    )
    write_features(path, features)


def _outline_tiles(now: Snapshot, drawing: Drawing) -> Iterator[tuple[int, Geometry]]:
    canvas = drawing.canvas
    rows = canvas.span.start + np.flatnonzero(now.whole[canvas.span])
    for target in np.unique(now.targets[rows]).tolist():
        boxes = canvas.outline_rows(rows[now.targets[rows] == target])
        merged = (shapely.bounds(boxes) % canvas.grid.extent == 0).all(1) & (len(boxes) > MAX_BOXES)
        for area in (*boxes[~merged], *shapely.get_parts(shapely.union_all(boxes[merged]).simplify(0))):
            yield target, area


def gather_patches(now: Snapshot, features: PathLike | None) -> PatchSet:
    """The patches that `train` would read from the exported outlines or, if nothing is outlined, from the table."""
    pool, table = now.pool, list_labels(now)
    options = DataOptions(quiet=True, features=features).at(pool.size_px, pool.mpp)
    images, tiles = table[table["slide_key"] == ""], table[table["slide_key"] != ""]
    drawn: list[SlideLabels] = []
    if now.has_shapes:
        found = [_read_outlines(now, drawing, options) for drawing in list_labelled_slides(now)]
        tiles, drawn = pd.concat([places for places, _ in found]), [labels for _, labels in found]
    parts = [replace(pool, table=images, drawn=())] if len(images) else []
    if len(tiles):
        rows = make_label_table(tiles, Path("labels.csv"), pool).assign(path=tiles["source"].to_numpy())
        opened = open_data(rows, options)
        regions = opened.table[["slide_key", "x", "y"]].merge(tiles, "left", ["slide_key", "x", "y"])["region"]
        counts = opened.table["slide_key"].value_counts()
        drawn = [replace(labels, patch_count=counts.get(labels.slide.key, 0)) for labels in drawn]
        parts.append(replace(opened, table=opened.table.assign(region=regions.to_numpy()), drawn=tuple(drawn)))
    patches = join_sets(parts)
    return replace(patches, classes=list_classes(patches.table))


def _read_outlines(now: Snapshot, drawing: Drawing, options: DataOptions) -> tuple[pd.DataFrame, SlideLabels]:
    """The slide's labelled places as rows of the pool's table, and its shapes, by way of the exported file."""
    canvas = drawing.canvas
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "labels.geojson")
        write_outlines(path, now, drawing)
        places, labels = find_places(canvas.slide, path, canvas.grid, options, Problems(now.pool.name, quiet=True))
    x, y = places["x"].to_numpy(), places["y"].to_numpy()
    places = places.iloc[reading_order(canvas.slide, x, y, canvas.grid.extent / now.pool.size_px)]
    first = now.pool.table.iloc[canvas.span.start]
    return places.assign(**first[["source", "slide", "patient", "extent", "slide_key"]]), labels
