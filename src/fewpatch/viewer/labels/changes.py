"""The changes that a page asks for. Each is applied once, however often it is sent."""

import threading
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from fewpatch.errors import InputError
from fewpatch.patches.patchset import UNLABELLED, Rows
from fewpatch.settings import Settings
from fewpatch.slides.annotations.shapes import MAX_COORDINATE_PX
from fewpatch.storage.files import repair_name
from fewpatch.viewer.labels.classes import MAX_CLASSES, clean_name
from fewpatch.viewer.labels.drawing import NOTHING, round_shape
from fewpatch.viewer.labels.history import History
from fewpatch.viewer.labels.store import Action, LabelStore, Sender, Stroke

MAX_ROWS = 100_000  # in one change
MAX_PATH_POINTS = 10_000
MAX_BRUSH_UM = 10_000

Id = Annotated[str, Field(min_length=1, max_length=64)]
Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE_PX, lt=MAX_COORDINATE_PX)]


class _Change(Settings):
    """The page makes the `id`, and sends the same one again if it got no reply. `tab` names the browser's tab."""

    id: Id
    tab: Id


class PatchChange(_Change):
    """A change to whole patches. Only `label` has a `target`."""

    kind: Literal["label", "clear", "skip"]
    rows: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=MAX_ROWS)]
    target: NonNegativeInt | None = None


class StrokeChange(_Change):
    """A round brush of diameter `width_um` along a `path` of (x, y) in level-0 pixels. Only `paint` has a `target`."""

    kind: Literal["paint", "erase"]
    slide: NonNegativeInt
    path: Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=1, max_length=MAX_PATH_POINTS)]
    width_um: Annotated[float, Field(gt=0, le=MAX_BRUSH_UM, alias="widthUm")]
    target: NonNegativeInt | None = None


class ClassChange(_Change):
    """A change to the class `target`. `add` has none."""

    kind: Literal["add", "rename", "merge", "delete"]
    target: NonNegativeInt | None = None
    name: str = ""
    into: NonNegativeInt | None = None


class Reversal(_Change):
    """Undoing or redoing the change whose id is `of`."""

    kind: Literal["undo", "redo"]
    of: Id


Change = Annotated[PatchChange | StrokeChange | ClassChange | Reversal, Field(discriminator="kind")]


class Applied(NamedTuple):
    """The change from this `sender` became the `action` of the history."""

    sender: Sender
    action: int


class Changes:
    """Applies changes one at a time. The store keeps their ids, so a repeat is known after a restart too."""

    def __init__(self, history: History, store: LabelStore) -> None:
        self._history, self._lock = history, threading.Lock()
        self._answers: dict[str, Applied | None] = {}
        makers: dict[int, Applied] = {}
        for sender, action in store.read_changes():
            self._answers[sender.id] = makers.setdefault(action, Applied(sender, action))

    def apply(self, change: Change) -> Applied | None:
        """What the change made, undid or redid, or None if there was nothing to do."""
        with self._lock:
            if change.id not in self._answers:
                self._answers[change.id] = self._reverse(change) if isinstance(change, Reversal) else self._make(change)
            return self._answers[change.id]

    def _reverse(self, change: Reversal) -> Applied | None:
        applied = self._answers.get(change.of)
        if applied:
            if applied.sender.tab != change.tab:
                raise InputError(f"That change was made in another tab. {change.kind.capitalize()} it there.")
            self._history.set_undone(applied.action, change.kind == "undo", Sender(change.id, change.tab))
        return applied

    def _make(self, change: PatchChange | StrokeChange | ClassChange) -> Applied | None:
        if (change.target is None) != (change.kind in ("clear", "skip", "erase", "add")):
            raise InputError("This change cannot be used as it is. Reload the page.")
        rows, sender = np.zeros(0, np.int64), Sender(change.id, change.tab)
        if isinstance(change, PatchChange):
            rows = self._choose_rows(change)
            places = self._history.locate(rows, clearing=change.kind == "clear")
            action = Action(change.kind, self._find_heir(change.target), places=places) if places else None
        elif isinstance(change, StrokeChange):
            action = self._draw(change)
        else:
            action = self._change_class(change)
        return Applied(sender, self._history.record(action, rows, sender)) if action else None

    def _find_heir(self, target: int | None) -> int | None:
        """A change may have waited in a queue while its class was merged into another."""
        if target is None:
            return None
        classes = self._history.now.classes
        if target >= len(classes.names):
            raise InputError("There is no such class. Reload the page.")
        if classes.heirs[target] == UNLABELLED:
            raise InputError(f"The class {classes.names[target]} was deleted. Choose another.")
        return classes.heirs[target]

    def _choose_rows(self, change: PatchChange) -> Rows:
        targets = self._history.now.targets
        if max(change.rows) >= len(targets):
            raise InputError("There is no such patch. Reload the page.")
        rows = np.unique(change.rows)
        return rows[targets[rows] != UNLABELLED] if change.kind == "clear" else rows

    def _draw(self, change: StrokeChange) -> Action | None:
        history, now = self._history, self._history.now
        if change.slide >= len(history.canvases):
            raise InputError("There is no such slide. Reload the page.")
        canvas, drawing = history.canvases[change.slide], now.drawings[change.slide]
        area, hides = canvas.trace_stroke(change.path, change.width_um), NOTHING
        if not area.area:
            return None
        if change.kind == "erase":
            meets_shape = any(area.intersects(shape.geometry) for shape in drawing.shapes)
            if not meets_shape and not now.whole[canvas.find_rows(area)].any():
                return None
            hides = round_shape(history.find_own(change.slide, area))
        stroke = Stroke(canvas.slide.key, repair_name(canvas.slide.path.name), area, hides)
        return Action(change.kind, self._find_heir(change.target), stroke=stroke)

    def _change_class(self, change: ClassChange) -> Action | None:
        classes = self._history.now.classes
        if change.target is None:
            if len(classes.names) >= MAX_CLASSES:
                raise InputError(f"A project holds at most {MAX_CLASSES} classes. Rename one that is not used.")
            return Action("add", len(classes.names), clean_name(change.name))
        if self._find_heir(change.target) != change.target:
            raise InputError(f"The class {classes.names[change.target]} was merged into another meanwhile.")
        if change.kind == "rename":
            name = clean_name(change.name)
            return None if name == classes.names[change.target] else Action("rename", change.target, name)
        heir = self._find_heir(change.into) if change.kind == "merge" else None
        if change.kind == "merge" and heir in (None, change.target):
            raise InputError("Choose another class to merge it into.")
        return Action(change.kind, change.target, heir=heir)
