"""SlideLabels: a slide's outlines, lines and clicks, as labels for the tokens that they cover."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import shapely

from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.slides.annotations.regions import Annotations, Region
from fewpatch.slides.annotations.shapes import Geometry, keep_areas
from fewpatch.slides.annotations.tile_labels import is_patch_box, settle_overlaps
from fewpatch.slides.slide import Slide
from fewpatch.slides.tiling import Ints
from fewpatch.slides.tokens import Shares, TokenGrid

_LINE_STEP = 0.25  # of a token, between the points that stand for a line
_INSET_PX = 1e-3  # an outline that runs along a token's border does not touch the token beyond


@dataclass(frozen=True, eq=False)
class SlideLabels:
    """What was drawn on a slide whose tiles have the side `extent`. `unannotated` is the class of all else, if any.

    `patch_count` is how many labelled patches the slide gave.
    """

    slide: Slide
    annotations: Annotations
    extent: int
    unannotated: str | None = None
    patch_count: int = 0

    @cached_property
    def shapes(self) -> list[Region]:
        """The outlines, less what other classes claim, then the clicks and lines.

        A box of exactly one tile is left out. It labels a patch as a whole, not each token in it.
        """
        regions = self.annotations.regions
        areas, _ = settle_overlaps(self.annotations, self.extent)
        settled = zip(regions, areas, strict=True)
        kept = [
            replace(old, geometry=area) for old, area in settled if area.area and not is_patch_box(old, self.extent)
        ]
        return [*kept, *self.annotations.marks]

    @cached_property
    def _tree(self) -> shapely.STRtree:
        """The shapes, then the other drawn areas, which are not unannotated either."""
        drawn = [*(region.geometry for region in self.annotations.regions), *self.annotations.undecided]
        return shapely.STRtree([*(shape.geometry for shape in self.shapes), *drawn])

    def within(self, tiles: pd.DataFrame) -> "SlideLabels":
        """What may be learned with these of the slide's labelled patches (`x`, `y`, `region`).

        If some were left out, for a budget or a test, that is only the parts of shapes within the patches they gave.
        """
        if len(tiles) >= self.patch_count:
            return self
        boxes = pd.Series(shapely.box(tiles["x"], tiles["y"], tiles["x"] + self.extent, tiles["y"] + self.extent))
        allowed = {region: shapely.union_all(own) for region, own in boxes.groupby(tiles["region"].to_numpy())}
        parts = [
            replace(shape, geometry=shape.geometry & allowed[shape.id]) for shape in self.shapes if shape.id in allowed
        ]
        marks = {mark.id for mark in self.annotations.marks}
        regions = tuple(replace(part, geometry=keep_areas(part.geometry)) for part in parts if part.id not in marks)
        drawn = replace(self.annotations, regions=regions, marks=tuple(part for part in parts if part.id in marks))
        return SlideLabels(self.slide, drawn, self.extent)

    def list_tiles(self) -> pd.DataFrame:
        """The `x`, `y`, `label` and `region` of each tile that a shape touches. Those at the edges move inwards."""
        tiles = TokenGrid(self.extent, self.slide.width, self.slide.height, self.slide.mpp)
        found = []
        for shape in self.shapes:
            rows, columns = self._find_touched(tiles, shape.geometry)
            if shape.geometry.area:
                window, shares = tiles.cover(shape.geometry)
                inner_rows, inner_columns = np.nonzero(shares)
                rows, columns = (
                    np.r_[rows, inner_rows + window[0].start],
                    np.r_[columns, inner_columns + window[1].start],
                )
            found += [(column, row, shape.label, shape.id) for row, column in {*zip(rows, columns, strict=True)}]
        last_x, last_y = self.slide.width - self.extent, self.slide.height - self.extent
        places = [(min(x * self.extent, last_x), min(y * self.extent, last_y), *rest) for x, y, *rest in sorted(found)]
        return pd.DataFrame(places, columns=["x", "y", "label", "region"])

    def cover(self, grid: TokenGrid, classes: Sequence[str], marks: bool = True) -> Shares:
        """The share of each token of the grid that each class has: (classes, rows, columns).

        With `marks`, a click or line takes the whole of its tokens, and so does an outline too small to be probed.
        """
        numbers = {fold_class(name): number for number, name in enumerate(classes)}
        shares, drawn = np.zeros((len(classes), *grid.shape), np.float32), np.zeros(grid.shape, np.float32)
        frame = shapely.box(*grid.origin, grid.origin[0] + grid.width, grid.origin[1] + grid.height)
        for index in np.sort(self._tree.query(frame, predicate="intersects")):
            geometry = self._tree.geometries[index]
            number = numbers.get(fold_class(self.shapes[index].label)) if index < len(self.shapes) else None
            if geometry.area and (number is not None or self.unannotated):
                window, covered = grid.cover(geometry)
                drawn[window] = np.maximum(drawn[window], covered)
                if number is not None:
                    shares[number][window] = np.minimum(shares[number][window] + covered, 1)
            is_thin = geometry.area < geometry.length * grid.step / 8 or not geometry.area
            if marks and is_thin and number is not None:
                part = (geometry & frame).buffer(-_INSET_PX) if geometry.area else geometry & frame
                rows, columns = self._find_touched(grid, part)
                shares[:, rows, columns], drawn[rows, columns] = np.eye(len(classes))[number][:, None], 1
        if self.unannotated and fold_class(self.unannotated) in numbers:
            shares[numbers[fold_class(self.unannotated)]] += (1 - np.maximum(drawn, shares.sum(0))).clip(min=0)
        return shares

    def _find_touched(self, grid: TokenGrid, geometry: Geometry) -> tuple[Ints, Ints]:
        """The rows and columns of the grid's tokens under points, lines, or the edges of areas."""
        points = shapely.get_coordinates(shapely.segmentize(geometry, _LINE_STEP * grid.step))
        points = points.clip(max=(self.slide.width - 1, self.slide.height - 1))
        places = ((points - grid.origin) // grid.step).astype(np.int64)
        columns, rows = places[((places >= 0) & (places < grid.shape[::-1])).all(1)].T
        return rows, columns
