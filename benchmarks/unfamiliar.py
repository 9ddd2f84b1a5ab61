"""What the `unfamiliar` flag finds: a model's own mistakes, other organs, blur and ink; and what it flags needlessly.

    python benchmarks/unfamiliar.py DATA

DATA holds crc.csv, gleason.csv, ebhi.csv, pcam/test and slides/CMU-1-Small-Region.svs. Blur and ink are generated.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score

import fewpatch
from fewpatch.inference.classify import classify_features
from fewpatch.inference.features import extract_features
from fewpatch.patches.readers import MemoryReader
from fewpatch.patches.splits import draw_labels, group_folds
from fewpatch.training.fit import fit

LABELS, TESTED = 50, 200
INKS = (0.15, 0.55, 0.35), (0.15, 0.3, 0.8), (0.2, 0.2, 0.2)  # the light that green, blue and black let through


def blur(pixels, rng):
    return np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(rng.uniform(2, 4))))


def ink(pixels, rng):
    """A stroke's straight edge crosses the patch, and covers about half of it or more."""
    angle, (y, x) = rng.uniform(0, 2 * np.pi), np.indices(pixels.shape[:2]) / len(pixels) - 0.5
    covered = x * np.cos(angle) + y * np.sin(angle) < rng.uniform(-0.1, 0.5)
    return np.where(covered[..., None], pixels * rng.choice(INKS), pixels).astype(np.uint8)


def sample(patches, count, rng):
    return patches.take(np.sort(rng.permutation(len(patches))[:count]))


def spoil(patches, change, seed):
    rng, table = np.random.default_rng(seed), patches.table.reset_index(drop=True)
    pixels = np.stack([change(patch, rng) for patch in patches.read(range(len(patches)))])
    table["key"] += f" {change.__name__} {seed}"
    return replace(patches, table=table, reader=MemoryReader(pixels))


def measure(train, test, others, seed):
    """The AUROC of each kind against ordinary held-out patches, and the share of it that is flagged."""
    rng, fewest = np.random.default_rng(seed), train.table["label"].value_counts()
    enough = train.take(train.table["label"].map(fewest) >= LABELS)
    model = fit(
        enough.take(draw_labels(enough, LABELS, seed)), fewpatch.load_recipe("quick"), seed=seed, for_maps=False
    ).model
    test = sample(test.take(test.table["label"].isin(model.classes)), TESTED, rng).with_classes(model.classes)
    others = others | {change.__name__: spoil(sample(test, TESTED // 2, rng), change, seed) for change in (blur, ink)}

    def classify(patches):
        return classify_features(model, extract_features(model.encoder, patches).features)

    usual = classify(test)
    wrong = usual.probabilities.argmax(1) != test.targets
    yield "right calls", np.nan, usual.unfamiliar[~wrong].mean()
    yield "wrong calls", roc_auc_score(wrong, usual.ood), usual.unfamiliar[wrong].mean()
    for name, patches in others.items():
        found = classify(patches)
        is_other = np.arange(len(test) + len(patches)) >= len(test)
        yield name, roc_auc_score(is_other, np.r_[usual.ood, found.ood]), found.unfamiliar.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    options = parser.parse_args()
    logging.getLogger("fewpatch").setLevel(logging.ERROR)
    data, rng = options.data, np.random.default_rng(0)
    colon = fewpatch.load(data / "crc.csv", mpp=0.495)
    like_colon = {"size_px": colon.size_px, "at_mpp": colon.mpp}
    not_colon = {
        "skin": fewpatch.load(data / "slides" / "CMU-1-Small-Region.svs", tiles="all", **like_colon),
        "lymph node": sample(fewpatch.load(data / "pcam" / "test", mpp=0.97, **like_colon), TESTED, rng),
    }
    prostate = fewpatch.load(data / "gleason.csv", mpp=1, size_px=160)
    prostate = prostate.take(prostate.table["label"].str.startswith("gleason"))  # the classes that both hospitals have
    site = prostate.table["id"].map(pd.read_csv(data / "gleason.csv").set_index("path")["site"]).to_numpy()
    not_prostate = {"colon": sample(fewpatch.load(data / "ebhi.csv", mpp=1, size_px=160), TESTED, rng)}
    rows = []
    for seed in options.seeds:
        train, test = (colon.take(side) for side in group_folds(colon, 3, seed)[0])
        rows += [("colon, other slides", *row) for row in measure(train, test, not_colon, seed)]
        taught = site == np.unique(site)[seed % 2]
        found = measure(prostate.take(taught), prostate.take(~taught), not_prostate, seed)
        rows += [("prostate, other hospital", *row) for row in found]
    table = pd.DataFrame(rows, columns=["model and test", "tissue", "AUROC", "flagged"])
    print(table.groupby(["model and test", "tissue"], sort=False).mean().round(2).to_string())


if __name__ == "__main__":
    main()
