"""The lists of the Patches tab: by label, by prediction, the skipped, and the suspected label errors."""

from typing import Literal

import numpy as np

from fewpatch.patches.patchset import Rows
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.replies import Json
from fewpatch.viewer.replies.patches import describe_patches, describe_predicted
from fewpatch.viewer.session import Session

Filter = Literal["all", "unlabelled", "labelled", "skipped", "predicted", "doubtful"]

NO_PREDICTIONS = "There are no predictions until two classes have a label that is embedded."
NONE_HELD_OUT = "No label can be checked until two classes have labels, and each of them at least two."
NONE_DOUBTED = "Held-out predictions agree with every label that they can check."


def list_patches(session: Session, only: Filter, target: int | None, start: int, count: int) -> Json:
    """One page of a list. A `start` past either end gives the nearest page.

    `predicted` lists those that are surest to be `target` first, and `doubtful` the labels that a fit without them
    finds least likely. In both, a label has no part in its own patch's prediction.
    """
    now, note = session.history.now, ""
    if only not in ("predicted", "doubtful"):
        rows = _filter_labels(now, only, target)
        start = _find_page(start, count, len(rows))
        patches = describe_predicted(session, rows[start : start + count])
        return {"total": len(rows), "start": start, "note": note, "patches": patches}
    probabilities, known = session.learner.predict_held_out(now)
    if probabilities is None:
        return {"total": 0, "start": 0, "note": NO_PREDICTIONS, "patches": []}
    likeliest = probabilities.argmax(1)
    if only == "predicted":
        rows = np.flatnonzero(known & (likeliest == target))
        rows = rows[np.argsort(-probabilities[rows].max(1), kind="stable")]
    else:
        checked = known & now.labelled
        rows = np.flatnonzero(checked & (likeliest != now.targets))
        rows = rows[np.argsort(probabilities[rows, now.targets[rows]], kind="stable")]
        if not len(rows):
            note = NONE_DOUBTED if checked.any() else NONE_HELD_OUT
    start = _find_page(start, count, len(rows))
    page = rows[start : start + count]
    patches = describe_patches(session, page, probabilities[page], known[page])
    return {"total": len(rows), "start": start, "note": note, "patches": patches}


def _filter_labels(now: Snapshot, only: Filter, target: int | None) -> Rows:
    if only == "labelled":
        rows = np.flatnonzero(now.labelled if target is None else now.targets == target)
        return rows[np.argsort(-now.actions[rows], kind="stable")]
    if only == "all":
        return np.arange(len(now.pool))
    return np.flatnonzero(now.skipped if only == "skipped" else ~now.labelled)


def _find_page(start: int, count: int, total: int) -> int:
    return max(start if start < total else (total - 1) // count * count, 0)
