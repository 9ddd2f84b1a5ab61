"""The demo's own files. Its whole run is in whole/test_docs.py."""

import pytest

from fewpatch.commands import demo


@pytest.mark.slow
def test_a_second_demo_keeps_outlines_and_labels_that_were_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SLIDES", {"training": 1})
    demo._generate(tmp_path, seed=0)
    for path in tmp_path / "cohort.csv", tmp_path / "slides/training/generated-training-01.geojson":
        path.write_text("typed")
    demo._generate(tmp_path, seed=1)
    assert [path.read_text() for path in tmp_path.rglob("*-kept-*")] == ["typed"] * 2
