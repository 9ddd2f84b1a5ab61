"""The quick fit on tiles, and what comes of it: probabilities, suggestions, look-alikes, an accuracy and a review."""

import math
import threading
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from cachetools import LRUCache
from scipy.special import softmax

from fewpatch.errors import InputError
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import Embeddings, Projection
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.patches.patchset import Mask, PatchSet, Rows
from fewpatch.patches.splits import find_unrelated
from fewpatch.retrieval.active_learning import pick_patches
from fewpatch.retrieval.pool import sample_pool
from fewpatch.retrieval.search import top_rows
from fewpatch.training.probe.classifier import Logits, fit_classifier
from fewpatch.training.probe.fit import Assessment, assess, cross_validate
from fewpatch.training.recipe import ProbeSettings
from fewpatch.training.weights import balance_weights
from fewpatch.viewer.labels.history import History
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.learning.embedder import Embedder
from fewpatch.viewer.learning.folds import can_calibrate, find_testable, make_folds
from fewpatch.viewer.learning.given_model import GivenModel, Lineup
from fewpatch.viewer.learning.linear import Linear

QUERY_WAIT_S = 30


@dataclass(frozen=True, eq=False)
class Fit:
    """What was learnt from the labelled `patches`, at `rows` of the pool. Their classes are those of `linear`.

    With a `lineup`, it is the offsets to the given model's logits. Otherwise it is an uncalibrated classifier.
    """

    rows: Rows
    patches: PatchSet
    linear: Linear
    lineup: Lineup | None


@dataclass(frozen=True, eq=False)
class CheckedFit:
    """A fit under cross-validation. There is no `assessment` while the labels allow no folds.

    `testable` says of each label whether the fit that held it out knew its class and another.
    """

    fit: Fit
    testable: Mask
    assessment: Assessment | None = None

    @property
    def temperature(self) -> float:
        """The divisor that calibrates a classifier's logits."""
        return self.assessment.temperature if self.assessment and can_calibrate(self.testable) else 1


class Learner:
    """Results are worked out when asked for, and kept until the labels change.

    Cross-validation takes several fits, so the overlay never waits for it: it uses the last `temperature` found.
    `leakage` is what the encoder was trained on.
    """

    def __init__(
        self,
        history: History,
        embedder: Embedder,
        settings: ProbeSettings,
        given: GivenModel | None,
        leakage: LeakageRecord,
    ) -> None:
        self._history, self._embedder, self._settings = history, embedder, settings
        self._given, self._leakage, self.temperature = given, leakage, 1.0
        self._fitting, self._assessing = threading.Lock(), threading.Lock()
        self._fit: Fit | None = None
        self._fitted_on: object = None
        self._checked: CheckedFit | None = None
        self._fold_projections: LRUCache[bytes, Projection] = LRUCache(2 * settings.estimate_folds)

    def fit(self, now: Snapshot) -> Fit | None:
        """The fit on the labelled rows that are embedded. Without a given model, None until they hold two classes."""
        with self._fitting:
            rows = np.sort(now.training[self._embedder.ready[now.training]])
            basis = now.classes, now.used, rows.tobytes(), now.targets[rows].tobytes(), now.actions[rows].tobytes()
            if basis != self._fitted_on:
                self._fit, self._fitted_on = self._fit_rows(now, rows), basis
            return self._fit

    def _fit_rows(self, now: Snapshot, rows: Rows) -> Fit | None:
        lineup = self._given.line_up(now) if self._given else None
        targets = lineup.targets if lineup else np.unique(now.targets[rows]).tolist()
        if len(targets) < 2 or not len(rows):
            return None
        patches = now.patches(rows).with_classes([now.classes.names[target] for target in targets])
        if lineup:
            return Fit(rows, patches, self._correct(lineup, rows, patches), lineup)
        classifier = fit_classifier(self._embedder.embeddings[rows], patches, self._settings)
        return Fit(rows, patches, Linear(classifier.weight.T, classifier.bias, targets), None)

    def _correct(self, lineup: Lineup, rows: Rows, patches: PatchSet) -> Linear:
        given, sample = self._given, self._embedder.sample
        assert given and sample
        anchors = self._history.pool.table.index.get_indexer(sample.patches.table.index)
        rows = np.concatenate([rows, anchors])
        weights = (np.eye(len(lineup.targets))[patches.targets] * balance_weights(patches)[:, None]).astype(np.float32)
        c = self._settings.c / math.sqrt(len(patches))
        return lineup.correct(given.inputs[rows], given.logits[rows], weights, c)

    def check_fit(self, now: Snapshot) -> CheckedFit | None:
        """The present fit, cross-validated."""
        with self._assessing:
            fit = self.fit(now)
            if fit is None or self._checked is None or self._checked.fit is not fit:
                self._checked = self._cross_validate(fit) if fit else None
                self.temperature = self._checked.temperature if self._checked and not self._given else 1
            return self._checked

    def _cross_validate(self, fit: Fit) -> CheckedFit:
        inner = make_folds(fit.patches, self._settings)
        testable = find_testable(fit.patches, inner.folds)
        if not inner.folds or len(np.unique(fit.patches.targets)) < 2:
            return CheckedFit(fit, testable)
        if fit.lineup:
            logits = np.zeros((len(fit.rows), len(fit.lineup.targets)), np.float32)
            for train, test in inner.folds:
                offsets = self._correct(fit.lineup, fit.rows[train], fit.patches.take(train))
                logits[test] = self._ask_model(fit.lineup, offsets, fit.rows[test])
            testable |= np.array(fit.lineup.known)[fit.patches.targets]
        else:
            table = fit.patches.table
            features = extract_features(self._embedder.encoder, fit.patches, self._embedder.device).features
            projections = (self._project_without(table.iloc[train], table.iloc[test]) for train, test in inner.folds)
            logits = cross_validate([one(features) for one in projections], fit.patches, inner.folds, self._settings)
        return CheckedFit(fit, testable, assess(logits, fit.patches, inner, self._leakage))

    def _project_without(self, train: pd.DataFrame, test: pd.DataFrame) -> Projection:
        """A projection learnt from none of the slides that a fold holds out, as a new slide's would be."""
        sample = self._embedder.sample
        assert sample
        rows = np.flatnonzero(find_unrelated(sample.patches.table, train, test))
        if not len(rows):  # the training slides are too small to be in the sample
            labelled = replace(self._history.pool, table=train)
            return sample_pool(self._embedder.encoder, labelled, self._settings, self._embedder.device).fit_projection()
        if rows.tobytes() not in self._fold_projections:
            self._fold_projections[rows.tobytes()] = sample.fit_projection(rows)
        return self._fold_projections[rows.tobytes()]

    def _ask_model(self, lineup: Lineup, offsets: Linear | None, rows: slice | Rows) -> Logits:
        assert self._given
        logits = self._given.logits[rows] @ lineup.spread
        return logits + offsets(self._given.inputs[rows]) if offsets else logits

    def predict(self, now: Snapshot, rows: slice | Rows = slice(None), from_model: bool = False) -> Embeddings | None:
        """Probabilities (rows, all targets), meaningless where not embedded. `from_model` leaves out corrections."""
        fit = None if from_model and self._given else self.fit(now)
        lineup = self._given.line_up(now, corrected=bool(fit)) if self._given else None
        if lineup:
            logits, targets = self._ask_model(lineup, fit.linear if fit else None, rows), lineup.targets
        elif fit:
            logits, targets = fit.linear(self._embedder.embeddings[rows]) / self.temperature, fit.linear.targets
        else:
            return None
        return spread_classes(softmax(logits, axis=1), targets, now)

    def predict_held_out(self, now: Snapshot) -> tuple[Embeddings | None, Mask]:
        """Probabilities for the whole pool in which no row's own label had a part, and which rows have such."""
        probabilities, checked, known = self.predict(now), self.check_fit(now), self._embedder.ready.copy()
        if checked and probabilities is not None:
            fit = checked.fit
            known[fit.rows] = checked.testable & bool(checked.assessment)
            if checked.assessment:
                probabilities[fit.rows] = spread_classes(checked.assessment.probabilities, fit.linear.targets, now)
            elif fit.lineup:
                uncorrected = softmax(self._ask_model(fit.lineup, None, fit.rows), axis=1)
                probabilities[fit.rows] = spread_classes(uncorrected, fit.lineup.targets, now)
                known[fit.rows] = np.array(fit.lineup.known)[fit.patches.targets]
        return probabilities, known

    def suggest(self, count: int, shown: Rows) -> Rows:
        """What to label next, given that the rows `shown` are about to be labelled."""
        now, ready = self._history.now, self._embedder.ready.copy()
        if not ready.any():
            return np.zeros(0, np.int64)
        covered = np.union1d(now.training[ready[now.training]], shown)
        skip = np.flatnonzero(~ready | now.skipped | now.labelled)
        return pick_patches(self._embedder.embeddings, count, covered, self.predict(now), now.pool.groups, skip)

    def find_similar(self, row: int, count: int, unlabelled_only: bool) -> tuple[Rows, Embeddings]:
        """The embedded rows most like this one, with their cosines."""
        if not self._embedder.wait_for(np.array([row]), QUERY_WAIT_S):
            raise InputError("This patch is not embedded yet. Try again in a moment.")
        wanted = self._embedder.ready & ~(unlabelled_only & self._history.now.labelled)
        wanted[row] = False
        similarity = np.where(wanted, self._embedder.embeddings @ self._embedder.embeddings[row], -np.inf)
        rows = top_rows(similarity, count)
        return rows, similarity[rows]


def spread_classes(probabilities: Embeddings, targets: list[int], now: Snapshot) -> Embeddings:
    """Probabilities (rows, these targets) with a column for every target."""
    spread = np.zeros((len(probabilities), len(now.classes.names)), np.float32)
    spread[:, targets] = probabilities
    return spread
