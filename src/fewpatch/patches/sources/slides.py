"""Slides as patches: tissue tiles, annotated tiles, and the positions that a label table names."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.console import progress
from fewpatch.errors import InputError
from fewpatch.patches.bags import BAG_COLUMNS
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import COLUMNS, PatchSet, Rows, list_classes, split_rows
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.annotation_files import AnnotationFiles, match_annotations
from fewpatch.patches.sources.listed_places import Listed, choose_field_of_view, place_rows
from fewpatch.patches.sources.slide_places import (
    UNANNOTATED,
    centre_places,
    find_bag_places,
    find_places,
    read_clicks,
    thin_out,
)
from fewpatch.patches.sources.slide_reader import SlideReader
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.slides.feature_slides import open_with_features
from fewpatch.slides.slide import Slide
from fewpatch.slides.tiling import Grid, Ints, make_grid, reading_order, to_level0_px
from fewpatch.storage.files import repair_name
from fewpatch.threads import map_in_threads

MAX_CHECKED_TILES = 5000  # unlabelled tiles are tried on opening only up to this many in all: it reads each once more
_CHECK_BATCH = 64
_GLASS_RANGE = 8  # grey levels
_GLASS_LEVEL = 200  # the least green of bare glass


def cut_slides(data: Path, rows: pd.DataFrame, options: DataOptions, problems: Problems) -> list[PatchSet]:
    """The patches that rows of `list_files` name in `data`: one set, or none if no slide could be used.

    A row with a position gives that patch, and these keep their order. A row with none gives the slide's tiles.
    """
    annotation_files = _find_annotation_files(data, rows, options, problems)
    listed, opened = list[Listed](), []
    # All are opened first, so that a bad one is named before the long work.
    for (source, mpp, is_whole), own_rows in rows.groupby(["source", "mpp", rows["x"] < 0], sort=False, dropna=False):
        with problems.one_input():
            slide = open_listed_slide(source, mpp, options.fallback_mpp, own_rows["features"].iat[0])
            _check_same_origin(slide, listed[0][0] if listed else slide)
            listed.append((slide, own_rows if is_whole else place_rows(slide, own_rows)))
    outlined = options.tiles == "labelled" and bool(annotation_files.matched)
    size_px, at_mpp = choose_field_of_view(listed, options.field_of_view, outlined)
    for slide, own_rows in listed:
        with problems.one_input():
            opened.append((slide, lay_grid(slide, size_px, at_mpp), own_rows))
    names = _show_names([slide.path for slide, _, _ in opened])
    slides, tables, drawn, unchecked = [], [], [], MAX_CHECKED_TILES
    with progress("Cutting slides", len(opened)) as advance:
        for slide, grid, own_rows in opened:
            with problems.one_input(), slide:
                if rows.loc[own_rows.index[0], "x"] >= 0:
                    places = centre_places(slide, own_rows, grid.extent)
                    labels = read_clicks(slide, own_rows, grid.extent, data)
                else:
                    file = None if options.tiles == "tissue" else annotation_files.find(slide.path)
                    places, labels = _tile_whole_slide(slide, file, grid, size_px, own_rows, options, problems)
                table = _describe_places(slide, places, grid.extent, names[slide.path])
                check_all = len(table) <= unchecked
                unchecked -= len(table) if check_all else 0
                tables.append(table if slide.stored else _drop_unreadable(slide, table, size_px, check_all, problems))
                slides.append(slide)
                drawn.append(replace(labels, patch_count=int((tables[-1]["label"] != "").sum())))
            advance(1)
    if not slides:
        return []
    order = np.argsort(np.concatenate([table.index for table in tables]), kind="stable")
    return [replace(_make_set(slides, tables, size_px, at_mpp).take(order), drawn=tuple(drawn))]


def _check_same_origin(slide: Slide, first: Slide) -> None:
    if slide.stored and first.stored and slide.stored.file.origin != first.stored.file.origin:
        file, other = slide.stored.file, first.stored.file
        raise InputError(
            f"{file.path}: it has {file.origin}, but {other.path.name} has {other.origin}. "
            "Extract all slides' features in the same way."
        )


def patches_at(slide: Slide, x: npt.ArrayLike, y: npt.ArrayLike, size_px: int, at_mpp: float) -> PatchSet:
    """The patches with these top-left corners, in level-0 pixels. None of them has been read yet."""
    extent = lay_grid(slide, size_px, at_mpp).extent
    places = centre_places(slide, pd.DataFrame({"x": x, "y": y, "extent": extent}), extent)
    return _make_set([slide], [_describe_places(slide, places, extent, slide.path.name)], size_px, at_mpp)


def tiles_at(slide: Slide, x: Ints, y: Ints, size_px: int, at_mpp: float) -> PatchSet:
    """As `patches_at`, for a scan: tiles may reach past the slide's edge, and the table has no columns."""
    if slide.stored:
        return patches_at(slide, x, y, size_px, at_mpp)
    places = np.column_stack([np.zeros_like(x), x, y, np.full_like(x, to_level0_px(slide, size_px, at_mpp))])
    reader = SlideReader([slide], places, size_px, required=np.zeros(len(x), bool))
    return PatchSet(pd.DataFrame(index=range(len(x))), (), size_px, at_mpp, reader, str(slide.path))


def _find_annotation_files(data: Path, rows: pd.DataFrame, options: DataOptions, problems: Problems) -> AnnotationFiles:
    """The files of the slides that are named with no position. One that goes unused may outline any slide's lesion."""
    slides = [Path(source) for source in rows["source"][rows["x"] < 0].unique()]
    found = match_annotations(data, slides)
    unannotated = options.slides.unannotated
    if unannotated and found.unused:
        causes = " Also, ".join(found.describe_unused())
        raise InputError(f"{problems.name}: with --unannotated, outlined lesions would be {unannotated!r}: {causes}")
    for cause in found.describe_unused():
        problems.warn(cause)
    return found


def lay_grid(slide: Slide, size_px: int, at_mpp: float, stride_px: int | None = None) -> Grid:
    """As `make_grid`, but a slide that has no room for one tile is refused."""
    grid = make_grid(slide, size_px, at_mpp, stride_px)
    if min(slide.width, slide.height) < grid.extent and not slide.stored:
        raise InputError(
            f"{slide.path}: at {slide.width} by {slide.height} px it is smaller than one patch, which takes "
            f"{grid.extent} px of it. Leave it out, or train a model on smaller patches."
        )
    return grid


def _tile_whole_slide(
    slide: Slide,
    file: Path | None,
    grid: Grid,
    size_px: int,
    rows: pd.DataFrame,
    options: DataOptions,
    problems: Problems,
) -> tuple[pd.DataFrame, SlideLabels]:
    """The places of a slide that is named with no position. Its label is the slide's, unless it is of patches."""
    row = rows.iloc[0]
    if rows["label"].nunique() > 1:
        raise InputError(f"{problems.name}: {row['id']} has two labels and no x and y. Keep one, or give positions.")
    if len(set(rows["patient"]) - {""}) > 1:
        raise InputError(f"{problems.name}: {row['id']} is listed under two patients. Keep one.")
    whole = options.field_of_view.whole
    if row["label"] and options.labels_of != "patch" and not whole:
        column = BAG_COLUMNS["patient" if row.get("of_patient") else "slide"]
        places, labels = find_bag_places(slide, file, grid, options, problems)
        places[column] = np.where(places.pop("in_bag"), row["label"], "")
    else:
        if row["label"] and file:
            problems.warn(f"the annotations of {row['id']} overrule the table's label.")
        elif row["label"]:
            options = replace(options, slides=replace(options.slides, unannotated=row["label"]))
        places, labels = find_places(slide, file, grid, replace(options, tiles="all") if whole else options, problems)
    places = _sort_for_reading(slide, places, grid, size_px)
    if whole:
        places = thin_out(places, options.sampling_seed)
    return places.assign(slide=row["slide"], patient=row["patient"]).set_axis([row.name] * len(places)), labels


def _sort_for_reading(slide: Slide, places: pd.DataFrame, grid: Grid, size_px: int) -> pd.DataFrame:
    return places.iloc[reading_order(slide, places["x"].to_numpy(), places["y"].to_numpy(), grid.extent / size_px)]


def _show_names(paths: Sequence[Path]) -> dict[Path, str]:
    """What patch ids call each slide: its file's name, or its path from the common folder if any names are the same."""
    if len({path.name for path in paths}) == len(set(paths)):
        return {path: path.name for path in paths}
    root = os.path.commonpath([path.parent for path in paths])
    return {path: path.relative_to(root).as_posix() for path in paths}


def _describe_places(slide: Slide, places: pd.DataFrame, extent: int, name: str) -> pd.DataFrame:
    """The columns of a PatchSet for positions on one slide."""
    corners = [f"{x},{y}" for x, y in zip(places["x"].tolist(), places["y"].tolist(), strict=True)]
    content = slide.stored.file.key if slide.stored else slide.key
    table = places.assign(
        id=[repair_name(f"{name}@{corner}") for corner in corners],
        key=[f"{content}:{extent}:{corner}" for corner in corners],
        source=str(slide.path),
        extent=extent,
        slide_key=slide.key,
    )
    table = table.reindex(columns=[*COLUMNS, *table.columns.intersection(BAG_COLUMNS.values())], fill_value="")
    if not slide.stored:
        return table
    rows = slide.stored.locate(table[["x", "y"]].to_numpy() + extent / 2)
    return table.assign(feature_file=str(slide.stored.file.path), feature_key=content, feature_row=rows)


def _drop_unreadable(
    slide: Slide, table: pd.DataFrame, size_px: int, check_all: bool, problems: Problems
) -> pd.DataFrame:
    """Read the labelled patches, or all, and leave out the unreadable and the labelled ones that were not scanned."""
    labelled = (table["label"] != "").to_numpy()
    wanted = np.flatnonzero(labelled | check_all)
    trial = _make_set([slide], [table.iloc[wanted].assign(label="")], size_px, slide.mpp)
    unreadable, unscanned, textured, bright = np.zeros((4, len(table)), bool)

    def check(batch: Rows) -> None:
        pixels, valid = trial.read_checked(batch)
        rows = wanted[batch]
        unreadable[rows] = ~valid
        textured[rows] = np.ptp(pixels[:, ::4, ::4, 1], axis=(1, 2)) > _GLASS_RANGE
        bright[rows] = pixels[:, 0, 0, 1] >= _GLASS_LEVEL
        for row, patch in zip(rows[valid], pixels[valid], strict=True):
            unscanned[row] = labelled[row] and not textured[row] and (patch == slide.background).all()

    list(map_in_threads(check, split_rows(len(wanted), _CHECK_BATCH)))
    for lost, why in (unreadable, "cannot be read"), (unscanned, "are labelled but lie where nothing was scanned"):
        if lost.any():
            x, y = table[["x", "y"]].iloc[lost.argmax()]
            problems.add(f"{slide.path}: left out patches that {why}: {lost.sum():,}, the first at x = {x}, y = {y}.")
    implied = (table["region"] == UNANNOTATED).to_numpy()
    drawn, glass = labelled & ~implied, unscanned | (bright & ~textured)
    if implied.any() and drawn.any() and glass[drawn].all():
        raise InputError(
            f"{slide.path}: every outline lies on bare glass, so the tissue that they mean would be unannotated. "
            "Check that the annotations are this slide's, and whether they need --annotation-offset."
        )
    kept = ~(unreadable | unscanned)
    if (kept & labelled).any() and not textured[labelled].any():
        problems.add(
            f"{slide.path}: every labelled patch looks like bare glass. Check that the annotations are this slide's, "
            "and whether they need --annotation-offset."
        )
    return table[kept]


def _make_set(slides: list[Slide], tables: list[pd.DataFrame], size_px: int, at_mpp: float) -> PatchSet:
    table = pd.concat([part for part in tables if len(part)] or tables, ignore_index=True)
    owners = np.repeat(np.arange(len(slides)), [len(part) for part in tables])
    places = np.column_stack([owners, table[["x", "y", "extent"]].to_numpy(np.int64)])
    reader = SlideReader(slides, places, size_px, required=table["label"] != "")
    given = {str(slide.path): slide.mpp for slide in slides if not slide.states_mpp}
    name, origin = str(slides[0].path), slides[0].stored.file.origin if slides[0].stored else None
    return PatchSet(table, list_classes(table), size_px, at_mpp, reader, name, given_mpp=given, origin=origin)


def open_listed_slide(source: str, listed_mpp: float, fallback_mpp: float | None, features: str = "") -> Slide:
    """The slide of a row of `list_files`, closed until it is read. `listed_mpp`, unless NaN, overrides the file's."""
    is_listed = not math.isnan(listed_mpp)
    mpp = listed_mpp if is_listed else fallback_mpp
    if features:
        return open_with_features(Path(source), Path(features), mpp, override=is_listed)
    with Slide(source, mpp, override=is_listed) as slide:
        return slide


def reopen_slide(patches: PatchSet, source: str, fallback_mpp: float | None = None) -> Slide:
    """A slide at the resolution that it had when `patches` were cut from it, and with any feature file."""
    files = patches.table["feature_file"][patches.table["source"] == source] if patches.origin else ()
    return open_listed_slide(source, patches.given_mpp.get(source, math.nan), fallback_mpp, next(iter(files), ""))
