import errno
from unittest.mock import Mock

import command_line
import made_slides
import pytest
import tiny

import fewpatch
from fewpatch.inference import features as embeddings


@pytest.mark.slow
def test_workers_fill_the_cache_as_one_process_would(tmp_path, monkeypatch):
    model, slide = tiny.trained_model(tmp_path), made_slides.write_slide(tmp_path / "s.tif")
    encoder, tiles = fewpatch.load_model(model).encoder, fewpatch.load(slide, size_px=tiny.SIDE, tiles="all")
    alone = embeddings.extract_features(encoder, tiles).features
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path / "cache"))
    assert fewpatch.embed(slide, model=model, executor=fewpatch.Executor(jobs=2)).patches == len(tiles) > 0
    monkeypatch.setattr(embeddings, "fast_runtime", None)
    assert (embeddings.extract_features(encoder, tiles).features == alone).all()

    monkeypatch.setenv("FEWPATCH_CACHE_GB", "0.000001")
    with pytest.raises(fewpatch.InputError, match="would not fit the cache"):
        fewpatch.embed(slide, model=model)


@pytest.mark.parametrize("fault", ["full disk", "no folder"])
def test_a_cache_that_cannot_be_written_fails_with_the_remedy(model, tmp_path, monkeypatch, fault):
    slide = made_slides.write_slide(tmp_path / "s.tif")
    monkeypatch.setenv("FEWPATCH_CACHE", str(slide if fault == "no folder" else tmp_path / "cache"))
    if fault == "full disk":
        monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    ran = command_line.run("embed", slide, "--model", model)
    assert (ran.code, ran.out) == (1, "")
    assert "could not be cached" in ran.err and "FEWPATCH_CACHE" in ran.err
