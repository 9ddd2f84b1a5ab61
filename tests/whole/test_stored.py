"""Files that fewpatch wrote from generated slides. Every later release must open them, so never remake them.

The version 1 model and the label store are tested beside their code. For a new format, `write_results` makes new files.
"""

import json
import shutil
from pathlib import Path

import made_maps
import made_slides
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tifffile
import tiny
import torch
from command_line import FIELD, NETWORK, WITH_LESION, contents, run, succeed, write_study
from safetensors import safe_open

from fewpatch.errors import InputError
from fewpatch.evaluation.metrics import point_scores
from fewpatch.maps import scan_files
from fewpatch.maps.measure import measure_areas
from fewpatch.maps.verdict.lesions import read_lesions
from fewpatch.model.model import load_model
from fewpatch.storage.outputs import OWNERS_RECORD
from fewpatch.studies.run_files import read_result

STORED = Path(__file__).parents[1] / "stored"
DOCS = Path(__file__).parents[2] / "docs"
SLIDE = "generated-case-3"
TABLES = {  # each with the page that describes it
    "compared/results.csv": "compare.md",
    "predicted/patches.csv": "heatmaps.md",
    "heatmaps/slides.csv": "heatmaps.md",
    f"heatmaps/{SLIDE}/tiles.csv": "heatmaps.md",
    "verdicts/verdicts.csv": "heatmaps.md",
    "verdicts/lesions.csv": "heatmaps.md",
    "scored/predictions.csv": "evaluating.md",
    "scored/metrics.json": "evaluating.md",
}


def write_results(folder):
    write_study(folder)
    model, (patches, _) = folder / "model", tiny.write_patches(folder / "patches", per_class=1)
    succeed("train", folder / "slides", "-o", model, *NETWORK, *FIELD)
    succeed("evaluate", model, folder / "slides", "-o", folder / "scored")
    succeed("predict", model, patches, "-o", folder / "predicted", "--mpp", 0.5)
    succeed("predict", model, folder / "cohort", "-o", folder / "heatmaps")
    succeed("verdict", "train", folder / "heatmaps", folder / "calls.csv", "-o", folder / "verdict.json")
    succeed("verdict", "predict", folder / "verdict.json", folder / "heatmaps", "-o", folder / "verdicts")
    succeed("compare", folder / "plan.toml", "-o", folder / "compared")
    return folder


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("fresh"))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED / "results-v1", tmp_path / "old")


def fields(path):
    return list(json.loads(path.read_bytes()) if path.suffix == ".json" else pd.read_csv(path))


@pytest.mark.parametrize("name", TABLES)
def test_a_table_keeps_its_columns_and_each_is_documented(fresh, name):
    stored = fields(STORED / "results-v1" / name)
    assert fields(fresh / name)[: len(stored)] == stored
    page = (DOCS / TABLES[name]).read_text(encoding="utf-8")
    general = [field.replace("tumour", "<class>").replace("stroma", "<class>") for field in fields(fresh / name)]
    assert [field for field in general if field not in page and field not in ("prob_clear", "prob_lesion")] == []


def test_a_stored_heatmap_opens_whole(old):
    folder = old / "heatmaps" / SLIDE
    scan = scan_files.read_finished(folder)
    heatmap = scan_files.read_heatmap(folder, scan)
    assert (scan.version, len(heatmap), heatmap.classes) == (1, scan.tiles, ("stroma", "tumour"))
    calls = np.where(heatmap.unfamiliar, 2, heatmap.probabilities.argmax(1))
    assert np.bincount(calls, minlength=3) * scan.method.tile_mm2 == pytest.approx(scan.areas_mm2)
    assert scan.tissue_mm2 == pytest.approx(scan.tiles * scan.method.tile_mm2)
    assert len(json.loads((folder / scan_files.TILE_SHAPES).read_bytes())["features"]) == scan.tiles
    assert tifffile.imread(folder / scan_files.PROBABILITY_MAP).shape[0] == 3


def own_scans(old):
    """The stored scans, with the hidden records of who wrote them, which are not stored."""
    for folder in old / "heatmaps", old / "heatmaps" / SLIDE:
        owners = {path.name: scan_files.COMMAND for path in folder.iterdir()}
        (folder / OWNERS_RECORD).write_text(json.dumps(owners), encoding="utf-8")
    return old / "heatmaps"


def test_areas_of_whole_tiles_are_not_mixed_with_those_of_maps(old, model):
    out, record = own_scans(old), old / "heatmaps" / SLIDE / scan_files.RECORD
    stored = json.loads(record.read_bytes())
    stored["method"]["model"] = load_model(model).key()
    record.write_text(json.dumps(stored), encoding="utf-8")
    ran = succeed("predict", model, made_slides.write_slide(old / "new.tif"), "-o", out)
    assert pd.read_csv(out / "slides.csv")["slide"].tolist() == ["new"]
    assert SLIDE in ran.err and scan_files.read_finished(out / SLIDE)


@pytest.mark.slow
def test_a_new_scan_over_a_stored_one_loses_no_file(old, model):
    out, before = own_scans(old), contents(STORED / "results-v1" / "heatmaps")
    slide = made_slides.write_slide(old / f"{SLIDE}.tif", made_slides.picture(WITH_LESION, seed=3))
    succeed("predict", model, slide, "-o", out)
    after = set(contents(out).values())
    assert [name for name, content in before.items() if content not in after] == []
    assert scan_files.read_finished(out / SLIDE).map


def test_a_version_2_scan_opens_whole():
    folder = STORED / "formats-v2" / "scan"
    scan = scan_files.read_finished(folder)
    tissue_map, (region,) = scan_files.read_map(folder, scan), scan.regions
    assert (scan.version, len(scan_files.read_heatmap(folder, scan))) == (2, scan.tiles)
    assert (scan.class_colours, scan.method.within) == (((150, 200, 150), (200, 0, 0)), "region*")
    assert (region.name, region.areas) == ("generated region", scan.areas)
    assert measure_areas(tissue_map, scan.method.tile_mm2).class_mm2 == pytest.approx(scan.areas.class_mm2)
    (lesion,) = read_lesions(folder, scan, "tumour", 0.5, on_map=True).shapes
    assert lesion.equals(made_maps.read_regions(folder)["tumour"]) and made_maps.dice(lesion, made_maps.LESION) > 0.9


def test_a_stored_verdict_model_gives_its_stored_call(old):
    (old / "heatmaps" / "slides.csv").unlink()  # it lists slides whose folders are not stored
    succeed("verdict", "predict", old / "verdict.json", old / "heatmaps", "-o", old / "now")
    for name in "verdicts.csv", "lesions.csv":
        then = pd.read_csv(old / "verdicts" / name).query("slide == @SLIDE").reset_index(drop=True)
        pd.testing.assert_frame_equal(pd.read_csv(old / "now" / name), then, check_dtype=False, atol=1e-5)


@pytest.mark.parametrize("name", ["verdict.json", f"heatmaps/{SLIDE}/scan.json"])
def test_a_newer_verdict_model_or_heatmap_is_refused_by_name(old, name):
    (old / name).write_text(json.dumps(json.loads((old / name).read_bytes()) | {"version": 99}), encoding="utf-8")
    ran = run("verdict", "predict", old / "verdict.json", old / "heatmaps", "-o", old / "now")
    assert ran.code == 2 and all(word in ran.err for word in (Path(name).name, "format 99", "Upgrade"))


def test_a_stored_run_gives_its_row_and_a_newer_one_is_refused_by_name(old):
    row = pd.read_csv(old / "compared" / "results.csv").iloc[0]
    path = old / "compared" / "cells" / f"{row['cell']}.safetensors"
    result = read_result(path)
    assert (result.classes, result.label_counts.sum()) == (("stroma", "tumour"), row["labels"])
    found = point_scores(result.probabilities, result.targets)
    assert np.allclose(list(found.values()), row[list(found)].tolist())
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["fewpatch"]) | {"version": 99}
    path.write_bytes(safetensors.numpy.save({}, {"fewpatch": json.dumps(header)}))
    with pytest.raises(InputError, match=f"{path.name}: cell format 99"):
        read_result(path)


def test_a_version_2_model_opens_with_its_private_file():
    model = load_model(STORED / "formats-v2" / "model.safetensors")
    assert (model.classes, model.size_px, model.mpp) == (("stroma", "tumour"), 32, 0.5)
    logits = model(torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32))
    assert logits[0].tolist() == pytest.approx([0, 1.5317], abs=1e-2)
    patients = pd.DataFrame({"key": "", "slide_key": "", "slide": "", "patient": ["generated-patient-0", "other"]})
    assert model.leakage.overlap(patients)["patient"].tolist() == [True, False]


@pytest.mark.slow
def test_a_version_2_verdict_model_accepts_new_heatmaps_from_its_patch_model(tmp_path):
    stored, study = STORED / "formats-v2", write_study(tmp_path)
    succeed("predict", stored / "model.safetensors", study / "cohort", "-o", study / "heatmaps")
    succeed("verdict", "predict", stored / "verdict.json", study / "heatmaps", "-o", study / "now")
    assert pd.read_csv(study / "now" / "verdicts.csv")["label"].tolist() == ["clear", "lesion"] * 3


def test_a_version_2_run_opens():
    result = read_result(STORED / "formats-v2" / "382fa0defad9f0a86e3ad1f6ef182d10.safetensors")
    assert (result.classes, result.label_counts.tolist()) == (("stroma", "tumour"), [2, 2])
    assert result.probabilities.argmax(1).tolist() == result.targets.tolist() == [1, 1, 0, 0, 1, 1, 0, 0]
