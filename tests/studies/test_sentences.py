"""Tables and sentences from made-up scores whose answers are known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fewpatch.evaluation.metrics import calibration_interval
from fewpatch.evaluation.significance import Sample, holm, paired, welch
from fewpatch.studies.plan import Plan
from fewpatch.studies.report import scores as results
from fewpatch.studies.report.sentences import judge_more_labels

NOISE = np.random.default_rng(0).normal(0, 1, (4, 10))


@pytest.fixture
def summarised(monkeypatch):
    monkeypatch.setattr(results, "_pool_scores", lambda finished: {})

    def summarise(accuracies, **statistics):
        rows = [
            {"method": method, "labels_per_class": budget, "seed": 0, "fold": fold, "accuracy": score}
            for (method, budget), scores in accuracies.items()
            for fold, score in enumerate(scores)
            if not np.isnan(score)
        ]
        runs = pd.DataFrame(rows).assign(labels=lambda table: 2 * table["labels_per_class"])
        plan = Plan(data="d", methods=[{"name": name} for name in runs["method"].unique()], statistics=statistics)
        splits, budgets = [SimpleNamespace(test_to_train=1 / 9)], runs["labels_per_class"].unique()
        study = SimpleNamespace(plan=plan, budgets=budgets, splits=splits, by_slide=False, metric_name="accuracy")
        return study, runs, results.summarise_runs(study, rows, runs)

    return summarise


def test_which_methods_are_tested_against_which_and_how(summarised):
    a, b, c = 0.8 + 0.01 * NOISE[:3] + [[0], [0.01], [0.03]]
    scores = {("a", 5): a, ("b", 5): b, ("c", 5): c}
    default = summarised(scores)[2]
    assert default["against"].tolist() == ["", "a", "a"]
    np.testing.assert_allclose(default["p"], holm([np.nan, paired(b - a, 1 / 9).p, paired(c - a, 1 / 9).p]))
    papers = summarised(scores, baseline="previous", test="welch", holm=False)[2]
    assert papers["against"].tolist() == ["", "a", "b"]
    assert papers["p"][2] == pytest.approx(welch(Sample.of(c), Sample.of(b)).p)
    assert summarised(scores, baseline="c")[2]["difference"][0] == pytest.approx(np.mean(a - c))


def test_a_missing_run_breaks_only_its_own_pair(summarised):
    a, b = 0.8 + 0.01 * NOISE[:2]
    table = summarised({("a", 5): a, ("b", 5): [np.nan, *b[1:]]})[2]
    assert table["runs"].tolist() == [10, 9]
    assert table["p"][1] == pytest.approx(paired((b - a)[1:], 1 / 9).p)


@pytest.mark.parametrize(
    ("gain", "noise", "verdict"),
    [
        (0.04, 0.01, "More labels will probably help:"),
        (0.005, 0.001, "More labels from these slides will probably help little"),
        (0.0, 0.003, "More labels from these slides will probably help little"),
        (0.01, 0.05, "These runs cannot tell"),
        (0.0, 0.0, "More labels made no difference"),
    ],
)
def test_the_answer_follows_the_last_step_of_the_curve(summarised, gain, noise, verdict):
    before = 0.8 + 0.02 * NOISE[0]
    answer = judge_more_labels(
        *summarised({("a", 5): before - 0.2, ("a", 10): before, ("a", 20): before + gain + noise * NOISE[1]})
    )
    assert answer.startswith(verdict) and "from 20 to 40 labels" in answer


def test_one_budget_answers_nothing(summarised):
    assert judge_more_labels(*summarised({("a", 5): 0.8 + 0.01 * NOISE[0]})) is None


def test_the_calibration_interval_is_wider_over_slides_that_differ():
    rng = np.random.default_rng(0)
    slides = np.repeat(np.arange(10), 200)
    wrong = rng.random(2000) < np.linspace(0.15, 0.55, 10)[slides]
    probabilities, error = np.tile(np.float32([0.9, 0.1]), (2000, 1)), wrong.mean() - 0.1
    low, high = calibration_interval(probabilities, wrong.astype(int), None)
    assert (low, high) == pytest.approx(error + np.array([-1.96, 1.96]) * wrong.std() / 2000**0.5, abs=0.004)
    wider = calibration_interval(probabilities, wrong.astype(int), slides)
    assert wider[0] < low - 0.03 and wider[1] > high + 0.03
