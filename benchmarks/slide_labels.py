"""Learning from slide labels: fewpatch beside mean pooling, a refit on top tiles, and gated attention.

    python benchmarks/slide_labels.py DATA [--sets pcam ebhi gleason] [--tune]

DATA holds pcam/train, pcam/valid, ebhi.csv and gleason.csv. Features go through the embedding cache, and all methods
get the same embeddings. The PCam bags are built here, and are not slides. --tune searches the peers' settings, with
seeds from 100 and no test data; its winners are in SETTINGS.
"""

import argparse
import logging
import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ParameterGrid
from torch import nn

import fewpatch
from fewpatch.evaluation.metrics import point_scores
from fewpatch.inference.classify import classify_features
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import collect_features
from fewpatch.model.encoder import new_encoder
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.splits import split_groups
from fewpatch.training.fit import fit_slide_labels

BAG, TUMOUR, TEST_BAGS, CLICKS = 50, 5, 100, (5, 20)
RECIPE = fewpatch.load_recipe("quick", {"head.estimate_folds": 0})
GRIDS = {
    "mean pooling": {"whiten": [False, True], "c": [0.1, 1, 10, 100, 1000, 10000]},
    "top-tile refit": {"whiten": [False, True], "c": [0.01, 0.1, 1, 10, 100], "share": [0.1, 0.5]},
    "gated attention": [
        {"whiten": [False, True], "rate": [1e-3, 1e-2], "decay": [1e-3, 3e-2], "dropout": [0, 0.5], "steps": [30, 150]},
        {"whiten": [False], "rate": [1e-3, 1e-2], "decay": [1e-3, 3e-2], "dropout": [0.5, 0.75], "steps": [400]},
    ],
}
SETTINGS = {
    "pcam": {
        "mean pooling": {"whiten": False, "c": 1000},
        "top-tile refit": {"whiten": True, "c": 0.01, "share": 0.1},
        "gated attention": {"whiten": False, "rate": 1e-3, "decay": 1e-3, "dropout": 0.5, "steps": 150},
    },
    "ebhi": {
        "mean pooling": {"whiten": True, "c": 100},
        "top-tile refit": {"whiten": False, "c": 0.01, "share": 0.5},
        "gated attention": {"whiten": True, "rate": 1e-2, "decay": 3e-2, "dropout": 0.5, "steps": 150},
    },
    "gleason": {
        "mean pooling": {"whiten": False, "c": 100},
        "top-tile refit": {"whiten": False, "c": 100, "share": 0.1},
        "gated attention": {"whiten": False, "rate": 1e-2, "decay": 1e-3, "dropout": 0.5, "steps": 400},
    },
}


@dataclass(frozen=True)
class Bags:
    """Tiles with a `slide` and its `slide_label`. `truth` has each tile's own class, where that is known."""

    patches: PatchSet
    truth: np.ndarray | None = None

    @property
    def members(self):
        return list(self.patches.table.groupby("slide").indices.values())

    @property
    def labels(self):
        return np.array(
            [self.patches.classes.index(self.patches.table["slide_label"].iloc[m[0]]) for m in self.members]
        )

    def take(self, numbers):
        members = self.members
        return Bags(self.patches.take(np.concatenate([members[number] for number in numbers])))


def make_bags(patches, names, labels):
    table = patches.table.assign(slide=names, patient="", slide_label=labels, label="")
    return replace(patches, table=table, classes=tuple(sorted(set(labels))))


def build_bags(patches, count, rng, reuse):
    """Every other bag has TUMOUR tumour patches. With `reuse`, a patch may be in several bags."""
    truth = (np.arange(count)[:, None] % 2 == 1) & (np.arange(BAG) < TUMOUR)
    rows = np.zeros((count, BAG), int)
    for target in 0, 1:
        pool, wanted = np.flatnonzero(patches.targets == target), truth == target
        sizes = wanted.sum(1) if reuse else [wanted.sum()]
        rows[wanted] = np.concatenate([rng.choice(pool, size, replace=False) for size in sizes])
    names, labels = np.arange(count).repeat(BAG).astype(str), np.array(patches.classes)[truth.any(1).repeat(BAG) * 1]
    return Bags(make_bags(patches.take(rows.ravel()), names, labels.tolist()), truth.ravel().astype(int))


def draw_pcam(data, bags, seeds, tune):
    train = fewpatch.load(data / "pcam" / "train", mpp=0.97)
    valid = None if tune else fewpatch.load(data / "pcam" / "valid", mpp=0.97)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        taught = build_bags(train, bags, rng, reuse=False)
        rest = train.take(~train.table["key"].isin(taught.patches.table["key"]).to_numpy())
        yield seed, taught, build_bags(rest if tune else valid, TEST_BAGS, rng, reuse=True)


def draw_cases(table, unit, seeds, tune):
    """A fixed third of the cases is for testing only. Each seed learns from four fifths of the others."""
    patches = fewpatch.load(table, mpp=1)
    rows = patches.table
    is_plain = (rows.groupby(unit)["label"].transform("nunique") == 1) & (rows["label"] != "serrated_adenoma")
    patches = patches.take(is_plain.to_numpy())  # serrated adenoma has too few cases of its own
    bags = Bags(make_bags(patches, patches.table[unit].tolist(), patches.table["label"].tolist()))
    is_test = np.array([zlib.crc32(name.encode()) % 3 == 0 for name in sorted(set(patches.table[unit]))])
    others = bags.take(np.flatnonzero(~is_test))
    for seed in seeds:
        labels, rng = others.labels, np.random.default_rng(seed)
        if tune:
            train, test = split_groups(labels, np.arange(len(labels)), 4, seed)[0]
            yield seed, others.take(train), others.take(test)
        else:
            by_class = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
            train = np.concatenate([own[: math.ceil(0.8 * len(own))] for own in by_class])
            yield seed, others.take(train), bags.take(np.flatnonzero(is_test))


def fit_mean_pooling(inputs, bags, labels, c):
    model = LogisticRegression(C=c, class_weight="balanced", max_iter=1000).fit(
        [inputs[m].mean(0) for m in bags], labels
    )
    return lambda tiles, bags: (model.predict_proba([tiles[m].mean(0) for m in bags]), model.predict_proba(tiles))


def fit_top_tiles(inputs, bags, labels, c, share, normal):
    """Refit four times on the top tiles of each bag, against all tiles of the normal ones."""
    picked = bags
    for _ in range(5):
        model = LogisticRegression(C=c, class_weight="balanced", max_iter=1000)
        model.fit(inputs[np.concatenate(picked)], labels.repeat([len(rows) for rows in picked]))
        found = np.log(model.predict_proba(inputs.astype(float)).clip(1e-300))
        picked = [
            rows if label == normal else rows[np.argsort(-found[rows, label])[: math.ceil(share * len(rows))]]
            for rows, label in zip(bags, labels, strict=True)
        ]

    def predict(tiles, bags):
        found = np.log(model.predict_proba(tiles.astype(float)).clip(1e-300))
        odds = [np.sort(found[m] - found[m][:, [normal]], axis=0)[-math.ceil(share * len(m)) :].mean(0) for m in bags]
        return softmax(odds, axis=1), np.exp(found)

    return predict


class GatedAttention(nn.Module):
    """Ilse et al., 2018 (arXiv:1802.04712), on frozen embeddings."""

    def __init__(self, width, classes, dropout, hidden=64):
        super().__init__()
        self.gates, self.score = nn.Linear(width, 2 * hidden), nn.Linear(hidden, 1)
        self.classify, self.drop = nn.Linear(width, classes), nn.Dropout(dropout)

    def forward(self, tiles, in_bag):
        """The logits of the bags, and those that each tile would have alone."""
        value, gate = self.gates(tiles).chunk(2, dim=1)
        attention = self.score(self.drop(value.tanh() * gate.sigmoid())).T
        logits = self.classify(self.drop(tiles))
        return torch.where(in_bag, attention, -torch.inf).softmax(1) @ logits, logits


def fit_attention(inputs, bags, labels, rate, decay, dropout, steps):
    def prepare(tiles, bags):
        in_bag = np.array([np.isin(np.arange(len(tiles)), rows) for rows in bags])
        return torch.from_numpy(tiles * np.float32(tiles.shape[1] ** 0.5)), torch.from_numpy(in_bag)

    model, given = GatedAttention(inputs.shape[1], labels.max() + 1, dropout), prepare(inputs, bags)
    optimiser = torch.optim.Adam(model.parameters(), rate, weight_decay=decay)
    loss = nn.CrossEntropyLoss(torch.tensor(1 / np.bincount(labels), dtype=torch.float32))
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(*given)[0], torch.from_numpy(labels)).backward()
        optimiser.step()
    return lambda tiles, bags: [one.softmax(1).detach().numpy() for one in model.eval()(*prepare(tiles, bags))]


def embed(train, test):
    """Both sides' embeddings, by whether they are also whitened as fewpatch's discriminant whitens them."""
    encoder = new_encoder(RECIPE.encoder, train.patches.size_px, mpp=train.patches.mpp)
    known = collect_features(encoder, train.patches, RECIPE.head, "cpu")
    projection = known.fit_projection()
    plain = projection(known.features), projection(extract_test_features(encoder, test))
    sizes, directions = np.linalg.eigh(np.cov(plain[0].T))
    matrix = directions / np.sqrt(sizes + max(0.1, 250 / len(plain[0])) * sizes.mean()) / len(sizes) ** 0.5
    return {False: plain, True: [(side - plain[0].mean(0)) @ matrix.astype(np.float32) for side in plain]}


def extract_test_features(encoder, test):
    _, first, copies = np.unique(test.patches.table["key"].to_numpy(str), return_index=True, return_inverse=True)
    return extract_features(encoder, test.patches.take(first), "cpu").features[copies]


def run_peer(method, settings, train, test, embeddings, seed):
    torch.manual_seed(seed)
    settings = dict(settings)
    inputs, tested = embeddings[settings.pop("whiten")]
    if method == "top-tile refit":
        settings["normal"] = train.patches.classes.index(name_normal(train))
    fit = {"mean pooling": fit_mean_pooling, "top-tile refit": fit_top_tiles, "gated attention": fit_attention}[method]
    return score(test, *fit(inputs, train.members, train.labels, **settings)(tested, test.members))


def name_normal(bags):
    return next(name for name in bags.patches.classes if name.startswith(("normal", "benign")))


def run_fewpatch(train, test, seed, clicks=0):
    """As `fewpatch train` does with no --normal. `clicks` tumour tiles get their own label."""
    labels = np.full(len(train.patches), "", object)
    if clicks:
        labels[np.random.default_rng(seed).choice(np.flatnonzero(train.truth), clicks, replace=False)] = "tumor"
    model = fit_slide_labels(train.patches.relabel(labels), RECIPE, seed=seed, device="cpu").model
    tiles, head = classify_features(model, extract_test_features(model.encoder, test)).probabilities, model.slide_head
    slides = head.probabilities(np.array([head.pool_tiles(tiles[rows]) for rows in test.members]))
    return score(test, slides, tiles) | {"focal": head.normal is not None}


def score(test, slides, tiles):
    found = point_scores(slides, test.labels)
    scores = {"slide AUC": found["auc"], "balanced accuracy": found["balanced_accuracy"]}
    if test.truth is not None:
        in_normal = (test.patches.table["slide_label"] == "normal").to_numpy()
        scores["tile AUC"] = point_scores(tiles, test.truth)["auc"]
        scores["normal tiles called tumour"] = tiles[in_normal].argmax(1).mean()
    return scores


def measure(name, draws):
    rows = []
    for seed, train, test in draws:
        embeddings = embed(train, test)
        found = {peer: run_peer(peer, SETTINGS[name][peer], train, test, embeddings, seed) for peer in GRIDS}
        found["fewpatch"] = run_fewpatch(train, test, seed)
        for clicks in () if train.truth is None else CLICKS:
            found[f"fewpatch, {clicks} clicks"] = run_fewpatch(train, test, seed, clicks)
        rows += [{"method": method, **scores} for method, scores in found.items()]
    print(f"\n{name}: {np.bincount(train.labels)} bags to train on and {np.bincount(test.labels)} to test on")
    table = pd.DataFrame(rows).set_index("method").astype(float).groupby("method", sort=False)
    print(
        (table.mean().map("{:.3f}".format) + table.std().map(" ± {:.3f}".format)).replace("nan ± nan", "").to_string(),
        flush=True,
    )


def tune(name, draws):
    draws = [(seed, train, test, embed(train, test)) for seed, train, test in draws]
    for peer, grid in GRIDS.items():
        tried = []
        for settings in ParameterGrid(grid):
            found = [
                run_peer(peer, settings, train, test, both, seed)["slide AUC"] for seed, train, test, both in draws
            ]
            tried.append((round(float(np.mean(found)), 3), settings))
        print(name, peer, *sorted(tried, key=lambda one: -one[0])[:3], sep="\n  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["pcam", "ebhi", "gleason"])
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--bags", type=int, default=40, help="of PCam, to train on")
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    logging.getLogger("fewpatch").setLevel(logging.ERROR)
    seeds = options.seeds or (range(100, 104) if options.tune else range(10))
    draws = {
        "pcam": draw_pcam(options.data, options.bags, seeds, options.tune),
        "ebhi": draw_cases(options.data / "ebhi.csv", "patient", seeds, options.tune),
        "gleason": draw_cases(options.data / "gleason.csv", "slide", seeds, options.tune),
    }
    for name in options.sets:
        (tune if options.tune else measure)(name, draws[name])


if __name__ == "__main__":
    main()
