"""From annotated regions to labelled patch positions, by geometry alone: no downsampled mask can lose a lesion."""

import math
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely

from fewpatch.slides.annotations.regions import Annotations, Region, find_neighbours
from fewpatch.slides.annotations.shapes import Geometry, is_nested
from fewpatch.slides.stored_tiles import NO_TILE, StoredTiles
from fewpatch.slides.tiling import Grid, Ints

MIN_TILE_SHARE = 0.5  # of a tile that a region must cover, besides its centre
MIN_CENTRED_SHARE = 0.25  # of a patch that a small region must fill

_SLACK = 1.05  # a box that was moved or rounded is still one patch
_NUDGE = 1e-4  # of a tile: a point exactly on an outline then falls on one side of it
_NO_CORNERS = np.empty((0, 2), np.int64)
_PROBES = (np.indices((7, 7)).reshape(2, -1) + 0.5) / 7


def place_patches(piece: Geometry, grid: Grid, width: int, height: int, stored: StoredTiles | None) -> Ints:
    """The top-left corners, (n, 2), of the patches that one connected piece of a region gives."""
    corners = _NO_CORNERS if _fits_a_patch(piece, grid.extent) else _find_covered_tiles(piece, grid, stored)
    return corners if len(corners) else _centre_patch(piece, grid.extent, width, height)


def label_tiles(
    annotations: Annotations,
    grid: Grid,
    width: int,
    height: int,
    stored: StoredTiles | None = None,
    place: Callable[[Geometry, Grid, int, int, StoredTiles | None], Ints] = place_patches,
) -> tuple[pd.DataFrame, list[str]]:
    """The x, y, label and region of every labelled patch on a slide of this size, and notes on those left out.

    A tile takes the class that holds its centre and half its area. A piece of a region that wins no tile, or
    fits within one patch, gives one patch centred on it. So does a click, each stretch of a line, and the largest
    piece of a class whose pieces are all too small: their labels are for tokens, but every class needs a patch.
    With `stored` tiles there are no others, so a centred patch becomes the tile that holds its centre, if any does.
    `place` may be a `place_patches` that remembers, where most regions are the same from one call to the next.
    """
    regions = (*annotations.regions, *annotations.marks)
    areas, contested = settle_overlaps(annotations, grid.extent)
    pieces, owners = shapely.get_parts(np.array(areas, dtype=object), return_index=True)
    sizes = shapely.area(pieces)
    found = [np.empty((0, 3), np.int64)]
    for index in np.argsort(sizes, kind="stable"):  # where regions share a tile, the smallest keeps it
        if sizes[index] < MIN_CENTRED_SHARE * grid.extent**2:
            continue
        corners = place(pieces[index], grid, width, height, stored)
        found.append(np.column_stack([corners, np.full(len(corners), owners[index])]))
    with_patches = {regions[owner].label for owner in np.concatenate(found)[:, 2]}
    largest = {regions[owners[index]].label: index for index in np.argsort(sizes) if sizes[index]}
    spots = {
        owners[index]: pieces[index].point_on_surface() for label, index in largest.items() if label not in with_patches
    }
    spots |= {number: mark.geometry for number, mark in enumerate(annotations.marks, len(annotations.regions))}
    for number, spot in spots.items():
        corners = np.clip(
            np.rint(_space_out(spot, grid.extent) - grid.extent / 2), 0, [width - grid.extent, height - grid.extent]
        )
        found.append(np.column_stack([corners.astype(np.int64), np.full(len(corners), number)]))
    x, y, owner = np.concatenate(found).T
    notes = []
    if stored:
        rows = stored.locate(np.column_stack([x, y]) + grid.extent / 2)
        (x, y), owner, missed = stored.corners[rows[rows != NO_TILE]].T, owner[rows != NO_TILE], sum(rows == NO_TILE)
        if missed:
            notes.append(f"left out regions and clicks that lie on no tile of {stored.file.path.name}: {missed:,}.")
    labels, ids = (np.array([getattr(region, name) for region in regions], object) for name in ("label", "id"))
    patches = pd.DataFrame({"x": x, "y": y, "label": labels[owner], "region": ids[owner]})

    distinct = patches.drop_duplicates(["x", "y", "label"])
    clashes = distinct.duplicated(["x", "y"], keep=False)
    kept = distinct[~clashes]
    lost = {*map(tuple, distinct.loc[clashes, ["x", "y"]].to_numpy().tolist())}
    for area in contested:
        lost.update(map(tuple, _find_covered_tiles(area, grid, stored).tolist()))
    lost.difference_update(zip(kept["x"], kept["y"], strict=True))
    if lost:
        notes.append(f"left out patches where regions of different classes overlap: {len(lost):,}.")
    return kept, notes


def _space_out(mark: Geometry, extent: int) -> npt.NDArray[np.float64]:
    """The (x, y) of points, and of places about a patch apart along lines."""
    places = []
    for part in shapely.get_parts(mark):
        count = math.ceil(part.length / extent)
        places.append(
            shapely.line_interpolate_point(part, (np.arange(count) + 0.5) / count, normalized=True) if count else [part]
        )
    return np.asarray(shapely.get_coordinates(np.concatenate(places)))


def _fits_a_patch(area: Geometry, extent: int) -> bool:
    left, top, right, bottom = area.bounds
    return bool(max(right - left, bottom - top) <= _SLACK * extent)


def is_patch_box(region: Region, extent: int) -> bool:
    """Whether the region is a box of one patch, as `suggest` and the viewer draw."""
    return region.geometry.area * _SLACK**2 >= extent**2 and _fits_a_patch(region.geometry, extent)


def settle_overlaps(annotations: Annotations, extent: int) -> tuple[list[Geometry], list[Geometry]]:
    """Each region's area without what other classes claim, and the areas that two classes claim equally.

    A region nested in another keeps its area. So does a box of one patch, which labels that very patch.
    """
    regions = annotations.regions
    areas = [region.geometry for region in regions]
    if len({region.label for region in regions}) < 2:
        return areas, []
    settled, contested = [], []
    for index, near in enumerate(find_neighbours(annotations.path, areas, areas)):
        region = regions[index]
        rivals = [i for i in near if regions[i].label != region.label and not is_nested(region.geometry, areas[i])]
        if not rivals or is_patch_box(region, extent):
            settled.append(region.geometry)
            continue
        settled.append(region.geometry.difference(shapely.union_all([areas[i] for i in rivals])))
        equals = [areas[i] for i in rivals if not is_nested(areas[i], region.geometry)]
        contested.append(region.geometry.intersection(shapely.union_all(equals)))
    return settled, [part for part in shapely.get_parts(np.array(contested, dtype=object)) if part.area]


def _find_covered_tiles(area: Geometry, grid: Grid, stored: StoredTiles | None) -> Ints:
    """The top-left corners, (n, 2), of the tiles whose centre and half of whose area lie in `area`."""
    x, y = stored.corners.T if stored else _list_nearby_tiles(area, grid)
    shapely.prepare(area)
    centred = shapely.contains_xy(area, x + grid.extent / 2, y + grid.extent * (0.5 + _NUDGE))
    x, y = x[centred], y[centred]
    covered = shapely.contains_properly(area, shapely.box(x, y, x + grid.extent, y + grid.extent))
    # Tiles on the outline are probed, which costs the same however long the outline is.
    probes_x = x[~covered, None] + _PROBES[0] * grid.extent
    probes_y = y[~covered, None] + (_PROBES[1] + _NUDGE) * grid.extent
    covered[~covered] = shapely.contains_xy(area, probes_x, probes_y).mean(axis=1) >= MIN_TILE_SHARE
    return np.column_stack([x[covered], y[covered]])


def _list_nearby_tiles(area: Geometry, grid: Grid) -> tuple[Ints, Ints]:
    left, top, right, bottom = np.subtract(area.bounds, grid.extent / 2)
    (row0, row1), (column0, column1) = grid.tile_indices([math.floor(left), right], [math.floor(top), bottom])
    rows, columns = np.mgrid[max(row0, 0) : row1 + 1, max(column0, 0) : column1 + 1].reshape(2, -1)
    on_grid = (rows < grid.rows) & (columns < grid.columns)
    return grid.positions(rows[on_grid], columns[on_grid])


def _centre_patch(piece: Geometry, extent: int, width: int, height: int) -> Ints:
    """The corner, (1, 2), of a patch on the piece's middle, or (0, 2) if the piece would fill too little of it."""
    middle = piece.envelope.centroid
    if not _fits_a_patch(piece, extent):
        middle = shapely.get_point(shapely.maximum_inscribed_circle(piece, extent / 16), 0)
    x, y = np.clip(np.round([middle.x - extent / 2, middle.y - extent / 2]), 0, [width - extent, height - extent])
    fills = piece.intersection(shapely.box(x, y, x + extent, y + extent)).area >= MIN_CENTRED_SHARE * extent**2
    return np.array([[x, y]], np.int64) if fills else _NO_CORNERS
