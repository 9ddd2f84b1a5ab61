"""Which files DATA names, with their labels, and which of them are slides. No pixel is decoded here."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.file_finder import DATA_SUFFIXES, absolute_path
from fewpatch.patches.sources.file_kinds import BLANK_ROW, could_be_patch, find_slides_among, is_damaged_tiff
from fewpatch.patches.sources.label_table import list_label_table
from fewpatch.patches.tables import TABLE_SUFFIXES
from fewpatch.slides.readers.formats import distinct_slides, is_slide
from fewpatch.storage.outputs import OWNERS_RECORD, read_owners

_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
_LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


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
        return list_label_table(data, problems)
    if data.suffix.lower() not in DATA_SUFFIXES and not is_slide(data):
        raise InputError(
            f"{data}: this is not an image, a slide, a label sheet or a PCam file. "
            "Give one of those, or a folder; unpack an archive first."
        )
    return pd.DataFrame({"id": [data.name], "source": absolute_path(data), **BLANK_ROW, "is_slide": is_slide(data)})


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
    owners = read_owners(Path(folder))
    if above and ("Slidedat.ini" in names or (OWNERS_RECORD in names and not owners)):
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
    table = pd.DataFrame(_walk(absolute_path(folder)), columns=["id", "source"], dtype=str).assign(**BLANK_ROW)
    if table.empty:
        raise InputError(f"{folder}: no images or slides in this folder or below it. Check the path.")
    loose = ~table["id"].str.contains("/", regex=False)
    slides = find_slides_among(table["source"].tolist())
    table["is_slide"] = table["source"].isin(slides)
    damaged = set(filter(is_damaged_tiff, table["source"][~table["is_slide"]])) if slides else set()
    if slides and ((len(slides | damaged) == len(table) and loose.any()) or not all(map(could_be_patch, slides))):
        slides |= damaged  # so that they are counted as slides that failed
        if len(others := table["id"][~table["source"].isin(slides)]):
            problems.warn(
                f"this folder holds slides, so {counted(len(others), 'small image')} in it went unused: "
                f"{listed(others)}. Keep patches in a folder of their own."
            )
        paths = distinct_slides(map(Path, slides))
        return pd.DataFrame(
            {"id": [p.name for p in paths], "source": list(map(str, paths)), **BLANK_ROW, "is_slide": True}
        )
    table = table.assign(is_slide=False, label=table["id"].str.partition("/")[0].where(~loose, ""))
    if not loose.all():
        if loose.any():
            names = table["id"][loose]
            problems.warn(f"{counted(len(names), 'image')} outside the class folders got no label: {listed(names)}.")
        folders = {path.name for path in folder.glob("[!.]*/") if not (path / OWNERS_RECORD).exists()}
        if empty := sorted(folders - _LITTER - set(table["label"])):
            problems.warn(f"no images in {listed(empty)}, so there is no such class.")
        if splits := sorted(label for label in table["label"].unique() if label.lower() in _SPLIT_NAMES):
            problems.warn(
                f"{listed(splits)} became class names. If they are splits, give one, such as {folder / splits[-1]}."
            )
    return table
