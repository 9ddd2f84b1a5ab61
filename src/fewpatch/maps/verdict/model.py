"""VerdictModel: logistic regression on lesion morphology, its cross-validation, and the JSON file that holds it."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from scipy.special import softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.evaluation.intervals import Floats, wilson
from fewpatch.evaluation.metrics import measure_accuracy
from fewpatch.maps.verdict.lesions import FEATURES
from fewpatch.patches.bags import Unit
from fewpatch.patches.splits import split_groups
from fewpatch.settings import Settings, validate_settings
from fewpatch.slides.tiling import Ints
from fewpatch.storage.files import read_record
from fewpatch.storage.formats import FileFormat

VERDICT_FORMAT = FileFormat("verdict", 2)
MIN_PATIENTS = 3  # of each class, so that every fold still learns from two
FOLDS = 5
MAX_FILE_BYTES = 1 << 26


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
        return np.asarray(softmax(logits, axis=1))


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
        whose = f" of {self.groups:,} patients" if by_patient else ""
        return (
            f"Estimated accuracy: {self.accuracy:.1%} (95% interval {low:.0%} to {high:.0%}; balanced "
            f"{self.balanced_accuracy:.1%}) on {self.slides:,} slides{whose}, "
            f"cross-validated by {self.grouped_by} in {self.folds} folds."
            + ("" if by_patient else " No patients were given: this is optimistic if any has several slides.")
        )


class VerdictModel(Settings):
    """It names no slide, patient or path: `patch_model` and `slide_keys` are digests of content."""

    format: Literal["fewpatch verdict"] = "fewpatch verdict"
    version: int = VERDICT_FORMAT.version
    classes: tuple[str, ...] = Field(min_length=2)
    lesion: str
    threshold: float = Field(gt=0, lt=1)
    patch_model: str
    stride_px: PositiveInt
    tissue: str | None = None  # version 1 did not record it
    within: str | None = None
    on_map: bool = False  # whether lesions are measured on the map; version 1 measured whole tiles
    labels_of: Unit = "slide"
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


def load_verdict_model(path: Path) -> VerdictModel:
    """Open the file that `verdict train` wrote."""
    if not is_verdict_model(path):
        cause = "not a verdict model, or cut short" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}. Give the file that `fewpatch verdict train` wrote.")
    values = read_record(path)
    VERDICT_FORMAT.require_readable(path, values.get("version"))
    return validate_settings(VerdictModel, values, path)


def is_verdict_model(path: Path) -> bool:
    """Whether the file says that it is one."""
    small = path.is_file() and path.stat().st_size <= MAX_FILE_BYTES
    return small and read_record(path).get("format") == "fewpatch verdict"


def pick_worst_slides(slides: pd.DataFrame) -> pd.DataFrame:
    """Of a table with FEATURES, the row that stands for each known `patient`: that of their largest lesion."""
    known = slides[slides["patient"] != ""]
    worst_first = known.sort_values(["largest_area_mm2", "max_probability"], ascending=False, kind="stable")
    return worst_first.drop_duplicates("patient").sort_values("patient", ignore_index=True)


def group_slides(slides: pd.DataFrame, origin: Path) -> tuple[Ints, int]:
    """Each slide's patient as a number, and the folds that those allow. A slide with no patient is one of its own."""
    groups = pd.factorize(slides["patient"].where(slides["patient"] != "", "/" + slides["slide"]), sort=True)[0]
    patients = pd.Series(groups).groupby(slides["label"]).nunique()
    if len(patients) < 2 or patients.min() < MIN_PATIENTS:
        raise InputError(
            f"{origin}: a verdict needs two or more labels, each on held-out slides of at least {MIN_PATIENTS} "
            f"patients, but has {listed(f'{count} {label!r}' for label, count in patients.items()) or 'none'}. "
            "Scan and label more slides that the patch model did not train on."
        )
    return groups, min(FOLDS, int(patients.min()))


def cross_validate_slides(
    features: Floats, targets: Ints, groups: Ints, folds: int, step_mm: float, by_patient: bool, seed: int
) -> tuple[Ints, VerdictEstimate]:
    """Each slide's class by a model that saw no slide of its group, and the accuracy of those."""
    calls, group_count = np.empty_like(targets), int(groups.max()) + 1
    for train, test in split_groups(targets, groups, folds, seed):
        linear = fit_linear(features[train], targets[train], step_mm)
        calls[test] = np.unique(targets[train])[linear.probabilities(features[test]).argmax(1)]
    accuracy, balanced_accuracy = measure_accuracy(calls, targets)
    return calls, VerdictEstimate(
        slides=len(targets),
        groups=group_count,
        grouped_by="patient" if by_patient else "slide",
        folds=folds,
        accuracy=accuracy,
        interval=wilson(accuracy, group_count),  # one patient's slides are one trial, not several
        balanced_accuracy=balanced_accuracy,
        confusion=metrics.confusion_matrix(targets, calls).tolist(),
    )


def fit_linear(features: Floats, targets: Ints, step_mm: float) -> Linear:
    """Every class weighs the same. Sizes span decades, so they count by their logarithm from about one tile up."""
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
