"""Run one plan on five cohorts, each time testing on patients, slides or hospitals that training never saw.

    python benchmarks/cohorts.py DATA OUT [--plan PLAN] [--set KEY=VALUE ...]

DATA holds `crc.csv`, `ebhi.csv`, `gleason.csv` and `pcam`. OUT keeps every run, so a stopped command resumes. To choose
a default, add a method to a copy of the plan and give `--tune`: seeds then start at 100, and PCam is scored on `valid`.
Keep a change only if it wins on the mean and loses badly nowhere.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import fewpatch
from fewpatch.cli.options import parse_assignments

PLAN = Path(__file__).with_name("plans") / "cohorts.toml"
COHORTS = "CRC", "EBHI", "Gleason", "Hospitals", "PCam"
ENDS = ["score", "score_low", "score_high"]


def split_hospitals(data: Path, out: Path) -> list[dict]:
    """Each hospital against the other, in the two grades that both have."""
    table = pd.read_csv(data / "gleason.csv").query("label != 'benign_or_stroma'")
    table["path"] = [data / name for name in table["path"]]
    paths = []
    for site, rows in table.groupby("site"):
        paths.append(out / f"{site}.csv")
        rows.to_csv(paths[-1], index=False)
    return [{"data": train, "test": test} for train, test in (paths, paths[::-1])]


def list_sides(cohort: str, data: Path, out: Path, tune: bool) -> list[dict]:
    """A cohort's arguments of `compare`. Where there are several sets, their scores are averaged."""
    if cohort == "Hospitals":
        return split_hospitals(data, out)
    if cohort == "PCam":
        return [{"data": data / "pcam" / "train", "test": data / "pcam" / ("valid" if tune else "test"), "mpp": 0.97}]
    return [{"data": data / f"{cohort.lower()}.csv", "mpp": {"CRC": 0.495, "EBHI": 1, "Gleason": 0.95}[cohort]}]


def format_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each budget and method. The mean's interval treats the cohorts as independent."""
    keys = ["labels_per_class", "method"]
    means = 100 * scores.groupby([*keys, "cohort"], sort=False)[ENDS].mean()
    by_row = means.assign(variance=((means["score_high"] - means["score_low"]) / 2) ** 2).groupby(keys, sort=False)
    mean, half = by_row["score"].mean(), np.sqrt(by_row["variance"].sum()) / by_row.size()
    table = means.apply(lambda row: "{:.1f} ({:.0f}–{:.0f})".format(*row), axis=1).unstack("cohort", sort=False)
    return table.assign(Mean=mean.map("{:.1f}".format) + half.map(" ± {:.1f}".format))


def describe_leads(scores: pd.DataFrame) -> list[str]:
    """Each method against the first, on the mean over budgets, with a t interval over the cohorts."""
    means = 100 * scores.groupby(["cohort", "method"], sort=False)["score"].mean().unstack(sort=False)
    lines = []
    for method in means.columns[1:]:
        leads = means[method] - means.iloc[:, 0]
        low, high = stats.ttest_1samp(leads, 0).confidence_interval()
        each = ", ".join(f"{cohort} {lead:+.1f}" for cohort, lead in leads.items())
        lines.append(f"{method} against {means.columns[0]}: {leads.mean():+.1f} ({low:+.1f} to {high:+.1f}). {each}.")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--plan", type=Path, default=PLAN)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cohorts", nargs="+", choices=COHORTS, default=COHORTS)
    parser.add_argument("--jobs", type=int, help="workers")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--set", action="append", default=[], help="change a key of the plan")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fewpatch").setLevel(logging.INFO)
    options.out.mkdir(parents=True, exist_ok=True)
    first = 100 if options.tune else 0
    changes = {"seeds": list(range(first, first + options.seeds)), **parse_assignments(options.set)}
    found = []
    executor = fewpatch.Executor(jobs=options.jobs)
    for cohort in options.cohorts:
        for number, arguments in enumerate(list_sides(cohort, options.data.resolve(), options.out, options.tune), 1):
            folder = options.out / f"{cohort.lower()}-{number}"
            scores = fewpatch.compare(options.plan, folder, changes=changes, executor=executor, **arguments).scores
            pooled = [f"pooled_balanced_accuracy{end}" for end in ("", "_low", "_high")]
            scores[ENDS] = scores[pooled]
            found.append(scores.assign(cohort=cohort, labels_per_class=scores["labels_per_class"].astype(str)))
    scores = pd.concat(found)
    print(
        f"Balanced accuracy, with 95% intervals over the test slides or patients\n{format_scores(scores).to_string()}"
    )
    print(*describe_leads(scores), sep="\n")


if __name__ == "__main__":
    main()
