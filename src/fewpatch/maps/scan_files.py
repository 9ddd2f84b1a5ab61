"""A slide's folder of results, and scan.json: the record, written last, that says it is finished and from what."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt

from fewpatch.errors import InputError
from fewpatch.maps.heatmap import Heatmap, read_tiles
from fewpatch.settings import Settings
from fewpatch.slides.readers.pyramid import Box
from fewpatch.slides.tiling import Grid

FORMAT_VERSION = 1
UNLIKE_TRAINING_SHARE = 0.2  # of a slide's tiles; on tissue like the training set's, about 1% are unfamiliar

COMMAND = "predict"
RECORD = "scan.json"
TILES, PICTURE, THUMBNAIL = "tiles.csv", "heatmap.png", "thumbnail.jpg"
TILE_SHAPES, REGIONS, PROBABILITY_MAP = "tiles.geojson", "regions.geojson", "probabilities.ome.tif"
RESULTS = TILES, PICTURE, THUMBNAIL, TILE_SHAPES, REGIONS, PROBABILITY_MAP
COHORT_TABLE, REPORT, PATCH_TABLE = "slides.csv", "report.html", "patches.csv"


class ScanSettings(Settings):
    """All that decides a scan's results, besides the slide. `model` is the model's key; lengths are its pixels."""

    model: str
    classes: tuple[str, ...]
    size_px: PositiveInt
    mpp: PositiveFloat
    stride_px: PositiveInt
    tissue: str
    precision: str
    notice: str | None

    @property
    def marks_file(self) -> str:
        """The output folder's copy of the model's `Seen` marks: `verdict` may be the first to hear of patients."""
        return f".seen-{self.model}.npy"


class ScannedSlide(Settings):
    """Which slide a folder is about. `trained_on` is "slide" or "patient" if the model had labels from it, else ""."""

    file: str
    id: str
    key: str
    patient: str
    trained_on: str


class Scan(Settings):
    """What scan.json holds. `areas_mm2` is in the order of the classes, with the unfamiliar area last."""

    version: int = FORMAT_VERSION
    slide: ScannedSlide
    method: ScanSettings
    grid: Grid
    bounds: Box
    runtime: str
    tiles: PositiveInt
    unreadable_tiles: int
    areas_mm2: tuple[float, ...]
    file_bytes: dict[str, int]

    @property
    def unfamiliar_share(self) -> float:
        return self.areas_mm2[-1] / sum(self.areas_mm2)

    @property
    def unlike_training(self) -> bool:
        return self.unfamiliar_share > UNLIKE_TRAINING_SHARE


def finished(folder: Path) -> Scan | None:
    """The folder's record, if it and every result that it lists are there and whole."""
    try:
        values = json.loads((folder / RECORD).read_bytes())
        if values["version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder / RECORD}: scan format {values['version']} is newer than this fewpatch reads "
                f"({FORMAT_VERSION}). Upgrade fewpatch."
            )
        scan = Scan.model_validate(values)
        return scan if scan.file_bytes == file_bytes(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def finished_below(out: Path) -> dict[str, Scan]:
    """The finished scans in an output folder, by the names of their folders."""
    records = sorted(out.glob(f"*/{RECORD}"))
    return {record.parent.name: scan for record in records if (scan := finished(record.parent))}


def file_bytes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in RESULTS}


def read_heatmap(folder: Path, scan: Scan) -> Heatmap:
    try:
        return read_tiles(folder / TILES, scan.grid, scan.method.classes)
    except ValueError:
        raise InputError(
            f"{folder / TILES}: the file is damaged. Delete it, and run `fewpatch predict` again."
        ) from None


def clear(folder: Path) -> None:
    """Remove a slide's results, the record first. Files that the user put in the folder stay, and so then does it."""
    for name in (RECORD, *RESULTS):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        if all(path.name.startswith((".fewpatch-", ".partial-")) for path in folder.iterdir()):
            for path in folder.iterdir():
                path.unlink()
            folder.rmdir()
