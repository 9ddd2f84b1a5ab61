"""Predictions: what a model says of each patch."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from fewpatch.patches.patchset import Mask

Floats32 = npt.NDArray[np.float32]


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
