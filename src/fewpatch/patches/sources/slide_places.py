"""Where on one slide the patches lie: tables of `x` and `y` (top-left, level-0 pixels), `label` and `region`."""

from pathlib import Path

import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely

from fewpatch.errors import InputError
from fewpatch.patches.options import DataOptions
from fewpatch.patches.problems import Problems
from fewpatch.slides.annotations.regions import Annotations, Region, read_annotations
from fewpatch.slides.annotations.tile_labels import label_tiles
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.slides.annotations.unannotated import check_outlined, find_untouched
from fewpatch.slides.slide import Slide
from fewpatch.slides.tiling import Grid
from fewpatch.slides.tissue import NoTissue, TissueRule, find_tissue

MAX_WHOLE_TILES_PER_SLIDE = 2000
UNANNOTATED = "unannotated"  # the `region` of tiles that --unannotated labels


def find_places(
    slide: Slide, file: Path | None, grid: Grid, options: DataOptions, problems: Problems
) -> tuple[pd.DataFrame, SlideLabels]:
    """The tiles that the annotation `file` labels and, if the options ask for all, the rest; and its shapes."""
    unannotated, labelled_only = options.slides.unannotated, options.tiles == "labelled"
    annotations = _open_annotations(slide, file, options, problems)
    places = _list_places([], [])
    if annotations is not None:
        places, notes = label_tiles(annotations, grid, slide.width, slide.height, slide.stored)
        for note in (*annotations.notes(), *notes):
            problems.add(f"{annotations.path}: {note}")
    if unannotated or not labelled_only:
        tissue = find_tissue_places(slide, grid, options.slides.tissue, required=places.empty)
        if unannotated:
            clear = find_untouched(annotations, tissue, grid.extent) if annotations else np.ones(len(tissue), bool)
            tissue.loc[clear, ["label", "region"]] = unannotated.strip(), UNANNOTATED
        places = pd.concat([places, tissue], ignore_index=True).drop_duplicates(["x", "y"])
    if labelled_only:
        places = _cap_classes(slide, places[places["label"] != ""], options, problems)
    drawn = annotations or Annotations(slide.path)
    return places, SlideLabels(slide, drawn, grid.extent, unannotated and unannotated.strip())


def find_bag_places(
    slide: Slide, file: Path | None, grid: Grid, options: DataOptions, problems: Problems
) -> tuple[pd.DataFrame, SlideLabels]:
    """As `find_places`, for a slide that is labelled as a whole. The tiles `in_bag` are a fair sample of its tissue."""
    places, labels = _list_places([], []), SlideLabels(slide, Annotations(slide.path), grid.extent)
    if file:
        places, labels = find_places(slide, file, grid, options, problems)
    tissue, most = find_tissue_places(slide, grid, options.slides.tissue)[["x", "y"]], options.slides.max_per_class
    centres = tissue.to_numpy() + grid.extent / 2
    tissue = tissue[~shapely.contains_xy(shapely.union_all(labels.annotations.ignored), centres)]
    if tissue.empty:
        raise InputError(f"{slide.path}: no tissue was found outside its Ignore* regions. Leave the slide out.")
    if options.tiles == "labelled" and most and len(tissue) > most:
        tissue = tissue.sample(most, random_state=options.sampling_seed)
    places = places.merge(tissue, "outer", ["x", "y"], indicator="in_bag").fillna({"label": "", "region": ""})
    return places.assign(in_bag=places["in_bag"] != "left_only"), labels


def _open_annotations(slide: Slide, file: Path | None, options: DataOptions, problems: Problems) -> Annotations | None:
    unannotated = options.slides.unannotated
    if file is None:
        if unannotated:
            problems.add(f"{slide.path}: has no annotation file, so all its tissue is {unannotated!r}.")
        elif options.tiles == "labelled":
            problems.add(
                f"{slide.path}: gave no labels. Put {slide.name}.geojson or {slide.name}.xml beside it, or give "
                "--unannotated CLASS if all its tissue is of one class."
            )
        return None
    if slide.stored:
        slide.stored.require_positions()
    annotations = read_annotations(file, slide, options.slides.annotation_offset)
    if unannotated:
        check_outlined(annotations, unannotated.strip())
    return annotations


def find_tissue_places(slide: Slide, grid: Grid, rule: TissueRule, required: bool = True) -> pd.DataFrame:
    """The tiles that hold tissue, unlabelled. If they are `required`, a slide that has none is refused."""
    if slide.stored:
        return _list_places(*slide.stored.corners.T)
    places = _list_places(*grid.positions(*np.nonzero(find_tissue(slide, rule).tiles(grid))))
    if required and places.empty:
        raise NoTissue(slide.path)
    return places


def centre_places(slide: Slide, rows: pd.DataFrame, extent: int) -> pd.DataFrame:
    """Squares of side `extent` with the same centres as those of `place_rows`. A row with no `extent` has this one.

    On a slide with stored tiles, they are the tiles that hold those centres.
    """
    places = rows.filter(["label", "slide", "patient", "region"])
    given = rows["extent"].where(rows["extent"] > 0, extent).mask(rows.get("is_point", pd.Series(False, rows.index)), 0)
    if slide.stored:
        centres = rows[["x", "y"]].add(given / 2, axis=0).to_numpy()
        places[["x", "y"]] = slide.stored.corners[slide.stored.require_tiles(centres)]
        return places
    for axis, side in ("x", slide.width), ("y", slide.height):
        centre = rows[axis] + given / 2
        beyond = ~centre.between(0, side)
        if beyond.any():
            raise InputError(
                f"{slide.path}: the patch at {axis} = {rows[axis][beyond].iloc[0]:.0f} px is not on this slide of "
                f"{slide.width} by {slide.height} px. Check the positions' unit, and that they are this slide's."
            )
        places[axis] = (centre - extent / 2).round().clip(0, side - extent).astype(np.int64)
    return places


def thin_out(places: pd.DataFrame, seed: int) -> pd.DataFrame:
    """At most MAX_WHOLE_TILES_PER_SLIDE, for pre-training: one drawn from each equal stretch of the rows."""
    edges = np.linspace(0, len(places), min(len(places), MAX_WHOLE_TILES_PER_SLIDE) + 1).round().astype(np.int64)
    return places.iloc[np.random.default_rng(seed).integers(edges[:-1], edges[1:])]


def _list_places(x: npt.ArrayLike, y: npt.ArrayLike) -> pd.DataFrame:
    return pd.DataFrame({"x": np.asarray(x, np.int64), "y": np.asarray(y, np.int64), "label": "", "region": ""})


def _cap_classes(slide: Slide, places: pd.DataFrame, options: DataOptions, problems: Problems) -> pd.DataFrame:
    """At most `max_per_class` of each class. Regions take turns, so a small one keeps all that it has."""
    most = options.slides.max_per_class
    if most is None:
        return places
    shuffled = places.iloc[np.random.default_rng(options.sampling_seed).permutation(len(places))]
    in_turns = shuffled.iloc[np.argsort(shuffled.groupby(["label", "region"]).cumcount().to_numpy(), kind="stable")]
    kept = in_turns.groupby("label").head(most)
    if len(kept) < len(places):
        problems.add(
            f"{slide.path}: took {len(kept):,} of {len(places):,} labelled patches, "
            f"at most {most:,} of a class, spread over its regions."
        )
    return kept


def read_clicks(slide: Slide, rows: pd.DataFrame, extent: int, table_path: Path) -> SlideLabels:
    """The labelled rows of a table that give a point, as clicks."""
    points = rows[rows["is_point"] & (rows["label"] != "")]
    marks = tuple(Region(row.region, row.label, shapely.Point(row.x, row.y)) for row in points.itertuples())
    return SlideLabels(slide, Annotations(table_path, marks=marks), extent)
