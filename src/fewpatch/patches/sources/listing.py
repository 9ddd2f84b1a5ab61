"""Which files DATA names, with their labels, and which of them are slides. No pixel is decoded here."""

import heapq
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.file_finder import DATA_SUFFIXES, FileFinder, absolute_path
from fewpatch.patches.tables import TABLE_SUFFIXES, read_table
from fewpatch.slides.readers.formats import distinct_slides, is_slide
from fewpatch.slides.readers.images import IMAGE_SUFFIXES, TIFF_SUFFIXES, read_header
from fewpatch.slides.slide import MAX_MPP, MIN_MPP
from fewpatch.storage.files import OUTPUTS_RECORD, written_by

MAX_PLAIN_SIDE_PX = 8192  # a larger image is never taken for a patch
MAX_TILED_PATCH_PX = 512

_PROBED_FILES = 32
_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
_LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
_BLANK = {"label": "", "slide": "", "patient": "", "x": -1, "y": -1, "extent": -1, "mpp": np.nan}


def list_files(data: Path, problems: Problems) -> pd.DataFrame:
    """One row for each file of a folder or row of a sheet.

    The columns are `id`, `source`, `label`, `slide`, `patient`, `x`, `y`, `extent` (-1 unless given), `mpp` (NaN
    unless given) and `is_slide`.
    """
    if data.is_dir():
        return _list_folder(data, problems)
    if not data.exists():
        raise InputError(f"{data}: no such file or folder. Check the path.")
    if data.suffix.lower() in TABLE_SUFFIXES | {".xls", ".ods", ".numbers"}:
        return _list_sheet(data, problems)
    if data.suffix.lower() not in DATA_SUFFIXES and not is_slide(data):
        raise InputError(
            f"{data}: this is not an image, a slide, a label sheet or a PCam file. "
            "Give one of those, or a folder; unpack an archive first."
        )
    return pd.DataFrame({"id": [data.name], "source": absolute_path(data), **_BLANK, "is_slide": is_slide(data)})


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The relative and absolute path of each image or slide below `folder`, in order, following links."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot list this folder ({error.strerror}). Check its permissions.") from None
    names = {entry.name for entry in entries}
    owners = written_by(Path(folder))
    if above and ("Slidedat.ini" in names or (OUTPUTS_RECORD in names and not owners)):
        return  # the pieces of an MRXS slide, or results whose record is damaged
    # Our results are not data. At the top, though, the user may be pointing at what `fetch` or `demo` made.
    unwanted = _LITTER | {name for name, command in owners.items() if above or command == "suggest"}
    for entry in entries:
        if entry.name.startswith(".") or entry.name in unwanted:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.name[entry.name.rfind(".") :].lower() in DATA_SUFFIXES:
            yield prefix + entry.name, entry.path


def _list_folder(folder: Path, problems: Problems) -> pd.DataFrame:
    table = pd.DataFrame(_walk(absolute_path(folder)), columns=["id", "source"], dtype=str).assign(**_BLANK)
    if table.empty:
        raise InputError(f"{folder}: no images or slides in this folder or below it. Check the path.")
    loose = ~table["id"].str.contains("/", regex=False)
    slides = _slides_among(table["source"].tolist())
    table["is_slide"] = table["source"].isin(slides)
    damaged = set(filter(_is_damaged_tiff, table["source"][~table["is_slide"]])) if slides else set()
    if slides and ((len(slides | damaged) == len(table) and loose.any()) or not all(map(_could_be_patch, slides))):
        slides |= damaged  # so that they are counted as slides that failed
        if len(others := table["id"][~table["source"].isin(slides)]):
            problems.warn(
                f"this folder holds slides, so {counted(len(others), 'small image')} in it went unused: "
                f"{listed(others)}. Keep patches in a folder of their own."
            )
        paths = distinct_slides(map(Path, slides))
        return pd.DataFrame(
            {"id": [p.name for p in paths], "source": list(map(str, paths)), **_BLANK, "is_slide": True}
        )
    table = table.assign(is_slide=False, label=table["id"].str.partition("/")[0].where(~loose, ""))
    if not loose.all():
        if loose.any():
            names = table["id"][loose]
            problems.warn(f"{counted(len(names), 'image')} outside the class folders got no label: {listed(names)}.")
        folders = {path.name for path in folder.glob("[!.]*/") if not (path / OUTPUTS_RECORD).exists()}
        if empty := sorted(folders - _LITTER - set(table["label"])):
            problems.warn(f"no images in {listed(empty)}, so there is no such class.")
        if splits := sorted(label for label in table["label"].unique() if label.lower() in _SPLIT_NAMES):
            problems.warn(
                f"{listed(splits)} became class names. If they are splits, give one, such as {folder / splits[-1]}."
            )
    return table


def _slides_among(sources: list[str]) -> set[str]:
    """Opening every patch to ask would be slow. Where the largest image files are no slides, none is."""
    paths = [Path(source) for source in sources]
    images = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if images and not any(map(is_slide, heapq.nlargest(_PROBED_FILES, images, key=_bytes))):
        paths = [path for path in paths if path.suffix.lower() not in IMAGE_SUFFIXES]
    return {str(path) for path in paths if is_slide(path)}


def _bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0  # the reader will name it


def _is_damaged_tiff(source: str) -> bool:
    try:
        if Path(source).suffix.lower() in TIFF_SUFFIXES:
            read_header(Path(source))
    except InputError:
        return True
    return False


def _could_be_patch(source: str) -> bool:
    """Whether a file that passes for a slide is better read as an image when it lies among patches."""
    if Path(source).suffix.lower() not in IMAGE_SUFFIXES:
        return False
    try:
        header = read_header(Path(source))
    except InputError:
        return False
    return max(header.width, header.height) <= (MAX_TILED_PATCH_PX if header.tiled else MAX_PLAIN_SIDE_PX)


def _list_sheet(sheet: Path, problems: Problems) -> pd.DataFrame:
    table = read_table(sheet, [], ["path", *_BLANK])
    absent = table.attrs["absent"]
    table.attrs = {}
    if "path" in absent:
        if "slide" in absent:
            raise InputError(f"{sheet}: no column names the files. Add one headed path.")
        table["path"], table["slide"] = table["slide"], ""
    if table.empty:
        raise InputError(f"{sheet}: no rows under the header. Add one for each image or slide.")
    if "label" in absent:
        problems.warn("no column is headed label or class, so nothing is labelled.")
    for column in ("x", "y", "extent", "mpp"):
        table[column] = _numbers(sheet, table[column])
    if len(half := table.index[table["x"].isna() != table["y"].isna()]):
        raise InputError(f"{sheet}, line {half[0]}: only one of x and y is given. Give both or neither.")
    table[["x", "y", "extent"]] = table[["x", "y", "extent"]].fillna(-1).round().astype(np.int64)
    table["id"] = table.pop("path").str.replace("\\", "/", regex=False)
    finder = FileFinder(Path(absolute_path(sheet)))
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
    slides = _slides_among(table["source"].unique().tolist())
    table = table.assign(is_slide=table["source"].isin(slides))
    if len(slides) < table["source"].nunique():  # large images among patches are patches, unless a row points into one
        ordinary = table["source"].isin(list(filter(_could_be_patch, slides)))
        table["is_slide"] &= ~ordinary | (table["x"] >= 0)
    return table.reset_index(drop=True)


def _numbers(sheet: Path, cells: pd.Series) -> pd.Series:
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
        raise InputError(f"{sheet}, line {bad.index[0]}: {cells.name} is {bad.iloc[0]!r}. Give {wanted}.")
    return numbers.where(given)
