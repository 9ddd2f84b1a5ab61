"""PatchCamelyon's HDF5 files: `…_x.h5` for pixels, `…_y.h5` for labels and `…_meta.csv` for slides."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.patchset import PatchSet, Read, Rows
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables.reading import read_cells

PCAM_MPP = 0.97  # scanned at 0.243 µm/px and reduced four times
PCAM_CLASSES = ("normal", "tumor")


def find_pcam(data: Path) -> Path | None:
    """The pixel file of the one split that DATA names, or None if DATA is something else."""
    if data.is_dir():
        splits = sorted(data.glob("[!.]*_x.h5")) or sorted(data.glob("[!.]*/camelyonpatch_*_x.h5"))
        if len(splits) > 1:
            names = listed(path.relative_to(data) for path in splits)
            raise InputError(f"{data} holds several PCam splits: {names}. Give one of those files.")
        data = next(iter(splits or sorted(data.glob("[!.]*_x.h5.gz"))), data)
    if not data.is_file():
        return None
    if data.name.endswith(".h5.gz"):
        raise InputError(f"{data} is compressed. Unpack it and its _y file with gunzip, or use `fewpatch fetch pcam`.")
    return data if data.suffix.lower() in (".h5", ".hdf5") else None


def pcam_patches(path: Path, problems: Problems) -> PatchSet:
    """One split, with no keys yet: its pixels have not been read."""
    with _open_array(path, "x") as pixels:
        shape, dtype = pixels.shape, pixels.dtype
    if len(shape) != 4 or shape[1] != shape[2] or shape[3] != 3 or dtype != np.uint8 or not all(shape):
        raise InputError(
            f"{path}: x is {dtype} of shape {shape}, not square 8-bit RGB patches. Give PCam's _x.h5 file."
        )
    stem, count = path.stem.removesuffix("_x"), shape[0]
    table = pd.DataFrame({"id": [f"{path.name}#{index}" for index in range(count)]})
    table = table.assign(label="", slide="", patient="", region="", source=str(path.absolute()), key="", slide_key="")
    labels, meta = path.with_name(f"{stem}_y{path.suffix}"), path.with_name(f"{stem}_meta.csv")
    if labels.exists():
        with _open_array(labels, "y") as y:
            targets = y[()].ravel() if y.size == count else None
        if targets is None or not np.isin(targets, (0, 1)).all():
            raise InputError(f"{labels}: y is not {count:,} labels of 0 or 1. Use the file of the same split.")
        table["label"] = np.array(PCAM_CLASSES)[targets.astype(np.int64)]
    else:
        problems.warn(f"{labels.name} is not beside it, so nothing is labelled.")
    if meta.exists():
        slides = read_cells(meta, ["wsi"]).named["wsi"]
        if len(slides) != count:
            raise InputError(f"{meta}: {len(slides):,} rows for {count:,} patches. Use the file of the same split.")
        table["slide"] = slides.to_numpy()
    else:
        problems.warn(f"{meta.name} is not beside it, so slides are unknown and splits cannot keep them apart.")
    return PatchSet(table.assign(x=-1, y=-1, extent=-1), (), shape[1], PCAM_MPP, _Hdf5Reader(path.absolute()))


@contextmanager
def _open_array(path: Path, name: str) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            dataset = file.get(name)
            if not isinstance(dataset, h5py.Dataset):
                raise InputError(f"{path}: it holds no array named {name}. Give PCam's _x.h5 file, or --features.")
            yield dataset
    except OSError as error:
        raise InputError(f"{path}: cannot read this HDF5 file ({error}). Download it again.") from None


@dataclass(frozen=True)
class _Hdf5Reader:
    path: Path

    def __call__(self, rows: Rows) -> Read:
        # h5py wants increasing indices, and reads slices far faster than lists.
        wanted, places = np.unique(rows, return_inverse=True)
        starts = np.flatnonzero(np.diff(wanted, prepend=-2) != 1).tolist()
        with _open_array(self.path, "x") as pixels:
            out = np.empty((len(wanted), *pixels.shape[1:]), np.uint8)
            for start, stop in zip(starts, [*starts[1:], len(wanted)], strict=False):
                out[start:stop] = pixels[wanted[start] : wanted[start] + stop - start]
        return Read.whole(out[places])
