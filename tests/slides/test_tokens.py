"""The token grid against shapely's areas."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from made_maps import disc, mm2

from fewpatch.slides.tokens import TokenGrid

GRIDS = {
    "whole": TokenGrid(16, 640, 320, 0.5),
    "partial": TokenGrid(16, 613, 309, 0.5),
    "fractional": TokenGrid(11.7, 613, 309, 0.68),
    "moved": TokenGrid(31.7, 500, 250, 0.25, (70, 33)),
}
SHAPES = {
    "disc": disc(200, 150, 201),
    "ring": disc(300, 160, 290) - disc(320, 150, 133),
    "past the edges": shapely.Polygon([(-50, 100), (900, -40), (700, 500)]),
    "two pieces": disc(120, 90, 80) | shapely.box(401.5, 203.3, 560.2, 270.9),
}


def frame(grid):
    return shapely.box(*grid.origin, *np.add(grid.origin, (grid.width, grid.height)))


def squares(grid):
    y, x = np.indices(grid.shape) * grid.step + np.reshape(grid.origin[::-1], (2, 1, 1))
    return shapely.intersection(shapely.box(x, y, x + grid.step, y + grid.step), frame(grid))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_shares_and_their_area_are_those_of_the_shape(grid, shape):
    window, shares = grid.cover(shape)
    found, tokens = np.zeros(grid.shape), squares(grid)
    found[window] = shares
    exact = shapely.area(shapely.intersection(tokens, shape)) / shapely.area(tokens)
    assert np.abs(found - exact).max() < 0.2
    assert (found[exact == 0] == 0).all() and (found[exact > 1 - 1e-9] == 1).all()
    assert grid.measure_mm2(shares, window) == pytest.approx(mm2(shape & frame(grid), grid.mpp), rel=0.01)


@given(st.floats(4, 40), st.integers(40, 200), st.integers(40, 200))
def test_all_tokens_together_are_the_slide(step, width, height):
    grid = TokenGrid(step, width, height, 0.5)
    lost = 0.52 * (width + height) * 0.5**2 / 1e6  # a strip of half a pixel gets no tokens of its own
    assert grid.measure_mm2(np.ones(grid.shape, bool)) == pytest.approx(mm2(frame(grid)), abs=lost)
    assert np.abs(grid.to_level0(np.array(grid.shape[::-1])) - (width, height)).max() <= 1


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_a_window_of_amounts_is_measured_as_a_loop_would(grid):
    amounts, window = np.random.default_rng(0).random(grid.shape), np.s_[3:, 5:]
    pairs = zip(amounts[window].ravel(), squares(grid)[window].ravel(), strict=True)
    expected = sum(amount * mm2(square, grid.mpp) for amount, square in pairs)
    assert grid.measure_mm2(amounts[window], window) == pytest.approx(expected)


def test_two_shapes_that_meet_share_each_token_exactly():
    grid, total = GRIDS["whole"], np.zeros(GRIDS["whole"].shape)
    for part in shapely.box(0, 0, 98, 320), shapely.box(98, 0, 640, 320):  # 98 is where a token is probed
        window, shares = grid.cover(part)
        total[window] += shares
    assert (total == 1).all()


@pytest.mark.parametrize("border", [97, 103, 104, 105, 111])
def test_two_shapes_that_meet_select_each_token_once(border):
    grid, total = GRIDS["whole"], np.zeros(GRIDS["whole"].shape)
    for part in shapely.box(0, 0, border, 320), shapely.box(border, 0, 640, 320):
        window, inside = grid.select(part)
        total[window] += inside
    assert (total == 1).all()


@pytest.mark.parametrize("x", [-500, 5000])
def test_a_shape_beyond_the_grid_covers_nothing(x):
    window, shares = GRIDS["whole"].cover(disc(x, 100, 50))
    assert GRIDS["whole"].measure_mm2(shares, window) == 0
