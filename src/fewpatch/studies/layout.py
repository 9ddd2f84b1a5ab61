"""Study: a plan laid out as cells on its data. All that can be checked before long work is checked here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fewpatch import __version__
from fewpatch.errors import InputError
from fewpatch.model.model import load_model
from fewpatch.patches.patchset import UNLABELLED, PatchSet, Rows
from fewpatch.retrieval.active_learning import MAX_PICKS
from fewpatch.settings import merged
from fewpatch.storage.files import digest
from fewpatch.studies.cautions import cautions_of
from fewpatch.studies.jobs import Cell, Pretrain, Suggestions
from fewpatch.studies.plan import Budget, Method, Plan, Protocol
from fewpatch.studies.protocols import Split, budgets_of, drawn_blind, drawn_by_class, protocol_of, splits_of
from fewpatch.studies.shared_data import Part, Source, open_source
from fewpatch.training.options import resolve_recipe
from fewpatch.training.recipe import Loop, Recipe, load_recipe
from fewpatch.training.weak_labels import assign_weak_labels

MAX_CELLS = 100_000


@dataclass(frozen=True, eq=False)
class Study:
    """`cells` run from the smallest budget up, fold by fold. `cautions` say why the scores may mislead."""

    plan: Plan
    protocol: Protocol
    data: PatchSet
    test: PatchSet | None
    budgets: tuple[Budget, ...]
    splits: list[Split]
    pretrainings: list[Pretrain]
    cells: list[Cell]
    cautions: list[str]

    @property
    def by_slide(self) -> bool:
        return self.protocol in ("grouped", "leave-one-slide-out")


@dataclass(frozen=True, eq=False)
class _Sides:
    data: Source
    validation: Source | None
    test: Source | None


@dataclass(frozen=True, eq=False)
class _Arm:
    """What a method's cells share. `start` stands for its first weights in a key; the last two serve `steps_as`."""

    method: Method
    recipe: Recipe
    start: str
    sides: _Sides
    picker: Recipe | None
    matched_loop: Loop | None
    steps_before: int


class _Keys:
    """Digests of parts. Each is taken once, though every method and budget asks for the same fold's."""

    def __init__(self) -> None:
        self.known: dict[tuple[Source, str], str] = {}

    def of(self, part: Part | None) -> str | None:
        if part is None:
            return None
        if (which := (part.source, digest(part.rows.tobytes()))) not in self.known:
            self.known[which] = part.patches.key
        return self.known[which]


def lay_out(plan: Plan, folder: Path) -> Study:
    """Read the data, and name each piece of work in `folder` by its inputs. Nothing is written."""
    matched = [plan.method(method.steps_as) for method in plan.chosen if method.steps_as]
    methods = {method.name: method for method in (*plan.chosen, *matched)}
    recipes = {
        (name, whole): _recipe(plan, method, (whole and method.recipe_for_all) or method.recipe)
        for name, method in methods.items()
        for whole in (False, True)
    }
    weak_recipes = {name: _weak_recipe(plan, method) for name, method in methods.items() if method.pretrain}
    for (name, whole), recipe in recipes.items():
        if (other := methods[name].steps_as) and not (recipe.loop and recipes[other, whole].loop):
            raise InputError(f"method {name!r}: `steps_as` needs two recipes that take steps. Leave it out.")

    opened = cache(open_source)
    chosen = [(method.name, whole) for method in plan.chosen for whole in (False, True)]
    sides = {which: _sides(plan, recipes[which], opened) for which in chosen}
    first = _agreed(sides)
    data, test = first.data.patches, first.test.patches if first.test else None
    protocol = protocol_of(plan, data)
    splits = splits_of(plan, protocol, data, test)
    budgets = budgets_of(plan, data, splits)
    if (count := len(budgets) * len(splits) * len(plan.chosen)) > MAX_CELLS:
        raise InputError(f"plan {plan.title}: it has {count:,} cells, and the most is {MAX_CELLS:,}. Use fewer seeds.")

    pretrainings = {name: _pretrain(plan, methods[name], weak, folder, opened) for name, weak in weak_recipes.items()}
    arms = {}
    for name, whole in chosen:
        method, recipe, job = methods[name], recipes[name, whole], pretrainings.get(name)
        start = job.path.stem if job else _start(recipe)
        recipe = recipe.model_copy(update={"init": str(job.path)}) if job else recipe
        picker = _picker(recipe) if method.labels == "suggested" else None
        loop = recipes[method.steps_as, whole].loop if method.steps_as else None
        before = pretrainings[method.steps_as].steps if method.steps_as in pretrainings else 0
        arms[name, whole] = _Arm(method, recipe, start, sides[name, whole], picker, loop, before)

    cells, keys = [], _Keys()
    for budget, split in product(budgets, splits):
        by_class = drawn_by_class(data, split, budget)
        for method in plan.chosen:
            cells.append(_cell(arms[method.name, budget == "all"], budget, split, by_class, keys, folder))
    needed = list({job.path: job for name, job in pretrainings.items() if (name, True) in arms}.values())
    return Study(plan, protocol, data, test, budgets, splits, needed, cells, cautions_of(protocol, cells, needed))


def _cell(arm: _Arm, budget: Budget, split: Split, by_class: Rows, keys: _Keys, folder: Path) -> Cell:
    method, recipe, sides = arm.method, arm.recipe, arm.sides
    classes = sides.data.patches.classes
    train, test = Part(sides.data, split.train), Part(sides.test or sides.data, split.test)
    validation = Part(sides.validation, _labelled_rows(sides.validation.patches)) if sides.validation else None
    count = len(split.train) if budget == "all" else budget * len(classes)
    labels: Rows | Suggestions
    labels_key: object
    if arm.picker and count < len(split.train):
        if count > method.rounds * MAX_PICKS:
            raise InputError(
                f"method {method.name!r}: {count:,} labels in {method.rounds} rounds is more than the {MAX_PICKS:,} "
                "that one round can suggest. Raise `rounds`, or lower `budgets`."
            )
        labels = Suggestions(count, method.rounds, arm.picker)
        labels_key = keys.of(train), count, method.rounds, _settings(arm.picker)
    else:
        labels = by_class if method.labels == "random" else drawn_blind(split, count)
        labels_key, count = keys.of(Part(sides.data, labels)), len(labels)
    if arm.matched_loop:
        recipe = load_recipe(recipe, {"loop.steps": arm.steps_before + arm.matched_loop.steps_for(count)})
    patches_keys = labels_key, method.unlabelled and keys.of(train), keys.of(validation), keys.of(test)
    key = digest(__version__, patches_keys, _settings(recipe), arm.start, split.run_seed)
    return Cell(
        method=method.name,
        budget=budget,
        seed=split.seed,
        fold=split.fold,
        path=folder / "cells" / f"{key}.safetensors",
        recipe=recipe,
        run_seed=split.run_seed,
        classes=classes,
        train=train,
        labels=labels,
        unlabelled=method.unlabelled,
        validation=validation,
        test=test,
    )


def _checked(method: Method, recipe: str, init: str | None, changes: Mapping[str, Any]) -> Recipe:
    """The recipe with its changes, and with starting weights that are there."""
    try:
        return resolve_recipe(recipe, init, None, None, None, None, changes, 0)
    except InputError as error:
        raise InputError(f"method {method.name!r}: {error}") from None


def _recipe(plan: Plan, method: Method, recipe: str) -> Recipe:
    shared = merged({}, plan.changes)
    if load_recipe(recipe).loop is None:
        shared.pop("loop", None)  # so that one change shortens every method that trains, in a plan that mixes kinds
    return _checked(method, recipe, "random" if method.pretrain else method.init, merged(shared, method.changes))


def _weak_recipe(plan: Plan, method: Method) -> Recipe:
    assert method.pretrain
    changes = merged(merged({}, plan.pretrain_changes), method.pretrain.changes)
    if method.pretrain.objective:
        changes = merged(changes, {"loop.objective": method.pretrain.objective})
    recipe = _checked(method, method.pretrain.recipe, None, changes)
    if recipe.loop is None or recipe.head is not None:
        raise InputError(f'method {method.name!r}: pre-training needs a [loop] and no [head]. Use recipe = "weak".')
    return recipe


def _picker(recipe: Recipe) -> Recipe:
    """A method with a fitted head suggests by its own features; any other by those that `suggest` uses by default."""
    return recipe if recipe.head else resolve_recipe("quick", None, None, None, None, None, None, 0)


def _pretrain(plan: Plan, method: Method, recipe: Recipe, folder: Path, opened: Callable[..., Source]) -> Pretrain:
    assert method.pretrain and recipe.loop
    mpp, label_by, seed = method.pretrain.mpp or plan.weak_mpp, method.pretrain.label_by, method.pretrain.seed
    weak = opened(plan.weak, mpp=mpp, size_px=recipe.patch_size, at_mpp=recipe.mpp, whole=True, tiles="all")
    patches, _ = assign_weak_labels(weak.patches, label_by)
    key = digest(__version__, patches.key, _settings(recipe), _start(recipe), seed)
    steps = recipe.loop.steps_for(len(patches))
    return Pretrain(folder / "encoders" / f"{key}.safetensors", weak, label_by, recipe, seed, steps)


def _sides(plan: Plan, recipe: Recipe, opened: Callable[..., Source]) -> _Sides:
    common = {"mpp": plan.mpp, "patients": plan.patients}
    data = opened(plan.data, size_px=recipe.patch_size, at_mpp=recipe.mpp, **common)
    patches = data.patches
    if len(patches.classes) < 2:
        raise InputError(
            f"{plan.data}: a comparison needs labels of at least two classes. "
            "Give a folder for each class, a sheet with a `label` column, or annotated slides."
        )

    def alike(path: str | None) -> Source | None:
        if path is None:
            return None
        other = opened(path, size_px=patches.size_px, at_mpp=patches.mpp, **common)
        if not other.patches.classes:
            raise InputError(f"{path}: nothing is labelled. Give class folders, a label sheet or annotated slides.")
        other.patches.with_classes(patches.classes)
        return other

    return _Sides(data, alike(plan.validation), alike(plan.test))


def _agreed(sides: Mapping[tuple[str, bool], _Sides]) -> _Sides:
    """Methods may see a patch at different sizes, but folds and draws are positions, so the rows must be the same."""
    ((leader, _), first), *others = sides.items()
    for (name, _), side in others:
        for one, other in (first.data, side.data), (first.test, side.test):
            if one and other and one is not other:
                ids, other_ids = (source.patches.table["id"].tolist() for source in (one, other))
                if ids != other_ids:
                    raise InputError(
                        f"{one.path}: the methods {leader!r} and {name!r} cut it into different patches, so they "
                        "cannot share folds. Give both the same `patch_size` and `mpp`."
                    )
    return first


def _labelled_rows(patches: PatchSet) -> Rows:
    return np.flatnonzero(patches.targets != UNLABELLED)


def _settings(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude={"name", "init"})


def _start(recipe: Recipe) -> str:
    """The starting weights by their content, wherever their file lies."""
    return load_model(recipe.init_file, allow_encoder=True).key() if recipe.init_file else recipe.init
