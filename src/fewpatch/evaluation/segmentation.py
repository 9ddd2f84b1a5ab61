"""Scores of maps against outlines: Dice, IoU and the error in each class's share, with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fewpatch.evaluation.intervals import Floats, Interval, draw_resamples, percentile_interval


@dataclass(frozen=True, eq=False)
class MapComparison:
    """One slide's `overlap[outlined class][mapped class]` in mm², and the `shares` that `predict` would give there."""

    slide: str
    patient: str
    overlap: Floats
    shares: Sequence[float]


@dataclass(frozen=True)
class Figure95:
    """A share from 0 to 1 with its 95% interval, which is None for a single patient or slide."""

    value: float
    interval: Interval | None


@dataclass(frozen=True)
class ClassMapScores:
    """`share_error` is the mean, over slides, of how far the class's share is from the outlined one."""

    name: str
    outlined_mm2: float
    dice: Figure95
    iou: Figure95
    share_error: Figure95


@dataclass(frozen=True)
class MapScores:
    """Over the outlined tissue of all slides together. The first three are means over the classes that are outlined.

    `per_slide` has each slide's `dice`, and its `outlined` and `mapped` shares by class. Intervals resample `units`.
    """

    dice: Figure95
    iou: Figure95
    share_error: Figure95
    units: int
    unit: str
    per_class: tuple[ClassMapScores, ...]
    per_slide: tuple[dict[str, Any], ...]


def score_maps(slides: Sequence[MapComparison], classes: Sequence[str]) -> MapScores:
    """Pool the slides' overlaps, with intervals from resampling their patients, or else the slides."""
    overlaps = np.array([slide.overlap for slide in slides])
    hits, outlined = overlaps.diagonal(axis1=1, axis2=2), overlaps.sum(2)
    both, present = outlined + overlaps.sum(1), np.flatnonzero(outlined.sum(0)).tolist()
    true_shares = outlined / outlined.sum(1, keepdims=True)
    errors = np.abs(np.array([slide.shares for slide in slides]) - true_shares)
    unit = "patient" if all(slide.patient for slide in slides) else "slide"
    groups = pd.factorize(np.array([getattr(slide, unit) for slide in slides]))[0]
    units = int(groups.max()) + 1
    weights = draw_resamples(units, np.random.default_rng(0))[:, groups]
    dice = np.ma.masked_where(weights @ outlined == 0, np.ma.divide(2 * weights @ hits, weights @ both))[:, present]
    figures = dice, dice / (2 - dice), (weights @ errors / weights.sum(1, keepdims=True))[:, present]

    def summarise(drawn: Floats) -> Figure95:
        return Figure95(float(drawn[0]), percentile_interval(drawn, units) if units > 1 else None)

    per_class = tuple(
        ClassMapScores(
            classes[number], float(outlined[:, number].sum()), *(summarise(one[:, place]) for one in figures)
        )
        for place, number in enumerate(present)
    )
    per_slide = tuple(
        {
            "slide": slide.slide,
            "dice": float(np.mean(2 * hits[row][outlined[row] > 0] / both[row][outlined[row] > 0])),
            "outlined": dict(zip(classes, true_shares[row].tolist(), strict=True)),
            "mapped": dict(zip(classes, slide.shares, strict=True)),
            "share_error": float(errors[row, present].mean()),
        }
        for row, slide in enumerate(slides)
    )
    mean_dice, mean_iou, mean_error = (summarise(one.mean(1)) for one in figures)
    return MapScores(mean_dice, mean_iou, mean_error, units, unit, per_class, per_slide)
