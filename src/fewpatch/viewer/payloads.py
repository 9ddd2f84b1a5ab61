"""A session as the page needs it: JSON values, and bytes where there is one for every tile of a slide."""

import base64
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import shapely

from fewpatch.console import counted, listed
from fewpatch.inference.projection import Embeddings
from fewpatch.maps.outlines import count_corners, outlines
from fewpatch.maps.tissue_map import FULL
from fewpatch.patches.patchset import UNLABELLED, Mask, Rows
from fewpatch.slides.annotations.shapes import Geometry
from fewpatch.slides.readers.pyramid import Box
from fewpatch.storage.files import digest
from fewpatch.viewer.labels.changes import MAX_BRUSH_UM, Applied
from fewpatch.viewer.labels.history import Step
from fewpatch.viewer.pictures import SURROUNDINGS, TILE_PX
from fewpatch.viewer.session import Session

NO_CLASS = 255
MAX_NAMED_ROWS = 200
MAX_CORNERS = 30_000  # past this a fine map is speckle, and slow to trace
BRUSH_SQUARES = 3  # the usual brush's width, in squares of the fine map

Json = dict[str, Any]


def describe_setup(session: Session) -> Json:
    """What stays the same while the server runs. `identity` stays for as long as rows keep their meaning."""
    pool = session.pool
    slides = [
        {"name": name, "width": slide.width, "height": slide.height, "bounds": slide.bounds, "mpp": slide.mpp}
        | {"first": span.start, "tiles": span.stop - span.start, "extent": int(pool.table["extent"].iat[span.start])}
        for name, slide, span in zip(session.slide_names, session.slides, session.spans, strict=True)
    ]
    square_um = session.fine_maps.lay_squares(0).step_um if slides else 1
    return {
        "identity": digest(str(session.project), pool.table["key"].tolist()),
        "name": Path(pool.name).absolute().name,
        "project": str(session.project),
        "patches": len(pool),
        "slides": slides,
        "notes": _list_notes(session),
        "hasModel": bool(session.given),
        "tilePx": TILE_PX,
        "surroundings": SURROUNDINGS,
        "fineTiles": session.screen.fine_tiles,
        "brush": {"leastUm": round(square_um), "defaultUm": round(BRUSH_SQUARES * square_um), "mostUm": MAX_BRUSH_UM},
    }


def _list_notes(session: Session) -> list[str]:
    history, notes = session.history, [problem.message for problem in session.pool.problems]
    deleted = [name for name, target in history.given.items() if history.now.classes.heirs[target] == UNLABELLED]
    hidden = np.count_nonzero(history.find_hidden())
    if history.absent:
        notes.append(f"Labels and strokes that are not in this data are kept in the store: {history.absent:,}.")
    if deleted:
        notes.append(f"These classes were deleted here, so their labels are not used: {listed(deleted)}.")
    if hidden:
        notes.append(f"Patches that the data labels, and whose labels were removed here: {hidden:,}.")
    return notes


def describe_state(session: Session) -> Json:
    """What changes as the user labels and the pool is embedded."""
    now, embedder = session.history.now, session.embedder
    running = embedder.running  # read first, so that "finished" never comes with stale counts
    map_version = f"{now.version} {session.learner.temperature:.3g} {session.trainer.version}"
    names, (stage, text) = now.classes.names, session.screen.describe(now)
    counts = np.bincount(now.targets + 1, minlength=len(names) + 1)[1:].tolist()
    shapes = [int(shape.label) for drawing in now.drawings for shape in (*drawing.own, *drawing.strokes)]
    return {
        "version": now.version,
        "classes": [
            {"name": name, "colour": now.colours[target], "count": counts[target], "shapes": shapes.count(target)}
            | {"deleted": now.classes.heirs[target] != target}
            for target, name in enumerate(names)
        ],
        "skipped": int(np.count_nonzero(now.skipped)),
        "map": {"stage": stage, "text": text, "version": map_version},
        "running": running,
        "prepared": embedder.prepared,
        "embedded": int(np.count_nonzero(embedder.ready)),
        "problem": embedder.problem or session.fine_maps.problem,
        "slides": [
            {
                "embedded": int(np.count_nonzero(embedder.ready[span])),
                "labels": int(np.count_nonzero(now.targets[span] != UNLABELLED)),
            }
            for span in session.spans
        ],
    }


def describe_change(session: Session, applied: Applied) -> Json:
    """What a change did and where, so that the page can say and show it."""
    step = session.history.steps[applied.action]
    action, rows = step.action, step.rows if step.action.places else step.rows[:0]
    slides = sorted({*step.layers, *session.owners[rows].tolist()} - {-1})
    box = None
    if slides:
        tiles = session.history.canvases[slides[0]].outline_rows(rows[session.owners[rows] == slides[0]])
        left, top, right, bottom = shapely.total_bounds(tiles if len(tiles) else step.layers[slides[0]].area).tolist()
        box = left, top, right - left, bottom - top
    text = _tell_step(step, session.history.find_names_before(applied.action))
    return {
        "id": applied.sender.id,
        "kind": action.kind,
        "undone": action.undone,
        "text": f"{text} on {listed((session.slide_names[slide] for slide in slides), 3)}" if slides else text,
        "target": action.target,
        "slide": slides[0] if slides else None,
        "box": box,
        "rows": rows[:MAX_NAMED_ROWS].tolist(),
    }


def _tell_step(step: Step, names: tuple[str, ...]) -> str:
    action, patches = step.action, counted(len(step.action.places), "patch")
    name, heir = ("" if target is None else names[target] for target in (action.target, action.heir))
    return {
        "label": f"Labelled {patches} {name}",
        "clear": f"Erased the label of {patches}",
        "skip": f"Skipped {patches}",
        "paint": f"Painted {name}",
        "erase": "Erased labels",
        "add": f"Added the class {name}",
        "rename": f"Renamed {name} to {action.name}",
        "merge": f"Merged {name} into {heir}",
        "delete": f"Deleted the class {name}",
    }[action.kind]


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


def describe_patches(session: Session, rows: Rows, probabilities: Embeddings | None, known: Mask) -> list[Json]:
    """`label` and `likeliest` are targets or None; `slide` is an index or None. The arrays follow `rows`."""
    now, described = session.history.now, []
    for place, (row, patch) in enumerate(zip(rows.tolist(), session.pool.table.iloc[rows].itertuples(), strict=True)):
        shares = probabilities[place] if probabilities is not None and known[place] else None
        described.append(
            {
                "row": row,
                "name": patch.id,
                "slide": int(session.owners[row]) if session.owners[row] >= 0 else None,
                "x": patch.x,
                "y": patch.y,
                "label": int(now.targets[row]) if now.targets[row] != UNLABELLED else None,
                "skipped": bool(now.skipped[row]),
                "likeliest": None if shares is None else int(shares.argmax()),
                "probability": None if shares is None else float(shares.max()),
            }
        )
    return described


def describe_predicted(session: Session, rows: Rows) -> list[Json]:
    """As `describe_patches`, with what the quick fit says of each."""
    ready = session.embedder.ready[rows]
    return describe_patches(session, rows, session.learner.predict(session.history.now, rows), ready)


def describe_unseen(session: Session, rows: Rows) -> list[Json]:
    """As `describe_patches`, with nothing that could sway a label: no prediction, and no file's name."""
    described = describe_patches(session, rows, None, session.embedder.ready[rows])
    for patch, key in zip(described, session.pool.table["key"].iloc[rows], strict=True):
        patch["name"] = f"Image {key[:6]}" if patch["slide"] is None else f"Tile at {patch['x']}, {patch['y']}"
    return described


def describe_accuracy(session: Session) -> Json:
    """The quick fit's estimate, if there is one, and how each slide's labels fared when they were held out."""
    checked = session.learner.check_fit(session.history.now)
    if checked is None or checked.assessment is None:
        return {"estimate": None, "slides": []}
    labelled, estimate = checked.fit.patches, checked.assessment.estimate
    table = labelled.table.assign(right=checked.assessment.probabilities.argmax(1) == labelled.targets)
    slides = table[table["slide"] != ""].groupby("slide")["right"].agg(right="sum", labels="size").reset_index()
    return {"estimate": asdict(estimate) | {"text": str(estimate)}, "slides": slides.to_dict("records")}
