"""How accurate a new model is likely to be, and which of its labels to doubt."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fewpatch.inference.projection import Embeddings
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.splits import group_folds, stratified_folds

DOUBTED_BELOW = 0.2
NOT_ESTIMATED = "Accuracy was not estimated. Run `fewpatch evaluate` on slides that training did not use."


@dataclass(frozen=True)
class Estimate:
    """Accuracy on `patches` labelled patches that were held out as `method` says. `caveat` says why it may mislead."""

    accuracy: float
    balanced_accuracy: float
    patches: int
    method: str
    caveat: str = ""

    def __str__(self) -> str:
        figures = f"{self.accuracy:.1%} (balanced {self.balanced_accuracy:.1%}) on {self.patches:,} patches"
        return f"Estimated accuracy: {figures}, {self.method}. {self.caveat}".strip()


def estimate_from(probabilities: Embeddings, patches: PatchSet, method: str, caveat: str = "") -> Estimate:
    right = pd.Series(probabilities.argmax(1) == patches.targets)
    return Estimate(
        float(right.mean()), float(right.groupby(patches.targets).mean().mean()), len(right), method, caveat
    )


@dataclass(frozen=True)
class InnerFolds:
    """Folds within the training labels, with the words for an Estimate made from them."""

    folds: list[tuple[Rows, Rows]]
    method: str = ""
    caveat: str = ""


def inner_folds(patches: PatchSet, most: int, seed: int) -> InnerFolds:
    """By patient or slide where most labels' classes occur in more than one; else over patches; else none."""
    groups, unit = patches.groups, patches.group_by
    reason = "No slide or patient ids are known"
    if groups is not None:
        alone = pd.Series(groups).groupby(patches.targets).transform("nunique").to_numpy() == 1
        if most >= 2 and alone.mean() < 0.5:
            count = min(most, int(groups.max()) + 1)
            lonely = ", ".join(sorted(set(patches.table["label"][alone])))
            caveat = f"Labels of {lonely} come from one {unit} only, so they count as mistakes here." if lonely else ""
            return InnerFolds(group_folds(patches, count, seed), f"cross-validated by {unit} in {count} folds", caveat)
        reason = f"Most classes are labelled in one {unit} only"
    count = min(most, int(patches.table.groupby("label")["key"].nunique().min()))
    if count < 2:
        return InnerFolds([])
    caveat = f"{reason}, so this is optimistic: expect less on new slides."
    return InnerFolds(stratified_folds(patches, count, seed), f"cross-validated over patches in {count} folds", caveat)


def find_label_errors(held_out: Embeddings, patches: PatchSet) -> pd.DataFrame:
    """The labels that a model trained without them finds least likely, the most doubtful first.

    A label is not doubted merely because its class was absent from that model's training.
    """
    given = held_out[np.arange(len(patches)), patches.targets]
    known = pd.Series(given).groupby(patches.targets).transform("max").to_numpy() > 0
    table = pd.DataFrame(
        {
            "path": patches.table["id"].to_numpy(),
            "label": patches.table["label"].to_numpy(),
            "prob_label": given,
            "likelier": np.array(patches.classes)[held_out.argmax(1)],
            "prob_likelier": held_out.max(1),
        }
    )
    doubted = known & (given < DOUBTED_BELOW) & (table["label"] != table["likelier"])
    return table[doubted].sort_values("prob_label", kind="stable").reset_index(drop=True)
