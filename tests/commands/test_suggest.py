import json

import made_slides
import pandas as pd
import pytest
import tiny
from PIL import Image

from fewpatch.commands.load import load
from fewpatch.commands.suggest import suggest
from fewpatch.commands.train import train
from fewpatch.errors import InputError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.trained_model(tmp_path_factory.mktemp("suggest"), side=made_slides.CELL)


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr("fewpatch.model.encoder.find_weights", lambda preset: None)


def read(sheet):
    return pd.read_csv(sheet, dtype=str, keep_default_na=False)


def test_two_rounds_on_patches(tmp_path):
    folder, _ = tiny.write_patches(tmp_path / "data")
    first = suggest(folder, tmp_path / "out" / "one.csv", n=6, backbone="test_resnet", mpp=0.5)
    table = read(first.sheet)
    assert set(table["label"]) == {""} and table["path"].str.startswith("../data/").all()
    assert Image.open(first.contact_sheet).width > 6 * tiny.SIDE and first.qupath is None
    table["label"] = table["path"].str.split("/").str[2]
    assert set(table["label"]) == set(tiny.COLOURS)
    table.to_csv(first.sheet, index=False)
    with pytest.raises(InputError, match="already holds labels"):
        suggest(folder, first.sheet, n=6, backbone="test_resnet")

    trained = train(first.sheet, tmp_path / "model", recipe=tiny.recipe())
    assert trained.model.mpp == 0.5
    second = read(
        suggest(folder, tmp_path / "out" / "two.csv", n=99, model=trained.path, labels=first.sheet, mpp=0.5).sheet
    )
    assert second[["path", "label"]][:6].to_numpy().tolist() == table[["path", "label"]].to_numpy().tolist()
    assert len(second) == second["path"].nunique() == 24 and set(second["label"][6:]) == {""}


def test_a_contact_sheet_among_the_patches_is_not_one_of_them(tmp_path, model):
    folder, _ = tiny.write_patches(tmp_path / "data", per_class=2, side=made_slides.CELL)
    suggest(folder, folder / "next.csv", n=2, model=model)
    assert len(load(folder)) == 6


def test_boxes_classified_in_qupath_give_those_patches(tmp_path, model):
    slide = made_slides.write_leica(tmp_path / "slides" / "s.scn", made_slides.picture(), 64, 64)
    made = suggest(slide.parent, tmp_path / "next.csv", n=4, model=model)
    wanted = set(zip(made.table["x"], made.table["y"], strict=True))
    assert len(wanted) == 4 and wanted <= made_slides.cells()
    assert set(load(made.sheet, size_px=64, at_mpp=0.5).table[["x", "y"]].itertuples(index=False)) == wanted

    boxes = json.loads((made.qupath / "s.suggested.geojson").read_bytes())["features"]
    assert {tuple(min(box["geometry"]["coordinates"][0])) for box in boxes} == {(x - 64, y - 64) for x, y in wanted}
    for box in boxes:
        box["properties"]["classification"] = {"name": "seen", "color": [0, 0, 0]}
    made_slides.write_geojson(slide.with_suffix(".geojson"), *boxes)
    assert set(load(slide, size_px=64).table[["x", "y"]].itertuples(index=False)) == wanted

    rest = suggest(slide, tmp_path / "next.csv", n=99, model=model).table
    assert set(zip(rest["x"], rest["y"], strict=True)) == made_slides.cells() - wanted


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [("s.csv", 0, "-n 0"), ("s.xlsx", 3, "ends in .csv"), ("data.csv", 3, "was not written by")],
)
def test_refusals(tmp_path, model, name, count, message):
    folder, _ = tiny.write_patches(tmp_path / "data", per_class=1)
    with pytest.raises(InputError, match=message):
        suggest(folder, tmp_path / name, n=count, model=model)


def test_labelled_rows_are_not_offered_and_added_columns_are_not_erased(tmp_path):
    _, path = tiny.write_patches(tmp_path / "data", per_class=3)
    table = pd.read_csv(path)
    table.loc[[1, 5], "label"] = ""
    table.to_csv(path, index=False)
    options = {"n": 5, "backbone": "test_resnet", "patch_size": 32}
    offered = suggest(path, tmp_path / "next.csv", **options).table
    assert set(offered["path"]) == set(table["path"][[1, 5]])
    offered.assign(comment="ask").to_csv(tmp_path / "next.csv", index=False)
    with pytest.raises(InputError, match="other changes"):
        suggest(path, tmp_path / "next.csv", **options)


def test_boxes_classified_in_place_are_kept(tmp_path):
    slide, options = (
        made_slides.write_slide(tmp_path / "slides" / "a.tif"),
        {"n": 2, "backbone": "test_resnet", "patch_size": 64},
    )
    [boxes] = suggest(slide, tmp_path / "next.csv", **options).qupath.iterdir()
    classified = boxes.read_text().replace('"name"', '"classification":{"name":"a"},"name"')
    boxes.write_text(classified)
    suggest(slide, tmp_path / "next.csv", **options)
    assert classified in [path.read_text() for path in boxes.parent.iterdir()]
