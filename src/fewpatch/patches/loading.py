"""The one way from DATA to a PatchSet."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed, log
from fewpatch.errors import InputError
from fewpatch.patches import identity
from fewpatch.patches.field_of_view import FieldOfView, check_mpp
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.problems import Problems
from fewpatch.patches.readers import fitted, joined
from fewpatch.patches.sources.images import image_patches
from fewpatch.patches.sources.listing import list_files
from fewpatch.patches.sources.pcam import find_pcam, pcam_patches
from fewpatch.patches.sources.slides import DEFAULT_MPP, DEFAULT_SIZE_PX, SlideOptions, patches_at, slide_patches
from fewpatch.slides.annotations.regions import find_annotations
from fewpatch.storage.files import PathLike

Data = PathLike | PatchSet
Tiles = Literal["labelled", "all"]

MAX_WHOLE_TILES_PER_SLIDE = 2000

_DEFAULTS = SlideOptions()


def load(
    data: Data,
    *,
    mpp: float | None = None,
    size_px: int | None = None,
    at_mpp: float | None = None,
    tiles: Tiles = "labelled",
    skip_bad: bool = False,
    whole: bool = False,
    patients: PathLike | None = None,
    slide_options: SlideOptions = _DEFAULTS,
    quiet: bool = False,
) -> PatchSet:
    """Read a folder, image, label sheet, PCam split or slide, or fit a PatchSet to another field.

    - `mpp`: the µm/px of files that state none.
    - `size_px`, `at_mpp`: the field wanted. None keeps the commonest size and resolution of the patches. The result's
      `mpp` is None if no patch's is known, whatever was wanted.
    - `tiles`: on slides, the annotated patches only, or every tissue tile.
    - `skip_bad`: leave out unreadable or too small inputs and count them in `failed`, instead of raising InputError.
    - `whole`: for pre-training. Images are kept whole, or cut into squares of one side; `size_px` is the least side.
    - `patients`: a sheet of `slide` and `patient`. By default, the patients.csv in a folder or beside a slide.
    - `quiet`: only keep the problems in the result, and do not log them.
    """
    check_mpp(mpp)
    field = FieldOfView(size_px, at_mpp, whole)
    path = None if isinstance(data, PatchSet) else Path(data).expanduser()
    sheet = identity.patients_sheet(path, patients)
    patient_of = identity.read_patients(sheet) if sheet else {}
    if isinstance(data, PatchSet):
        problems = Problems(data.name, skip_bad, list(data.problems), data.failed, quiet)
        patches = fitted(replace(data, mpp=data.mpp or mpp), field, problems)
        table, classes = patches.table, data.classes
    else:
        problems = Problems(str(path), skip_bad, quiet=quiet)
        patches = _read(Path(problems.name), mpp, field, tiles, slide_options, problems)
        table = patches.table.assign(label=identity.unify_spelling(patches.table["label"], problems))
        table = identity.drop_contradictions(table, problems)
        classes = tuple(sorted(set(table["label"].unique()) - {""}))
        if table.empty:
            raise problems.nothing_left()
    if sheet:
        table = identity.with_patients(table, patient_of, sheet, problems, required=bool(patients))
    table = identity.complete_groups(table, problems)
    return replace(
        patches,
        table=table,
        classes=classes,
        name=problems.name,
        problems=tuple(problems.messages),
        failed=problems.failed,
    )


def find_slides(data: Data) -> list[Path]:
    """The slides that DATA names, each once; none if DATA is patches. A sheet of positions on slides is patches."""
    if isinstance(data, PatchSet) or find_pcam(path := Path(data).expanduser()):
        return []
    problems = Problems(str(path), skip_bad=True, quiet=True)
    files = list_files(path, problems)
    if files.empty or not (files["is_slide"] & (files["x"] < 0)).all():
        return []
    for message in problems.messages:  # for patches, `load` says these
        log.warning(message)
    return [Path(source) for source in files["source"].unique()]


def _read(
    data: Path, mpp: float | None, field: FieldOfView, tiles: Tiles, options: SlideOptions, problems: Problems
) -> PatchSet:
    if pcam := find_pcam(data):
        return fitted(pcam_patches(pcam, problems), field, problems)
    files = list_files(data, problems)
    files = files.assign(**{name: identity.unify_spelling(files[name], problems) for name in ("slide", "patient")})
    parts = []
    if len(images := files[~files["is_slide"]]):
        parts.append(image_patches(images, mpp, field, problems))
    if len(slides := files[files["is_slide"]]):
        size_px = parts[0].size_px if parts else (field.size_px or DEFAULT_SIZE_PX) * (2 if field.whole else 1)
        at_mpp = field.mpp or (parts[0].mpp if parts else None) or mpp or min(slides["mpp"].mode(), default=DEFAULT_MPP)
        cut = FieldOfView(size_px, float(at_mpp), field.whole)
        for stated, rows in slides.groupby(slides["mpp"].fillna(mpp or 0), sort=False):
            for part in (
                *_at_positions(rows[rows["x"] >= 0], stated or None, cut, problems),
                *_on_slides(rows[rows["x"] < 0], stated or None, cut, tiles, options, problems),
            ):
                problems.adopt(part.problems, part.failed)
                parts.append(part)
    if not parts:
        raise problems.nothing_left()
    return joined(parts)


def _at_positions(rows: pd.DataFrame, mpp: float | None, field: FieldOfView, problems: Problems) -> Iterator[PatchSet]:
    """The patches at a sheet's positions."""
    if rows.empty:
        return
    try:
        yield patches_at(rows, mpp=mpp, size_px=field.size_px, at_mpp=field.mpp)
    except InputError as error:
        if not problems.skip_bad:
            raise
        if rows["source"].nunique() == 1:
            problems.adopt([str(error)], 1)
            return
        for _, on_one in rows.groupby("source", sort=False):
            yield from _at_positions(on_one, mpp, field, problems)


def _on_slides(
    rows: pd.DataFrame, mpp: float | None, field: FieldOfView, tiles: Tiles, options: SlideOptions, problems: Problems
) -> Iterator[PatchSet]:
    """The patches of whole slides. A sheet's label covers all tissue of a slide that has no annotations."""
    rows = rows.drop_duplicates(["source", "label"])
    if len(twice := rows["id"][rows["source"].duplicated()]):
        raise InputError(
            f"{problems.name}: {twice.iloc[0]} has two labels and no x and y. Keep one, or give positions."
        )
    drawn = [bool(row.label and find_annotations(Path(row.source))) for row in rows.itertuples()]
    if len(names := rows["id"][np.array(drawn, bool)]):
        problems.warn(f"the annotations of {counted(len(names), 'slide')} overrule the sheet's label: {listed(names)}.")
    for label, alike in rows.groupby(rows["label"].mask(np.array(drawn, bool), ""), sort=False):
        try:
            patches = slide_patches(
                [Path(source) for source in alike["source"]],
                mpp=mpp,
                size_px=field.size_px,
                at_mpp=field.mpp,
                tiles="all" if field.whole else tiles,
                skip_bad=problems.skip_bad,
                options=replace(options, unannotated=label or options.unannotated),
            )
        except InputError as error:
            if not problems.skip_bad:
                raise
            problems.adopt(str(error).splitlines(), len(alike))
            continue
        if field.whole:
            patches = _thinned(patches, options.seed)
        table = patches.table
        for column in ("slide", "patient"):
            if len(given := alike[alike[column] != ""].set_index("source")[column]):
                table = table.assign(**{column: table["source"].map(given).fillna(table[column])})
        yield replace(patches, table=table)


def _thinned(patches: PatchSet, seed: int) -> PatchSet:
    """At most MAX_WHOLE_TILES_PER_SLIDE of each slide: one drawn from each equal stretch of its reading order."""
    keep = np.zeros(len(patches), bool)
    for rows in patches.table.groupby("source").indices.values():
        edges = np.linspace(0, len(rows), min(len(rows), MAX_WHOLE_TILES_PER_SLIDE) + 1).round().astype(np.int64)
        keep[rows[np.random.default_rng(seed).integers(edges[:-1], edges[1:])]] = True
    return patches.take(keep)
