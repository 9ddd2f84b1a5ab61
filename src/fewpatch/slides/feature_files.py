"""Feature files: one HDF5 file for each slide, with a row for each tile, as TRIDENT, CLAM and STAMP write them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from fewpatch.errors import InputError
from fewpatch.settings import Settings
from fewpatch.storage.files import atomic, digest, sample_bytes

FEATURES_SUFFIX = ".h5"
MPP_AT_1X = 10  # as TRIDENT reckons: 20× is 0.5 µm/px
FLOAT16_MAX = 65504.0
_REDO = "Extract this slide's features again"


class FeatureOrigin(Settings):
    """Features can be compared only if all of this is equal. What a file does not state is ""."""

    tool: str
    encoder: str
    tiles: str
    width: int

    def __str__(self) -> str:
        encoder = f" of {self.encoder}" if self.encoder else ""
        tiles = f" on tiles of {self.tiles}" if self.tiles else ""
        return f"{self.width:,} features{encoder} from {self.tool}{tiles}"


@dataclass(frozen=True, eq=False)
class FeatureFile:
    """What a feature file says of its tiles. Their features stay on disk.

    Attributes:
        key: A digest of the content.
        coords: Each tile's top-left corner (x, y), in level-0 pixels unless `in_um`.
        side: A tile's side in the same unit, or None if the file does not say.
        size_px: The side at which the encoder was given a tile, or None.
        frame: The slide's width and height in level-0 pixels, or None.
        mpp: The slide's µm/px, or None. `nominal_mpp` is only what the tiles' size or magnification suggests.
    """

    path: Path
    key: str
    origin: FeatureOrigin
    coords: npt.NDArray[np.float64]
    in_um: bool = False
    side: float | None = None
    size_px: int | None = None
    frame: tuple[int, int] | None = None
    mpp: float | None = None
    nominal_mpp: float | None = None


def read_feature_file(path: Path) -> FeatureFile:
    """Read all but the features. InputError if the file is damaged, empty or of another kind."""
    with _open_file(path) as (file, features):
        coords = np.asarray(file["coords"], np.float64) if "coords" in file else np.zeros(0)
        if not features.shape[0]:
            raise InputError(f"{path}: it holds no tiles, as when no tissue was found. Leave this slide out.")
        if features.ndim != 2 or coords.shape != (len(features), 2) or features.dtype.kind != "f":
            raise InputError(
                f"{path}: it has {features.dtype} features of shape {features.shape} and coords of shape "
                f"{coords.shape}. Give the file that has a row of floats, and an x and y, for each tile."
            )
        if not (np.isfinite(coords) & (coords >= 0)).all():
            raise InputError(f"{path}: some coords are negative or not numbers. {_REDO}.")
        if "feats" in file:
            facts = _read_stamp(path, file.attrs, features.shape[1])
        else:
            facts = _read_trident({**file["coords"].attrs, **features.attrs}, features.shape[1])
    return FeatureFile(path, digest(*sample_bytes(path)), coords=coords, **facts)


def _read_stamp(path: Path, stated: Mapping[str, Any], width: int) -> dict[str, Any]:
    side_um = _read_number(stated, "tile_size_um" if "tile_size_um" in stated else "tile_size")
    if not side_um or ("tile_size_um" not in stated and _read_text(stated, "unit") != "um"):
        raise InputError(f"{path}: its coords have no unit, as in files of STAMP 1. {_REDO} with STAMP 2.")
    size_px = round(_read_number(stated, "tile_size_px") or 224)
    origin = FeatureOrigin(tool="STAMP", encoder=_read_text(stated, "extractor"), tiles=f"{side_um:g} µm", width=width)
    return {"origin": origin, "in_um": True, "side": side_um, "size_px": size_px, "nominal_mpp": side_um / size_px}


def _read_trident(stated: Mapping[str, Any], width: int) -> dict[str, Any]:
    """CLAM's files have the same arrays, and state nothing. Some of its forks keep the patches' size and level."""
    size_px, side = _read_number(stated, "patch_size"), _read_number(stated, "patch_size_level0")
    level0, target = (_read_number(stated, f"{name}_magnification") for name in ("level0", "target"))
    if not (size_px and side and level0 and target):
        origin = FeatureOrigin(tool="CLAM", encoder=_read_text(stated, "encoder"), tiles="", width=width)
        downsample = _read_number(stated, "downsample")
        return {"origin": origin, "side": side or (size_px and downsample and size_px * downsample)}
    tool = "fewpatch" if "fewpatch" in stated else "TRIDENT"
    tiles = f"{size_px:g} px at {target:.3g}×"
    frame = [round(_read_number(stated, f"level0_{name}") or 0) for name in ("width", "height")]
    return {
        "origin": FeatureOrigin(tool=tool, encoder=_read_text(stated, "encoder"), tiles=tiles, width=width),
        "side": side,
        "size_px": round(size_px),
        "frame": tuple(frame) if all(frame) else None,
        "mpp": _read_number(stated, "level0_mpp"),
        "nominal_mpp": MPP_AT_1X / level0,
    }


def _read_text(stated: Mapping[str, Any], name: str) -> str:
    """TRIDENT stores a missing value as "None"."""
    value = stated.get(name, "")
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return "" if text == "None" else text


def _read_number(stated: Mapping[str, Any], name: str) -> float | None:
    if not _read_text(stated, name):
        return None
    number = float(np.ravel(stated[name])[0])
    if not 0 < number < math.inf:
        raise ValueError(f"its {name} is {number:g}")
    return number


def read_features(path: Path, rows: npt.NDArray[np.int64]) -> npt.NDArray[np.float16]:
    """These rows of the features, in this order."""
    with _open_file(path) as (_, features):
        # h5py reads slices several times faster than it reads a list of rows.
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        found = np.concatenate([features[int(run[0]) : int(run[-1]) + 1] for run in runs])
    if len(found) != len(rows):
        raise InputError(f"{path}: this file changed while it was in use. Run the command again.")
    if not -FLOAT16_MAX <= found.min() <= found.max() <= FLOAT16_MAX:
        raise InputError(f"{path}: some features are NaN or huge, as after an overflow. {_REDO}.")
    return np.asarray(found, np.float16)


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file, and its array of features."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            features = file.get("feats", file.get("features"))
            if not isinstance(features, h5py.Dataset):
                raise InputError(
                    f"{path}: it holds no array named features or feats. Give the folder of feature files, such as "
                    "TRIDENT's features_uni_v1 or CLAM's h5_files, and not that of patches."
                )
            yield file, features
    except (IndexError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as a feature file ({error}). Copy it again.") from None


def write_feature_file(
    path: Path, features: npt.NDArray[np.floating], coords: npt.NDArray[np.int64], stated: Mapping[str, Any]
) -> None:
    """Write TRIDENT's layout. `encoder` goes with the features, `name` with both arrays, and the rest with coords."""
    import h5py

    with atomic(path) as partial, h5py.File(partial, "w") as file:
        file["features"], file["coords"] = features.astype(np.float32), coords
        file["features"].attrs.update({key: stated[key] for key in ("name", "encoder")})
        file["coords"].attrs.update({key: value for key, value in stated.items() if key != "encoder"})


def read_written_key(path: Path) -> str:
    """The `fewpatch` attribute of a file that `embed` wrote, which is a digest of its inputs; or else ""."""
    try:
        with _open_file(path) as (file, _):
            return _read_text(file["coords"].attrs, "fewpatch")
    except InputError:
        return ""
