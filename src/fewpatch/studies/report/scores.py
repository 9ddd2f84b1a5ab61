"""From stored cells to scores: a row for each cell, then a row for each method and budget."""

import math
from dataclasses import asdict

import numpy as np
import pandas as pd

from fewpatch.evaluation.metrics import calibration_interval, point_scores, scores
from fewpatch.evaluation.significance import Difference, Sample, holm, paired, welch
from fewpatch.studies.jobs import Cell
from fewpatch.studies.layout import Study
from fewpatch.studies.plan import Statistics
from fewpatch.studies.run_files import Result

CELL = ["method", "labels_per_class", "seed", "fold"]
ARM = CELL[:2]
RUN = CELL[2:]
POOLED = ("accuracy", "balanced_accuracy", "calibration_error")

Finished = list[tuple[Cell, Result]]


def cell_table(finished: Finished) -> pd.DataFrame:
    """results.csv. It holds nothing that depends on when or where a cell ran. `cell` names the stored predictions."""
    rows = []
    for cell, result in finished:
        rows.append(
            dict(zip(CELL, (cell.method, cell.budget, cell.seed, cell.fold), strict=True))
            | point_scores(result.probabilities, result.targets)
            | {
                "labels": int(result.label_counts.sum()),
                "fewest_in_a_class": int(result.label_counts.min()),
                "test_patches": len(result.targets),
                "steps": result.steps,
                "cell": cell.path.stem,
            }
        )
    return pd.DataFrame(rows)


def timing_table(finished: Finished) -> pd.DataFrame:
    rows = [(cell.method, cell.budget, cell.seed, cell.fold, result.seconds) for cell, result in finished]
    return pd.DataFrame(rows, columns=[*CELL, "seconds"])


def summary_table(study: Study, finished: Finished, cells: pd.DataFrame) -> pd.DataFrame:
    """A row for each budget and method that has a finished cell, in the plan's order.

    `mean`, `sd`, `low` and `high` are over runs. `score` and its ends are what curves show: by slide, folds differ in
    size and classes, so there they are the pooled figures.
    """
    settings, rows = study.plan.statistics, []
    arms = {arm: runs for arm, runs in cells.groupby(ARM, sort=False)}  # noqa: C416 - a groupby is no mapping
    shown = [method.name for method in study.plan.chosen]
    for budget in study.budgets:
        for method in shown:
            if (runs := arms.get((method, budget))) is None:
                continue
            sample, against = Sample.of(runs[settings.metric]), _reference(method, shown, settings)
            row = {"method": method, "labels_per_class": budget, "labels": runs["labels"].mean(), **asdict(sample)}
            row["low"], row["high"] = sample.interval()
            row |= _pooled([finished[place] for place in runs.index])
            gap = Difference(math.nan, math.nan, math.nan, math.nan)
            if (reference := arms.get((against, budget))) is not None:
                gap = difference(study, runs, reference)
            row |= {"against": against or "", "difference": gap.mean}
            rows.append(row | {"difference_low": gap.low, "difference_high": gap.high, "p_alone": gap.p})
    table = pd.DataFrame(rows)
    table["p"] = holm(table["p_alone"]) if settings.holm else table["p_alone"]
    pooled = f"pooled_{settings.metric}"
    shown_as = (pooled, f"{pooled}_low", f"{pooled}_high") if study.by_slide else ("mean", "low", "high")
    return table.assign(score=table[shown_as[0]], score_low=table[shown_as[1]], score_high=table[shown_as[2]])


def difference(study: Study, runs: pd.DataFrame, reference: pd.DataFrame) -> Difference:
    """The plan's test between two sets of rows of the cell table. Pairs are the runs that finished in both."""
    settings = study.plan.statistics
    one, other = (side.set_index(RUN)[settings.metric] for side in (runs, reference))
    if settings.test == "welch":
        return welch(Sample.of(one), Sample.of(other))
    return paired((one - other).dropna(), float(np.mean([split.test_to_train for split in study.splits])))


def _reference(method: str, shown: list[str], settings: Statistics) -> str | None:
    if settings.baseline == "previous":
        return shown[shown.index(method) - 1] if method != shown[0] else None
    baseline = settings.baseline if settings.baseline in shown else shown[0]
    return baseline if method != baseline else None


def _pooled(finished: Finished) -> dict[str, float]:
    """Scores of all folds' predictions together, averaged over seeds: a patch tested twice is not two patches."""
    by_seed = []
    for seed in sorted({cell.seed for cell, _ in finished}):
        cells, results = zip(*((cell, result) for cell, result in finished if cell.seed == seed), strict=True)
        tested = cells[0].test.source.patches.take(np.concatenate([cell.test.rows for cell in cells]))
        probabilities = np.concatenate([result.probabilities for result in results])
        targets = np.concatenate([result.targets for result in results])
        found = scores(probabilities, targets, results[0].classes, tested.groups, tested.group_by)
        calibration = calibration_interval(probabilities, targets, tested.groups)
        ends = found.intervals.accuracy, found.intervals.balanced_accuracy, calibration
        by_seed.append([(getattr(found, name), *end) for name, end in zip(POOLED, ends, strict=True)])
    names = [f"pooled_{name}{end}" for name in POOLED for end in ("", "_low", "_high")]
    return dict(zip(names, np.mean(by_seed, axis=0).ravel().tolist(), strict=True))
