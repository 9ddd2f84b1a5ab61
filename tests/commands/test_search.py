import made_slides
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from fewpatch.commands.load import load
from fewpatch.commands.search import search
from fewpatch.errors import InputError
from fewpatch.retrieval.search import top_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.trained_model(tmp_path_factory.mktemp("search"))


@given(st.lists(st.sampled_from([-np.inf, -1, 0, 0.25, 0.5, 1]), min_size=1, max_size=30), st.integers(1, 40))
def test_best_agrees_with_a_full_sort(values, k):
    expected = sorted((i for i, value in enumerate(values) if value > -np.inf), key=lambda i: -values[i])[:k]
    assert top_rows(np.array(values, np.float32), k).tolist() == expected


def test_an_example_image_finds_itself_then_its_class(tmp_path, model):
    folder, _ = tiny.write_patches(tmp_path / "patches", seed=1)
    hits = search(folder, folder / "pink" / "3.png", tmp_path / "out" / "hits.csv", k=6, model=model, mpp=0.5)
    assert hits.table["id"][0] == "pink/3.png" and hits.table["similarity"][0] == pytest.approx(1, abs=1e-3)
    assert hits.table["label"].tolist() == ["pink"] * 6 and hits.table["similarity"].is_monotonic_decreasing
    assert load(hits.path).table["source"].tolist() == hits.table["source"].tolist()
    assert "6 most alike of 24" in hits.summary()

    search(folder, folder / "dark" / "0.png", hits.path, model=model, mpp=0.5)
    hits.path.write_text(hits.path.read_text(encoding="utf-8").replace(",dark,", ",mine,", 1), encoding="utf-8")
    with pytest.raises(InputError, match="holds labels"):
        search(folder, folder / "dark" / "0.png", hits.path, model=model, mpp=0.5)


@pytest.mark.parametrize("query", ["one.tif:192,64", "{folder}/one.tif@192, 64"])
def test_a_position_finds_its_tissue_on_every_slide(tmp_path, model, query):
    for seed, name in enumerate(["one", "two"]):
        made_slides.write_slide(tmp_path / f"{name}.tif", made_slides.picture(seed=seed))
    table = search(tmp_path, query.format(folder=tmp_path), k=30, model=model).table
    assert table["id"][0] == "one.tif@192,64"
    assert (table["x"] >= 192).all() and set(table["slide"]) == {"one", "two"}


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        ("none.png", {}, "no such file"),
        ("one.tif", {}, "or a position"),
        ("one.tif:9999,0", {}, "not on this slide"),
        ("one.tif:0,0", {"k": 0}, "-k 0"),
        ("one.tif:0,0", {"patch_size": 64}, "brings its own"),
        ("one.tif:0,0", {"out": "mine.csv"}, "not written by"),
    ],
)
def test_bad_input_is_refused(tmp_path, model, monkeypatch, query, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").write_text("kept", encoding="utf-8")
    with pytest.raises(InputError, match=message):
        search(made_slides.write_slide(tmp_path / "one.tif"), query, model=model, **options)
    assert (tmp_path / "mine.csv").read_text(encoding="utf-8") == "kept"
