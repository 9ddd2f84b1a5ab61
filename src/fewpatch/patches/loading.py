"""The one way from DATA to a PatchSet."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fewpatch.errors import InputError
from fewpatch.patches.labels import drop_contradictions, unify_spelling
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import PatchSet, list_classes
from fewpatch.patches.patients import complete_groups, fill_patients, fill_slides
from fewpatch.patches.problems import Problems
from fewpatch.patches.readers import join_sets, refit
from fewpatch.patches.sources.images import image_patches
from fewpatch.patches.sources.listing import list_files
from fewpatch.patches.sources.pcam import find_pcam, pcam_patches
from fewpatch.patches.sources.slides import DEFAULT_MPP, DEFAULT_SIZE_PX, cut_slides
from fewpatch.storage.files import PathLike

Data = PathLike | PatchSet


def open_data(data: Data | Sequence[Data], options: DataOptions) -> PatchSet:
    """Read a folder, image, label table, PCam split or slide, or fit a PatchSet to another field of view.

    Several are read as one set, at the field of view of the first. A patch that two of them share counts once.
    """
    several = [data] if isinstance(data, str | os.PathLike | PatchSet) else list(data)
    if not several:
        raise InputError("No DATA was given. Name a folder, a label table or a slide.")
    problems = Problems(" + ".join(map(_name_data, several)), options.skip_bad, options.quiet)
    parts = [_open_one(several[0], options, problems)]
    options = options.at(parts[0].size_px, parts[0].mpp or options.field_of_view.mpp)
    parts += [_open_one(other, options, problems) for other in several[1:]]
    patches = join_sets(parts)
    table, classes = patches.table, patches.classes
    if not isinstance(data, PatchSet):
        table = drop_contradictions(table.assign(label=unify_spelling(table["label"], problems)), problems)
        if len(parts) > 1:
            table = table.drop_duplicates(["key", "label"])
        if table.empty:
            raise problems.nothing_left()
        table, classes = fill_slides(table), list_classes(table)
    if options.patients:
        table = fill_patients(table, None, options.patients, problems)
    table = complete_groups(table, problems)
    return replace(patches, table=table, classes=classes, name=problems.name, problems=tuple(problems.found))


def data_path(data: Data) -> Path:
    """The path that DATA was, or will be, read from."""
    return Path(data.name if isinstance(data, PatchSet) else data).expanduser()


def _name_data(data: Data) -> str:
    return data.name if isinstance(data, PatchSet) else str(data_path(data))


def _open_one(data: Data, options: DataOptions, problems: Problems) -> PatchSet:
    own = replace(problems, name=_name_data(data))  # it adds to the same list
    if isinstance(data, PatchSet):
        own.found += data.problems
        patches = refit(replace(data, mpp=data.mpp or options.fallback_mpp), options.field_of_view, own)
        return replace(patches, classes=data.classes)
    patches = _read_files(data_path(data), options, own)
    if options.patients:
        return patches
    return replace(patches, table=fill_patients(patches.table, data_path(data), None, own))


def _read_files(data: Path, options: DataOptions, problems: Problems) -> PatchSet:
    wanted = options.field_of_view
    pcam = find_pcam(data)
    if pcam:
        return refit(pcam_patches(pcam, problems), wanted, problems)
    files = list_files(data, problems)
    files = files.assign(**{name: unify_spelling(files[name], problems) for name in ("slide", "patient")})
    images, slides = files[~files["is_slide"]], files[files["is_slide"]]
    parts = []
    if len(images):
        parts.append(image_patches(images, options.fallback_mpp, wanted, problems))
    if len(slides):
        size_px = (wanted.size_px or DEFAULT_SIZE_PX) * (2 if wanted.whole else 1)
        at_mpp = wanted.mpp or options.fallback_mpp or min(slides["mpp"].mode(), default=DEFAULT_MPP)
        if parts:  # slides among images follow them
            size_px, at_mpp = parts[0].size_px, wanted.mpp or parts[0].mpp or at_mpp
        parts += cut_slides(data, slides, options.at(size_px, float(at_mpp), wanted.whole), problems)
    if not parts:
        raise problems.nothing_left()
    return join_sets(parts)
