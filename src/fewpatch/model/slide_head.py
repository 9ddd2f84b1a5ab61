"""SlideHead: from the probabilities of a slide's tiles to those of the slide, and of its patient."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from scipy.special import softmax

from fewpatch.patches.bags import Unit
from fewpatch.settings import Settings

Floats = npt.NDArray[np.float64]


class SlideHead(Settings):
    """A slide's probabilities are softmax(scale * evidence + bias), if all classes are equally common.

    `labels_of` says what the training labels described. `normal` is the index of the class that has no finding; it is
    None where the findings are diffuse. The evidence for a class is a mean over the `top_share` of the tiles.
    """

    labels_of: Unit
    normal: NonNegativeInt | None
    top_share: float = Field(gt=0, le=1)
    scale: NonNegativeFloat = 1
    bias: tuple[float, ...] = ()

    def name_normal(self, classes: Sequence[str]) -> str | None:
        """Which of the model's classes has no finding."""
        return None if self.normal is None else classes[self.normal]

    def describe(self, classes: Sequence[str]) -> str:
        """The kind of finding, and how a slide is called by it."""
        if self.normal is None:
            return "diffuse, so a slide is called by the mean of all its tiles"
        top = f"{100 * self.top_share:g}%"
        return f"focal and absent from {classes[self.normal]!r}, so a slide is called by its top {top} of tiles"

    def pool_tiles(self, probabilities: npt.NDArray[np.floating]) -> Floats:
        """A slide's evidence (classes,) from its tiles' probabilities (tiles, classes)."""
        logits = np.log(probabilities.astype(np.float64).clip(min=1e-30))
        odds = logits - (logits.mean(1) if self.normal is None else logits[:, self.normal])[:, None]
        return np.asarray(np.sort(odds, axis=0)[-math.ceil(self.top_share * len(odds)) :].mean(0))

    def pool_slides(self, evidence: Floats, tiles: npt.ArrayLike) -> Floats:
        """A patient's evidence from that of their slides (slides, classes). A focal finding need be on only one."""
        return np.asarray(np.average(evidence, 0, np.asarray(tiles)) if self.normal is None else evidence.max(0))

    def probabilities(self, evidence: Floats) -> Floats:
        """From evidence whose last axis is the classes."""
        return np.asarray(softmax(self.scale * evidence + self.bias, axis=-1))
