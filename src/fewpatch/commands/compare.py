"""`fewpatch compare`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure

from fewpatch.console import counted, format_duration, log
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors import Executor
from fewpatch.inference.devices import pick_device
from fewpatch.patches.options import SlideOptions
from fewpatch.reports import chart, write_report
from fewpatch.reports.result import Result
from fewpatch.storage.files import PathLike, write_csv, write_text
from fewpatch.storage.outputs import output_folder, replacing
from fewpatch.studies.cautions import find_cautions
from fewpatch.studies.layout import Study, lay_out
from fewpatch.studies.plan import load_plan
from fewpatch.studies.report import sentences
from fewpatch.studies.report.curves import draw_chart
from fewpatch.studies.report.published import Published, load_published
from fewpatch.studies.report.scores import score_runs, summarise_runs
from fewpatch.studies.report.tables import Table, escape_markdown, make_tables, name_rows
from fewpatch.studies.schedule import estimate_seconds, find_waiting, run_all

FILES = ("results.csv", "summary.csv", "timings.csv", "tables.md", "tables.tex", "report.html")
FOLDERS = ("cells", "encoders")


@dataclass(frozen=True, eq=False)
class Compared(Result):
    """What `compare` found. Scores are shares from 0 to 1."""

    folder: Path  #: where the files are
    results: pd.DataFrame  #: a row for each finished run
    scores: pd.DataFrame  #: a row for each method and budget
    answer: str | None  #: whether more labels will help, where the plan asks that
    cautions: list[str]  #: why the scores may mislead
    ran: int  #: runs that this call finished
    failed: int  #: runs without a result
    tables: list[Table] = field(repr=False)  #: those of the report
    methods: str = field(repr=False)  #: a paragraph for a paper
    _draw: Callable[[], Figure] = field(repr=False)

    def plot(self) -> Figure:
        """The report's chart."""
        return self._draw()

    def summary(self) -> str:
        """The text that the command prints."""
        counts = f"{counted(len(self.results), 'run')} finished, {self.ran:,} of them just now."
        if self.failed:
            counts += f" {self.failed:,} failed: give the same command to try those again."
        table, report = self.tables[0], f"Open {self.folder / 'report.html'}"
        return "\n".join(filter(None, [table.title, table.to_text(), self.answer, *self.cautions, counts, report]))


@dataclass(frozen=True, eq=False)
class Planned:
    """What a dry run of `compare` found."""

    design: str  #: the data, the split and any cautions, in words
    cells: pd.DataFrame  #: a row for each run, with its `labels` and whether it is `done`
    pretrainings: int  #: encoders still to train
    seconds: float | None  #: for one worker to do the runs left; None until each of their methods has a stored run
    failed: int = 0

    def summary(self) -> str:
        """The text that the command prints."""
        runs = self.cells.assign(left=~self.cells["done"]).groupby(["method", "labels_per_class"], sort=False)
        counts = runs.agg({"labels": "mean", "done": "sum", "left": "sum"}).reset_index()
        grid = name_rows(counts)
        grid[["Labels in all", "Done", "To do"]] = counts[["labels", "done", "left"]].map("{:,.0f}".format)
        left = f"To do: {counted(counts['left'].sum(), 'run')} of {len(self.cells):,}"
        if self.pretrainings:
            left += f" and {counted(self.pretrainings, 'pre-training')}"
        if self.seconds is None:
            left += ".\nFor an estimate of the time, first finish a run of each method, as with --set first_folds=1"
        elif self.seconds:
            left += f", in roughly {format_duration(self.seconds)} for one worker, going by the runs that are done"
        return f"{self.design}\n{Table('', grid, '').to_text()}\n{left}."


def compare(
    plan: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    weak: PathLike | None = None,
    validation: PathLike | None = None,
    test: PathLike | None = None,
    labels_of: Literal["patch"] | None = None,
    features: PathLike | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    dry_run: bool = False,
    executor: Executor = Executor(),
    device: str = "auto",
    changes: Mapping[str, Any] | None = None,
) -> Compared | Planned:
    """Train and test several methods at several label budgets, and write their scores, tables and report.

    A run is one method at one budget on one fold. Runs that `out` already holds are not done again.

    Args:
        plan: A TOML file, or the name of a built-in plan such as "more-labels".
        out: The output folder.
        data, weak, validation, test: Labelled, pre-training, validation and test data, in place of the plan's.
        features, mpp, at_mpp, patch_size, patients, slide_options: How to read it, in place of the plan's. See `load`.
        labels_of: "patch" takes a whole slide's label for that of each tile. Labels of slides cannot be compared on.
        dry_run: Only list the runs and estimate their time. Nothing is written to `out`.
        executor, device: Where the runs are done: which workers, and "auto", "cpu", "cuda" or "mps".
        changes: Any keys of the plan, as in {"first_folds": 3, "changes.loop.steps": 50}.

    Returns:
        The scores, with a count of any runs that failed; or, for a dry run, what is left to do.

    Raises:
        InputError: The plan or its data cannot be used. This is found before any training.
        FewpatchError: Every run failed.

    Example:
        >>> print(fewpatch.compare("more-labels", "curve", data="labels.csv").answer)
    """
    given = {"data": data, "weak": weak, "validation": validation, "test": test, "mpp": mpp, "patients": patients}
    given |= {"labels_of": labels_of, "features": features, "changes.mpp": at_mpp, "changes.patch_size": patch_size}
    given |= {
        f"slides.{key}": value for key, value in vars(slide_options).items() if value != getattr(SlideOptions, key)
    }
    chosen = load_plan(plan, {**(changes or {}), **{key: value for key, value in given.items() if value is not None}})
    published = load_published(chosen.published) if chosen.published else None
    if published and chosen.statistics.metric != "accuracy":
        raise InputError(f'plan {plan}: published figures are accuracies. Leave out `published`, or use "accuracy".')
    if executor.kind == "local":
        pick_device(device)
    if dry_run:
        return _list_runs(lay_out(chosen, Path(out).absolute()))
    with output_folder(out, "compare", (*FILES, *FOLDERS)) as folder:
        study = lay_out(chosen, folder.absolute())
        pretrainings, runs = find_waiting(study)
        cautions = list(find_cautions(study))
        for name in FOLDERS:
            for leftover in (folder / name).rglob(".partial-*"):
                leftover.unlink(missing_ok=True)
        for caution in cautions:  # now, while the user can still stop
            log.warning(caution)
        log.info(f"{sentences.describe_design(study)} {len(runs):,} of {counted(len(study.runs), 'run')} to do.")
        failures = run_all(pretrainings, runs, executor, device, folder.absolute())
        return _write_results(study, folder, published, cautions, failures, {run.path for run in runs})


def _list_runs(study: Study) -> Planned:
    pretrainings, runs = find_waiting(study)
    waiting = {run.path for run in runs}
    rows = [run.to_row() | {"labels": len(run.labels), "done": run.path not in waiting} for run in study.runs]
    design = "\n".join([sentences.describe_design(study), *find_cautions(study)])
    return Planned(design, pd.DataFrame(rows), len(pretrainings), estimate_seconds(study, runs))


def _write_results(
    study: Study, folder: Path, published: Published | None, cautions: list[str], why: dict[Path, str], tried: set[Path]
) -> Compared:
    finished = study.read_finished()
    stored = {run.path for run, _ in finished}
    failed = {str(run): why.get(run.path, "Its result is missing.") for run in study.runs if run.path not in stored}
    if not finished:
        raise FewpatchError(f"Every run failed. The first was {study.runs[0]}: {failed[str(study.runs[0])]}")
    if failed:
        cautions = [f"{counted(len(failed), 'run')} of {len(study.runs):,} failed, so the scores lack some.", *cautions]
    results = score_runs(finished)
    scores = summarise_runs(study, finished, results)
    tables, answer = make_tables(study, scores, published), sentences.judge_more_labels(study, results, scores)
    title, design = study.plan.title, sentences.describe_design(study)
    methods, draw = sentences.describe_methods(study), partial(draw_chart, study, scores, published)
    opening = [f"{escape_markdown(text)}\n" for text in (title, design, *cautions)]
    with replacing(folder, FILES) as staging:
        write_csv(staging / "results.csv", results)
        write_csv(
            staging / "timings.csv", pd.DataFrame(run.to_row() | {"seconds": one.seconds} for run, one in finished)
        )
        write_csv(staging / "summary.csv", scores.drop(columns=["score", "score_low", "score_high"]))
        write_text(staging / "tables.md", "# " + "\n".join([*opening, *map(Table.to_markdown, tables)]))
        write_text(staging / "tables.tex", "\n".join(["% Needs \\usepackage{booktabs}", *map(Table.to_latex, tables)]))
        write_report(
            staging / "report.html",
            "compare.html",
            title=title,
            study=study,
            design=design,
            notice=answer,
            cautions=cautions,
            chart=chart(draw()),
            methods=methods,
            published=published,
            tables=tables,
            failed=failed,
        )
    ran = sum(run.path in tried for run, _ in finished)
    return Compared(folder, results, scores, answer, cautions, ran, len(failed), tables, methods, draw)
