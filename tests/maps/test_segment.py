"""Maps of generated slides whose shapes are known."""

from pathlib import Path

import made_maps as made
import made_slides
import numpy as np
import pytest
import shapely
import torch
from made_maps import LESION, TISSUE, dice, disc, mapped, mm2, segment
from made_models import random_model

from fewpatch.maps import segment as segmenting
from fewpatch.maps.measure import measure_areas
from fewpatch.model.model import load_model
from fewpatch.model.token_head import TokenHead


@pytest.fixture(scope="module")
def fine(fine_model):
    return load_model(fine_model)


@pytest.fixture(scope="module")
def lesion_slide(tmp_path_factory):
    return made.write_slide(tmp_path_factory.mktemp("lesion") / "lesion.tif")


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoder",
    [{}, {"turns": 8}, {"backbone": "test_vit"}, {"backbone": "test_vit", "turns": 8}, {"pools": ()}],
    ids=str,
)
def test_a_lesion_off_the_diagonal_lands_in_its_place(outlined, lesion_slide, encoder):
    found = mapped(
        segment(made.train_model(outlined / "taught.tif", encoder).model, lesion_slide).map,
        "tumour",
    )
    assert dice(found, LESION) > (0.7 if "pools" in encoder else 0.9)  # the last feature map is the coarsest
    assert found.centroid.distance(LESION.centroid) < made.TOKEN


def test_coarse_tokens_are_split_with_no_shift_and_no_seams(fine, lesion_slide, monkeypatch):
    whole = segment(fine, lesion_slide).map
    monkeypatch.setattr("fewpatch.model.token_head.SPLIT_ABOVE_UM", 7)
    split = segment(fine, lesion_slide).map
    assert split.grid.step == whole.grid.step / 2 and mapped(split).equals(TISSUE)
    assert dice(mapped(split, "tumour"), LESION) > 0.95
    assert mapped(split, "tumour").centroid.distance(mapped(whole, "tumour").centroid) < made.TOKEN / 4
    monkeypatch.setattr(segmenting, "BLOCK_TOKENS", 7)
    np.testing.assert_allclose(segment(fine, lesion_slide).map.levels.astype(int), split.levels, atol=1)


@pytest.mark.parametrize("stride", [None, 48, 27])
def test_tissue_is_mapped_once_whatever_the_stride(fine, lesion_slide, stride):
    tissue_map = segment(fine, lesion_slide, stride).map
    assert mapped(tissue_map).equals(TISSUE)
    assert dice(mapped(tissue_map, "tumour"), LESION) > 0.85
    assert set(np.unique(tissue_map.levels[:-1].sum(0))) <= {0, 254, 255, 256}


@pytest.mark.parametrize("stride", [None, 40])
@pytest.mark.parametrize("size", [(203, 139), (64, 64), (65, 190)], ids=str)
def test_a_map_reaches_the_edges_of_the_slide(fine, tmp_path, size, stride):
    whole, corner = shapely.box(0, 0, *size), shapely.box(size[0] - 40, size[1] - 40, *size)
    path = made.write_slide(tmp_path / "full.tif", size, stroma=whole, tumour=corner)
    tissue_map = segment(fine, path, stride).map
    assert mapped(tissue_map).equals(whole)
    assert mapped(tissue_map, "tumour").covers(shapely.box(size[0] - 20, size[1] - 20, *size))
    assert measure_areas(tissue_map, 1).tissue_mm2 == pytest.approx(mm2(whole))


@pytest.mark.parametrize("width", [193, 197, 203])
def test_the_glass_beyond_an_edge_makes_no_rim_of_another_class(fine, tmp_path, width):
    path = made.write_slide(tmp_path / "full.tif", (width, width), tumour=shapely.box(0, 0, width, width))
    corner = shapely.box(192, 192, width, width)  # it may see three quarters glass
    assert (mapped(segment(fine, path).map, "stroma") - corner).is_empty


@pytest.mark.parametrize("stride", [None, 27])
def test_blocks_leave_no_seams(fine, lesion_slide, monkeypatch, stride):
    whole = segment(fine, lesion_slide, stride).map.levels
    monkeypatch.setattr(segmenting, "BLOCK_TOKENS", 5)
    np.testing.assert_array_equal(segment(fine, lesion_slide, stride).map.levels, whole)


def test_an_edge_looks_the_same_on_a_tiles_border_and_in_its_middle(fine, tmp_path):
    profiles = []
    for x in 128, 160:
        shapes = {"stroma": shapely.box(0, 0, 320, 64), "tumour": shapely.box(x, 0, 320, 64)}
        levels = segment(fine, made.write_slide(tmp_path / f"{x}.tif", (320, 64), **shapes)).map.levels
        profiles.append(levels[1, 1, x // 16 - 3 : x // 16 + 3] / 255)
    assert (profiles[0] > 0.5).tolist() == (profiles[1] > 0.5).tolist() == [False] * 3 + [True] * 3
    np.testing.assert_allclose(*profiles, atol=0.3)


@pytest.mark.parametrize("mpp", [0.2528, 0.37, 0.61])
def test_another_resolution_gives_the_same_map(fine, tmp_path, mpp):
    scale = 0.5 / mpp
    tissue, lesion = (shapely.transform(shape, lambda xy: xy * scale) for shape in (TISSUE, LESION))
    size = tuple(round(side * scale) for side in made.SIZE)
    tissue_map = segment(fine, made.write_slide(tmp_path / "s.tif", size, mpp, stroma=tissue, tumour=lesion)).map
    assert dice(mapped(tissue_map, "tumour"), lesion) > 0.9
    assert measure_areas(tissue_map, 1).tissue_mm2 == pytest.approx(mm2(TISSUE), rel=0.02)


def test_a_damaged_tile_is_a_hole_that_spoils_no_neighbour(fine, tmp_path):
    path = made.write_slide(tmp_path / "damaged.tif")
    before = segment(fine, path).map
    found = segment(fine, made_slides.corrupt_tile(path, 200, 70))
    assert (found.unreadable, len(found.tiles)) == (1, 34)
    assert mapped(found.map).equals(TISSUE - shapely.box(192, 64, 256, 128))
    assert mapped(found.map, "tumour").equals(mapped(before, "tumour"))


PIECES = {
    "a core of 300 µm": [disc(503, 411, 600)],
    "fragments of 60 µm": [disc(130 + 233 * i, 140 + 247 * j + 5 * i, 120) for i in range(4) for j in range(3)],
    "fragments of 100 µm": [disc(170 + 317 * i, 190 + 391 * j + 5 * i, 200) for i in range(3) for j in range(2)],
    "fragments of 150 µm": [disc(250, 231, 300), disc(701, 523, 300)],
    "tissue at the edges": [disc(1000, 800, 500), shapely.box(0, 0, 77, 700)],
}


@pytest.mark.slow
@pytest.mark.parametrize("pieces", PIECES.values(), ids=PIECES)
@pytest.mark.parametrize("by_tokens", [True, False])
def test_areas_are_within_five_percent_at_the_default_field_of_view(tmp_path, pieces, by_tokens):
    model, size = random_model(side=160, input_px=(112, 112)), (1050, 870)
    if by_tokens:
        weight = torch.zeros(len(model.encoder.token_columns), 3)
        model.token_head = TokenHead(weight, torch.zeros(3))
    tissue = shapely.union_all(pieces) & shapely.box(0, 0, *size)
    tissue_map = segment(model, made.write_slide(tmp_path / "pieces.tif", size, stroma=tissue)).map
    assert measure_areas(tissue_map, 1).tissue_mm2 == pytest.approx(mm2(tissue), rel=0.05)
    assert dice(mapped(tissue_map), tissue) > 0.88


def test_a_released_model_maps_by_tiles_clipped_to_the_tissue(tmp_path):
    model, core = load_model(Path(__file__).parents[1] / "stored" / "model-v1.safetensors"), disc(100, 90, 150)
    path = made.write_slide(tmp_path / "core.tif", (224, 192), stroma=core, tumour=core & shapely.box(0, 0, 96, 192))
    found = segment(model, path)
    tiles, side = found.tiles, segmenting.TILE_MODEL_SIDE
    assert model.token_head is None and len(set(tiles.probabilities.argmax(1))) > 1
    for row, column, probabilities in zip(tiles.rows, tiles.columns, tiles.probabilities, strict=True):
        levels = found.map.levels[:-1, row * side : (row + 1) * side, column * side : (column + 1) * side]
        assert (np.abs(levels[:, levels.any(0)].T - 255 * probabilities) <= 0.51).all()
    assert measure_areas(found.map, 1).tissue_mm2 == pytest.approx(mm2(core), rel=0.05)


@pytest.mark.slow
def test_an_encoder_with_no_spatial_features_trains_and_maps_by_tiles(outlined, tmp_path):
    model = made.train_model(outlined / "taught.tif", {"backbone": "test_vit", "pools": ("token",)}).model
    lesion = shapely.box(256, 64, 384, 128)
    assert (model.encoder.token_side, model.token_head) == (0, None)
    tissue_map = segment(model, made.write_slide(tmp_path / "s.tif", stroma=TISSUE, tumour=lesion)).map
    assert dice(mapped(tissue_map, "tumour") & shapely.box(64, 64, 384, 256), lesion) > 0.99
