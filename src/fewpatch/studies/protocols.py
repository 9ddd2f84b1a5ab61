"""The splits of a plan, and the labels drawn within them. Neither depends on the method."""

from dataclasses import dataclass

import numpy as np

from fewpatch.patches.patchset import UNLABELLED, PatchSet, Rows
from fewpatch.patches.splits import draw_labels, group_folds, leave_one_slide_out, stratified_folds
from fewpatch.storage.files import digest
from fewpatch.studies.plan import Budget, Plan, Protocol

AUTO_BUDGETS = 4  # each half of the next, below all labels


@dataclass(frozen=True, eq=False)
class Split:
    """Positions in the data; in a fixed split, `test` holds positions in the test data.

    `test_to_train` is the ratio of the two sides before any cap, or 0 where the test data is apart and always the same.
    """

    seed: int
    fold: int
    train: Rows
    test: Rows
    test_to_train: float

    @property
    def run_seed(self) -> int:
        """The seed of this fold's label draws and training."""
        return _derived(self.seed, self.fold)


def protocol_of(plan: Plan, data: PatchSet) -> Protocol:
    """By default, patients or slides are kept apart whenever there are two or more."""
    if plan.protocol != "auto":
        return plan.protocol
    groups = data.labelled().groups
    return "fixed" if plan.test else "grouped" if groups is not None and groups.max() > 0 else "stratified"


def splits_of(plan: Plan, protocol: Protocol, data: PatchSet, test: PatchSet | None) -> list[Split]:
    if test is not None:
        train, tested = (np.flatnonzero(patches.targets != UNLABELLED) for patches in (data, test))
        return [Split(seed, 0, train, _capped(tested, plan.max_test, 0), 0) for seed in plan.seeds]
    splits = []
    for seed in plan.seeds:
        if protocol == "leave-one-slide-out":
            folds = leave_one_slide_out(data)
        else:
            folds = (group_folds if protocol == "grouped" else stratified_folds)(data, plan.folds, seed)
        ratio = sum(len(tested) for _, tested in folds) / sum(len(train) for train, _ in folds)
        for fold, (train, tested) in enumerate(folds[: plan.first_folds]):
            splits.append(Split(seed, fold, train, _capped(tested, plan.max_test, _derived(seed, fold)), ratio))
    return splits


def budgets_of(plan: Plan, data: PatchSet, splits: list[Split]) -> tuple[Budget, ...]:
    """The plan's budgets. "auto" halves, again and again, the labels that a training fold has of a typical class."""
    if plan.budgets != "auto":
        return plan.budgets
    counts = [np.bincount(data.targets[split.train], minlength=len(data.classes)) for split in splits]
    typical = int(np.median(np.mean(counts, axis=0)))
    return (*sorted({typical >> halvings for halvings in range(1, AUTO_BUDGETS + 1)} - {0}), "all")


def drawn_by_class(data: PatchSet, split: Split, budget: Budget) -> Rows:
    """`budget` training patches of each class, or all that a class has. A larger budget holds every smaller one."""
    if budget == "all":
        return split.train
    targets = data.targets[split.train]
    enough = np.bincount(targets)[targets] > budget
    rich = split.train[enough]
    drawn = rich[draw_labels(data.take(rich), budget, split.run_seed)] if len(rich) else rich
    return np.union1d(drawn, split.train[~enough])


def drawn_blind(split: Split, count: int) -> Rows:
    """`count` training patches, whatever their class. A larger count holds every smaller one."""
    return _capped(split.train, count, split.run_seed)


def _capped(rows: Rows, most: int | None, seed: int) -> Rows:
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most])


def _derived(seed: int, fold: int) -> int:
    return int(digest(seed, fold)[:8], 16)
