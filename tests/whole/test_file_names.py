"""A name that is not UTF-8, or leaves no room for an ending, through every command."""

import os
import sys
from pathlib import Path

import made_slides as made
import pandas as pd
import pytest
import tiny
from command_line import CLEAR, FIELD, NETWORK, WITH_LESION, succeed
from viewing import opened

LATIN_1, LONG = os.fsdecode(b"caf\xe9") if sys.platform == "linux" else "café", "n" * 245

pytestmark = pytest.mark.slow


def test_slides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slides = tmp_path / LATIN_1
    for seed, stem in enumerate([LATIN_1, LONG, "c", "d", "e", "f"]):
        layout = CLEAR if seed > 2 else WITH_LESION
        made.annotated_slide(slides / f"{stem}.tif", layout, seed=seed, names={"a": "tumour", "b": "stroma"})
    names = ["café", LONG, "c", "d", "e", "f"]
    calls = pd.DataFrame({"slide": names, "label": ["lesion"] * 3 + ["clear"] * 3, "patient": list("pqrstu")})
    calls.to_csv("calls.csv", index=False)
    calls[["slide", "patient"]].to_csv(slides / "patients.csv", index=False)
    assert "Patients: 6" in succeed("inspect", slides, "-o", "seen", *FIELD).out
    succeed("train", slides, "-o", "model", *NETWORK, *FIELD)
    succeed("evaluate", "model", slides, "-o", "scored")
    succeed("pretrain", slides, "-o", "encoder", *NETWORK, *FIELD, "--set", "loop.epochs=1")
    succeed("embed", slides, "--model", "model")
    for seed, stem in enumerate([LATIN_1, LONG, "c", "d", "e", "f"]):  # new tissue, which the model has not seen
        made.write_slide(slides / f"{stem}.tif", made.picture(CLEAR if seed > 2 else WITH_LESION, seed=seed + 10))
        (slides / f"{stem}.geojson").unlink()
    Path("model.private").unlink()  # nor does it then know their names
    succeed("predict", "model", slides, "-o", "heatmaps")
    assert "kept 6 finished" in succeed("predict", "model", slides, "-o", "heatmaps").out
    assert set(pd.read_csv("heatmaps/slides.csv")["slide"]) == set(names)
    succeed("verdict", "train", "heatmaps", "calls.csv", "-o", "verdict", "--lesion", "tumour")
    succeed("verdict", "predict", "verdict", "heatmaps", "-o", "verdicts")
    succeed("search", slides, "c.tif:64,64", "-o", "hits.csv", "--model", "model")
    succeed("suggest", slides, "-o", "round.csv", "-n", 40, "--model", "model")
    assert "Slides: 6" in succeed("inspect", "round.csv", *FIELD).out


def test_patches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, _ = tiny.write_patches(tmp_path / "data", per_class=3)
    (folder / "pink" / "0.png").rename(folder / "pink" / f"{LATIN_1}.png")
    (folder / "pink" / "1.png").rename(folder / "pink" / f"{LONG}.png")
    (folder / "dark").rename(folder / LATIN_1)
    succeed("inspect", folder, "-o", "seen")
    succeed("train", folder, "-o", "model", *NETWORK, *FIELD, "--mpp", 0.5)
    succeed("evaluate", "model", folder, "-o", "scored", "--mpp", 0.5)
    succeed("predict", "model", folder, "-o", "predicted", "--mpp", 0.5)
    assert "pink/café.png" in set(pd.read_csv("predicted/patches.csv")["path"])
    succeed("search", folder, folder / "pink" / "2.png", "-o", "hits.csv", "--model", "model", "--mpp", 0.5)
    assert "café.png" in Path("hits.csv").read_text(encoding="utf-8")
    succeed("inspect", "hits.csv")


def test_the_viewer(tmp_path):
    folder = tmp_path / LATIN_1
    made.write_leica(folder / f"{LATIN_1}.scn", made.picture(), 32, 32)
    made.write_slide(folder / f"{LONG}.tif", made.picture(seed=1))
    with opened(folder) as viewer:
        assert [slide["name"] for slide in viewer.get("setup").json()["slides"]] == ["café", LONG]
        viewer.label("a", viewer.row(64, 64), viewer.row(64, 64, slide=1))
        table, qupath = viewer.post("export")["paths"]
    assert Path(table).name == "labels.csv" and Path(qupath).name == "qupath"
    assert "2 patches" in succeed("inspect", folder / "fewpatch-labels" / "labels.csv", *FIELD).out
    with opened(folder) as viewer:
        assert len(viewer.labels()) == 2
