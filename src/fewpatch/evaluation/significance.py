"""Intervals and tests over the scores of repeated runs. What too few runs cannot tell is NaN."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy import stats

LEVEL = 0.95


@dataclass(frozen=True)
class Sample:
    """The mean and standard deviation of `runs` scores."""

    mean: float
    sd: float
    runs: int

    @classmethod
    def of(cls, scores: npt.ArrayLike) -> "Sample":
        values = np.asarray(scores, float)
        mean = float(values.mean()) if len(values) else math.nan
        return cls(mean, float(values.std(ddof=1)) if len(values) > 1 else math.nan, len(values))

    def interval(self) -> tuple[float, float]:
        """The papers' t interval for the mean, which takes the runs to be independent."""
        half = _critical(self.runs - 1) * self.sd / math.sqrt(self.runs)
        return self.mean - half, self.mean + half


@dataclass(frozen=True)
class Difference:
    """A difference of means with its interval and two-sided p-value."""

    mean: float
    low: float
    high: float
    p: float


def paired(differences: npt.ArrayLike, test_to_train: float = 0) -> Difference:
    """The t test on differences between runs that share a fold and a seed.

    Folds share training data, so their scores vary less than new studies' would. Nadeau and Bengio (Machine Learning,
    2003) allow for that by adding the ratio of test to training patches to the usual 1/n.
    """
    sample = Sample.of(differences)
    return _tested(sample.mean, sample.sd * math.sqrt(1 / max(sample.runs, 1) + test_to_train), sample.runs - 1)


def welch(scores: Sample, reference: Sample) -> Difference:
    """Welch's test, as in the second paper. It takes all runs to be independent."""
    shares = [(sample.sd**2 / sample.runs, sample.runs - 1) for sample in (scores, reference)]
    variance = sum(share for share, _ in shares)
    freedom = variance**2 / sum(share**2 / degrees for share, degrees in shares) if variance > 0 else 0
    return _tested(scores.mean - reference.mean, math.sqrt(variance), freedom)


def holm(p_values: npt.ArrayLike) -> npt.NDArray[np.float64]:
    """Holm's adjustment for making all these tests. A NaN is no test."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def labels_to_reach(target: float, labels: Sequence[float], scores: Sequence[float]) -> float:
    """Where a curve first reaches `target`, on straight lines over the logarithm of the ascending `labels`.

    It is the first count if that already reaches it, and NaN if none does.
    """
    first = next((place for place, score in enumerate(scores) if score >= target), None)
    if first is None:
        return math.nan
    if first == 0:
        return labels[0]
    between = slice(first - 1, first + 1)
    return math.exp(np.interp(target, scores[between], np.log(labels[between])))


def _tested(mean: float, error: float, freedom: float) -> Difference:
    if not error > 1e-12:  # runs that all differ by the same amount say nothing of how much they could vary
        return Difference(mean, math.nan, math.nan, 1.0 if mean == 0 and not math.isnan(error) else math.nan)
    half = _critical(freedom) * error
    return Difference(mean, mean - half, mean + half, float(2 * stats.t.sf(abs(mean) / error, freedom)))


def _critical(freedom: float) -> float:
    return float(stats.t.ppf((1 + LEVEL) / 2, freedom))
