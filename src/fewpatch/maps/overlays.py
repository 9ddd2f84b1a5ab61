"""A slide's results as files for other viewers: QuPath's GeoJSON, and an OME-TIFF of probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tifffile
from PIL import Image

from fewpatch.maps.heatmap import Heatmap
from fewpatch.maps.outlines import count_corners
from fewpatch.maps.tissue_map import TissueMap, split_blocks, trace_groups
from fewpatch.slides.annotations import qupath
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.tokens import TokenGrid
from fewpatch.storage.files import atomic

UNFAMILIAR_CLASS = "Unfamiliar*"  # the * is QuPath's sign for what is no class of tissue
UNFAMILIAR_COLOUR = (128, 128, 128)

REGION_BLOCK_TOKENS = 2048
MAX_CORNERS = 700_000  # regions.geojson then stays under 30 MB
_TIFF_TILE_PX = 256

Groups = npt.NDArray[np.integer]


def tile_features(heatmap: Heatmap, colours: Sequence[Colour], frame: tuple[int, int]) -> Iterator[str]:
    """Each tile with its likeliest class, its probabilities, and `unfamiliar`. `frame` is QuPath's origin."""
    stride = heatmap.grid.stride
    x, y = np.add(heatmap.corners, (heatmap.grid.extent - stride) // 2)
    flags = {"unfamiliar": heatmap.unfamiliar}
    return qupath.format_tiles(
        x, y, stride, heatmap.probabilities, heatmap.classes, colours, measurements=flags, origin=frame
    )


def region_features(tissue_map: TissueMap, colours: Sequence[Colour], frame: tuple[int, int]) -> Iterator[str]:
    """An annotation for each class, and one over them for the unfamiliar tissue: many would slow QuPath.

    A large slide has a set for each block, which QuPath then need not draw when it is out of view.
    """
    classes = [*zip(tissue_map.classes, colours, strict=True), (UNFAMILIAR_CLASS, UNFAMILIAR_COLOUR)]
    grid, calls, unfamiliar = _coarsen(tissue_map.grid, tissue_map.calls, tissue_map.unfamiliar.view(np.int8) - 1)
    for window in split_blocks(grid.shape, REGION_BLOCK_TOKENS):
        shapes = dict(enumerate(trace_groups(grid, calls, window)))
        shapes |= dict(enumerate(trace_groups(grid, unfamiliar, window), len(tissue_map.classes)))
        for number, shape in shapes.items():
            if not shape.is_empty:
                name, colour = classes[number]
                area = {"area_mm2": round(shape.area * grid.mpp**2 / 1e6, 6)}
                yield qupath.format_area(
                    shape, label=name, colour=colour, measurements=area, predicted=True, origin=frame
                )


def _coarsen(grid: TokenGrid, calls: Groups, unfamiliar: Groups) -> tuple[TokenGrid, Groups, Groups]:
    """The layers as they are or, where QuPath could not draw that many corners, every second token, or third, …

    Sampling keeps each class's area, which a vote would take from the scattered ones.
    """
    step = 1
    while sum(count_corners(layer[::step, ::step]) for layer in (calls, unfamiliar)) > MAX_CORNERS:
        step += 1
    return replace(grid, step=grid.step * step), calls[::step, ::step], unfamiliar[::step, ::step]


def write_probability_map(path: Path, tissue_map: TissueMap) -> None:
    """A pixel for each token, and a channel for each class and for `unfamiliar`. 255 is 1; off tissue all are 0."""
    levels = [[Image.fromarray(channel) for channel in tissue_map.levels]]
    while len(levels) < 2 or max(levels[-1][0].size) > _TIFF_TILE_PX:
        levels.append([channel.reduce(2) for channel in levels[-1]])
    planes = len(levels[0])
    described: dict[str, Any] = {"axes": "CYX", "Channel": {"Name": [*tissue_map.classes, "unfamiliar"]}, "Plane": {}}
    for axis, start in zip("XY", tissue_map.grid.origin, strict=True):
        described |= {f"PhysicalSize{axis}": tissue_map.grid.step_um, f"PhysicalSize{axis}Unit": "µm"}
        described["Plane"] |= {
            f"Position{axis}": [start * tissue_map.grid.mpp] * planes,
            f"Position{axis}Unit": ["µm"] * planes,
        }
    with atomic(path) as partial, tifffile.TiffWriter(partial, ome=True) as tiff:
        for depth, channels in enumerate(levels):
            per_cm = 1e4 / (tissue_map.grid.step_um * 2**depth)
            tiff.write(
                np.stack([np.asarray(channel) for channel in channels]) if depth else tissue_map.levels,
                photometric="minisblack",
                tile=(_TIFF_TILE_PX, _TIFF_TILE_PX),
                compression="zlib",
                compressionargs={"level": 1},
                resolution=(per_cm, per_cm),
                resolutionunit="CENTIMETER",
                subifds=None if depth else len(levels) - 1,
                subfiletype=int(depth > 0),
                metadata=None if depth else described,
            )
