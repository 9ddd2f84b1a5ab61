"""A plan laid out as runs on its data. All that can be checked before long work is checked here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fewpatch import __version__
from fewpatch.errors import InputError
from fewpatch.model.model import load_model
from fewpatch.model.published import find_preset, find_weights, split_backbone
from fewpatch.patches.bags import refuse_bags
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.patchset import Mask, PatchSet, Rows
from fewpatch.retrieval.active_learning import MAX_PICKS
from fewpatch.settings import merge_settings
from fewpatch.storage.files import digest, sample_bytes
from fewpatch.studies import protocols
from fewpatch.studies.plan import Budget, Method, Plan, Protocol
from fewpatch.studies.protocols import Split, find_labelled
from fewpatch.studies.run_files import RunResult, read_result
from fewpatch.studies.shared_data import SharedData, Subset, open_shared
from fewpatch.studies.simulated_labelling import Suggestions
from fewpatch.studies.tasks import Pretraining, Run
from fewpatch.training.recipe import Loop, Recipe, load_recipe
from fewpatch.training.start import resolve_recipe
from fewpatch.training.weak_labels import assign_weak_labels

MAX_RUNS = 100_000

Finished = list[tuple[Run, RunResult]]
_Opener = Callable[..., SharedData]
_Sides = tuple[SharedData, SharedData | None, SharedData | None]


@dataclass(frozen=True, eq=False)
class Study:
    """A plan with its data, splits and tasks. `runs` go from the smallest budget up, fold by fold."""

    plan: Plan
    protocol: Protocol
    data: PatchSet
    test: PatchSet | None
    budgets: tuple[Budget, ...]
    splits: list[Split]
    pretrainings: list[Pretraining]
    runs: list[Run]

    @property
    def by_slide(self) -> bool:
        """Whether each test fold is whole slides."""
        return self.protocol in ("grouped", "leave-one-slide-out")

    @property
    def metric_name(self) -> str:
        """The plan's metric, in words."""
        return self.plan.statistics.metric.replace("_", " ")

    def read_finished(self) -> Finished:
        """The runs that have a stored result, each with it."""
        stored = [(run, read_result(run.path)) for run in self.runs]
        return [(run, result) for run, result in stored if result]


@dataclass(frozen=True, eq=False)
class _Setup:
    """What a method's runs share."""

    method: Method
    recipe: Recipe
    weights_key: str
    picker: Recipe | None  # whose features suggest labels
    matched_loop: Loop | None  # of the method that `steps_as` names
    matched_pretraining_steps: int
    data: SharedData
    validation: SharedData | None
    test: SharedData | None


def lay_out(plan: Plan, folder: Path) -> Study:
    """Read the data, and name each task's file in `folder` by its inputs. Nothing is written."""
    open_once = cache(open_shared)
    names = [method.name for method in plan.chosen]
    matched = [method.steps_as for method in plan.chosen if method.steps_as]
    pretrained = [method for method in plan.methods if method.pretrain and method.name in names + matched]
    pretrainings = {method.name: _plan_pretraining(plan, method, folder, open_once) for method in pretrained}
    setups = {
        (method.name, all_labels): _set_up(plan, method, all_labels, pretrainings, open_once)
        for method, all_labels in product(plan.chosen, (False, True))
    }
    first = setups[names[0], False]
    for setup in setups.values():
        _check_same_rows(first, setup)
    data, test = first.data.patches, first.test.patches if first.test else None
    protocol = protocols.choose_protocol(plan, data)
    splits = protocols.make_splits(plan, protocol, data, test, _find_trainable(plan, first.data))
    budgets = protocols.choose_budgets(plan, data, splits)
    count = len(budgets) * len(splits) * len(names)
    if count > MAX_RUNS:
        raise InputError(f"plan {plan.title}: it has {count:,} runs, and the most is {MAX_RUNS:,}. Use fewer seeds.")
    runs = []
    for budget, split in product(budgets, splits):
        by_class = protocols.draw_by_class(data, split, budget)
        runs += [_plan_run(setups[name, budget == "all"], budget, split, by_class, folder) for name in names]
    needed = {pretrainings[name].path: pretrainings[name] for name in names if name in pretrainings}
    return Study(plan, protocol, data, test, budgets, splits, list(needed.values()), runs)


def _plan_run(setup: _Setup, budget: Budget, split: Split, by_class: Rows, folder: Path) -> Run:
    method, recipe = setup.method, setup.recipe
    validation = Subset(setup.validation, find_labelled(setup.validation.patches)) if setup.validation else None
    train, test = Subset(setup.data, split.train), Subset(setup.test or setup.data, split.test)
    count = len(split.train) if budget == "all" else budget * len(setup.data.patches.classes)
    labels: Rows | Suggestions
    if setup.picker and count < len(split.train):
        if count > method.rounds * MAX_PICKS:
            raise InputError(
                f"method {method.name!r}: {count:,} labels in {method.rounds} rounds is more than the {MAX_PICKS:,} "
                "that one round can suggest. Raise `rounds`, or lower `budgets`."
            )
        labels = Suggestions(count, method.rounds, setup.picker)
        labels_key: object = train.key, count, method.rounds, _dump_settings(setup.picker)
    else:
        labels = by_class if method.labels == "random" else protocols.draw_rows(split.train, count, split.run_seed)
        labels_key = Subset(setup.data, labels).key
    if setup.matched_loop:
        steps = setup.matched_pretraining_steps + setup.matched_loop.steps_for(len(labels))
        recipe = load_recipe(recipe, {"loop.steps": steps})
    patches_keys = labels_key, method.unlabelled and train.key, validation and validation.key, test.key
    key = digest(__version__, patches_keys, _dump_settings(recipe), setup.weights_key, split.run_seed)
    path = folder / "cells" / f"{key}.safetensors"
    return Run(method.name, budget, split, path, recipe, train, labels, method.unlabelled, validation, test)


def _set_up(
    plan: Plan, method: Method, all_labels: bool, pretrainings: Mapping[str, Pretraining], open_once: _Opener
) -> _Setup:
    recipe = _choose_recipe(plan, method, all_labels)
    weights_key = _digest_weights(recipe)
    if method.name in pretrainings:
        encoder = pretrainings[method.name].path
        recipe, weights_key = recipe.model_copy(update={"init": str(encoder)}), encoder.stem
    matched_loop, steps, picker = None, 0, None
    if method.steps_as:
        steps = pretrainings[method.steps_as].steps if method.steps_as in pretrainings else 0
        matched_loop = _choose_recipe(plan, plan.method(method.steps_as), all_labels).loop
        if not (recipe.loop and matched_loop):
            raise InputError(f"method {method.name!r}: `steps_as` needs two recipes that take steps. Leave it out.")
    if method.labels == "suggested":  # without a head of its own, it suggests as `suggest` does by default
        picker = recipe if recipe.head else _resolve(plan, method, "quick", None, {})
    return _Setup(method, recipe, weights_key, picker, matched_loop, steps, *_open_data(plan, recipe, open_once))


def _resolve(plan: Plan, method: Method, recipe: str, init: str | None, changes: Mapping[str, Any]) -> Recipe:
    try:
        return resolve_recipe(recipe, changes, init=init, has_features=bool(plan.features))
    except InputError as error:
        raise InputError(f"method {method.name!r}: {error}") from None


def _choose_recipe(plan: Plan, method: Method, all_labels: bool) -> Recipe:
    name = method.recipe_for_all if all_labels and method.recipe_for_all else method.recipe
    changes = plan.merge_changes(method, takes_steps=load_recipe(name).loop is not None)
    return _resolve(plan, method, name, "random" if method.pretrain else method.init, changes)


def _plan_pretraining(plan: Plan, method: Method, folder: Path, open_once: _Opener) -> Pretraining:
    settings = method.pretrain
    assert settings
    changes = merge_settings(merge_settings({}, plan.pretrain_changes), settings.changes)
    if settings.objective:
        changes = merge_settings(changes, {"loop.objective": settings.objective})
    recipe = _resolve(plan, method, settings.recipe, None, changes)
    if recipe.loop is None or recipe.head is not None:
        raise InputError(f'method {method.name!r}: pre-training needs a [loop] and no [head]. Use recipe = "weak".')
    options = DataOptions(
        settings.mpp or plan.weak_mpp, slides=SlideOptions(tissue=plan.slides.tissue), seed=settings.seed
    )
    weak = open_once(plan.weak, options.at(recipe.patch_size, recipe.mpp, whole=True))
    patches, _ = assign_weak_labels(weak.patches, settings.label_by)
    key = digest(__version__, patches.key, _dump_settings(recipe), _digest_weights(recipe), settings.seed)
    path = folder / "encoders" / f"{key}.safetensors"
    return Pretraining(path, weak, settings.label_by, recipe, settings.seed, recipe.loop.steps_for(len(patches)))


def _open_data(plan: Plan, recipe: Recipe, open_once: _Opener) -> _Sides:
    """The training, validation and test data, cut as the recipe asks."""
    options = DataOptions(plan.mpp, FieldOfView(recipe.patch_size, recipe.mpp), plan.patients, plan.slides)
    options = replace(options, labels_of=plan.labels_of, features=plan.features)
    data = open_once(plan.data, options if plan.test else options.for_testing())  # folds of it are tested on
    refuse_bags(data.patches, "a comparison")
    remedy = "Give a folder for each class, a table with a `label` column, or annotated slides."
    if len(data.patches.classes) < 2:
        raise InputError(f"{plan.data}: a comparison needs labels of at least two classes. {remedy}")

    def open_alike(path: str) -> SharedData:
        other = open_once(path, options.at(data.patches.size_px, data.patches.mpp).for_testing())
        refuse_bags(other.patches, "a comparison")
        if not other.patches.classes:
            raise InputError(f"{path}: nothing is labelled. {remedy}")
        other.patches.with_classes(data.patches.classes)  # refuses a class that training lacks
        return other

    return data, open_alike(plan.validation) if plan.validation else None, open_alike(plan.test) if plan.test else None


def _find_trainable(plan: Plan, data: SharedData) -> Mask:
    """The rows that `train` would take, under its cap on each class of each slide."""
    table, most = data.patches.table, plan.slides.max_per_class
    counts = table[table["slide_key"] != ""].value_counts(["slide_key", "label"])
    if plan.test or most is None or not (counts > most).any():
        return np.ones(len(table), bool)
    capped = open_data(data.path, replace(data.options, slides=plan.slides, quiet=True))
    return np.asarray(table["key"].isin(capped.table["key"]))


def _check_same_rows(first: _Setup, second: _Setup) -> None:
    """Methods may see a patch at different sizes, but folds and draws are positions, so the rows must be the same."""
    for one, other in (first.data, second.data), (first.test, second.test):
        if one and other and one.patches.table["id"].tolist() != other.patches.table["id"].tolist():
            raise InputError(
                f"{one.path}: the methods {first.method.name!r} and {second.method.name!r} cut it into different "
                "patches, so they cannot share folds. Give both the same `patch_size` and `mpp`."
            )


def _dump_settings(recipe: Recipe) -> dict[str, Any]:
    """Local weights count by their content, wherever their file lies."""
    settings, (name, path) = (
        recipe.model_dump(mode="json", exclude={"name", "init"}),
        split_backbone(recipe.encoder.backbone),
    )
    if path and recipe.init == "imagenet":
        settings["encoder"]["backbone"] = (
            name,
            digest(*sample_bytes(find_weights(find_preset(recipe.encoder.backbone)))),
        )
    return settings


def _digest_weights(recipe: Recipe) -> str:
    """The starting weights by their content, wherever their file lies."""
    return load_model(recipe.init_file, allow_encoder=True).key() if recipe.init_file else recipe.init
