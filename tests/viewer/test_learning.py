import io
import shutil
import threading
from pathlib import Path

import made_features
import made_slides
import numpy as np
import pandas as pd
import pytest
import tiny
from PIL import Image
from viewing import SIDE, opened, until

from fewpatch.commands.load import load
from fewpatch.commands.predict import predict
from fewpatch.commands.train import train
from fewpatch.commands.view import view
from fewpatch.errors import InputError
from fewpatch.inference.projection import FeatureSet
from fewpatch.retrieval import pool as pools
from fewpatch.viewer.labels import training_data


def label_some(viewer, purple="purple", pink="pink"):
    for slide in 0, 1:
        viewer.label(purple, viewer.row(64, 64, slide), viewer.row(96, 192, slide))
        viewer.label(pink, viewer.row(192, 64, slide), viewer.row(320, 160, slide))


def is_pink(viewer):
    return (viewer.session.pool.table["x"] >= 192).to_numpy()


def test_the_estimate_learns_no_projection_from_a_held_out_slide(slides, monkeypatch):
    learnt_from, real = [], FeatureSet.fit_projection

    def record(known, rows=None):
        learnt_from.append(sorted(set(known.patches.table["slide"].iloc[slice(None) if rows is None else rows])))
        return real(known, rows)

    with opened(slides) as viewer:
        monkeypatch.setattr(FeatureSet, "fit_projection", record)
        label_some(viewer)
        assert "by slide" in viewer.get("accuracy").json()["estimate"]["method"]
    assert sorted(learnt_from) == [["one"], ["two"]]


@pytest.mark.slow
def test_the_overlay_follows_the_labels_and_is_never_stored(slides):
    with opened(slides) as viewer:
        viewer.label("purple", viewer.row(64, 64))
        assert (viewer.overlay()[1] == 255).all() and viewer.get("accuracy").json()["estimate"] is None
        label_some(viewer)
        assert (viewer.overlay(1)[1] == is_pink(viewer)[viewer.session.spans[1]]).all()
        accuracy = viewer.get("accuracy").json()
        assert "by slide" in accuracy["estimate"]["method"]
        assert accuracy["slides"] == [{"slide": name, "right": 4, "labels": 4} for name in ("one", "two")]
        label_some(viewer, "pink", "purple")
        assert (viewer.overlay(1)[1] != is_pink(viewer)[viewer.session.spans[1]]).all()
    with opened(slides) as viewer:
        assert len(viewer.labels()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("most_boxes", [1000, 1])
def test_train_reads_the_exported_sheet_and_geojson(tmp_path, monkeypatch, most_boxes):
    monkeypatch.setattr(training_data, "MAX_BOXES", most_boxes)
    folder = tmp_path / "slides"
    for seed, name in enumerate(["one", "two"]):  # with bounds, from which QuPath measures
        made_slides.write_leica(folder / f"{name}.scn", made_slides.picture(seed=seed), 32, 32)
    with opened(folder) as viewer:
        label_some(viewer, '=1+1, "é"', "<b>007")
        viewer.label("<b>007", viewer.row(96, 64), viewer.row(96, 96), viewer.row(128, 64))
        sheet, qupath = viewer.post("export")["paths"]
        expected = viewer.labels()
    assert "'=1+1" in (folder / "fewpatch-labels" / "labels.csv").read_text(encoding="utf-8")
    shutil.copytree(qupath, folder, dirs_exist_ok=True)
    for data in sheet, folder:
        table = load(data, size_px=SIDE).table
        assert dict(zip(table["id"], table["label"], strict=True)) == expected
        model = train(data, tmp_path / "m.safetensors", recipe=tiny.recipe(), patch_size=SIDE, device="cpu").model
        assert model.provenance["labels"] == {'=1+1, "é"': 4, "<b>007": 7}


def test_a_patch_folder_is_corrected_and_exported(tmp_path):
    folder, _ = tiny.write_patches(tmp_path / "patches")
    with opened(folder) as viewer:
        viewer.label("pale", 0)
        newest = viewer.get("patches", only="labelled").json()["patches"][0]
        assert (newest["name"], newest["slide"]) == ("dark/0.png", None)
        (sheet,) = viewer.post("export")["paths"]
    assert load(sheet).table["label"].value_counts().to_dict() == {"dark": 7, "pale": 9, "pink": 8}


def test_results_changed_outside_the_viewer_are_kept(slides):
    project = slides / "fewpatch-labels"
    with opened(slides) as viewer:
        label_some(viewer)
        for path in "export", "model", "export", "model":
            viewer.post(path)
        assert not list(project.rglob("*-kept-*"))
        names = "labels.csv", "model.safetensors", "qupath/one.geojson"
        for name in names:
            (project / name).write_bytes(name.encode())
        for path in "export", "model":
            viewer.post(path)
    kept = {path.name: path.read_text(encoding="utf-8") for path in project.rglob("*-kept-*")}
    assert kept == {Path(name).name.replace(".", "-kept-1."): name for name in names}
    assert len(pd.read_csv(project / "labels.csv")) == 8


def test_the_export_keeps_a_resolution_that_only_a_sheet_stated(tmp_path):
    made_slides.write_slide(tmp_path / "one.tif", made_slides.picture(), mpp=None)
    (tmp_path / "s.csv").write_text("path,label,x,y,mpp\none.tif,a,64,64,0.25\none.tif,b,192,64,0.25\n", "utf-8")
    with opened(tmp_path / "s.csv") as viewer:
        sheet = pd.read_csv(viewer.post("export")["paths"][0])
    assert sheet[["extent", "mpp"]].to_numpy().tolist() == [[32, 0.25]] * 2


@pytest.mark.slow
def test_suggestions_and_look_alikes(slides):
    with opened(slides) as viewer:

        def rows(path, **query):
            return [patch["row"] for patch in viewer.get(path, **query).json()["patches"]]

        first, second, third, *_ = rows("suggestions")
        viewer.label("x", first)
        viewer.change("skip", rows=[second])
        assert rows("suggestions", keep=[first, second, third])[0] == third
        assert sorted(rows("suggestions", count=200)) == sorted({*range(len(viewer.session.pool))} - {first, second})
        hits = rows(f"patches/{(query := viewer.row(192, 64))}/similar", count=20)
        assert is_pink(viewer)[hits].all() and query not in hits and set(viewer.session.owners[hits]) == {0, 1}
        viewer.label("pink", *hits[:5])
        assert rows(f"patches/{query}/similar", count=5, unlabelled=True) == [r for r in hits[5:] if r != first][:5]
    with opened(slides) as viewer:
        assert second not in rows("suggestions", count=200)


def test_labelling_needs_no_embedding_and_the_slide_on_show_comes_first(slides, monkeypatch, tmp_path):
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pools, "SAMPLE_PATCHES", 8)
    go, order = threading.Event(), []

    def prepare(session):
        keep = session.embedder._keep
        session.embedder._keep = lambda projection, some: (
            go.wait(30),
            order.append(some.rows),
            keep(projection, some),
        )

    with opened(slides, wait=False, prepare=prepare) as viewer:
        label_some(viewer)  # which leaves the second slide on show
        assert viewer.get("state").json()["embedded"] == 0 and (viewer.overlay()[0] != 255).sum() == 4
        go.set()
        until(lambda: not viewer.session.embedder.running)
        session = viewer.session
    assert {*order[0], *order[1]} >= {*session.history.now.training}
    later = session.owners[np.concatenate(order[2:])]
    assert later[0] == 1 and (np.diff(later) <= 0).all() and session.embedder.ready.all()


def test_a_slide_that_fails_late_does_not_stop_the_others(slides, monkeypatch, tmp_path):
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pools, "SAMPLE_PATCHES", 8)

    def prepare(session):
        read = session.pool.reader.slides[0].read

        def failing(*box):
            if session.embedder.projection:
                raise InputError("one.tif: damaged")
            return read(*box)

        session.pool.reader.slides[0].read = failing

    with opened(slides, prepare=prepare) as viewer:
        state = viewer.get("state").json()
        assert state["problem"] == "one.tif: damaged" and state["slides"][0]["embedded"] <= 8
        assert viewer.session.embedder.ready[viewer.session.spans[1]].all()


def test_pictures_show_the_right_pixels(slides):
    def picture(path, **query):
        return np.asarray(Image.open(io.BytesIO(viewer.get(path, **query).content)), int)

    whole = made_slides.picture()
    with opened(slides) as viewer:
        assert abs(picture("slides/0/tiles/0/1/0") - whole[:256, 256:]).mean() < 2
        assert abs(picture("slides/0/tiles/1/0/0") - whole[::2, ::2]).mean() < 3
        row = viewer.row(192, 64)
        assert abs(picture(f"patches/{row}/picture") - whole[64:96, 192:224]).mean() < 2
        assert abs(picture(f"patches/{row}/picture", surroundings=True) - whole[32:128, 160:256]).mean() < 2


@pytest.mark.parametrize(
    ("options", "message"), [({"recipe": "best"}, "frozen"), ({"port": 70000}, "--port"), ({}, "no such file")]
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        view(tmp_path / "none", **{"recipe": tiny.recipe(), **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_labels_lie_on_a_feature_files_tiles_and_outlast_it(tmp_path):
    slides, features = made_features.write_cohort(tmp_path, "CLAM", [0])
    (slides / "case.0.geojson").unlink()
    with opened(slides) as viewer:
        viewer.label("tumour", viewer.row(64, 64), viewer.row(96, 192))
    with opened(slides, features=features) as viewer:
        viewer.label("stroma", viewer.row(199, 71), viewer.row(327, 167))
        labels = viewer.labels()
        assert sorted(labels) == [f"case.0.tif@{corner}" for corner in ("199,71", "327,167", "59,59", "91,187")]
        assert (viewer.overlay()[1] == is_pink(viewer)).all()
        saved = viewer.post("model")["path"]
    with opened(slides, model=saved, features=features) as viewer:
        assert viewer.labels() == labels and (viewer.overlay(from_model=True)[1] == is_pink(viewer)).mean() > 0.9
    assert not predict(saved, slides, tmp_path / "maps", features=features).failed
