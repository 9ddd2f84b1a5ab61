"""Label tables that name the patches of a PatchSet."""

import os
from pathlib import Path

import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import DEFAULT_MPP
from fewpatch.patches.patchset import PatchSet
from fewpatch.slides.readers.formats import is_slide
from fewpatch.storage.files import PathLike


def make_label_table(table: pd.DataFrame, table_path: Path, patches: PatchSet) -> pd.DataFrame:
    """Rows of `patches.table` as a label table that reads back as the same patches, with no needless column."""
    if (table["source"] == "").any():
        raise InputError(f"{table_path}: a table cannot name images in memory. Give their files as DATA.")
    columns = {
        "path": [relate_path(source, table_path.parent) for source in table["source"]],
        "label": table["label"].tolist(),
    }
    columns |= {name: table[name].tolist() for name in ("slide", "patient") if (table[name] != "").any()}
    on_slide = table["x"] >= 0
    if on_slide.any():
        columns |= {name: table[name].tolist() for name in ("x", "y", "extent")}
    given = table["source"].map(patches.given_mpp).astype(float)
    if given.notna().any():
        columns["mpp"] = given.tolist()
    rows = pd.DataFrame(columns)
    if (given[on_slide].fillna(DEFAULT_MPP) != patches.mpp).any():
        rows["at_mpp"] = patches.mpp
    tiled = set(patches.table["source"][patches.table["slide_key"] != ""].unique()).intersection(table["source"])
    pictures = [source for source in tiled if not is_slide(Path(source))]
    if pictures:  # or each would be read as one patch, whatever its position
        rows["as_slide"] = table["source"].isin(pictures).astype(int).tolist()
    return rows


def relate_path(source: PathLike, folder: Path) -> str:
    """Relative, so that the table and the data can move together; there is no such path between Windows drives."""
    path, folder = Path(source).parent.resolve() / Path(source).name, folder.resolve()
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()
