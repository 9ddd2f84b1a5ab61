"""What is special to QuPath's measurement export, whose rows are objects with a class and a centroid."""

from pathlib import Path

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.slides.annotations.qupath import is_predicted

SHAPE_HEADINGS = ("ROI", "Object type", "Num points")


def drop_unlabelled_objects(path: Path, table: pd.DataFrame, shapes: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """A label table's rows without QuPath's ignored classes and fewpatch's predictions. Other tables keep all.

    `shapes` has those of SHAPE_HEADINGS that the table has. An object that its centroid cannot stand for is refused.
    """
    frames = table["frame"].dropna()
    if frames.empty or not frames.iloc[0].from_qupath:
        return table
    classes = [label for label in table["label"].unique() if label.endswith("*") or is_predicted(label)]
    dropped = table["label"].isin(classes)
    if classes:
        problems.warn(f"left out {counted(dropped.sum(), 'row')} of ignored or predicted classes: {listed(classes)}.")
    table = table[~dropped]
    shapes = shapes.reindex(index=table.index[table["label"] != ""], columns=list(SHAPE_HEADINGS), fill_value="")
    irregular = shapes["ROI"].isin(["Geometry", "Area", "Polyline"]) & shapes["Object type"].isin(["", "Annotation"])
    scattered = irregular | (pd.to_numeric(shapes["Num points"], errors="coerce") > 1)
    if scattered.any():
        raise InputError(
            f"{path}, line {scattered.idxmax()}: this object may have several parts or holes, so its centroid need "
            "not lie in it. Export the objects as GeoJSON beside the slide, and give the slide as DATA."
        )
    return table
