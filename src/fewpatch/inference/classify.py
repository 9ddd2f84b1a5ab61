"""The one way to get a model's probabilities for a PatchSet."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fewpatch.console import progress
from fewpatch.inference.devices import pick_device
from fewpatch.inference.features import stream_features
from fewpatch.inference.near_ties import find_unsafe_patches, find_unsafe_tiles, measure_lead_error, measure_leads
from fewpatch.inference.precision import exact_runtime, fast_runtime
from fewpatch.inference.runtime import Precision, Runtime, run_encoder
from fewpatch.model.model import Model
from fewpatch.model.stored_features import check_origin
from fewpatch.model.token_head import add_context
from fewpatch.patches.patchset import Mask, PatchSet, Rows, split_rows

Floats32 = npt.NDArray[np.float32]

CHECKED_PATCHES = 32
MAX_UNSAFE = 0.75  # of the patches; past this the rounding is too large for a lead to vouch for any
HEAD_ROWS = 1024  # the head wakes torch's own threads, which then spin, so it runs seldom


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
    check_origin(model.encoder, patches)
    if patches.origin:
        return _classify_stored(model, patches)
    device = pick_device(device)
    count, side, classes = len(patches), model.encoder.token_side, len(model.classes)
    is_exact = precision == "float32" or count <= 4 * CHECKED_PATCHES  # checking would cost what it saves
    runtime = (exact_runtime if is_exact else fast_runtime)(model.encoder, device)
    logits = np.empty((count, side, side, classes), np.float16) if tokens and model.token_head else None
    found = Predictions(
        np.empty((count, classes), np.float32), np.empty(count, np.float32), np.empty(count, bool), runtime.name, logits
    )
    _fill_rows(found, model, patches, np.arange(count), runtime, "Classifying patches")
    if runtime.name != "float32":
        _settle_near_ties(found, model, patches, runtime)
    found.probabilities[~found.valid] = np.nan
    return found


def _classify_stored(model: Model, patches: PatchSet) -> Predictions:
    probabilities, ood = np.empty((len(patches), len(model.classes)), np.float32), np.empty(len(patches), np.float32)
    with progress("Classifying patches", len(patches)) as advance:
        for rows, features, _ in stream_features(model.encoder, patches):
            some = classify_features(model, features)
            probabilities[rows], ood[rows] = some.probabilities, some.ood
            advance(len(rows))
    return Predictions(probabilities, ood, np.ones(len(patches), bool), "feature files")


def _fill_rows(found: Predictions, model: Model, patches: PatchSet, rows: Rows, runtime: Runtime, task: str) -> None:
    """Run these rows of the patches, and write over what `found` has for them."""
    token_head = None if found.tokens is None else model.token_head
    readout = token_head.weight if token_head else None
    waiting: list[Tensor] = []
    start, width = 0, model.encoder.width
    with progress(task, len(rows)) as advance:
        for positions, outputs, valid in run_encoder(runtime, patches.take(rows), readout):
            waiting.append(outputs[:, :width])
            if token_head and found.tokens is not None:
                logits = outputs.numpy()[:, width:].reshape(-1, *found.tokens.shape[1:])
                found.tokens[rows[positions]] = logits + token_head.bias.numpy()
            found.valid[rows[positions]], done = valid, positions[-1] + 1
            advance(len(outputs))
            if done - start >= HEAD_ROWS or done == len(rows):
                some, where = classify_features(model, torch.cat(waiting)), rows[start:done]
                found.probabilities[where], found.ood[where] = some.probabilities, some.ood
                waiting, start = [], done


def _settle_near_ties(found: Predictions, model: Model, patches: PatchSet, fast: Runtime) -> None:
    """Run a sample again in float32 to measure the rounding, and then the patches that it could have changed."""
    exact, logits = exact_runtime(model.encoder, fast.device), _to_logits(found.probabilities)
    rows = np.linspace(0, len(patches) - 1, CHECKED_PATCHES).astype(int)
    settled, unsafe = np.zeros(len(patches), bool), np.zeros(len(patches), bool)
    # A CNN's tokens round so much that most tiles would be run twice.
    checks_tokens = found.tokens is not None and not fast.has_int8_convolutions
    if checks_tokens:
        chunks = split_rows(len(patches), HEAD_ROWS)
        leads = np.concatenate([measure_leads(_mix_tokens(found, model, chunk)) for chunk in chunks])
        sample = _mix_tokens(found, model, rows)
    token_sums = _sum_tokens(found)
    while len(rows):
        _fill_rows(found, model, patches, rows, exact, "Settling near ties")
        if checks_tokens and not settled.any():
            unsafe = find_unsafe_tiles(leads, measure_lead_error(sample, _mix_tokens(found, model, rows)))
        settled[rows] = True
        # Near ties may be of a tissue that the sample missed, and show a larger error than it did.
        unsafe |= find_unsafe_patches(logits, logits[settled], _to_logits(found.probabilities[settled]))
        rows = np.flatnonzero(~settled if unsafe.mean() > MAX_UNSAFE else unsafe & ~settled)
    if found.tokens is not None:  # rounding also shifts each class's logit throughout, which would move the shares
        shift = (_sum_tokens(found) - token_sums) / np.count_nonzero(settled) / model.encoder.token_side**2
        np.add(found.tokens, shift.astype(np.float32), out=found.tokens, where=~settled[:, None, None, None])


def _sum_tokens(found: Predictions) -> npt.NDArray[np.float64]:
    """Each class's logit, summed over all tokens."""
    return np.zeros(0) if found.tokens is None else found.tokens.sum((0, 1, 2), np.float64)


def _to_logits(probabilities: Floats32) -> Floats32:
    return np.asarray(np.log(probabilities.clip(1e-30)))


def _mix_tokens(found: Predictions, model: Model, rows: Rows) -> Floats32:
    """These tiles' logits as a map would have them, (tiles, tokens, classes), but for context from other tiles."""
    assert found.tokens is not None
    tokens = found.tokens[rows].astype(np.float32).transpose(1, 2, 0, 3)
    mixed = add_context(tokens.reshape(*tokens.shape[:2], -1), model.size_px * (model.mpp or 0))
    return mixed.reshape(-1, *tokens.shape[2:]).swapaxes(0, 1)
