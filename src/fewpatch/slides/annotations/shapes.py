"""What an annotation file of any format is read into, and the limits on reading it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt
import shapely

from fewpatch.slides.readers.pyramid import Colour

Geometry: TypeAlias = shapely.Geometry
Skip = Literal["not an area", "no class", "ignored", "predicted", "detection", "malformed", "outside", "excluded"]

MAX_COORDINATE_PX = 1e8
MAX_CROSSINGS = 20_000  # of one outline with itself; repairing more takes minutes
NESTED_SHARE = 0.9  # of a region's area; outlines drawn by hand stray a little over the edge


@dataclass(frozen=True)
class Shape:
    """One drawn area, point or line, in the file's own coordinates.

    It marks tissue of the class `label`, unless `skip` says why not. If it `excludes`, it is cut out of the regions of
    its `layer`, or of all regions if it has none.
    """

    geometry: Geometry = shapely.Polygon()  # noqa: RUF009 - geometries are immutable
    label: str = ""
    skip: Skip | None = None
    excludes: bool = False
    layer: int | None = None
    colour: Colour | None = None
    name: str | None = None


def check_points(points: npt.ArrayLike) -> npt.NDArray[np.float64]:
    """A list of points as (n, 2) x and y. ValueError if it is not such a list."""
    xy = np.asarray(points, dtype=np.float64)
    if xy.ndim != 2 or xy.shape[1] < 2 or not (np.abs(xy[:, :2]) < MAX_COORDINATE_PX).all():
        raise ValueError("not a list of points")
    return xy[:, :2]


def fill_outline(points: npt.ArrayLike) -> Geometry:
    """The area within an outline of (x, y) points, which may cross itself. ValueError if they are not such points."""
    xy = check_points(points)
    if len(xy) < 3:
        return shapely.Polygon()
    polygon = shapely.polygons(np.vstack([xy, xy[:1]]))
    if polygon.is_valid:
        return polygon
    edges = shapely.linestrings(np.stack([xy, np.roll(xy, -1, axis=0)], axis=1))
    tree, crossings = shapely.STRtree(edges), 0
    for start in range(0, len(edges), 64):
        crossings += tree.query(edges[start : start + 64], predicate="crosses").shape[1] // 2
        if crossings > MAX_CROSSINGS:
            raise ValueError("a scribble, not an outline")
    # Unlike buffer(0), this keeps both lobes of a bow-tie; unlike the default method, it fills a doubled loop.
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def keep_areas(geometry: Geometry) -> Geometry:
    """A Polygon, or a MultiPolygon of several parts, without the stray lines and points that cutting can leave."""
    if geometry.geom_type == "Polygon":
        return geometry
    parts = shapely.get_parts(shapely.get_parts(geometry))
    parts = parts[shapely.area(parts) > 0]
    return parts[0] if len(parts) == 1 else shapely.multipolygons(parts)


def is_nested(inner: Geometry, outer: Geometry) -> bool:
    """Whether `inner` is clearly the smaller and lies within `outer`."""
    if inner.area >= NESTED_SHARE * outer.area:
        return False
    shapely.prepare(outer)
    return bool(outer.covers(inner) or outer.intersection(inner).area >= NESTED_SHARE * inner.area)
