"""`fewpatch compare`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fewpatch.console import counted, log
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors import Executor
from fewpatch.inference.devices import pick_device
from fewpatch.reports import chart, write_report
from fewpatch.storage.files import PathLike, output_folder, write_csv, write_text
from fewpatch.studies.forecast import forecast_s
from fewpatch.studies.layout import Study, lay_out
from fewpatch.studies.plan import load_plan
from fewpatch.studies.report import sentences
from fewpatch.studies.report.curves import draw
from fewpatch.studies.report.published import Published, load_published
from fewpatch.studies.report.scores import CELL, cell_table, summary_table, timing_table
from fewpatch.studies.report.tables import Table, markdown_text, tables_of
from fewpatch.studies.run_files import read_result
from fewpatch.studies.schedule import run_all, still_to_do

FILES = ("results.csv", "summary.csv", "timings.csv", "tables.md", "tables.tex", "report.html")
FOLDERS = ("cells", "encoders")


@dataclass(frozen=True, eq=False)
class Compared:
    """`results` has a row for each cell, and `scores` one for each method and budget. `ran` counts new cells."""

    folder: Path
    results: pd.DataFrame
    scores: pd.DataFrame
    answer: str | None
    cautions: list[str]
    ran: int
    failed: int
    tables: list[Table] = field(repr=False)

    def summary(self) -> str:
        counts = f"{counted(len(self.results), 'cell')} finished, {self.ran:,} of them in this run."
        if self.failed:
            counts += f" {self.failed:,} failed: run the same command to try those again."
        table, report = self.tables[0], f"Open {self.folder / 'report.html'}"
        return "\n".join(filter(None, [table.title, table.plain(), self.answer, *self.cautions, counts, report]))


@dataclass(frozen=True, eq=False)
class Planned:
    """What a dry run gives. `cells` has a row for each cell, with `done`. `seconds` is for one worker."""

    design: str
    cells: pd.DataFrame
    pretrainings: int
    seconds: float
    failed: int = 0

    def summary(self) -> str:
        rows = []
        for (method, budget), cells in self.cells.groupby(CELL[:2], sort=False):
            done = int(cells["done"].sum())
            rows.append([str(budget), method, f"{cells['labels'].mean():,.0f}", str(done), str(len(cells) - done)])
        table = Table("", ["Labels a class", "Method", "Labels in all", "Done", "To do"], rows, "")
        left = f"To do: {counted(int((~self.cells['done']).sum()), 'cell')} of {len(self.cells):,}"
        if self.pretrainings:
            left += f" and {counted(self.pretrainings, 'pre-training')}"
        time = (
            f", in roughly {_duration(self.seconds)} for one worker here, with an empty cache" if self.seconds else ""
        )
        return f"{self.design}\n{table.plain()}\n{left}{time}."


def compare(
    plan: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    weak: PathLike | None = None,
    validation: PathLike | None = None,
    test: PathLike | None = None,
    mpp: float | None = None,
    dry_run: bool = False,
    executor: Executor = Executor(),
    device: str = "auto",
    changes: Mapping[str, Any] | None = None,
) -> Compared | Planned:
    """Run methods × label budgets × folds or seeds, and write their scores, tables and report to the folder `out`.

    `plan` is a TOML file or a built-in plan's name. The paths and `mpp` replace the plan's own, and `changes` any of
    its keys, as in {"first_folds": 3, "changes.loop.steps": 50}. Only cells that `out` lacks are run.
    A dry run writes nothing there.
    """
    given = {"data": data, "weak": weak, "validation": validation, "test": test, "mpp": mpp}
    chosen = load_plan(plan, {**(changes or {}), **{key: value for key, value in given.items() if value is not None}})
    published = load_published(chosen.published) if chosen.published else None
    if published and chosen.statistics.metric != "accuracy":
        raise InputError(f'plan {plan}: published figures are accuracies. Leave out `published`, or use "accuracy".')
    if executor.kind == "local":
        pick_device(device)
    if dry_run:
        return _planned(lay_out(chosen, Path(out).absolute()), device)
    with output_folder(out, "compare", (*FILES, *FOLDERS)) as folder:
        study = lay_out(chosen, folder.absolute())
        pretrainings, cells = still_to_do(study)
        for name in FILES:  # so that a killed run never leaves another plan's results to be taken for its own
            (folder / name).unlink(missing_ok=True)
        for name in FOLDERS:
            for leftover in (folder / name).rglob(".partial-*"):
                leftover.unlink(missing_ok=True)
        for caution in study.cautions:  # now, while the user can still stop
            log.warning(caution)
        log.info("%s %s of %s to do.", sentences.design(study), f"{len(cells):,}", counted(len(study.cells), "cell"))
        failures = run_all(pretrainings, cells, executor, device, folder.absolute())
        return _reported(study, folder, published, failures, {cell.path for cell in cells})


def _planned(study: Study, device: str) -> Planned:
    pretrainings, cells = still_to_do(study)
    waiting = {cell.path for cell in cells}
    rows = [(c.method, c.budget, c.seed, c.fold, c.label_count, c.path not in waiting) for c in study.cells]
    seconds = forecast_s(pretrainings, cells, study.pretrainings, pick_device(device))
    about = "\n".join([sentences.design(study), *study.cautions])
    return Planned(about, pd.DataFrame(rows, columns=[*CELL, "labels", "done"]), len(pretrainings), seconds)


def _reported(
    study: Study, folder: Path, published: Published | None, failures: dict[Path, str], tried: set[Path]
) -> Compared:
    stored = [(cell, read_result(cell.path)) for cell in study.cells]
    finished = [(cell, result) for cell, result in stored if result]
    failed = [(str(cell), failures.get(cell.path, "Its result is missing.")) for cell, result in stored if not result]
    if not finished:
        raise FewpatchError(f"Every cell failed. The first was {failed[0][0]}: {failed[0][1]}")
    results = cell_table(finished)
    write_csv(folder / "results.csv", results)
    write_csv(folder / "timings.csv", timing_table(finished))
    scores = summary_table(study, finished, results)
    write_csv(folder / "summary.csv", scores.drop(columns=["score", "score_low", "score_high"]))
    tables, answer = tables_of(study, scores, published), sentences.more_labels(study, results, scores)
    title, design, cautions = study.plan.title, sentences.design(study), study.cautions
    if failed:
        cautions = [f"{counted(len(failed), 'cell')} of {len(stored):,} failed, so some runs are missing.", *cautions]
    opening = [f"# {markdown_text(title)}\n", *(f"{markdown_text(text)}\n" for text in (design, *cautions))]
    write_text(folder / "tables.md", "\n".join([*opening, *(table.markdown() for table in tables)]))
    write_text(folder / "tables.tex", "\n".join(["% Needs \\usepackage{booktabs}", *(t.latex() for t in tables)]))
    write_report(
        folder / "report.html",
        "compare.html",
        title=title,
        design=design,
        notice=answer,
        cautions=cautions,
        chart=chart(draw(study, scores, published)),
        by_slide=study.by_slide,
        published=published,
        tables=tables,
        methods=sentences.methods(study),
        failed=failed,
    )
    ran = sum(cell.path in tried for cell, _ in finished)
    return Compared(folder, results, scores, answer, cautions, ran, len(failed), tables)


def _duration(seconds: float) -> str:
    for unit, size in ("day", 86400), ("hour", 3600), ("minute", 60):
        if seconds >= 2 * size:
            return counted(round(seconds / size), unit)
    return counted(max(1, round(seconds)), "second")
