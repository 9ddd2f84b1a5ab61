"""What the labels so far say about the pool: probabilities, suggestions, look-alikes and an accuracy."""

import threading
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from cachetools import LRUCache

from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import InnerFolds, inner_folds
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import Embeddings, Projection
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.model import Model
from fewpatch.patches.patchset import UNLABELLED, PatchSet, Rows
from fewpatch.patches.splits import find_unrelated
from fewpatch.retrieval.active_learning import pick_patches
from fewpatch.retrieval.pool import sample_pool
from fewpatch.retrieval.search import top_rows
from fewpatch.training.probe.classifier import Classifier, fit_classifier
from fewpatch.training.probe.fit import Assessment, assess, cross_validate
from fewpatch.training.recipe import ProbeSettings
from fewpatch.viewer.embedder import Embedder
from fewpatch.viewer.labels import Labels

QUERY_WAIT_S = 30


@dataclass(frozen=True, eq=False)
class Fit:
    """An uncalibrated classifier, and the labelled `patches`, at `rows` of the pool, that it was fitted on."""

    rows: Rows
    patches: PatchSet
    classifier: Classifier


@dataclass(frozen=True, eq=False)
class CheckedFit:
    """A fit under cross-validation. There is no `assessment` while the labels allow no folds."""

    fit: Fit
    inner: InnerFolds
    assessment: Assessment | None = None


class Learner:
    """Results are worked out when asked for, and kept until the labels change.

    Cross-validation takes several fits, so the overlay never waits for it: it uses the last temperature found.
    `leakage` is what the encoder was trained on.
    """

    def __init__(
        self, labels: Labels, embedder: Embedder, settings: ProbeSettings, model: Model | None, leakage: LeakageRecord
    ) -> None:
        self._labels, self._embedder, self._settings, self._leakage = labels, embedder, settings, leakage
        self._model_targets = [labels.given[name] for name in model.classes] if model else []
        self._fitting, self._assessing = threading.Lock(), threading.Lock()
        self._fit: Fit | None = None
        self._fitted_on: object = None
        self._checked: CheckedFit | None = None
        self._fold_projections: LRUCache[bytes, Projection] = LRUCache(2 * settings.estimate_folds)

    def fit(self) -> Fit | None:
        """The classifier of the labelled rows that are embedded, or None until those hold two classes."""
        with self._fitting:
            now = self._labels.now
            rows = np.sort(now.training[self._embedder.ready[now.training]])
            basis = now.classes, rows.tobytes(), now.targets[rows].tobytes(), now.actions[rows].tobytes()
            if basis != self._fitted_on:
                self._fit = None
                if len(np.unique(now.targets[rows])) > 1:
                    patches = now.patches(rows)
                    self._fit = Fit(
                        rows, patches, fit_classifier(self._embedder.embeddings[rows], patches, self._settings)
                    )
                self._fitted_on = basis
            return self._fit

    def check_fit(self) -> CheckedFit | None:
        """The present fit, cross-validated."""
        with self._assessing:
            fit = self.fit()
            if fit is None or self._checked is None or self._checked.fit is not fit:
                self._checked = self._cross_validate(fit) if fit else None
            return self._checked

    def _cross_validate(self, fit: Fit) -> CheckedFit:
        try:
            inner = inner_folds(fit.patches, self._settings.estimate_folds, 0)
        except InputError:  # the few labels so far are copies of each other
            inner = InnerFolds([])
        if not inner.folds:
            return CheckedFit(fit, inner)
        table = fit.patches.table
        features = extract_features(self._embedder.encoder, fit.patches, self._embedder.device).features
        by_fold = [self._project_without(table.iloc[train], table.iloc[test])(features) for train, test in inner.folds]
        logits = cross_validate(by_fold, fit.patches, inner.folds, self._settings)
        return CheckedFit(fit, inner, assess(logits, fit.patches, inner, self._leakage))

    def _project_without(self, train: pd.DataFrame, test: pd.DataFrame) -> Projection:
        """A projection learnt from none of the slides that a fold holds out, as a new slide's would be."""
        sample = self._embedder.sample
        assert sample
        rows = np.flatnonzero(find_unrelated(sample.patches.table, train, test))
        if not len(rows):  # the training slides are too small to be in the sample
            labelled = replace(self._labels.now.pool, table=train)
            return sample_pool(self._embedder.encoder, labelled, self._settings, self._embedder.device).fit_projection()
        if rows.tobytes() not in self._fold_projections:
            self._fold_projections[rows.tobytes()] = sample.fit_projection(rows)
        return self._fold_projections[rows.tobytes()]

    def probabilities(self, rows: slice | Rows = slice(None), from_model: bool = False) -> Embeddings | None:
        """(rows, classes), meaningless where not embedded. They are the given model's until there is a fit."""
        fit = None if from_model and self._model_targets else self.fit()
        if fit:
            assessment = self._checked and self._checked.assessment
            return fit.classifier.probabilities(
                self._embedder.embeddings[rows], assessment.temperature if assessment else 1
            )
        if not self._model_targets:
            return None
        spread = np.eye(len(self._labels.now.classes), dtype=np.float32)[self._model_targets]
        return self._embedder.predicted[rows] @ spread

    def suggestions(self, count: int, shown: Rows) -> Rows:
        """What to label next, given that the rows `shown` are about to be labelled."""
        now, ready = self._labels.now, self._embedder.ready.copy()
        if not ready.any():
            return np.zeros(0, np.int64)
        covered = np.union1d(now.training[ready[now.training]], shown)
        skip = np.flatnonzero(~ready | now.skipped | (now.targets != UNLABELLED))
        return pick_patches(self._embedder.embeddings, count, covered, self.probabilities(), now.pool.groups, skip)

    def similar(self, row: int, count: int, unlabelled_only: bool) -> tuple[Rows, Embeddings]:
        """The embedded rows most like this one, with their cosines."""
        if not self._embedder.wait_for(np.array([row]), QUERY_WAIT_S):
            raise InputError("This patch is not embedded yet. Try again in a moment.")
        wanted = self._embedder.ready & ~(unlabelled_only & (self._labels.now.targets != UNLABELLED))
        wanted[row] = False
        similarity = np.where(wanted, self._embedder.embeddings @ self._embedder.embeddings[row], -np.inf)
        rows = top_rows(similarity, count)
        return rows, similarity[rows]


def uncertainty(probabilities: Embeddings) -> Embeddings:
    """1 where the two likeliest classes tie, and 0 where one is certain."""
    top = np.sort(probabilities, axis=1)[:, -2:]
    return np.asarray(1 - top[:, -1] + top[:, 0], np.float32)
