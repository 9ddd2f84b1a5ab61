"""The slides that DATA names: the folder that each one's results go to, its patient, and whether training saw it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.maps import scan_files
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.patches import identity
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.listing import list_files
from fewpatch.patches.tables import TABLE_SUFFIXES
from fewpatch.slides.slide import slide_name
from fewpatch.storage.files import PathLike

_RESERVED = scan_files.COHORT_TABLE, scan_files.REPORT, scan_files.PATCH_TABLE


def list_cohort(data: Path, paths: Sequence[Path], patients: PathLike | None, problems: Problems) -> pd.DataFrame:
    """A row for each slide: `source`, `folder`, `slide` (its id), `patient`, and `mpp` (a sheet's, or NaN)."""
    if data.suffix.lower() in TABLE_SUFFIXES and data.is_file():
        table = list_files(data, problems).drop_duplicates("source").reset_index(drop=True)
    else:
        table = pd.DataFrame({"source": list(map(str, paths)), "slide": "", "patient": "", "mpp": np.nan})
    paths = [Path(source) for source in table["source"]]
    ids = [given or slide_name(path) for given, path in zip(table["slide"], paths, strict=True)]
    table = table.assign(slide=ids, folder=folder_names(paths))
    if sheet := identity.patients_sheet(data, patients):
        as_slides = table.assign(slide_key=table["source"])
        table = identity.with_patients(
            as_slides, identity.read_patients(sheet), sheet, Problems(str(data)), required=bool(patients)
        )
    return table[["source", "folder", "slide", "patient", "mpp"]]


def folder_names(paths: Sequence[Path]) -> list[str]:
    """Each slide's stem. Slides that share one are named by their whole path below their common folder instead."""
    names = [slide_name(path) for path in paths]
    for clash in _clashes(names):
        root = os.path.commonpath([paths[index].parent for index in clash])
        for index in clash:
            names[index] = "_".join(paths[index].relative_to(root).parts)
    for clash in _clashes(names):
        raise InputError(f"{listed(paths[index] for index in clash)}: results would share one folder. Rename one.")
    return names


def _clashes(names: Iterable[str]) -> list[list[int]]:
    places: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        places.setdefault(identity.fold_name(name), []).append(index)
    return [same for name, same in places.items() if len(same) > 1 or name in _RESERVED]


def trained_on(
    seen: LeakageRecord, keys: Sequence[str], ids: Sequence[str], patients: Sequence[str]
) -> npt.NDArray[np.str_]:
    """For each slide file, "slide" or "patient" if the model learned from labels on it or on its patient, else ""."""
    overlap = seen.overlap(pd.DataFrame({"key": "", "slide_key": keys, "slide": ids, "patient": patients}))
    return np.where(overlap["slide"], "slide", np.where(overlap["patient"], "patient", ""))
