"""Lesions: the connected cells where one class is likely, and their morphology in millimetres."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely

from fewpatch.maps.heatmap import Heatmap
from fewpatch.slides.tiling import Ints

CONFIDENT = 0.9

# What a verdict is made from. All are 0 or more, and those of lesions are 0 on a slide that has none.
FEATURES = (
    "lesion_count",
    "lesion_area_mm2",
    "confident_area_mm2",
    "lesion_share",
    "largest_area_mm2",
    "largest_diameter_mm",
    "largest_solidity",
    "largest_eccentricity",
    "largest_mean_probability",
    "max_probability",
    "mean_probability",
)


@dataclass(frozen=True, eq=False)
class Lesions:
    """One slide's lesions, largest first.

    `numbers` gives each tile's row in `table`, or -1. `shapes` are the outlines in level-0 pixels. `features` holds
    the slide's FEATURES.
    """

    numbers: Ints
    table: pd.DataFrame
    shapes: npt.NDArray[np.object_]
    features: dict[str, float]


def find_lesions(heatmap: Heatmap, lesion: str, threshold: float) -> Lesions:
    """Join the cells where `lesion` has at least `threshold`, by sides or corners.

    Unfamiliar tiles count: leaving them out would let a strange tumour pass as a clean slide. Each lesion states its
    `unfamiliar_share` instead.
    """
    from scipy import ndimage
    from scipy.spatial.distance import pdist

    probability = heatmap.probabilities[:, heatmap.classes.index(lesion)].astype(np.float64)
    inside = probability >= threshold
    labels, count = ndimage.label(heatmap.layer(inside, False), np.ones((3, 3)))
    found = labels[heatmap.rows[inside], heatmap.columns[inside]] - 1
    largest_first = np.lexsort((-np.bincount(found, probability[inside]), -np.bincount(found)))
    members = np.argsort(largest_first)[found]
    numbers = np.full(len(heatmap), -1)
    numbers[inside] = members
    cells = np.bincount(members, minlength=count)

    def mean(values: npt.NDArray[np.generic]) -> npt.NDArray[np.float64]:
        return np.bincount(members, values.astype(np.float64), count) / cells

    column, row = heatmap.columns[inside], heatmap.rows[inside]
    x, y = mean(column), mean(row)
    dx, dy = column - x[members], row - y[members]
    xx, yy, xy = mean(dx * dx) + 1 / 12, mean(dy * dy) + 1 / 12, mean(dx * dy)  # a cell's own variance is 1/12
    spread = np.hypot(xx - yy, 2 * xy)  # the difference of the two principal variances
    shapes = heatmap.outlines(numbers)
    hulls = shapely.convex_hull(shapes)
    diameters = np.array([pdist(shapely.get_coordinates(hull)).max() for hull in hulls])
    table = pd.DataFrame(
        {
            "lesion": np.arange(1, count + 1),
            "area_mm2": cells * heatmap.tile_mm2,
            "diameter_mm": diameters * heatmap.grid.mpp / 1000,
            "solidity": shapely.area(shapes) / shapely.area(hulls),
            "eccentricity": np.sqrt(2 * spread / (xx + yy + spread)),
            "mean_probability": mean(probability[inside]),
            "unfamiliar_share": mean(heatmap.unfamiliar[inside]),
            "centre_x": np.rint(heatmap.origin[0] + (x + 0.5) * heatmap.grid.stride).astype(np.int64),
            "centre_y": np.rint(heatmap.origin[1] + (y + 0.5) * heatmap.grid.stride).astype(np.int64),
        }
    )
    values = {
        "lesion_count": count,
        "lesion_area_mm2": inside.sum() * heatmap.tile_mm2,
        "confident_area_mm2": (probability >= max(CONFIDENT, threshold)).sum() * heatmap.tile_mm2,
        "lesion_share": inside.mean(),
        "max_probability": probability.max(),
        "mean_probability": probability.mean(),
        **{f"largest_{name}": table[name].iloc[0] if count else 0 for name in table},
    }
    return Lesions(numbers, table, shapes, {name: float(values[name]) for name in FEATURES})
