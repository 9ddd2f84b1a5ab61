"""The lesions behind each verdict, for QuPath and in a report."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fewpatch import __version__
from fewpatch.console import counted
from fewpatch.evaluation.slide_scores import CohortScores
from fewpatch.maps import scan_files
from fewpatch.maps.picture import area_text, sample_tokens, tint
from fewpatch.maps.scan_files import Scan
from fewpatch.maps.scan_report import MAX_PICTURED, describe_patch_model, shrink_picture
from fewpatch.maps.tissue_map import OFF_TISSUE
from fewpatch.maps.verdict.lesions import Lesions, read_lesions
from fewpatch.maps.verdict.model import VerdictModel
from fewpatch.reports import write_report
from fewpatch.reports.citations import cite
from fewpatch.slides.annotations import qupath

LISTED_LESIONS = 5

_LARGEST, _OTHERS = (0, 200, 90), (255, 215, 0)  # neither is found in H&E


def lesion_features(lesions: Lesions, model: VerdictModel, scan: Scan) -> Iterator[str]:
    """An annotation for each lesion, in the colour that its class has in the heatmap."""
    classes = scan.method.classes
    colour = scan.class_colours[classes.index(model.lesion)]
    rows = lesions.table.drop(columns=["centre_x", "centre_y"]).round(6).to_dict("records")
    for shape, row in zip(lesions.shapes, rows, strict=True):
        yield qupath.format_area(
            shape,
            label=model.lesion,
            colour=colour,
            name=f"Lesion {row.pop('lesion')}",
            measurements=row,
            predicted=True,
            origin=scan.origin,
        )


def describe_verdict(model: VerdictModel, scans: Mapping[str, Scan], tested: CohortScores | None = None) -> str:
    """A paragraph for a paper, with its references."""
    estimate, unit = model.estimate, model.labels_of
    counts = ", ".join(f"{sum(row):,} {name}" for name, row in zip(model.classes, estimate.confusion, strict=True))
    sentences = [
        describe_patch_model(scans.values()),
        f"With fewpatch {__version__}, slides were then classified from their maps, after Teh and Taylor, 2019b: by a "
        f"logistic regression on {len(model.features)} measures of the lesions in which {model.lesion} had a "
        f"probability of {model.threshold:g} or more. It was fitted on {counted(estimate.slides, f'labelled {unit}')} "
        f"({counts}), and cross-validated by {estimate.grouped_by} in {estimate.folds} folds.",
    ]
    if unit == "patient" or (tested and tested.patients):
        sentences.append("A patient was judged by the slide with the largest lesion.")
    if tested:
        sizes = " of ".join(counted(found.patches, unit) for unit, found in tested.by_unit.items())
        sentences.append(f"It was tested on {sizes}, with 95% bootstrap intervals over {tested.main.intervals.unit}s.")
    return cite(*sentences)


def write_verdict_report(
    path: Path,
    heatmaps: Path,
    model: VerdictModel,
    scans: Mapping[str, Scan],
    table: pd.DataFrame,
    **shown: object,
) -> None:
    """Write the report, which pictures the least certain slides first. `shown` has its template's other values."""
    pictured = []
    unsure_first = table.sort_values(["unlike_training", "probability"], ascending=[False, True])
    for row in unsure_first.head(MAX_PICTURED).to_dict("records"):
        folder, scan = heatmaps / row["slide"], scans[row["slide"]]
        lesions = read_lesions(folder, scan, model.lesion, model.threshold, model.on_map)
        with Image.open(folder / scan_files.THUMBNAIL) as tissue:
            calls = sample_tokens(
                lesions.grid, np.clip(lesions.numbers, OFF_TISSUE, 1), scan.bounds, tissue.size, OFF_TISSUE
            )
            marked = tint(tissue, calls, (_LARGEST, _OTHERS))
            pictured.append(
                (
                    row,
                    shrink_picture(tissue),
                    shrink_picture(marked),
                    lesions.table.head(LISTED_LESIONS).to_dict("records"),
                )
            )
    write_report(
        path,
        "verdicts.html",
        notice=" ".join(sorted({scan.method.notice for scan in scans.values() if scan.method.notice})),
        model=model,
        rows=table.to_dict("records"),
        pictured=pictured,
        **shown,
        key=[("largest lesion", _LARGEST), ("other lesions", _OTHERS)],
        area=area_text,
    )
