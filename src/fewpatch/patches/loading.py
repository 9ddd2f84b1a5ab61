"""The one way from DATA to a PatchSet."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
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
from fewpatch.patches.sources.images import image_patches
from fewpatch.patches.sources.listing import list_files
from fewpatch.patches.sources.pcam import find_pcam, pcam_patches
from fewpatch.patches.sources.slides import cut_slides
from fewpatch.patches.tables.patients import fill_patients
from fewpatch.storage.files import PathLike

Data: TypeAlias = PathLike | PatchSet | pd.DataFrame | Images
_Source: TypeAlias = Path | PatchSet | pd.DataFrame
_SAME_PATCH = ["key", "label", *BAG_COLUMNS.values()]


def open_data(data: Data | Sequence[Data], options: DataOptions) -> PatchSet:
    """Read a folder, image, label table, PCam split, slide or images in memory, or fit a PatchSet anew.

    Several are read as one set, at the field of view of the first that has its own. A patch that two of them share
    counts once.
    """
    is_several = isinstance(data, Sequence) and not isinstance(data, str) and not is_images(data)
    several = list(map(_resolve, cast(Sequence[Data], data) if is_several else [data]))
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


def data_path(data: Data) -> Path:
    """The path that DATA was, or will be, read from. For DATA in memory, it is a name in the working folder."""
    return Path(_name_data(_resolve(data)))


def list_data(data: Data, options: DataOptions, problems: Problems) -> pd.DataFrame | None:
    """What `list_files` finds in DATA, or None for a PatchSet, images in memory or a PCam split."""
    source = _resolve(data)
    if isinstance(source, Path):
        is_pcam = not options.features and find_pcam(source)
        return None if is_pcam else list_files(source, problems, options.features)
    if isinstance(source, PatchSet) or find_image_column(source) is not None:
        return None
    if source.empty:
        raise InputError(f"{problems.name}: it is empty. Give a row for each image or slide.")
    return list_files(data_path(source), problems, options.features, source)


def has_features(data: Data | Sequence[Data], features: PathLike | None) -> bool:
    """Whether DATA's features will come from feature files, as those of a PatchSet may already."""
    return features is not None or (isinstance(data, PatchSet) and data.origin is not None)


def attach_labels(data: Data | Sequence[Data], labels: npt.ArrayLike | None) -> Data | Sequence[Data]:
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
        files = list_data(data, options, Problems(_name_data(data), options.skip_bad, quiet=True))
        if files is None or not files["is_slide"].all() or ("width" in files and files["width"].notna().any()):
            return at
    return 0


def _unify_ids(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    return table.assign(**{name: unify_spelling(table[name], problems) for name in ("slide", "patient")})


def _open_one(data: _Source, options: DataOptions, problems: Problems) -> PatchSet:
    own = replace(problems, name=_name_data(data))  # it adds to the same list
    if isinstance(data, PatchSet):
        if options.features and not data.origin:
            raise InputError(f"{data.name}: this PatchSet has no features. Give `features` to `load` too.")
        own.found += data.problems
        patches = refit(replace(data, mpp=data.mpp or options.fallback_mpp), options.field_of_view, own)
        given = data.given_mpp
        if options.fallback_mpp and not data.mpp:
            given = dict.fromkeys(data.table["source"], options.fallback_mpp)
        return replace(patches, classes=data.classes, given_mpp=given)
    files = list_data(data, options, own)
    if files is None:
        patches = _read_patches(data, options, own)
    else:
        patches = _read_files(data_path(data), _unify_ids(files, own), options, own)
    if options.patients or (files is None and isinstance(data, pd.DataFrame)):
        return patches
    return replace(patches, table=fill_patients(patches.table, data_path(data), None, own))


def _read_patches(data: Path | pd.DataFrame, options: DataOptions, problems: Problems) -> PatchSet:
    """DATA that is no list of files."""
    if options.features:
        raise InputError(f"{problems.name}: --features is for slides, and these are patches. Leave it out.")
    if isinstance(data, Path):
        return refit(pcam_patches(find_pcam(data) or data, problems), options.field_of_view, problems)
    patches = array_patches(data, options.fallback_mpp, options.field_of_view, problems)
    return replace(patches, table=_unify_ids(patches.table, problems))


def _read_files(data: Path, files: pd.DataFrame, options: DataOptions, problems: Problems) -> PatchSet:
    wanted = options.field_of_view
    if options.as_slides:
        files = files.assign(is_slide=True)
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
