"""What is drawn on one slide: the data's own annotations, and over them the user's strokes. All in level-0 pixels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import shapely

from fewpatch.maps.outlines import outlines
from fewpatch.patches.patchset import UNLABELLED, Mask, PatchSet, Rows
from fewpatch.patches.sources.slide_places import UNANNOTATED
from fewpatch.patches.sources.slides import lay_grid
from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.slides.annotations.regions import Annotations, Region
from fewpatch.slides.annotations.shapes import Geometry, keep_areas
from fewpatch.slides.annotations.tile_labels import label_tiles, place_patches
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.slides.slide import Slide

NOTHING = shapely.Polygon()
PRECISION_PX = 1 / 8  # exact in binary and short in text, so that a shape comes back from a file unchanged
_ARC_SEGMENTS = 4  # in a quarter of the brush's circle
_SMOOTHING = 1 / 32  # of the brush's width

_place_patches = lru_cache(4096)(place_patches)  # a stroke changes few of a slide's outlines


@dataclass(frozen=True, eq=False)
class Layer:
    """What one action did to a slide's shapes. Its `area` takes the place of what the user drew before.

    `target` is None for an eraser, which takes only `hides` out of the data's own shapes. Labels of whole tiles are
    not `drawn`: they only cut the shapes of other classes.
    """

    area: Geometry
    target: int | None
    drawn: bool
    hides: Geometry = NOTHING


class Canvas:
    """One slide, whose tiles are the rows `span` of the pool. `given` has the target of each class name in the data.

    Here a Region's `label` is its class's target, as text, so that shapes outlast a renaming.
    """

    def __init__(self, slide: Slide, pool: PatchSet, span: slice, given: Mapping[str, int]) -> None:
        assert pool.mpp
        self.slide, self.span, self.grid = slide, span, lay_grid(slide, pool.size_px, pool.mpp)
        self._tiles = pool.table.iloc[span]
        self.centres = self._tiles[["x", "y"]].to_numpy() + self.grid.extent / 2
        self._sources = [labels for labels in pool.drawn if labels.slide.key == slide.key]
        self._given = {fold_class(name): str(target) for name, target in given.items()}

    @cached_property
    def own(self) -> list[Region]:
        """The data's outlines, lines and clicks, and as one more outline the tissue that `--unannotated` labels."""
        shapes = [shape for labels in self._sources for shape in (*labels.shapes, *self._outline_rest(labels))]
        return [replace(shape, label=self._given[fold_class(shape.label)]) for shape in shapes]

    def _outline_rest(self, labels: SlideLabels) -> Iterator[Region]:
        if labels.unannotated and fold_class(labels.unannotated) in self._given:
            tiles, grid = np.full(self.grid.shape, -1), self.grid
            tiles[grid.find_nearest(self._tiles["x"].to_numpy(), self._tiles["y"].to_numpy())] = 0
            tissue = shapely.transform(outlines(tiles)[0], lambda xy: xy * grid.stride + grid.origin)
            drawn = [*(region.geometry for region in labels.annotations.regions), *labels.annotations.undecided]
            yield Region(UNANNOTATED, labels.unannotated, keep_areas(tissue - shapely.union_all(drawn)))

    def find_outlined_rows(self) -> Mask:
        """Which of the slide's rows have their own label from a shape, and not as a whole tile."""
        return np.asarray(self._tiles["region"].isin({shape.id for shape in self.own}))

    @cached_property
    def own_tree(self) -> shapely.STRtree:
        """The geometries of `own`."""
        return shapely.STRtree([shape.geometry for shape in self.own])

    def trace_stroke(self, path: npt.ArrayLike, width_um: float) -> Geometry:
        """The part of the slide that a round brush covers along a path of (x, y) points."""
        points, width = np.asarray(path, np.float64), width_um / self.slide.mpp
        line = shapely.linestrings(np.vstack([points, points[-1]])).simplify(_SMOOTHING * width)
        frame = shapely.box(0, 0, self.slide.width, self.slide.height)
        return round_shape(keep_areas(line.buffer(width / 2, _ARC_SEGMENTS) & frame))

    def find_rows(self, area: Geometry) -> Rows:
        """The pool's rows whose centres lie in an area."""
        left, top, right, bottom = area.bounds
        x, y = self.centres.T
        near = np.flatnonzero((x >= left) & (x <= right) & (y >= top) & (y <= bottom))
        shapely.prepare(area)
        return np.asarray(self.span.start + near[shapely.intersects_xy(area, x[near], y[near])])

    def outline_rows(self, rows: Rows) -> npt.NDArray[np.object_]:
        """The squares of these rows of the pool."""
        centres, reach = self.centres[rows - self.span.start], self.grid.extent / 2
        return np.asarray(shapely.box(*(centres - reach).T, *(centres + reach).T))

    def find_nearest_rows(self, corners: npt.NDArray[Any]) -> Rows:
        """The pool's row nearest to each patch with such a top-left corner, or -1 if none overlaps it."""
        extent = self.grid.extent
        distances, rows = self._centre_tree.query(corners + extent / 2, p=np.inf)
        return np.where(distances < extent, self.span.start + rows, -1)

    @cached_property
    def _centre_tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.centres, balanced_tree=False)


@dataclass(frozen=True, eq=False)
class Drawing:
    """A slide after these `layers`, oldest first, whose classes have these `heirs`. No two of its outlines overlap."""

    canvas: Canvas
    layers: tuple[Layer, ...]
    heirs: tuple[int, ...]

    def _inherit(self, target: int | None) -> int:
        return UNLABELLED if target is None else self.heirs[target]

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree([layer.area for layer in self.layers])

    @cached_property
    def _visible(self) -> list[tuple[int, Geometry]]:
        """The index of each layer that adds a label, and what later ones have left of it."""
        visible = []
        for index, layer in enumerate(self.layers):
            if layer.target is None or not (layer.drawn or self.canvas.own):
                continue
            target = self._inherit(layer.target)
            later = [self.layers[other] for other in self._tree.query(layer.area, "intersects") if other > index]
            cuts = [other.area for other in later if other.target is None or self._inherit(other.target) != target]
            visible.append((index, keep_areas(layer.area - shapely.union_all(cuts)) if cuts else layer.area))
        return visible

    @cached_property
    def strokes(self) -> list[Region]:
        """What the user has painted. Strokes of one class that touch are one outline."""
        by_class: dict[int, list[Geometry]] = {}
        for index, area in self._visible:
            target = self._inherit(self.layers[index].target)
            if self.layers[index].drawn and target != UNLABELLED:
                by_class.setdefault(target, []).append(area)
        return [
            Region(f"stroke {target}.{number}", str(target), piece)
            for target, areas in by_class.items()
            for number, piece in enumerate(shapely.get_parts(round_shape(shapely.union_all(areas))))
            if piece.area
        ]

    @cached_property
    def own(self) -> list[Region]:
        """What is left of the data's own shapes. A line or a click is cut like an outline."""
        cuts: list[list[Geometry]] = [[] for _ in self.canvas.own]
        targets = [self.heirs[int(shape.label)] for shape in self.canvas.own]
        covers = [(self.layers[index], area) for index, area in self._visible]
        for layer, area in [*covers, *((layer, layer.hides) for layer in self.layers)]:
            for shape in self.canvas.own_tree.query(area, "intersects"):
                if layer.drawn or self._inherit(layer.target) != targets[shape]:
                    cuts[shape].append(area)
        left = []
        for shape, target, areas in zip(self.canvas.own, targets, cuts, strict=True):
            rest = shape.geometry - shapely.union_all(areas) if areas else shape.geometry
            rest = keep_areas(rest) if shape.geometry.area else rest
            if target != UNLABELLED and not rest.is_empty:
                left.append(replace(shape, label=str(target), geometry=rest))
        return left

    @property
    def shapes(self) -> list[Region]:
        """The data's own, then the user's."""
        return [*self.own, *self.strokes]

    @cached_property
    def painted(self) -> pd.DataFrame:
        """The `row` of the pool nearest to each patch that `train` would take from the strokes, and its `target`."""
        canvas, slide = self.canvas, self.canvas.slide
        drawn = Annotations(slide.path, tuple(self.strokes))
        patches, _ = label_tiles(drawn, canvas.grid, slide.width, slide.height, slide.stored, _place_patches)
        rows = canvas.find_nearest_rows(patches[["x", "y"]].to_numpy(np.int64))
        patches = patches.assign(row=rows, target=patches["label"].astype(np.int64))
        return patches[rows >= 0].drop_duplicates("row")


def round_shape(geometry: Geometry) -> Geometry:
    """The valid shape with its points at multiples of PRECISION_PX."""
    return shapely.set_precision(shapely.set_precision(geometry, PRECISION_PX), 0)
