"""The papers' tables, as text that Markdown, LaTeX and the report each set in their own way."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fewpatch.evaluation.significance import labels_to_reach
from fewpatch.studies.layout import Study
from fewpatch.studies.report.published import Published
from fewpatch.studies.report.scores import POOLED
from fewpatch.studies.report.sentences import describe_tests

NONE = "–"
ROUND_TARGETS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)

_LATEX = (
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after \\ these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "±": r"$\pm$", "≤": r"$\leq$", "−": "$-$", "–": "--"}
)


@dataclass(frozen=True)
class Table:
    """A grid of text. Its first `names` columns say what a row is, and the rest are figures. `best` rows are bold."""

    title: str
    grid: pd.DataFrame
    note: str
    names: int = 2
    best: tuple[int, ...] = ()

    def to_markdown(self) -> str:
        """A section with a heading, the table and its note."""
        grid = self._align(self._escape(escape_markdown, "**{}**"), "pipe")
        return f"## {escape_markdown(self.title)}\n\n{grid}\n\n{escape_markdown(self.note)}\n"

    def to_latex(self) -> str:
        """A floating table. It needs the package booktabs."""
        grid, caption = self._escape(_escape_latex, r"\textbf{{{}}}"), _escape_latex(f"{self.title}. {self.note}")
        text: str = grid.to_latex(index=False, column_format=("l" * self.names).ljust(grid.shape[1], "r"))
        return f"\\begin{{table}}\n\\centering\\footnotesize\n\\caption{{{caption}}}\n{text}\\end{{table}}\n"

    def to_text(self) -> str:
        """Aligned for a terminal."""
        return self._align(self.grid, "plain")

    def _escape(self, escape: Callable[[str], str], bold: str) -> pd.DataFrame:
        grid = self.grid.map(escape).rename(columns=escape)
        for row in self.best:
            grid.iloc[row, self.names] = bold.format(grid.iloc[row, self.names])
        return grid

    def _align(self, grid: pd.DataFrame, style: str) -> str:
        sides = ["left" if column < self.names else "right" for column in range(grid.shape[1])]
        return str(grid.to_markdown(index=False, tablefmt=style, colalign=sides, disable_numparse=True))


def escape_markdown(text: str) -> str:
    """The text on one line, with nothing that Markdown would take for markup."""
    return re.sub(r"[\\`*_\[\]<>|~&$#!]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def make_tables(study: Study, summary: pd.DataFrame, published: Published | None) -> list[Table]:
    """The scores over runs, the pooled scores and, with several budgets, the labels needed."""
    tables = [_tabulate_means(study, summary, published), _tabulate_pooled(study, summary)]
    return [*tables, _tabulate_labels_needed(study, summary)] if len(study.budgets) > 1 else tables


def name_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The start of a grid: the budget and method of each row."""
    budgets = [budget if budget == "all" else f"{budget:,}" for budget in table["labels_per_class"]]
    return pd.DataFrame({"Labels a class": budgets, "Method": table["method"]})


def _tabulate_means(study: Study, summary: pd.DataFrame, published: Published | None) -> Table:
    grid, rows = name_rows(summary), list(summary.itertuples())
    grid["Mean ± SD"] = [_format_spread(100 * row.mean, 100 * row.sd) for row in rows]
    grid["95% interval"] = [_format_range(row.low, row.high, 2) for row in rows]
    grid["Runs"] = summary["runs"].map(str)
    overlap = "" if study.protocol == "fixed" else "; folds overlap, so it is somewhat narrow"
    note = f"The interval is the t interval over runs{overlap}."
    if study.by_slide:
        grid["Pooled"] = [f"{100 * row.score:.2f}" for row in rows]
    references = [row.against for row in rows if row.against]
    if references:
        against = "the method before" if study.plan.statistics.baseline == "previous" else references[0]
        signed = summary["difference"].map(lambda gap: f"{100 * gap:+.2f}".replace("-", "−"))
        grid["Difference"] = signed.where(summary["difference"].notna(), NONE)
        p_values = summary["p"].map(lambda p: "< 0.001" if p < 0.001 else f"{p:.3f}")
        grid["p"] = p_values.where(summary["p"].notna(), NONE)
        note += f" Differences are from {against}, at the same budget. {describe_tests(study)}"
    if published and {one.method for one in published.figures} & set(summary["method"]):
        printed = {(one.method, one.budget): _format_spread(one.mean, one.sd) for one in published.figures}
        grid["Published"] = [printed.get((row.method, row.labels_per_class), NONE) for row in rows]
        note += f" Published accuracy: {published.citation}."
    highest = summary.groupby("labels_per_class", sort=False)["mean"].transform("max")
    best = tuple(summary.index[summary["mean"] == highest]) if len(study.plan.chosen) > 1 else ()
    return Table(f"{study.metric_name.capitalize()} (%)", grid, note, best=best)


def _tabulate_pooled(study: Study, summary: pd.DataFrame) -> Table:
    grid = name_rows(summary)
    grid["Labels in all"] = summary["labels"].map("{:,.0f}".format)
    for name in POOLED:
        figures = summary[[f"pooled_{name}", f"pooled_{name}_low", f"pooled_{name}_high"]].to_numpy()
        texts = [f"{100 * score:.1f} ({_format_range(low, high, 1)})" for score, low, high in figures]
        grid[name.replace("_", " ").capitalize()] = [text.removesuffix(f" ({NONE})") for text in texts]
    rows = np.concatenate([split.test for split in study.splits if split.seed == study.plan.seeds[0]])
    tested = (study.data if study.test is None else study.test).take(rows)
    several_groups = tested.groups is not None and tested.groups.any()
    units = f"{tested.group_by}s" if several_groups else "patches, so they are too narrow for new slides"
    note = "Each seed's test predictions are scored together, and the seeds averaged."
    return Table("Pooled scores (%)", grid, f"{note} The 95% intervals come from resampling {units}.")


def _tabulate_labels_needed(study: Study, summary: pd.DataFrame) -> Table:
    reached = [target for target in ROUND_TARGETS if target <= summary["score"].max()]
    targets = study.plan.statistics.reach or reached[-3:] or ROUND_TARGETS[:1]
    rows = [
        {"Method": method} | {f"{100 * target:g}%": _format_needed(target, curve) for target in targets}
        for method, curve in summary.groupby("method", sort=False)
    ]
    note = f"Labels in all, over every class, read off the curves of {study.metric_name} between the budgets that ran."
    return Table("Labels needed to reach", pd.DataFrame(rows), note, names=1)


def _format_needed(target: float, curve: pd.DataFrame) -> str:
    labels, scores = (curve.sort_values("labels")[column].tolist() for column in ("labels", "score"))
    count = labels_to_reach(target, labels, scores)
    if math.isnan(count):
        return f"not by {labels[-1]:,.0f}"
    return f"≤ {count:,.0f}" if count == labels[0] else f"about {float(f'{count:.2g}'):,.0f}"


def _format_spread(mean: float, sd: float | None) -> str:
    return f"{mean:.2f}" + ("" if sd is None or math.isnan(sd) else f" ± {sd:.2f}")


def _format_range(low: float, high: float, digits: int) -> str:
    return NONE if math.isnan(low) else f"{100 * max(low, 0):.{digits}f}–{100 * min(high, 1):.{digits}f}"
