"""The few plots that results share."""

import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

MAX_BARS = 40
_PURPLE = "#5b3f96"


class Plot(Figure):
    """A matplotlib figure that a notebook shows with no pyplot."""

    def to_png(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", bbox_inches="tight")
        return file.getvalue()

    _repr_png_ = to_png


def plot_counts(counts: pd.Series, noun: str) -> Plot:
    """A bar for each name of the index. `noun` is what was counted."""
    figure, axes = _lay_bars(counts.index)
    shown = counts.head(MAX_BARS)
    axes.bar_label(axes.barh(range(len(shown)), shown, color=_PURPLE), fmt="{:,.0f}", padding=3)
    axes.set_xlabel(noun)
    axes.locator_params("x", integer=True)
    return figure


def plot_shares(table: pd.DataFrame, prefix: str, title: str, colours: Sequence[Sequence[int]] = ()) -> Plot:
    """For each `slide` of the table, a stacked bar of the columns that are named `prefix` and a class."""
    figure, axes = _lay_bars(table["slide"])
    columns = [name for name in table if name.startswith(prefix)]
    shares, bars = table[columns].head(MAX_BARS).astype(float).fillna(0).to_numpy(), []
    for number, (share, end) in enumerate(zip(shares.T, shares.cumsum(1).T, strict=True)):
        colour = tuple(np.divide(colours[number], 255)) if colours else f"C{number}"
        bars.append(axes.barh(range(len(share)), share, left=end - share, color=colour)[0])
    figure.legend(bars, [name.removeprefix(prefix) for name in columns], loc="outside right upper", frameon=False)
    axes.set(xlim=(0, 1), xlabel=title)
    return figure


def plot_confusion(confusion: Sequence[Sequence[int]], classes: Sequence[str], title: str) -> Plot:
    """Counts by label and prediction, shaded by their share of the row."""
    counts, side = np.array(confusion), 2.4 + 0.45 * len(classes)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure = Plot(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, "Purples", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlabel="Predicted", ylabel="Label", title=title)
    return figure


def plot_losses(losses: pd.Series) -> Plot:
    """The training loss, against the steps in its index."""
    figure = Plot(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses.index, losses, color=_PURPLE, marker="." if len(losses) < 50 else "")
    axes.set(xlabel="Step", ylabel="Training loss", xlim=(0, None), ylim=(min(0, losses.min()), None))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_picture(image: Image.Image) -> Plot:
    """A picture at its own size."""
    figure = Plot(figsize=(image.width / 100, image.height / 100), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(image)
    axes.set_axis_off()
    return figure


def _lay_bars(names: pd.Series | pd.Index) -> tuple[Plot, Axes]:
    shown = list(map(str, names))[:MAX_BARS]
    figure = Plot(figsize=(6.4, 1 + 0.28 * len(shown)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(shown)), shown)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    if len(names) > MAX_BARS:
        axes.set_title(f"The first {MAX_BARS} of {len(names):,}")
    return figure, axes
