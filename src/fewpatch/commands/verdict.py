"""`fewpatch verdict train` and `fewpatch verdict predict`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed, log, progress
from fewpatch.errors import InputError
from fewpatch.maps import scan_files
from fewpatch.maps.scan_files import Scan
from fewpatch.maps.verdict.labels import MIN_PATIENTS, choose_lesion, labelled_slides
from fewpatch.maps.verdict.lesions import FEATURES, Lesions, find_lesions
from fewpatch.maps.verdict.model import (
    FOLDS,
    VerdictEstimate,
    VerdictModel,
    fit_linear,
    held_out_calls,
    load_verdict_model,
    read_values,
    wilson_interval,
)
from fewpatch.maps.verdict.report import lesion_features, write_verdict_report
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables import read_table
from fewpatch.slides.annotations.qupath import write_features
from fewpatch.storage.files import PathLike, exclusive, output_folder, write_csv, write_json

UNFAMILIAR_LESION_SHARE = 0.5

_VERDICTS, _LESION_TABLE, _LESION_SHAPES = "verdicts.csv", "lesions.csv", "lesions"


@dataclass(frozen=True, eq=False)
class VerdictTrained:
    """`slides` has each training slide's `label`, `patient`, features, and `call` when it was held out.

    `left_out` names the slides that the patch model trained on, or whose patients it did.
    """

    model: VerdictModel
    path: Path
    slides: pd.DataFrame
    left_out: tuple[str, ...]

    def summary(self) -> str:
        counts = (f"{count:,} {label}" for label, count in self.slides["label"].value_counts().sort_index().items())
        lines = [
            f"Wrote {self.path}: a verdict from lesions of {self.model.lesion!r}, learned on {listed(counts)} slides."
        ]
        if self.left_out:
            lines.append(f"Left out, since the patch model trained on them or their patients: {listed(self.left_out)}.")
        if len(wrong := self.slides["slide"][self.slides["call"] != self.slides["label"]]):
            lines.append(f"Called wrongly when held out: {listed(wrong)}.")
        return "\n".join([*lines, str(self.model.estimate)])


@dataclass(frozen=True, eq=False)
class Verdicts:
    """`table` is what the file `path` holds. `failures` names the slides that have no finished heatmap."""

    path: Path
    table: pd.DataFrame
    report: Path
    failures: tuple[str, ...]

    @property
    def failed(self) -> int:
        return len(self.failures)

    def summary(self) -> str:
        table = self.table
        counts = (f"{count:,} {label}" for label, count in table["label"].value_counts().sort_index().items())
        lines = [f"Called {counted(len(table), 'slide')}: {listed(counts)}. Wrote {self.path} and {self.report}."]
        if len(unlike := table["slide"][table["unlike_training"] == 1]):
            lines.append(f"Unlike the training tissue, so look before trusting the call: {listed(unlike)}.")
        if len(seen := table["slide"][table["trained_on"] != ""]):
            lines.append(f"Used in training, so no test of the models: {listed(seen)}.")
        if self.failures:
            lines.append(f"No call, since there is no finished heatmap: {listed(self.failures, 20)}.")
        return "\n".join(lines)


def verdict_train(
    heatmaps: PathLike,
    labels: PathLike,
    out: PathLike,
    *,
    lesion: str | None = None,
    threshold: float = 0.5,
    seed: int = 0,
) -> VerdictTrained:
    """Learn to call slides from the shape of their heatmaps, and write the verdict model to the JSON file `out`.

    `heatmaps` is a folder that `predict` wrote, and `labels` a sheet of `slide`, `label` and optionally `patient`.
    A lesion is a run of cells where the patch model's class `lesion` has a probability of `threshold` or more.
    """
    folder, sheet, path = Path(heatmaps), Path(labels), Path(out)
    if not 0 < threshold < 1:
        raise InputError(f"--threshold is {threshold}. Give a probability between 0 and 1.")
    if path.exists() and read_values(path) is None:
        raise InputError(f"{path} exists and is not a verdict model. Give -o a new file name, such as verdict.json.")
    scans, problems = _scans(folder), Problems(str(sheet))
    slides, left_out = labelled_slides(sheet, folder, scans, problems)
    scans = {name: scans[name] for name in slides["slide"]}
    groups = pd.factorize(slides["patient"].where(slides["patient"] != "", "/" + slides["slide"]), sort=True)[0]
    patients = pd.Series(groups).groupby(slides["label"]).nunique()
    if len(patients) < 2 or patients.min() < MIN_PATIENTS:
        raise InputError(
            f"{sheet}: a verdict needs two or more labels, each on held-out slides of at least {MIN_PATIENTS} "
            f"patients, but has {listed(f'{count} {label!r}' for label, count in patients.items()) or 'none'}. "
            "Scan and label more slides that the patch model did not train on."
        )
    first = next(iter(scans))
    method = scans[first].method
    _require_method(folder, scans, method.model, method.stride_px, f"the heatmap of {first}")
    lesion = choose_lesion(method.classes, lesion, folder)
    if unlike := [name for name, scan in scans.items() if scan.unlike_training]:
        problems.warn(f"the heatmaps of {listed(unlike)} are unlike the patch model's training tissue. Look at them.")

    with exclusive(path.with_name(f".{path.name}.lock"), path), progress("Measuring lesions", len(scans)) as advance:
        rows = []
        for name, scan in scans.items():
            rows.append(find_lesions(scan_files.read_heatmap(folder / name, scan), lesion, threshold).features)
            advance(1)
        measured = pd.DataFrame(rows, columns=FEATURES)
        features, step_mm = measured.to_numpy(), method.stride_px * method.mpp / 1000
        targets, classes = pd.factorize(slides["label"], sort=True)
        folds = min(FOLDS, int(patients.min()))
        calls = held_out_calls(features, targets, groups, step_mm, folds, seed)
        confusion = np.bincount(targets * len(classes) + calls, minlength=len(classes) ** 2).reshape(len(classes), -1)
        accuracy, independent = float(np.mean(calls == targets)), int(groups.max()) + 1
        estimate = VerdictEstimate(
            slides=len(slides),
            groups=independent,
            grouped_by="patient" if (slides["patient"] != "").any() else "slide",
            folds=folds,
            accuracy=accuracy,
            interval=wilson_interval(accuracy, independent),  # one patient's slides are one trial, not several
            balanced_accuracy=float(np.mean(confusion.diagonal() / confusion.sum(1))),
            confusion=tuple(map(tuple, confusion.tolist())),
        )
        model = VerdictModel(
            classes=tuple(classes),
            lesion=lesion,
            threshold=threshold,
            patch_model=method.model,
            stride_px=method.stride_px,
            linear=fit_linear(features, targets, step_mm),
            estimate=estimate,
            slide_keys=tuple(sorted(scan.slide.key for scan in scans.values())),
        )
        write_json(path, model.model_dump(mode="json"))
    return VerdictTrained(model, path, slides.assign(call=classes[calls]).join(measured), left_out)


def verdict_predict(verdict_model: PathLike, heatmaps: PathLike, out: PathLike) -> Verdicts:
    """Call every slide in `heatmaps`, a folder that `predict` wrote, and write the calls and lesions in `out`."""
    model, source = load_verdict_model(Path(verdict_model)), Path(heatmaps)
    scans = _scans(source)
    _require_method(source, scans, model.patch_model, model.stride_px, str(verdict_model))
    failures = _unfinished(source, scans)
    names = _VERDICTS, _LESION_TABLE, _LESION_SHAPES, scan_files.REPORT
    with output_folder(out, "verdict predict", names) as folder, progress("Calling slides", len(scans)) as advance:
        for old in (
            folder / _VERDICTS,
            folder / scan_files.REPORT,
            *folder.glob(f"{_LESION_SHAPES}/*.lesions.geojson"),
        ):
            old.unlink(missing_ok=True)
        rows, tables = [], {}
        for name, scan in scans.items():
            lesions = find_lesions(scan_files.read_heatmap(source / name, scan), model.lesion, model.threshold)
            write_features(folder / _LESION_SHAPES / f"{name}.lesions.geojson", lesion_features(lesions, model, scan))
            rows.append({"slide": name, **_call(model, scan, lesions)})
            tables[name] = lesions.table
            advance(1)
        table = pd.DataFrame(rows).astype({"lesion_count": int}).round(6)
        write_csv(folder / _LESION_TABLE, pd.concat(tables, names=["slide"]).reset_index("slide").round(6))
        write_verdict_report(folder / scan_files.REPORT, source, model, scans, table, failures)
        write_csv(folder / _VERDICTS, table)
    return Verdicts(folder / _VERDICTS, table, folder / scan_files.REPORT, failures)


def _call(model: VerdictModel, scan: Scan, lesions: Lesions) -> dict[str, Any]:
    probabilities = model.linear.probabilities(np.array([[lesions.features[name] for name in FEATURES]]))[0]
    strange_lesion = (lesions.table["unfamiliar_share"].head(1) > UNFAMILIAR_LESION_SHARE).any()
    learned = "verdict" if scan.slide.key in model.slide_keys else ""
    return {
        "label": model.classes[probabilities.argmax()],
        "probability": probabilities.max(),
        **{f"prob_{name}": value for name, value in zip(model.classes, probabilities, strict=True)},
        "unlike_training": int(scan.unlike_training or strange_lesion),
        "unfamiliar_share": scan.unfamiliar_share,
        "trained_on": scan.slide.trained_on or learned,
        "patient": scan.slide.patient,
        **lesions.features,
    }


def _scans(folder: Path) -> dict[str, Scan]:
    if not (scans := scan_files.finished_below(folder)):
        raise InputError(
            f"{folder}: no finished heatmaps here. Give the folder that `fewpatch predict` wrote for slides."
        )
    return scans


def _unfinished(folder: Path, scans: Mapping[str, Scan]) -> tuple[str, ...]:
    """The slides that `predict` was given or began, and did not finish."""
    names = {path.parent.name for name in (scan_files.RECORD, scan_files.TILES) for path in folder.glob(f"*/{name}")}
    if (table := folder / scan_files.COHORT_TABLE).exists():
        names |= set(read_table(table, ["slide"])["slide"])
    else:
        log.warning(
            f"{folder}: {scan_files.COHORT_TABLE} is missing, so `fewpatch predict` may not have finished here."
        )
    return tuple(sorted(names - set(scans)))


def _require_method(folder: Path, scans: Mapping[str, Scan], patch_model: str, stride_px: int, origin: str) -> None:
    """Lesions look different under another patch model or stride, so calls would be wrong without a sign of it."""
    if other := [name for name, scan in scans.items() if scan.method.model != patch_model]:
        raise InputError(
            f"{folder}: {listed(other)} came from another patch model than {origin}. "
            "Scan all slides with one model, and train the verdict on its heatmaps."
        )
    if other := [name for name, scan in scans.items() if scan.method.stride_px != stride_px]:
        raise InputError(
            f"{folder}: {listed(other)} came from another stride than {origin}. Scan again with --stride {stride_px}."
        )
