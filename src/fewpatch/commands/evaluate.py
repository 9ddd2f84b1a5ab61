"""`fewpatch evaluate`."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from fewpatch import __version__
from fewpatch.console import counted
from fewpatch.errors import InputError
from fewpatch.evaluation.intervals import RESAMPLES, Interval
from fewpatch.evaluation.leakage import Overlap, find_overlap
from fewpatch.evaluation.methods import describe_model
from fewpatch.evaluation.metrics import Scores, scores
from fewpatch.evaluation.report import (
    draw_reliability,
    list_cautions,
    list_slide_cautions,
    score_each_slide,
    worst_mistakes,
)
from fewpatch.evaluation.segmentation import MapScores
from fewpatch.evaluation.slide_calls import call_slides
from fewpatch.evaluation.slide_scores import CohortScores, add_labels, score_calls
from fewpatch.inference.classify import classify
from fewpatch.inference.devices import pick_device
from fewpatch.inference.model_data import open_for_model
from fewpatch.inference.runtime import Precision
from fewpatch.maps.comparison import compare_with_outlines
from fewpatch.maps.scan import settle_scan
from fewpatch.model.leakage_record import IDS_UNCHECKED
from fewpatch.model.model import Model, load_model
from fewpatch.model.slide_head import SlideHead
from fewpatch.patches.bags import Bags, Unit, find_bags, refuse_bags, settle_bags
from fewpatch.patches.loading import Data
from fewpatch.patches.options import DataOptions, LabelsOf, SlideOptions
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.problems import Problems
from fewpatch.reports import chart, write_report
from fewpatch.reports.citations import cite
from fewpatch.reports.result import Result
from fewpatch.storage.files import PathLike, write_csv, write_json
from fewpatch.storage.formats import FileFormat
from fewpatch.storage.outputs import output_folder, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRICS_FORMAT = FileFormat("fewpatch metrics", 1)
PREDICTIONS, PATIENTS, REPORT, METRICS = FILES = "predictions.csv", "by-patient.csv", "report.html", "metrics.json"


@dataclass(frozen=True, eq=False)
class Evaluated(Result):
    """`predictions` is the table in predictions.csv. `cautions` say why the scores may mislead.

    `scores` are of patches. `maps` has Dice, IoU and the errors in share, where the data is outlined slides.
    With labels of slides or patients, `scores`, `overlap` and `predictions` count those, and `cohort` has both.
    `methods` is a paragraph for a paper.
    """

    folder: Path
    scores: Scores = field(repr=False)
    overlap: Overlap
    unfamiliar_share: float
    cautions: tuple[str, ...]
    predictions: pd.DataFrame = field(repr=False)
    maps: MapScores | None = field(repr=False)
    methods: str = field(repr=False)
    cohort: CohortScores | None = field(default=None, repr=False)

    @property
    def accuracy(self) -> float:
        return self.scores.accuracy

    def summary(self) -> str:
        ending = [*self.cautions, f"Open {self.folder / REPORT}"]
        if self.cohort:
            return "\n".join(["Evaluated, with 95% intervals:", str(self.cohort), *ending])
        found, intervals = self.scores, self.scores.intervals

        def line(name: str, value: float | None, interval: Interval | None, form: str) -> str:
            reach = f"  ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
            return f"  {name:<19}" + ("needs two classes" if value is None else f"{value:{form}}{reach}")

        of_maps = []
        if self.maps:
            maps = self.maps
            reach = f", with 95% intervals over {counted(maps.units, maps.unit)}" if maps.units > 1 else ""
            of_maps = [
                f"Mapped {counted(len(maps.per_slide), 'slide')}{reach}.",
                line("Dice", maps.dice.value, maps.dice.interval, ".3f"),
                line("IoU", maps.iou.value, maps.iou.interval, ".3f"),
                line("Error in share", maps.share_error.value, maps.share_error.interval, ".1%"),
            ]
        return "\n".join(
            [
                *of_maps,
                f"Evaluated {counted(found.patches, 'labelled patch')}, "
                f"with 95% intervals over {counted(intervals.units, intervals.unit)}.",
                line("Accuracy", found.accuracy, intervals.accuracy, ".1%"),
                line("Balanced accuracy", found.balanced_accuracy, intervals.balanced_accuracy, ".1%"),
                line("AUC", found.auc, intervals.auc, ".3f"),
                line("Calibration error", found.calibration_error, None, ".3f"),
                line("Unfamiliar patches", self.unfamiliar_share, None, ".1%"),
                *ending,
            ]
        )

    def plot(self) -> "Figure":
        """The confusion matrix."""
        from fewpatch.reports import plots

        classes = [one.name for one in self.scores.per_class]
        return plots.plot_confusion(self.scores.confusion, classes, f"Accuracy {self.accuracy:.1%}")


def evaluate(
    model: PathLike | Model,
    data: Data,
    out: PathLike,
    *,
    labels_of: LabelsOf | None = None,
    features: PathLike | None = None,
    mpp: float | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    device: str = "auto",
    precision: Precision = "auto",
    notice: str | None = None,
) -> Evaluated:
    """Score a model on labelled patches, outlines or slides, with intervals, a leakage check and a report.

    Args:
        model: The file that `train` wrote, or a Model.
        data, features, mpp, patients, slide_options: The labelled data, and how to read it. See `load`.
        out: The folder for metrics.json, predictions.csv and report.html.
        labels_of: See `train`. By default, where each slide or patient has one label, as the model was trained.
        device, precision: See `classify`.
        notice: A line to show at the top of the report.

    Returns:
        The scores, as shares from 0 to 1, and the reasons to distrust them.

    Raises:
        InputError: Nothing is labelled, or a label is none of the model's classes.

    Example:
        >>> fewpatch.evaluate("model.safetensors", "test-slides", "scored").scores.intervals.accuracy
    """
    chosen, name = pick_device(device), "The model" if isinstance(model, Model) else Path(model).name
    model = load_model(model)
    options = DataOptions(mpp, patients=patients, slides=slide_options, labels_of=labels_of, features=features)
    with output_folder(out, "evaluate", FILES) as folder, replacing(folder, FILES) as staging:
        patches = open_for_model(data, options.for_testing(), model)
        if model.slide_head and not labels_of:
            patches = _read_as_trained(patches, model.slide_head.labels_of)
        job, bags = _Job(model, name, folder, staging, chosen, precision, notice), find_bags(patches.table)
        if bags and model.slide_head:
            return _evaluate_slides(job, model.slide_head, patches, bags)
        refuse_bags(patches, "a model that learned from patches")
        return _evaluate_patches(job, patches, slide_options)


@dataclass(frozen=True, eq=False)
class _Job:
    """What both kinds of evaluation share. Files are written in `staging`, and end up in `folder`."""

    model: Model
    model_name: str
    folder: Path
    staging: Path
    device: torch.device
    precision: Precision
    notice: str | None

    def write(
        self, result: Evaluated, patches: PatchSet, runtime: str, more: dict[str, Any], template: str, **shown: object
    ) -> Evaluated:
        """Write the files. `more` goes into metrics.json and the report, and `shown` into the report alone."""
        model = self.model
        metrics = {
            "format": METRICS_FORMAT.name,
            "version": METRICS_FORMAT.version,
            "notice": self.notice,
            "classes": model.classes,
            **asdict(result.scores),
            "per_slide": [],
            "unfamiliar_share": result.unfamiliar_share,
            "overlap": asdict(result.overlap),
            "cautions": result.cautions,
            "problems": [problem.message for problem in patches.problems],
            "model": {"key": model.key(), "size_px": model.size_px, "mpp": model.mpp, "runtime": runtime},
            "maps": result.maps and asdict(result.maps),
            "methods": result.methods,
            **more,
        }
        write_csv(self.staging / PREDICTIONS, result.predictions)
        names = {"model_name": self.model_name, "data_name": Path(patches.name).absolute().name}
        write_report(self.staging / REPORT, template, **metrics, **names, **shown)
        write_json(self.staging / METRICS, metrics)
        return result

    def describe(self, tested: str, found: Scores, overlap: Overlap) -> str:
        """The methods paragraph."""
        counts = ", ".join(f"{one.patches:,} {one.name}" for one in found.per_class)
        units = counted(found.intervals.units, found.intervals.unit)
        shared = "Some" if overlap.without_any.patches < found.patches else "None"
        return cite(
            describe_model(self.model),
            f"It was tested with fewpatch {__version__} on {counted(found.patches, tested)} ({counts}), with 95% "
            f"intervals from {RESAMPLES:,} bootstrap resamples of {units}.",
            f"{shared} of them were found to share pixels, a slide or a patient with the training data.",
            IDS_UNCHECKED if self.model.leakage.ids_missing else "",
        )


def _read_as_trained(patches: PatchSet, trained_on: Unit) -> PatchSet:
    """With the labels of whole slides or loose patches as those of patients or slides, where each has just one."""
    table, bags = patches.table, find_bags(patches.table)
    may_be_read = bags.unit == "slide" if bags else (table["slide_key"] == "").all()
    units: tuple[Unit, ...] = (trained_on, "slide") if may_be_read else ()
    for unit in units:
        with suppress(InputError):
            return replace(patches, table=settle_bags(table, unit, Problems(patches.name, quiet=True)))
    return patches


def _evaluate_patches(job: _Job, loaded: PatchSet, slide_options: SlideOptions) -> Evaluated:
    model = job.model
    patches = loaded.labelled().with_classes(model.classes)
    if not len(patches):
        raise InputError(
            f"{loaded.name}: nothing here is labelled, so there is nothing to score. Give class folders, a label "
            "table or annotated slides, or use `fewpatch predict`."
        )
    predictions = classify(model, patches, job.device, job.precision)
    found = scores(predictions.probabilities, patches.targets, model.classes, patches.groups, patches.group_by)
    called = predictions.probabilities.argmax(1)
    overlap, ties = find_overlap(model.leakage, patches, called == patches.targets)
    table = patches.table[["id", "slide", "patient", "label"]].rename(columns={"id": "path"}).reset_index(drop=True)
    table["predicted"] = np.array(model.classes)[called]
    chances = pd.DataFrame(predictions.probabilities.astype(np.float64).round(6), columns=list(model.classes))
    table = table.join(chances.add_prefix("prob_")).assign(unfamiliar=predictions.unfamiliar.astype(int), **ties)
    unfamiliar = float(predictions.unfamiliar.mean())
    cautions = list_cautions(patches, found, overlap, unfamiliar, unlabelled=len(loaded) - len(patches))
    if model.leakage.ids_missing:
        cautions = (IDS_UNCHECKED, *cautions)
    maps, pairs = None, list[tuple[str, str, str]]()
    if any(labels.shapes for labels in patches.drawn):
        settings = settle_scan(model, slide_options, job.precision)
        maps, pairs = compare_with_outlines(model, patches, settings, job.device)
    if maps and len(maps.per_class) == 1:
        cautions += (
            f"Only {maps.per_class[0].name!r} is outlined, so Dice cannot see where it is mapped by mistake. "
            "Outline another class too, or give --unannotated.",
        )
    methods = job.describe("labelled patch", found, overlap)
    return job.write(
        Evaluated(job.folder, found, overlap, unfamiliar, cautions, table, maps, methods),
        patches,
        predictions.runtime,
        {"labels_of": "patch", "per_slide": score_each_slide(table)},
        "evaluate.html",
        scores=found,
        pairs=pairs,
        colours=dict(zip(model.classes, model.colours, strict=True)),
        reliability_chart=chart(draw_reliability(found)),
        mistakes=worst_mistakes(patches, table, chances),
    )


def _evaluate_slides(job: _Job, head: SlideHead, loaded: PatchSet, bags: Bags) -> Evaluated:
    model, unit = job.model, bags.unit
    patches = loaded.relabel(bags.labels.to_numpy()).labelled().with_classes(model.classes)
    predictions = classify(model, patches, job.device, job.precision)
    patches, valid = patches.take(predictions.valid), predictions.valid
    tiles = patches.table.reset_index(drop=True).assign(unfamiliar=predictions.unfamiliar[valid])
    calls = call_slides(head, model.classes, tiles, predictions.probabilities[valid])
    calls = add_labels(calls, tiles, Bags(unit, tiles["label"]), head.name_normal(model.classes))
    cohort, table = score_calls(calls, model.classes), calls[unit]
    # A bag is as closely tied to training as the closest of its tiles, which therefore stands for it.
    closeness = sum(model.leakage.overlap(tiles, role).sum(axis=1) for role in ("labelled", "unlabelled"))
    closest = patches.take(pd.Series(closeness).groupby(tiles[unit]).idxmax()[table[unit]])
    overlap, ties = find_overlap(model.leakage, closest, (table["label"] == table["predicted"]).to_numpy())
    shares = table[unit].map(tiles.groupby(unit)["unfamiliar"].mean().round(6))
    table, unfamiliar = table.assign(unfamiliar_share=shares, **ties), float(tiles["unfamiliar"].mean())
    cautions = list_slide_cautions(table, unit, cohort, overlap, unfamiliar)
    if model.leakage.ids_missing:
        cautions = (IDS_UNCHECKED, *cautions)
    if "patient" in calls:
        write_csv(job.staging / PATIENTS, calls["patient"])
    methods = job.describe(f"labelled {unit}", cohort.main, overlap)
    return job.write(
        Evaluated(job.folder, cohort.main, overlap, unfamiliar, cautions, table, None, methods, cohort),
        patches,
        predictions.runtime,
        {"labels_of": unit, "cohort": asdict(cohort)},
        "evaluate_slides.html",
        cohort_found=cohort,
        rows=sorted(table.to_dict("records"), key=lambda row: row[f"prob_{row['label']}"]),
    )
