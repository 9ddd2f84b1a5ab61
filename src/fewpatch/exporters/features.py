"""The folder that `embed` writes: a feature file for each slide, and a table with an array for loose patches."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewpatch.inference.features import Extracted, Features
from fewpatch.model.encoder import Encoder
from fewpatch.patches.identity import fold_name
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.sources.slides import reopen_slide
from fewpatch.slides.feature_files import FEATURES_SUFFIX, MPP_AT_1X, read_written_key, write_feature_file
from fewpatch.slides.slide import slide_name
from fewpatch.storage.files import atomic, digest, fit_name, write_csv
from fewpatch.storage.outputs import replacing

PATCH_TABLE, PATCH_ARRAY = PATCH_FILES = "patches.csv", "patches.npy"


@dataclass(frozen=True, eq=False)
class SlideFile:
    """One slide's `rows` of the pool, and the `name` of their file. `key` is a digest of all that decides it."""

    name: str
    rows: Rows
    key: str

    def is_in(self, folder: Path) -> bool:
        """Whether the folder has this very file already."""
        return read_written_key(folder / self.name) == self.key


def plan_slide_files(pool: PatchSet, encoder: Encoder) -> list[SlideFile]:
    """A file for each slide. Namesakes lie in subfolders that are named as their own, and so are found again."""
    by_source = pool.table.reset_index(drop=True).query("slide_key != ''").groupby("source")
    paths, files = [Path(source) for source in by_source.groups], []
    counts = Counter(fold_name(slide_name(path)) for path in paths)
    root = os.path.commonpath([path.parent for path in paths] or [Path()])
    encoder_key = encoder.key()
    for path, (_, table) in zip(paths, by_source, strict=True):
        name = fit_name(slide_name(path), FEATURES_SUFFIX)
        if counts[fold_name(slide_name(path))] > 1:
            name = path.with_name(fit_name(path.name, FEATURES_SUFFIX)).relative_to(root).as_posix()
        key = digest(encoder_key, pool.size_px, pool.mpp, table["key"].tolist())
        files.append(SlideFile(name, table.index.to_numpy(), key))
    return files


def write_slide_file(folder: Path, file: SlideFile, pool: PatchSet, encoder: Encoder, found: Extracted) -> None:
    """Write the readable tiles into a locked folder, with the attributes that TRIDENT gives them."""
    table = pool.table.iloc[file.rows[found.valid]]
    slide, extent = reopen_slide(pool, table["source"].iat[0]), int(table["extent"].iat[0])
    target = MPP_AT_1X / (pool.mpp or slide.mpp)
    stated = {
        "name": Path(file.name).stem,
        "encoder": f"{encoder.info.name} ({encoder.key()[:8]})",  # fine-tuning keeps the name
        "patch_size": pool.size_px,
        "patch_size_level0": extent,
        "target_magnification": target,
        "level0_magnification": target * extent / pool.size_px,
        "overlap": 0,
        "level0_width": slide.width,
        "level0_height": slide.height,
        "level0_mpp": slide.mpp,
        "fewpatch": file.key,
    }
    with replacing(folder, [file.name]) as staging:
        write_feature_file(staging / file.name, found.features[found.valid], table[["x", "y"]].to_numpy(), stated)


def write_patch_files(folder: Path, patches: PatchSet, features: Features) -> None:
    """Row i of the array belongs to row i of the table."""
    with replacing(folder, PATCH_FILES) as staging:
        with atomic(staging / PATCH_ARRAY) as partial:
            np.save(partial, features.astype(np.float32))
        table = patches.table[["id", "label", "slide", "patient"]].rename(columns={"id": "path"})
        write_csv(staging / PATCH_TABLE, table)
