import os
import shutil

import made_slides
import numpy as np
import pytest
import tiny
from PIL import Image
from viewing import opened

from fewpatch.commands.load import load
from fewpatch.errors import InputError
from fewpatch.viewer import session
from fewpatch.viewer.labels import snapshot


@pytest.mark.slow
def test_labels_survive_a_moved_folder_a_renamed_slide_and_an_absent_one(slides, tmp_path):
    with opened(slides) as viewer:
        viewer.label("purple", viewer.row(64, 64))
        viewer.label("pink", viewer.row(192, 96, slide=1))
    moved = slides.rename(tmp_path / "déplacé ici")
    (moved / "one.tif").rename(moved / "z.tif")
    with opened(moved / "z.tif") as viewer:
        assert viewer.labels() == {"z.tif@64,64": "purple"}
        assert "kept in the store: 1" in viewer.get("setup").json()["notes"][-1]
    with opened(moved) as viewer:
        assert viewer.labels() == {"z.tif@64,64": "purple", "two.tif@192,96": "pink"}


@pytest.mark.slow
def test_labels_keep_their_centre_at_another_size_and_a_correction_there_comes_back(slides):
    with opened(slides) as viewer:
        viewer.label("purple", viewer.row(96, 96), viewer.row(96, 128))
    with opened(slides, size_px=48) as viewer:
        assert viewer.labels() == {"one.tif@88,88": "purple", "one.tif@88,120": "purple"}
        viewer.label("pink", viewer.row(88, 88))
        assert (viewer.overlay()[1] != 255).all()
    with opened(slides) as viewer:
        assert viewer.labels() == {"one.tif@96,96": "pink", "one.tif@96,128": "purple"}


@pytest.mark.slow
def test_annotations_are_neither_doubled_nor_restored_over_a_correction(tmp_path):
    slide = made_slides.annotated_slide(tmp_path / "one.tif")
    with opened(slide) as viewer:
        expected = viewer.labels()
        assert sorted(expected.values()) == ["a"] * 20 + ["b"] * 24
        viewer.label("b", viewer.row(64, 64))
        viewer.label(None, viewer.row(192, 64))
        viewer.undo(viewer.label("a", viewer.row(224, 64)))
        viewer.change("rename", name="tumour", target=0)
        viewer.change("add", name="a")
    expected = {key: name.replace("a", "tumour") for key, name in expected.items()} | {"one.tif@64,64": "b"}
    del expected["one.tif@192,64"]
    with opened(slide) as viewer:
        assert viewer.labels() == expected
        assert viewer.session.history.now.classes.names == ("tumour", "b", "a")
    with opened(slide, size_px=64) as viewer:
        found = viewer.labels()
        assert found["one.tif@48,48"] == "b" and found["one.tif@128,64"] == "tumour"
        assert not {"one.tif@64,64", "one.tif@192,64"} & set(found)


@pytest.mark.slow
def test_an_image_is_known_by_its_pixels_and_at_another_size_by_its_name(tmp_path):
    folder = tiny.write_patches(tmp_path / "all")[0] / "dark"
    with opened(folder) as viewer:
        viewer.label("x", 0, 1, 2)
    with opened(folder, size_px=24) as viewer:
        assert viewer.labels() == dict.fromkeys(["0.png", "1.png", "2.png"], "x")
    (folder / "0.png").rename(folder / "new.png")
    Image.fromarray(tiny.patch("pink", np.random.default_rng(9))).save(folder / "1.png")
    with opened(folder) as viewer:
        assert viewer.labels() == {"new.png": "x", "2.png": "x"}
    assert load(folder).problems == ()  # the project folder is not taken for a class


def test_undoing_an_older_action_leaves_a_newer_one(slides):
    with opened(slides) as viewer:
        first = viewer.label("purple", viewer.row(64, 64), viewer.row(96, 64))
        viewer.label("pink", viewer.row(64, 64))
        viewer.undo(first)
        assert viewer.labels() == {"one.tif@64,64": "pink"}


def test_a_label_that_the_store_refuses_is_not_shown(slides):
    with opened(slides) as viewer:
        viewer.label("purple", 0)
        shutil.move(slides / session.PROJECT / session.STORE, slides / "elsewhere")
        reply = viewer.send("label", target=0, rows=[1])
        assert reply.status_code == 500 and "labels.sqlite" in reply.json()["detail"]
        assert len(viewer.labels()) == 1


def test_a_second_viewer_on_one_project_is_refused(tmp_path):
    with session.open_project(tmp_path), pytest.raises(InputError, match="--project"), session.open_project(tmp_path):
        pass


def test_labels_of_read_only_data_go_to_the_data_folder_and_stay_there(slides, tmp_path, monkeypatch):
    monkeypatch.setattr(session.platformdirs, "user_data_path", lambda name: tmp_path / "own")
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: False)
        folder = session.default_project(slides)
    assert folder.is_relative_to(tmp_path / "own")
    assert session.default_project(slides) == slides / "fewpatch-labels"
    with session.open_project(folder):
        assert session.default_project(slides) == folder


def test_past_the_limit_classes_share_the_fit_and_a_click_is_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_FITTED_LABELS", 6)
    with opened(made_slides.annotated_slide(tmp_path / "one.tif")) as viewer:
        viewer.label("b", row := viewer.row(64, 64))
        now = viewer.session.history.now
        assert now.training[0] == row and np.bincount(now.targets[now.training]).tolist() == [3, 3]


@pytest.mark.slow
def test_a_correction_covers_every_smaller_tile_within_it(tmp_path):
    slide = made_slides.annotated_slide(tmp_path / "one.tif")
    with opened(slide, size_px=16) as viewer:
        before = viewer.labels()
    with opened(slide) as viewer:
        viewer.label("b", viewer.row(96, 96))
        viewer.label(None, viewer.row(224, 96))
        viewer.label("b", viewer.row(288, 96))  # which the annotation says too
    gone = {f"one.tif@{x},{y}" for x in (96, 112, 224, 240) for y in (96, 112)}
    assert gone < set(before)
    expected = {name: label for name, label in before.items() if name not in gone}
    with opened(slide, size_px=16) as viewer:
        assert viewer.labels() == expected | {"one.tif@104,104": "b", "one.tif@296,104": "b"}
