"""Which heatmaps a verdict model may learn from, with their labels and patients."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.maps.cohort import trained_on
from fewpatch.maps.scan_files import Scan
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.patches import identity
from fewpatch.patches.identity import fold_name
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables import read_table

MIN_PATIENTS = 3  # of each class, so that every fold still learns from two

_LESION_WORD = re.compile(r"tumou?r|cancer|carcinoma|malignant|metastas[ie]s|lesion")
_NEGATION = re.compile(r"\b(no|non|not)\b|\bnon(?=tumo|cancer|malig|lesion)|\bfree\b")


def choose_lesion(classes: Sequence[str], lesion: str | None, heatmaps: Path) -> str:
    """The class given, or else the only one that speaks of a lesion, if its name says that and nothing more."""
    choices = f"The patch model's classes are {', '.join(map(repr, classes))}."
    if lesion is not None:
        if found := [name for name in classes if fold_name(name) == fold_name(lesion)]:
            return found[0]
        raise InputError(f"{heatmaps}: there is no class {lesion!r}. {choices} Give one of them as --lesion.")
    words = {name: re.sub(r"[\W\d_]+", " ", fold_name(name)).strip() for name in classes}
    found = [name for name, text in words.items() if _LESION_WORD.search(text) and not _NEGATION.search(text)]
    if len(found) == 1 and _LESION_WORD.fullmatch(words[found[0]]):
        return found[0]
    raise InputError(f"{heatmaps}: say with --lesion which class the verdict should rest on. {choices}")


def labelled_slides(
    sheet: Path, heatmaps: Path, scans: Mapping[str, Scan], problems: Problems
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """`slide` (a folder's name), `label` and `patient` of the held-out slides, and the names of those that are not."""
    table = read_table(sheet, ["slide", "label"], ["patient"])
    table = table.assign(
        folder=_folders(sheet, table["slide"], scans), label=identity.unify_spelling(table["label"], problems)
    )
    if (table["folder"] == "").all():
        raise InputError(
            f"{sheet}: it names none of the slides in {heatmaps}, which are {listed(scans)}. Use those names."
        )
    if len(lost := table[table["folder"] == ""]):
        problems.warn(f"left out {counted(len(lost), 'slide')} with no finished heatmap: {listed(lost['slide'])}.")
    table = table[table["folder"] != ""]
    found = [scans[name].slide for name in table["folder"]]
    table = table.assign(
        slide=table["folder"],
        key=[slide.key for slide in found],
        patient=[given or slide.patient for given, slide in zip(table["patient"], found, strict=True)],
        seen=[slide.trained_on != "" for slide in found],
    )
    table["patient"] = identity.unify_spelling(table["patient"], problems)

    # The sheet may be the first to say whose slides these are, so what `predict` recorded is not enough.
    known = [scan.slide.patient for scan in scans.values() if scan.slide.trained_on]
    for marks in filter(Path.exists, {heatmaps / scans[name].method.marks_file for name in table["slide"]}):
        seen = LeakageRecord(np.load(marks, allow_pickle=False))
        table["seen"] |= (
            trained_on(seen, list(table["key"]), [slide.id for slide in found], list(table["patient"])) != ""
        )
        # Training slides are seldom scanned, so only their names can show whose they are.
        paths = [PureWindowsPath(cell) for cell in lost["slide"]]
        for ids in list(lost["slide"]), [path.name for path in paths], [path.stem for path in paths]:
            known += list(lost["patient"][trained_on(seen, [""] * len(ids), ids, [""] * len(ids)) != ""])
    known += list(table["patient"][table["seen"]])
    table["seen"] |= table["patient"].map(fold_name).isin({fold_name(" ".join(name.split())) for name in known} - {""})
    if len(leaked := table["slide"][table["seen"]].unique()):
        problems.warn(
            f"left out {counted(len(leaked), 'slide')} that the patch model trained on, or of the same patients, "
            f"since their heatmaps look better than a new slide's will: {listed(leaked)}."
        )
    table = table[~table["seen"] & (table["label"] != "")]

    for column in ("label", "patient"):
        stated = table[table[column] != ""].drop_duplicates(["key", column])
        if len(torn := stated[stated["key"].duplicated()]):
            raise InputError(
                f"{sheet}, line {torn.index[0]}: {torn['slide'].iloc[0]}, or a copy of it, already has another "
                f"{column}. Keep one."
            )
    table = table.sort_values("patient", ascending=False, kind="stable").drop_duplicates("key").sort_values("slide")
    if 0 < (unknown := int((table["patient"] == "").sum())) < len(table):
        problems.warn(f"no patient is given for {counted(unknown, 'slide')}, so each counts as a patient of its own.")
    return table[["slide", "label", "patient"]].reset_index(drop=True), tuple(leaked)


def _folders(sheet: Path, cells: pd.Series, scans: Mapping[str, Scan]) -> list[str]:
    """The folder that each cell means, by its own name, else by the slide's id or file name; "" where there is none."""
    meanings: dict[str, set[str]] = {}
    for name, scan in scans.items():
        for alias in scan.slide.id, scan.slide.file:
            meanings.setdefault(fold_name(alias), set()).add(name)
    meanings |= {fold_name(name): {name} for name in scans}
    folders = []
    for line, cell in cells.items():
        path = PureWindowsPath(cell)
        spellings = cell, "_".join(path.parts), path.name
        meant = next((meanings[key] for key in map(fold_name, spellings) if key in meanings), {""})
        if len(meant) > 1:
            raise InputError(f"{sheet}, line {line}: {cell!r} could be {listed(sorted(meant))}. Give one of those.")
        folders.append(min(meant))
    return folders
