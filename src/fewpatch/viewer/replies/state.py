"""The session as a whole: what stays the same, what changes, and the accuracy."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from fewpatch.console import listed
from fewpatch.patches.patchset import UNLABELLED
from fewpatch.storage.files import digest
from fewpatch.viewer.labels.changes import MAX_BRUSH_UM
from fewpatch.viewer.pictures import SURROUNDINGS, TILE_PX
from fewpatch.viewer.replies import Json
from fewpatch.viewer.session import Session

LARGEST_USUAL_PATCH_PX = 224
PAINT_ON_PICTURES = "Each picture is one patch. To paint on them, start `view` again with --as-slides."
BRUSH_SQUARES = 3  # the usual brush's width, in squares of the fine map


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
        "hasFineMap": session.screen.fine_tiles > 0,
        "brush": {"leastUm": round(square_um), "defaultUm": round(BRUSH_SQUARES * square_um), "mostUm": MAX_BRUSH_UM},
    }


def _list_notes(session: Session) -> list[str]:
    history, notes = session.history, [problem.message for problem in session.pool.problems]
    deleted = [name for name, target in history.given.items() if history.now.classes.heirs[target] == UNLABELLED]
    hidden = np.count_nonzero(history.find_hidden())
    if not session.slides and not session.pool.classes and session.pool.size_px > LARGEST_USUAL_PATCH_PX:
        notes.insert(0, PAINT_ON_PICTURES)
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
    shapes = [int(shape.label) for drawing in now.drawings for shape in drawing.shapes]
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
                "labels": int(np.count_nonzero(now.labelled[span])),
            }
            for span in session.spans
        ],
    }


def describe_accuracy(session: Session) -> Json:
    """The quick fit's estimate, if there is one, and how each slide's labels fared when they were held out."""
    checked = session.learner.check_fit(session.history.now)
    if checked is None or checked.assessment is None:
        return {"estimate": None, "slides": []}
    labelled, estimate = checked.fit.patches, checked.assessment.estimate
    table = labelled.table.assign(right=checked.assessment.probabilities.argmax(1) == labelled.targets)
    slides = table[table["slide"] != ""].groupby("slide")["right"].agg(right="sum", labels="size").reset_index()
    return {"estimate": asdict(estimate) | {"text": str(estimate)}, "slides": slides.to_dict("records")}
