"""What the labels so far say about the pool: probabilities, suggestions, look-alikes and an accuracy."""

import threading
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import Estimate, InnerFolds, estimate_from, inner_folds
from fewpatch.inference.projection import Embeddings
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.model import Model
from fewpatch.patches.patchset import UNLABELLED, PatchSet, Rows
from fewpatch.retrieval.active_learning import pick_patches
from fewpatch.retrieval.search import top_rows
from fewpatch.training.fit import PRETRAINED_ON_THEM
from fewpatch.training.probe.classifier import Classifier, fit_classifier, held_out_logits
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
class Assessment:
    """A fit under cross-validation. `right` says of each of its rows whether it was called rightly when held out."""

    fit: Fit
    inner: InnerFolds
    temperature: float = 1.0
    estimate: Estimate | None = None
    right: np.ndarray | None = None


class Learner:
    """Results are worked out when asked for, and kept until the labels change.

    Cross-validation takes several fits, so the overlay never waits for it: it uses the last temperature found.
    `seen` is what the encoder was trained on.
    """

    def __init__(
        self, labels: Labels, embedder: Embedder, settings: ProbeSettings, model: Model | None, seen: LeakageRecord
    ) -> None:
        self._labels, self._embedder, self._settings, self._seen = labels, embedder, settings, seen
        self._model_targets = [labels.given[name] for name in model.classes] if model else []
        self._fitting, self._assessing = threading.Lock(), threading.Lock()
        self._fit: Fit | None = None
        self._fitted_on: object = None
        self._assessment: Assessment | None = None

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

    def assess(self) -> Assessment | None:
        with self._assessing:
            fit = self.fit()
            if fit is None or self._assessment is None or self._assessment.fit is not fit:
                self._assessment = self._cross_validate(fit) if fit else None
            return self._assessment

    def _cross_validate(self, fit: Fit) -> Assessment:
        patches, embeddings = fit.patches, self._embedder.embeddings[fit.rows]
        try:
            inner = inner_folds(patches, self._settings.estimate_folds, 0)
        except InputError:  # the few labels so far are copies of each other
            inner = InnerFolds([])
        if not inner.folds:
            return Assessment(fit, inner)
        logits = held_out_logits(lambda _: embeddings, patches, inner.folds, self._settings)
        temperature = fit.classifier.calibrated(logits, patches.targets).temperature
        caveat = f"{inner.caveat} {PRETRAINED_ON_THEM if self._seen.touches(patches.table) else ''}".strip()
        estimate = estimate_from(softmax(logits / temperature, axis=1), patches, inner.method, caveat)
        return Assessment(fit, inner, temperature, estimate, logits.argmax(1) == patches.targets)

    def probabilities(self, rows: slice | Rows = slice(None), from_model: bool = False) -> Embeddings | None:
        """(rows, classes), meaningless where not embedded. They are the given model's until there is a fit."""
        if not (from_model and self._model_targets) and (fit := self.fit()):
            assessment = self._assessment
            classifier = replace(fit.classifier, temperature=assessment.temperature if assessment else 1.0)
            return classifier.probabilities(self._embedder.embeddings[rows])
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
