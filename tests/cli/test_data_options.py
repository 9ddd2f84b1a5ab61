"""`compare`, `suggest` and `view` read DATA as `train` does, given the same options on the command line."""

from unittest.mock import Mock

import made_slides as made
import pandas as pd
import pytest
import tiny
from command_line import NETWORK, PLAN, run, succeed

from fewpatch.commands import view
from fewpatch.model.model import load_model
from fewpatch.studies import shared_data

OPTIONS = ["--mpp", 0.5, "--at-mpp", 1, "--patch-size", 32, "--tissue", "everything", "--annotation-offset", 64, 0]
LAYOUT = ("aab.", "aab.")
# Tiles are 64 px of the slide. The offset moves the outlines one tile to the right, and the glass counts as tissue.
LABELS = {(x, y): "lesion" if x in (64, 128) else "rest" for x in (0, 64, 128, 192) for y in (0, 64)}


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(2):
        pixels = made.picture(LAYOUT, seed=seed)
        pixels[:64, -1, 0], pixels[64:, -1, 1] = 2 * seed, 2 * seed  # so that no two tiles of glass are copies
        slide = made.write_slide(tmp_path / "slides" / f"s{seed}.tif", pixels, mpp=None)
        made.write_geojson(slide.with_suffix(".geojson"), made.feature("lesion", made.box(0, 0, 2, 2)))
    (tmp_path / "whose.csv").write_text("slide,patient\ns0,P0\ns1,P1\n", encoding="utf-8")
    return [*OPTIONS, "--patients", "whose.csv"]


def check(patches):
    assert (patches.size_px, patches.mpp) == (32, 1)
    found = patches.table[["patient", "x", "y", "label"]].to_numpy().tolist()
    assert sorted(found) == [[patient, *corner, label] for patient in ("P0", "P1") for corner, label in LABELS.items()]


def test_train(options):
    succeed("train", "slides", "-o", "model", *NETWORK, *options, "--unannotated", "rest")
    assert load_model("model").provenance["labels"] == {"lesion": 8, "rest": 8}


def test_compare(options, tmp_path, monkeypatch):
    opened, open_data = [], shared_data.open_data
    monkeypatch.setattr(shared_data, "open_data", lambda *given: opened.append(open_data(*given)) or opened[-1])
    (tmp_path / "plan.toml").write_text(PLAN.replace("patch_size = 32", "patch_size = 48"), encoding="utf-8")
    succeed("compare", "plan.toml", "-o", "out", *options, "--unannotated", "rest")
    check(opened[0])
    assert pd.read_csv("out/results.csv")["test_patches"].tolist() == [8, 8]


def test_view(options, monkeypatch):
    serving = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(view, "serving", serving)
    monkeypatch.setattr(view, "load_recipe", tiny.recipe)
    succeed("view", "slides", "--no-browser", *options, "--unannotated", "rest")
    check(serving.call_args.args[0].pool)


def test_suggest(options):
    succeed("train", "slides/s0.tif", "-o", "model", *NETWORK, *options, "--unannotated", "rest")
    suggest = ["suggest", "slides", "--model", "model", "-o", "next.csv", *options]
    ran = run(*suggest, "--unannotated", "rest")
    assert ran.code == 2 and "label" in ran.err  # every tile then has one
    succeed(*suggest)
    offered = pd.read_csv("next.csv")[["patient", "x", "y"]].to_numpy().tolist()
    assert sorted(offered) == [["P1", *corner] for corner, label in LABELS.items() if label == "rest"]
