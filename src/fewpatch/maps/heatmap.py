"""Heatmap: the main head's probabilities for each tile of a slide's grid, and the table that stores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.slides.tiling import Grid, Ints
from fewpatch.slides.tokens import TokenGrid

DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Heatmap:
    """Rows × columns × classes, empty off tissue. Only the tissue's tiles are held, so glass costs nothing.

    Tile i lies at (`rows[i]`, `columns[i]`) of `grid`, and has `probabilities[i]` in the order of `classes`.
    Tiles may overlap, so each stands only for the square of one stride at its centre.
    The tiles of a feature file may lie off the grid. Their rows and columns are then the nearest to `given_corners`.
    """

    grid: Grid
    classes: tuple[str, ...]
    rows: Ints
    columns: Ints
    probabilities: npt.NDArray[np.floating]
    unfamiliar: npt.NDArray[np.bool_]
    given_corners: tuple[Ints, Ints] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def corners(self) -> tuple[Ints, Ints]:
        """Each whole tile's top-left corner (x, y) in level-0 pixels."""
        return self.given_corners or self.grid.positions(self.rows, self.columns)

    @property
    def origin(self) -> tuple[int, int]:
        """The top-left corner (x, y) of tile (0, 0) in level-0 pixels."""
        margin = (self.grid.extent - self.grid.stride) // 2
        return self.grid.origin[0] + margin, self.grid.origin[1] + margin

    @property
    def squares(self) -> TokenGrid:
        """The squares that the tiles stand for."""
        stride = self.grid.stride
        return TokenGrid(stride, self.grid.columns * stride, self.grid.rows * stride, self.grid.mpp, self.origin)

    def layer(self, values: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """A value for each tile laid out as (rows, columns), with 0 off tissue."""
        laid = np.zeros(self.grid.shape, values.dtype)
        laid[self.rows, self.columns] = values
        return laid

    def table(self) -> pd.DataFrame:
        """What tiles.csv holds. Each row's box is the whole tile that the model saw."""
        x, y = self.corners
        boxes = {"minx": x, "miny": y, "width": self.grid.extent, "height": self.grid.extent}
        return pd.DataFrame(boxes | prediction_columns(self.classes, self.probabilities, self.unfamiliar))


def prediction_columns(
    classes: Sequence[str], probabilities: npt.NDArray[np.floating], unfamiliar: npt.NDArray[np.bool_]
) -> dict[str, Any]:
    """`label`, `prob_<class>` and `unfamiliar`, as patches.csv and tiles.csv both end."""
    rounded = probabilities.astype(np.float64).round(DECIMALS)
    return {
        "label": pd.Categorical.from_codes(probabilities.argmax(1), classes),
        **{f"prob_{name}": column for name, column in zip(classes, rounded.T, strict=True)},
        "unfamiliar": unfamiliar.astype(np.int8),
    }


def read_tiles(path: Path, grid: Grid, classes: tuple[str, ...]) -> Heatmap:
    """The heatmap that a tiles.csv holds."""
    numbers = pd.read_csv(path, encoding="utf-8", usecols=[0, 1, *range(5, 6 + len(classes))]).to_numpy(np.float64)
    return Heatmap(
        grid, classes, *grid.tile_indices(numbers[:, 0], numbers[:, 1]), numbers[:, 2:-1], numbers[:, -1] > 0
    )
