"""The chart of a study: scores against labels, or side by side where there is one budget."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fewpatch.studies.layout import Study
from fewpatch.studies.report.published import Published
from fewpatch.studies.report.sentences import metric_name

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#222222")  # for any eyes
MARKERS = "osD^v"
GREY = "#888888"
TICK_GAP = 0.06  # of the axis


def draw(study: Study, summary: pd.DataFrame, published: Published | None) -> Figure:
    """A published method takes the colour of its namesake in the plan, or else grey."""
    methods = [method.name for method in study.plan.chosen]
    printed = pd.DataFrame(
        [(one.method, one.budget, published.labels_per_class(one), one.mean) for one in published.figures]
        if published
        else [],
        columns=["method", "budget", "labels", "mean"],
    )
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    axes, title = figure.subplots(), f"{metric_name(study).capitalize()} (%)"
    if len(study.budgets) > 1:
        lines = _curves(axes, summary.assign(labels=summary["labels"] / len(study.data.classes)), printed, methods)
        axes.set(xlabel="Labels a class, on average", ylabel=title)
        axes.set_ylim(top=min(axes.get_ylim()[1], 100.5))
        if len(lines) > 1:
            figure.legend(lines, [str(line.get_label()) for line in lines], loc="outside right upper", frameon=False)
    else:
        rows = _side_by_side(axes, summary, printed[printed["budget"] == study.budgets[0]], methods)
        figure.set_figheight(0.8 + 0.45 * rows)
        axes.set_xlabel(title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    return figure


def _curves(axes: Axes, summary: pd.DataFrame, printed: pd.DataFrame, methods: list[str]) -> list[Line2D]:
    """The lines for the legend."""
    lines = []
    for place, method in enumerate(dict.fromkeys([*methods, *printed["method"]])):
        colour, marker = _colour(place, methods), MARKERS[place % len(MARKERS)]
        if len(curve := summary[summary["method"] == method].sort_values("labels")):
            labels, name = curve["labels"], _short(method)
            lines += axes.plot(labels, 100 * curve["score"], color=colour, marker=marker, label=name, zorder=3)
            low, high = (100 * curve[end].clip(0, 1) for end in ("score_low", "score_high"))
            axes.fill_between(labels, low, high, color=colour, alpha=0.1, linewidth=0)
        if len(theirs := printed[printed["method"] == method]):
            name = f"{_short(method)}, published"
            lines += axes.plot(theirs["labels"], theirs["mean"], f":{marker}", color=colour, mfc="white", label=name)
    axes.set_xscale("log")
    ticks: list[float] = []
    ours = summary.groupby("labels_per_class", sort=False)["labels"].mean()
    gap = TICK_GAP * np.ptp(np.log(axes.get_xlim()))
    for count in (*ours, *printed["labels"]):
        if all(abs(np.log(count / tick)) > gap for tick in ticks):
            ticks.append(count)
    axes.set_xticks(ticks, [f"{count:,.0f}" for count in ticks])
    axes.minorticks_off()
    return lines


def _side_by_side(axes: Axes, summary: pd.DataFrame, printed: pd.DataFrame, methods: list[str]) -> int:
    """The number of rows drawn."""
    names = list(dict.fromkeys([*methods, *printed["method"]]))
    for row in summary.itertuples():
        place = names.index(row.method)
        axes.plot(100 * np.clip([row.score_low, row.score_high], 0, 1), [place, place], color=_colour(place, methods))
        axes.plot(100 * row.score, place, "o", color=_colour(place, methods))
    for row in printed.itertuples():
        place = names.index(row.method)
        axes.plot(row.mean, place + 0.2 * (row.method in methods), "o", color=_colour(place, methods), mfc="white")
    axes.set_yticks(range(len(names)), [_short(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    return len(names)


def _colour(place: int, methods: list[str]) -> str:
    return COLOURS[place % len(COLOURS)] if place < len(methods) else GREY


def _short(name: str) -> str:
    return name if len(name) <= 32 else f"{name[:20]}…{name[-11:]}"
