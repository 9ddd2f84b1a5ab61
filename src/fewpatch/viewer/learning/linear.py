"""The linear head of the quick fits, and a logistic regression that starts from given logits."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from fewpatch.inference.projection import Embeddings

MAX_STEPS = 60


@dataclass(frozen=True, eq=False)
class Linear:
    """Logits are `inputs @ weight + bias`, with a column for each of the classes `targets`."""

    weight: Embeddings
    bias: Embeddings
    targets: list[int]

    def __call__(self, inputs: Embeddings) -> Embeddings:
        return inputs @ self.weight + self.bias


def fit_offsets(inputs: Embeddings, weights: Embeddings, logits: Embeddings, c: float, targets: list[int]) -> Linear:
    """What to add to these logits (n, classes) so that they fit the labels' `weights` (n, classes), which may be soft.

    It is a logistic regression, with scikit-learn's `c`, whose penalty draws it towards the logits as they are.
    """
    totals, total = weights.sum(1, keepdims=True), float(weights.sum())
    shape = inputs.shape[1] + 1, weights.shape[1]

    def measure_loss(flat: Embeddings) -> tuple[float, Embeddings]:
        values = flat.reshape(shape).astype(np.float32)
        logs = log_softmax(logits + inputs @ values[:-1] + values[-1], axis=1)
        errors = np.exp(logs) * totals - weights
        loss = np.square(values[:-1], dtype=float).sum() / (2 * c) - (weights * logs).sum(dtype=float)
        slope = np.vstack([inputs.T @ errors + values[:-1] / c, errors.sum(0)])
        return loss / total, slope.ravel().astype(float) / total

    options = {"maxiter": MAX_STEPS, "gtol": 1e-4}
    found = minimize(measure_loss, np.zeros(math.prod(shape)), jac=True, method="L-BFGS-B", options=options)
    values = found.x.reshape(shape).astype(np.float32)
    return Linear(values[:-1], values[-1], targets)
