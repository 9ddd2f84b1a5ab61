"""From patches and a recipe to a complete model. Commands, plans and the demo all train through here."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from fewpatch import __version__
from fewpatch.console import listed, log
from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import Estimate, estimate_accuracy, find_label_errors, inner_folds
from fewpatch.inference.devices import pick_device
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import ProjectionSettings, collect_features, sample_rows
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import IDS_UNCHECKED, LeakageRecord
from fewpatch.model.model import Model
from fewpatch.model.out_of_distribution import OutOfDistribution, fit_out_of_distribution
from fewpatch.model.published import name_backbone
from fewpatch.patches.bags import BAG_COLUMNS
from fewpatch.patches.patchset import PatchSet, list_classes
from fewpatch.patches.sources.listing import SPLIT_NAMES
from fewpatch.patches.splits import draw_at_most, draw_labels
from fewpatch.training.finetune.loop import TrainingLog, optimise
from fewpatch.training.finetune.step import Network
from fewpatch.training.probe.classifier import Logits, fit_temperature, match_temperature
from fewpatch.training.probe.fit import PRETRAINED_ON_THEM, fit_probe
from fewpatch.training.probe.tokens import fit_token_head
from fewpatch.training.recipe import Recipe, recipe_names
from fewpatch.training.slide_labels import choose_tiles, fit_bag_probe, list_normals
from fewpatch.training.start import prepare_start

SAMPLE_PATCHES = 512
MAX_STORED_LABELS = 10_000  # with no encoder to wait for, the head is all the wait
VALIDATION_FOLDS = 10  # one of which is set aside when a recipe picks its best epoch and has no validation data


@dataclass(frozen=True, eq=False)
class Fitted:
    """`log` is None for a frozen encoder. `label_errors` lists the labels most likely to be wrong, where known.

    From labels of slides or patients, `held_out` has the call on each in the cross-validation.
    """

    model: Model
    estimate: Estimate | None = None
    log: TrainingLog | None = None
    label_errors: pd.DataFrame | None = None
    held_out: pd.DataFrame | None = None


def fit(
    patches: PatchSet,
    recipe: Recipe,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    unlabelled: PatchSet | None = None,
    validation: PatchSet | None = None,
    checkpoint: Path | None = None,
    for_maps: bool = True,
) -> Fitted:
    """Train a classifier on the labelled rows of `patches`, with a token head if it is `for_maps`.

    One that is not is only scored, as in a comparison. The caller deletes `checkpoint` when done.
    """
    if unlabelled is not None and recipe.head is None:
        raise InputError(f"recipe {recipe.name}: it cannot use --unlabelled. Use quick or best.")
    device = pick_device(device)
    patches, validation = _choose_sets(patches, validation, recipe, seed)
    start = prepare_start(recipe, patches, patches.size_px, seed)
    estimate = label_errors = training_log = None
    if recipe.head:
        inner = inner_folds(patches, recipe.head.estimate_folds, seed)
        probe = fit_probe(start, patches, recipe.head, inner, device, unlabelled)
        head, known = probe.head, probe.known.head(len(patches))
        if probe.assessment:
            estimate = probe.assessment.estimate
            label_errors = find_label_errors(probe.assessment.probabilities, patches)
    else:
        head = start.new_head(len(patches.classes))
    if start.loop:
        estimate = estimate and replace(estimate, method=f"{estimate.method} before fine-tuning")
        network = Network(start.encoder, head, patches.size_px)
        sample = _sample_classes(patches)
        before = _compute_logits(network, sample, device) if recipe.head else None
        training_log = optimise(network, patches, start.loop, recipe.augment, seed, device, validation, checkpoint)
        start.encoder.is_throwaway = not for_maps
        known = collect_features(start.encoder, sample, ProjectionSettings(views=int(for_maps)), device)
        if before is not None:
            # Fine-tuning grows surer than it grows right, and has left no held-out slide to calibrate on.
            # So on its training patches it is made exactly as sure as the calibrated head that it began with.
            confidence = softmax(before, axis=1).max(1).mean()
            head.temperature *= match_temperature(_compute_logits(network, sample, device), confidence)
    leakage = start.leakage.including(patches, "labelled")
    if unlabelled is not None:
        leakage = leakage.including(unlabelled, "unlabelled")
    if validation is not None:
        logits = _compute_logits(Network(start.encoder, head, patches.size_px), validation, device)
        head.temperature *= fit_temperature(logits, validation.targets)[0]
        estimate = _estimate_on_validation(logits, validation, recipe, leakage)
        leakage = leakage.including(validation, "labelled")
    provenance = record_provenance(recipe, start.kind, seed, training_log) | record_labels(patches, estimate)
    if recipe.head and unlabelled is not None:
        provenance["unlabelled"] = len(probe.known.patches) - len(patches)
    ood = fit_out_of_distribution(known.features, head)
    token_head = fit_token_head(start.encoder, known, patches, device) if for_maps else None
    model = Model(
        start.encoder, head, token_head, patches.colours, (patches.size_px, patches.mpp), ood, leakage, provenance
    )
    return Fitted(model, estimate, training_log, label_errors)


def choose_labels(patches: PatchSet, per_class: int | None, seed: int) -> PatchSet:
    """The patches to train on: `per_class` of each class. Without that, all, up to a limit for feature files."""
    if not patches.classes:
        return patches
    if per_class is not None:
        return patches.take(draw_labels(patches, per_class, seed))
    count = len(patches.labelled())
    if not patches.origin or count <= MAX_STORED_LABELS:
        return patches
    rows = draw_at_most(patches, math.ceil(MAX_STORED_LABELS / len(patches.classes)), seed)
    log.info(f"Taking {len(rows):,} of {count:,} labelled tiles, from all slides. For more, give --labels-per-class.")
    return patches.take(rows)


def fit_slide_labels(
    patches: PatchSet, recipe: Recipe, *, normal: str | None = None, seed: int = 0, device: str | torch.device = "auto"
) -> Fitted:
    """Train by multiple-instance learning on the labels of slides or patients, and on any tiles' own labels.

    `normal` is the class with no finding. The model has no token head: such labels say too little about edges.
    """
    if recipe.loop or not recipe.head:
        raise InputError(
            f"recipe {recipe.name}: it fine-tunes, which needs labels of patches. Use --recipe quick or, if each slide "
            "is wholly of its class, --labels-of patch."
        )
    patches = choose_tiles(patches)
    normals, start = list_normals(patches, normal), prepare_start(recipe, patches, patches.size_px, seed)
    known = collect_features(start.encoder, patches, recipe.head, pick_device(device))
    probe = fit_bag_probe(known, normals, recipe.head.estimate_folds, seed)
    estimate, table, unit = probe.estimate, known.patches.table, probe.slide_head.labels_of
    if estimate and start.leakage.touches(table):
        estimate = estimate.with_caveat(PRETRAINED_ON_THEM)
    elif estimate and start.leakage.ids_missing:
        estimate = estimate.with_caveat(IDS_UNCHECKED)
    counts = table[unit].groupby(table[BAG_COLUMNS[unit]]).nunique().drop("", errors="ignore").to_dict()
    labels = {"labels": counts, "tiles": len(table), "marked_tiles": len(known.patches.labelled())}
    provenance = record_provenance(recipe, start.kind, seed) | labels | {"estimate": estimate and asdict(estimate)}
    ood, leakage = fit_out_of_distribution(known.features, probe.head), start.leakage.including(patches, "labelled")
    field_of_view = patches.size_px, patches.mpp
    model = Model(start.encoder, probe.head, None, patches.colours, field_of_view, ood, leakage, provenance)
    model.slide_head = probe.slide_head
    return Fitted(model, estimate, held_out=probe.held_out.get(unit))


def fit_encoder(
    patches: PatchSet,
    recipe: Recipe,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    checkpoint: Path | None = None,
) -> Fitted:
    """Train on crops of weakly labelled `patches`, and keep only the encoder: a Model with no classes."""
    size_px = recipe.patch_size or patches.size_px
    start = prepare_start(recipe, patches, size_px, seed)
    if start.loop is None or recipe.head is not None:
        raise InputError(f"recipe {recipe.name}: pre-training needs a [loop] and no [head]. Use --recipe weak.")
    encoder = start.encoder
    network = Network(encoder, start.new_head(len(patches.classes)), size_px)
    training_log = optimise(network, patches, start.loop, recipe.augment, seed, pick_device(device), None, checkpoint)
    head, ood = (
        Head(HeadInfo(proxies=network.head.info.proxies), encoder.width, 0),
        OutOfDistribution.without_anchors(encoder.width),
    )
    leakage = start.leakage.including(patches, "unlabelled")
    provenance = record_provenance(recipe, start.kind, seed, training_log) | {"weak_classes": len(patches.classes)}
    return Fitted(Model(encoder, head, None, {}, (size_px, patches.mpp), ood, leakage, provenance), log=training_log)


def record_provenance(recipe: Recipe, init: str, seed: int, training_log: TrainingLog | None = None) -> dict[str, Any]:
    """How a model was made. `init` is the kind of start, which stands in for its path."""
    settings = recipe.model_dump(mode="json", exclude={"name"})
    settings["init"] = init
    settings["encoder"]["backbone"] = name_backbone(recipe.encoder.backbone)
    if init == "features":
        del settings["encoder"]
    named = {"recipe_name": recipe.name} if recipe.name in recipe_names() else {}  # a file's name may be private
    made = {"fewpatch": __version__, "recipe": settings, **named, "seed": seed}
    return made | ({"steps": training_log.steps, "loss": training_log.losses[-1]} if training_log else {})


def record_labels(patches: PatchSet, estimate: Estimate | None) -> dict[str, Any]:
    """The part of a classifier's provenance that counts its labels and gives its estimate."""
    counts = dict(zip(patches.classes, np.bincount(patches.targets).tolist(), strict=True))
    return {"labels": counts, "estimate": estimate and asdict(estimate)}


def _choose_sets(
    patches: PatchSet, validation: PatchSet | None, recipe: Recipe, seed: int
) -> tuple[PatchSet, PatchSet | None]:
    """The labelled patches to train on, and those to validate on, which are set aside if the recipe needs some."""
    patches = patches.labelled()
    patches = patches.with_classes(list_classes(patches.table))
    if len(patches.classes) < 2:
        found = f"only the class {patches.classes[0]!r}" if patches.classes else "no labels"
        raise InputError(
            f"{patches.name}: found {found}, and training needs at least two classes. "
            "Give a folder for each class, a table with a `label` column, or annotated slides."
        )
    if {name.lower() for name in patches.classes} <= SPLIT_NAMES:
        raise InputError(
            f"{patches.name}: {listed(patches.classes)} are splits, not classes. Give one of them as DATA."
        )
    if validation is not None:
        validation = validation.with_classes(patches.classes).labelled()
        if not len(validation):
            raise InputError(f"{validation.name}: the validation data has no labels. Label it, or leave it out.")
    if validation is not None or not (recipe.loop and recipe.loop.keep_best_epoch):
        return patches, validation
    for train, test in inner_folds(patches, VALIDATION_FOLDS, seed).folds:
        if len(set(patches.targets[train])) == len(patches.classes):
            return patches.take(train), patches.take(test)
    raise InputError(f"{patches.name}: too few labels to set some aside for picking the best epoch. Give --validation.")


def _sample_classes(patches: PatchSet) -> PatchSet:
    """About SAMPLE_PATCHES, with as many of each class as it allows."""
    members = patches.table.groupby("label").indices.values()
    most = math.ceil(SAMPLE_PATCHES / len(members))
    return patches.take(np.sort(np.concatenate([rows[sample_rows(patches.take(rows), most)] for rows in members])))


def _estimate_on_validation(logits: Logits, validation: PatchSet, recipe: Recipe, leakage: LeakageRecord) -> Estimate:
    reasons = {
        "The best epoch was picked on them": recipe.loop and recipe.loop.keep_best_epoch,
        "They share slides or pixels with training": leakage.touches(validation.table),
        "No slide or patient ids are known": validation.groups is None,
    }
    caveat = next((f"{reason}, so this is optimistic." for reason, holds in reasons.items() if holds), "")
    if leakage.ids_missing and not caveat:
        caveat = IDS_UNCHECKED
    return estimate_accuracy(logits, validation, "set aside for validation").with_caveat(caveat)


@torch.no_grad()
def _compute_logits(network: Network, patches: PatchSet, device: torch.device) -> Logits:
    features = extract_features(network.encoder, patches, device).features
    return np.asarray(network.head(torch.from_numpy(features).float()))
