"""The papers' tables, as text that Markdown, LaTeX and the report each set in their own way."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fewpatch.evaluation.significance import labels_to_reach
from fewpatch.studies.layout import Study
from fewpatch.studies.report.published import Figure, Published
from fewpatch.studies.report.scores import POOLED
from fewpatch.studies.report.sentences import about_tests, metric_name

NONE = "–"
ROUND_TARGETS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$#!]")
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ these would be read as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": "$<$",
    ">": "$>$",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "−": "$-$",
    "–": "--",
}


@dataclass(frozen=True)
class Table:
    """The first `names` columns say what a row is, and the rest are figures. `best` holds the rows to stress."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str
    names: int = 2
    best: frozenset[int] = frozenset()

    def markdown(self) -> str:
        lines = [list(map(markdown_text, row)) for row in (self.header, *self.rows)]
        for row in self.best:
            lines[row + 1][self.names] = f"**{lines[row + 1][self.names]}**"
        lines.insert(1, ["---" if column < self.names else "---:" for column in range(len(self.header))])
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"## {markdown_text(self.title)}\n\n{grid}\n\n{markdown_text(self.note)}\n"

    def latex(self) -> str:
        """It needs the package booktabs."""
        lines = [list(map(latex_text, row)) for row in (self.header, *self.rows)]
        for row in self.best:
            lines[row + 1][self.names] = rf"\textbf{{{lines[row + 1][self.names]}}}"
        head, *body = (" & ".join(line) + r" \\" for line in lines)
        columns = "l" * self.names + "r" * (len(self.header) - self.names)
        caption = rf"\caption{{{latex_text(self.title)}. {latex_text(self.note)}}}"
        opening = [
            r"\begin{table}",
            r"\centering\footnotesize",
            caption,
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
        ]
        return "\n".join([*opening, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])

    def plain(self) -> str:
        """Aligned for a terminal."""
        lines = [[" ".join(text.split()) for text in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        sides = [str.ljust] * self.names + [str.rjust] * (len(widths) - self.names)
        aligned = ([side(text, width) for side, text, width in zip(sides, line, widths, strict=True)] for line in lines)
        return "\n".join("  ".join(line).rstrip() for line in aligned)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def tables_of(study: Study, summary: pd.DataFrame, published: Published | None) -> list[Table]:
    tables = [_scores(study, summary, published), _pooled(study, summary)]
    if len(study.budgets) > 1:
        tables.append(_labels_needed(study, summary))
    return tables


def _scores(study: Study, summary: pd.DataFrame, published: Published | None) -> Table:
    columns = {
        "Labels a class": _budgets(summary),
        "Method": summary["method"].tolist(),
        "Mean ± SD": [_spread(100 * row.mean, 100 * row.sd) for row in summary.itertuples()],
        "95% interval": [_range(row.low, row.high) for row in summary.itertuples()],
        "Runs": [str(runs) for runs in summary["runs"]],
    }
    notes = ["The interval is the t interval over runs."]
    if study.protocol != "fixed":
        notes = ["The interval is the t interval over runs; folds overlap, so it is somewhat narrow."]
    if study.by_slide:
        columns["Pooled"] = [f"{100 * score:.2f}" for score in summary["score"]]
    if len(references := summary["against"][summary["against"] != ""].unique()):
        against = "the method before" if study.plan.statistics.baseline == "previous" else references[0]
        columns["Difference"] = [_signed(value) for value in summary["difference"]]
        columns["p"] = [NONE if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}" for p in summary["p"]]
        notes += [f"Differences are from {against}, at the same budget.", about_tests(study)]
    if published and {figure.method for figure in published.figures} & set(summary["method"]):
        figures = {(figure.method, figure.budget): figure for figure in published.figures}
        arms = zip(summary["method"], summary["labels_per_class"], strict=True)
        columns["Published"] = [_printed(figures.get(arm)) for arm in arms]
        notes.append(f"Published accuracy: {published.citation}.")
    highest = summary.groupby("labels_per_class", sort=False)["mean"].transform("max")
    best = frozenset(summary.index[summary["mean"] == highest]) if len(study.plan.chosen) > 1 else frozenset()
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table(f"{metric_name(study).capitalize()} (%)", list(columns), rows, " ".join(notes), best=best)


def _pooled(study: Study, summary: pd.DataFrame) -> Table:
    def figure(row: pd.Series, name: str) -> str:
        ends = _range(row[f"pooled_{name}_low"], row[f"pooled_{name}_high"], 1)
        return f"{100 * row[f'pooled_{name}']:.1f}" + ("" if ends == NONE else f" ({ends})")

    rows = [
        [budget, row["method"], f"{row['labels']:,.0f}", *(figure(row, name) for name in POOLED)]
        for budget, (_, row) in zip(_budgets(summary), summary.iterrows(), strict=True)
    ]
    unit = _resampled(study)
    note = (
        "Each seed's test predictions are scored together, and the seeds averaged. The 95% intervals come from "
        f"resampling {f'{unit}s' if unit else 'patches, so they are too narrow for new slides'}."
    )
    header = ["Labels a class", "Method", "Labels in all", *(name.replace("_", " ").capitalize() for name in POOLED)]
    return Table("Pooled scores (%)", header, rows, note)


def _resampled(study: Study) -> str | None:
    """The column of patients or slides, where one seed's test patches come from several."""
    rows = np.concatenate([split.test for split in study.splits if split.seed == study.plan.seeds[0]])
    tested = (study.data if study.test is None else study.test).take(rows)
    return tested.group_by if tested.groups is not None and tested.groups.any() else None


def _labels_needed(study: Study, summary: pd.DataFrame) -> Table:
    reached = [target for target in ROUND_TARGETS if target <= summary["score"].max()]
    targets = study.plan.statistics.reach or reached[-3:] or ROUND_TARGETS[:1]
    rows = []
    for method, curve in summary.groupby("method", sort=False):
        labels, scores = (curve.sort_values("labels")[column].tolist() for column in ("labels", "score"))
        rows.append([str(method), *(_needed(target, labels, scores) for target in targets)])
    header = ["Method", *(f"{100 * target:g}%" for target in targets)]
    note = f"Labels in all, over every class, read off the curves of {metric_name(study)} between the budgets that ran."
    return Table("Labels needed to reach", header, rows, note, names=1)


def _needed(target: float, labels: list[float], scores: list[float]) -> str:
    if math.isnan(count := labels_to_reach(target, labels, scores)):
        return f"not by {labels[-1]:,.0f}"
    return f"≤ {count:,.0f}" if count == labels[0] else f"about {float(f'{count:.2g}'):,.0f}"


def _budgets(summary: pd.DataFrame) -> list[str]:
    return [budget if budget == "all" else f"{budget:,}" for budget in summary["labels_per_class"]]


def _spread(mean: float, sd: float | None) -> str:
    return f"{mean:.2f}" + ("" if sd is None or math.isnan(sd) else f" ± {sd:.2f}")


def _printed(figure: Figure | None) -> str:
    return _spread(figure.mean, figure.sd) if figure else NONE


def _range(low: float, high: float, digits: int = 2) -> str:
    return NONE if math.isnan(low) else f"{100 * max(low, 0):.{digits}f}–{100 * min(high, 1):.{digits}f}"


def _signed(value: float) -> str:
    return NONE if math.isnan(value) else f"{100 * value:+.2f}".replace("-", "−")
