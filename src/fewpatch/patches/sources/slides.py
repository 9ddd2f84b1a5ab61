"""Slides as patches: tissue tiles, annotated patches, and the positions that a label sheet names."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd

from fewpatch.console import progress
from fewpatch.errors import InputError
from fewpatch.patches.patchset import COLUMNS, PatchSet
from fewpatch.patches.sources.slide_reader import SlideReader, check_unreadable, unreadable_rows
from fewpatch.slides.annotations.regions import find_annotations, read_annotations
from fewpatch.slides.annotations.tile_labels import find_untouched, label_tiles
from fewpatch.slides.readers.pyramid import UnreadableRegion
from fewpatch.slides.slide import READ_THREADS, Slide
from fewpatch.slides.tiling import Grid, make_grid, patch_extent, reading_order
from fewpatch.slides.tissue import TissueRule, find_tissue

__all__ = ["SlideOptions", "patches_at", "slide_patches", "tile_slide", "unreadable_rows"]

DEFAULT_MPP, DEFAULT_SIZE_PX = 0.5, 160
MAX_CHECKED_TILES = 5000  # unlabelled tiles are tried at load only up to this many in all: it reads each once more

_CHECK_BATCH = 64
_GLASS_RANGE = 8  # grey levels


@dataclass(frozen=True)
class SlideOptions:
    """How slides become patches.

    - `unannotated`: the label of tissue outside every annotation, also on slides with no annotation file.
    - `annotation_offset`: level-0 (x, y) added to annotations, in place of the slide's bounds for QuPath's and of
      nothing for XML.
    - `tissue`: "keep-ink" keeps blue and green; "everything" takes every cell.
    - `max_per_class`: the most labelled patches taken from one slide for one class, drawn with `seed`. None takes all.
    """

    unannotated: str | None = None
    annotation_offset: tuple[float, float] | None = None
    tissue: TissueRule = "detect"
    max_per_class: int | None = 2000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.tissue not in get_args(TissueRule):
            raise InputError(f"--tissue {self.tissue!r} is unknown. Use {', '.join(get_args(TissueRule))}.")
        if self.max_per_class is not None and self.max_per_class < 1:
            raise InputError(f"The most patches for a slide and class is {self.max_per_class}. Give 1 or more.")


_DEFAULTS = SlideOptions()


def tile_slide(
    slide: Slide, *, size_px: int, at_mpp: float, stride_px: int | None = None, options: SlideOptions = _DEFAULTS
) -> tuple[Grid, PatchSet]:
    """Every tissue tile, in an order that decodes each stored tile about once. InputError if there is none.

    Annotations play no part, so they cannot leak into a heatmap. After reading, see `unreadable_rows`.
    """
    grid = make_grid(slide, size_px, at_mpp, stride_px)
    places = _tissue_places(slide, grid, options)
    _require_tissue(slide, places)
    table = _described(slide, _in_reading_order(slide, places, grid, size_px), grid.extent, slide.path.name)
    return grid, _patch_set([slide], [table], size_px, at_mpp)


def slide_patches(
    paths: Sequence[Path],
    *,
    mpp: float | None = None,
    size_px: int | None = None,
    at_mpp: float | None = None,
    tiles: Literal["labelled", "all"] = "labelled",
    skip_bad: bool = False,
    options: SlideOptions = _DEFAULTS,
) -> PatchSet:
    """The annotated patches of these slides, and with tiles="all" every other tissue tile too.

    All that was left out is told in `problems`. With `skip_bad`, a slide that cannot be used counts in `failed`.
    """
    size_px, at_mpp = size_px or DEFAULT_SIZE_PX, at_mpp or mpp or DEFAULT_MPP
    problems: list[str] = []
    errors: list[InputError] = []
    slides, tables, unchecked = [], [], MAX_CHECKED_TILES

    def set_aside(error: InputError) -> None:
        if not skip_bad:
            raise error
        errors.append(error)

    opened = []
    for path in paths:  # all are opened first, so that a bad one is named before the long work
        try:
            with Slide(path, mpp) as slide:
                opened.append((slide, make_grid(slide, size_px, at_mpp)))
        except InputError as error:
            set_aside(error)
    names = _shown_names([slide for slide, _ in opened])
    with progress("Cutting slides", len(opened)) as advance:
        for (slide, grid), name in zip(opened, names, strict=True):
            try:
                with slide:
                    places = _in_reading_order(slide, _places(slide, grid, tiles, options, problems), grid, size_px)
                    table = _described(slide, places, grid.extent, name)
                    check_all = len(table) <= unchecked
                    unchecked -= len(table) * check_all
                    tables.append(_readable(slide, table, size_px, check_all, problems))
                slides.append(slide)
            except InputError as error:
                set_aside(error)
            advance(1)
    if not slides:
        raise InputError("\n".join(map(str, errors)) or "No slide was given. Name a slide or a folder of slides.")
    patches = _patch_set(slides, tables, size_px, at_mpp)
    return replace(patches, problems=(*map(str, errors), *problems), failed=len(errors))


def patches_at(
    table: pd.DataFrame, *, mpp: float | None = None, size_px: int | None = None, at_mpp: float | None = None
) -> PatchSet:
    """The patches at a table's `source`, `x` and `y` (top-left, level-0 pixels), in its order.

    Where `extent` gives another side than the patch needs, the patch keeps the centre. `label`, `slide`, `patient`
    and `region` are kept if present. Rows that cannot be read are left out, and told in `problems`.
    """
    size_px, at_mpp = size_px or DEFAULT_SIZE_PX, at_mpp or mpp or DEFAULT_MPP
    problems: list[str] = []
    slides, tables = [], []
    groups = list(table.reset_index(drop=True).groupby(table["source"].map(str).to_numpy(), sort=False))
    for source, _ in groups:
        with Slide(source, mpp) as slide:
            slides.append(slide)
    for slide, name, (_, rows) in zip(slides, _shown_names(slides), groups, strict=True):
        extent = patch_extent(slide, size_px, at_mpp)
        _require_room(slide, extent)
        given = pd.to_numeric(rows["extent"], errors="coerce") if "extent" in rows else pd.Series(-1, rows.index)
        given = given.where(given > 0, extent)
        places = rows.filter(["label", "slide", "patient", "region"]).fillna("")
        for axis, side in ("x", slide.width), ("y", slide.height):
            centre = pd.to_numeric(rows[axis], errors="coerce") + given / 2
            if (off := ~centre.between(given / 2, side)).any():
                raise InputError(
                    f"{slide.path}: {axis} = {rows[axis][off].iloc[0]} is not on this slide of {slide.width} by "
                    f"{slide.height} px. Give each patch's top-left corner in level-0 pixels."
                )
            places[axis] = (centre - extent / 2).round().clip(0, side - extent).astype(np.int64)
        with slide:
            described = _described(slide, places, extent, name)
            tables.append(_readable(slide, described, size_px, len(table) <= MAX_CHECKED_TILES, problems))
    patches = _patch_set(slides, tables, size_px, at_mpp)
    order = np.argsort(np.concatenate([part.index for part in tables]))
    return replace(patches.take(order), problems=tuple(problems))


def _places(slide: Slide, grid: Grid, tiles: str, options: SlideOptions, problems: list[str]) -> pd.DataFrame:
    """One slide's x, y, label and region."""
    _require_room(slide, grid.extent)
    file = find_annotations(slide.path)
    annotations = read_annotations(file, slide, options.annotation_offset) if file else None
    parts = []
    if annotations is not None:
        labelled, notes = label_tiles(annotations, grid, slide.width, slide.height)
        problems += [f"{file}: {note}" for note in (*annotations.notes(), *notes)]
        parts.append(labelled)
        if options.unannotated and annotations.skipped["outside"] and not annotations.regions:
            raise InputError(
                f"{file}: every region lies beyond the slide, so all its tissue would be {options.unannotated!r}. "
                "Check that the file is this slide's, or give --annotation-offset X Y."
            )
        if options.unannotated and annotations.skipped["malformed"]:
            raise InputError(
                f"{file}: some objects cannot be read, so the tissue in them would be {options.unannotated!r}. "
                "Draw or export them again, or leave out --unannotated."
            )
    elif options.unannotated:
        problems.append(f"{slide.path}: has no annotation file, so all its tissue is {options.unannotated!r}.")
    elif tiles == "labelled":
        problems.append(
            f"{slide.path}: gave no labels. Put {slide.name}.geojson or {slide.name}.xml beside it, or give "
            "--unannotated CLASS if all its tissue is of one class."
        )
    if tiles == "all" or options.unannotated:
        tissue = _tissue_places(slide, grid, options)
        if options.unannotated:
            clear = find_untouched(annotations, tissue, grid.extent) if annotations else np.ones(len(tissue), bool)
            tissue.loc[clear, ["label", "region"]] = options.unannotated.strip(), "unannotated"
        parts.append(tissue)
        _require_tissue(slide, *parts)
    places = pd.concat(parts, ignore_index=True).drop_duplicates(["x", "y"]) if parts else _unlabelled([], [])
    return places if tiles == "all" else _capped(slide, places[places["label"] != ""], options, problems)


def _unlabelled(x: object, y: object) -> pd.DataFrame:
    return pd.DataFrame({"x": np.asarray(x, np.int64), "y": np.asarray(y, np.int64), "label": "", "region": ""})


def _tissue_places(slide: Slide, grid: Grid, options: SlideOptions) -> pd.DataFrame:
    _require_room(slide, grid.extent)
    return _unlabelled(*grid.positions(*np.nonzero(find_tissue(slide, options.tissue).tiles(grid))))


def _require_room(slide: Slide, extent: int) -> None:
    if min(slide.width, slide.height) < extent:
        raise InputError(
            f"{slide.path}: at {slide.width} by {slide.height} px it is smaller than one patch, which takes {extent} "
            "px of it. Leave it out, or train a model on smaller patches."
        )


def _require_tissue(slide: Slide, *places: pd.DataFrame) -> None:
    if not any(map(len, places)):
        raise InputError(
            f"{slide.path}: no tissue was found. Leave it out if it is blank; otherwise give --tissue keep-ink "
            "or --tissue everything."
        )


def _capped(slide: Slide, places: pd.DataFrame, options: SlideOptions, problems: list[str]) -> pd.DataFrame:
    """At most `max_per_class` of each class. Regions take turns, so a small one keeps all that it has."""
    if options.max_per_class is None:
        return places
    shuffled = places.iloc[np.random.default_rng(options.seed).permutation(len(places))]
    in_turns = shuffled.iloc[np.argsort(shuffled.groupby(["label", "region"]).cumcount().to_numpy(), kind="stable")]
    kept = in_turns.groupby("label").head(options.max_per_class)
    if len(kept) < len(places):
        problems.append(
            f"{slide.path}: took {len(kept):,} of {len(places):,} labelled patches, "
            f"at most {options.max_per_class:,} of a class, spread over its regions."
        )
    return kept


def _in_reading_order(slide: Slide, places: pd.DataFrame, grid: Grid, size_px: int) -> pd.DataFrame:
    return places.iloc[reading_order(slide, places["x"].to_numpy(), places["y"].to_numpy(), grid.extent / size_px)]


def _shown_names(slides: Sequence[Slide]) -> list[str]:
    """File names, or paths from the common folder where two names are the same."""
    names = [slide.path.name for slide in slides]
    if len(set(names)) == len(names):
        return names
    root = os.path.commonpath([slide.path.parent for slide in slides])
    return [slide.path.relative_to(root).as_posix() for slide in slides]


def _described(slide: Slide, places: pd.DataFrame, extent: int, name: str) -> pd.DataFrame:
    """The columns of a PatchSet for positions on one slide."""
    corners = [f"{x},{y}" for x, y in zip(places["x"].tolist(), places["y"].tolist(), strict=True)]
    table = places.assign(
        id=[f"{name}@{corner}" for corner in corners],
        key=[f"{slide.key}:{extent}:{corner}" for corner in corners],
        source=str(slide.path),
        extent=extent,
        slide_key=slide.key,
    )
    table = table.reindex(columns=list(COLUMNS), fill_value="")
    return table.assign(slide=table["slide"].where(table["slide"] != "", slide.name))


def _readable(slide: Slide, table: pd.DataFrame, size_px: int, check_all: bool, problems: list[str]) -> pd.DataFrame:
    """Read the labelled patches, or all, and leave out the unreadable and the labelled ones that were not scanned."""
    places, labelled = table[["x", "y", "extent"]].to_numpy(), (table["label"] != "").to_numpy()
    unreadable, unscanned, textured = np.zeros((3, len(table)), bool)

    def check(rows: Sequence[int]) -> None:
        for row in rows:
            x, y, extent = places[row]
            try:
                pixels = slide.read(x, y, extent, extent, size_px, size_px)
                is_flat = labelled[row] and tuple(pixels[0, 0]) == slide.background and (pixels == pixels[0, 0]).all()
                unscanned[row] = is_flat
                textured[row] = np.ptp(pixels[::4, ::4, 1]) > _GLASS_RANGE
            except UnreadableRegion:
                unreadable[row] = True
                check_unreadable(slide, int(unreadable.sum()), len(wanted))

    wanted = np.flatnonzero(labelled | check_all).tolist()
    with ThreadPoolExecutor(READ_THREADS) as pool:
        list(pool.map(check, (wanted[i : i + _CHECK_BATCH] for i in range(0, len(wanted), _CHECK_BATCH))))
    for lost, why in (unreadable, "cannot be read"), (unscanned, "are labelled but lie where nothing was scanned"):
        if lost.any():
            x, y, _ = places[lost.argmax()]
            problems.append(
                f"{slide.path}: left out patches that {why}: {lost.sum():,}, the first at x = {x}, y = {y}."
            )
    kept = ~(unreadable | unscanned)
    if (kept & labelled).any() and not textured[labelled].any():
        problems.append(
            f"{slide.path}: every labelled patch looks like bare glass. Check that the annotations are this slide's, "
            "and whether they need --annotation-offset."
        )
    return table[kept]


def _patch_set(slides: list[Slide], tables: list[pd.DataFrame], size_px: int, at_mpp: float) -> PatchSet:
    table = pd.concat([part for part in tables if len(part)] or tables, ignore_index=True)
    owners = np.repeat(np.arange(len(slides)), [len(part) for part in tables])
    places = np.column_stack([owners, table[["x", "y", "extent"]].to_numpy(np.int64)])
    reader = SlideReader(slides, places, size_px, (table["label"] != "").to_numpy())
    name = slides[0].path if len(slides) == 1 else slides[0].path.parent
    return PatchSet(table, tuple(sorted(set(table["label"].unique()) - {""})), size_px, at_mpp, reader, str(name))
