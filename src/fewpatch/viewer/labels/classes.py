"""Classes: their names, and what became of those that were merged or deleted."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from fewpatch.errors import InputError
from fewpatch.patches.patchset import UNLABELLED, Rows
from fewpatch.slides.annotations.qupath import fold_class, is_predicted
from fewpatch.viewer.labels.store import Action

MAX_CLASSES = 200  # deleted ones too, since the page gets a class's number as a byte
MAX_NAME_CHARACTERS = 100


@dataclass(frozen=True)
class Classes:
    """A class is known by its target, its place in `names`, which is never reused.

    `heirs` has the class that now holds each one's labels: itself, the one it was merged into, or UNLABELLED.
    """

    names: tuple[str, ...]
    heirs: tuple[int, ...]

    @cached_property
    def living(self) -> list[int]:
        """The targets that were neither merged nor deleted."""
        return [target for target, heir in enumerate(self.heirs) if heir == target]

    def inherit(self, targets: npt.ArrayLike) -> Rows:
        """The present classes of labels that were given as these targets, or as UNLABELLED."""
        return np.asarray(np.array([*self.heirs, UNLABELLED], np.int64)[np.asarray(targets, np.int64)])

    def find(self, name: str) -> int | None:
        """The living class of this name, however it is spelt."""
        return next((target for target in self.living if fold_class(self.names[target]) == fold_class(name)), None)

    def require_distinct(self, before: "Classes") -> None:
        """Refuse a change since `before` that has given two living classes one name."""
        counts, earlier = (Counter(fold_class(one.names[t]) for t in one.living) for one in (self, before))
        for target in self.living:
            folded = fold_class(self.names[target])
            if counts[folded] > max(earlier[folded], 1):
                raise InputError(f"There is already a class named {self.names[target]}. Rename one, or merge them.")


def replay_classes(first_names: Sequence[str], actions: Iterable[Action]) -> Classes:
    """The classes after these actions. InputError if one of them needs a class that is gone by then."""
    names, heirs = list(first_names), list(range(len(first_names)))
    for action in actions:
        if action.target is None:
            continue
        if action.undone:
            if action.kind == "add":
                heirs[action.target] = UNLABELLED
        elif action.kind == "rename":
            names[action.target] = action.name or ""
        elif action.kind in ("merge", "delete"):
            for needed in action.target, action.heir:
                if needed is not None and heirs[needed] != needed:
                    raise InputError(f"The class {names[needed]} was merged or deleted meanwhile. Undo that first.")
            successor = UNLABELLED if action.heir is None else action.heir
            heirs = [successor if heir == action.target else heir for heir in heirs]
    return Classes(tuple(names), tuple(heirs))


def clean_name(name: str) -> str:
    """A class's name as it is kept. InputError if it would not come back from QuPath as a label."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if not fold_class(name) or len(name) > MAX_NAME_CHARACTERS or not name.isprintable():
        raise InputError(f"A class needs a name of 1 to {MAX_NAME_CHARACTERS} printable characters.")
    if name.endswith("*"):
        raise InputError("QuPath ignores classes whose name ends in *. Choose another name.")
    if is_predicted(name):
        raise InputError("This name marks fewpatch's predictions, which are not read as labels. Choose another.")
    return name
