"""Multiple-instance learning on embeddings: a classifier of tiles, from the labels of the bags that hold them.

The classifier is Fisher's linear discriminant. Its covariance needs no labels, so all that the bags have to teach is
each class's mean. For a focal finding, that is the mean of the tiles which stand out from normal tissue, and the two
are found in turn. Tiles are always judged by a discriminant that never saw their patient, or else it would confirm
its own choices and learn the slides by heart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax

from fewpatch.inference.projection import Embeddings
from fewpatch.model.slide_head import Floats, SlideHead
from fewpatch.patches.bags import Unit
from fewpatch.patches.patchset import UNLABELLED, Rows
from fewpatch.patches.splits import split_groups
from fewpatch.training.probe.classifier import Classifier, fit_logistic

LEAST_SHRINKAGE = 0.1  # added to the covariance's diagonal, in mean variances
SHRINKAGE_TILES = 250  # with this few tiles it is 1
ROUND_SHARES = (0.2, 0.1, 0.05, 0.05, 0.05)  # the least share of a bag that each round learns a finding from
EXCESS = 6  # tiles stand out where their bag has this many times as many of them as normal bags have
TOP_SHARES = (0.002, 0.006, 0.02, 0.06, 0.2)
MIN_TOP_TILES = 3
MARK_WEIGHT = 0.25  # of one clicked or outlined tile, in bags
TIE = 0.03  # bags' log losses that are closer than this do not tell focal from diffuse
INNER_FOLDS = 10
CALIBRATED_TILES = 200  # of each bag


@dataclass(frozen=True, eq=False)
class Tiles:
    """Tiles with `embeddings` (tiles, dimensions), and a `table` of numbers, which are UNLABELLED where not known.

    Its columns are `bag` (the slide or patient that was labelled), `bag_label`, the tile's own `label`, its `slide`,
    and the `group` that a fold holds out whole.
    """

    embeddings: Embeddings
    table: pd.DataFrame
    classes: int
    unit: Unit

    @cached_property
    def bags(self) -> list[Rows]:
        """The rows of each bag."""
        return [rows for bag, rows in self.table.groupby("bag").indices.items() if bag != UNLABELLED]

    @cached_property
    def bag_labels(self) -> Rows:
        return self.column("bag_label")[[rows[0] for rows in self.bags]]

    @cached_property
    def sizes(self) -> Rows:
        return np.array([len(rows) for rows in self.bags])

    @cached_property
    def _slides(self) -> list[list[Rows]]:
        slides = self.column("slide")
        return [[rows[slides[rows] == slide] for slide in np.unique(slides[rows])] for rows in self.bags]

    def column(self, name: str) -> Rows:
        return np.asarray(self.table[name])

    def pool(self, head: SlideHead, probabilities: Embeddings) -> Floats:
        """Each bag's evidence (bags, classes), from the tiles' probabilities."""
        evidence = (np.array([head.pool_tiles(probabilities[rows]) for rows in own]) for own in self._slides)
        pairs = zip(evidence, self._slides, strict=True)
        return np.array([head.pool_slides(one, [len(rows) for rows in own]) for one, own in pairs])


def split_tiles(table: pd.DataFrame, most: int, seed: int) -> list[Rows]:
    """The rows that each of at most `most` folds holds out. A group with no bag is in none."""
    bags = table[table["bag"] != UNLABELLED].drop_duplicates("bag")
    numbers, groups = pd.factorize(bags["group"], sort=True)
    count = min(most, max(int(bags.groupby("bag_label")["group"].nunique().min()), 2))
    folds = split_groups(bags["bag_label"].to_numpy(), numbers, count, seed)
    return [np.flatnonzero(table["group"].isin(groups[numbers[test]])) for _, test in folds]


def fit_bags(tiles: Tiles, normals: Sequence[int | None], seed: int) -> tuple[Classifier, SlideHead]:
    """Try each of `normals` as the class with no finding, or None for diffuse findings, and keep the likeliest."""
    discriminant = _Discriminant(tiles, split_tiles(tiles.table, INNER_FOLDS, seed))
    _, classifier, head = min((_fit_one(discriminant, normal) for normal in normals), key=lambda fitted: fitted[0])
    return classifier, head


class _Discriminant:
    """Scores tiles against weighted class means, with the covariance of all tiles or of those outside a fold."""

    def __init__(self, tiles: Tiles, folds: list[Rows]) -> None:
        self.tiles, self.folds = tiles, folds
        self.rows = [*folds, np.setdiff1d(np.arange(len(tiles.table)), np.concatenate(folds))]
        self.parts = [tiles.embeddings[rows] for rows in self.rows]
        counts = _sum_others([np.array(len(part)) for part in self.parts])
        self.centres = _sum_others([part.sum(0, dtype=float) for part in self.parts]) / counts[:, None]
        products = _sum_others([(part.T @ part).astype(float) for part in self.parts]) / counts[:, None, None]
        covariances = products - self.centres[:, :, None] * self.centres[:, None]
        ridge = max(LEAST_SHRINKAGE, SHRINKAGE_TILES / len(tiles.table)) * covariances[-1].diagonal().mean() + 1e-8
        self.precisions = np.linalg.inv(covariances + ridge * np.eye(self.centres.shape[1]))

    def fit(self, weights: Embeddings) -> tuple[Embeddings, Classifier]:
        """From the tiles' weights (tiles, classes): their held-out scores, and the scorer that learned from all."""
        sums, totals = [], []
        for rows, part in zip(self.rows, self.parts, strict=True):
            sums.append((weights[rows].T @ part).astype(float))
            totals.append(weights[rows].sum(0, dtype=float)[:, None])
        total = _sum_others(totals)
        offsets = (_sum_others(sums) - total * self.centres[:, None]) / total.clip(min=1e-6)
        directions = (offsets @ self.precisions).astype(np.float32)
        scores = np.empty_like(weights)
        for rows, part, weight, centre in zip(self.rows, self.parts, directions, self.centres, strict=True):
            scorer = Classifier(weight, (-weight @ centre).astype(np.float32))
            scores[rows] = scorer.logits(part)
        return scores, scorer


def _sum_others(parts: Sequence[npt.NDArray[np.number]]) -> Floats:
    """For each fold the sum of all other parts, and for the last part, which is no fold, the sum of all."""
    total = np.sum(parts, axis=0)
    return np.array([*(total - part for part in parts[:-1]), total])


def _fit_one(discriminant: _Discriminant, normal: int | None) -> tuple[float, Classifier, SlideHead]:
    """The held-out loss of the bags, with the models of tiles and of slides that give it."""
    tiles = discriminant.tiles
    picked, shares = tiles.bags, [1.0]
    scores, scorer = discriminant.fit(_weigh_tiles(tiles, picked))
    if normal is not None:
        for least_share in ROUND_SHARES:
            scores, scorer = discriminant.fit(_weigh_tiles(tiles, _pick_tiles(tiles, scores, normal, least_share)))
        picked = _pick_tiles(tiles, scores, normal, 0)
        shares = [share for share in TOP_SHARES if share * np.median(tiles.sizes) >= MIN_TOP_TILES] or [TOP_SHARES[-1]]
    filled = np.array([len(rows) for rows in picked]) / tiles.sizes
    mixer = _calibrate_tiles(tiles, scores, picked, filled)
    probabilities = mixer.probabilities(scores)
    heads = (SlideHead(labels_of=tiles.unit, normal=normal, top_share=share) for share in shares)
    tried = (_calibrate_bags(head, tiles.pool(head, probabilities), tiles.bag_labels) for head in heads)
    loss, head = min(tried, key=lambda fitted: fitted[0])
    if normal is not None:  # easy bags are told apart either way, but only one way maps them rightly
        loss += TIE if filled[tiles.bag_labels != normal].mean() > 0.5 else -TIE
    return loss, Classifier(mixer.weight @ scorer.weight, mixer.weight @ scorer.bias + mixer.bias), head


def _weigh_tiles(tiles: Tiles, picked: list[Rows]) -> Embeddings:
    """(tiles, classes). A bag of n tiles counts as √n, and so do n marked tiles of one class on one slide."""
    weights = np.zeros((len(tiles.table), tiles.classes), np.float32)
    for rows, label, size in zip(picked, tiles.bag_labels, tiles.sizes, strict=True):
        weights[rows, label] = (size / np.median(tiles.sizes)) ** 0.5 / len(rows)
    marked = np.flatnonzero(tiles.column("label") != UNLABELLED)
    alike = tiles.table.iloc[marked].groupby(["slide", "label"])["label"].transform("size").to_numpy()
    weights[marked] = 0
    weights[marked, tiles.column("label")[marked]] = MARK_WEIGHT / alike**0.5
    return weights


def _pick_tiles(tiles: Tiles, scores: Embeddings, normal: int, least_share: float) -> list[Rows]:
    """All of each normal bag, and of every other bag the top tiles that stand out from those: at least one."""
    leads = scores - scores[:, [normal]]
    usual = np.sort(leads[tiles.column("bag_label") == normal].T)
    picked = []
    for rows, label in zip(tiles.bags, tiles.bag_labels, strict=True):
        if label != normal:
            rows = rows[np.argsort(-leads[rows, label], kind="stable")]
            expected = len(rows) * (1 - np.searchsorted(usual[label], leads[rows, label]) / usual.shape[1])
            standing_out = 1 + int(np.argmax(np.arange(len(rows)) - EXCESS * expected))
            rows = rows[: max(standing_out, int(least_share * len(rows)))]
        picked.append(rows)
    return picked


def _calibrate_tiles(tiles: Tiles, scores: Embeddings, picked: list[Rows], filled: Floats) -> Classifier:
    """A logistic regression on the held-out scores. A class is as common in it as the share of its bags it `filled`."""
    sampled = [rows[:: math.ceil(len(rows) / CALIBRATED_TILES)] for rows in picked]
    sizes, rows, labels = [len(own) for own in sampled], np.concatenate(sampled), tiles.bag_labels
    weights, spread = np.repeat(filled / np.bincount(labels)[labels] / sizes, sizes), float(scores.std()) + 1e-8
    inputs = scores[rows] / spread
    weight, bias = fit_logistic(inputs, labels.repeat(sizes), weights / weights.sum(), 1000, tiles.classes)
    return Classifier(weight / spread, bias)


def _calibrate_bags(head: SlideHead, evidence: Floats, labels: Rows) -> tuple[float, SlideHead]:
    """Platt's method with one scale for all classes, which cannot turn the evidence round. Also gives the log loss."""
    classes, counts = evidence.shape[1], np.bincount(labels)[labels, None]
    wanted = (counts * np.eye(classes)[labels] + 1 / classes) / (counts + 1) / counts / len(set(labels))
    centre, spread = evidence.mean(0), evidence.std(0).max() + 1e-8
    scaled = (evidence - centre) / spread

    def measure(values: Floats) -> tuple[float, Floats]:
        logs = log_softmax(values[0] * scaled + values[1:], axis=1)
        slopes = np.exp(logs) * wanted.sum(1, keepdims=True) - wanted
        return -(wanted * logs).sum(), np.append((slopes * scaled).sum(), slopes.sum(0))

    found = minimize(measure, np.zeros(1 + classes), jac=True, bounds=[(0.1, None)] + [(None, None)] * classes)
    scale = float(found.x[0] / spread)
    return found.fun, head.model_copy(update={"scale": scale, "bias": tuple((found.x[1:] - scale * centre).tolist())})
