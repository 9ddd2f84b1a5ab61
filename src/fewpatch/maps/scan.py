"""Scanning one slide into its folder. This is the piece of work that is spread over devices and machines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewpatch.errors import InputError
from fewpatch.inference.classify import classify
from fewpatch.maps import overlays, picture, scan_files
from fewpatch.maps.heatmap import Heatmap
from fewpatch.maps.scan_files import Scan, ScannedSlide, ScanSettings
from fewpatch.model.model import Model, load_model
from fewpatch.patches.sources.slides import tile_slide
from fewpatch.slides.annotations.qupath import write_features
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import atomic, write_csv, write_json
from fewpatch.storage.outputs import output_folder, replacing


@dataclass(frozen=True, eq=False)
class ScanTask:
    """One slide, and the folder for its results."""

    slide: Slide
    identity: ScannedSlide
    folder: Path

    def find_finished(self, settings: ScanSettings) -> Scan | None:
        """The finished scan of these very pixels with these settings, if the folder holds one."""
        scan = scan_files.read_finished(self.folder)
        same = scan and (scan.slide.key, scan.grid.mpp, scan.method) == (self.slide.key, self.slide.mpp, settings)
        return scan if scan and same and scan.origin == self.slide.qupath_origin else None


@dataclass(eq=False)
class Scanner:
    """Scans slides with one model. Other processes are sent the model's path, if it has one, and not its weights."""

    model: Model | None
    model_path: Path | None
    settings: ScanSettings

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "model": None} if self.model_path else self.__dict__

    def __call__(self, task: ScanTask, device: str) -> None:
        names = *scan_files.RESULTS, scan_files.RECORD
        with output_folder(task.folder, scan_files.COMMAND, names), task.slide:
            scan = task.find_finished(self.settings)  # a task that is tried again may find that it did finish
            earlier = scan_files.read_scan(task.folder)
            if scan is None:
                of_other_pixels = earlier is not None and earlier.slide.key != task.slide.key
                with replacing(task.folder, names, keep_old=of_other_pixels) as staging:
                    self._scan(task, staging, device)

    def _scan(self, task: ScanTask, folder: Path, device: str) -> None:
        slide, settings = task.slide, self.settings
        grid, tiles = tile_slide(slide, settings.size_px, settings.mpp, settings.stride_px, settings.tissue)
        predictions = classify(self._load_model(), tiles, device, settings.precision)
        rows, columns = grid.tile_indices(tiles.table["x"], tiles.table["y"])
        del tiles
        order = np.lexsort((columns, rows))
        kept = order[predictions.valid[order]]
        probabilities, unfamiliar = predictions.probabilities[kept], predictions.unfamiliar[kept]
        heatmap = Heatmap(grid, settings.classes, rows[kept], columns[kept], probabilities, unfamiliar)
        write_results(folder, heatmap, slide, settings.notice)
        scan = Scan(
            slide=task.identity,
            method=settings,
            grid=grid,
            bounds=slide.bounds,
            qupath_origin=slide.qupath_origin,
            runtime=predictions.runtime,
            tiles=len(heatmap),
            unreadable_tiles=len(order) - len(kept),
            areas_mm2=tuple(heatmap.areas_mm2()),
            file_bytes={name: (folder / name).stat().st_size for name in scan_files.RESULTS},
        )
        write_json(folder / scan_files.RECORD, scan.model_dump(mode="json"))

    def _load_model(self) -> Model:
        if self.model is None:
            assert self.model_path
            model = load_model(self.model_path)
            if model.key() != self.settings.model:
                raise InputError(f"{self.model_path}: the model was replaced during the scan. Run the command again.")
            self.model = model
        return self.model


def write_results(folder: Path, heatmap: Heatmap, slide: Slide, notice: str | None) -> None:
    """Write every file of a slide's folder but its record."""
    write_csv(folder / scan_files.TILES, heatmap.table())
    write_features(folder / scan_files.TILE_SHAPES, overlays.tile_features(heatmap, slide.qupath_origin))
    write_features(folder / scan_files.REGIONS, overlays.region_features(heatmap, slide.qupath_origin))
    overlays.write_probability_map(folder / scan_files.PROBABILITY_MAP, heatmap)
    thumbnail = picture.make_thumbnail(slide, heatmap)
    with atomic(folder / scan_files.THUMBNAIL) as partial:
        thumbnail.save(partial, "JPEG", quality=85)
    picture.write_picture(folder / scan_files.PICTURE, heatmap, thumbnail, slide.bounds, notice)
