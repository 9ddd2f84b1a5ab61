from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_slides import GLASS, cells, corrupt_tile, picture, unscan, write_slide
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.slides import tissue as tissue_module
from fewpatch.slides.slide import Slide
from fewpatch.slides.tiling import make_grid
from fewpatch.slides.tissue import draw_tissue, find_tissue


def kept(path, size_px=64, rule="detect"):
    slide = Slide(path)
    grid = make_grid(slide, size_px, 0.5)
    x, y = grid.positions(*np.nonzero(find_tissue(slide, rule).tiles(grid)))
    return set(zip(x.tolist(), y.tolist(), strict=True))


@pytest.mark.parametrize(
    "tint", [(1, 1, 1), (0.94, 0.88, 0.94), (1, 0.98, 0.9), (0.97, 0.9, 0.75), (0.86, 0.92, 1), (0.7, 0.66, 0.6)]
)
def test_tissue_is_kept_and_glass_of_any_tint_is_not(tmp_path, tint):
    pixels = (picture() * tint).astype(np.uint8)
    assert kept(write_slide(tmp_path / "a.tif", pixels, compression="jpeg")) == cells()


def test_unscanned_parts_are_glass(tmp_path):
    assert kept(unscan(write_slide(tmp_path / "a.tif"), 32, 32, 400, 280)) == cells()


@pytest.mark.parametrize("layout", [("ab", "ca"), ("bb", "bb"), ("..", "..")])
def test_a_slide_may_be_all_tissue_or_all_glass(tmp_path, layout):
    assert kept(write_slide(tmp_path / "a.tif", picture(layout))) == cells(layout=layout)


@pytest.mark.parametrize("ink", [(20, 110, 70), (30, 60, 160), (20, 20, 140), (40, 50, 90), (25, 25, 30), (90, 90, 95)])
def test_ink_is_not_tissue(tmp_path, ink):
    pixels = picture()
    pixels[9:50, 30:400] = ink
    path = write_slide(tmp_path / "a.tif", pixels, compression="jpeg")
    assert kept(path) == cells()
    assert ((64, 0) in kept(path, rule="keep-ink")) == (np.ptp(ink) > 20)


@pytest.mark.parametrize("stain", [(140, 95, 60), (150, 160, 200), (36, 10, 34)], ids=["DAB", "blue", "lymphoid"])
def test_other_stains_are_tissue(tmp_path, stain):
    pixels = picture()
    pixels[192:256, 256:320] = stain
    assert kept(write_slide(tmp_path / "a.tif", pixels)) == cells() | {(256, 192)}


def test_yellowing_along_one_edge_is_glass(tmp_path):
    pixels = picture()
    pixels[256:] = (240, 228, 200)
    assert kept(write_slide(tmp_path / "a.tif", pixels)) == cells()


def mottled(densities):
    """8 by 8 tiles of 128 px: a margin of glass around tissue with one stain, of these densities in RGB."""
    rng = np.random.default_rng(0)
    grains = [Image.fromarray(rng.normal(0.35, 0.12, (count, count)).astype(np.float32)) for count in (96, 12)]
    amount = sum(np.asarray(grain.resize((768, 768), Image.Resampling.NEAREST)) for grain in grains).clip(0.1)
    return np.pad(244 * np.exp(-amount[..., None] * densities), ((128, 128), (128, 128), (0, 0)), constant_values=244)


MOTTLED = {(x, y) for x in range(128, 896, 128) for y in range(128, 896, 128)}
H_AND_E = (0.6, 1.3, 0.6)


@pytest.mark.parametrize(
    "densities",
    [(1.5, 1, 0.35), (1.8, 0.7, 0.3), (1.5, 0.6, 0.9), (0.6, 0.45, 0.2), (1.5, 2, 2.6)],
    ids=["aniline blue", "Alcian blue", "light green", "haematoxylin", "dark DAB"],
)
def test_a_stain_of_an_inks_colour_is_tissue(tmp_path, densities):
    assert kept(write_slide(tmp_path / "a.tif", mottled(densities).astype(np.uint8), tile=256), 128) == MOTTLED


@pytest.mark.parametrize("ink", [(20, 110, 70), (30, 60, 160), (60, 60, 65), (20, 20, 20)])
def test_ink_on_tissue_is_left_out(tmp_path, ink):
    pixels = mottled(H_AND_E)
    pixels[384:640, 256:768] *= np.divide(ink, 255)
    inked = {(x, y) for x in range(256, 768, 128) for y in (384, 512)}
    assert kept(write_slide(tmp_path / "a.tif", pixels.astype(np.uint8), tile=256), 128) == MOTTLED - inked


def test_a_slide_that_seems_all_under_ink_is_refused(tmp_path):
    pixels = mottled(H_AND_E)
    pixels[128:896, 128:896] *= (0.3, 0.8, 0.7)
    path = write_slide(tmp_path / "a.tif", pixels.astype(np.uint8), tile=256)
    with pytest.raises(InputError, match=r"a\.tif.*keep-ink"):
        kept(path, 128)
    assert kept(path, 128, "keep-ink") == MOTTLED


def test_fluorescence_in_rgb_is_refused_but_tissue_on_black_is_not(tmp_path):
    pixels = picture()
    pixels[(pixels == GLASS).all(axis=2)] = 0
    assert kept(write_slide(tmp_path / "a.tif", pixels)) == cells()
    with pytest.raises(InputError, match=r"b\.tif.*fluorescence"):
        kept(write_slide(tmp_path / "b.tif", pixels // np.uint8([8, 2, 1])))


def test_a_grey_slide_has_tissue(tmp_path):
    assert kept(write_slide(tmp_path / "a.tif", picture()[..., 0] // 2 + 120)) >= cells("a")


def test_fat_and_a_small_fragment_are_kept(tmp_path):
    pixels = np.full((640, 960, 3), GLASS, np.uint8)
    for line in range(0, 481, 240):  # faint walls 3 µm thick, around cells larger than a patch
        pixels[70 + line : 76 + line, 70:556] = pixels[70:556, 70 + line : 76 + line] = (222, 205, 220)
    pixels[200:236, 840:876] = (120, 50, 140)
    fat = {(x, y) for x in range(0, 640, 160) for y in range(0, 640, 160)}
    assert kept(write_slide(tmp_path / "a.tif", pixels), 160) == fat | {(800, 160)}


def test_what_cannot_be_read_is_left_for_the_scan_to_report(tmp_path):
    assert kept(corrupt_tile(write_slide(tmp_path / "a.tif", levels=(1,)), 330, 270)) >= cells() | {(320, 256)}


def test_the_mask_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(tissue_module, "MAX_MASK_PIXELS", 560)
    assert find_tissue(Slide(write_slide(tmp_path / "a.tif"))).mask.size <= 560


def test_area_and_preview(tmp_path):
    slide = Slide(write_slide(tmp_path / "a.tif"))
    assert find_tissue(slide).area_mm2 == pytest.approx(11 * 0.032**2, rel=0.01)
    for grid in None, make_grid(slide, 64, 0.5):
        preview = draw_tissue(slide, grid=grid)
        assert np.array_equal(preview[64:192, 64:384], picture()[64:192, 64:384])
        assert tuple(preview[63, 100]) == (0, 158, 115) and preview[5, 5].max() < 200


def test_real_fat_is_kept_and_real_glass_is_not(shared, tmp_path):
    pixels = np.full((750, 3150, 3), 242, np.uint8)
    for y, name in (150, "07_ADIPOSE"), (450, "08_EMPTY"):
        for x, path in zip(range(150, 3000, 300), sorted((shared / "crc" / name).iterdir()), strict=False):
            with Image.open(path) as image:
                pixels[y : y + 150, x : x + 150] = image
    found = kept(write_slide(tmp_path / "a.tif", pixels, tile=256), 150)
    assert sum(y == 150 for _, y in found) == 10 and len(found) <= 11


@pytest.mark.parametrize("name", ["01_TUMOR", "04_LYMPHO", "05_DEBRIS"])
def test_real_dark_tissue_is_kept(shared, tmp_path, name):
    patches = [np.asarray(Image.open(path)) for path in sorted((shared / "crc" / name).iterdir())[::5]]
    darkest = sorted(patches, key=np.mean)[:16]
    pixels = np.vstack([np.hstack(darkest[start : start + 4]) for start in range(0, 16, 4)])
    pixels = np.pad(pixels, ((150, 150), (150, 150), (0, 0)), constant_values=243)
    assert len(kept(write_slide(tmp_path / "a.tif", pixels, tile=256), 150)) == 16


def frame(mpp, width=1000, height=700):
    return SimpleNamespace(path="a.tif", mpp=mpp, width=width, height=height, stored=None)


@given(st.floats(0.4, 0.6), st.integers(16, 300), st.integers(8, 300), st.integers(1, 3000), st.integers(1, 3000))
def test_grids_fit_the_slide_and_double_with_its_resolution(mpp, size_px, stride_px, width, height):
    grid = make_grid(frame(mpp, width, height), size_px, 0.5, stride_px)
    assert abs(grid.extent * mpp / 0.5 - size_px) < 1
    assert grid.columns == sum(x + grid.extent <= width for x in range(0, width, grid.stride))
    assert grid.rows == sum(y + grid.extent <= height for y in range(0, height, grid.stride))
    assert grid.tile_indices(*grid.positions(3, 5)) == (3, 5)
    fine = make_grid(frame(mpp / 2, 2 * width, 2 * height), size_px, 0.5, stride_px)
    assert (fine.extent, fine.stride, fine.shape) == (2 * grid.extent, 2 * grid.stride, grid.shape)


def test_a_coarse_slide_is_enlarged_with_a_warning_or_refused(caplog):
    assert make_grid(frame(1.0), 64, 0.5).extent == 32
    assert "enlarged" in caplog.text
    with pytest.raises(InputError, match=r"a\.tif.*too coarse"):
        make_grid(frame(29), 64, 0.5)


@pytest.mark.parametrize(("wall_px", "hole_px", "counts"), [(120, 240, False), (120, 64, True), (8, 240, True)])
def test_a_lumen_adds_no_area_but_fat_and_small_clefts_do(tmp_path, wall_px, hole_px, counts):
    side, pixels = 2 * wall_px + hole_px, np.full((960, 960, 3), GLASS, np.uint8)
    pixels[160 : 160 + side, 160 : 160 + side] = (170, 90, 160)
    pixels[160 + wall_px : 160 + side - wall_px, 160 + wall_px : 160 + side - wall_px] = GLASS
    tissue = find_tissue(Slide(write_slide(tmp_path / "a.tif", pixels)))
    assert tissue.area_mm2 == pytest.approx((side**2 - (0 if counts else hole_px**2)) * 0.5**2 / 1e6, rel=0.03)
    middle = round((160 + side / 2) * len(tissue.mask) / 960)
    assert tissue.mask[middle, middle]  # its tiles are still read
