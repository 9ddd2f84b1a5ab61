"""The one way to get a model's probabilities for a PatchSet."""

from dataclasses import replace
from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fewpatch.console import progress
from fewpatch.inference.devices import pick_device
from fewpatch.inference.features import stream_features
from fewpatch.inference.precision import exact_runtime, fast_runtime
from fewpatch.inference.predictions import Predictions
from fewpatch.inference.rounding import PILOT_PATCHES, fill_checked
from fewpatch.inference.runtime import Precision, Runtime, run_encoder
from fewpatch.model.model import Model
from fewpatch.model.stored_features import check_origin
from fewpatch.patches.patchset import PatchSet, Rows

HEAD_ROWS = 1024  # the head wakes torch's own threads, which then spin, so it runs seldom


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
    is_exact = precision == "float32" or count <= PILOT_PATCHES  # checking would cost what it saves
    runtime = (exact_runtime if is_exact else fast_runtime)(model.encoder, device)
    logits = np.empty((count, side, side, classes), np.float16) if tokens and model.token_head else None
    found = Predictions(
        np.empty((count, classes), np.float32), np.empty(count, np.float32), np.empty(count, bool), runtime.name, logits
    )
    fill = partial(_fill_rows, found, model, patches)
    if runtime.name == "float32":
        fill(np.arange(count), runtime, "Classifying patches")
    else:
        found = replace(found, runtime=fill_checked(found, model, runtime, fill))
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
