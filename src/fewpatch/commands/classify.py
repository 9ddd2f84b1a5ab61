"""`fewpatch.classify`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from fewpatch.console import counted, listed
from fewpatch.inference.classify import classify as classify_patches
from fewpatch.inference.model_data import open_for_model
from fewpatch.inference.predictions import Predictions
from fewpatch.inference.runtime import Precision
from fewpatch.model.model import Model, load_model
from fewpatch.patches.loading import Data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.sources.arrays import tabulate_images
from fewpatch.reports.result import Result
from fewpatch.storage.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Classified(Predictions, Result):
    """Predictions, and the same as a `table` of `id`, `x`, `y`, `prediction`, `prob_<class>` and `unfamiliar`."""

    table: pd.DataFrame = field(kw_only=True)

    def summary(self) -> str:
        counts = listed((f"{count:,} {name}" for name, count in self._count_calls().items()), 10)
        return f"Classified {counted(self.valid.sum(), 'patch')}: {counts}. Unfamiliar: {self.unfamiliar.sum():,}."

    def plot(self) -> "Figure":
        """The count of each predicted class."""
        from fewpatch.reports import plots

        return plots.plot_counts(self._count_calls(), "Patches")

    def _count_calls(self) -> pd.Series:
        return self.table["prediction"][self.valid].value_counts().sort_index()


def classify(
    model: PathLike | Model,
    patches: Data,
    device: str | torch.device = "auto",
    precision: Precision = "auto",
    tokens: bool = False,
    *,
    mpp: float | None = None,
) -> Classified:
    """Run a model over patches, and write nothing. They are cropped or resampled to its field of view.

    Args:
        model: A model file, or a Model from `load_model` or `train`.
        patches: Anything that `load` takes: arrays, PIL images, a data frame, a path or a PatchSet.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        precision: "auto" uses a lower precision where it agrees with "float32", and runs near ties again in that.
        tokens: Also classify each token, if the model has a token head.
        mpp: The µm/px of images that state none. By default they are taken to have the model's.

    Returns:
        Each patch's probabilities, and whether it is unlike the training data. Images keep their order.

    Raises:
        InputError: The patches cannot be read or do not fill the model's field of view, or there is no such device.

    Example:
        >>> fewpatch.classify("model.safetensors", [Image.open("a.png"), Image.open("b.png")]).table
    """
    model = load_model(model)
    if isinstance(patches, list | tuple):  # as one DATA, so that equal images each keep their row
        patches = tabulate_images(patches)
    options = DataOptions(mpp, tiles="all")
    opened = open_for_model(patches, options, model)
    found = classify_patches(model, opened, device, precision, tokens)
    table = opened.table[["id", "x", "y"]].reset_index(drop=True)
    table["prediction"] = np.where(found.valid, np.array(model.classes)[found.probabilities.argmax(1)], "")
    table[[f"prob_{name}" for name in model.classes]] = found.probabilities
    return Classified(**vars(found), table=table.assign(unfamiliar=found.unfamiliar))
