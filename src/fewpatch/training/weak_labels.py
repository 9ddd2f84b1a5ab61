"""Weak labels: the slide, folder or image that each patch comes from."""

from typing import Literal

from fewpatch.errors import InputError
from fewpatch.patches.patchset import PatchSet

LabelBy = Literal["auto", "image", "slide", "folder"]
_COLUMNS = {"slide": "slide", "folder": "label", "image": "source"}


def assign_weak_labels(patches: PatchSet, label_by: LabelBy = "auto") -> tuple[PatchSet, str]:
    """The patches labelled by slide, folder or image, and which it was. "auto" takes the first that gives two."""
    for kind in _COLUMNS if label_by == "auto" else [label_by]:
        column = patches.table[_COLUMNS[kind]]
        if (column != "").all() and column.nunique() > 1:
            # Numbered in order of appearance, so that a run does not depend on where its files lie.
            return patches.relabel([f"{code:09}" for code in column.factorize()[0]]), kind
    raise InputError(
        f"{patches.name}: pre-training tells {kind}s apart, so it needs at least two, and one known for every patch. "
        "Give more, or choose another --label-by."
    )
