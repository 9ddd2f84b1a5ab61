"""`fewpatch train`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy.typing as npt
import pandas as pd

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import NOT_ESTIMATED, Estimate
from fewpatch.evaluation.methods import describe_model
from fewpatch.model.model import Model
from fewpatch.model.stored_features import StoredFeatures
from fewpatch.patches.bags import find_bags, refuse_bags
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data, attach_labels, has_features, open_data
from fewpatch.patches.options import DataOptions, LabelsOf, SlideOptions
from fewpatch.reports.citations import cite
from fewpatch.reports.result import Result
from fewpatch.storage.files import PathLike
from fewpatch.training.finetune import ranks
from fewpatch.training.fit import choose_labels, fit, fit_slide_labels
from fewpatch.training.output import describe_losses, model_output, write_label_errors, write_loss_curve
from fewpatch.training.recipe import Recipe
from fewpatch.training.start import resolve_recipe

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Trained(Result):
    """`doubtful` lists the suspected label errors; `doubtful_path` is where they were written, if any were.

    From labels of slides or patients, `table` has the call on each when it was held out. After fine-tuning, `losses`
    has the loss by step, and `losses_path` is its picture.
    """

    model: Model
    path: Path
    estimate: Estimate | None
    doubtful: pd.DataFrame | None
    doubtful_path: Path | None
    table: pd.DataFrame | None = None
    losses: pd.Series | None = None
    losses_path: Path | None = None

    @property
    def methods(self) -> str:
        """A paragraph for a paper, with its references."""
        return cite(describe_model(self.model))

    def summary(self) -> str:
        model, head = self.model, self.model.slide_head
        scale = f"{model.mpp:g} µm/px" if model.mpp else "an unknown µm/px (give --mpp to use it on slides)"
        bags = f"{head.labels_of}s, in " if head else ""
        inputs = f"patches of {model.size_px} px at {scale}"
        if isinstance(model.encoder, StoredFeatures):
            inputs = f"tiles with {model.encoder.origin}"
        lines = [
            f"Wrote {self.path}: {len(model.classes)} classes from {sum(model.provenance['labels'].values()):,} "
            f"labelled {bags}{inputs}."
        ]
        if head:
            lines.append(
                f"The findings are taken to be {head.describe(model.classes)}. If that is wrong, see --normal."
            )
        if head and self.table is not None:
            wrong = self.table[head.labels_of][self.table["label"] != self.table["predicted"]]
            lines.append(f"Called wrongly when held out: {listed(wrong) or 'none'}.")
        if self.losses is not None:
            lines.append(describe_losses(self.losses, self.losses_path))
        if self.doubtful_path and self.doubtful is not None:
            lines.append(f"Suspected label errors ({len(self.doubtful):,}): {self.doubtful_path}")
        return "\n".join([*lines, str(self.estimate or NOT_ESTIMATED)])

    def plot(self) -> "Figure":
        """The loss of fine-tuning, the held-out calls on slides or patients, or else the count of labels."""
        from fewpatch.reports import plots

        if self.losses is not None:
            return plots.plot_losses(self.losses)
        if self.estimate and self.estimate.cohort:
            return plots.plot_confusion(self.estimate.cohort.main.confusion, self.model.classes, "When held out")
        return plots.plot_counts(pd.Series(self.model.provenance["labels"]), "Labels")


def train(
    data: Data | Sequence[Data],
    out: PathLike,
    *,
    recipe: PathLike | Recipe = "quick",
    init: PathLike | None = None,
    labels: npt.ArrayLike | None = None,
    labels_of: LabelsOf | None = None,
    normal: str | None = None,
    labels_per_class: int | None = None,
    unlabelled: Data | None = None,
    validation: Data | None = None,
    backbone: str | None = None,
    features: PathLike | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    seed: int = 0,
    device: str = "auto",
) -> Trained:
    """Train a classifier, and estimate its accuracy on unseen patients. A killed run resumes.

    Args:
        data: The labelled DATA, or a list of several, such as annotated slides and a table from `suggest`.
        mpp, at_mpp, patch_size, patients, slide_options: How to read it. See `load`.
        out: The model file to write.
        recipe, changes: See `load_recipe`.
        init: The starting weights: "random", "imagenet", or a file such as `pretrain` writes.
        labels: A class for each image, where `data` is arrays or PIL images.
        labels_of: What a label describes: a "patch", a "slide" or a "patient". The last two are learned from by
            multiple-instance learning. By default a whole slide's label is of the slide, and others are of patches.
        normal: With labels of slides or patients, the class that has no finding. By default it is found out.
        labels_per_class: Use only this many labels of each class.
        unlabelled: More DATA, for semi-supervised learning.
        validation: Labelled DATA on which to calibrate, and to pick the best epoch.
        backbone: The encoder: a preset, a timm name, "hf-hub:OWNER/NAME", a folder, or "NAME=PATH" for local weights.
        features: A folder of TRIDENT, CLAM or STAMP files, to use in place of an encoder.
        steps: Fine-tune for this many steps, instead of the recipe's epochs.
        seed: Decides every random choice.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".

    Returns:
        The model, its estimated accuracy, and any suspected label errors.

    Raises:
        InputError: There are fewer than two classes, or a file, an option or `out` cannot be used.

    Example:
        >>> print(fewpatch.train("slides", "model.safetensors", labels_per_class=12).estimate)
    """
    wanted, path = FieldOfView(patch_size, at_mpp), Path(out)
    is_stored = has_features(data, features)
    chosen = resolve_recipe(
        recipe, changes, init=init, backbone=backbone, field_of_view=wanted, steps=steps, has_features=is_stored
    )
    options = DataOptions(
        mpp,
        FieldOfView(chosen.patch_size, chosen.mpp),
        patients,
        slide_options,
        seed,
        labels_of=labels_of,
        features=features,
    )
    with ranks.join(device) as mine, model_output(path, encoder=False, init=chosen.init_file) as checkpoint:
        if ranks.world() > 1 and chosen.loop is None:
            raise InputError(f"recipe {chosen.name}: it takes no steps to share among ranks. Run it without torchrun.")
        patches = open_data(attach_labels(data, labels), options)
        if find_bags(patches.table):
            if any(option is not None for option in (labels_per_class, unlabelled, validation)):
                raise InputError(
                    f"{patches.name}: --labels-per-class, --unlabelled and --validation need labels of patches. "
                    "Leave them out or, if each slide is wholly of its class, give --labels-of patch."
                )
            fitted = fit_slide_labels(patches, chosen, normal=normal, seed=seed, device=mine)
        elif normal is not None:
            raise InputError(f"{patches.name}: --normal needs labels of slides. Give --labels-of, or leave it out.")
        else:
            patches = choose_labels(patches, labels_per_class, seed)
            options = options.at(patches.size_px, patches.mpp)
            pool = None if unlabelled is None else open_data(unlabelled, replace(options, tiles="all"))
            held_out = None if validation is None else open_data(validation, options.for_testing())
            if held_out is not None:
                refuse_bags(held_out, "--validation")
            fitted = fit(
                patches, chosen, seed=seed, device=mine, unlabelled=pool, validation=held_out, checkpoint=checkpoint
            )
        errors_path = losses_path = None
        losses = fitted.log.curve if fitted.log else None
        if ranks.rank() == 0:
            fitted.model.save(path)
            errors_path, losses_path = write_label_errors(fitted.label_errors, path), write_loss_curve(losses, path)
    return Trained(
        fitted.model, path, fitted.estimate, fitted.label_errors, errors_path, fitted.held_out, losses, losses_path
    )
