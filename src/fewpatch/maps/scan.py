"""Scanning one slide into its folder. This is the piece of work that is spread over devices and machines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewpatch.errors import InputError
from fewpatch.evaluation.methods import describe_model
from fewpatch.inference.model_data import require_mpp
from fewpatch.inference.runtime import Precision
from fewpatch.maps import overlays, picture, scan_files
from fewpatch.maps.heatmap import Heatmap
from fewpatch.maps.measure import Areas, measure_areas
from fewpatch.maps.scan_files import MeasuredRegion, Scan, ScannedSlide, ScanSettings
from fewpatch.maps.segment import Segmentation, lay_tokens, segment_slide
from fewpatch.maps.selection import Selection
from fewpatch.model.model import Model, load_model
from fewpatch.model.stored_features import StoredFeatures
from fewpatch.patches.options import SlideOptions
from fewpatch.slides.annotations.qupath import fold_class, write_features
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.slide import Slide
from fewpatch.slides.tissue import NoTissue
from fewpatch.storage.files import atomic, write_csv, write_json
from fewpatch.storage.outputs import output_folder, replacing


@dataclass(frozen=True, eq=False)
class ScanTask:
    """One slide, and the folder for its results."""

    slide: Slide
    identity: ScannedSlide
    folder: Path
    selection: Selection
    colours: tuple[Colour, ...]

    def find_finished(self, settings: ScanSettings) -> Scan | None:
        """The finished scan of these very pixels with these settings, if the folder holds one."""
        scan = scan_files.read_finished(self.folder)
        same = scan and (scan.slide.key, scan.grid.mpp, scan.method) == (self.slide.key, self.slide.mpp, settings)
        if not (scan and same and scan.map and scan.slide.features == self.identity.features):
            return None
        drawn_alike = (scan.origin, scan.colours) == (self.slide.qupath_origin, self.colours)
        return scan if drawn_alike and scan.selection == self.selection.key else None


@dataclass(eq=False)
class Scanner:
    """Scans slides with one model. Other processes are sent the model's path, if it has one, and not its weights."""

    model: Model | None
    model_path: Path | None
    settings: ScanSettings

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "model": None} if self.model_path else self.__dict__

    def __call__(self, task: ScanTask, device: str) -> None:
        names = *scan_files.RESULTS, scan_files.PROBABILITY_PICTURES, scan_files.RECORD
        with output_folder(task.folder, scan_files.COMMAND, names), task.slide:
            scan = task.find_finished(self.settings)  # a task that is tried again may find that it did finish
            earlier = scan_files.read_scan(task.folder)
            if scan is None:
                of_other_pixels = earlier is not None and earlier.slide.key != task.slide.key
                with replacing(task.folder, names, keep_old=of_other_pixels) as staging:
                    self._scan(task, staging, device)

    def _scan(self, task: ScanTask, folder: Path, device: str) -> None:
        slide, model = task.slide, self._load_model()
        wanted = task.selection.make_mask(lay_tokens(slide, model))
        try:
            found = segment_slide(model, slide, self.settings, device, wanted)
        except NoTissue:
            if wanted is None:
                raise
            where = "in the regions of --within" if task.selection.regions else "outside its Ignore* regions"
            raise InputError(
                f"{slide.path}: no tissue was found {where}. Check that the annotations line up with it."
            ) from None
        areas, regions = measure_areas(found.map, self.settings.tile_mm2), []
        for region in task.selection.regions:
            inside = measure_areas(found.map, self.settings.tile_mm2, *found.map.grid.select(region.geometry))
            regions.append(MeasuredRegion(region=region.id, name=region.name or "", areas=inside))
        write_results(folder, found, areas, model.colours, slide, self.settings.notice)
        scan = Scan(
            slide=task.identity,
            method=self.settings,
            grid=found.tiles.grid,
            bounds=slide.bounds,
            qupath_origin=slide.qupath_origin,
            runtime=found.runtime,
            tiles=len(found.tiles),
            unreadable_tiles=found.unreadable,
            areas_mm2=(*areas.class_mm2, areas.unfamiliar_mm2),
            file_bytes={name: (folder / name).stat().st_size for name in scan_files.RESULTS},
            map=found.map.grid,
            shares=areas.shares,
            colours=model.colours,
            selection=task.selection.key,
            regions=tuple(regions),
            evidence=_pool_tiles(model, found.tiles, task),
            model_methods=describe_model(model),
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


def _pool_tiles(model: Model, tiles: Heatmap, task: ScanTask) -> tuple[float, ...]:
    """The slide's evidence, from the tiles that are mostly selected. There is none without a slide head or a tile."""
    selected = task.selection.make_mask(tiles.squares)
    probabilities = (
        tiles.probabilities if selected is None else tiles.probabilities[selected[tiles.rows, tiles.columns]]
    )
    return tuple(model.slide_head.pool_tiles(probabilities)) if model.slide_head and len(probabilities) else ()


def write_results(
    folder: Path, found: Segmentation, areas: Areas, colours: Sequence[Colour], slide: Slide, notice: str | None
) -> None:
    """Write every file of a slide's folder but its record."""
    write_csv(folder / scan_files.TILES, found.tiles.table())
    write_features(folder / scan_files.TILE_SHAPES, overlays.tile_features(found.tiles, colours, slide.qupath_origin))
    write_features(folder / scan_files.REGIONS, overlays.region_features(found.map, colours, slide.qupath_origin))
    overlays.write_probability_map(folder / scan_files.PROBABILITY_MAP, found.map)
    thumbnail = picture.make_thumbnail(slide, found.map.grid)
    with atomic(folder / scan_files.THUMBNAIL) as partial:
        thumbnail.save(partial, "JPEG", quality=85)
    picture.write_picture(folder / scan_files.PICTURE, found.map, areas, colours, thumbnail, slide.bounds, notice)
    for number, name in enumerate(found.map.classes):
        spelt = re.sub(r"[^\w .-]", "_", name)[:50]
        path = folder / scan_files.PROBABILITY_PICTURES / f"{number + 1}-{spelt}.png"  # numbered, so that none is lost
        picture.write_probability_picture(path, found.map, number, colours[number], slide.bounds)


def settle_scan(
    model: Model,
    options: SlideOptions,
    precision: Precision,
    stride: int | None = None,
    notice: str | None = None,
    within: str | None = None,
) -> ScanSettings:
    """The settings of a scan with this model and these options."""
    if stride is not None and isinstance(model.encoder, StoredFeatures):
        raise InputError("With --features, the tiles are the files' own. Leave out --stride.")
    if stride is not None and not 1 <= stride <= model.size_px:
        raise InputError(f"--stride is {stride}. Give 1 to {model.size_px}, the model's patch size in pixels.")
    return ScanSettings(
        model=model.key(),
        classes=model.classes,
        size_px=model.size_px,
        mpp=require_mpp(model),
        stride_px=stride or model.size_px,
        tissue=options.tissue,
        precision=precision,
        notice=notice,
        within=within and fold_class(within),
        slide_head=model.slide_head,
    )
