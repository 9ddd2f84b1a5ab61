"""Checking an export against the model that it was made from."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fewpatch.errors import FewpatchError
from fewpatch.inference.generated_patches import generate_patches
from fewpatch.model.model import Model
from fewpatch.model.pixels import to_unit

Target = Literal["onnx", "wsinfer", "timm"]
CHECKED_PATCHES = 5
MAX_DIFFERENCE = 1e-3
MAX_LOG_DIFFERENCE = 0.05  # probabilities near 0 and 1 would hide a fault from the limit above


@torch.no_grad()
def check_export(model: Model, exported: Callable[[Tensor], Tensor], to: Target) -> float:
    """The largest difference between the export's results and the model's. One that is too large is refused."""
    images = to_unit(torch.from_numpy(generate_patches(CHECKED_PATCHES, model.size_px))).contiguous()
    expected = (model(images).softmax(1) if model.classes else model.encoder(images)).numpy()
    # Two sizes of batch, neither of them the traced one.
    found = torch.cat([exported(images[:1]), exported(images[1:])]).numpy()
    difference = float(np.abs(found - expected).max() / max(1, np.abs(expected).max()))
    in_logs = np.abs(np.log(found.clip(1e-20) / expected.clip(1e-20))).max() if model.classes else 0
    if not (difference <= MAX_DIFFERENCE and in_logs <= MAX_LOG_DIFFERENCE):
        raise FewpatchError(
            f"The {to} export of {model.encoder.info.name} gives other results than fewpatch, so nothing was written. "
            "Try another --to, or another --backbone."
        )
    return difference
