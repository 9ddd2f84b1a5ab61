"""What a change did, in words and as a place."""

import shapely

from fewpatch.console import counted, listed
from fewpatch.viewer.labels.changes import Applied
from fewpatch.viewer.labels.history import Step
from fewpatch.viewer.replies import Json
from fewpatch.viewer.session import Session

MAX_NAMED_ROWS = 200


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
