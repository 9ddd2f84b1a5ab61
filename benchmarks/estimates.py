"""Check the estimate that `train` prints against the model's score on slides that it never saw.

    python benchmarks/estimates.py DATA

DATA holds `crc.csv`, `ebhi.csv` and `gleason.csv`. Each draw labels patches of 3 to 30 random patients or slides
(CRC: 3 to 8 of its ten), trains `quick`, and scores it on all the others, in the classes that it was taught.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd

import fewpatch
from fewpatch.evaluation.metrics import measure_accuracy
from fewpatch.inference.classify import classify_features
from fewpatch.inference.features import extract_features
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.splits import draw_at_most
from fewpatch.training.fit import fit

COHORTS = {"crc": (0.495, 8), "ebhi": (1, 30), "gleason": (0.95, 30)}  # µm/px, and the most slides in a draw
BUDGETS = (12, 25, 50)


def draw_slides(patches: PatchSet, most: int, seed: int, number: int) -> tuple[PatchSet, PatchSet]:
    """Labelled patches of two classes or more, and the other slides' patches of those classes."""
    rng, groups = np.random.default_rng([seed, number]), patches.groups
    count, budget = round(np.exp(rng.uniform(np.log(3), np.log(most)))), int(rng.choice(BUDGETS))
    while True:
        chosen = np.isin(groups, rng.choice(groups.max() + 1, count, replace=False))
        train = patches.take(chosen)
        train = train.take(draw_at_most(train, budget, seed))
        if len(set(train.targets)) > 1:
            return train, patches.take(~chosen & np.isin(patches.targets, train.targets))


def check_draw(train: PatchSet, test: PatchSet, seed: int) -> dict[str, float]:
    fitted = fit(train, fewpatch.load_recipe("quick"), seed=seed, for_maps=False)
    model, estimate = fitted.model, fitted.estimate
    found = classify_features(model, extract_features(model.encoder, test).features)
    score = measure_accuracy(found.probabilities.argmax(1), test.table["label"].map(model.classes.index).to_numpy())[1]
    row = {"slides": train.groups.max() + 1, "held out": score}
    if estimate:
        low, high = estimate.balanced_interval
        row |= {"estimate": estimate.balanced_accuracy, "low": low, "high": high}
        row |= {"range only": estimate.is_upper_bound}
    return row


def summarise(draws: pd.DataFrame) -> pd.Series:
    """Percentages. The bias is over the draws in which a figure is given, and not only a range."""
    given = draws.dropna()
    figures = given[given["range only"] == 0]
    errors = figures["estimate"] - figures["held out"]
    shares = {
        "covered": given["held out"].between(given["low"], given["high"]).mean(),
        "width": (given["high"] - given["low"]).mean(),
        "bias": errors.mean(),
        "error": errors.abs().mean(),
    }
    counts = {"draws": len(draws), "with an interval": len(given), "with a figure": len(figures)}
    return pd.Series(counts | {name: 100 * share for name, share in shares.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--draws", type=int, default=6, help="for each cohort and seed")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    for name, (mpp, most) in COHORTS.items():
        patches = fewpatch.load(options.data / f"{name}.csv", mpp=mpp)
        for seed in options.seeds:
            for number in range(options.draws):
                rows.append({"cohort": name, **check_draw(*draw_slides(patches, most, seed, number), seed)})
    draws = pd.DataFrame(rows)
    sizes = pd.cut(draws["slides"], [0, 5, 12, 30], labels=["up to 5 slides", "6 to 12", "13 to 30"])
    parts = [draws.groupby(key, observed=True).apply(summarise) for key in (draws["cohort"], sizes)]
    print(pd.concat([*parts, summarise(draws).to_frame("all").T]).round(1).to_string())


if __name__ == "__main__":
    main()
