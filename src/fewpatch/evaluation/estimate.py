"""How accurate a new model is likely to be, and its suspected label errors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fewpatch.evaluation.intervals import Floats, Interval, wilson
from fewpatch.evaluation.slide_scores import CohortScores
from fewpatch.inference.projection import Embeddings
from fewpatch.patches.patchset import Mask, PatchSet, Rows
from fewpatch.patches.splits import Fold, group_folds, stratified_folds

SUSPECT_BELOW = 0.2
# These three were fitted to draws of 3 to 30 slides from three cohorts: see docs/methods.md.
USUAL_KEPT_SHARE = 0.8  # of a class's labels, in one of five even folds
UNTESTED_RECALL = 0.5  # of a class that lies on one slide, as a share of the others' mean recall
SLIDE_CORRELATION = 0.75  # between two patches of one class and slide, in being called rightly
NOT_ESTIMATED = "Accuracy was not estimated. Run `fewpatch evaluate` on slides that training did not use."


@dataclass(frozen=True)
class Estimate:
    """Accuracy on `patches` labelled patches that were held out as `method` says. `caveat` says why it may mislead.

    The intervals are at 95%. If the folds had to share slides, the accuracies are only an upper bound, and the
    intervals reach down to chance. From labels of slides or patients, the accuracies are of those, and `cohort` has
    their AUC and intervals.
    """

    accuracy: float
    balanced_accuracy: float
    patches: int
    method: str
    caveat: str = ""
    cohort: CohortScores | None = None
    interval: Interval = (0, 1)
    balanced_interval: Interval = (0, 1)
    is_upper_bound: bool = False

    def __str__(self) -> str:
        if self.cohort:
            return f"Estimated with 95% intervals, {self.method}:\n{self.cohort}\n{self.caveat}".strip()
        plain, balanced = (f"{low:.0%} to {high:.0%}" for low, high in (self.interval, self.balanced_interval))
        figures = f"{self.accuracy:.0%} (95% interval {plain}), balanced {self.balanced_accuracy:.0%} ({balanced}),"
        if self.is_upper_bound:
            figures = f"anywhere from {plain},"
        return f"Estimated accuracy: {figures} from {self.patches:,} patches, {self.method}. {self.caveat}".strip()

    def with_caveat(self, caveat: str) -> Self:
        return replace(self, caveat=f"{self.caveat} {caveat}".strip())


@dataclass(frozen=True)
class InnerFolds:
    """Folds within the training labels, with the words for an Estimate made from them.

    They `share_slides` if slides or patients are known, but too few to be held out.
    """

    folds: list[Fold]
    method: str = ""
    caveat: str = ""
    share_slides: bool = False


def inner_folds(patches: PatchSet, most: int, seed: int) -> InnerFolds:
    """By patient or slide where most labels' classes occur in more than one; else over patches; else none."""
    groups, unit = patches.groups, patches.group_by
    reason = "No slide or patient ids are known"
    if groups is not None:
        alone = pd.Series(groups).groupby(patches.targets).transform("nunique").to_numpy() == 1
        if most >= 2 and alone.mean() < 0.5:
            count = min(most, int(groups.max()) + 1)
            lonely = ", ".join(sorted(set(patches.table["label"][alone])))
            caveat = (
                f"Labels of {lonely} come from one {unit} only and cannot be tested, so they are taken to be found "
                f"half as often as the others. Label them in another {unit}."
            )
            method = f"cross-validated by {unit} in {count} folds"
            return InnerFolds(group_folds(patches, count, seed), method, caveat if lonely else "")
        reason = f"Most classes are labelled in one {unit} only"
    count = min(most, int(patches.table.groupby("label")["key"].nunique().min()))
    if count < 2:
        return InnerFolds([])
    caveat = f"{reason}, so this is optimistic: expect less on new slides."
    if groups is not None:
        caveat = f"{reason}, so the folds are optimistic. For a figure, label each class in a second {unit}."
    method = f"cross-validated over patches in {count} folds"
    return InnerFolds(stratified_folds(patches, count, seed), method, caveat, share_slides=groups is not None)


def estimate_from_folds(scores: Embeddings, patches: PatchSet, inner: InnerFolds) -> Estimate:
    """From the logits or probabilities (patches, classes) that the patches had when their fold was held out."""
    targets, kept = patches.targets, np.zeros(len(patches))
    counts = np.bincount(targets)
    for train, test in inner.folds:
        kept[test] = np.bincount(targets[train], minlength=len(counts))[targets[test]] / counts[targets[test]]
    estimate = estimate_accuracy(scores, patches, inner.method, kept).with_caveat(inner.caveat)
    if not inner.share_slides:
        return estimate
    chance = 1 / np.count_nonzero(counts)
    plain, balanced = ((min(chance, low), high) for low, high in (estimate.interval, estimate.balanced_interval))
    return replace(estimate, interval=plain, balanced_interval=balanced, is_upper_bound=True)


def estimate_accuracy(scores: Embeddings, patches: PatchSet, method: str, kept: Floats | None = None) -> Estimate:
    """From the logits or probabilities (patches, classes) that labelled patches had when they were held out.

    `kept` is, for each patch, the share of its class's labels that the model which scored it had learned from.
    """
    is_right, kept = scores.argmax(1) == patches.targets, np.ones(len(patches)) if kept is None else kept
    groups = np.arange(len(patches)) if patches.groups is None else patches.groups
    members = list(patches.table.groupby("label").indices.values())
    recalls, trials = np.array([_estimate_recall(is_right[rows], kept[rows], groups[rows]) for rows in members]).T
    untested = np.isnan(recalls)
    recalls[untested] = 0 if untested.all() else UNTESTED_RECALL * recalls[~untested].mean()

    def average(weights: Floats) -> tuple[float, Interval]:
        shares = weights / weights.sum()
        mean = min(float(shares @ recalls), 1)
        return mean, wilson(mean, 1 / (shares**2 / trials).sum())

    accuracy, interval = average(np.array([len(rows) for rows in members], float))
    balanced, balanced_interval = average(np.ones(len(members)))
    return Estimate(accuracy, balanced, len(patches), method, interval=interval, balanced_interval=balanced_interval)


def _estimate_recall(is_right: Mask, kept: Floats, groups: Rows) -> tuple[float, float]:
    """One class's recall, or NaN if no fold had learned it, and how many independent trials that is worth.

    A fold that lost most of the class says little about the final model, and errs more than that will: errors fall
    about as the root of the number of labels. The trials are Kish's effective sample size for clusters.
    """
    if not kept.any():
        return np.nan, 1
    weights = kept / kept.sum()
    error = weights @ ~is_right * min(weights @ kept / USUAL_KEPT_SHARE, 1) ** 0.5
    by_slide, by_patch = (np.bincount(groups, weights) ** 2).sum(), (weights**2).sum()
    return 1 - error, 1 / (SLIDE_CORRELATION * by_slide + (1 - SLIDE_CORRELATION) * by_patch)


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
