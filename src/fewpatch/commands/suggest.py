"""`fewpatch suggest`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from fewpatch.errors import InputError
from fewpatch.inference.classify import from_features
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import ProjectionSettings, sample_rows
from fewpatch.model.model import Model, load_model
from fewpatch.patches.label_tables import make_label_table
from fewpatch.patches.loading import Data, load
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.patches.sources.slide_reader import unreadable_rows
from fewpatch.patches.sources.slides import SlideOptions
from fewpatch.patches.tables import read_table
from fewpatch.reports import contact_sheet
from fewpatch.retrieval.active_learning import MAX_PICKS, pick_patches
from fewpatch.retrieval.pool import encoder_of, field_of, learn_pool_projection
from fewpatch.slides.annotations.qupath import format_area, write_features
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import PathLike, atomic, output_folder, write_csv

POOL_PATCHES = 10_000


@dataclass(frozen=True, eq=False)
class Suggested:
    """`table` is the sheet as written: any earlier labels, then the `count` new rows, the most useful first."""

    table: pd.DataFrame
    count: int
    sheet: Path
    contact_sheet: Path
    qupath: Path | None
    failed: int

    def summary(self) -> str:
        lines = [
            f"Wrote {self.sheet}: {self.count} patches to label. {self.contact_sheet} shows them by line number.",
            f"Fill in the label column, then: fewpatch train {self.sheet} -o MODEL",
        ]
        if self.qupath:
            lines.append(
                f"Or import the boxes in {self.qupath} into QuPath, classify them, and export beside each slide."
            )
        return "\n".join(lines)


def suggest(
    data: Data,
    out: PathLike,
    *,
    n: int = 96,
    model: PathLike | Model | None = None,
    labels: PathLike | None = None,
    pool: int = POOL_PATCHES,
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    seed: int = 0,
    device: str = "auto",
) -> Suggested:
    """Write a label sheet of the `n` patches of `data` most worth labelling, with `label` left empty.

    Without a `model` they are a spread of typical patches; with one, the uncertain and the rare. Patches that the
    model was trained on, that annotations cover, or that the sheet `labels` has are not suggested again, and that
    sheet's rows are carried over. At most `pool` patches are considered.
    """
    sheet = Path(out)
    _check(data, sheet, n)
    known = None if model is None else load_model(model)
    patch_size, at_mpp = field_of(known, backbone, patch_size, at_mpp)
    pictures, boxes = sheet.with_suffix(".png"), sheet.with_name(f"{sheet.stem}-qupath")
    with output_folder(sheet.parent, "suggest", [sheet.name, pictures.name, boxes.name]):
        if sheet.exists() and (read_table(sheet, ["label"])["label"] != "").any():
            raise InputError(f"{sheet} already holds labels. Choose another -o, and add --labels {sheet} to keep them.")
        patches = load(
            data,
            mpp=mpp,
            size_px=patch_size,
            at_mpp=at_mpp,
            tiles="all",
            skip_bad=True,
            patients=patients,
            slide_options=slide_options,
        )
        earlier = patches.table.iloc[:0]
        if labels is not None:
            earlier = load(labels, mpp=mpp, size_px=patches.size_px, at_mpp=patches.mpp).labelled().table
        done = ((patches.table["region"] != "") | patches.table["key"].isin(earlier["key"])).to_numpy()
        if known:
            done = done | known.seen.overlap(patches.table)["pixels"].to_numpy()
        new = _choose(patches, done, max(pool, n), n, known, backbone, seed, device)
        table = make_label_table(pd.concat([earlier, new.table.assign(label="")]), sheet, mpp)
        captions = [str(line) for line in range(len(earlier) + 2, len(table) + 2)]
        with atomic(pictures) as partial:
            contact_sheet(new.read(np.arange(len(new))), captions).save(partial)
        on_slides = _write_boxes(new.table.assign(line=captions), boxes, mpp or patches.mpp)
        write_csv(sheet, table)
    return Suggested(table, len(new), sheet, pictures, boxes if on_slides else None, patches.failed)


def _check(data: Data, sheet: Path, count: int) -> None:
    if not 1 <= count <= MAX_PICKS:
        raise InputError(f"-n {count}: ask for 1 to {MAX_PICKS:,} patches at a time.")
    if sheet.suffix.lower() != ".csv":
        raise InputError(f"{sheet}: the sheet is a CSV file. Give -o a name that ends in .csv.")
    if not isinstance(data, PatchSet) and find_pcam(Path(data)):
        raise InputError(f"{data}: a sheet cannot name patches inside PCam's files. Give image files or slides.")


def _choose(
    patches: PatchSet,
    done: np.ndarray,
    pool: int,
    count: int,
    model: Model | None,
    backbone: str | None,
    seed: int,
    device: str,
) -> PatchSet:
    fresh = np.flatnonzero(~done & ~patches.table["key"].duplicated().to_numpy())
    if not len(fresh):
        raise InputError(f"{patches.name}: every patch is labelled already, or the model trained on it. Give more.")
    rows = np.union1d(*(some[sample_rows(patches.take(some), pool)] for some in (fresh, np.flatnonzero(done))))
    patches, encoder = patches.take(rows), encoder_of(model, backbone, patches.size_px)
    vectors = extract_features(encoder, patches, device)
    embeddings = learn_pool_projection(encoder, patches, ProjectionSettings(), device)[0](vectors)
    probabilities = from_features(model, vectors).probabilities if model else None
    return patches.take(
        pick_patches(
            embeddings, count, np.flatnonzero(done[rows]), probabilities, patches.groups, unreadable_rows(patches), seed
        )
    )


def _write_boxes(table: pd.DataFrame, folder: Path, mpp: float | None) -> bool:
    """One GeoJSON file of unclassified boxes for each slide. Returns whether there was any."""
    for old in folder.glob("*.suggested.geojson"):
        old.unlink()
    slides = table[table["x"] >= 0].groupby("source")
    stems = pd.Series([Path(source).stem for source in slides.groups], dtype=str)
    for (source, rows), stem, repeat in zip(slides, stems, stems.groupby(stems).cumcount(), strict=True):
        with Slide(Path(source), mpp) as slide:
            features = [
                format_area(
                    shapely.box(row.x, row.y, row.x + row.extent, row.y + row.extent),
                    name=f"line {row.line}",
                    origin=slide.bounds[:2],
                )
                for row in rows.itertuples()
            ]
        write_features(folder / f"{stem}{f'-{repeat + 1}' if repeat else ''}.suggested.geojson", features)
    return len(stems) > 0
