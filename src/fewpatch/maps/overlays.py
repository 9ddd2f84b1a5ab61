"""A heatmap as files for other viewers: QuPath's GeoJSON, and an OME-TIFF of probabilities."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from fewpatch.maps.heatmap import Heatmap
from fewpatch.slides.annotations import qupath
from fewpatch.slides.colours import class_colours
from fewpatch.storage.files import atomic

UNFAMILIAR_CLASS = "Unfamiliar*"  # the * is QuPath's sign for what is no class of tissue
UNFAMILIAR_COLOUR = (128, 128, 128)

_TIFF_TILE_PX = 256


def tile_features(heatmap: Heatmap, frame: tuple[int, int]) -> Iterator[str]:
    """Each tile with its likeliest class, its probabilities, and `unfamiliar`. `frame` is the bounds' corner."""
    stride = heatmap.grid.stride
    x, y = heatmap.origin[0] + heatmap.columns * stride, heatmap.origin[1] + heatmap.rows * stride
    flags = {"unfamiliar": heatmap.unfamiliar}
    colours = class_colours(len(heatmap.classes))
    return qupath.format_tiles(
        x, y, stride, heatmap.probabilities, heatmap.classes, colours, measurements=flags, origin=frame
    )


def region_features(heatmap: Heatmap, frame: tuple[int, int]) -> Iterator[str]:
    """One annotation for each class that was called, and one for all unfamiliar tiles: many would slow QuPath."""
    names = *heatmap.classes, UNFAMILIAR_CLASS
    colours = *class_colours(len(heatmap.classes)), UNFAMILIAR_COLOUR
    shapes = heatmap.outlines(heatmap.calls)
    for shape, name, colour, area_mm2 in zip(shapes, names, colours, heatmap.areas_mm2(), strict=False):
        if area_mm2:
            yield qupath.format_area(
                shape,
                label=name,
                colour=colour,
                measurements={"area_mm2": round(area_mm2, 6)},
                predicted=True,
                origin=frame,
            )


def write_probability_map(path: Path, heatmap: Heatmap) -> None:
    """A pixel for each tile, and a channel for each class and for `unfamiliar`. 255 is 1; off tissue all are 0."""
    values = np.rint(np.column_stack([heatmap.probabilities, heatmap.unfamiliar]) * 255).astype(np.uint8)
    levels = [[Image.fromarray(heatmap.layer(channel, 0)) for channel in values.T]]
    while len(levels) < 2 or max(levels[-1][0].size) > _TIFF_TILE_PX:
        levels.append([channel.reduce(2) for channel in levels[-1]])
    planes = len(levels[0])
    described: dict[str, Any] = {"axes": "CYX", "Channel": {"Name": [*heatmap.classes, "unfamiliar"]}, "Plane": {}}
    for axis, start in zip("XY", heatmap.origin, strict=True):
        described |= {f"PhysicalSize{axis}": heatmap.step_um, f"PhysicalSize{axis}Unit": "µm"}
        described["Plane"] |= {
            f"Position{axis}": [start * heatmap.grid.mpp] * planes,
            f"Position{axis}Unit": ["µm"] * planes,
        }
    with atomic(path) as partial, tifffile.TiffWriter(partial, ome=True) as tiff:
        for depth, channels in enumerate(levels):
            per_cm = 1e4 / (heatmap.step_um * 2**depth)
            tiff.write(
                np.stack([np.asarray(channel) for channel in channels]),
                photometric="minisblack",
                tile=(_TIFF_TILE_PX, _TIFF_TILE_PX),
                compression="zlib",
                resolution=(per_cm, per_cm),
                resolutionunit="CENTIMETER",
                subifds=None if depth else len(levels) - 1,
                subfiletype=int(depth > 0),
                metadata=None if depth else described,
            )
