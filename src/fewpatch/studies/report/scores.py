"""From stored runs to scores: a row for each run, then a row for each method and budget."""

import math
from dataclasses import asdict

import numpy as np
import pandas as pd

from fewpatch.evaluation.metrics import calibration_interval, point_scores, scores
from fewpatch.evaluation.significance import Difference, Sample, holm, paired, welch
from fewpatch.studies.layout import Finished, Study

POOLED = ("accuracy", "balanced_accuracy", "calibration_error")


def score_runs(finished: Finished) -> pd.DataFrame:
    """results.csv. It holds nothing that depends on when or where a run was done. `cell` names the run's file."""
    return pd.DataFrame(
        {
            **run.to_row(),
            **point_scores(result.probabilities, result.targets),
            "labels": int(result.label_counts.sum()),
            "fewest_in_a_class": int(result.label_counts.min()),
            "test_patches": len(result.targets),
            "steps": result.steps,
            "cell": run.path.stem,
        }
        for run, result in finished
    )


def summarise_runs(study: Study, finished: Finished, results: pd.DataFrame) -> pd.DataFrame:
    """A row for each budget and method that has a finished run, in the plan's order.

    `mean`, `sd`, `low` and `high` are over runs. `score` and its ends are what curves show: by slide, folds differ in
    size and classes, so there they are the pooled figures.
    """
    settings, rows = study.plan.statistics, []
    for budget in study.budgets:
        by_method = dict(list(results[results["labels_per_class"] == budget].groupby("method")))
        for method, against in study.plan.baselines.items():
            if method not in by_method:
                continue
            runs = by_method[method]
            sample = Sample.of(runs[settings.metric])
            row = {"method": method, "labels_per_class": budget, "labels": runs["labels"].mean(), **asdict(sample)}
            row["low"], row["high"] = sample.interval()
            row |= _pool_scores([finished[place] for place in runs.index])
            gap = Difference(math.nan, math.nan, math.nan, math.nan)
            if against in by_method:
                gap = measure_difference(study, runs, by_method[against])
            row |= {"against": against, "difference": gap.mean}
            rows.append(row | {"difference_low": gap.low, "difference_high": gap.high, "p_alone": gap.p})
    table = pd.DataFrame(rows)
    table["p"] = holm(table["p_alone"]) if settings.holm else table["p_alone"]
    pooled = f"pooled_{settings.metric}"
    score, low, high = (pooled, f"{pooled}_low", f"{pooled}_high") if study.by_slide else ("mean", "low", "high")
    return table.assign(score=table[score], score_low=table[low], score_high=table[high])


def measure_difference(study: Study, runs: pd.DataFrame, reference: pd.DataFrame) -> Difference:
    """The plan's test between two sets of rows of results.csv. Pairs are the folds that finished in both."""
    settings = study.plan.statistics
    one, other = (side.set_index(["seed", "fold"])[settings.metric] for side in (runs, reference))
    if settings.test == "welch":
        return welch(Sample.of(one), Sample.of(other))
    return paired((one - other).dropna(), float(np.mean([split.test_to_train for split in study.splits])))


def _pool_scores(finished: Finished) -> dict[str, float]:
    """Scores of all folds' predictions together, averaged over seeds: a patch tested twice is not two patches."""
    by_seed = []
    for seed in sorted({run.split.seed for run, _ in finished}):
        runs, results = zip(*((run, result) for run, result in finished if run.split.seed == seed), strict=True)
        tested = runs[0].test.data.patches.take(np.concatenate([run.test.rows for run in runs]))
        probabilities = np.concatenate([result.probabilities for result in results])
        targets = np.concatenate([result.targets for result in results])
        found = scores(probabilities, targets, results[0].classes, tested.groups, tested.group_by)
        calibration = calibration_interval(probabilities, targets, tested.groups)
        ends = found.intervals.accuracy, found.intervals.balanced_accuracy, calibration
        by_seed.append([(getattr(found, name), *end) for name, end in zip(POOLED, ends, strict=True)])
    names = [f"pooled_{name}{end}" for name in POOLED for end in ("", "_low", "_high")]
    return dict(zip(names, np.mean(by_seed, axis=0).ravel().tolist(), strict=True))
