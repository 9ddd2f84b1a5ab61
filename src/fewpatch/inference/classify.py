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
from fewpatch.patches.patchset import Mask, PatchSet, Rows

Floats32 = npt.NDArray[np.float32]

CHECKED_PATCHES = 32
MAX_MEAN_DRIFT = 0.02  # of the probability that moves most in each patch
MAX_CHANGED = 0.0015  # the share of labels that may be expected to differ from float32's
HEAD_ROWS = 1024  # the head wakes torch's own threads, which then spin, so it runs seldom
MAX_NEAR_TIES = 0.25  # with more, running them twice would cost what was saved


@dataclass(frozen=True, eq=False)
class Predictions:
    """What `classify` gives, with a row for each patch.

    Attributes:
        probabilities: (patches, classes), in the order of the model's classes. NaN where a patch is not valid.
        ood: The out-of-distribution score, which is over 1 where a patch is `unfamiliar`.
        valid: False where a patch lies on a damaged part of its slide.
        runtime: The precision that the encoder ran at.
        tokens: If asked for, each token's logits before they get their context: (patches, side, side, classes).
    """

    probabilities: Floats32
    ood: Floats32
    valid: Mask
    runtime: str = ""
    tokens: npt.NDArray[np.float16] | None = None

    @property
    def unfamiliar(self) -> Mask:
        return self.ood > 1


@torch.no_grad()
def classify_features(model: Model, features: Tensor | npt.NDArray[np.floating]) -> Predictions:
    """Predictions from the features (patches, width) that the model's encoder gave, such as cached ones."""
    features = torch.as_tensor(features).float()
    probabilities = model.head(features).softmax(1)
    ood = model.ood(features, model.head, probabilities)
    return Predictions(probabilities.numpy(), ood.numpy(), np.ones(len(features), bool))


def classify(
    model: Model,
    patches: PatchSet,
    device: str | torch.device = "auto",
    precision: Precision = "auto",
    tokens: bool = False,
) -> Predictions:
    """Run a model over patches, and write nothing. Memory does not grow with the pixels read.

    Args:
        model: From `load_model` or `train`.
        patches: From `load`, with the model's `size_px` and `mpp`.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        precision: "auto" uses a lower precision where it agrees with "float32", and runs near ties again in that.
        tokens: Also classify each token, if the model has a token head.

    Returns:
        Each patch's probabilities, and whether it is unlike the training data.

    Raises:
        InputError: There is no such device, or too much of a slide cannot be read.

    Example:
        >>> patches = fewpatch.load("slide.svs", size_px=model.size_px, at_mpp=model.mpp, tiles="all")
        >>> fewpatch.classify(model, patches).probabilities.argmax(1)
    """
    device = pick_device(device)
    probabilities = np.empty((len(patches), len(model.classes)), np.float32)
    ood, valid = np.empty(len(patches), np.float32), np.empty(len(patches), bool)
    if len(patches) <= 4 * CHECKED_PATCHES:
        precision = "float32"  # checking anything faster would cost what it saves
    error, width, side = 0.0, model.encoder.width, model.encoder.token_side
    token_head = model.token_head if tokens else None
    logits = np.empty((len(patches), side, side, len(model.classes)), np.float16) if token_head else None

    def agrees(fast_features: Tensor, exact_features: Tensor) -> bool:
        nonlocal error
        fast, exact = (classify_features(model, features).probabilities for features in (fast_features, exact_features))
        error = _lead_error(fast, exact)
        drift = np.abs(fast - exact).max(1).mean()
        return bool(drift <= MAX_MEAN_DRIFT and _near_ties(_leads(fast, fast), error).mean() <= MAX_NEAR_TIES)

    def fill(runtime: Runtime, rows: Rows, description: str) -> None:
        waiting: list[Tensor] = []
        start = 0
        with progress(description, len(rows)) as advance:
            for positions, features, readable in run_encoder(
                runtime, patches.take(rows), token_head.weight if token_head else None
            ):
                waiting.append(features[:, :width])
                if token_head and logits is not None:
                    logits[rows[positions]] = (
                        features.numpy()[:, width:].reshape(-1, *logits.shape[1:]) + token_head.bias.numpy()
                    )
                valid[rows[positions]], done = readable, positions[-1] + 1
                advance(len(features))
                if done - start >= HEAD_ROWS or done == len(rows):
                    some, where = classify_features(model, torch.cat(waiting)), rows[start:done]
                    probabilities[where], ood[where] = some.probabilities, some.ood
                    waiting, start = [], done

    runtime = choose_runtime(model.encoder, patches, device, precision, agrees, CHECKED_PATCHES, allow_int8=True)
    fill(runtime, np.arange(len(patches)), "Classifying patches")
    if runtime.name != "float32":
        fast, leads = probabilities.copy(), _leads(probabilities, probabilities)
        settled, ties = np.zeros(len(patches), bool), _near_ties(leads, error)
        while ties.any():
            fill(cached_runtime(model.encoder, device, torch.float32), np.flatnonzero(ties), "Settling near ties")
            settled |= ties
            # Near ties may be of a tissue that the sample missed, and show a larger error than it did.
            ties = ~settled & _near_ties(leads, _lead_error(fast[settled], probabilities[settled]))
    probabilities[~valid] = np.nan
    return Predictions(probabilities, ood, valid, runtime.name, logits)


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
