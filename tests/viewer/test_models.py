"""The map on show, the saved model, `train` on the export and `predict` all agree."""

import shlex
import shutil
from pathlib import Path

import made_maps as made
import made_slides
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import tiny
import torch
from PIL import Image
from viewing import opened, until

from fewpatch.cli import main
from fewpatch.commands.load import load
from fewpatch.commands.predict import predict
from fewpatch.commands.train import train
from fewpatch.maps.scan_files import read_scan
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.model import load_model
from fewpatch.viewer.learning import fine_maps, token_cache, trainer

pytestmark = pytest.mark.slow

BLOOD = shapely.box(64, 192, 192, 256)


@pytest.fixture(autouse=True)
def no_background_fit(monkeypatch):
    """The quick fit stays on show until a test asks for the exact one."""
    monkeypatch.setattr(trainer, "QUIET_S", 3600)


@pytest.fixture
def lesions(tmp_path):
    for seed, case in enumerate(["P1", "P2"]):
        shapes = {"stroma": made.TISSUE, "tumour": made.LESION, "blood": BLOOD}
        made.write_slide(tmp_path / "slides" / case / "HE.svs", seed=seed, **shapes)
    return tmp_path / "slides"


def paint_both(viewer):
    viewer.paint("tumour", [(290, 100), (350, 120)], 12)
    viewer.paint("stroma", [(60, 60), (240, 60), (240, 170), (390, 170)], 12)


def find_outline(viewer, fine, name):
    area = shapely.Polygon()
    for ring in next(one["rings"] for one in fine["outlines"] if one["target"] == viewer.target(name)):
        area ^= shapely.Polygon(zip(ring[::2], ring[1::2], strict=True))
    return area


def train_as_told(command, out, init=None):
    """What an exported command does, on the tiny network."""
    words = shlex.split(command)
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    changes = {"head.estimate_folds": 0} if flags.get("--set") == "head.estimate_folds=0" else {}
    sizes = {"patch_size": int(flags["--patch-size"]), "at_mpp": float(flags["--at-mpp"])} if len(flags) > 2 else {}
    return train(words[2], out, recipe=tiny.recipe(), init=init, changes=changes, device="cpu", **sizes).model


def assert_same_model(saved, trained):
    assert saved.classes == trained.classes and saved.token_head is not None
    torch.testing.assert_close(saved.state_dict(), trained.state_dict(), rtol=0, atol=0)


def assert_predict_gives_the_screen(viewer, path, out):
    name = "tumour"
    target, slide = viewer.target(name), viewer.session.slides[1]
    fine, planes = viewer.fine(1, shown=target), viewer.overlay(1, shown=target)
    areas, state = viewer.get("slides/1/areas").json(), viewer.get("state").json()
    predict(path, slide.path, out, device="cpu")
    scan, levels = read_scan(out / "HE"), tifffile.imread(out / "HE" / "probabilities.ome.tif")[:-1]
    classes = scan.method.classes
    assert fine["stage"] == state["map"]["stage"] == "exact" and fine["step"] == scan.map.step
    np.testing.assert_allclose(fine["planes"][2], levels[classes.index(name)].astype(int), atol=8)  # precision differs
    np.testing.assert_array_equal(fine["planes"][0] != 255, levels.any(0))
    tiles = pd.read_csv(out / "HE" / "tiles.csv").set_index(["minx", "miny"])[f"prob_{name}"]
    corners = pd.MultiIndex.from_frame(viewer.session.pool.table[["x", "y"]].iloc[viewer.session.spans[1]])
    np.testing.assert_allclose(planes[3] / 255, tiles[corners], atol=0.01)
    targets = [viewer.target(name) for name in classes]
    np.testing.assert_allclose(
        np.array(areas["mm2"])[targets], scan.areas_mm2[:-1], atol=1.5 * scan.map.step_um**2 / 1e6
    )
    assert [tuple(state["classes"][target]["colour"]) for target in targets] == list(scan.colours)


def test_two_strokes_give_an_outline_at_once(lesions):
    with opened(lesions, made.SIDE) as viewer:
        assert viewer.fine() is None and viewer.get("state").json()["map"]["stage"] == "none"
        paint_both(viewer)
        viewer.paint("blood", [(80, 220), (170, 230)], 12)
        fine = viewer.fine(1)
        assert fine["stage"] == "provisional" and made.dice(find_outline(viewer, fine, "tumour"), made.LESION) > 0.85
        part = viewer.fine(1, box=(250, 70, 100, 600))
        assert (part["x"], part["y"], part["columns"]) == (240, 64, 7)
        np.testing.assert_array_equal(part["planes"], fine["planes"][:, 4:, 15:22])
        assert viewer.get("slides/1/areas").json()["mm2"][0] == pytest.approx(made.mm2(made.LESION), rel=0.2)
        assert viewer.fine(1, box=(0, 0, 10**5, 10**5)) is None


def test_a_large_slides_areas_come_from_a_sample_of_its_fine_map(tmp_path, monkeypatch):
    monkeypatch.setattr(fine_maps, "MAX_TILES_IN_VIEW", 60)
    tissue, lesion = shapely.box(32, 32, 1000, 900), made.LESION | shapely.box(100, 400, 700, 800)
    with opened(
        made.write_slide(tmp_path / "one.tif", (1100, 1000), stroma=tissue, tumour=lesion), made.SIDE
    ) as viewer:
        paint_both(viewer)
        until(lambda: viewer.get("slides/0/areas").json()["complete"])
        areas = viewer.get("slides/0/areas").json()
        assert viewer.fine() is None and areas["by"] == "sample"
    assert areas["mm2"] == pytest.approx([made.mm2(lesion), made.mm2(tissue - lesion)], rel=0.15)


@pytest.mark.parametrize("labels", ["strokes", "strokes and tiles", "tiles"])
def test_the_saved_model_is_that_of_train_and_gives_the_screen(lesions, tmp_path, labels):
    with opened(lesions, made.SIDE) as viewer:
        assert "two classes" in viewer.http.post("/api/model").json()["detail"]
        viewer.change("add", name="unused")
        if "strokes" in labels:
            paint_both(viewer)
            viewer.paint(None, [(240, 100)], 20)
            viewer.paint("blood:red", [(80, 220), (170, 230)], 12, slide=1)
        if "tiles" in labels:
            for slide in 0, 1:
                viewer.label("tumour", viewer.row(320, 64, slide))
                viewer.label("stroma", *(viewer.row(x, y, slide) for x in range(0, 256, 64) for y in (0, 64, 128)))
        viewer.row(64, 64, slide=1)
        saved, exported = viewer.post("model"), viewer.post("export")
        viewer.settle()
        assert_predict_gives_the_screen(viewer, saved["path"], tmp_path / "maps")
    assert labels == "strokes" or "--set" not in exported["command"]
    model, trained = load_model(saved["path"]), train_as_told(exported["command"], tmp_path / "trained")
    assert_same_model(model, trained)
    assert labels == "tiles" or model.colours == trained.colours  # a table of patches holds no colours
    assert not any(word in Path(saved["path"]).read_bytes() for word in (b"HE.svs", tmp_path.name.encode()))


def test_corrected_annotations_train_the_same_model_from_beside_their_slide(tmp_path):
    slide = made.outlined_slide(tmp_path / "slides" / "one.tif", made.disc(150, 170, 170))
    with opened(slide, made.SIDE) as viewer:
        viewer.paint("tumour", [(200, 170), (330, 210)], 25)
        saved, exported = viewer.post("model"), viewer.post("export")
    assert "labels.csv" in exported["command"] and "in place of" in exported["notes"][0]
    shutil.copy(Path(exported["paths"][1], "one.geojson"), slide.parent)
    command = exported["command"].replace(exported["paths"][0], str(slide))
    assert_same_model(load_model(saved["path"]), train_as_told(command, tmp_path / "trained"))


def test_small_pictures_are_painted_on_and_train_the_same_model(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    Image.fromarray(made.paint(stroma=made.TISSUE, tumour=made.LESION)).save(folder / "region.png")
    with opened(folder, None) as viewer:
        assert "--as-slides" in viewer.get("setup").json()["notes"][0]
    with opened(folder, made.SIDE, as_slides=True) as viewer:
        paint_both(viewer)
        saved, exported = viewer.post("model"), viewer.post("export")
        assert made.dice(find_outline(viewer, viewer.fine(), "tumour"), made.LESION) > 0.85
    assert_same_model(load_model(saved["path"]), train_as_told(exported["command"], tmp_path / "trained"))
    tiles = load(exported["paths"][0])
    assert tiles.size_px == made.SIDE and (tiles.table["x"] >= 0).all()


@pytest.mark.parametrize(("name", "read"), [("?", "no label"), ("1.0", "1")])
def test_a_class_that_a_table_would_misread_is_not_dropped_or_changed(slides, name, read):
    with opened(slides) as viewer:
        for x, label in (64, "purple"), (192, "pink"), (224, name):
            viewer.label(label, viewer.row(x, 64))
        for path in "model", "export":
            assert f"the class {name} as {read}." in viewer.http.post(f"/api/{path}").json()["detail"]


def test_the_exact_fit_follows_in_a_pause_and_gives_way_to_a_change(lesions, monkeypatch):
    with opened(lesions, made.SIDE) as viewer:
        paint_both(viewer)
        before = viewer.get("state").json()["map"]
        monkeypatch.setattr(trainer, "QUIET_S", 0)
        viewer.settle(hurry=False)
        viewer.change("skip", rows=[0])
        after = viewer.get("state").json()["map"]
        assert (before["stage"], after["stage"]) == ("provisional", "exact") and before["version"] != after["version"]
        monkeypatch.setattr(trainer, "QUIET_S", 3600)
        viewer.paint("blood", [(80, 220), (170, 230)], 12)
        assert viewer.fine()["stage"] == "provisional"
        assert load_model(viewer.post("model")["path"]).classes == ("blood", "stroma", "tumour")


@pytest.mark.parametrize("kind", ["kernel", "linear", "proxies", "plain"])
def test_corrections_add_to_a_given_model(fine_model, lesions, tmp_path, kind):
    model = load_model(fine_model)
    if kind != "kernel":
        embedding = None if kind == "plain" else 8
        torch.manual_seed(0)
        model.head = Head(HeadInfo(embedding=embedding, proxies=kind == "proxies"), model.encoder.width, 2)
    model.save(given := tmp_path / "given.safetensors")
    with opened(lesions, made.SIDE, given) as viewer:
        assert viewer.get("state").json()["map"]["stage"] == "model"
        before, tiles = viewer.fine(1), viewer.overlay(1)
        viewer.paint("blood", [(80, 220), (170, 230)], 20)
        fine = viewer.fine(1)
        assert made.dice(find_outline(viewer, fine, "blood"), BLOOD) > 0.7
        assert made.dice(find_outline(viewer, fine, "tumour"), made.LESION) > 0.8
        assert viewer.overlay(1)[1][viewer.row(64, 192, 1) - viewer.session.spans[1].start] == 2
        np.testing.assert_array_equal(viewer.fine(1, from_model=True)["planes"], before["planes"])
        np.testing.assert_array_equal(viewer.overlay(1, from_model=True), tiles)
        assert "keeps stroma and tumour apart" in viewer.send("merge", target=0, into=1).json()["detail"]
        path = viewer.post("model")["path"]
        assert_predict_gives_the_screen(viewer, path, tmp_path / "maps")
    saved = load_model(path)
    assert saved.classes == ("stroma", "tumour", "blood") and saved.colours[:2] == model.colours
    assert np.isin(model.leakage.content, saved.leakage.content).all() and saved.provenance["estimate"] is None


def test_labels_of_images_correct_a_given_models_fine_map_too(fine_model, lesions, tmp_path):
    (folder := tmp_path / "patches" / "blood").mkdir(parents=True)
    for seed in range(3):
        tifffile.imwrite(
            folder / f"{seed}.tif", made.paint((made.SIDE, made.SIDE), seed, blood=shapely.box(0, 0, 64, 64))
        )
    for name in "stroma", "tumour":
        tifffile.imwrite(folder.with_name(f"{name}.tif"), made.paint((64, 64), **{name: shapely.box(0, 0, 64, 64)}))
    with opened(folder.parent, made.SIDE, fine_model) as viewer:
        saved = load_model(viewer.post("model")["path"])
    found = made.segment(saved, lesions / "P1" / "HE.svs").map
    assert made.dice(made.mapped(found, "blood"), BLOOD) > 0.7


def test_an_encoder_is_trained_from_as_by_init(lesions, tmp_path):
    encoder = load_model(tiny.trained_model(tmp_path, made.SIDE))
    encoder.classes, encoder.colours, encoder.token_head = (), (), None
    encoder.head = Head(HeadInfo(), encoder.encoder.width, 0)
    encoder.save(path := tmp_path / "encoder.safetensors")
    with opened(lesions, made.SIDE, path) as viewer:
        paint_both(viewer)
        saved, command = load_model(viewer.post("model")["path"]), viewer.post("export")["command"]
    assert_same_model(saved, train_as_told(command, tmp_path / "trained", init=path))


def test_one_label_on_another_slide_does_not_wash_the_map_out(slides):
    with opened(slides) as viewer:
        viewer.label("purple", viewer.row(64, 64))
        viewer.label("pink", viewer.row(192, 64))
        before = viewer.overlay()[2].mean()
        viewer.label("purple", viewer.row(192, 64, slide=1))  # which the first slide's labels would call pink
        assert viewer.get("accuracy").json()["estimate"] and viewer.session.learner.temperature == 1
        viewer.settle()
        assert viewer.session.trainer.finish().model.head.temperature == 1
        assert viewer.overlay()[2][viewer.row(64, 64)] < max(2 * before, 100)


def test_a_stroke_on_another_slide_does_not_wash_the_fine_map_out(lesions):
    made.write_slide(lesions / "P3" / "HE.svs", seed=2)
    with opened(lesions, made.SIDE) as viewer:
        paint_both(viewer)
        viewer.paint("tumour", [(100, 220)], 12, slide=1)  # on blood
        viewer.paint("stroma", [(300, 110)], 4, slide=2)  # a slip
        viewer.settle()
        likeliest, uncertainty, _ = viewer.fine()["planes"]
    assert uncertainty[likeliest != 255].mean() < 128


@pytest.mark.parametrize("kind", ["images", "slide"])
def test_the_command_after_saving_works_where_files_state_no_resolution(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    if kind == "images":
        data, mpp = tiny.write_patches(tmp_path / "my patches", per_class=3)[0], None
    else:
        data, mpp = made_slides.annotated_slide(tmp_path / "my slide.tif", mpp=None), 0.5
    with opened(data, mpp=mpp) as viewer:
        reply = viewer.post("model")
    assert bool(reply["notes"]) == (kind == "images")
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(reply["command"])[1:])
    assert list(Path("predictions").glob("*.csv"))


def test_tokens_are_kept_within_their_bound(lesions, monkeypatch):
    with opened(lesions, made.SIDE) as viewer:
        encoder = viewer.session.embedder.encoder
    monkeypatch.setattr(token_cache, "MAX_BYTES", 5 * 2 * encoder.token_width * encoder.token_side**2)
    cache = token_cache.TokenCache(encoder, viewer.session.pool, viewer.session.history.canvases, "cpu")
    cache.encode(tiles := [token_cache.Tile(0, x, 64) for x in range(0, 448, 64)])
    assert [cache.get(tile) is not None for tile in tiles] == [False] * 2 + [True] * 5
