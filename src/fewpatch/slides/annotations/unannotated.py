"""Giving a class to the tissue that nobody outlined, and refusing where a lesion could be part of it."""

import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely

from fewpatch.errors import InputError
from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.slides.annotations.regions import Annotations, Region
from fewpatch.slides.annotations.shapes import Geometry, Shape, Skip

_LOST: dict[Skip, tuple[str, str]] = {
    "malformed": ("some objects cannot be read", "Draw or export them again"),
    "outside": (
        "some objects lie beyond the slide",
        "Check that the file is this slide's, or give --annotation-offset",
    ),
    "predicted": ("it holds fewpatch's predictions", "Delete those that are wrong, and reclassify the others"),
}


def check_outlined(annotations: Annotations, label: str) -> None:
    """Raise InputError unless all that the file points at is outlined, so that the rest can be of class `label`."""

    def refuse(cause: str, remedy: str) -> InputError:
        return InputError(
            f"{annotations.path}: {cause}, so a lesion would be {label!r}. {remedy}, or leave out --unannotated."
        )

    for why, (cause, remedy) in _LOST.items():
        if annotations.skipped[why]:
            raise refuse(cause, remedy)
    if not (annotations.regions or annotations.undecided or annotations.marks):
        raise refuse("it outlines nothing", "Export all objects again, or delete the file if there is no lesion")
    pointers: list[Region | Shape] = [*annotations.marks, *filter(_may_mark_a_lesion, annotations.pointers)]
    parts = shapely.get_parts(
        np.array([shape.geometry for shape in pointers if fold_class(shape.label) != fold_class(label)], object)
    )
    drawn = shapely.STRtree(_list_areas(annotations))
    loose = np.ones(len(parts), bool)
    loose[drawn.query(parts, predicate="covered_by")[0]] = False
    loose[drawn.query(shapely.centroid(parts), predicate="intersects")[0]] = False
    if loose.any():
        first = parts[loose.argmax()].centroid
        raise refuse(
            f"points, lines or detections lie outside every region ({loose.sum():,}, the first at x = {first.x:.0f}, "
            f"y = {first.y:.0f})",
            "Outline what they mark with closed shapes, or delete them",
        )


def find_untouched(annotations: Annotations, patches: pd.DataFrame, extent: int) -> npt.NDArray[np.bool_]:
    """Which of these patches overlap no area that was drawn. `x`, `y` and `extent` are level-0 pixels."""
    x, y = patches["x"].to_numpy(), patches["y"].to_numpy()
    tree = shapely.STRtree(shapely.box(x + 0.5, y + 0.5, x + extent - 0.5, y + extent - 0.5))
    clear = np.ones(len(patches), bool)
    for area in _list_areas(annotations):
        clear[tree.query(area, predicate="intersects")] = False
    return clear


def _list_areas(annotations: Annotations) -> list[Geometry]:
    return [*(region.geometry for region in annotations.regions), *annotations.undecided]


def _may_mark_a_lesion(pointer: Shape) -> bool:
    return bool(shapely.get_num_points(pointer.geometry) != 2)  # one straight stroke is a ruler or an arrow
