"""Running what a study still lacks: pre-training first, then shared embeddings, then the cells."""

from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np

from fewpatch.console import log, progress
from fewpatch.errors import FewpatchError
from fewpatch.executors import Executor, spread
from fewpatch.inference.projection import sample_rows
from fewpatch.patches.patchset import Rows
from fewpatch.studies.jobs import Cell, Embed, Job, Pretrain, Suggestions, run_job
from fewpatch.studies.layout import Study
from fewpatch.studies.run_files import read_result
from fewpatch.studies.shared_data import Part, Source
from fewpatch.training.recipe import Recipe

EMBEDDED_PER_JOB = 2048
JOBS_FOR_A_BAR = 5


def still_to_do(study: Study) -> tuple[list[Pretrain], list[Cell]]:
    """Cells with equal inputs are one piece of work. An encoder is made only if a cell waits for it."""
    distinct = {cell.path: cell for cell in reversed(study.cells)}
    cells = [cell for cell in study.cells if distinct[cell.path] is cell and read_result(cell.path) is None]
    awaited = {cell.recipe.init_file for cell in cells}
    return [job for job in study.pretrainings if job.path in awaited and not job.is_done()], cells


def frozen_parts(cells: Sequence[Cell]) -> list[tuple[Recipe, Part]]:
    """All patches whose features these cells will ask of each encoder that is the same in every cell."""
    wanted: dict[tuple[object, Source], tuple[Recipe, Rows]] = {}
    for cell in cells:
        for recipe, part in _frozen_in(cell):
            if recipe.init != "random" and recipe.normalise_by == "backbone":
                which = (recipe.init, recipe.encoder), part.source
                wanted[which] = recipe, np.union1d(wanted[which][1], part.rows) if which in wanted else part.rows
    return [(recipe, Part(source, rows)) for (_, source), (recipe, rows) in wanted.items()]


def run_all(
    pretrainings: list[Pretrain], cells: list[Cell], executor: Executor, device: str, folder: Path
) -> dict[Path, str]:
    """Do the work, and return why each cell that failed did, by its path."""
    failures: dict[Path, str] = {}

    def run(description: str, jobs: Sequence[Job]) -> Iterator[tuple[Job, str | None]]:
        if not jobs:
            return
        # Where a bar would stand still for hours on one job, that job's own bar is shown instead.
        bar = progress(description, len(jobs)) if len(jobs) >= JOBS_FOR_A_BAR else nullcontext(lambda count: None)
        with bar as advance, closing(spread(run_job, jobs, executor, device, folder)) as outcomes:
            for job, outcome in outcomes:
                reason = _reason(outcome) if isinstance(outcome, Exception) else None
                if reason:
                    log.warning("%s failed: %s", job, reason)
                advance(1)
                yield job, reason

    for job, reason in run("Pre-training", pretrainings):
        if reason and isinstance(job, Pretrain):
            failures |= {cell.path: f"{job} failed: {reason}" for cell in cells if cell.recipe.init_file == job.path}
    cells = [cell for cell in cells if cell.path not in failures]
    embeddings = [
        Embed(recipe, Part(part.source, part.rows[start : start + EMBEDDED_PER_JOB]))
        for recipe, part in frozen_parts(cells)
        for start in range(0, len(part.rows), EMBEDDED_PER_JOB)
    ]
    list(run("Embedding", embeddings))  # what fails here is tried again by the cells that need it
    for done, (job, reason) in enumerate(run("Cells", cells), 1):
        assert isinstance(job, Cell)
        if reason:
            failures[job.path] = reason
        elif result := read_result(job.path):
            accuracy = np.mean(result.probabilities.argmax(1) == result.targets)
            log.info("%d of %d. %s: %.1f%% in %.1f s.", done, len(cells), job, 100 * accuracy, result.seconds)
    return failures


def _frozen_in(cell: Cell) -> Iterator[tuple[Recipe, Part]]:
    if isinstance(cell.labels, Suggestions):
        yield cell.labels.recipe, cell.train
    elif head := cell.recipe.head:
        yield cell.recipe, Part(cell.train.source, cell.labels)
        if cell.unlabelled:
            yield cell.recipe, Part(cell.train.source, cell.train.rows[sample_rows(cell.train.patches, head.pool)])
    if cell.recipe.loop is None:
        yield from ((cell.recipe, part) for part in (cell.validation, cell.test) if part)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, FewpatchError) else f"{type(error).__name__}: {error}"
