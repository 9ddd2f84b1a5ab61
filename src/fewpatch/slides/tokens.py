"""TokenGrid: the small squares that maps and fine labels are made of, and how much of each a shape covers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import shapely

from fewpatch.slides.annotations.shapes import Geometry

Shares = npt.NDArray[np.float32]
Window = tuple[slice, slice]  # rows and columns

_PROBES = 4  # along a token's side
_PROBED_SIDE = 16  # tokens; a larger block that an outline crosses is halved first
_NUDGE = 1e-4  # of a token: a probe exactly on an outline then falls on one side of it


@dataclass(frozen=True)
class TokenGrid:
    """Squares of side `step` over a box of `width` by `height` at `origin`, all in level-0 pixels of `mpp` µm.

    The last row and column may reach past the box. Only their part inside it counts.
    """

    step: float
    width: int
    height: int
    mpp: float
    origin: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return math.ceil((self.height - 0.51) / self.step), math.ceil((self.width - 0.51) / self.step)

    @property
    def step_um(self) -> float:
        return self.step * self.mpp

    def measure_mm2(self, amounts: npt.NDArray[Any], window: Window = np.s_[:, :]) -> float:
        """The area of the tokens of a window, each counted by its amount: a mask, or shares."""
        down, across = (
            np.minimum(length - self.step * np.arange(count), self.step)[part]
            for length, count, part in zip((self.height, self.width), self.shape, window, strict=True)
        )
        return float(np.einsum("rc,c->r", amounts, across) @ down) * self.mpp**2 / 1e6

    def to_level0(self, corners: npt.NDArray[Any]) -> npt.NDArray[np.float64]:
        """Tokens' corners, as (column, row) pairs, in whole level-0 pixels."""
        return np.asarray(np.minimum(np.rint(corners * self.step), (self.width, self.height)) + self.origin)

    def cover(self, area: Geometry) -> tuple[Window, Shares]:
        """The window of tokens that holds an area, and the share of each that the area covers."""
        left, top, right, bottom = (np.reshape(area.bounds, (2, 2)) - self.origin).ravel() / self.step
        rows = slice(*np.clip([math.floor(top), math.ceil(bottom)], 0, self.shape[0]).tolist())
        columns = slice(*np.clip([math.floor(left), math.ceil(right)], 0, self.shape[1]).tolist())
        shares = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.float32)
        shapely.prepare(area)
        self._fill(area, shares, rows.start, columns.start)
        return (rows, columns), shares

    def select(self, area: Geometry) -> tuple[Window, npt.NDArray[np.bool_]]:
        """As `cover`, but which tokens lie mostly in the area. One that two areas halve goes to that at its centre."""
        window, shares = self.cover(area)
        inside, (rows, columns) = shares > 0.5, np.nonzero(shares == 0.5)
        corners = np.column_stack([columns + window[1].start, rows + window[0].start])
        inside[rows, columns] = shapely.contains_xy(area, (corners + 0.5 + _NUDGE) * self.step + self.origin)
        return window, inside

    def _fill(self, area: Geometry, shares: Shares, row: int, column: int) -> None:
        height, width = shares.shape
        x, y = self.origin[0] + column * self.step, self.origin[1] + row * self.step
        right, bottom = self.origin[0] + self.width, self.origin[1] + self.height
        block = shapely.box(x, y, min(x + width * self.step, right), min(y + height * self.step, bottom))
        if not shares.size or not area.intersects(block):
            return
        if area.covers(block):
            shares[:] = 1
        elif height > max(width, _PROBED_SIDE):
            self._fill(area, shares[: height // 2], row, column)
            self._fill(area, shares[height // 2 :], row + height // 2, column)
        elif width > _PROBED_SIDE:
            self._fill(area, shares[:, : width // 2], row, column)
            self._fill(area, shares[:, width // 2 :], row, column + width // 2)
        else:
            inside = shapely.contains_xy(area, self._probe(x, width, right), self._probe(y, height, bottom)[:, None])
            shares[:] = inside.reshape(height, _PROBES, width, _PROBES).mean((1, 3))

    def _probe(self, start: float, count: int, end: float) -> npt.NDArray[np.float64]:
        """Evenly spread positions along one axis, within the part of each token that lies in the box."""
        starts = start + self.step * np.arange(count)[:, None]
        places = (np.arange(_PROBES) + 0.5) / _PROBES + _NUDGE
        return np.asarray(starts + np.minimum(end - starts, self.step) * places).ravel()
