"""VerdictModel: logistic regression on lesion morphology, its cross-validation, and the JSON file that holds it."""

import json
import math
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fewpatch.errors import InputError
from fewpatch.maps.verdict.lesions import FEATURES
from fewpatch.settings import Settings, validated
from fewpatch.slides.tiling import Ints

Floats = npt.NDArray[np.float64]

FORMAT_VERSION = 1
FOLDS = 5
MAX_FILE_BYTES = 1 << 26

_Z_95 = 1.96


class Linear(Settings):
    """softmax(weights @ (log(1 + features / unit) - mean) / scale + bias). `weights` is (classes, features)."""

    unit: tuple[PositiveFloat, ...]
    mean: tuple[float, ...]
    scale: tuple[PositiveFloat, ...]
    weights: tuple[tuple[float, ...], ...]
    bias: tuple[float, ...]

    def probabilities(self, features: Floats) -> Floats:
        """(slides, features) to (slides, classes)."""
        logits = (np.log1p(features / self.unit) - self.mean) / self.scale @ np.transpose(self.weights) + self.bias
        odds: Floats = np.exp(logits - logits.max(1, keepdims=True))
        odds /= odds.sum(1, keepdims=True)
        return odds


class VerdictEstimate(Settings):
    """Cross-validated figures, from 0 to 1. `confusion[i][j]` counts slides of class i that were called j."""

    slides: PositiveInt
    groups: PositiveInt
    grouped_by: Literal["patient", "slide"]
    folds: PositiveInt
    accuracy: float
    interval: tuple[float, float]
    balanced_accuracy: float
    confusion: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        low, high = self.interval
        by_patient = self.grouped_by == "patient"
        return (
            f"Estimated accuracy: {self.accuracy:.1%} (95% interval {low:.0%} to {high:.0%}; balanced "
            f"{self.balanced_accuracy:.1%}) on {self.slides:,} slides{f' of {self.groups:,} patients' * by_patient}, "
            f"cross-validated by {self.grouped_by} in {self.folds} folds."
            + ("" if by_patient else " No patients were given: this is optimistic if any has several slides.")
        )


class VerdictModel(Settings):
    """It names no slide, patient or path: `patch_model` and `slide_keys` are digests of content."""

    format: Literal["fewpatch verdict"] = "fewpatch verdict"
    version: int = FORMAT_VERSION
    classes: tuple[str, ...] = Field(min_length=2)
    lesion: str
    threshold: float = Field(gt=0, lt=1)
    patch_model: str
    stride_px: PositiveInt
    features: tuple[str, ...] = FEATURES
    linear: Linear
    estimate: VerdictEstimate
    slide_keys: tuple[str, ...]

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        linear = self.linear
        widths = {len(row) for row in (linear.unit, linear.mean, linear.scale, *linear.weights)}
        heights = {len(linear.weights), len(linear.bias)}
        if self.features != FEATURES or widths != {len(FEATURES)} or heights != {len(self.classes)}:
            raise ValueError("its weights do not match its features and classes. Train it again")
        return self


def read_values(path: Path) -> dict[str, Any] | None:
    """What a verdict model's file holds, or None if the file is not one."""
    try:
        values = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_FILE_BYTES else None
    except (OSError, ValueError, RecursionError):
        return None
    return values if isinstance(values, dict) and values.get("format") == "fewpatch verdict" else None


def load_verdict_model(path: Path) -> VerdictModel:
    if (values := read_values(path)) is None:
        cause = "not a verdict model, or cut short" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}. Give the file that `fewpatch verdict train` wrote.")
    if isinstance(version := values.get("version"), int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path}: verdict format {version} is newer than this fewpatch reads ({FORMAT_VERSION}). Upgrade fewpatch."
        )
    return validated(VerdictModel, values, path)


def fit_linear(features: Floats, targets: Ints, step_mm: float) -> Linear:
    """Every class weighs the same. Sizes span decades, so they count by their logarithm from about one cell up."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    units = {"mm2": step_mm**2, "mm": step_mm, "share": 1e-3}
    unit = [units.get(name.rpartition("_")[2], 1.0) for name in FEATURES]
    scaler = StandardScaler()
    scaled = scaler.fit_transform(np.log1p(features / unit))
    fitted = LogisticRegression(class_weight="balanced", max_iter=1000).fit(scaled, targets)
    weights, bias = fitted.coef_, fitted.intercept_
    if len(bias) == 1:  # for two classes scikit-learn keeps only the second's logit
        weights, bias = np.vstack([np.zeros_like(weights), weights]), np.append(0.0, bias)
    return Linear(
        unit=tuple(unit),
        mean=scaler.mean_.tolist(),
        scale=scaler.scale_.tolist(),
        weights=weights.tolist(),
        bias=bias.tolist(),
    )


def held_out_calls(features: Floats, targets: Ints, groups: Ints, step_mm: float, folds: int, seed: int) -> Ints:
    """Each slide's call by a model that saw no slide of its group."""
    from sklearn.model_selection import StratifiedGroupKFold

    calls = np.empty_like(targets)
    for train, test in StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(features, targets, groups):
        known = np.unique(targets[train])
        linear = fit_linear(features[train], targets[train], step_mm)
        calls[test] = known[linear.probabilities(features[test]).argmax(1)]
    return calls


def wilson_interval(share: float, trials: int) -> tuple[float, float]:
    """A 95% interval. Unlike a bootstrap's, it keeps a width when a small cohort is called without a mistake."""
    pull = _Z_95**2 / trials
    centre, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((centre - half) / (1 + pull), 0.0), min((centre + half) / (1 + pull), 1.0)
