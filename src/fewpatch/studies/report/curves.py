"""The chart of a study: scores against labels, or side by side where there is one budget."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fewpatch.reports.plots import Plot
from fewpatch.studies.layout import Study
from fewpatch.studies.report.published import Published

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#222222")  # for any eyes
MARKERS = "osD^v"
GREY = "#888888"
TICK_GAP = 0.06  # of the axis


def draw_chart(study: Study, summary: pd.DataFrame, published: Published | None) -> Figure:
    """Draw the scores. A published method takes the colour of its namesake in the plan, or else grey."""
    methods = [method.name for method in study.plan.chosen]
    printed = pd.DataFrame(columns=["method", "budget", "labels", "mean"])
    if published:
        printed = pd.DataFrame(map(dict, published.figures))
        printed["labels"] = [published.all_labels if budget == "all" else budget for budget in printed["budget"]]
    figure = Plot(figsize=(10, 4.6), layout="constrained")
    axes, title = figure.subplots(), f"{study.metric_name.capitalize()} (%)"
    if len(study.budgets) > 1:
        _draw_curves(axes, summary.assign(labels=summary["labels"] / len(study.data.classes)), printed, methods)
        axes.set(xlabel="Labels a class, on average", ylabel=title, ylim=(None, min(axes.get_ylim()[1], 100.5)))
        if len(axes.lines) > 1:
            names = [str(line.get_label()) for line in axes.lines]  # left to itself, it drops those that start with _
            figure.legend(axes.lines, names, loc="outside right upper", frameon=False)
    else:
        _draw_side_by_side(axes, summary, printed[printed["budget"] == study.budgets[0]], methods)
        figure.set_figheight(0.8 + 0.45 * len(axes.get_yticks()))
        axes.set_xlabel(title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    return figure


def _draw_curves(axes: Axes, summary: pd.DataFrame, printed: pd.DataFrame, methods: list[str]) -> None:
    for place, method in enumerate(dict.fromkeys([*methods, *printed["method"]])):
        colour, marker, name = _pick_colour(place, methods), MARKERS[place % len(MARKERS)], _shorten(method)
        curve = summary[summary["method"] == method].sort_values("labels")
        theirs = printed[printed["method"] == method]
        if len(curve):
            axes.plot(curve["labels"], 100 * curve["score"], color=colour, marker=marker, label=name, zorder=3)
            low, high = (100 * curve[end].clip(0, 1) for end in ("score_low", "score_high"))
            axes.fill_between(curve["labels"], low, high, color=colour, alpha=0.1, linewidth=0)
        if len(theirs):
            label = f"{name}, published"
            axes.plot(theirs["labels"], theirs["mean"], f":{marker}", color=colour, mfc="white", label=label)
    axes.set_xscale("log")
    ticks: list[float] = []
    ours = summary.groupby("labels_per_class", sort=False)["labels"].mean()
    gap = TICK_GAP * np.ptp(np.log(axes.get_xlim()))
    for count in (*ours, *printed["labels"]):
        if all(abs(np.log(count / tick)) > gap for tick in ticks):
            ticks.append(count)
    axes.set_xticks(ticks, [f"{count:,.0f}" for count in ticks])
    axes.minorticks_off()


def _draw_side_by_side(axes: Axes, summary: pd.DataFrame, printed: pd.DataFrame, methods: list[str]) -> None:
    names = list(dict.fromkeys([*methods, *printed["method"]]))
    for row in summary.itertuples():
        place = names.index(row.method)
        ends, colour = np.clip([row.score_low, row.score_high], 0, 1), _pick_colour(place, methods)
        axes.plot(100 * ends, [place, place], color=colour)
        axes.plot(100 * row.score, place, "o", color=colour)
    for row in printed.itertuples():
        place = names.index(row.method)
        height = place + 0.2 if row.method in methods else place  # just below our own mark
        axes.plot(row.mean, height, "o", color=_pick_colour(place, methods), mfc="white")
    axes.set_yticks(range(len(names)), [_shorten(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)


def _pick_colour(place: int, methods: list[str]) -> str:
    return COLOURS[place % len(COLOURS)] if place < len(methods) else GREY


def _shorten(name: str) -> str:
    return name if len(name) <= 32 else f"{name[:20]}…{name[-11:]}"
