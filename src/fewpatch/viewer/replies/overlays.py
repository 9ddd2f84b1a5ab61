"""What lies over a slide: its tiles' heatmap, the fine map, and the shapes that are drawn."""

import base64

import numpy as np
import numpy.typing as npt
import shapely

from fewpatch.inference.projection import Embeddings
from fewpatch.maps.outlines import count_corners, outlines
from fewpatch.maps.tissue_map import FULL
from fewpatch.patches.patchset import UNLABELLED, Mask
from fewpatch.slides.annotations.shapes import Geometry
from fewpatch.slides.readers.pyramid import Box
from fewpatch.viewer.replies import Json
from fewpatch.viewer.session import Session

NO_CLASS = 255
MAX_CORNERS = 30_000  # past this a fine map is speckle, and slow to trace


def pack_corners(session: Session, slide: int) -> bytes:
    """Each tile's x and y in level-0 pixels, as little-endian int32."""
    return bytes(session.pool.table[["x", "y"]].iloc[session.spans[slide]].to_numpy("<i4").tobytes())


def pack_overlay(session: Session, slide: int, shown: int | None, from_model: bool) -> bytes:
    """Four planes with a byte for each tile: its label as a whole, then those of `_make_planes`."""
    now, span = session.history.now, session.spans[slide]
    ready, planes = session.embedder.ready[span].copy(), np.full((4, span.stop - span.start), NO_CLASS, np.uint8)
    planes[0] = np.where(now.whole[span], now.targets[span], NO_CLASS)
    probabilities = session.screen.predict_tiles(now, slide, from_model)
    if probabilities is not None:
        planes[1:] = _make_planes(probabilities, list(range(probabilities.shape[1])), ready, shown)
    return planes.tobytes()


def _make_planes(
    probabilities: Embeddings, targets: list[int], known: Mask, shown: int | None
) -> npt.NDArray[np.uint8]:
    """The likeliest class, the uncertainty and the probability of `shown`, for probabilities (n, targets).

    The uncertainty is full where the two likeliest classes tie, and 0 where one is certain.
    """
    top, planes = np.sort(probabilities, axis=1)[:, -2:], np.zeros((3, len(probabilities)), np.uint8)
    planes[0] = np.where(known, np.array(targets)[probabilities.argmax(1)], NO_CLASS)
    planes[1] = np.rint(FULL * (1 - top[:, 1] + top[:, 0]))
    if shown in targets:
        planes[2] = np.rint(FULL * probabilities[:, targets.index(shown)])
    return planes


def describe_fine_map(session: Session, slide: int, box: Box, shown: int | None, from_model: bool) -> Json:
    """The fine map of a level-0 box, as the planes of `_make_planes` and as outlines."""
    piece, pending, stage = session.screen.map_finely(session.history.now, slide, box, from_model)
    described = None
    if piece:
        (rows, columns), calls, step = piece.window, piece.calls, piece.grid.step
        probabilities = np.divide(piece.levels.reshape(len(piece.targets), -1).T, FULL, dtype=np.float32)
        planes = _make_planes(probabilities, piece.targets, calls.ravel() != UNLABELLED, shown)
        traced = outlines(calls) if count_corners(calls) <= MAX_CORNERS else np.zeros(0, object)
        traced = shapely.transform(traced, lambda xy: piece.grid.to_level0(xy + np.array([columns.start, rows.start])))
        described = {"x": columns.start * step, "y": rows.start * step, "step": step} | {
            "rows": calls.shape[0],
            "columns": calls.shape[1],
            "planes": base64.b64encode(planes.tobytes()).decode(),
            "outlines": [{"target": t, "rings": _list_rings(area)} for t, area in enumerate(traced) if area.area],
        }
    return {"map": described, "pending": pending, "stage": stage}


def describe_shapes(session: Session, slide: int) -> Json:
    """What is drawn on a slide now."""
    drawing, described = session.history.now.drawings[slide], []
    for is_own, shapes in (True, drawing.own), (False, drawing.strokes):
        for shape in shapes:
            geometry = shape.geometry.simplify(1 / 2) if is_own else shape.geometry
            lines = [] if geometry.area else _list_points(shapely.get_parts(geometry))
            described.append(
                {"target": int(shape.label), "own": is_own, "rings": _list_rings(geometry), "lines": lines}
            )
    return {"shapes": described}


def _list_rings(area: Geometry) -> list[list[float]]:
    return _list_points(shapely.get_rings(shapely.get_parts(area)))


def _list_points(lines: npt.NDArray[np.object_]) -> list[list[float]]:
    """Each line as x0, y0, x1, y1 and so on."""
    values, ends = (
        shapely.get_coordinates(lines).round(2).ravel().tolist(),
        2 * shapely.get_num_coordinates(lines).cumsum(),
    )
    return [values[start:end] for start, end in zip([0, *ends.tolist()], ends.tolist(), strict=False)]
