"""Selection: the part of a slide that the user's own regions ask to have mapped."""

from dataclasses import dataclass

import numpy as np
import shapely

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.patchset import Mask
from fewpatch.patches.sources.annotation_files import AnnotationFiles
from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.slides.annotations.regions import Region, read_annotations
from fewpatch.slides.annotations.shapes import Geometry, is_nested
from fewpatch.slides.slide import Slide
from fewpatch.slides.tokens import TokenGrid
from fewpatch.storage.files import digest


@dataclass(frozen=True, eq=False)
class Selection:
    """Inside the `regions`, or anywhere if there are none, but not in `ignored` areas, unless drawn inside one."""

    regions: tuple[Region, ...] = ()
    ignored: tuple[Geometry, ...] = ()

    @property
    def key(self) -> str:
        """A digest of the shapes, or "" for the whole slide."""
        shapes = [*(region.geometry for region in self.regions), *self.ignored]
        names = [(region.id, region.name) for region in self.regions]
        return digest(names, *shapely.to_wkb(shapes)) if shapes else ""

    def make_mask(self, grid: TokenGrid) -> Mask | None:
        """The tokens that are mostly selected, or None for the whole slide."""
        if not (self.regions or self.ignored):
            return None
        mask = np.full(grid.shape, not self.regions)
        wanted = [region.geometry for region in self.regions]
        islands = [area for area in wanted if any(is_nested(area, ignored) for ignored in self.ignored)]
        for areas, selects in (wanted, True), (self.ignored, False), (islands, True):
            for part in shapely.get_parts(shapely.union_all(areas)):
                window, inside = grid.select(part)
                mask[window][inside] = selects
        return mask


def read_selection(
    slide: Slide, files: AnnotationFiles, within: str | None, offset: tuple[float, float] | None
) -> Selection:
    """The `Ignore*` regions of a slide's annotation file and, if asked for, those of the class `within`."""
    file = files.find(slide.path)
    annotations = file and read_annotations(file, slide, offset)
    if not annotations:
        if within:
            raise InputError(f"{slide.path}: it has no annotation file, so no region of {within!r}. Draw one.")
        return Selection()
    drawn = (*annotations.regions, *annotations.frames)
    regions = tuple(region for region in drawn if within and fold_class(region.label) == fold_class(within))
    if within and not regions:
        classes = listed(sorted({repr(region.label) for region in drawn})) or "none"
        raise InputError(
            f"{slide.path}: {annotations.path.name} has no region of {within!r}. Its classes are {classes}."
        )
    return Selection(regions, annotations.ignored)
