"""Scanning one slide into its folder. This is the piece of work that is spread over devices and machines."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fewpatch.errors import FewpatchError, InputError
from fewpatch.inference.classify import classify
from fewpatch.inference.runtime import Precision
from fewpatch.maps import overlays, picture, scan_files
from fewpatch.maps.heatmap import Heatmap
from fewpatch.maps.scan_files import Scan, ScannedSlide, ScanSettings
from fewpatch.model.model import Model, load_model
from fewpatch.patches.sources.slide_reader import unreadable_rows
from fewpatch.patches.sources.slides import SlideOptions, tile_slide
from fewpatch.slides.annotations.qupath import write_features
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import atomic, output_folder, write_csv, write_json


@dataclass(frozen=True, eq=False)
class ScanTask:
    slide: Slide
    identity: ScannedSlide
    folder: Path

    def done(self, method: ScanSettings) -> Scan | None:
        """The finished scan of these very pixels by this method, if the folder holds one."""
        scan = scan_files.finished(self.folder)
        same = scan and (scan.slide.key, scan.grid.mpp, scan.method) == (self.slide.key, self.slide.mpp, method)
        return scan if same else None


@dataclass(eq=False)
class Scanner:
    """Scans slides with one model. Other processes are sent the model's path, if it has one, and not its weights."""

    model: Model | None
    model_path: Path | None
    method: ScanSettings
    options: SlideOptions
    precision: Precision

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "model": None} if self.model_path else self.__dict__

    def __call__(self, job: ScanTask, device: str) -> Scan:
        with output_folder(job.folder, scan_files.COMMAND, (scan_files.RECORD, *scan_files.RESULTS)), job.slide:
            # A job that is retried may find that its first try did finish.
            return job.done(self.method) or self._scan(job, device)

    def _scan(self, job: ScanTask, device: str) -> Scan:
        slide, folder, method = job.slide, job.folder, self.method
        model = self.model or _opened(self.model_path, method.model)
        grid, tiles = tile_slide(
            slide, size_px=method.size_px, at_mpp=method.mpp, stride_px=method.stride_px, options=self.options
        )
        predictions = classify(model, tiles, device, self.precision)
        rows, columns = grid.tile_indices(tiles.table["x"], tiles.table["y"])
        unreadable = unreadable_rows(tiles)
        del tiles
        order = np.lexsort((columns, rows))
        kept = order[~np.isin(order, unreadable)]
        heatmap = Heatmap(
            grid,
            model.classes,
            rows[kept],
            columns[kept],
            predictions.probabilities[kept],
            predictions.unfamiliar[kept],
        )
        write_results(folder, heatmap, slide, method.notice)
        scan = Scan(
            slide=job.identity,
            method=method,
            grid=grid,
            bounds=slide.bounds,
            runtime=predictions.runtime,
            tiles=len(heatmap),
            unreadable_tiles=len(unreadable),
            areas_mm2=tuple(heatmap.areas_mm2()),
            file_bytes=scan_files.file_bytes(folder),
        )
        write_json(folder / scan_files.RECORD, scan.model_dump(mode="json"))
        return scan


def write_results(folder: Path, heatmap: Heatmap, slide: Slide, notice: str | None) -> None:
    write_csv(folder / scan_files.TILES, heatmap.table())
    write_features(folder / scan_files.TILE_SHAPES, overlays.tile_features(heatmap, slide.bounds[:2]))
    write_features(folder / scan_files.REGIONS, overlays.region_features(heatmap, slide.bounds[:2]))
    overlays.write_probability_map(folder / scan_files.PROBABILITY_MAP, heatmap)
    thumbnail = picture.thumbnail(slide, heatmap)
    with atomic(folder / scan_files.THUMBNAIL) as partial:
        thumbnail.save(partial, "JPEG", quality=85)
    picture.write_picture(folder / scan_files.PICTURE, heatmap, thumbnail, slide.bounds, notice)


@lru_cache(maxsize=1)
def _opened(path: Path, key: str) -> Model:
    model = load_model(path)
    if model.key() != key:
        raise InputError(f"{path}: the model was replaced while slides were being scanned. Run the command again.")
    return model


def reason(path: Path, error: Exception) -> str:
    """Why a slide failed, in a message that names it."""
    message = str(error) if isinstance(error, FewpatchError) else f"{type(error).__name__}: {error}"
    return message if path.name in message else f"{path}: {message}"
