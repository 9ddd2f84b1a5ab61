"""The splits of a plan, and the labels drawn within them. Neither depends on the method."""

from dataclasses import dataclass, replace

import numpy as np

from fewpatch.patches.patchset import UNLABELLED, Mask, PatchSet, Rows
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
        return int(digest(self.seed, self.fold)[:8], 16)

    def count_labels(self, data: PatchSet) -> Rows:
        """The number of training patches in each class."""
        return np.bincount(data.targets[self.train], minlength=len(data.classes))


def choose_protocol(plan: Plan, data: PatchSet) -> Protocol:
    """By default, patients or slides are kept apart whenever there are two or more."""
    if plan.protocol != "auto":
        return plan.protocol
    if plan.test:
        return "fixed"
    groups = data.labelled().groups
    return "grouped" if groups is not None and groups.max() > 0 else "stratified"


def make_splits(plan: Plan, protocol: Protocol, data: PatchSet, test: PatchSet | None, trainable: Mask) -> list[Split]:
    """A split for each seed and fold. A fold trains on its `trainable` rows alone, and is tested on all."""
    if test is not None:
        train, tested = find_labelled(data), draw_rows(find_labelled(test), plan.max_test, 0)
        return [Split(seed, 0, train, tested, 0) for seed in plan.seeds]
    splits = []
    for seed in plan.seeds:
        if protocol == "leave-one-slide-out":
            folds = leave_one_slide_out(data)
        else:
            folds = (group_folds if protocol == "grouped" else stratified_folds)(data, plan.folds, seed)
        ratio = sum(len(tested) for _, tested in folds) / sum(len(train) for train, _ in folds)
        for fold, (train, tested) in enumerate(folds[: plan.first_folds]):
            split = Split(seed, fold, train[trainable[train]], tested, ratio)
            splits.append(replace(split, test=draw_rows(tested, plan.max_test, split.run_seed)))
    return splits


def choose_budgets(plan: Plan, data: PatchSet, splits: list[Split]) -> tuple[Budget, ...]:
    """The plan's budgets. "auto" halves, again and again, the labels that a training fold has of a typical class."""
    if plan.budgets != "auto":
        return plan.budgets
    typical = int(np.median(np.mean([split.count_labels(data) for split in splits], axis=0)))
    return (*sorted({typical // 2**halvings for halvings in range(1, AUTO_BUDGETS + 1)} - {0}), "all")


def draw_by_class(data: PatchSet, split: Split, budget: Budget) -> Rows:
    """`budget` training patches of each class, or all that a class has. A larger budget holds every smaller one."""
    if budget == "all":
        return split.train
    targets = data.targets[split.train]
    enough = np.bincount(targets)[targets] > budget
    rich = split.train[enough]
    drawn = rich[draw_labels(data.take(rich), budget, split.run_seed)] if len(rich) else rich
    return np.union1d(drawn, split.train[~enough])


def find_labelled(patches: PatchSet) -> Rows:
    """The rows that have a label."""
    return np.flatnonzero(patches.targets != UNLABELLED)


def draw_rows(rows: Rows, most: int | None, seed: int) -> Rows:
    """At `most` so many rows, whatever their class. A larger draw holds every smaller one."""
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most])
