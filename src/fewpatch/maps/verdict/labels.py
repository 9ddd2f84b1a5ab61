"""Which heatmaps a verdict model may learn from, with their labels and patients."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.maps.cohort import CohortRecord, find_training_ties
from fewpatch.maps.scan_files import Scan, ScanSettings
from fewpatch.model.leakage_record import IDS_UNCHECKED, LeakageRecord
from fewpatch.patches.bags import BAG_COLUMNS, Unit, label_each_bag
from fewpatch.patches.identity import SlideIndex, find_lone_numbers, fold_name, fold_number, spell_file_name
from fewpatch.patches.labels import unify_spelling
from fewpatch.patches.patchset import Mask
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables.patients import fold_patient
from fewpatch.patches.tables.reading import read_table

_LESION_WORD = re.compile(r"tumou?r|cancer|carcinoma|malignant|metastas[ie]s|lesion")
_NEGATION = re.compile(r"\b(no|non|not)\b|\bnon(?=tumo|cancer|malig|lesion)|\bfree\b")


def choose_lesion(classes: Sequence[str], lesion: str | None, heatmaps: Path) -> str:
    """The class given, or else the only one that speaks of a lesion, if its name says that and nothing more."""
    choices = f"The patch model's classes are {', '.join(map(repr, classes))}."
    if lesion is not None:
        for name in classes:
            if fold_name(name) == fold_name(lesion):
                return name
        raise InputError(f"{heatmaps}: there is no class {lesion!r}. {choices} Give one of them as --lesion.")
    words = {name: re.sub(r"[\W\d_]+", " ", fold_name(name)).strip() for name in classes}
    found = [name for name, text in words.items() if _LESION_WORD.search(text) and not _NEGATION.search(text)]
    if len(found) == 1 and _LESION_WORD.fullmatch(words[found[0]]):
        return found[0]
    raise InputError(f"{heatmaps}: say with --lesion which class the verdict should rest on. {choices}")


def read_slide_labels(
    path: Path, heatmaps: Path, scans: Mapping[str, Scan], labels_of: Unit | None, problems: Problems
) -> tuple[pd.DataFrame, tuple[str, ...], Unit]:
    """`slide` (a folder's name), `label` and `patient` of the held-out slides, and the names of those that are not.

    Last comes what the labels describe: by default patients, if the table names no slide.
    """
    if labels_of not in (None, *BAG_COLUMNS):
        raise InputError(f"--labels-of {labels_of!r}: a verdict's labels are of a slide or a patient. Give either.")
    table = read_table(path, ["label"], ["slide", "patient"])
    if (table["slide"] == "").all():
        table, labels_of = _list_patients_slides(path, table, scans, problems), labels_of or "patient"
    folders = _find_folders(path, table["slide"], heatmaps, scans)
    table = table.assign(label=unify_spelling(table["label"], problems))
    lost, table = table[folders == ""], table.assign(slide=folders)[folders != ""]
    if table.empty:
        raise InputError(
            f"{path}: it names none of the slides in {heatmaps}, which are {listed(scans)}. Use those names."
        )
    if len(lost):
        problems.warn(f"left out {counted(len(lost), 'slide')} with no finished heatmap: {listed(lost['slide'])}.")
    scanned = [scans[name].slide for name in table["slide"]]
    patients = table["patient"].where(table["patient"] != "", [slide.patient for slide in scanned])
    patients = _respell_numbers(patients, table["patient"])
    table = table.assign(key=[slide.key for slide in scanned], patient=unify_spelling(patients, problems))
    leakage = _find_leakage_record(heatmaps, scans[table["slide"].iloc[0]].method)
    if leakage is None:
        problems.warn(
            f"patient ids could not be checked against training, since the model that made {heatmaps} is not where "
            "`fewpatch predict` found it. Run that again with the model's file: finished slides are skipped."
        )
    elif leakage.ids_missing:
        problems.warn(IDS_UNCHECKED)
    leaked = _find_leaked(table, lost, scans, leakage or LeakageRecord())
    left_out = tuple(table["slide"][leaked].unique())
    if left_out:
        problems.warn(
            f"left out {counted(len(left_out), 'slide')} that the patch model trained on, or of the same patients, "
            f"since their heatmaps look better than a new slide's will: {listed(left_out)}."
        )
    table = table[~leaked]
    if labels_of == "patient":
        given = table.assign(id=table["slide"])[table["label"] != ""]
        table = table.assign(label=table["patient"].map(label_each_bag(given, "patient", problems)).fillna(""))
    table = table[table["label"] != ""]
    for column in ("label", "patient"):
        stated = table[table[column] != ""].drop_duplicates(["key", column])
        for line, slide in stated["slide"][stated["key"].duplicated()].items():
            raise InputError(f"{path}, line {line}: {slide}, or a copy of it, already has another {column}. Keep one.")
    table = table.sort_values("patient", ascending=False, kind="stable").drop_duplicates("key").sort_values("slide")
    unknown = int((table["patient"] == "").sum())
    if 0 < unknown < len(table):
        problems.warn(f"no patient is given for {counted(unknown, 'slide')}, so each counts as a patient of its own.")
    return table[["slide", "label", "patient"]].reset_index(drop=True), left_out, labels_of or "slide"


def _list_patients_slides(
    path: Path, table: pd.DataFrame, scans: Mapping[str, Scan], problems: Problems
) -> pd.DataFrame:
    """A table of patients as one of their scanned slides."""
    patients = pd.Series({name: fold_patient(scan.slide.patient) for name, scan in scans.items() if scan.slide.patient})
    folders = table["patient"].map(fold_patient).map(patients.groupby(patients).groups)
    if folders.isna().all():
        raise InputError(
            f"{path}: it names no slide, and no patient of the heatmaps. Add a slide column, or run `fewpatch predict` "
            "again with --patients: finished slides are skipped."
        )
    lacking = table["patient"][folders.isna()]
    if len(lacking):
        problems.warn(f"left out {counted(len(lacking), 'patient')} with no finished heatmap: {listed(lacking)}.")
    return table.assign(slide=folders).dropna(subset="slide").explode("slide").astype(str)


def _respell_numbers(names: pd.Series, known: pd.Series) -> pd.Series:
    """Write the number 007 as 7, or 7 as 007, where `known` has just one of them: a spreadsheet drops such zeros."""
    spelling = {fold_number(name): name for name in find_lone_numbers(known)}
    return names.map(lambda name: spelling.get(fold_number(name), name))


def _find_leakage_record(heatmaps: Path, settings: ScanSettings) -> LeakageRecord | None:
    """That of the model which made the heatmaps, if the model is still where `predict` found it."""
    from fewpatch.model.model import load_model  # torch is slow to load, and `verdict predict` does not need it

    if (heatmaps / settings.digests_file).exists():
        return LeakageRecord(np.load(heatmaps / settings.digests_file, allow_pickle=False), mixed=True)
    with suppress(KeyError, InputError):
        model = load_model(heatmaps / CohortRecord.read(heatmaps).models[settings.model])
        if model.key() == settings.model:
            return model.leakage
    return None


def _find_leaked(
    table: pd.DataFrame, unscanned: pd.DataFrame, scans: Mapping[str, Scan], leakage: LeakageRecord
) -> Mask:
    """The rows of training slides and their patients. The table may be the first to say whose slides these are."""
    scanned = [scans[name].slide for name in table["slide"]]
    ties = find_training_ties(leakage, list(table["key"]), [slide.id for slide in scanned], list(table["patient"]))
    leaked = np.array([bool(tie or slide.trained_on) for tie, slide in zip(ties, scanned, strict=True)])
    patients = [*table["patient"][leaked], *(scan.slide.patient for scan in scans.values() if scan.slide.trained_on)]
    # Training slides are seldom scanned, so only their names can show whose they are.
    for name, patient in zip(unscanned["slide"], unscanned["patient"], strict=True):
        if any(find_training_ties(leakage, "", [name, *spell_file_name(PureWindowsPath(name).name)], "")):
            patients.append(patient)
    spelt = _respell_numbers(pd.Series(patients, dtype=str), table["patient"])
    known = {fold_name(" ".join(patient.split())) for patient in spelt} - {""}
    return np.asarray(leaked | table["patient"].map(fold_name).isin(known))


def _find_folders(path: Path, names: pd.Series, heatmaps: Path, scans: Mapping[str, Scan]) -> pd.Series:
    """The folder that each name means: its own name, else the slide's id or file; "" where there is none."""
    folders, sources = list(scans), CohortRecord.read(heatmaps).sources
    exact = {fold_name(folder): folder for folder in folders}
    files = [
        os.path.normpath(heatmaps.resolve() / sources[folder]) if folder in sources else scan.slide.file
        for folder, scan in scans.items()
    ]
    index = SlideIndex([[scan.slide.id] for scan in scans.values()], files, path.parent.resolve())
    found = []
    for (line, name), match in zip(names.items(), index.find_all(names.tolist()), strict=True):
        own = exact.get(fold_name("_".join(PureWindowsPath(name).parts)))
        meant = [own] if own else sorted(folders[slide] for slide in match.slides)
        if len(meant) > 1:
            raise InputError(f"{path}, line {line}: {name!r} could be {listed(meant)}. Give one of those.")
        found.append(meant[0] if meant else "")
    return pd.Series(found, names.index, dtype=str)
