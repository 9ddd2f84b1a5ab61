"""How well each way of measuring finds a class's true share, on mosaics of patches from slides that training lacked.

    python benchmarks/shares.py crc.csv --mpp 0.495 --lesion 01_TUMOR --without 08_EMPTY

The lesion class is planted in blocks of 2 by 2 patches, among blocks of the others. A mosaic has real pixels and a
known answer, but no real architecture.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from mosaic import write_mosaic

import fewpatch
from fewpatch.maps import scan_files
from fewpatch.maps.measure import estimate_priors
from fewpatch.patches.splits import group_folds

BLOCKS, PLANTED = 10, (1, 5, 30)  # along a side; of the hundred


def build_mosaic(path, test, lesion, planted, rng):
    """Returns each tile's class."""
    others = np.setdiff1d(test.targets, lesion)
    blocks = np.where(rng.permutation(BLOCKS**2) < planted, lesion, rng.choice(others, BLOCKS**2))
    truth = blocks.reshape(BLOCKS, BLOCKS).repeat(2, 0).repeat(2, 1)
    rows = [rng.choice(np.flatnonzero(test.targets == target)) for target in truth.ravel()]
    write_mosaic(path, test.read(rows), np.arange(truth.size).reshape(truth.shape), test.mpp)
    return truth


def measure(folder, truth, lesion):
    scan = scan_files.read_scan(folder)
    found, tiles = scan_files.read_map(folder, scan), scan_files.read_heatmap(folder, scan)
    probabilities = found.levels[:-1].reshape(len(found.classes), -1).T / 255
    side = len(found.calls) // len(truth)
    by_tile = found.levels[:-1].reshape(-1, len(truth), side, len(truth), side).sum((2, 4), dtype=int).argmax(0)
    true_tokens = truth.repeat(side, 0).repeat(side, 1)
    figures = {
        "counted": (found.calls == lesion).mean(),
        "mean probability": probabilities[:, lesion].mean(),
        "EM": estimate_priors(probabilities)[lesion],
        "share_<class>": scan.shares[lesion],
        "lesion on the map": (found.calls == lesion)[true_tokens == lesion].mean(),
        "tiles right": (tiles.probabilities.argmax(1) == truth[tiles.rows, tiles.columns]).mean(),
        "map right, by tile": (by_tile == truth).mean(),
        "map right, by token": (found.calls == true_tokens).mean(),
    }
    return {name: 100 * value for name, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--mpp", type=float)
    parser.add_argument("--lesion", required=True)
    parser.add_argument("--without", nargs="*", default=[], help="classes that lie on too few slides")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    options = parser.parse_args()
    logging.getLogger("fewpatch").setLevel(logging.ERROR)
    patches = fewpatch.load(options.data, mpp=options.mpp)
    patches = patches.take(~patches.table["label"].isin(options.without))
    patches = patches.relabel(patches.table["label"].tolist())
    lesion, rows = patches.classes.index(options.lesion), []
    everything = fewpatch.SlideOptions(tissue="everything")
    for seed in options.seeds:
        sides = ([patches.take(side) for side in fold] for fold in group_folds(patches, 3, seed))
        train, test = next(
            pair
            for pair in sides
            if np.bincount(pair[0].targets, minlength=len(patches.classes)).min() >= 50 and lesion in pair[1].targets
        )
        with tempfile.TemporaryDirectory() as temporary:
            home, rng = Path(temporary), np.random.default_rng(seed)
            model = fewpatch.train(train, home / "model", labels_per_class=50, seed=seed).model
            for planted in PLANTED:
                truth = build_mosaic(home / f"{planted}.svs", test, lesion, planted, rng)
                fewpatch.predict(model, home / f"{planted}.svs", home / "maps", slide_options=everything)
                rows.append({"true share": planted, **measure(home / "maps" / str(planted), truth, lesion)})
    table = pd.DataFrame(rows)
    errors = table.iloc[:, 1:5].sub(table["true share"], axis=0).abs().groupby(table["true share"]).mean()
    print("Means, in percent:", table.groupby("true share").mean().round(1).T, sep="\n")
    print("Mean errors, in points:", errors.round(1).T, sep="\n")


if __name__ == "__main__":
    main()
