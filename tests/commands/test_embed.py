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
    monkeypatch.setattr(embeddings, "choose_runtime", None)
    assert (embeddings.extract_features(encoder, tiles).features == alone).all()

    monkeypatch.setenv("FEWPATCH_CACHE_GB", "0.000001")
    with pytest.raises(fewpatch.InputError, match="would not fit the cache"):
        fewpatch.embed(slide, model=model)
