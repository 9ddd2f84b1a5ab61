"""A label table as rows of `list_files`."""

from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.file_finder import FileFinder, absolute_path
from fewpatch.patches.sources.file_kinds import BLANK_ROW, could_be_patch, find_slides_among
from fewpatch.patches.tables import read_table
from fewpatch.slides.readers.pyramid import MAX_MPP, MIN_MPP


def list_label_table(table_path: Path, problems: Problems) -> pd.DataFrame:
    """A row for each line whose file is found."""
    table = read_table(table_path, [], ["path", *BLANK_ROW])
    absent = table.attrs["absent"]
    table.attrs = {}
    if "path" in absent:
        if "slide" in absent:
            raise InputError(f"{table_path}: no column names the files. Add one headed path.")
        table["path"], table["slide"] = table["slide"], ""
    if table.empty:
        raise InputError(f"{table_path}: no rows under the header. Add one for each image or slide.")
    if "label" in absent:
        problems.warn("no column is headed label or class, so nothing is labelled.")
    for column in ("x", "y", "extent", "mpp"):
        table[column] = _read_numbers(table_path, table[column])
    if len(half := table.index[table["x"].isna() != table["y"].isna()]):
        raise InputError(f"{table_path}, line {half[0]}: only one of x and y is given. Give both or neither.")
    table[["x", "y", "extent"]] = table[["x", "y", "extent"]].fillna(-1).round().astype(np.int64)
    table["id"] = table.pop("path").str.replace("\\", "/", regex=False)
    finder = FileFinder(Path(absolute_path(table_path)))
    table["source"] = table["id"].map({name: finder.find(name) for name in table["id"].unique()})
    if finder.moved:
        problems.warn(
            f"{counted(len(finder.moved), 'absolute path')} led nowhere, so files of the same name below the sheet "
            f"were used, such as {finder.moved[0]}."
        )
    lost = [f"{name or 'an empty path'} (line {line})" for line, name in table["id"][table["source"] == ""].items()]
    problems.reject(
        [f"{name}: no such file." for name in lost],
        f"no file was found for {counted(len(lost), 'row')}: {listed(lost, 3)}. "
        f"Relative paths start at {finder.home}. Correct or remove those rows.",
    )
    table = table[table["source"] != ""]
    slides = find_slides_among(table["source"].unique().tolist())
    table = table.assign(is_slide=table["source"].isin(slides))
    if len(slides) < table["source"].nunique():  # large images among patches are patches, unless a row points into one
        ordinary = table["source"].isin(list(filter(could_be_patch, slides)))
        table["is_slide"] &= ~ordinary | (table["x"] >= 0)
    return table.reset_index(drop=True)


def _read_numbers(table_path: Path, cells: pd.Series) -> pd.Series:
    """A column as floats, NaN where empty or -1. A decimal comma is read where it cannot be a thousands separator."""
    text = cells.str.replace(",", ".", regex=False)
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    given = (cells != "") & (numbers != -1)
    if cells.name == "mpp":
        good, wanted = numbers.between(MIN_MPP, MAX_MPP), "µm per pixel, such as 0.5"
    else:
        grouped = cells.str.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}")
        good = numbers.between(int(cells.name == "extent"), 2**31) & ~grouped
        wanted = "whole level-0 pixels with no thousands separator, such as 12800"
    if len(bad := cells[given & ~good]):
        raise InputError(f"{table_path}, line {bad.index[0]}: {cells.name} is {bad.iloc[0]!r}. Give {wanted}.")
    return numbers.where(given)
