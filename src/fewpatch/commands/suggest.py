"""`fewpatch suggest`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.model.model import Model, load_model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.identity import name_slides
from fewpatch.patches.loading import Data, data_path, open_data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.readers import join_sets
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.patches.sources.slides import reopen_slide
from fewpatch.patches.tables.reading import read_cells
from fewpatch.patches.tables.writing import make_label_table
from fewpatch.reports.pictures import contact_sheet
from fewpatch.reports.result import Result
from fewpatch.retrieval.active_learning import MAX_PICKS, choose_patches
from fewpatch.retrieval.pool import open_pool
from fewpatch.slides.annotations.qupath import format_area, write_features
from fewpatch.storage.files import PathLike, atomic, fit_name, write_csv
from fewpatch.storage.outputs import output_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Suggested(Result):
    """`table` is what the file `sheet` holds: any earlier labels, then the `count` new rows, the most useful first."""

    table: pd.DataFrame
    count: int
    sheet: Path
    contact_sheet: Path
    qupath: Path | None
    failed: int

    def summary(self) -> str:
        lines = [
            f"Wrote {self.sheet}: {self.count} patches to label. {self.contact_sheet} shows them by line number.",
            f"Fill in the label column, then give {self.sheet} to `fewpatch train` with any other labelled DATA.",
        ]
        if self.qupath:
            lines.append(
                f"Or import the boxes in {self.qupath} into QuPath, classify them, and export beside each slide."
            )
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """The new patches, each with its line in the table."""
        from fewpatch.reports import plots

        with Image.open(self.contact_sheet) as image:
            return plots.plot_picture(image)


def suggest(
    data: Data,
    out: PathLike,
    *,
    n: int = 96,
    model: PathLike | Model | None = None,
    labels: PathLike | None = None,
    pool: int = 10_000,
    backbone: str | None = None,
    features: PathLike | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    seed: int = 0,
    device: str = "auto",
) -> Suggested:
    """Active learning: write a label table of the patches most worth labelling, with `label` left empty.

    Args:
        data, features, mpp, at_mpp, patch_size, patients, slide_options: What to read, and how. See `load`.
        out: The CSV file to write. A picture of the patches, and boxes for QuPath, go beside it.
        n: How many patches. None of them has a label already, or was in the model's training.
        model: With one, the patches are the uncertain and the rare. Without, they are a spread of typical ones.
        labels: A table of the labels so far. Its rows are carried into the new one.
        pool: The most patches to consider.
        backbone, seed, device: See `train`.

    Returns:
        The table, and the paths written.

    Raises:
        InputError: Nothing is left to label, or `out` holds someone's work.

    Example:
        >>> fewpatch.suggest("slides", "round2.csv", n=48, model="model.safetensors", labels="round1.csv")
    """
    path = Path(out)
    if not 1 <= n <= MAX_PICKS:
        raise InputError(f"-n {n}: ask for 1 to {MAX_PICKS:,} patches at a time.")
    if not isinstance(data, PatchSet) and not features and find_pcam(data_path(data)):
        raise InputError(f"{data}: a table cannot name patches inside PCam's files. Give image files or slides.")
    options = DataOptions(mpp, FieldOfView(patch_size, at_mpp), patients, slide_options, seed, features=features)
    known = None if model is None else load_model(model)
    pictures, boxes = f"{path.stem}.png", f"{path.stem}-qupath"
    with output_table(path, "suggest", [pictures, boxes]) as staging:
        if path.exists() and (read_cells(path, ["label"]).named["label"] != "").any():
            raise InputError(f"{path} already holds labels. Choose another -o, and add --labels {path} to keep them.")
        labelled = None
        if labels is not None and known is None:  # the next round goes on at the field of view of the last
            labelled = open_data(labels, options)
            options = options.at(labelled.size_px, labelled.mpp)
        candidates = open_pool(data, options, known, backbone)
        patches = candidates.patches
        if data_path(data).is_dir() and (patches.table["region"] == "").all() and (patches.table["label"] != "").all():
            # Folders that leave nothing to label are taken for slides or batches, not for classes.
            candidates = replace(candidates, patches=patches.relabel([""] * len(patches)))
        if labels is not None and labelled is None:
            labelled = open_data(labels, options.at(patches.size_px, patches.mpp))
        earlier = patches.take(np.arange(0)) if labelled is None else labelled.labelled()
        new = choose_patches(candidates, earlier.table, n, max(pool, n), seed, device)
        both = join_sets([earlier, new])
        table = make_label_table(both.table, path, both)
        lines = [str(line) for line in range(len(earlier) + 2, len(table) + 2)]
        with atomic(staging / pictures) as partial:
            contact_sheet(new.read(np.arange(len(new))), lines).save(partial)
        on_slides = _write_boxes(new, lines, staging / boxes)
        write_csv(staging / path.name, table)
    return Suggested(
        table, len(new), path, path.with_name(pictures), path.with_name(boxes) if on_slides else None, patches.failed
    )


def _write_boxes(patches: PatchSet, lines: list[str], folder: Path) -> bool:
    """One GeoJSON file of unclassified boxes for each slide. Returns whether there was any."""
    table = patches.table.assign(line=lines)
    slides = table[table["x"] >= 0].groupby("source")
    for (source, rows), name in zip(slides, name_slides([Path(source) for source in slides.groups]), strict=True):
        with reopen_slide(patches, source) as slide:
            boxes = shapely.box(rows["x"], rows["y"], rows["x"] + rows["extent"], rows["y"] + rows["extent"])
            named = zip(boxes, rows["line"], strict=True)
            features = [format_area(box, name=f"line {line}", origin=slide.qupath_origin) for box, line in named]
        write_features(folder / fit_name(name, ".suggested.geojson"), features)
    return len(slides) > 0
