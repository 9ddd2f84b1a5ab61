"""`fewpatch pretrain`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from fewpatch.console import log
from fewpatch.model.model import Model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data, open_data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.reports.result import Result
from fewpatch.storage.files import PathLike
from fewpatch.training.finetune import ranks
from fewpatch.training.fit import fit_encoder
from fewpatch.training.output import describe_losses, model_output, write_loss_curve
from fewpatch.training.recipe import Recipe
from fewpatch.training.start import resolve_recipe
from fewpatch.training.weak_labels import LabelBy, assign_weak_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Pretrained(Result):
    """`encoder` is a Model with no classes. `label_by` is the weak label that was used.

    `losses` has the loss by step, and `losses_path` is its picture.
    """

    encoder: Model
    path: Path
    label_by: str
    losses: pd.Series
    losses_path: Path | None

    def summary(self) -> str:
        encoder, made = self.encoder, self.encoder.provenance
        scale = f"{encoder.mpp:g} µm/px" if encoder.mpp else "an unknown µm/px"
        return (
            f"Wrote {self.path}: {made['steps']:,} steps on {encoder.size_px} px crops at {scale}, with each of "
            f"{made['weak_classes']:,} {self.label_by}s as a class.\n"
            f"{describe_losses(self.losses, self.losses_path)}\n"
            f"Next: fewpatch train DATA --init {self.path} -o MODEL"
        )

    def plot(self) -> "Figure":
        """The loss."""
        from fewpatch.reports import plots

        return plots.plot_losses(self.losses)


def pretrain(
    data: Data,
    out: PathLike,
    *,
    recipe: PathLike | Recipe = "weak",
    objective: Literal["proxynca", "classification"] | None = None,
    label_by: LabelBy = "auto",
    init: PathLike | None = None,
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    slide_options: SlideOptions = SlideOptions(),
    seed: int = 0,
    device: str = "auto",
) -> Pretrained:
    """Learn an encoder with no expert label, by telling where each random crop is from. A killed run resumes.

    Args:
        data, mpp, at_mpp, slide_options: Large images or slides, and how to read them. See `load`.
        out: The encoder file to write.
        objective: The loss. By default, the recipe's.
        label_by: The weak label. "auto" takes the first of slide, folder and image that gives two classes.
        patch_size: The side of the crops in pixels. By default, the recipe's.
        recipe, init, backbone, steps, changes, seed, device: See `train`.

    Returns:
        The encoder, whose `path` is for `train`'s `init`.

    Raises:
        InputError: There are fewer than two weak classes, or a file, an option or `out` cannot be used.

    Example:
        >>> fewpatch.pretrain("slides", "encoder.safetensors", steps=2000)
    """
    changes, wanted, path = {"loop.objective": objective, **(changes or {})}, FieldOfView(patch_size, at_mpp), Path(out)
    chosen = resolve_recipe(recipe, changes, init=init, backbone=backbone, field_of_view=wanted, steps=steps)
    options = DataOptions(mpp, FieldOfView(chosen.patch_size, chosen.mpp, whole=True), None, slide_options, seed)
    with ranks.join(device) as mine, model_output(path, encoder=True, init=chosen.init_file) as checkpoint:
        images = open_data(data, options)
        patches, kind = assign_weak_labels(images, label_by)
        if kind == "folder" and label_by == "auto":
            log.warning("Each folder is taken to be one slide. If the folders are classes, give --label-by image.")
        fitted = fit_encoder(patches, chosen, seed=seed, device=mine, checkpoint=checkpoint)
        assert fitted.log
        losses_path = None
        if ranks.rank() == 0:
            fitted.model.save(path)
            losses_path = write_loss_curve(fitted.log.curve, path)
    return Pretrained(fitted.model, path, kind, fitted.log.curve, losses_path)
