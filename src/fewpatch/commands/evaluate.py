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
from fewpatch.inference.classify import classify
from fewpatch.inference.devices import pick_device
from fewpatch.inference.runtime import Precision
from fewpatch.model.model import Model, load_model
from fewpatch.patches.field_of_view import for_model, slide_mpp
from fewpatch.patches.loading import Data, load
from fewpatch.patches.sources.slides import SlideOptions
from fewpatch.reports import chart, write_report
from fewpatch.storage.files import PathLike, output_folder, write_csv, write_json

FORMAT_VERSION = 1
METRICS, PREDICTIONS, REPORT = FILES = "metrics.json", "predictions.csv", "report.html"


@dataclass(frozen=True, eq=False)
class Evaluated:
    """`predictions` is the table in predictions.csv. `cautions` say why the scores may mislead."""

    folder: Path
    scores: Scores = field(repr=False)
    overlap: Overlap
    unfamiliar_share: float
    cautions: tuple[str, ...]
    predictions: pd.DataFrame = field(repr=False)

    @property
    def accuracy(self) -> float:
        return self.scores.accuracy

    def summary(self) -> str:
        found, intervals = self.scores, self.scores.intervals

        def line(name: str, value: float | None, interval: Interval | None, form: str) -> str:
            reach = f"  ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
            return f"  {name:<19}" + ("needs two classes" if value is None else f"{value:{form}}{reach}")

        return "\n".join(
            [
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
    """Score a model on the labelled patches of `data`. Writes metrics.json, predictions.csv and report.html in `out`.

    `mpp` is the resolution of files that state none. `notice` is a line to show at the top of the report.
    """
    chosen, name = pick_device(device), "The model" if isinstance(model, Model) else Path(model).name
    model = load_model(model)
    with output_folder(out, "evaluate", FILES) as folder:
        loaded = load(
            data, mpp=mpp, size_px=model.size_px, at_mpp=model.mpp, patients=patients, slide_options=slide_options
        )
        patches = loaded.labelled().with_classes(model.classes)
        if not len(patches):
            raise InputError(
                f"{loaded.name}: nothing here is labelled, so there is nothing to score. Give class folders, a label "
                "sheet or annotated slides, or use `fewpatch predict`."
            )
        if (patches.table["slide_key"] != "").any():
            slide_mpp(model.mpp, name)
        patches = for_model(patches, model.mpp)
        predictions = classify(model, patches, chosen, precision)
        found = scores(predictions.probabilities, patches.targets, model.classes, patches.groups, patches.group_by)
        called = predictions.probabilities.argmax(1)
        overlap, ties = find_overlap(model.seen, patches, called == patches.targets)
        table = patches.table[["id", "slide", "patient", "label"]].rename(columns={"id": "path"}).reset_index(drop=True)
        table["predicted"] = np.array(model.classes)[called]
        chances = pd.DataFrame(predictions.probabilities.astype(np.float64).round(6), columns=list(model.classes))
        table = table.join(chances.add_prefix("prob_")).assign(unfamiliar=predictions.unfamiliar.astype(int), **ties)
        unfamiliar = float(predictions.unfamiliar.mean())
        cautions = list_cautions(patches, found, overlap, unfamiliar, unlabelled=len(loaded) - len(patches))
        metrics = {
            "format": "fewpatch metrics",
            "version": FORMAT_VERSION,
            "notice": notice,
            "classes": model.classes,
            **asdict(found),
            "per_slide": score_each_slide(table),
            "unfamiliar_share": unfamiliar,
            "overlap": asdict(overlap),
            "cautions": cautions,
            "problems": patches.problems,
            "model": {"key": model.key(), "size_px": model.size_px, "mpp": model.mpp, "runtime": predictions.runtime},
        }
        for file in FILES:  # so that a run killed just now leaves no mix of old and new
            (folder / file).unlink(missing_ok=True)
        write_csv(folder / PREDICTIONS, table)
        write_report(
            folder / REPORT,
            "evaluate.html",
            **metrics,
            model_name=name,
            data_name=Path(patches.name).absolute().name,
            reliability_chart=chart(draw_reliability(found)),
            mistakes=worst_mistakes(patches, table, chances),
        )
        write_json(folder / METRICS, metrics)
    return Evaluated(folder, found, overlap, unfamiliar, cautions, table)
