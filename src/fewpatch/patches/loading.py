"""The one way from DATA to a PatchSet."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias, cast

import numpy.typing as npt
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.bags import BAG_COLUMNS, settle_bags
from fewpatch.patches.field_of_view import DEFAULT_SIZE_PX
from fewpatch.patches.labels import drop_contradictions, unify_spelling
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import PatchSet, list_classes
from fewpatch.patches.patients import complete_groups, fill_slides, restore_zeros
from fewpatch.patches.problems import Problems
from fewpatch.patches.readers import join_sets, refit
from fewpatch.patches.sources.arrays import Images, array_patches, find_image_column, is_images, tabulate_images
from fewpatch.patches.sources.file_finder import FileFinder
from fewpatch.patches.sources.images import image_patches
from fewpatch.patches.sources.listing import list_files
from fewpatch.patches.sources.pcam import find_pcam, pcam_patches
from fewpatch.patches.sources.slides import cut_slides
from fewpatch.patches.tables.headings import find_columns
from fewpatch.patches.tables.patients import fill_patients
from fewpatch.storage.files import PathLike

Data = PathLike | PatchSet
AnyData: TypeAlias = Data | pd.DataFrame | Images
_Source: TypeAlias = Path | PatchSet | pd.DataFrame
_SAME_PATCH = ["key", "label", *BAG_COLUMNS.values()]


def open_data(data: AnyData | Sequence[AnyData], options: DataOptions) -> PatchSet:
    """Read a folder, image, label table, PCam split, slide or images in memory, or fit a PatchSet anew.

    Several are read as one set, at the field of view of the first that has its own. A patch that two of them share
    counts once.
    """
    is_several = isinstance(data, Sequence) and not isinstance(data, str) and not is_images(data)
    several = list(map(_resolve, cast(Sequence[AnyData], data) if is_several else [data]))
    if not several:
        raise InputError("No DATA was given. Name a folder, a label table or a slide.")
    problems = Problems(" + ".join(map(_name_data, several)), options.skip_bad, options.quiet)
    leader = _find_leader(several, options)
    first = _open_one(several[leader], options, problems)
    options = options.at(first.size_px, first.mpp or options.field_of_view.mpp)
    parts = [first if at == leader else _open_one(one, options, problems) for at, one in enumerate(several)]
    patches = join_sets(restore_zeros(parts))
    table = patches.table
    if not isinstance(data, PatchSet):
        table = drop_contradictions(table.assign(label=unify_spelling(table["label"], problems)), problems)
        if len(parts) > 1:
            table = _unify_ids(table, problems).drop_duplicates(table.columns.intersection(_SAME_PATCH))
        if table.empty:
            raise problems.nothing_left()
        table = fill_slides(table)
    if options.patients:
        table = fill_patients(table, None, options.patients, problems)
    table = settle_bags(complete_groups(table, problems), options.labels_of, problems)
    is_as_given = isinstance(data, PatchSet) and table["label"].equals(patches.table["label"])
    classes = patches.classes if is_as_given else list_classes(table)
    return replace(patches, table=table, classes=classes, name=problems.name, problems=tuple(problems.found))


def data_path(data: AnyData) -> Path:
    """The path that DATA was, or will be, read from. For DATA in memory, it is a name in the working folder."""
    return Path(_name_data(_resolve(data)))


def attach_labels(data: AnyData | Sequence[AnyData], labels: npt.ArrayLike | None) -> AnyData | Sequence[AnyData]:
    """Images, or the paths of their files, as a data frame with these labels. With none, DATA stays as it is."""
    if labels is None:
        return data
    if isinstance(data, str | os.PathLike | PatchSet | pd.DataFrame):
        raise InputError(f"{data_path(data)}: this DATA brings its own labels. Leave out `labels`, or give images.")
    return tabulate_images(data, labels)


def _resolve(data: object) -> _Source:
    if isinstance(data, PatchSet | pd.DataFrame):
        return data
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser()
    if is_images(data):
        return tabulate_images(data)
    raise InputError(
        f"This {type(data).__name__} is not DATA. Give a path, a data frame, a PatchSet, or images: arrays of shape "
        "(height, width, 3), or PIL images."
    )


def _name_data(data: _Source) -> str:
    if isinstance(data, pd.DataFrame):
        return "data frame" if find_image_column(data) is None else "images in memory"
    return data.name if isinstance(data, PatchSet) else str(data)


def _find_leader(several: list[_Source], options: DataOptions) -> int:
    """The place of the first DATA that has a field of view of its own, as images and boxes do, or else 0."""
    if len(several) == 1 or options.field_of_view.size_px:
        return 0
    for at, data in enumerate(several):
        if not isinstance(data, Path) or find_pcam(data):
            return at
        files = list_files(data, Problems(_name_data(data), options.skip_bad, quiet=True))
        if not files["is_slide"].all() or ("width" in files and files["width"].notna().any()):
            return at
    return 0


def _unify_ids(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    return table.assign(**{name: unify_spelling(table[name], problems) for name in ("slide", "patient")})


def _open_one(data: _Source, options: DataOptions, problems: Problems) -> PatchSet:
    own = replace(problems, name=_name_data(data))  # it adds to the same list
    if isinstance(data, PatchSet):
        own.found += data.problems
        patches = refit(replace(data, mpp=data.mpp or options.fallback_mpp), options.field_of_view, own)
        given = data.given_mpp
        if options.fallback_mpp and not data.mpp:
            given = dict.fromkeys(data.table["source"], options.fallback_mpp)
        return replace(patches, classes=data.classes, given_mpp=given)
    if isinstance(data, pd.DataFrame):
        return _read_frame(data, options, own)
    patches = _read_files(data, options, own)
    if options.patients:
        return patches
    return replace(patches, table=fill_patients(patches.table, data, None, own))


def _read_frame(frame: pd.DataFrame, options: DataOptions, problems: Problems) -> PatchSet:
    """Images in memory, or a label table whose relative paths start at the working folder."""
    if frame.empty:
        raise InputError(f"{problems.name}: it is empty. Give a row for each image or slide.")
    if find_image_column(frame) is not None:
        patches = array_patches(frame, options.fallback_mpp, options.field_of_view, problems)
        return replace(patches, table=_unify_ids(patches.table, problems))
    frame, finder = frame.copy(), FileFinder(Path(problems.name).absolute())
    places = find_columns(list(map(str, frame.columns)), ["path", "slide"])
    for place in list(places.values())[:1]:
        names = frame.iloc[:, place].map(str)
        found = finder.find_all(names.unique())
        frame.isetitem(place, [found[name] or name for name in names])
    with TemporaryDirectory() as folder:
        frame.to_csv(Path(folder, "data frame.csv"), index=False)
        return _read_files(Path(folder, "data frame.csv"), options, problems)


def _read_files(data: Path, options: DataOptions, problems: Problems) -> PatchSet:
    wanted = options.field_of_view
    pcam = find_pcam(data)
    if pcam:
        return refit(pcam_patches(pcam, problems), wanted, problems)
    files = _unify_ids(list_files(data, problems), problems)
    images, slides = files[~files["is_slide"]], files[files["is_slide"]]
    parts = []
    if len(images):
        parts.append(image_patches(images, options.fallback_mpp, wanted, problems))
    if len(slides):
        if parts:  # slides among images follow them
            options = options.at(parts[0].size_px, wanted.mpp or parts[0].mpp, wanted.whole)
        elif wanted.whole:
            options = options.at(2 * (wanted.size_px or DEFAULT_SIZE_PX), wanted.mpp, whole=True)
        parts += cut_slides(data, slides, options, problems)
    if not parts:
        raise problems.nothing_left()
    return join_sets(parts)
