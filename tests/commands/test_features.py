"""Every command on feature files, with their slides and without."""

import json
import shutil

import command_line
import h5py
import made_slides
import numpy as np
import pandas as pd
import pytest
import shapely
import tiny
import torch
from made_features import TILE, TOOLS, lay_tiles, name_tiles, write_cohort, write_features

import fewpatch
from fewpatch import InputError


def list_corners(table, columns=("x", "y")):
    return sorted(table[list(columns)].to_numpy().tolist())


@pytest.fixture(autouse=True)
def no_weights(monkeypatch):
    monkeypatch.setattr("fewpatch.model.published.hub_file", None)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), "TRIDENT")


@pytest.fixture(scope="module")
def trained(cohort):
    return fewpatch.train(cohort[0], cohort[0].with_name("model.safetensors"), features=cohort[1])


@pytest.mark.parametrize("with_slides", [True, False])
@pytest.mark.parametrize("tool", TOOLS)
def test_annotations_label_the_files_own_tiles(tool, with_slides, tmp_path):
    slides, features = write_cohort(tmp_path, tool, [0], with_slides)
    table = fewpatch.load(slides, features=features, mpp=0.5).table
    assert list_corners(table) == sorted(lay_tiles(tool).tolist())
    assert table["label"].tolist() == name_tiles(table[["x", "y"]])


@pytest.mark.slow
@pytest.mark.parametrize("with_slides", [True, False])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_model_maps_new_slides_on_their_own_tiles(tool, with_slides, tmp_path):
    slides, features = write_cohort(tmp_path / "old", tool, with_slides=with_slides)
    model, options = tmp_path / "model.safetensors", ("--mpp", 0.5)
    command_line.succeed("train", slides, "--features", features, "-o", model, *options)
    slides, features = write_cohort(tmp_path / "new", tool, [7], with_slides)
    scored = fewpatch.evaluate(model, slides, tmp_path / "scored", features=features, mpp=0.5)
    assert scored.accuracy == 1 and scored.maps.dice.value > 0.85
    command_line.succeed("predict", model, slides, "--features", features, "-o", tmp_path / "maps", *options)
    tiles = pd.read_csv(tmp_path / "maps/case.7/tiles.csv")
    assert list_corners(tiles, ("minx", "miny")) == sorted(lay_tiles(tool).tolist()) and (tiles["width"] == TILE).all()
    assert tiles["label"].tolist() == name_tiles(tiles[["minx", "miny"]])
    shapes = json.loads((tmp_path / "maps/case.7/tiles.geojson").read_bytes())["features"]
    drawn = [list(shapely.geometry.shape(shape["geometry"]).bounds[:2]) for shape in shapes]
    assert sorted(drawn) == sorted(lay_tiles(tool).tolist())
    area = pd.read_csv(tmp_path / "maps/slides.csv")["area_mm2_tumour"][0]
    assert area == pytest.approx(5 * 0.032**2, rel=0.2 if tool == "CLAM" else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["TRIDENT", "STAMP"])
def test_slide_labels_need_neither_slides_nor_a_resolution(tool, tmp_path):
    normal = tuple(row.replace("a", "b") for row in made_slides.LAYOUT)
    for seed in range(12):
        write_features(tmp_path / "features" / f"{seed}.h5", tool, made_slides.LAYOUT if seed % 2 else normal, seed)
    labels = pd.DataFrame({"slide": [f"{seed}.svs" for seed in range(12)], "label": ["normal", "tumour"] * 6})
    labels[:8].to_csv(tmp_path / "train.csv", index=False)
    labels[8:].to_csv(tmp_path / "test.csv", index=False)
    features, out = tmp_path / "features", tmp_path / "maps"
    model = fewpatch.train(tmp_path / "train.csv", tmp_path / "model.safetensors", features=features).path
    assert fewpatch.evaluate(model, tmp_path / "test.csv", tmp_path / "scored", features=features).accuracy == 1
    assert "µm/px is needed" in fewpatch.predict(model, features, out, features=features).failures[0]
    table = fewpatch.predict(model, features, out, features=features, mpp=0.5).table.set_index("slide")
    table = table.loc[list(map(str, range(12)))]
    assert table["label"].tolist() == labels["label"].tolist()
    assert table["trained_on"].tolist() == ["slide"] * 8 + [""] * 4


def test_a_click_or_a_row_labels_the_tile_under_it(tmp_path):
    slides, features = write_cohort(tmp_path, "CLAM", [0])
    points = [("tumour", [100, 100]), ("stroma", [210, 80]), ("stroma", [400, 300])]
    clicks = [made_slides.feature(label, *point, kind="Point") for label, point in points]
    made_slides.write_geojson(slides / "case.0.geojson", *clicks)
    patches = fewpatch.load(slides, features=features)
    assert list_corners(patches.table) == [[91, 91], [199, 71]] and "lie on no tile" in str(patches.problems)
    frame = pd.DataFrame({"path": slides / "case.0.tif", "x": [90, 195], "y": [85, 70], "extent": 20, "label": "a"})
    assert list_corners(fewpatch.load(frame, features=features).table) == [[91, 91], [199, 71]]
    with pytest.raises(InputError, match="on no tile"):
        fewpatch.load(frame.assign(x=400, y=280), features=features)


def test_corners_in_microns_need_a_resolution_to_meet_annotations(tmp_path):
    slides, features = write_cohort(tmp_path, "STAMP", [0], with_slides=False)
    with pytest.raises(InputError, match="needed to place labels"):
        fewpatch.load(slides, features=features)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"width": 16}, "16 features of uni_v1 from TRIDENT.*12 features"),
        ({"encoder": "conch_v1"}, "conch_v1.*uni_v1"),
        ({"tool": "STAMP"}, "from STAMP.*from TRIDENT"),
    ],
)
def test_other_features_are_refused(other, message, cohort, trained, tmp_path):
    slides, features = cohort[0], shutil.copytree(cohort[1], tmp_path / "features")
    write_features(features / "case.2.h5", **{"tool": "TRIDENT"} | other)
    with pytest.raises(InputError, match=message):
        fewpatch.train(slides, tmp_path / "model.safetensors", features=features)
    with pytest.raises(InputError, match=message):
        fewpatch.evaluate(trained.path, slides / "case.2.tif", tmp_path / "scored", features=features)
    with pytest.raises(InputError, match=message):
        fewpatch.predict(trained.path, slides / "case.2.tif", tmp_path / "maps", features=features)


def test_what_needs_a_network_is_refused(cohort, trained, model, tmp_path):
    slides, features = cohort
    for options in {"recipe": "best"}, {"backbone": "uni"}, {"init": model}, {"patch_size": 64}:
        with pytest.raises(InputError, match="--features"):
            fewpatch.train(slides, tmp_path / "model.safetensors", features=features, **options)
    for refused in (
        lambda: fewpatch.predict(trained.path, slides, tmp_path / "maps"),
        lambda: fewpatch.predict(trained.path, slides, tmp_path / "maps", features=features, stride=16),
        lambda: fewpatch.predict(model, slides, tmp_path / "maps", features=features),
        lambda: fewpatch.evaluate(model, slides, tmp_path / "scored", features=features),
        lambda: fewpatch.classify(trained.path, np.zeros((TILE, TILE, 3), np.uint8)),
        lambda: fewpatch.export(trained.path, tmp_path / "exported", to="onnx"),
        lambda: fewpatch.embed(slides, model=trained.path),
        lambda: trained.model(torch.zeros(1, 3, TILE, TILE)),
        lambda: fewpatch.load(tiny.write_patches(tmp_path / "patches")[0], features=features),
    ):
        with pytest.raises(InputError, match="--features"):
            refused()


@pytest.mark.slow
def test_a_missing_file_fails_its_slide_alone_and_a_new_one_is_scanned_again(cohort, trained, tmp_path):
    slides, features = cohort[0], shutil.copytree(cohort[1], tmp_path / "features")
    (features / "case.1.h5").unlink()
    with pytest.raises(InputError, match=r"no feature file for 1 slide: case\.1\.tif"):
        fewpatch.load(slides, features=features)
    first = fewpatch.predict(trained.path, slides, tmp_path / "maps", features=features)
    assert (first.scanned, first.failed) == (2, 1)
    write_features(features / "case.2.h5", "TRIDENT", seed=50)
    second = fewpatch.predict(trained.path, slides, tmp_path / "maps", features=features)
    assert (second.scanned, second.skipped) == (1, 1)


@pytest.mark.slow
def test_training_slides_are_known_by_their_features_alone(cohort, trained, tmp_path):
    features = cohort[1]
    table = fewpatch.predict(trained.path, features, tmp_path / "maps", features=features, mpp=0.5).table
    assert table["trained_on"].tolist() == ["slide"] * 3


def test_namesakes_are_told_apart_by_their_folders(tmp_path):
    for seed, patient in enumerate(["p1", "p2"]):
        made_slides.write_slide(tmp_path / "slides" / patient / "he.tif", made_slides.picture(cell=80, seed=seed))
    write_features(tmp_path / "features" / "p1" / "he.h5", "STAMP")
    with pytest.raises(InputError, match="could be of"):
        fewpatch.load(tmp_path / "slides", features=shutil.copytree(tmp_path / "features/p1", tmp_path / "flat"))
    with pytest.raises(InputError, match="no feature file"):
        fewpatch.load(tmp_path / "slides/p2/he.tif", features=tmp_path / "features", tiles="all")
    write_features(tmp_path / "features" / "p2" / "he.h5", "STAMP", seed=1)
    table = fewpatch.load(tmp_path / "slides", features=tmp_path / "features", tiles="all").table
    assert (table["source"].str.contains("p2/") == table["feature_file"].str.contains("p2/")).all()


@pytest.mark.slow
def test_search_suggest_and_compare_use_the_files(tmp_path):
    slides, features = write_cohort(tmp_path, "CLAM")
    hits = fewpatch.search(slides, "case.0.tif:66,60", k=8, features=features).table
    assert hits["id"][0] == "case.0.tif@59,59" and name_tiles(hits[["x", "y"]]) == ["tumour"] * 8
    options = {"data": slides, "features": features, "changes": {"budgets": [4], "folds": 3, "seeds": 1}}
    assert fewpatch.compare("more-labels", tmp_path / "compared", **options).results["accuracy"].min() > 0.9
    for path in slides.glob("*.geojson"):
        path.unlink()
    table = fewpatch.suggest(slides, tmp_path / "round.csv", n=10, features=features).table
    table.assign(label=name_tiles(table[["x", "y"]])).to_csv(tmp_path / "round.csv", index=False)
    assert list_corners(fewpatch.load(tmp_path / "round.csv", features=features).table) == list_corners(table)
    model = fewpatch.train(tmp_path / "round.csv", tmp_path / "model.safetensors", features=features).model
    patches = fewpatch.load(slides, features=features, tiles="all")
    found = fewpatch.classify(model, patches).table
    assert (found["prediction"] == name_tiles(found[["x", "y"]])).mean() > 0.95


@pytest.mark.slow
def test_embed_writes_tridents_layout_which_trains_a_model(model, tmp_path):
    slides, out = write_cohort(tmp_path, "CLAM")[0], tmp_path / "embedded"
    made_slides.write_geojson(slides / "case.2.geojson", made_slides.feature("tumour", 101, 103, kind="Point"))
    embedded = fewpatch.embed(slides, out, model=model)
    own = embedded.table["source"].str.endswith("case.2.tif")
    with h5py.File(out / "case.2.h5") as file:
        assert sorted(file["coords"][:].tolist()) == sorted(lay_tiles("TRIDENT").tolist())
        assert np.array_equal(file["coords"], embedded.table[["x", "y"]][own])
        assert np.array_equal(file["features"], embedded.features[own]) and file["features"].dtype == np.float32
        stated = file["coords"].attrs
        assert (stated["patch_size"], stated["patch_size_level0"], stated["target_magnification"]) == (32, 32, 20)
    written = (out / "case.2.h5").stat().st_mtime_ns
    assert fewpatch.embed(slides, out, model=model).patches == embedded.patches == 3 * 44
    assert (out / "case.2.h5").stat().st_mtime_ns == written
    again = fewpatch.train(slides, tmp_path / "again.safetensors", features=out)
    assert again.estimate.accuracy > 0.95
    assert not fewpatch.predict(again.path, out, tmp_path / "maps", features=out).failed
    with pytest.raises(InputError, match="was not written by `fewpatch embed`"):
        fewpatch.embed(slides, tmp_path / "features", model=model)


def test_embed_gives_namesakes_files_that_are_found_again(model, tmp_path):
    for seed, name in enumerate(["p1/he.tif", "p2/he.tif", "p2/he.tiff"]):
        made_slides.write_slide(tmp_path / "slides" / name, made_slides.picture(cell=80, seed=seed))
    fewpatch.embed(tmp_path / "slides", tmp_path / "out", model=model)
    table = fewpatch.load(tmp_path / "slides", features=tmp_path / "out", tiles="all").table
    assert (table["source"].str.replace("/slides/", "/out/") + ".h5" == table["feature_file"]).all()


def test_embed_writes_a_table_and_an_array_for_loose_patches(model, tmp_path):
    _, table = tiny.write_patches(tmp_path / "patches", per_class=2)
    embedded = fewpatch.embed(table, tmp_path / "out", model=model, mpp=0.5)
    patches, encoder = fewpatch.load(table), fewpatch.load_model(model).encoder
    expected = encoder(torch.from_numpy(np.stack([image for image, _ in patches]))).detach()
    np.testing.assert_allclose(np.load(tmp_path / "out/patches.npy"), expected, atol=0.03, rtol=0.03)
    assert np.array_equal(np.load(tmp_path / "out/patches.npy"), embedded.features)
    assert pd.read_csv(tmp_path / "out/patches.csv")["path"].tolist() == patches.table["id"].tolist()
