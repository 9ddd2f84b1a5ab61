"""A session as the page needs it: JSON values, and bytes where there is one for every tile of a slide."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fewpatch.patches.patchset import UNLABELLED, Rows
from fewpatch.viewer.learner import uncertainty
from fewpatch.viewer.pictures import SURROUNDINGS, TILE_PX
from fewpatch.viewer.session import Session

NO_CLASS = 255

Json = dict[str, Any]


def setup(session: Session) -> Json:
    """What stays the same while the server runs."""
    pool, notes = session.pool, [problem.message for problem in session.pool.problems]
    if session.labels.absent:
        notes.append(f"Labels of patches that are not in this data are kept in the store: {session.labels.absent:,}.")
    slides = [
        {"name": slide.name, "width": slide.width, "height": slide.height, "bounds": slide.bounds, "mpp": slide.mpp}
        | {"first": span.start, "tiles": span.stop - span.start, "extent": int(pool.table["extent"].iat[span.start])}
        for slide, span in zip(session.slides, session.spans, strict=True)
    ]
    return {
        "name": Path(pool.name).absolute().name,
        "project": str(session.project),
        "patches": len(pool),
        "slides": slides,
        "notes": notes,
        "hasModel": bool(session.model and session.model.classes),
        "tilePx": TILE_PX,
        "surroundings": SURROUNDINGS,
    }


def state(session: Session) -> Json:
    """What changes as the user labels and the pool is embedded."""
    now, embedder = session.labels.now, session.embedder
    running = embedder.running  # read first, so that "finished" never comes with stale counts
    counts = np.bincount(now.targets + 1, minlength=len(now.classes) + 1)[1:].tolist()
    return {
        "version": now.version,
        "classes": [
            {"name": name, "colour": colour, "count": count}
            for name, colour, count in zip(now.classes, session.colours.values(), counts, strict=True)
        ],
        "running": running,
        "prepared": embedder.prepared,
        "embedded": int(np.count_nonzero(embedder.ready)),
        "problem": embedder.problem,
        "slides": [
            {
                "embedded": int(np.count_nonzero(embedder.ready[span])),
                "labels": int(np.count_nonzero(now.targets[span] != UNLABELLED)),
            }
            for span in session.spans
        ],
    }


def corners(session: Session, slide: int) -> bytes:
    """Each tile's x and y in level-0 pixels, as little-endian int32."""
    return bytes(session.pool.table[["x", "y"]].iloc[session.spans[slide]].to_numpy("<i4").tobytes())


def overlay(session: Session, slide: int, shown: int | None, from_model: bool) -> bytes:
    """Four planes with a byte for each tile: label, likeliest class, uncertainty, probability of class `shown`."""
    span = session.spans[slide]
    targets, ready = session.labels.now.targets[span], session.embedder.ready[span].copy()
    planes = np.full((4, len(targets)), NO_CLASS, np.uint8)
    planes[0] = np.where(targets == UNLABELLED, NO_CLASS, targets)
    probabilities = session.learner.probabilities(span, from_model)
    if probabilities is not None:
        planes[1] = np.where(ready, probabilities.argmax(1), NO_CLASS)
        planes[2] = np.rint(255 * uncertainty(probabilities))
        known = shown is not None and shown < probabilities.shape[1]
        planes[3] = np.rint(255 * probabilities[:, shown]) if known else 0
    return planes.tobytes()


def patches(session: Session, rows: Rows) -> list[Json]:
    """`label` and `likeliest` are class numbers or None; `slide` is an index or None."""
    ready, targets = session.embedder.ready[rows], session.labels.now.targets
    probabilities = session.learner.probabilities(rows)
    described = []
    for place, (row, patch) in enumerate(zip(rows.tolist(), session.pool.table.iloc[rows].itertuples(), strict=True)):
        shares = probabilities[place] if probabilities is not None and ready[place] else None
        described.append(
            {
                "row": row,
                "name": patch.id,
                "slide": int(session.owners[row]) if session.owners[row] >= 0 else None,
                "x": patch.x,
                "y": patch.y,
                "label": int(targets[row]) if targets[row] != UNLABELLED else None,
                "likeliest": None if shares is None else int(shares.argmax()),
                "probability": None if shares is None else float(shares.max()),
            }
        )
    return described


def accuracy(session: Session) -> Json:
    """The estimate, if there is one, and how each slide's labels fared when they were held out."""
    checked = session.learner.check_fit()
    if checked is None or checked.assessment is None:
        return {"estimate": None, "slides": []}
    labelled = checked.fit.patches
    table = labelled.table.assign(right=checked.assessment.probabilities.argmax(1) == labelled.targets)
    slides = table[table["slide"] != ""].groupby("slide")["right"].agg(right="sum", labels="size").reset_index()
    return {"estimate": asdict(checked.assessment.estimate), "slides": slides.to_dict("records")}
