"""`fewpatch verdict train` and `fewpatch verdict predict`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed, progress
from fewpatch.errors import InputError
from fewpatch.evaluation.slide_scores import CohortScores
from fewpatch.maps import scan_files
from fewpatch.maps.cohort import CohortRecord
from fewpatch.maps.scan_files import Scan
from fewpatch.maps.verdict.labels import choose_lesion, read_slide_labels
from fewpatch.maps.verdict.lesions import FEATURES, Lesions, read_lesions
from fewpatch.maps.verdict.model import (
    VerdictModel,
    cross_validate_slides,
    fit_linear,
    group_slides,
    is_verdict_model,
    load_verdict_model,
    pick_worst_slides,
)
from fewpatch.maps.verdict.report import describe_verdict, lesion_features, write_verdict_report
from fewpatch.maps.verdict.scoring import read_test_labels, score_verdicts
from fewpatch.patches.bags import Unit
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables.reading import read_cells
from fewpatch.reports.result import Result
from fewpatch.slides.annotations.qupath import write_features
from fewpatch.storage.files import PathLike, fit_name, write_csv, write_json
from fewpatch.storage.outputs import output_file, output_folder, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNFAMILIAR_LESION_SHARE = 0.5

_VERDICTS, _LESION_TABLE, _LESION_SHAPES = "verdicts.csv", "lesions.csv", "lesions"
_METRICS = "metrics.json"
_UNCHECKED = "A verdict model holds no patient ids, so make sure that these patients are not those it learned from."


@dataclass(frozen=True, eq=False)
class VerdictTrained(Result):
    """`slides` has each training slide's `label`, `patient`, features, and `call` when it was held out.

    `left_out` names the slides that the patch model trained on, or whose patients it did. With labels of patients,
    each has one row. `methods` is a paragraph for a paper.
    """

    model: VerdictModel
    path: Path
    slides: pd.DataFrame
    left_out: tuple[str, ...]
    methods: str = field(repr=False)

    def summary(self) -> str:
        counts = (f"{count:,} {label}" for label, count in self.slides["label"].value_counts().sort_index().items())
        lines = [
            f"Wrote {self.path}: a verdict from lesions of {self.model.lesion!r}, learned on {listed(counts)} "
            f"{self.model.labels_of}s."
        ]
        if self.left_out:
            lines.append(f"Left out, since the patch model trained on them or their patients: {listed(self.left_out)}.")
        wrong = self.slides[self.model.labels_of][self.slides["call"] != self.slides["label"]]
        if len(wrong):
            lines.append(f"Called wrongly when held out: {listed(wrong)}.")
        return "\n".join([*lines, str(self.model.estimate)])

    def plot(self) -> "Figure":
        """The confusion matrix of the cross-validation."""
        from fewpatch.reports import plots

        return plots.plot_confusion(self.model.estimate.confusion, self.model.classes, "When held out")


@dataclass(frozen=True, eq=False)
class Verdicts(Result):
    """`table` is what the file `path` holds. `failures` names the slides that have no finished heatmap.

    `cohort` has the scores, if labels were given, and `cautions` why they may mislead. `methods` is for a paper.
    """

    path: Path
    table: pd.DataFrame
    report: Path
    failures: tuple[str, ...]
    methods: str = field(repr=False)
    cohort: CohortScores | None = field(repr=False)
    cautions: tuple[str, ...]

    @property
    def failed(self) -> int:
        return len(self.failures)

    def summary(self) -> str:
        table = self.table
        counts = (f"{count:,} {label}" for label, count in table["label"].value_counts().sort_index().items())
        lines = [f"Called {counted(len(table), 'slide')}: {listed(counts)}. Wrote {self.path} and {self.report}."]
        unlike, seen = table["slide"][table["unlike_training"] == 1], table["slide"][table["trained_on"] != ""]
        if len(unlike):
            lines.append(f"Unlike the training tissue, so look before trusting the call: {listed(unlike)}.")
        if len(seen):
            lines.append(f"Used in training, so no test of the models: {listed(seen)}.")
        if self.failures:
            lines.append(f"No call, since there is no finished heatmap: {listed(self.failures, 20)}.")
        if self.cohort:
            lines += ["Scored, with 95% intervals:", str(self.cohort), *self.cautions]
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Each slide's probabilities."""
        from fewpatch.reports import plots

        return plots.plot_shares(self.table, "prob_", "Probability")


def verdict_train(
    heatmaps: PathLike,
    labels: PathLike,
    out: PathLike,
    *,
    labels_of: Unit | None = None,
    lesion: str | None = None,
    threshold: float = 0.5,
    seed: int = 0,
) -> VerdictTrained:
    """Slide-level classification: learn each slide's label from the shape of the lesions in its heatmap.

    Args:
        heatmaps: A folder that `predict` wrote.
        labels: A table of `slide`, `label` and optionally `patient`; or of `patient` and `label`.
        labels_of: "patient" if a label is true of the patient, and perhaps not of each of their slides.
        out: The JSON file to write.
        lesion: The patch class that lesions are made of. Needed unless one is plainly named as a tumour.
        threshold: The least probability of that class in a lesion, between 0 and 1.
        seed: Draws the folds.

    Returns:
        The verdict model with its cross-validated accuracy, and the slides that it learned from.

    Raises:
        InputError: A label has fewer than three patients, or the heatmaps were not all made alike.

    Example:
        >>> fewpatch.verdict_train("heatmaps", "diagnoses.csv", "verdict.json", lesion="tumour").model.estimate
    """
    folder, path, problems = Path(heatmaps), Path(out), Problems(str(labels))
    if not 0 < threshold < 1:
        raise InputError(f"--threshold is {threshold}. Give a probability between 0 and 1.")
    with output_file(path, "verdict model", is_verdict_model):
        scans = _read_finished(folder)
        slides, left_out, unit = read_slide_labels(Path(labels), folder, scans, labels_of, problems)
        groups, folds = group_slides(slides, Path(labels))
        scans = {name: scans[name] for name in slides["slide"]}
        first, settings = slides["slide"][0], scans[slides["slide"][0]].method
        alike = settings.model, settings.stride_px, settings.tissue, settings.within
        _require_alike(folder, scans, alike, f"the heatmap of {first}")
        lesion = choose_lesion(settings.classes, lesion, folder)
        unlike = [name for name, scan in scans.items() if scan.unlike_training]
        if unlike:
            problems.warn(
                f"the heatmaps of {listed(unlike)} are unlike the patch model's training tissue. Look at them."
            )
        on_map = all(scan.map for scan in scans.values())
        measured = pd.DataFrame(
            [found.features for _, found in _measure_lesions(folder, scans, lesion, threshold, on_map)]
        )
        slides = slides.join(measured)
        if unit == "patient":
            slides = pick_worst_slides(slides)
            groups, folds = group_slides(slides, Path(labels))
        features, step_mm = slides[list(FEATURES)].to_numpy(), settings.stride_px * settings.mpp / 1000
        targets, classes = pd.factorize(slides["label"], sort=True)
        by_patient = bool((slides["patient"] != "").any())
        calls, estimate = cross_validate_slides(features, targets, groups, folds, step_mm, by_patient, seed)
        model = VerdictModel(
            classes=tuple(classes),
            lesion=lesion,
            threshold=threshold,
            patch_model=settings.model,
            stride_px=settings.stride_px,
            tissue=settings.tissue,
            within=settings.within,
            on_map=on_map,
            labels_of=unit,
            linear=fit_linear(features, targets, step_mm),
            estimate=estimate,
            slide_keys=tuple(sorted(scan.slide.key for scan in scans.values())),
        )
        write_json(path, model.model_dump(mode="json"))
    slides.insert(3, "call", classes[calls])
    return VerdictTrained(model, path, slides, left_out, describe_verdict(model, scans))


def verdict_predict(
    verdict_model: PathLike,
    heatmaps: PathLike,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    labels_of: Unit | None = None,
) -> Verdicts:
    """Give each scanned slide a label, a probability and its lesions.

    Args:
        verdict_model: The file that `verdict_train` wrote.
        heatmaps: A folder that `predict` wrote.
        out: The folder to write in.
        labels, labels_of: As in `verdict_train`, to score the calls on the slides that no training used.

    Returns:
        A row for each slide. One with no finished heatmap has none, so check `failed`.

    Raises:
        InputError: The heatmaps come from another patch model, stride or tissue rule than the verdict model's.

    Example:
        >>> fewpatch.verdict_predict("verdict.json", "new-heatmaps", "verdicts").table[["slide", "label"]]
    """
    model, source = load_verdict_model(Path(verdict_model)), Path(heatmaps)
    scans = _read_finished(source)
    tissue = model.tissue or next(iter(scans.values())).method.tissue
    _require_alike(source, scans, (model.patch_model, model.stride_px, tissue, model.within), str(verdict_model))
    without_map = [name for name, scan in scans.items() if model.on_map and not scan.map]
    if without_map:
        raise InputError(f"{source}: {listed(without_map)} were scanned before there were fine maps. Scan them again.")
    failures = _list_unfinished(source, scans)
    truth = None if labels is None else read_test_labels(Path(labels), labels_of, model, source, scans)
    names = _LESION_TABLE, _LESION_SHAPES, scan_files.PATIENT_TABLE, _METRICS, scan_files.REPORT, _VERDICTS
    with output_folder(out, "verdict predict", names) as folder, replacing(folder, names) as staging:
        rows, tables = [], {}
        for name, lesions in _measure_lesions(source, scans, model.lesion, model.threshold, model.on_map):
            shapes = lesion_features(lesions, model, scans[name])
            write_features(staging / _LESION_SHAPES / fit_name(name, ".lesions.geojson"), shapes)
            rows.append({"slide": name, **_classify_slide(model, scans[name], lesions)})
            tables[name] = lesions.table
        table = pd.DataFrame(rows).astype({"lesion_count": int}).round(6)
        write_csv(staging / _LESION_TABLE, pd.concat(tables, names=["slide"]).reset_index("slide").round(6))
        cohort, cautions = None, tuple[str, ...]()
        if truth:
            cohort = score_verdicts(table, *truth, model)
            cautions = (*cohort.list_cautions(), _UNCHECKED)
            facts = {"format": "fewpatch verdict metrics", "version": 1, "classes": model.classes}
            write_json(staging / _METRICS, facts | {"cohort": asdict(cohort), "cautions": cautions})
        by_patient, methods = pick_worst_slides(table), describe_verdict(model, scans, cohort)
        if len(by_patient):
            write_csv(staging / scan_files.PATIENT_TABLE, by_patient.set_index("patient").reset_index())
        shown = {"failures": failures, "cohort": cohort, "cautions": cautions, "methods": methods}
        write_verdict_report(staging / scan_files.REPORT, source, model, scans, table, **shown)
        write_csv(staging / _VERDICTS, table)
    return Verdicts(folder / _VERDICTS, table, folder / scan_files.REPORT, failures, methods, cohort, cautions)


def _measure_lesions(
    folder: Path, scans: Mapping[str, Scan], lesion: str, threshold: float, on_map: bool
) -> Iterator[tuple[str, Lesions]]:
    with progress("Measuring lesions", len(scans)) as advance:
        for name, scan in scans.items():
            yield name, read_lesions(folder / name, scan, lesion, threshold, on_map)
            advance(1)


def _classify_slide(model: VerdictModel, scan: Scan, lesions: Lesions) -> dict[str, Any]:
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


def _read_finished(folder: Path) -> dict[str, Scan]:
    scans = {
        name: scan for name, scan in scan_files.read_scans(folder).items() if scan_files.read_finished(folder / name)
    }
    if not scans:
        raise InputError(f"{folder}: no finished heatmaps here. Give the folder that `fewpatch predict` wrote.")
    return scans


def _list_unfinished(folder: Path, scans: Mapping[str, Scan]) -> tuple[str, ...]:
    """The slides that `predict` was given or began, and did not finish."""
    names = {path.parent.name for name in (scan_files.RECORD, scan_files.TILES) for path in folder.glob(f"*/{name}")}
    names |= set(CohortRecord.read(folder).errors)
    if (folder / scan_files.COHORT_TABLE).exists():
        names |= set(read_cells(folder / scan_files.COHORT_TABLE, ["slide"]).named["slide"])
    return tuple(sorted(names - set(scans)))


def _require_alike(
    folder: Path, scans: Mapping[str, Scan], wanted: tuple[str, int, str, str | None], origin: str
) -> None:
    """Lesions look different under another patch model or other settings, so labels would be silently wrong."""
    model, stride_px, tissue, within = wanted
    for setting, value, what, remedy in (
        ("model", model, "patch model", "Scan all slides with one model, and train the verdict on its heatmaps"),
        ("stride_px", stride_px, "stride", f"Scan again with --stride {stride_px}"),
        ("tissue", tissue, "tissue rule", f"Scan again with --tissue {tissue}"),
        (
            "within",
            within,
            "part of the slide",
            f"Scan again with --within {within!r}" if within else "Leave out --within",
        ),
    ):
        other = [name for name, scan in scans.items() if getattr(scan.method, setting) != value]
        if other:
            raise InputError(f"{folder}: {listed(other)} came from another {what} than {origin}. {remedy}.")
