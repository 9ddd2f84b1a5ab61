"""The class-balanced logistic regression that `quick` fits on embeddings, and its calibration."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

from fewpatch.inference.projection import Embeddings
from fewpatch.model.head import rbf_kernel
from fewpatch.patches.patchset import UNLABELLED, PatchSet, Rows
from fewpatch.training.probe.label_propagation import guess_labels
from fewpatch.training.recipe import ProbeSettings
from fewpatch.training.weights import balance_weights

Logits = npt.NDArray[np.float32]

ABSENT = -1e4  # the logit of a class that had no label
JITTER = 1e-3  # keeps the kernel of near-identical landmarks invertible
TEMPERATURES = (0.05, 20.0)
ONE_THREAD_ROWS = 20_000

_POOLS = ThreadpoolController()


@dataclass(frozen=True, eq=False)
class Classifier:
    """`weight` is (classes, landmarks), or (classes, dimensions) where there are none. `bias` is (classes,)."""

    weight: Embeddings
    bias: Embeddings
    landmarks: Embeddings | None = None

    def logits(self, embeddings: Embeddings) -> Logits:
        return (
            embeddings if self.landmarks is None else _apply_kernel(embeddings, self.landmarks)
        ) @ self.weight.T + self.bias

    def probabilities(self, embeddings: Embeddings, temperature: float = 1) -> Embeddings:
        return np.asarray(softmax(self.logits(embeddings) / temperature, axis=1), np.float32)


def fit_classifier(
    embeddings: Embeddings, patches: PatchSet, settings: ProbeSettings, pool: Embeddings | None = None
) -> Classifier:
    """Fit on the embeddings (len(patches), dimensions) of labelled patches. A class with no label is never predicted.

    The labels guessed for the embeddings of an unlabelled `pool` together count as much as the real ones.
    """
    return fit_classifiers(embeddings, patches, settings, [settings.c], pool)[0]


def fit_classifiers(
    embeddings: Embeddings, patches: PatchSet, settings: ProbeSettings, cs: Sequence[float], pool: Embeddings | None
) -> list[Classifier]:
    """As `fit_classifier`, once for each value of `c`. All share one kernel."""
    with limit_threads(len(embeddings)):
        return _fit(embeddings, patches, settings, cs, pool)


def _fit(
    embeddings: Embeddings, patches: PatchSet, settings: ProbeSettings, cs: Sequence[float], pool: Embeddings | None
) -> list[Classifier]:
    present, targets, counts = np.unique(patches.targets), patches.targets, balance_weights(patches)
    if pool is not None and len(pool):
        guesses = guess_labels(embeddings, targets, pool)
        pool, guesses = pool[guesses != UNLABELLED], guesses[guesses != UNLABELLED]
        embeddings, targets = np.concatenate([embeddings, pool]), np.concatenate([targets, guesses])
        counts = np.concatenate([counts, len(patches) / len(present) / np.bincount(guesses)[guesses]])
    landmarks = None
    if settings.landmarks:
        # Nyström's method: in these coordinates the ordinary penalty is the kernel's own norm.
        landmarks = embeddings[np.random.default_rng(0).permutation(len(embeddings))[: settings.landmarks]]
        root = cholesky(
            _apply_kernel(landmarks, landmarks) + JITTER * np.eye(len(landmarks), dtype=np.float32), lower=True
        )
        embeddings = solve_triangular(root, _apply_kernel(embeddings, landmarks).T, lower=True).T
    fits = _fit_logistic_path(embeddings, targets, counts, [c / len(patches) ** 0.5 for c in cs], len(patches.classes))
    if landmarks is not None:
        fits = [(solve_triangular(root, weight.T, lower=True, trans="T").T, bias) for weight, bias in fits]
    return [Classifier(weight, bias, landmarks=landmarks) for weight, bias in fits]


def fit_logistic(
    inputs: Embeddings, targets: Rows, weights: npt.NDArray[np.floating], c: float, classes: int
) -> tuple[Embeddings, Embeddings]:
    """A logistic regression's weights (classes, dimensions) and biases. A class with no target is never predicted."""
    return _fit_logistic_path(inputs, targets, weights, [c], classes)[0]


def _fit_logistic_path(
    inputs: Embeddings, targets: Rows, weights: npt.NDArray[np.floating], cs: Sequence[float], classes: int
) -> list[tuple[Embeddings, Embeddings]]:
    """Each fit starts from the one before."""
    present, regression, fits = np.unique(targets), LogisticRegression(max_iter=1000, warm_start=True), []
    for c in cs:
        weight, bias = np.zeros((classes, inputs.shape[1]), np.float32), np.full(classes, ABSENT, np.float32)
        bias[present] = 0
        if len(present) > 1:
            with limit_threads(len(inputs)):
                regression.set_params(C=c).fit(inputs, targets, sample_weight=weights)
            fitted = present[-len(regression.coef_) :]  # of two classes, only the second gets weights
            weight[fitted], bias[fitted] = regression.coef_, regression.intercept_
        fits.append((weight, bias))
    return fits


def limit_threads(rows: int) -> AbstractContextManager[object]:
    """NumPy, SciPy and torch each keep spinning threads. Taking turns on small matrices, they starve each other."""
    limit: AbstractContextManager[object] = _POOLS.limit(limits=1 if rows <= ONE_THREAD_ROWS else None, user_api="blas")
    return limit


def _apply_kernel(embeddings: Embeddings, landmarks: Embeddings) -> Embeddings:
    return rbf_kernel(torch.from_numpy(embeddings), torch.from_numpy(landmarks)).numpy()


def fit_temperature(logits: Logits, targets: Rows, balanced: bool = False) -> tuple[float, float]:
    """The divisor of held-out logits that makes their probabilities most likely, and the log loss that it leaves.

    As in Platt's method, one imagined mistake is mixed in, so that a few right answers do not yield certainty.
    Patches whose class was absent from their fold say nothing about confidence, and are left out. With `balanced`,
    each class counts the same.
    """
    possible = logits > ABSENT / 2
    rows = np.flatnonzero(possible[np.arange(len(targets)), targets] & (possible.sum(1) > 1))
    if not len(rows):
        return 1.0, 0.0
    doubt = 1 / (len(rows) + 2)
    wanted = doubt * possible[rows] / possible[rows].sum(1, keepdims=True)
    wanted[np.arange(len(rows)), targets[rows]] += 1 - doubt
    if balanced:
        weights = 1 / np.bincount(targets[rows])[targets[rows]]
        wanted *= (weights / weights.mean())[:, None]

    def surprise(log_temperature: float) -> float:
        return -float((wanted * log_softmax(logits[rows].astype(float) / np.exp(log_temperature), axis=1)).sum())

    found = minimize_scalar(surprise, bounds=np.log(TEMPERATURES), method="bounded")
    return float(np.exp(found.x)), float(found.fun) / len(rows)


def match_temperature(logits: Logits, confidence: float) -> float:
    """The divisor of these logits at which their mean top probability is `confidence`."""

    def gap(log_temperature: float) -> float:
        return float(abs(softmax(logits / np.exp(log_temperature), axis=1).max(1).mean() - confidence))

    return float(np.exp(minimize_scalar(gap, bounds=np.log(TEMPERATURES), method="bounded").x))
