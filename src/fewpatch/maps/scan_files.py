"""A slide's folder of results, and scan.json: the record, written last, that says it is finished and from what."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import tifffile
from pydantic import PositiveFloat, PositiveInt, ValidationError

from fewpatch.errors import InputError
from fewpatch.maps.heatmap import Heatmap, read_tiles
from fewpatch.maps.measure import Areas
from fewpatch.maps.tissue_map import TissueMap
from fewpatch.model.slide_head import SlideHead
from fewpatch.settings import Settings
from fewpatch.slides.colours import class_colours
from fewpatch.slides.readers.pyramid import Box, Colour
from fewpatch.slides.tiling import Grid
from fewpatch.slides.tissue import TissueRule
from fewpatch.slides.tokens import TokenGrid
from fewpatch.storage.files import read_record
from fewpatch.storage.formats import FileFormat

SCAN_FORMAT = FileFormat("scan", 2)
UNLIKE_TRAINING_SHARE = 0.2  # of a slide's tissue

COMMAND = "predict"
RECORD = "scan.json"
TILES, PICTURE, THUMBNAIL = "tiles.csv", "heatmap.png", "thumbnail.jpg"
TILE_SHAPES, REGIONS, PROBABILITY_MAP = "tiles.geojson", "regions.geojson", "probabilities.ome.tif"
RESULTS = TILES, PICTURE, THUMBNAIL, TILE_SHAPES, REGIONS, PROBABILITY_MAP
COHORT_TABLE, REPORT, PATCH_TABLE = "slides.csv", "report.html", "patches.csv"
PROBABILITY_PICTURES, PATIENT_TABLE, REGION_TABLE = "probabilities", "by-patient.csv", "by-region.csv"
COHORT_FILES = REPORT, PATIENT_TABLE, REGION_TABLE, COHORT_TABLE


class ScanSettings(Settings):
    """All that decides a scan's results, besides the slide. `model` is the model's key; lengths are its pixels."""

    model: str
    classes: tuple[str, ...]
    size_px: PositiveInt
    mpp: PositiveFloat
    stride_px: PositiveInt
    tissue: TissueRule
    precision: Literal["auto", "float32"]
    notice: str | None
    within: str | None = None
    slide_head: SlideHead | None = None

    @property
    def tile_mm2(self) -> float:
        """The area that shares are corrected by. A focal finding's head is not balanced, so no tissue is enough."""
        if self.slide_head and self.slide_head.normal is not None:
            return math.inf
        return (self.size_px * self.mpp / 1000) ** 2

    @property
    def digests_file(self) -> str:
        """The copy of the model's training digests that lies among scans of version 1."""
        return f".seen-{self.model}.npy"


class ScannedSlide(Settings):
    """Which slide a folder is about. `trained_on` is "slide" or "patient" if the model had labels from it, else ""."""

    file: str
    id: str
    key: str
    patient: str
    trained_on: str
    features: str = ""  # a digest of its feature file, if it was scanned from one


class MeasuredRegion(Settings):
    """One of the user's regions: its place in the annotation file, from 1, its own name, and what it holds."""

    region: str
    name: str
    areas: Areas


class Scan(Settings):
    """What scan.json holds. `areas_mm2` is in the order of the classes, with the unfamiliar area last.

    From version 2 that area is part of the classes', and there is a `map`. In version 1 it counts in no class.
    """

    version: int = SCAN_FORMAT.version
    slide: ScannedSlide
    method: ScanSettings
    grid: Grid
    bounds: Box
    qupath_origin: tuple[int, int] | None = None  # a scan of 0.1.0 has only its bounds
    map: TokenGrid | None = None
    shares: tuple[float, ...] = ()
    colours: tuple[Colour, ...] = ()
    selection: str = ""  # a digest of the user's regions
    regions: tuple[MeasuredRegion, ...] = ()
    evidence: tuple[float, ...] = ()  # for each class, as the method's slide head pooled it
    model_methods: str = ""  # how the model was made, for a methods paragraph
    runtime: str
    tiles: int
    unreadable_tiles: int
    areas_mm2: tuple[float, ...]
    file_bytes: dict[str, int]

    @property
    def areas(self) -> Areas:
        """A version 1 scan has no corrected shares, so there they are counted."""
        *class_mm2, unfamiliar_mm2 = self.areas_mm2
        shares = self.shares or tuple(area / (sum(class_mm2) or 1) for area in class_mm2)
        return Areas(class_mm2=tuple(class_mm2), unfamiliar_mm2=unfamiliar_mm2, shares=shares)

    @property
    def tissue_mm2(self) -> float:
        return self.areas.tissue_mm2 if self.map else sum(self.areas_mm2)

    @property
    def class_colours(self) -> Sequence[Colour]:
        return self.colours or class_colours(len(self.method.classes))

    @property
    def origin(self) -> tuple[int, int]:
        """The level-0 (x, y) from which the scan's GeoJSON is measured."""
        return self.qupath_origin or self.bounds[:2]

    @property
    def unfamiliar_share(self) -> float:
        return self.areas_mm2[-1] / self.tissue_mm2

    @property
    def unlike_training(self) -> bool:
        return self.unfamiliar_share > UNLIKE_TRAINING_SHARE


def read_heatmap(folder: Path, scan: Scan) -> Heatmap:
    """The heatmap of a finished scan."""
    try:
        return read_tiles(folder / TILES, scan.grid, scan.method.classes)
    except ValueError:
        raise InputError(f"{folder / TILES}: it is damaged. Delete it, and run `fewpatch predict` again.") from None


def read_map(folder: Path, scan: Scan) -> TissueMap:
    """The map of a finished scan that has one."""
    assert scan.map
    with suppress(OSError, RuntimeError, ValueError):
        levels = tifffile.imread(folder / PROBABILITY_MAP).reshape(len(scan.method.classes) + 1, *scan.map.shape)
        return TissueMap(scan.map, scan.method.classes, levels)
    raise InputError(f"{folder / PROBABILITY_MAP}: it is damaged. Delete it, and run `fewpatch predict` again.")


def read_scan(folder: Path) -> Scan | None:
    """The folder's record, if it has one that can be read."""
    values = read_record(folder / RECORD)
    SCAN_FORMAT.require_readable(folder / RECORD, values.get("version"))
    with suppress(ValidationError):
        return Scan.model_validate(values)
    return None


def read_scans(out: Path) -> dict[str, Scan]:
    """The records in an output folder, by the names of their folders."""
    scans = {record.parent.name: read_scan(record.parent) for record in sorted(out.glob(f"*/{RECORD}"))}
    return {name: scan for name, scan in scans.items() if scan}


def read_finished(folder: Path) -> Scan | None:
    """The folder's record, if every result that it lists is there and whole."""
    scan = read_scan(folder)
    return scan if scan and all(_is_whole(folder / name, size) for name, size in scan.file_bytes.items()) else None


def _is_whole(path: Path, size_bytes: int) -> bool:
    """A GeoJSON file of another size is whole if it still reads as JSON: someone has corrected it."""
    if not path.is_file():
        return False
    if path.stat().st_size == size_bytes:
        return True
    with suppress(ValueError):
        return path.suffix == ".geojson" and json.loads(path.read_bytes()) is not None
    return False
