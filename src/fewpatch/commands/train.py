"""`fewpatch train`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import NOT_ESTIMATED, Estimate
from fewpatch.model.model import Model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data, open_data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.splits import draw_labels
from fewpatch.storage.files import PathLike, write_csv
from fewpatch.storage.outputs import remember_content, was_changed
from fewpatch.training.finetune import ranks
from fewpatch.training.fit import fit
from fewpatch.training.output import model_output
from fewpatch.training.recipe import Recipe
from fewpatch.training.start import resolve_recipe


@dataclass(frozen=True, eq=False)
class Trained:
    """`doubtful` lists the suspected label errors; `doubtful_path` is where they were written, if any were."""

    model: Model
    path: Path
    estimate: Estimate | None
    doubtful: pd.DataFrame | None
    doubtful_path: Path | None

    def summary(self) -> str:
        model = self.model
        scale = f"{model.mpp:g} µm/px" if model.mpp else "an unknown µm/px (give --mpp to use it on slides)"
        lines = [
            f"Wrote {self.path}: {len(model.classes)} classes from {sum(model.provenance['labels'].values()):,} "
            f"labelled patches of {model.size_px} px at {scale}."
        ]
        if self.doubtful_path and self.doubtful is not None:
            lines.append(f"Suspected label errors ({len(self.doubtful):,}): {self.doubtful_path}")
        return "\n".join([*lines, str(self.estimate or NOT_ESTIMATED)])


def train(
    data: Data | Sequence[Data],
    out: PathLike,
    *,
    recipe: PathLike | Recipe = "quick",
    init: PathLike | None = None,
    labels_per_class: int | None = None,
    unlabelled: Data | None = None,
    validation: Data | None = None,
    backbone: str | None = None,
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
        labels_per_class: Use only this many labels of each class.
        unlabelled: More DATA, for semi-supervised learning.
        validation: Labelled DATA on which to calibrate, and to pick the best epoch.
        backbone: The encoder: a preset, a timm name, or "hf-hub:OWNER/NAME".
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
    chosen = resolve_recipe(recipe, changes, init=init, backbone=backbone, field_of_view=wanted, steps=steps)
    options = DataOptions(mpp, FieldOfView(chosen.patch_size, chosen.mpp), patients, slide_options, seed)
    with ranks.join(device) as mine, model_output(path, encoder=False, init=chosen.init_file) as checkpoint:
        if ranks.world() > 1 and chosen.loop is None:
            raise InputError(f"recipe {chosen.name}: it takes no steps to share among ranks. Run it without torchrun.")
        patches = open_data(data, options)
        if labels_per_class is not None and patches.classes:
            patches = patches.take(draw_labels(patches, labels_per_class, seed))
        options = options.at(patches.size_px, patches.mpp)
        pool = None if unlabelled is None else open_data(unlabelled, replace(options, tiles="all"))
        held_out = None if validation is None else open_data(validation, options.for_testing())
        fitted = fit(
            patches, chosen, seed=seed, device=mine, unlabelled=pool, validation=held_out, checkpoint=checkpoint
        )
        errors_path = None
        if ranks.rank() == 0:
            fitted.model.save(path)
            errors_path = _write_label_errors(fitted.label_errors, path)
    return Trained(fitted.model, path, fitted.estimate, fitted.label_errors, errors_path)


def _write_label_errors(errors: pd.DataFrame | None, model: Path) -> Path | None:
    """An earlier list is replaced only if nobody has typed in it. Otherwise the new one gets a number."""
    endings = itertools.chain(["doubtful"], (f"doubtful-{number}" for number in itertools.count(2)))
    paths = (model.with_name(f"{model.name}.{ending}.csv") for ending in endings)
    path = next(path for path in paths if not was_changed(path))
    if errors is None or errors.empty:
        path.unlink(missing_ok=True)
        return None
    write_csv(path, errors)
    remember_content(path)
    return path
