import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fewpatch.evaluation.significance import Sample, holm, labels_to_reach, paired, welch
from fewpatch.studies.report.published import load_published


def test_the_second_papers_intervals_and_p_values():
    baseline, pi, plus = (Sample(one.mean, one.sd, 10) for one in load_published("pi").figures[:3])
    intervals = [tuple(round(end, 2) for end in sample.interval()) for sample in (baseline, pi, plus)]
    assert intervals == [(88.81, 89.61), (89.70, 90.18), (90.07, 90.65)]
    assert (round(welch(pi, baseline).p, 4), round(welch(plus, pi).p, 4)) == (0.0031, 0.0230)


@given(st.integers(0, 10_000), st.integers(2, 12), st.integers(2, 12))
def test_welch_and_the_plain_paired_test_are_scipys(seed, runs, other_runs):
    rng = np.random.default_rng(seed)
    one, other = rng.normal(0.8, 0.02, runs), rng.normal(0.78, 0.05, other_runs)
    for ours, theirs in [
        (welch(Sample.of(one), Sample.of(other)), stats.ttest_ind(one, other, equal_var=False)),
        (paired(one - 0.79), stats.ttest_1samp(one - 0.79, 0)),
    ]:
        assert (ours.p, ours.low, ours.high) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


def test_the_correction_for_overlap_is_nadeau_and_bengios():
    differences = [0.02, 0.01, 0.03, -0.01, 0.02, 0.04, 0.0, 0.01, 0.02, 0.03]
    mean = sum(differences) / 10
    variance = sum((one - mean) ** 2 for one in differences) / 9
    t = mean / math.sqrt((1 / 10 + 500 / 4500) * variance)
    assert paired(differences, 500 / 4500).p == pytest.approx(2 * stats.t.sf(t, 9))
    assert paired(differences, 500 / 4500).p > 5 * paired(differences).p


def test_runs_that_cannot_be_tested_give_no_p_value():
    assert math.isnan(paired([]).p) and math.isnan(paired([0.1]).p) and math.isnan(paired([0.0]).p)
    assert math.isnan(paired([0.1, 0.1, 0.1]).p)
    assert paired([0.0, 0.0]).p == welch(Sample.of([1, 1]), Sample.of([1, 1])).p == 1
    assert math.isnan(welch(Sample.of([0.9]), Sample.of([0.5, 0.6])).p)
    assert all(map(math.isnan, Sample.of([0.9]).interval()))


@given(st.lists(st.floats(0, 1) | st.just(math.nan), max_size=8))
def test_holm_against_a_naive_loop(p_values):
    made = sorted(p for p in p_values if not math.isnan(p))
    expected = [
        p if math.isnan(p) else min(1, max((len(made) - rank) * q for rank, q in enumerate(made) if q <= p))
        for p in p_values
    ]
    np.testing.assert_allclose(holm(p_values), expected)


def test_labels_to_reach_interpolates_the_first_crossing_on_a_log_scale():
    labels, scores = [10, 1000, 2000, 4000], [0.6, 0.8, 0.65, 0.9]
    assert labels_to_reach(0.7, labels, scores) == pytest.approx(100)
    assert labels_to_reach(0.5, labels, scores) == 10
    assert labels_to_reach(0.9, labels, scores) == pytest.approx(4000)
    assert math.isnan(labels_to_reach(0.95, labels, scores))
