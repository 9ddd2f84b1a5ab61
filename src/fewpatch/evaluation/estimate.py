"""How accurate a new model is likely to be, and its suspected label errors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fewpatch.evaluation.metrics import measure_accuracy
from fewpatch.evaluation.slide_scores import CohortScores
from fewpatch.inference.projection import Embeddings
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.splits import Fold, group_folds, stratified_folds

SUSPECT_BELOW = 0.2
NOT_ESTIMATED = "Accuracy was not estimated. Run `fewpatch evaluate` on slides that training did not use."


@dataclass(frozen=True)
class Estimate:
    """Accuracy on `patches` labelled patches that were held out as `method` says. `caveat` says why it may mislead.

    From labels of slides or patients, the accuracies are of those, and `cohort` adds their AUC and intervals.
    """

    accuracy: float
    balanced_accuracy: float
    patches: int
    method: str
    caveat: str = ""
    cohort: CohortScores | None = None

    def __str__(self) -> str:
        if self.cohort:
            return f"Estimated with 95% intervals, {self.method}:\n{self.cohort}\n{self.caveat}".strip()
        figures = f"{self.accuracy:.1%} (balanced {self.balanced_accuracy:.1%}) on {self.patches:,} patches"
        return f"Estimated accuracy: {figures}, {self.method}. {self.caveat}".strip()

    def with_caveat(self, caveat: str) -> Self:
        return replace(self, caveat=f"{self.caveat} {caveat}".strip())


def estimate_accuracy(scores: Embeddings, patches: PatchSet, method: str) -> Estimate:
    """From the logits or probabilities (patches, classes) that labelled patches had when they were held out."""
    return Estimate(*measure_accuracy(scores.argmax(1), patches.targets), len(patches), method)


@dataclass(frozen=True)
class InnerFolds:
    """Folds within the training labels, with the words for an Estimate made from them."""

    folds: list[Fold]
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
    """The labels that a model trained without them finds least likely, the least likely first.

    A label is not suspected merely because its class was absent from that model's training.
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
    suspect = known & (given < SUSPECT_BELOW) & (table["label"] != table["likelier"])
    return table[suspect].sort_values("prob_label", kind="stable").reset_index(drop=True)
