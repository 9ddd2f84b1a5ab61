"""What an annotation file of any format is read into, and the limits on reading it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt
import shapely

Geometry: TypeAlias = shapely.Geometry
Skip = Literal["not an area", "no class", "ignored", "predicted", "detection", "malformed", "outside", "excluded"]

MAX_COORDINATE_PX = 1e8
MAX_CROSSINGS = 20_000  # of one outline with itself; repairing more takes minutes


@dataclass(frozen=True)
class Shape:
    """One drawn object in the file's own coordinates.

    It is a region of `label`, unless `skip` says why not. If it `excludes`, it is cut out of the regions of its
    `layer`, or of all regions if it has none.
    """

    area: Geometry | None = None
    label: str = ""
    skip: Skip | None = None
    excludes: bool = False
    layer: int | None = None


def fill_outline(points: npt.ArrayLike) -> Geometry:
    """The area within an outline of (x, y) points, which may cross itself. ValueError if they are not such points."""
    xy = np.asarray(points, dtype=np.float64)
    if xy.ndim != 2 or xy.shape[1] < 2 or not (np.abs(xy[:, :2]) < MAX_COORDINATE_PX).all():
        raise ValueError("not a list of points")
    if len(xy) < 3:
        return shapely.Polygon()
    polygon = shapely.polygons(np.vstack([xy[:, :2], xy[:1, :2]]))
    if polygon.is_valid:
        return polygon
    edges = shapely.linestrings(np.stack([xy[:, :2], np.roll(xy[:, :2], -1, axis=0)], axis=1))
    tree, crossings = shapely.STRtree(edges), 0
    for start in range(0, len(edges), 64):
        crossings += tree.query(edges[start : start + 64], predicate="crosses").shape[1] // 2
        if crossings > MAX_CROSSINGS:
            raise ValueError("a scribble, not an outline")
    # Unlike buffer(0), this keeps both lobes of a bow-tie; unlike the default method, it fills a doubled loop.
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def keep_areas(geometry: Geometry) -> Geometry:
    """The geometry without the stray lines and points that cutting can leave."""
    if geometry.geom_type in ("Polygon", "MultiPolygon"):
        return geometry
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.MultiPolygon(list(parts[shapely.area(parts) > 0]))
