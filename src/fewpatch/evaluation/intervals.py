"""95% intervals from a bootstrap over patients or slides, since patches of one slide are not independent trials.

Every figure is a function of counts. So each group is counted once, and a resample is a weighted sum of those counts:
the cost does not grow with patches times resamples, as that of scipy's bootstrap would.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd
from scipy import special

Interval = tuple[float, float]
Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]

RESAMPLES = 2000
FEW_GROUPS = 10
MAX_BLOCKS = 1000  # more groups are pooled at random into this many, which leaves a sum's variance as it is
_ROC_STEPS = 100  # thresholds taken from each side of a class


@dataclass(frozen=True)
class Intervals:
    """95% intervals from resampling `units` of `unit`: "patient", "slide" or "patch". `caveat` may be empty."""

    accuracy: Interval
    balanced_accuracy: Interval
    auc: Interval | None
    unit: str
    units: int
    caveat: str


class Bootstrap:
    """Resamples of the groups of patches with these labels; of single patches if there are not two groups."""

    def __init__(self, labels: Ints, classes: int, groups: npt.ArrayLike | None, unit: str) -> None:
        members = np.zeros_like(labels) if groups is None else pd.factorize(np.asarray(groups))[0]
        self.groups_with = np.bincount(np.unique(members * classes + labels) % classes, minlength=classes)
        self._labels, self._classes, self._unit = labels, classes, unit
        self._units, self._caveat = int(members.max()) + 1, ""
        if self._units == 1:
            reason = "No slide or patient ids are known" if groups is None else f"All patches come from one {unit}"
            self._caveat = f"{reason}, so the intervals are over patches, and too narrow for new slides."
            members, self._units, self._unit = np.arange(len(labels)), len(labels), "patch"
        elif self._units < FEW_GROUPS:
            self._caveat = f"With only {self._units} {unit}s the intervals are rough, and probably too narrow."
        rng, blocks = np.random.default_rng(0), min(self._units, MAX_BLOCKS)
        self._blocks = (rng.permutation(self._units) % blocks)[members]
        self._weights = draw_resamples(blocks, rng)

    def intervals(
        self, right: Flags, probabilities: Floats, aucs: Mapping[int, float]
    ) -> tuple[Intervals, dict[int, Interval]]:
        """The overall intervals, and that of the recall of each class that occurs. `aucs` are the exact ones."""
        missed, hit = self._counts(self._labels, self._classes, right)
        support = missed + hit
        present = np.flatnonzero(support[0]).tolist()
        recall, sizes = np.ma.divide(hit, support), support[0, present]
        auc = None
        if aucs:
            drawn = np.ma.stack([self._auc(self._labels == k, probabilities[:, k], aucs[k]) for k in aucs]).mean(0)
            auc = percentile_interval(drawn, self._units)
            if math.isclose(*auc):
                auc = _hull(auc, wilson(auc[0], sizes.min()))
        overall = Intervals(
            accuracy=_share_interval(hit.sum(1) / support.sum(1), self._units, len(right)),
            balanced_accuracy=_share_interval(recall.mean(1), self._units, len(sizes) ** 2 / (1 / sizes).sum()),
            auc=auc,
            unit=self._unit,
            units=self._units,
            caveat=self._caveat,
        )
        units = support[0] if self._unit == "patch" else self.groups_with
        return overall, {k: _share_interval(recall[:, k], int(units[k]), support[0, k]) for k in present}

    def sums(self, bins: Ints, size: int, values: Floats | Flags | None = None) -> Floats:
        """Each resample's sum of `values`, or its patches, in each of `size` bins: (1 + resamples, size)."""
        blocks = self._weights.shape[1]
        summed = np.bincount(self._blocks * size + bins, values, minlength=blocks * size)
        return self._weights @ summed.reshape(blocks, size).astype(np.float64)

    def _counts(self, bins: Ints, size: int, flags: Flags) -> tuple[Floats, Floats]:
        """Each resample's patches in each of `size` bins, without the flag and with it."""
        return self.sums(bins, size, ~flags), self.sums(bins, size, flags)

    def _auc(self, positive: Flags, score: Floats, exact: float) -> Floats:
        """Each resample's AUC on a coarsened ROC curve, moved by what the coarsening does to the data's own."""
        sides = np.sort(score[positive]), np.sort(score[~positive])
        edges = np.unique(np.concatenate([side[:: math.ceil(len(side) / _ROC_STEPS)] for side in sides]))
        bins = np.searchsorted(edges, score, "left") + np.searchsorted(edges, score, "right")  # ties keep their own
        negatives, positives = self._counts(bins, 2 * len(edges) + 1, positive)
        wins = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
        drawn: Floats = np.ma.divide(wins, positives.sum(1) * negatives.sum(1))
        return np.clip(drawn + (exact - float(drawn[0])), 0, 1)


def draw_resamples(units: int, rng: np.random.Generator) -> Floats:
    """How often each resample holds each unit: (1 + RESAMPLES, units). Row 0 is the data as it is."""
    draws = rng.integers(units, size=(RESAMPLES, units))
    return np.array([np.ones(units), *(np.bincount(draw, minlength=units) for draw in draws)])


def wilson(share: float, trials: float) -> Interval:
    """Wilson's 95% score interval. Unlike scipy's, it takes an effective number of trials that is not whole."""
    spread = special.ndtri(0.975) ** 2 / trials
    middle, half = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max(float((middle - half) / (1 + spread)), 0.0), min(float((middle + half) / (1 + spread)), 1.0)


def percentile_interval(drawn: Floats, units: int) -> Interval:
    """The percentile interval, reaching further into the tails by Student's t, since few units understate spread."""
    tail = special.ndtr(math.sqrt(units / (units - 1)) * special.stdtrit(units - 1, 0.025)) if units > 1 else 0
    low, high = np.quantile(np.ma.compressed(drawn), [tail, 1 - tail])
    return _hull((float(low), float(high)), (float(drawn[0]), float(drawn[0])))


def _share_interval(drawn: Floats, units: int, trials: float) -> Interval:
    """Never narrower than independent patches would make it: with no mistake, every resample is perfect too."""
    return _hull(percentile_interval(drawn, units), wilson(float(drawn[0]), trials))


def _hull(first: Interval, second: Interval) -> Interval:
    return min(first[0], second[0]), max(first[1], second[1])
