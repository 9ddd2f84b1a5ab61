"""Lesions: the connected tiles where one class is likely, and their morphology in millimetres."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely
from scipy.spatial.distance import pdist
from skimage import measure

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
    """Join the tiles where `lesion` has at least `threshold`, by sides or corners.

    Unfamiliar tiles count: leaving them out would let a strange tumour pass as a clean slide. Each lesion states its
    `unfamiliar_share` instead.
    """
    probability = heatmap.probabilities[:, heatmap.classes.index(lesion)].astype(np.float64)
    inside = probability >= threshold
    labels = measure.label(heatmap.layer(inside, False), connectivity=2)
    values = heatmap.layer(np.column_stack([probability, heatmap.unfamiliar]), 0)
    wanted = "label", "area", "centroid", "inertia_tensor_eigvals", "intensity_mean"
    regions = pd.DataFrame(measure.regionprops_table(labels, values, wanted))
    regions = regions.sort_values(["area", "intensity_mean-0"], ascending=False, kind="stable", ignore_index=True)
    numbers = pd.Index(regions["label"]).get_indexer(labels[heatmap.rows, heatmap.columns])
    # scikit-image takes a tile for a point, where a square has a variance of 1/12 and corners of its own.
    major, minor = (regions[f"inertia_tensor_eigvals-{axis}"] + 1 / 12 for axis in (0, 1))
    shapes = heatmap.outlines(numbers)
    hulls = shapely.convex_hull(shapes)
    diameters = np.array([pdist(shapely.get_coordinates(hull)).max() for hull in hulls])
    centres = np.rint(heatmap.origin + (regions[["centroid-1", "centroid-0"]].to_numpy() + 0.5) * heatmap.grid.stride)
    table = pd.DataFrame(
        {
            "lesion": regions.index + 1,
            "area_mm2": regions["area"] * heatmap.tile_mm2,
            "diameter_mm": diameters * heatmap.grid.mpp / 1000,
            "solidity": shapely.area(shapes) / shapely.area(hulls),
            "eccentricity": np.sqrt(1 - minor / major),
            "mean_probability": regions["intensity_mean-0"],
            "unfamiliar_share": regions["intensity_mean-1"],
            "centre_x": centres[:, 0].astype(np.int64),
            "centre_y": centres[:, 1].astype(np.int64),
        }
    )
    features = {
        "lesion_count": len(table),
        "lesion_area_mm2": inside.sum() * heatmap.tile_mm2,
        "confident_area_mm2": (probability >= max(CONFIDENT, threshold)).sum() * heatmap.tile_mm2,
        "lesion_share": inside.mean(),
        "max_probability": probability.max(),
        "mean_probability": probability.mean(),
        **{f"largest_{name}": table[name].iloc[0] if len(table) else 0 for name in table},
    }
    return Lesions(numbers, table, shapes, {name: float(features[name]) for name in FEATURES})
