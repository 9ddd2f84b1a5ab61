"""Dice, IoU and errors in share, against counting pixels."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from fewpatch.evaluation.segmentation import MapComparison, score_maps

CLASSES = "a", "b", "never outlined"


def draw_slides(count):
    """Each slide's true and mapped class for every pixel."""
    rng = np.random.default_rng(0)
    truths = [rng.choice(2, rng.integers(50, 400), p=rng.dirichlet([4, 4])) for _ in range(count)]
    return [(truth, np.where(rng.random(len(truth)) < 0.3, rng.choice(3, len(truth)), truth)) for truth in truths]


def compare(slides, patients=None):
    compared = []
    for number, (truth, calls) in enumerate(slides):
        overlap = np.array([[np.sum((truth == i) & (calls == j)) for j in range(3)] for i in range(3)], float)
        shares = (overlap.sum(0) / len(truth)).tolist()
        compared.append(MapComparison(f"s{number}", patients[number] if patients else "", overlap, shares))
    return score_maps(compared, CLASSES)


def dice(truth, calls, number):
    return 2 * np.sum((truth == number) & (calls == number)) / (np.sum(truth == number) + np.sum(calls == number))


def test_figures_are_those_of_counting_pixels():
    slides = draw_slides(6)
    scores, (truth, calls) = compare(slides), np.concatenate(slides, axis=1)
    assert [one.name for one in scores.per_class] == ["a", "b"]
    for number, one in enumerate(scores.per_class):
        iou = np.sum((truth == number) & (calls == number)) / np.sum((truth == number) | (calls == number))
        error = np.mean([abs(np.mean(true == number) - np.mean(called == number)) for true, called in slides])
        found = one.dice.value, one.iou.value, one.share_error.value, one.outlined_mm2
        assert found == pytest.approx((dice(truth, calls, number), iou, error, np.sum(truth == number)))
    for name in "dice", "iou", "share_error":
        figure = getattr(scores, name)
        assert figure.value == pytest.approx(np.mean([getattr(one, name).value for one in scores.per_class]))
        assert figure.interval[0] < figure.value < figure.interval[1]
    for row, slide in zip(scores.per_slide, slides, strict=True):
        assert row["dice"] == pytest.approx((dice(*slide, 0) + dice(*slide, 1)) / 2)


@pytest.mark.parametrize(
    ("patients", "units", "unit"),
    [("ppqq", 2, "patient"), ("pppp", 1, "patient"), (["p", "p", "q", ""], 4, "slide")],
)
def test_intervals_resample_patients_where_all_are_known(patients, units, unit):
    scores = compare(draw_slides(4), patients)
    assert (scores.units, scores.unit, scores.dice.interval is None) == (units, unit, units == 1)


def test_a_class_on_one_slide_only_gives_numbers():
    clear, mixed = np.zeros(100, int), np.arange(100) // 50
    scores = compare([(clear, clear), (clear, clear), (mixed, mixed)])
    assert [scores.dice.value, *(slide["dice"] for slide in scores.per_slide)] == [1] * 4
    json.dumps(asdict(scores), allow_nan=False)


def test_a_resample_without_a_class_does_not_score_it_zero():
    clear, mixed = np.zeros(100, int), np.arange(100) // 50
    false_alarm = (np.arange(100) == 0).astype(int)
    scores = compare([(clear, false_alarm), (clear, false_alarm), (mixed, mixed)])
    assert scores.per_class[1].dice.interval[0] == pytest.approx(100 / 102)
