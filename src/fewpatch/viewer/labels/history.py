"""Labels: the data's own, with the user's actions laid over them in order."""

import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.patchset import UNLABELLED, PatchSet, Rows
from fewpatch.slides.slide import Slide
from fewpatch.viewer.label_locations import add_places, find_grid_rows, find_rows, locate_rows
from fewpatch.viewer.label_store import Kind, LabelStore, Place

MAX_CLASSES = 200
MAX_NAME_CHARACTERS = 100
MAX_FITTED_LABELS = 2000  # so that a refit stays quick


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The labels at one moment. `actions` has the id of the action that last set each row, or 0 if none did."""

    pool: PatchSet
    classes: tuple[str, ...]
    targets: Rows
    actions: Rows
    skipped: npt.NDArray[np.bool_]
    version: int = 0

    def patches(self, rows: Rows) -> PatchSet:
        """These labelled rows under their present labels. One stroke of the brush counts as one region."""
        table, actions = self.pool.table.iloc[rows], self.actions[rows]
        regions = np.where(actions > 0, np.char.add("action ", actions.astype(str)), table["region"].to_numpy(str))
        labels = np.array(self.classes, object)[self.targets[rows]]
        return replace(self.pool, table=table.assign(label=labels, region=regions), classes=self.classes)

    @cached_property
    def training(self) -> Rows:
        """The labelled rows to fit on, newest first. Past the limit, classes take turns, and within them the slides'
        regions and strokes, so that a single click is not drowned by a large annotation.
        """
        rows = np.flatnonzero(self.targets != UNLABELLED)
        rows = rows[np.argsort(rows * 2654435761 % 2**32)]  # a shuffle that one more label does not change
        if len(rows) > MAX_FITTED_LABELS:
            origins = self.pool.table[["slide", "region"]].iloc[rows].reset_index(drop=True)
            origins = origins.assign(target=self.targets[rows], action=self.actions[rows])
            turns = origins.groupby(list(origins), sort=False).cumcount().to_numpy()
            rows = rows[np.lexsort((-self.actions[rows], turns))]
            turns = pd.Series(rows).groupby(self.targets[rows]).cumcount().to_numpy()
            rows = rows[np.argsort(turns, kind="stable")[:MAX_FITTED_LABELS]]
        return rows[np.argsort(-self.actions[rows], kind="stable")]


class Labels:
    """`now` changes only after the store has the change. `absent` counts stored labels of patches not in the pool.

    The pool gains a patch for each stored label that is not on its grid: use `now.pool`.
    """

    def __init__(
        self, store: LabelStore, pool: PatchSet, slides: list[Slide], model_classes: Sequence[str] = ()
    ) -> None:
        self._store, self._lock = store, threading.Lock()
        self.given = self._adopt([*model_classes, *pool.classes])
        actions = store.actions()
        last = {place: action.target for action in actions if action.kind != "skip" for place in action.places}
        pool = add_places(pool, slides, [place for place, target in last.items() if target is not None])
        places = list(dict.fromkeys(place for action in actions for place in action.places))
        row_of = dict(zip(places, find_rows(pool, slides, places).tolist(), strict=True))
        self.absent = sum(row_of[place] < 0 for place, target in last.items() if target is not None)
        # A later action names the very place that an earlier one did, and so overrules it at any patch size.
        self._places: dict[int, Place] = {row_of[place]: place for place in last}
        self._own = np.array([*(self.given[name] for name in pool.classes), UNLABELLED])[pool.targets]
        which, rows = find_grid_rows(pool, slides, last)
        said = np.array([UNLABELLED if target is None else target for target in last.values()], np.int64)[which]
        self._own[rows[self._own[rows] != said]] = UNLABELLED  # corrected at another size, on another grid
        self._history = {
            number: (kind, target, np.array([row_of[p] for p in some if row_of[p] >= 0], np.int64))
            for number, kind, target, some in actions
        }
        self.now = self._replay(pool, tuple(store.classes()), 0)

    def _adopt(self, names: Sequence[str]) -> dict[str, int]:
        """The class that each of these names stands for, made if it is new."""
        given, classes = self._store.given_names(), [name.casefold() for name in self._store.classes()]
        new = [name for name in dict.fromkeys(names) if name not in given]
        if len({*classes, *(name.casefold() for name in new)}) > MAX_CLASSES:
            raise InputError(f"The viewer shows at most {MAX_CLASSES} classes. Merge some, or give part of the data.")
        for name in new:
            if name.casefold() not in classes:
                self._store.add_class(name)
                classes.append(name.casefold())
            given[name] = classes.index(name.casefold())
            self._store.add_given_name(name, given[name])
        return given

    def _replay(self, pool: PatchSet, classes: tuple[str, ...], version: int) -> Snapshot:
        state = Snapshot(pool, classes, self._own.copy(), np.zeros_like(self._own), np.zeros(len(pool), bool), version)
        for action, (kind, target, rows) in self._history.items():
            if kind == "skip":
                state.skipped[rows] = True
            else:
                state.targets[rows], state.actions[rows] = UNLABELLED if target is None else target, action
        return state

    def _publish(self, classes: Sequence[str]) -> None:
        self.now = self._replay(self.now.pool, tuple(classes), self.now.version + 1)

    def record(self, kind: Kind, target: int | None, rows: Rows) -> int:
        """Label, clear or skip these rows, and return the id that `undo` takes."""
        with self._lock:
            if target not in (range(len(self.now.classes)) if kind == "label" else [None]):
                raise InputError("There is no such class. Reload the page.")
            own = zip(rows.tolist(), locate_rows(self.now.pool, rows), strict=True)
            action = self._store.record(kind, target, [self._places.get(row, place) for row, place in own])
            self._history[action] = kind, target, rows
            self._publish(self.now.classes)
        return action

    def undo(self, action: int) -> None:
        with self._lock:
            if action in self._history:
                self._store.undo(action)
                del self._history[action]
                self._publish(self.now.classes)

    def name_class(self, name: str, target: int | None = None) -> int:
        """Rename the class `target`, or add a class."""
        name = " ".join(unicodedata.normalize("NFC", name).split())
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable():
            raise InputError(f"A class needs a name of 1 to {MAX_NAME_CHARACTERS} printable characters.")
        if name.endswith("*"):
            raise InputError("QuPath ignores classes whose name ends in *. Choose another name.")
        with self._lock:
            classes = self.now.classes
            same = [old for i, old in enumerate(classes) if i != target and old.casefold() == name.casefold()]
            if same:
                raise InputError(f"There is already a class named {same[0]}. Choose another name.")
            if target is None:
                if len(classes) >= MAX_CLASSES:
                    raise InputError(f"The viewer shows at most {MAX_CLASSES} classes. Rename one that is not used.")
                target = self._store.add_class(name)
            elif target in range(len(classes)):
                self._store.rename_class(target, name)
            else:
                raise InputError("There is no such class. Reload the page.")
            self._publish([*classes[:target], name, *classes[target + 1 :]])
        return target
