"""How long a study's work will take, from a few seconds of each kind on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fewpatch.inference.projection import AugmentedCopies, fit_projection
from fewpatch.inference.runtime import choose_runtime, run_encoder
from fewpatch.patches.patchset import PatchSet
from fewpatch.studies.jobs import Cell, Pretrain, Suggestions
from fewpatch.studies.schedule import frozen_parts
from fewpatch.training.finetune.loop import optimise
from fewpatch.training.probe.classifier import fit_classifier
from fewpatch.training.recipe import Recipe
from fewpatch.training.start import new_model, prepare_start, resolve_objective

MEASURED_S = 0.5
MOST_MEASURED = 256  # steps or patches
HEAD_ROWS = 256


@dataclass(frozen=True)
class _Rates:
    """Seconds to build the network, to embed a patch, to fit a head once, and to train on one patch in a step."""

    start_s: float
    embed_s: float
    head_s: float
    train_s: float


def forecast_s(
    pretrainings: list[Pretrain], cells: list[Cell], encoders: list[Pretrain], device: torch.device
) -> float:
    """Seconds for one worker with an empty cache. `encoders` are all the study's, made yet or not."""
    stand_ins = {str(job.path): job.recipe for job in encoders}
    known: dict[object, _Rates] = {}

    def rates(recipe: Recipe, patches: PatchSet, size_px: int | None = None) -> _Rates:
        if weak := stand_ins.get(recipe.init):
            network = {"backbone": weak.encoder.backbone, "max_pool": weak.encoder.max_pool}
            recipe = recipe.model_copy(update={"init": weak.init, "encoder": recipe.encoder.model_copy(update=network)})
        loop, size_px = recipe.loop, size_px or patches.size_px
        work = loop and (loop.batch, loop.precision, loop.objective.startswith("pi"))
        if (which := (recipe.init_file, recipe.encoder, recipe.head, work, size_px)) not in known:
            known[which] = _measure(recipe, patches, size_px, device)
        return known[which]

    total = 0.0
    for job in pretrainings:
        assert job.recipe.loop
        patches = job.patches
        batch = min(job.recipe.loop.batch, len(patches))
        total += job.steps * batch * rates(job.recipe, patches, job.recipe.patch_size).train_s
    for recipe, part in frozen_parts(cells):
        total += len(part.rows) * rates(recipe, part.patches).embed_s
    for cell in cells:
        data, count = cell.train.source.patches, cell.label_count
        rate, head, loop = rates(cell.recipe, data), cell.recipe.head, cell.recipe.loop
        total += rate.start_s
        if isinstance(cell.labels, Suggestions):
            total += cell.labels.rounds * rates(cell.labels.recipe, data).head_s
        if head:
            fits = 1 + head.estimate_folds * (1 + len(head.c_factors)) / 2  # the strengths tried share a space
            total += fits * rate.head_s * max(1, count / HEAD_ROWS) ** 0.5
            total += min(head.view_budget, count * head.views) * rate.embed_s
        if loop:
            checks = loop.epochs * loop.keep_best_epoch + 1
            total += loop.steps_for(count) * min(loop.batch, count) * rate.train_s
            total += (
                len(cell.test.rows) + checks * len(cell.validation.rows if cell.validation else ())
            ) * rate.embed_s
    return total


def _measure(recipe: Recipe, patches: PatchSet, size_px: int, device: torch.device) -> _Rates:
    patches = patches.labelled()
    sample = patches.take(np.linspace(0, len(patches) - 1, min(len(patches), HEAD_ROWS)).astype(int))
    began = time.perf_counter()
    start = prepare_start(recipe, sample, size_px, 0)
    start_s, embed_s, head_s, train_s = time.perf_counter() - began, 0.0, 0.0, 0.0
    if size_px == sample.size_px:
        runtime = choose_runtime(start.encoder, patches, device, "auto", lambda fast, exact: True, 1)
        embed_s = _each_s(lambda count: list(run_encoder(runtime, sample.take(np.arange(8 * count) % len(sample))))) / 8
    if head := recipe.head:
        vectors = np.random.default_rng(0).normal(size=(len(sample), 2, start.encoder.width)).astype(np.float16)
        began = time.perf_counter()
        space = fit_projection(vectors[:, 0], AugmentedCopies(np.arange(len(sample)), vectors[:, 1:]), head)
        fit_classifier(space(vectors[:, 0]), sample, head)
        head_s = time.perf_counter() - began
    if recipe.loop:
        loop = resolve_objective(recipe.loop, start)
        few = sample.take(np.arange(min(loop.batch, len(sample))))
        model = new_model(start.encoder, loop, few, size_px)
        step_s = _each_s(
            lambda n: optimise(model, few, loop.model_copy(update={"steps": n}), recipe.augment, 0, device)
        )
        train_s = step_s / len(few)
    return _Rates(start_s, embed_s, head_s, train_s)


def _each_s(repeat: Callable[[int], object]) -> float:
    """Seconds for one of `repeat(count)`'s repetitions, after a first call that pays for setting up."""
    repeat(1)
    count = 1
    while True:
        began = time.perf_counter()
        repeat(count)
        if (took := time.perf_counter() - began) >= MEASURED_S or count >= MOST_MEASURED:
            return took / count
        count *= 4
