"""StoredTiles: where a feature file's tiles lie on their slide. They need not be on one lattice, as CLAM's are not."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from fewpatch.errors import InputError
from fewpatch.slides.feature_files import FeatureFile

NO_TILE = -1
_OVERLAPPING = 0.95  # tiles that are nearer than this many sides overlap; STAMP's steps vary by a pixel


@dataclass(frozen=True, eq=False)
class StoredTiles:
    """Row i of the `file` is the tile at `corners[i]`, (x, y). All lengths are level-0 pixels.

    `is_nominal` says that the slide's µm/px is not known, and stands at the file's `nominal_mpp`.
    """

    file: FeatureFile
    corners: npt.NDArray[np.int64]
    extent: int
    stride: int
    is_nominal: bool = False

    @cached_property
    def _centres(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.corners + self.extent / 2)

    def locate(self, centres: npt.ArrayLike) -> npt.NDArray[np.int64]:
        """For each point (x, y), the row of the tile that holds it and is nearest, or NO_TILE."""
        distances, rows = self._centres.query(np.reshape(centres, (-1, 2)), p=np.inf)
        return np.where(distances <= self.extent / 2 + 1, rows, NO_TILE)

    def require_tiles(self, centres: npt.NDArray[np.floating]) -> npt.NDArray[np.int64]:
        """As `locate`, but a point that no tile holds is refused."""
        rows = self.locate(centres)
        for x, y in centres[rows == NO_TILE]:
            raise InputError(
                f"{self.file.path}: the place at x = {x:.0f}, y = {y:.0f} px lies on no tile of this file. "
                "Leave it out, or extract the features of more of the tissue."
            )
        return rows

    def require_resolution(self, purpose: str) -> None:
        """Refuse what would be wrong at a nominal µm/px."""
        if self.is_nominal:
            raise InputError(
                f"{self.file.path}: the slide's µm/px is needed {purpose}, and this file does not state it. "
                "Give the slides themselves as DATA, or their µm/px with --mpp or in a label table's mpp column."
            )

    def require_positions(self) -> None:
        """Refuse to match labels in pixels with corners in µm, unless the µm/px is known."""
        if self.file.in_um:
            self.require_resolution("to place labels on its tiles")


def place_tiles(file: FeatureFile, mpp: float, is_nominal: bool = False) -> StoredTiles:
    """The file's tiles on a slide of this µm/px. Those of no stated size are taken to be as large as their step."""
    scale = 1 / mpp if file.in_um else 1
    corners = np.rint(file.coords * scale).astype(np.int64)
    if len(np.unique(corners, axis=0)) < len(corners):
        raise InputError(f"{file.path}: some tiles have the same coords. Give a file with one row for each tile.")
    step = _find_step(corners)
    extent = max(round(file.side * scale), 1) if file.side else _require_step(file.path, step)
    return StoredTiles(file, corners, extent, step if 0 < step < _OVERLAPPING * extent else extent, is_nominal)


def _find_step(corners: npt.NDArray[np.int64]) -> int:
    """The commonest distance between neighbours in a row or a column, or 0 if there are none."""
    gaps = []
    for along, across in corners.T, corners.T[::-1]:
        order = np.lexsort((along, across))
        gaps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return int(values[counts.argmax()]) if len(values) else 0


def _require_step(path: Path, step: int) -> int:
    if not step:
        raise InputError(f"{path}: it states no size of tile, and has too few to tell. Leave this slide out.")
    return step
