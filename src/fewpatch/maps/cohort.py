"""The slides that DATA names, the folder that each one's results go to, and what earlier batches left there."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field

from fewpatch.errors import InputError
from fewpatch.maps import scan_files
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.patches.identity import fold_name, name_slides
from fewpatch.patches.loading import Data, data_path, list_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import Mask
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables.patients import fill_patients
from fewpatch.patches.tables.writing import relate_path
from fewpatch.settings import Settings, validate_settings
from fewpatch.slides.readers.images import read_header
from fewpatch.slides.slide import slide_name
from fewpatch.storage.files import read_record, write_json

COHORT_RECORD = "paths.private"  # in plain sight, since folders are often named after patients
LARGE_FIELDS = 2
PATCH_FIELDS = 1.1  # up to this size an image is a patch, whatever lies beside it
COMMON_SHARE = 0.1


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


def list_cohort(data: Data, options: DataOptions, problems: Problems) -> tuple[pd.DataFrame, bool]:
    """A row for each file to scan, with `source`, `slide` (its id), `patient` and `mpp`; and whether that is all DATA.

    Besides slides, those are images at least twice the field of view on a side, which their centres would misjudge.
    """
    files = list_data(data, options, problems)
    if files is None:
        return pd.DataFrame(), False
    whole = (files["is_slide"] & (files["x"] < 0)).to_numpy()
    if not files["is_slide"].any():
        whole = _find_large_images(files, options)
    elif not whole.all():  # a table of positions names patches
        whole = np.zeros(len(files), bool)
    if not whole.any():
        return pd.DataFrame(), False
    table = files[whole].drop_duplicates("source").reset_index(drop=True)
    ids = [row.slide or slide_name(Path(row.source)) for row in table.itertuples()]
    table = table.assign(slide=ids, slide_key=table["source"])
    return fill_patients(table, data_path(data), options.patients, problems), bool(whole.all())


def _find_large_images(files: pd.DataFrame, options: DataOptions) -> Mask:
    """Where such images are common, their companions are regions too, if they are larger than a patch."""
    size_px, mpp = options.field_of_view.size_px, options.field_of_view.mpp
    if not (size_px and mpp):
        return np.zeros(len(files), bool)
    sides = np.zeros((len(files), 2))  # in fields of view
    for number, row in enumerate(files.itertuples()):
        with suppress(InputError):  # it is named when it is read
            header = read_header(Path(row.source))
            own_mpp = (header.mpp or options.fallback_mpp or mpp) if math.isnan(row.mpp) else row.mpp
            sides[number] = np.array([header.width, header.height]) * own_mpp / (size_px * mpp)
    can_be_scanned = (sides.min(1) >= 1) & (sides.max(1) > PATCH_FIELDS)
    large = can_be_scanned & (sides.max(1) >= LARGE_FIELDS)
    chosen = can_be_scanned if len(large) and large.mean() >= COMMON_SHARE else large
    unreadable = ~sides.any(1)
    if chosen.any() and (chosen | unreadable).all():  # among regions alone, a damaged file is a region that failed
        return np.ones(len(files), bool)
    return np.asarray(chosen)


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
    reserved = {fold_name(name) for name in (*used, COHORT_RECORD, *scan_files.COHORT_FILES, scan_files.PATCH_TABLE)}
    for index, name in zip(new, name_slides([paths[index] for index in new], reserved), strict=True):
        names[index] = name
    return names


def find_training_ties(
    leakage: LeakageRecord, keys: object, ids: Sequence[str], patients: object, feature_keys: object = ""
) -> list[str]:
    """For each slide file, "slide" or "patient" if the model learned from labels on it or on its patient, else ""."""
    table = pd.DataFrame({"key": "", "slide_key": keys, "slide": ids, "patient": patients})
    overlap = leakage.overlap(table.assign(feature_key=feature_keys))
    return list(np.select([overlap["slide"], overlap["patient"]], ["slide", "patient"], "").tolist())
