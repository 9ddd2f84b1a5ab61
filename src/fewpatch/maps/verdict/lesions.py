"""Lesions: the connected tissue where one class is likely, and their morphology in millimetres."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely
from scipy.spatial.distance import pdist
from skimage import measure

from fewpatch.maps import scan_files
from fewpatch.maps.scan_files import Scan
from fewpatch.maps.tissue_map import FULL, OFF_TISSUE, trace_groups
from fewpatch.patches.patchset import Mask
from fewpatch.slides.tokens import TokenGrid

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

    `numbers` gives each square of `grid` its row in `table`, or -1. `shapes` are outlines in level-0 pixels.
    `features` holds the slide's FEATURES.
    """

    grid: TokenGrid
    numbers: npt.NDArray[np.int32]
    table: pd.DataFrame
    shapes: npt.NDArray[np.object_]
    features: dict[str, float]


def read_lesions(folder: Path, scan: Scan, lesion: str, threshold: float, on_map: bool) -> Lesions:
    """The lesions of a finished scan: those of its map or, as version 1 verdict models expect, those of its tiles."""
    number = scan.method.classes.index(lesion)
    if not on_map:
        tiles = scan_files.read_heatmap(folder, scan)
        layers = (
            tiles.layer(values)
            for values in (tiles.probabilities[:, number], np.ones(len(tiles), bool), tiles.unfamiliar)
        )
        return find_lesions(tiles.squares, *layers, threshold=threshold)
    tissue_map = scan_files.read_map(folder, scan)
    found = find_lesions(
        tissue_map.grid,
        tissue_map.levels[number] / np.float32(FULL),
        tissue_map.calls != OFF_TISSUE,
        tissue_map.unfamiliar,
        threshold=threshold,
    )
    return replace(found, features=found.features | {"lesion_share": scan.shares[number]})  # the share in slides.csv


def find_lesions(
    grid: TokenGrid, probability: npt.NDArray[np.floating], on_tissue: Mask, unfamiliar: Mask, *, threshold: float
) -> Lesions:
    """Join the squares of a grid where a class's `probability` is at least `threshold`, by sides or corners.

    Unfamiliar tissue counts: leaving it out would let a strange tumour pass as a clean slide. Each lesion states its
    `unfamiliar_share` instead.
    """
    inside = probability >= threshold
    labels = measure.label(inside, connectivity=2)
    values = np.stack([probability, unfamiliar], axis=2)
    wanted = "label", "area", "centroid", "inertia_tensor_eigvals", "intensity_mean"
    regions = pd.DataFrame(measure.regionprops_table(labels, values, wanted))
    regions = regions.sort_values(["area", "intensity_mean-0"], ascending=False, kind="stable", ignore_index=True)
    ranks = np.full(len(regions) + 1, OFF_TISSUE, np.int32)
    ranks[regions["label"].astype(int)] = regions.index
    numbers = ranks[labels]
    # scikit-image takes a square for a point, where it has a variance of 1/12 and corners of its own.
    major, minor = (regions[f"inertia_tensor_eigvals-{axis}"] + 1 / 12 for axis in (0, 1))
    shapes = trace_groups(grid, numbers)
    hulls = shapely.convex_hull(shapes)
    diameters = np.array([pdist(shapely.get_coordinates(hull)).max() for hull in hulls])
    centres = grid.to_level0(regions[["centroid-1", "centroid-0"]].to_numpy() + 0.5)
    table = pd.DataFrame(
        {
            "lesion": regions.index + 1,
            "area_mm2": shapely.area(shapes) * grid.mpp**2 / 1e6,
            "diameter_mm": diameters * grid.mpp / 1000,
            "solidity": shapely.area(shapes) / shapely.area(hulls),
            "eccentricity": np.sqrt(1 - minor / major),
            "mean_probability": regions["intensity_mean-0"],
            "unfamiliar_share": regions["intensity_mean-1"],
            "centre_x": centres[:, 0].astype(np.int64),
            "centre_y": centres[:, 1].astype(np.int64),
        }
    )
    tissue = max(int(on_tissue.sum()), 1)  # a slide of specks may have a map and no tile
    features = {
        "lesion_count": len(table),
        "lesion_area_mm2": grid.measure_mm2(inside),
        "confident_area_mm2": grid.measure_mm2(probability >= max(CONFIDENT, threshold)),
        "lesion_share": np.count_nonzero(inside) / tissue,
        "max_probability": probability.max(),
        "mean_probability": probability[on_tissue].sum(dtype=np.float64) / tissue,
        **{f"largest_{name}": table[name].iloc[0] if len(table) else 0 for name in table},
    }
    return Lesions(grid, numbers, table, shapes, {name: float(features[name]) for name in FEATURES})
