"""`fewpatch evaluate`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.console import counted
from fewpatch.errors import InputError
from fewpatch.evaluation.intervals import Interval
from fewpatch.evaluation.leakage import Overlap, find_overlap
from fewpatch.evaluation.metrics import Scores, scores
from fewpatch.evaluation.report import draw_reliability, list_cautions, score_each_slide, worst_mistakes
from fewpatch.evaluation.segmentation import MapScores
from fewpatch.inference.classify import classify
from fewpatch.inference.devices import pick_device
from fewpatch.inference.model_data import open_for_model
from fewpatch.inference.runtime import Precision
from fewpatch.maps.comparison import compare_with_outlines
from fewpatch.maps.scan import settle_scan
from fewpatch.model.leakage_record import IDS_UNCHECKED
from fewpatch.model.model import Model, load_model
from fewpatch.patches.loading import Data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.reports import chart, write_report
from fewpatch.storage.files import PathLike, write_csv, write_json
from fewpatch.storage.formats import FileFormat
from fewpatch.storage.outputs import output_folder, replacing

METRICS_FORMAT = FileFormat("fewpatch metrics", 1)
PREDICTIONS, REPORT, METRICS = FILES = "predictions.csv", "report.html", "metrics.json"


@dataclass(frozen=True, eq=False)
class Evaluated:
    """`predictions` is the table in predictions.csv. `cautions` say why the scores may mislead.

    `scores` are of patches. `maps` has Dice, IoU and the errors in share, where the data is outlined slides.
    """

    folder: Path
    scores: Scores = field(repr=False)
    overlap: Overlap
    unfamiliar_share: float
    cautions: tuple[str, ...]
    predictions: pd.DataFrame = field(repr=False)
    maps: MapScores | None = field(repr=False)

    @property
    def accuracy(self) -> float:
        return self.scores.accuracy

    def summary(self) -> str:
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
                *self.cautions,
                f"Open {self.folder / REPORT}",
            ]
        )


def evaluate(
    model: PathLike | Model,
    data: Data,
    out: PathLike,
    *,
    mpp: float | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    device: str = "auto",
    precision: Precision = "auto",
    notice: str | None = None,
) -> Evaluated:
    """Score a model on labelled patches and outlines, with intervals over patients, a leakage check and a report.

    Args:
        model: The file that `train` wrote, or a Model.
        data, mpp, patients, slide_options: The labelled data, and how to read it. See `load`.
        out: The folder for metrics.json, predictions.csv and report.html.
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
    with output_folder(out, "evaluate", FILES) as folder, replacing(folder, FILES) as staging:
        loaded = open_for_model(data, DataOptions(mpp, patients=patients, slides=slide_options).for_testing(), model)
        patches = loaded.labelled().with_classes(model.classes)
        if not len(patches):
            raise InputError(
                f"{loaded.name}: nothing here is labelled, so there is nothing to score. Give class folders, a label "
                "table or annotated slides, or use `fewpatch predict`."
            )
        predictions = classify(model, patches, chosen, precision)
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
            maps, pairs = compare_with_outlines(model, patches, settle_scan(model, slide_options, precision), chosen)
        if maps and len(maps.per_class) == 1:
            cautions += (
                f"Only {maps.per_class[0].name!r} is outlined, so Dice cannot see where it is mapped by mistake. "
                "Outline another class too, or give --unannotated.",
            )
        metrics = {
            "format": METRICS_FORMAT.name,
            "version": METRICS_FORMAT.version,
            "notice": notice,
            "classes": model.classes,
            **asdict(found),
            "per_slide": score_each_slide(table),
            "unfamiliar_share": unfamiliar,
            "overlap": asdict(overlap),
            "cautions": cautions,
            "problems": [problem.message for problem in patches.problems],
            "model": {"key": model.key(), "size_px": model.size_px, "mpp": model.mpp, "runtime": predictions.runtime},
            "maps": maps and asdict(maps),
        }
        write_csv(staging / PREDICTIONS, table)
        write_report(
            staging / REPORT,
            "evaluate.html",
            **metrics,
            model_name=name,
            pairs=pairs,
            colours=dict(zip(model.classes, model.colours, strict=True)),
            data_name=Path(patches.name).absolute().name,
            reliability_chart=chart(draw_reliability(found)),
            mistakes=worst_mistakes(patches, table, chances),
        )
        write_json(staging / METRICS, metrics)
    return Evaluated(folder, found, overlap, unfamiliar, cautions, table, maps)
