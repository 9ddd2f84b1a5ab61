"""Exact outlines of groups of tiles, with their holes."""

import numpy as np
import numpy.typing as npt
import shapely

Edges = npt.NDArray[np.bool_]


def outlines(groups: npt.NDArray[np.integer]) -> npt.NDArray[np.object_]:
    """A valid MultiPolygon for each value 0, 1, ... in `groups` (rows, columns). Negative tiles are in none.

    Tile (row, column) is the unit square at x = column, y = row. Only the borders are traced, which is many times
    quicker than merging a square for each tile.
    """
    level, upright, corners = _find_edges(groups)
    borders = np.concatenate([_runs(level, corners), _runs(upright.T, corners.T)[..., ::-1]])
    faces = shapely.get_parts(shapely.polygonize(shapely.linestrings(borders)))
    x, y = shapely.get_coordinates(shapely.point_on_surface(faces)).astype(np.int64).T
    owners = groups[y, x]
    order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    shapes = np.full(groups.max(initial=-1) + 1, shapely.MultiPolygon(), object)
    if len(order):
        shapely.multipolygons(faces[order], indices=owners[order], out=shapes)
    return shapes


def count_corners(groups: npt.NDArray[np.integer]) -> int:
    """The places where a border turns or meets another. The outlines have two or three points for each."""
    return int(np.count_nonzero(_find_edges(groups)[2]))


def _find_edges(groups: npt.NDArray[np.integer]) -> tuple[Edges, Edges, Edges]:
    padded = np.pad(np.maximum(groups, -1), 1, constant_values=-1)
    level = padded[:-1] != padded[1:]  # [y, x + 1] is the edge from (x, y) to (x + 1, y)
    upright = padded[:, :-1] != padded[:, 1:]  # [y + 1, x] is the edge from (x, y) to (x, y + 1)
    return level, upright, (level[:, :-1] | level[:, 1:]) & (upright[:-1] | upright[1:])


def _runs(edges: Edges, corners: Edges) -> npt.NDArray[np.float64]:
    """Level borders from one corner to the next, as (borders, 2 ends, xy). Lines must meet only at their ends."""
    y, start = np.nonzero(corners & edges[:, 1:])
    _, end = np.nonzero(corners & edges[:, :-1])
    return np.stack([start, y, end, y], axis=1).reshape(-1, 2, 2).astype(np.float64)
