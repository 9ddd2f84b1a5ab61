import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from fewpatch.evaluation import intervals
from fewpatch.evaluation.metrics import scores

CLASSES = ("a", "b", "c")


def made(count, classes=3, skill=1.5, seed=0):
    rng = np.random.default_rng(seed)
    targets = rng.integers(classes, size=count)
    logits = rng.normal(size=(count, classes)) + np.reshape(skill, (-1, 1)) * np.eye(classes)[targets]
    return special.softmax(logits, 1), targets


def test_every_figure_matches_a_naive_loop():
    probabilities, targets = made(90)
    found, pairs = scores(probabilities, targets, CLASSES), list(zip(targets, probabilities.argmax(1), strict=True))
    assert found.confusion == [[pairs.count((label, call)) for call in range(3)] for label in range(3)]
    assert found.accuracy == pytest.approx(np.mean([label == call for label, call in pairs]))
    for k, one in enumerate(found.per_class):
        assert one.recall == pytest.approx(np.mean([call == k for label, call in pairs if label == k]))
        assert one.precision == pytest.approx(np.mean([label == k for label, call in pairs if call == k]))
        assert one.specificity == pytest.approx(np.mean([call != k for label, call in pairs if label != k]))
        assert one.f1 == pytest.approx(2 / (1 / one.recall + 1 / one.precision))
        wins = [p > q for p in probabilities[targets == k, k] for q in probabilities[targets != k, k]]
        assert one.auc == pytest.approx(np.mean(wins))
    assert found.balanced_accuracy == pytest.approx(np.mean([one.recall for one in found.per_class]))
    assert found.auc == pytest.approx(np.mean([one.auc for one in found.per_class]))
    gaps = [0.0] * 15
    for row, (label, call) in zip(probabilities, pairs, strict=True):
        gaps[int(np.ceil(row.max() * 15)) - 1] += (label == call) - row.max()
    assert found.calibration_error == pytest.approx(sum(map(abs, gaps)) / 90)


@pytest.mark.slow
def test_intervals_match_a_naive_bootstrap_over_slides():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(40), 30)
    probabilities, targets = made(1200, 2, rng.uniform(-1, 4, 40)[groups])
    found, drawn = scores(probabilities, targets, "ab", groups).intervals, []
    for _ in range(600):
        rows = (rng.integers(40, size=(40, 1)) * 30 + np.arange(30)).ravel()
        labels, right = targets[rows], probabilities[rows].argmax(1) == targets[rows]
        balanced = (right[labels == 0].mean() + right[labels == 1].mean()) / 2
        drawn.append([right.mean(), balanced, roc_auc_score(labels, probabilities[rows, 1])])
    naive = np.quantile(drawn, [0.02, 0.98], axis=0).T
    assert np.allclose([found.accuracy, found.balanced_accuracy, found.auc], naive, atol=0.015)
    assert (found.unit, found.units, found.caveat) == ("slide", 40, "")
    assert np.ptp(found.accuracy) > 2.5 * np.ptp(scores(probabilities, targets, "ab").intervals.accuracy)


def test_intervals_over_six_slides_cover_the_truth():
    rng, groups, covered = np.random.default_rng(0), np.repeat(np.arange(6), 100), []
    for _ in range(150):
        right = rng.random(600) < rng.beta(8, 2, 6)[groups]
        low, high = intervals.Bootstrap(groups * 0, 1, groups, "slide").intervals(right, None, {})[0].accuracy
        covered.append(low <= 0.8 <= high)
    assert 0.88 <= np.mean(covered) < 1


def test_many_patches_get_the_textbook_intervals():
    probabilities, targets = made(300_000, 2)
    found = scores(probabilities, targets, "ab")
    half = 1.96 * np.sqrt(found.accuracy * (1 - found.accuracy) / 300_000)
    assert np.allclose(found.intervals.accuracy, [found.accuracy - half, found.accuracy + half], atol=0.15 * half)
    positive, negative = (np.sort(probabilities[targets == k, 1]) for k in (1, 0))
    sides = (positive, negative), (negative, positive)
    delong = sum((np.searchsorted(other, own) / len(other)).var() / len(own) for own, other in sides)
    assert np.ptp(found.intervals.auc) / 2 == pytest.approx(1.96 * np.sqrt(delong), rel=0.15)
    assert (found.intervals.unit, found.intervals.units) == ("patch", 300_000)


@pytest.mark.parametrize(("hits", "trials"), [(0, 5), (7, 20), (20, 20)])
def test_wilson_matches_scipy(hits, trials):
    expected = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    assert intervals.wilson(hits / trials, trials) == pytest.approx(tuple(expected))


def test_a_perfect_score_still_has_an_interval():
    targets = np.arange(30) % 3
    found = scores(np.eye(3)[targets], targets, CLASSES, np.arange(30) // 10, "patient")
    assert (found.accuracy, found.auc, found.calibration_error) == (1, 1, 0)
    assert found.intervals.accuracy == found.intervals.balanced_accuracy == pytest.approx(intervals.wilson(1, 30))
    assert found.intervals.auc == pytest.approx(intervals.wilson(1, 10))
    assert "only 3 patients" in found.intervals.caveat


def test_one_slide_falls_back_to_patches_and_says_so():
    found = scores(*made(50), CLASSES, ["only"] * 50).intervals
    assert found.unit == "patch" and "one slide" in found.caveat
    assert found.accuracy == scores(*made(50), CLASSES).intervals.accuracy


def test_absent_classes_stay_out_of_the_means():
    found = scores(np.eye(3)[[0, 0, 2, 1]], [0, 0, 0, 1], CLASSES)
    assert found.balanced_accuracy == pytest.approx((2 / 3 + 1) / 2)
    absent = found.per_class[2]
    assert (absent.patches, absent.recall, absent.auc, absent.precision) == (0, None, None, 0)
    assert scores(np.eye(3)[[0, 1]], [0, 0], CLASSES).auc is None


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=12), st.booleans())
def test_any_small_set_gives_json_and_intervals_round_the_figures(rows, grouped):
    targets, calls, groups = np.array(rows).T
    found = scores(np.eye(3)[calls] * 0.7 + 0.1, targets, CLASSES, groups if grouped else None)
    json.dumps(asdict(found), allow_nan=False)
    pairs = [
        (getattr(found, name), getattr(found.intervals, name)) for name in ("accuracy", "balanced_accuracy", "auc")
    ]
    for value, interval in pairs + [(one.recall, one.recall_interval) for one in found.per_class]:
        assert (value is None) == (interval is None)
        if interval:
            assert 0 <= interval[0] < interval[1] <= 1 and interval[0] - 1e-9 <= value <= interval[1] + 1e-9
