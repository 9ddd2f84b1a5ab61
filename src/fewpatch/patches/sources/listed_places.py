"""A label table's positions as squares on their slides, and the field of view that they were labelled at."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import DEFAULT_MPP, DEFAULT_SIZE_PX, MIN_SIZE_PX, MPP_TOLERANCE, FieldOfView
from fewpatch.patches.tables.positions import Frame
from fewpatch.slides.slide import Slide

MAX_LABELLED_SIZE_PX = 2048
COARSE_MPP = 0.75
_ROUNDING_PX = 0.71  # the most by which a side differs from its patch size, once it is whole pixels of a level

Listed = tuple[Slide, pd.DataFrame]


def place_rows(slide: Slide, rows: pd.DataFrame) -> pd.DataFrame:
    """Rows of `list_files` with `x`, `y` and `extent` as a square's top-left corner and side, in level-0 pixels.

    A box that is not square gives the largest square at its centre. `extent` is NaN where a row gives no size, and
    `x` and `y` of a row that `is_point` are its centre.
    """
    if slide.stored:
        slide.stored.require_positions()
    frame: Frame = rows["frame"].iloc[0]
    if slide.stored and (frame.position_um or frame.size_um):
        slide.stored.require_resolution("to place positions in µm")
    scale, size_scale = (unit_um / slide.mpp if unit_um else 1 for unit_um in (frame.position_um, frame.size_um))
    if frame.doubt and frame.doubt.as_thousands * scale <= max(slide.width, slide.height):
        raise frame.doubt.refuse(frame.path)
    if frame.from_qupath and frame.position_um:
        _check_calibration(slide, frame)
    origin = slide.qupath_origin if frame.from_qupath else (0, 0)
    extent = np.minimum(rows["width"], rows["height"]) * size_scale
    corners = {}
    for axis, side, start in zip("xy", ("width", "height"), origin, strict=True):
        to_centre = 0 if frame.centred else rows[side] * size_scale / 2
        corners[axis] = start + rows[axis] * scale + (to_centre - extent / 2).fillna(0)
    return rows.assign(
        **corners, extent=extent, region=np.where(rows["is_point"], "point " + rows.index.astype(str), "")
    )


def _check_calibration(slide: Slide, frame: Frame) -> None:
    """QuPath's µm rest on the file's resolution, unless someone corrected it there too."""
    stated = slide.mpp
    if not slide.states_mpp:
        with suppress(InputError), Slide(slide.path) as own:
            stated = own.mpp
    if abs(stated / slide.mpp - 1) > MPP_TOLERANCE:
        raise InputError(
            f"{frame.path}: QuPath's µm may rest on the {stated:g} µm/px that {slide.path.name} states, or on the "
            f"table's {slide.mpp:g}. Give them in pixels, as Centroid X px and Centroid Y px."
        )


def choose_field_of_view(listed: Sequence[Listed], wanted: FieldOfView, outlined: bool) -> tuple[int, float]:
    """The patch size and µm/px for slides and their `place_rows`: those wanted, else those that were labelled.

    Coarse slides that are `outlined` get half the default size, on which outlines are learnt better.
    """
    stored = [(slide.stored, slide.mpp) for slide, _ in listed if slide.stored]
    if stored and not wanted.size_px:
        size_px = stored[0][0].file.size_px or stored[0][0].extent
        return size_px, float(f"{np.median([tiles.extent * mpp for tiles, mpp in stored]) / size_px:.4g}")
    at_mpp = wanted.mpp or _choose_mpp(listed)
    if wanted.size_px:
        return wanted.size_px, at_mpp
    if outlined and not wanted.mpp and at_mpp >= COARSE_MPP and all((rows["x"] < 0).all() for _, rows in listed):
        return DEFAULT_SIZE_PX // 2, at_mpp
    votes = Counter[int]()
    for slide, rows in listed:
        for extent, count in rows["extent"][rows["extent"] > 0].value_counts().items():
            votes[_round_size(extent * slide.mpp / at_mpp)] += count
    size_px = max(sorted(votes), key=votes.__getitem__, default=DEFAULT_SIZE_PX)
    if not MIN_SIZE_PX <= size_px <= MAX_LABELLED_SIZE_PX:
        path = next(rows["frame"].iloc[0].path for _, rows in listed if (rows["extent"] > 0).any())
        raise InputError(
            f"{path}: its boxes are {size_px:,} px at {at_mpp:g} µm/px, and a patch is {MIN_SIZE_PX} to "
            f"{MAX_LABELLED_SIZE_PX:,}. Give --patch-size for one patch at the centre of each, or --at-mpp."
        )
    return size_px, at_mpp


def _choose_mpp(listed: Sequence[Listed]) -> float:
    """The table's `at_mpp`; else that which most slides were given, with DEFAULT_MPP for those that state their own."""
    votes = Counter(value for _, rows in listed if "at_mpp" in rows for value in rows["at_mpp"].dropna().unique())
    votes = votes or Counter(DEFAULT_MPP if slide.states_mpp else slide.mpp for slide, _ in listed)
    return float(max(sorted(votes, reverse=True), key=votes.__getitem__, default=DEFAULT_MPP))


def _round_size(size_px: float) -> int:
    """The nearest whole size, or an even one that could have been rounded to this."""
    even = 2 * round(size_px / 2)
    return even if abs(even - size_px) <= _ROUNDING_PX else round(size_px)
