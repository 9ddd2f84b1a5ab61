"""Doing what a study still lacks: pre-training first, then shared embeddings, then the runs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np

from fewpatch.console import log, progress
from fewpatch.executors import Executor, describe_error, spread
from fewpatch.inference.projection import sample_rows
from fewpatch.patches.patchset import Rows
from fewpatch.studies.layout import Study
from fewpatch.studies.run_files import read_result
from fewpatch.studies.shared_data import SharedData, Subset
from fewpatch.studies.simulated_labelling import Suggestions
from fewpatch.studies.tasks import CacheFill, Pretraining, Run
from fewpatch.training.recipe import Recipe

EMBEDDED_PER_TASK = 2048
TASKS_FOR_A_BAR = 5  # with fewer, the bar could stand still for hours, so each task's own is shown

Task = TypeVar("Task", bound=Callable[[str], None])


def find_waiting(study: Study) -> tuple[list[Pretraining], list[Run]]:
    """The runs without a stored result, once for each key, and the encoders that they wait for."""
    first = {run.path: run for run in reversed(study.runs)}
    runs = [run for run in study.runs if first[run.path] is run and read_result(run.path) is None]
    awaited = {run.recipe.init_file for run in runs}
    return [task for task in study.pretrainings if task.path in awaited and not task.is_done()], runs


def estimate_seconds(study: Study, waiting: list[Run]) -> float | None:
    """Time each waiting run by its method's stored runs at the nearest budget. None if a method has none."""
    timings: dict[str, dict[int, list[float]]] = {}  # by method, then by the number of labels
    for run, result in study.read_finished():
        timings.setdefault(run.method, {}).setdefault(len(run.labels), []).append(result.seconds)
    total = 0.0
    for run in waiting:
        if run.method not in timings:
            return None
        nearest = min(timings[run.method], key=lambda count: abs(np.log(count / len(run.labels))))
        total += float(np.mean(timings[run.method][nearest]))
    return total


def run_all(
    pretrainings: list[Pretraining], runs: list[Run], executor: Executor, device: str, folder: Path
) -> dict[Path, str]:
    """Do the work, and return why each run that failed did, by its path."""

    def perform(description: str, tasks: Sequence[Task]) -> Iterator[tuple[Task, str | None]]:
        bar = progress(description, len(tasks), bar=len(tasks) >= TASKS_FOR_A_BAR)
        with bar as advance, closing(spread(operator.call, tasks, executor, device, folder)) as errors:
            for task, error in errors:
                reason = None if error is None else describe_error(error)
                if reason:
                    log.warning("%s failed: %s", task, reason)
                advance(1)
                yield task, reason

    failures: dict[Path, str] = {}
    for task, reason in perform("Pre-training", pretrainings):
        if reason:
            failures |= {run.path: f"{task} failed: {reason}" for run in runs if run.recipe.init_file == task.path}
    runs = [run for run in runs if run.path not in failures]
    list(perform("Embedding", _plan_cache_fills(runs)))  # what fails here is tried again by the runs that need it
    for done, (run, reason) in enumerate(perform("Runs", runs), 1):
        result = read_result(run.path)
        if reason:
            failures[run.path] = reason
        elif result:
            accuracy = np.mean(result.probabilities.argmax(1) == result.targets)
            log.info("%d of %d. %s: %.1f%% in %.1f s.", done, len(runs), run, 100 * accuracy, result.seconds)
    return failures


def _plan_cache_fills(runs: list[Run]) -> list[CacheFill]:
    """Tasks that embed all that these runs will ask of each encoder that is the same in every run."""
    wanted: dict[tuple[object, SharedData], tuple[Recipe, Rows]] = {}
    for run in runs:
        for recipe, subset in _list_embedded(run):
            if recipe.init != "random" and recipe.normalise_by == "backbone" and not subset.data.options.features:
                which = (recipe.init, recipe.encoder), subset.data
                wanted[which] = recipe, np.union1d(wanted[which][1], subset.rows) if which in wanted else subset.rows
    return [
        CacheFill(recipe, Subset(data, rows[start : start + EMBEDDED_PER_TASK]))
        for (_, data), (recipe, rows) in wanted.items()
        for start in range(0, len(rows), EMBEDDED_PER_TASK)
    ]


def _list_embedded(run: Run) -> Iterator[tuple[Recipe, Subset]]:
    train, head = run.train, run.recipe.head
    if isinstance(run.labels, Suggestions):
        yield run.labels.recipe, train
    elif head:
        yield run.recipe, Subset(train.data, run.labels)
        if run.unlabelled:
            yield run.recipe, Subset(train.data, train.rows[sample_rows(train.patches, head.pool)])
    if run.recipe.loop is None:
        yield from ((run.recipe, subset) for subset in (run.validation, run.test) if subset)
