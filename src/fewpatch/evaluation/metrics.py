"""Scores of predicted probabilities against labels, with intervals that respect slides and patients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from sklearn import metrics

from fewpatch.evaluation.intervals import Bootstrap, Floats, Interval, Intervals, Ints

CALIBRATION_BINS = 15

_EDGES = np.linspace(0, 1, CALIBRATION_BINS + 1)


@dataclass(frozen=True)
class ClassScores:
    """One class against the rest. A figure is None where it has nothing to be counted over.

    `groups` is the number of patients or slides that hold the class, where those are known.
    """

    name: str
    patches: int
    groups: int | None
    recall: float | None
    recall_interval: Interval | None
    precision: float | None
    specificity: float | None
    f1: float | None
    auc: float | None


@dataclass(frozen=True)
class Bin:
    """The patches whose top probability is over `low` and at most `high`."""

    low: float
    high: float
    patches: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Scores:
    """Shares are 0 to 1, and none is NaN. `confusion[label][prediction]` counts patches.

    `balanced_accuracy` and `auc` (one against the rest) are plain means over the classes that occur in the labels.
    `auc` is None if only one does.
    """

    patches: int
    accuracy: float
    balanced_accuracy: float
    auc: float | None
    calibration_error: float
    intervals: Intervals
    per_class: tuple[ClassScores, ...]
    confusion: list[list[int]]
    reliability: tuple[Bin, ...]


def point_scores(probabilities: npt.ArrayLike, targets: npt.ArrayLike) -> dict[str, Any]:
    """`accuracy`, `balanced_accuracy`, `auc` and `calibration_error` as in `Scores`, without the cost of intervals."""
    chances, labels = np.asarray(probabilities, np.float64), np.asarray(targets, np.int64)
    return _score_overall(chances, labels, _measure_aucs(chances, labels))


def _measure_aucs(chances: Floats, labels: Ints) -> dict[int, float]:
    present = np.unique(labels).tolist()
    return {k: float(metrics.roc_auc_score(labels == k, chances[:, k])) for k in present if len(present) > 1}


def _score_overall(chances: Floats, labels: Ints, aucs: dict[int, float]) -> dict[str, Any]:
    accuracy, balanced_accuracy = measure_accuracy(chances.argmax(1), labels)
    bins = reliability(chances.max(1), chances.argmax(1) == labels)
    return {
        "accuracy": accuracy,
        "balanced_accuracy": balanced_accuracy,
        "auc": float(np.mean(list(aucs.values()))) if aucs else None,
        "calibration_error": sum(one.patches * abs(one.accuracy - one.confidence) for one in bins) / len(labels),
    }


def measure_accuracy(predicted: Ints, labels: Ints) -> tuple[float, float]:
    """The accuracy, and the balanced accuracy: the mean recall of the classes that occur in the labels."""
    right = predicted == labels
    return float(right.mean()), float(np.mean([right[labels == k].mean() for k in np.unique(labels)]))


def scores(
    probabilities: npt.ArrayLike,
    targets: npt.ArrayLike,
    classes: Sequence[str],
    groups: npt.ArrayLike | None = None,
    unit: str | None = "slide",
) -> Scores:
    """Score `probabilities` (patches, classes) against `targets`, each an index into `classes`.

    `groups` gives each patch's slide or patient, and `unit` says which of the two. The result is repeatable.
    """
    chances, labels = np.asarray(probabilities, np.float64), np.asarray(targets, np.int64)
    if not len(labels) or chances.shape != (len(labels), len(classes)) or labels.min() < 0:
        raise ValueError("Scores need at least one patch, and for each a label and one probability for every class.")
    indices, predicted = np.arange(len(classes)), chances.argmax(1)
    right = predicted == labels
    confusion = metrics.confusion_matrix(labels, predicted, labels=indices)
    precision, recall, f1, support = metrics.precision_recall_fscore_support(
        labels, predicted, labels=indices, zero_division=np.nan
    )
    aucs = _measure_aucs(chances, labels)
    bootstrap = Bootstrap(labels, len(classes), groups, unit or "group")
    intervals, recall_intervals = bootstrap.intervals(right, chances, aucs)
    others, false_alarms = len(labels) - support, confusion.sum(0) - confusion.diagonal()
    return Scores(
        patches=len(labels),
        **_score_overall(chances, labels, aucs),
        intervals=intervals,
        per_class=tuple(
            ClassScores(
                name=name,
                patches=int(support[k]),
                groups=None if groups is None else int(bootstrap.groups_with[k]),
                recall=_none_if_nan(recall[k]),
                recall_interval=recall_intervals.get(k),
                precision=_none_if_nan(precision[k]),
                specificity=float(1 - false_alarms[k] / others[k]) if others[k] else None,
                f1=_none_if_nan(f1[k]) if support[k] else None,
                auc=aucs.get(k),
            )
            for k, name in enumerate(classes)
        ),
        confusion=confusion.tolist(),
        reliability=reliability(chances.max(1), right),
    )


def reliability(confidence: npt.NDArray[np.float64], right: npt.NDArray[np.bool_]) -> tuple[Bin, ...]:
    """The bins of equal width that hold any patch. scikit-learn's calibration curve leaves out their counts."""
    place = np.searchsorted(_EDGES[1:-1], confidence)
    members = ((k, place == k) for k in np.unique(place))
    return tuple(
        Bin(float(_EDGES[k]), float(_EDGES[k + 1]), int(m.sum()), float(confidence[m].mean()), float(right[m].mean()))
        for k, m in members
    )


def calibration_interval(
    probabilities: npt.ArrayLike, targets: npt.ArrayLike, groups: npt.ArrayLike | None
) -> Interval:
    """The spread of the calibration error over resamples, centred on the error itself, which resampling inflates."""
    chances, labels = np.asarray(probabilities, np.float64), np.asarray(targets, np.int64)
    bootstrap, confidence = Bootstrap(labels, chances.shape[1], groups, "group"), chances.max(1)
    place = np.searchsorted(_EDGES[1:-1], confidence)
    excess = bootstrap.sums(place, CALIBRATION_BINS, confidence - (chances.argmax(1) == labels))
    own, *drawn = np.abs(excess).sum(1) / bootstrap.sums(place, CALIBRATION_BINS).sum(1)
    low, high = own + np.quantile(drawn, [0.025, 0.975]) - np.median(drawn)
    return max(float(low), 0.0), float(high)


def _none_if_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
