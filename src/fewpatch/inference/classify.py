"""The one way to get a model's probabilities for a PatchSet."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fewpatch.console import progress
from fewpatch.inference.devices import pick_device
from fewpatch.inference.runtime import Precision, Runtime, cached_runtime, choose_runtime, run_encoder
from fewpatch.model.model import Model
from fewpatch.patches.patchset import PatchSet, Rows

Floats32 = npt.NDArray[np.float32]

CHECKED_PATCHES = 32
MAX_MEAN_DRIFT = 0.02  # of the probability that moves most in each patch
MAX_CHANGED = 0.0015  # the share of labels that may be expected to differ from float32's
HEAD_ROWS = 1024  # the head wakes torch's own threads, which then spin, so it runs seldom
MAX_NEAR_TIES = 0.25  # with more, running them twice would cost what was saved


@dataclass(frozen=True, eq=False)
class Predictions:
    """`probabilities` is (patches, classes). `novelty` is (patches,), and above 1 where unlike all training data."""

    probabilities: Floats32
    ood: Floats32
    runtime: str = ""

    @property
    def unfamiliar(self) -> npt.NDArray[np.bool_]:
        return self.ood > 1


@torch.no_grad()
def from_features(model: Model, features: Tensor | npt.NDArray[np.floating]) -> Predictions:
    """Predictions from the features (patches, width) that the model's encoder gave, such as cached embeddings."""
    features = torch.as_tensor(features).float()
    return Predictions(model.head(features).softmax(1).numpy(), model.ood(features).numpy())


def classify(
    model: Model, patches: PatchSet, device: str | torch.device = "auto", precision: Precision = "auto"
) -> Predictions:
    """Run the model over patches at its own size and resolution. Memory does not grow with the pixels read.

    Where the arithmetic is faster than float32, patches whose label it might have changed are run again in float32.
    """
    device = pick_device(device)
    probabilities = np.empty((len(patches), len(model.classes)), np.float32)
    ood = np.empty(len(patches), np.float32)
    if len(patches) <= 4 * CHECKED_PATCHES:
        precision = "float32"  # checking anything faster would cost what it saves
    error = 0.0

    def agrees(fast_features: Tensor, exact_features: Tensor) -> bool:
        nonlocal error
        fast, exact = (from_features(model, features).probabilities for features in (fast_features, exact_features))
        error = _lead_error(fast, exact)
        drift = np.abs(fast - exact).max(1).mean()
        return bool(drift <= MAX_MEAN_DRIFT and _near_ties(_leads(fast, fast), error).mean() <= MAX_NEAR_TIES)

    def fill(runtime: Runtime, rows: Rows, description: str) -> None:
        waiting: list[Tensor] = []
        start = done = 0
        with progress(description, len(rows)) as advance:
            for features in run_encoder(runtime, patches.take(rows)):
                waiting.append(features)
                done += len(features)
                advance(len(features))
                if done - start >= HEAD_ROWS or done == len(rows):
                    some, where = from_features(model, torch.cat(waiting)), rows[start:done]
                    probabilities[where], ood[where] = some.probabilities, some.ood
                    waiting, start = [], done

    runtime = choose_runtime(model.encoder, patches, device, precision, agrees, CHECKED_PATCHES, allow_int8=True)
    fill(runtime, np.arange(len(patches)), "Classifying patches")
    if runtime.name != "float32":
        fast, leads = probabilities.copy(), _leads(probabilities, probabilities)
        settled = np.zeros(len(patches), bool)
        while len(rows := np.flatnonzero(~settled & _near_ties(leads, error))):
            fill(cached_runtime(model.encoder, device, torch.float32), rows, "Settling near ties")
            settled[rows] = True
            # Near ties may be of a tissue that the sample missed, and show a larger error than it did.
            error = _lead_error(fast[settled], probabilities[settled])
    return Predictions(probabilities, ood, runtime.name)


def _leads(probabilities: Floats32, ranking: Floats32) -> Floats32:
    """By how much, in logits, each patch's first class in `ranking` leads its second."""
    pair = np.take_along_axis(probabilities, ranking.argsort(1)[:, -2:], axis=1)
    return np.asarray(np.diff(np.log(pair.clip(1e-30)))[:, 0], np.float32)


def _lead_error(fast: Floats32, exact: Floats32) -> float:
    return float(np.sqrt(np.mean((_leads(fast, exact) - _leads(exact, exact)) ** 2)))


def _near_ties(leads: Floats32, error: float) -> npt.NDArray[np.bool_]:
    """The fewest patches to run again, if leads have normal errors of this size, to expect MAX_CHANGED in the rest."""
    safest_first = np.argsort(-leads, kind="stable")
    chances = torch.special.ndtr(torch.from_numpy(-leads[safest_first] / max(error, 1e-12))).numpy()
    ties = np.zeros(len(leads), bool)
    ties[safest_first] = chances.cumsum(dtype=np.float64) > MAX_CHANGED * len(leads)
    return ties
