"""The slides that DATA names, the folder that each one's results go to, and what earlier batches left there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field

from fewpatch.maps import scan_files
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.patches.identity import fold_name, name_slides
from fewpatch.patches.loading import Data, data_path
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.listing import list_files
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.patches.tables.patients import fill_patients
from fewpatch.patches.tables.writing import relate_path
from fewpatch.settings import Settings, validate_settings
from fewpatch.slides.slide import slide_name
from fewpatch.storage.files import PathLike, read_record, write_json

COHORT_RECORD = ".fewpatch-cohort"


class CohortRecord(Settings):
    """What a folder of scans remembers between batches. Paths start at that folder.

    `sources` and `errors` are by slide folder: its file, and why its last try failed. `models` are by the model's key.
    """

    sources: dict[str, str] = Field(default_factory=dict)
    errors: dict[str, str] = Field(default_factory=dict)
    models: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def read(cls, out: Path) -> Self:
        return validate_settings(cls, read_record(out / COHORT_RECORD), out / COHORT_RECORD)

    def write(self, out: Path) -> None:
        write_json(out / COHORT_RECORD, self.model_dump())


def list_cohort(data: Data, patients: PathLike | None, problems: Problems) -> pd.DataFrame | None:
    """A row for each slide, with `source`, `slide` (its id), `patient` and `mpp`; or None if DATA is patches."""
    if isinstance(data, PatchSet) or find_pcam(data_path(data)):
        return None
    files = list_files(data_path(data), problems)
    if files.empty or not (files["is_slide"] & (files["x"] < 0)).all():
        return None
    table = files.drop_duplicates("source").reset_index(drop=True)
    ids = [row.slide or slide_name(Path(row.source)) for row in table.itertuples()]
    return fill_patients(table.assign(slide=ids, slide_key=table["source"]), data_path(data), patients, problems)


def assign_folders(out: Path, paths: Sequence[Path], keys: Sequence[str | None], record: CohortRecord) -> list[str]:
    """The folder for each slide: the one that it had before, else a name that no other slide has had.

    `keys` are digests of the slides' content, None for a slide that did not open.
    """
    scans = scan_files.read_scans(out)
    by_source = {source: name for name, source in record.sources.items()}
    names = [by_source.get(relate_path(path, out), "") for path in paths]
    by_content = {(scan.slide.key, scan.slide.file): name for name, scan in scans.items() if name not in names}
    used = {*scans, *record.sources}
    for index, (path, key) in enumerate(zip(paths, keys, strict=True)):
        names[index] = names[index] or by_content.pop((key or "", path.name), "")
        stem = slide_name(path)
        has_moved = stem in used and not (stem in record.sources and (out / record.sources[stem]).exists())
        if not names[index] and has_moved and stem not in names and (key is None or stem not in scans):
            names[index] = stem  # no content can be compared, and the file of that name is no longer where it was
    new = [index for index, name in enumerate(names) if not name]
    reserved = {fold_name(name) for name in (*used, *scan_files.COHORT_FILES, scan_files.PATCH_TABLE)}
    for index, name in zip(new, name_slides([paths[index] for index in new], reserved), strict=True):
        names[index] = name
    return names


def find_training_ties(leakage: LeakageRecord, keys: object, ids: Sequence[str], patients: object) -> list[str]:
    """For each slide file, "slide" or "patient" if the model learned from labels on it or on its patient, else ""."""
    overlap = leakage.overlap(pd.DataFrame({"key": "", "slide_key": keys, "slide": ids, "patient": patients}))
    return list(np.select([overlap["slide"], overlap["patient"]], ["slide", "patient"], "").tolist())
