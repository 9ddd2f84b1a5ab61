from contextlib import closing

import made_slides
import numpy as np
import pytest
import tiny
import torch

from fewpatch.commands.load import load
from fewpatch.inference import features as embeddings
from fewpatch.inference.augmented_copies import augment_copies
from fewpatch.inference.projection import FeatureSet, ProjectionSettings, sample_rows
from fewpatch.model.encoder import EncoderSettings, new_encoder
from fewpatch.patches.readers import join_sets
from fewpatch.storage import cache


@pytest.fixture
def patches(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path / "cache"))
    return load(tiny.write_patches(tmp_path / "data")[0])


def extract(encoder, patches):
    return embeddings.extract_features(encoder, patches).features


def encoder(seed=0):
    torch.manual_seed(seed)
    return new_encoder(EncoderSettings(backbone="test_resnet", input_px=(32, 32)), 32, False)


def test_only_new_patches_are_computed_and_order_does_not_matter(patches, monkeypatch):
    made, counts, real = encoder(), [], embeddings.run_encoder
    monkeypatch.setattr(embeddings, "run_encoder", lambda r, some: counts.append(len(some)) or real(r, some))
    first, order = extract(made, patches.take(np.arange(10))), np.r_[np.arange(24)[::-1], 3]
    mixed = extract(made, patches.take(order))
    assert counts == [10, 14]
    assert (mixed[order < 10] == first[order[order < 10]]).all()
    cache.trim(0)
    assert (extract(made, patches)[order] == mixed).all()
    assert (extract(encoder(1), patches)[order] != mixed).any()


@pytest.mark.parametrize("place", [3, 100, -5])
def test_a_damaged_cache_is_computed_again(patches, place):
    made = encoder()
    right = extract(made, patches)
    [(shard, _)] = cache._list_entries()
    data = bytearray(shard.read_bytes())
    data[place] ^= 0x41
    shard.write_bytes(data)
    assert (extract(made, patches) == right).all()
    assert (extract(made, patches) == right).all()


def test_features_from_other_code_are_not_reused(patches, monkeypatch):
    extract(encoder(), patches)
    monkeypatch.setattr(embeddings, "CODE_VERSION", embeddings.CODE_VERSION + 1)
    extract(encoder(), patches)
    assert len(list(cache.cache_folder().glob("embeddings/*/*.safetensors"))) == 2


def test_the_cache_keeps_under_its_cap(patches, monkeypatch):
    extract(encoder(), patches)
    [(old, size)] = cache._list_entries()
    monkeypatch.setenv("FEWPATCH_CACHE_GB", str(1.5 * size / 1e9))
    extract(encoder(1), patches)
    assert len(cache._list_entries()) == 1 and not old.exists()


def test_a_cache_that_cannot_be_written_is_no_obstacle(patches, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert np.isfinite(extract(encoder(), patches)).all()
    assert "could not be cached" in caplog.text


def test_an_augmented_copy_depends_only_on_its_patch(patches):
    of_all, of_one = augment_copies(patches, 2), augment_copies(patches.take([5]), 2)
    assert (of_all.read([5, 29]) == of_one.read([0, 1])).all()
    assert of_all.table["key"].iloc[[5, 29]].tolist() == of_one.table["key"].tolist()
    assert of_all.table["key"].nunique() == 48


def test_samples_of_overlapping_sets_agree(patches):
    chosen = sample_rows(patches, 6)
    assert set(chosen[chosen < 20]) <= set(sample_rows(patches.take(np.arange(20)), 6))


def test_the_projection_ignores_what_differs_between_copies():
    rng = np.random.default_rng(0)
    tissue = np.repeat([[1.0], [-1.0]], 100, axis=0) + rng.normal(0, 0.1, (200, 2))

    def seen():
        return np.column_stack([tissue, rng.normal(0, 1, (200, 1)) * np.ones(30)]).astype(np.float16)

    vectors, copies = seen(), seen()[:, None]
    for invariance, alike in (0, False), (10, True):
        space = FeatureSet(
            vectors, vectors, np.arange(200), copies, ProjectionSettings(invariance=invariance)
        ).fit_projection()
        assert ((space(vectors) * space(seen())).sum(1).mean() > 0.9) == alike


def test_a_damaged_tile_is_found_on_every_run_and_through_other_readers(patches, tmp_path, monkeypatch):
    monkeypatch.setattr("fewpatch.patches.sources.slides.MAX_CHECKED_TILES", 0)
    slide = made_slides.corrupt_tile(made_slides.write_slide(tmp_path / "s.tif"), 128, 64)
    for _ in range(2):
        tiles = join_sets([patches, load(load(slide, size_px=64, tiles="all"), size_px=32, at_mpp=1)])
        valid = embeddings.extract_features(encoder(), tiles).valid
        assert tiles.table[["x", "y"]][~valid].to_numpy().tolist() == [[128, 64]]


def test_a_stopped_run_keeps_what_it_computed(patches, monkeypatch):
    many = augment_copies(patches, 8)
    with closing(embeddings.stream_features(encoder(), many)) as stream:
        rows = next(stream).rows
    monkeypatch.setattr(embeddings, "fast_runtime", None)
    assert 0 < len(extract(encoder(), many.take(rows))) < len(many)
