"""Cross-validation while labels are still few: which can be held out, and whether that is enough to calibrate on."""

import numpy as np

from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import InnerFolds, inner_folds
from fewpatch.patches.patchset import Mask, PatchSet
from fewpatch.patches.splits import Fold
from fewpatch.training.recipe import ProbeSettings

MIN_CALIBRATING_LABELS = 20  # with fewer, one label that is missed when held out would make the whole map unsure


def make_folds(patches: PatchSet, settings: ProbeSettings) -> InnerFolds:
    """The folds that `train` would make, or none while the few labels so far are copies of each other."""
    try:
        return inner_folds(patches, settings.estimate_folds, 0)
    except InputError:
        return InnerFolds([])


def find_testable(patches: PatchSet, folds: list[Fold]) -> Mask:
    """Which labels are held out from a fit that knows their class and another."""
    testable = np.zeros(len(patches), bool)
    for train, test in folds:
        known = np.unique(patches.targets[train])
        testable[test] = np.isin(patches.targets[test], known) & (len(known) > 1)
    return testable


def can_calibrate(testable: Mask) -> bool:
    """Whether enough labels can be held out to tell how sure a fit should be."""
    return bool(testable.sum() >= MIN_CALIBRATING_LABELS)
