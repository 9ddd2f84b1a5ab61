"""From patches and a recipe to a model. Commands, plans and the demo all train through here."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fewpatch import __version__
from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import Estimate, estimate_from, find_label_errors, inner_folds
from fewpatch.inference.classify import from_features
from fewpatch.inference.devices import pick_device
from fewpatch.inference.features import Features, extract_features
from fewpatch.inference.projection import sample_rows
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.model import Model
from fewpatch.model.out_of_distribution import fit_out_of_distribution
from fewpatch.patches.patchset import PatchSet
from fewpatch.storage.files import digest
from fewpatch.training.finetune import ranks
from fewpatch.training.finetune.checkpoint import Checkpoint
from fewpatch.training.finetune.loop import TrainingLog, optimise
from fewpatch.training.probe.classifier import Logits, fit_temperature, matching_temperature
from fewpatch.training.probe.fit import fit_frozen
from fewpatch.training.recipe import Loop, Recipe
from fewpatch.training.start import Start, new_model, prepare_start, resolve_objective

SAMPLE_PATCHES = 512
NOVELTY_FOLDS = 5
PRETRAINED_ON_THEM = "The starting encoder was trained on some of these slides or pixels, so this is optimistic."
VALIDATION_FOLDS = 10  # one of which is set aside when a recipe picks its best epoch and has no validation data


@dataclass(frozen=True, eq=False)
class Fitted:
    """`outcome` is None for a frozen encoder. `doubtful` lists the labels most likely to be wrong, where known."""

    model: Model
    estimate: Estimate | None = None
    outcome: TrainingLog | None = None
    doubtful: pd.DataFrame | None = None


def fit(
    patches: PatchSet,
    recipe: Recipe,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    unlabelled: PatchSet | None = None,
    validation: PatchSet | None = None,
    checkpoint: Path | None = None,
) -> Fitted:
    """Train a classifier on the labelled rows of `patches`. The caller deletes `checkpoint` when done."""
    device, patches = pick_device(device), _usable(patches)
    validation = None if validation is None else validation.with_classes(patches.classes).labelled()
    if validation is not None and not len(validation):
        raise InputError(f"{validation.name}: the validation data has no labels. Label it, or leave out --validation.")
    if unlabelled is not None and recipe.head is None:
        raise InputError(f"recipe {recipe.name}: it cannot use --unlabelled. Use quick or best.")
    picks_epoch = recipe.loop is not None and recipe.loop.keep_best_epoch
    if picks_epoch and validation is None:
        patches, validation = _set_aside(patches, seed)
    start = prepare_start(recipe, patches, patches.size_px, seed)
    loop = recipe.loop and resolve_objective(recipe.loop, start)
    estimate = doubtful = outcome = None
    if recipe.head:
        inner = inner_folds(patches, recipe.head.estimate_folds, seed)
        frozen = fit_frozen(start.encoder, patches, recipe.head, inner, device, unlabelled)
        model = frozen.model
        if frozen.held_out is not None:
            method = inner.method + (" before fine-tuning" if loop else "")
            caveat = f"{inner.caveat} {PRETRAINED_ON_THEM if start.seen.touches(patches.table) else ''}".strip()
            estimate = estimate_from(frozen.held_out, patches, method, caveat)
            doubtful = find_label_errors(frozen.held_out, patches)
    elif loop:
        model = new_model(start.encoder, loop, patches, patches.size_px)
    if loop:
        sample = patches.take(sample_rows(patches, SAMPLE_PATCHES))
        before = from_features(model, extract_features(model.encoder, sample, device)) if recipe.head else None
        outcome = _optimise(model, patches, recipe, loop, seed, device, validation, checkpoint)
        vectors = extract_features(model.encoder, sample, device)
        model.ood = fit_out_of_distribution(vectors, inner_folds(sample, NOVELTY_FOLDS, seed).folds)
        if before:
            # Fine-tuning grows surer than it grows right, and has left no held-out slide to calibrate on.
            # So on its training patches it is made exactly as sure as the calibrated head that it began with.
            model.head.temperature *= matching_temperature(_logits(model, vectors), before.probabilities.max(1).mean())
    model.seen = start.seen.including(patches, "labelled")
    if unlabelled is not None:
        model.seen = model.seen.including(unlabelled, "unlabelled")
    if validation is not None:
        estimate = _validate(model, validation, picks_epoch, device)
    model.provenance = _provenance(recipe, start, seed, outcome) | {
        "labels": dict(zip(patches.classes, np.bincount(patches.targets).tolist(), strict=True)),
        "estimate": estimate and asdict(estimate),
    }
    return Fitted(model, estimate, outcome, doubtful)


def fit_encoder(
    patches: PatchSet,
    recipe: Recipe,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    checkpoint: Path | None = None,
) -> Fitted:
    """Train on crops of weakly labelled `patches`, and keep only the encoder: a Model with no classes."""
    if recipe.loop is None or recipe.head is not None:
        raise InputError(f"recipe {recipe.name}: pre-training needs a [loop] and no [head]. Use --recipe weak.")
    size_px = recipe.patch_size or patches.size_px
    start = prepare_start(recipe, patches, size_px, seed)
    loop = resolve_objective(recipe.loop, start)
    model = new_model(start.encoder, loop, patches, size_px)
    outcome = _optimise(model, patches, recipe, loop, seed, pick_device(device), None, checkpoint)
    head = Head(HeadInfo(proxies=model.head.info.proxies), model.encoder.width, 0)
    seen = start.seen.including(patches, "unlabelled")
    provenance = _provenance(recipe, start, seed, outcome) | {"weak_classes": len(patches.classes)}
    return Fitted(Model(model.encoder, head, (), size_px, patches.mpp, None, seen, provenance), outcome=outcome)


def _usable(patches: PatchSet) -> PatchSet:
    patches = patches.labelled()
    patches = patches.relabel(patches.table["label"].tolist())
    if len(patches.classes) < 2:
        found = f"only the class {patches.classes[0]!r}" if patches.classes else "no labels"
        raise InputError(
            f"{patches.name}: found {found}, and training needs at least two classes. "
            "Give a folder for each class, a sheet with a `label` column, or annotated slides."
        )
    return patches


def _set_aside(patches: PatchSet, seed: int) -> tuple[PatchSet, PatchSet]:
    for train, test in inner_folds(patches, VALIDATION_FOLDS, seed).folds:
        if len(set(patches.targets[train])) == len(patches.classes):
            return patches.take(train), patches.take(test)
    raise InputError(f"{patches.name}: too few labels to set some aside for picking the best epoch. Give --validation.")


def _optimise(
    model: Model,
    patches: PatchSet,
    recipe: Recipe,
    loop: Loop,
    seed: int,
    device: torch.device,
    validation: PatchSet | None,
    path: Path | None,
) -> TrainingLog:
    inputs = (
        patches.key,
        validation and validation.key,
        model.key(),
        recipe.model_dump(exclude={"init", "name"}),
    )
    checkpoint = Checkpoint(path, digest(inputs, seed, ranks.world(), __version__)) if path else None
    return optimise(model, patches, loop, recipe.augment, seed, device, validation, checkpoint)


def _validate(model: Model, validation: PatchSet, picked_epoch: bool, device: torch.device) -> Estimate:
    """Calibrate the model on validation data, and say how it does there."""
    features = extract_features(model.encoder, validation, device)
    shared = model.seen.touches(validation.table)
    model.head.temperature *= fit_temperature(_logits(model, features), validation.targets)[0]
    reasons = {
        "The best epoch was picked on them": picked_epoch,
        "They share slides or pixels with training": shared,
        "No slide or patient ids are known": validation.groups is None,
    }
    caveat = next((f"{reason}, so this is optimistic." for reason, holds in reasons.items() if holds), "")
    model.seen = model.seen.including(validation, "labelled")
    return estimate_from(from_features(model, features).probabilities, validation, "set aside for validation", caveat)


@torch.no_grad()
def _logits(model: Model, vectors: Features) -> Logits:
    return np.asarray(model.head(torch.from_numpy(vectors).float()))


def _provenance(recipe: Recipe, start: Start, seed: int, outcome: TrainingLog | None) -> dict[str, object]:
    settings = recipe.model_dump(mode="json", exclude={"name"}) | {"init": start.kind}
    return {"fewpatch": __version__, "recipe": settings, "seed": seed, **(asdict(outcome) if outcome else {})}
