from dataclasses import replace

import numpy as np
import pytest
import tiny

from fewpatch.commands.load import load
from fewpatch.evaluation.estimate import estimate_accuracy, estimate_from_folds, inner_folds
from fewpatch.evaluation.intervals import wilson


@pytest.fixture(scope="module")
def label(tmp_path_factory):
    """The function that gives generated patches these labels and slides, a letter each."""
    patches = load(tiny.write_patches(tmp_path_factory.mktemp("estimate") / "data", per_class=20, side=8)[0])

    def relabel(labels, slides):
        some = patches.take(np.arange(len(labels))).relabel(list(labels))
        return replace(some, table=some.table.assign(slide=list(slides)))

    return relabel


def call(patches, wrong=()):
    calls = patches.targets.copy()
    calls[list(wrong)] = (calls[list(wrong)] + 1) % len(patches.classes)
    return np.eye(len(patches.classes), dtype=np.float32)[calls]


def estimate(patches, wrong=()):
    return estimate_from_folds(call(patches, wrong), patches, inner_folds(patches, 5, 0))


def test_even_folds_give_the_plain_shares(label):
    found = estimate(label("aaab" * 5, "11112222333344445555"), wrong=[0, 1, 4, 3, 7])
    assert (found.accuracy, found.balanced_accuracy) == pytest.approx((15 / 20, (12 / 15 + 3 / 5) / 2))
    trials = 1 / (0.75 / 5 + 0.25 / 15), 5
    assert found.balanced_interval == pytest.approx(wilson(0.7, 4 / (1 / trials[0] + 1 / trials[1])))
    assert "75% (95% interval" in str(found) and not found.caveat


def test_a_fold_that_lost_most_of_a_class_counts_little(label):
    found = estimate(label("a" * 10 + "b" * 6, "1111111112" + "112233"), wrong=range(9))
    weights = [0.1] * 9 + [0.9]
    error = sum(weights[:9]) / sum(weights) * (sum(weight**2 for weight in weights) / sum(weights) / 0.8) ** 0.5
    assert found.balanced_accuracy == pytest.approx((1 - error + 1) / 2)


def test_a_class_on_one_slide_is_neither_all_wrong_nor_passed_over(label):
    patches = label("aaabbbcc", "12312311")
    found = estimate(patches, wrong=[6, 7])
    assert found.balanced_accuracy == pytest.approx(2.5 / 3) and "Labels of c come from one slide" in found.caveat


def test_slides_that_cannot_be_held_out_give_a_range_from_chance(label):
    found = estimate(label("aaaabbbb", "11112222"))
    assert found.is_upper_bound and found.interval[0] <= 0.5
    assert "anywhere from" in str(found) and "balanced" not in str(found)


def test_more_slides_narrow_the_interval_more_than_more_patches(label):
    def width(labels, slides):
        patches = label(labels, slides)
        return np.ptp(estimate_accuracy(call(patches, range(0, len(labels), 3)), patches, "").interval)

    few = width("ab" * 6, "11" * 3 + "22" * 3)
    assert width("ab" * 6, "112233445566") < 0.8 * few < width("ab" * 30, "1" * 30 + "2" * 30) < few
