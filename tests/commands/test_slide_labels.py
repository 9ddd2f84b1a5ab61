"""Labels of slides and patients through every command, on generated slides and patches."""

import json
import shutil

import made_slides as made
import numpy as np
import pandas as pd
import pytest
import tiny
from command_line import FIELD, NETWORK, run, succeed
from PIL import Image

import fewpatch
from fewpatch.errors import InputError
from fewpatch.evaluation.slide_scores import label_patients
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions

pytestmark = pytest.mark.slow

LAYOUTS = {"normal": ("bbbb", "bbbb"), "tumour": ("abbb", "bbbb")}
OPTIONS = {"recipe": tiny.recipe(), "patch_size": 32, "device": "cpu"}


def write_cohort(folder, patients, seed):
    """Two slides for each patient. Every other patient has a lesion, on the first slide only."""
    rows = []
    for number in range(2 * patients):
        label, name = "tumour" if number % 4 == 0 else "normal", f"s{seed + number}"
        made.write_slide(folder / f"{name}.tif", made.picture(LAYOUTS[label], seed=seed + number))
        rows.append((name, label, f"P{seed + number // 2}"))
    table = pd.DataFrame(rows, columns=["slide", "label", "patient"])
    table.to_csv(folder / "slides.csv", index=False)
    table[["slide", "patient"]].to_csv(folder / "patients.csv", index=False)
    table.groupby("patient")["label"].max().to_csv(folder / "diagnoses.csv")
    return folder


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("taught"), 8, 100)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("new"), 4, 200)


@pytest.fixture(scope="module")
def trained(taught, tmp_path_factory):
    return fewpatch.train(taught / "slides.csv", tmp_path_factory.mktemp("model") / "model.safetensors", **OPTIONS)


def test_only_the_lesion_is_mapped_and_slides_and_patients_are_called(trained, new, tmp_path):
    cohort = trained.estimate.cohort
    assert (cohort.slides.patches, cohort.patients.patches, cohort.slides.auc, cohort.patients.auc) == (16, 8, 1, 1)
    assert "by patient" in trained.summary() and "16 labelled slides (12 normal, 4 tumour)" in trained.methods
    predicted = fewpatch.predict(trained.path, new, tmp_path)
    slides, truth = pd.read_csv(tmp_path / "slides.csv"), pd.read_csv(new / "slides.csv")
    assert slides["label"].tolist() == truth["label"].tolist()
    assert slides["share_tumour"].tolist() == pytest.approx((truth["label"] == "tumour") / 8)
    patients = pd.read_csv(tmp_path / "by-patient.csv")
    assert patients["prob_tumour"].tolist() == slides.groupby("patient")["prob_tumour"].max().tolist()
    assert patients["label"].tolist() == ["tumour", "normal"] * 2
    again = fewpatch.predict(trained.model, new, tmp_path)
    assert again.skipped == 8 and again.table.equals(predicted.table)
    evaluated = fewpatch.evaluate(trained.path, new / "slides.csv", tmp_path / "scored")
    assert evaluated.predictions["prob_tumour"].tolist() == pytest.approx(slides["prob_tumour"].tolist(), abs=0.02)
    metrics = json.loads((tmp_path / "scored" / "metrics.json").read_bytes())
    assert (metrics["labels_of"], metrics["auc"], metrics["cohort"]["patients"]["patches"]) == ("slide", 1, 4)
    assert metrics["intervals"]["unit"] == "patient" and metrics["intervals"]["auc"][0] < 0.5
    assert "optimistic" not in evaluated.summary()
    by_patient = fewpatch.evaluate(trained.path, new / "diagnoses.csv", tmp_path / "scored")
    assert (by_patient.cohort.slides, by_patient.scores.patches, by_patient.accuracy) == (None, 4, 1)


def test_training_slides_are_noticed(trained, taught, tmp_path):
    evaluated = fewpatch.evaluate(trained.path, taught / "slides.csv", tmp_path)
    assert "of 16 slides (s100, " in evaluated.cautions[0] and "Some of them were found" in evaluated.methods


def test_a_patients_label_need_be_true_of_only_one_slide(taught, new, tmp_path):
    trained = fewpatch.train(taught / "diagnoses.csv", tmp_path / "model.safetensors", **OPTIONS)
    assert trained.estimate.cohort.slides is None and trained.model.provenance["labels"] == {"normal": 4, "tumour": 4}
    called = fewpatch.predict(trained.path, new, tmp_path / "maps").table["label"]
    assert called.tolist() == pd.read_csv(new / "slides.csv")["label"].tolist()
    pd.read_csv(new / "patients.csv").merge(pd.read_csv(new / "diagnoses.csv")).to_csv(new / "both.csv", index=False)
    evaluated = fewpatch.evaluate(trained.path, new / "both.csv", tmp_path / "scored")
    assert (evaluated.scores.patches, evaluated.accuracy, evaluated.cohort.slides) == (4, 1, None)


def test_outlines_and_clicks_join_the_slide_labels(taught, tmp_path, caplog):
    folder = shutil.copytree(taught, tmp_path / "slides")
    shapes = {"Tumour": made.box(0, 0, 1, 1), "Ignore*": made.box(3, 0, 4, 2), "vessel": made.box(1, 1, 2, 2)}
    made.write_geojson(folder / "s100.geojson", *(made.feature(name, ring) for name, ring in shapes.items()))
    (folder / "clicks.csv").write_text("slide,cx,cy,label\ns104,20,20,tumour\ns104,200,90,normal\n")
    trained = fewpatch.train([folder / "slides.csv", folder / "clicks.csv"], tmp_path / "model.safetensors", **OPTIONS)
    made_of = trained.model.provenance
    assert (made_of["marked_tiles"], made_of["tiles"]) == (4 + 2, 16 * 32 - 8 + 2)
    assert trained.estimate.accuracy == 1 and "'vessel' teach nothing" in caplog.text


def test_a_large_slide_is_sampled_for_training_only(taught):
    options = DataOptions(slides=fewpatch.SlideOptions(max_per_class=5)).at(32, 0.5)
    assert [len(open_data(taught / "slides.csv", one)) for one in (options, options.for_testing())] == [80, 512]


def write_bags(folder, seed, noise=False):
    """Twelve slides of loose patches, of three subtypes; or, as `noise`, each of a colour that says nothing."""
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for slide in range(24 if noise else 12):
        label, tint = list(tiny.COLOURS)[slide % 3], rng.integers(60, 200, 3)
        for number in range(6):
            pixels = (tint + rng.normal(0, 12, (32, 32, 3))).astype(np.uint8) if noise else tiny.patch(label, rng)
            Image.fromarray(pixels).save(folder / f"{slide}-{number}.png")
            rows.append((f"{slide}-{number}.png", label, f"case-{seed}-{slide}"))
    pd.DataFrame(rows, columns=["path", "label", "slide"]).to_csv(folder / "bags.csv", index=False)
    return folder / "bags.csv"


def test_loose_patches_of_diffuse_subtypes(tmp_path):
    taught, new, model = write_bags(tmp_path / "a", 0), write_bags(tmp_path / "b", 1), tmp_path / "model.safetensors"
    said = succeed("train", taught, "--labels-of", "slide", "--mpp", 0.5, "-o", model, *NETWORK).out
    assert "diffuse" in said and "12 slides: AUC 1.000" in said and "No patients were given" in said
    assert "12 slides: AUC 1.000" in succeed("evaluate", model, new, "-o", tmp_path / "scored").out
    assert (
        "72 labelled patches" in succeed("evaluate", model, new, "--labels-of", "patch", "-o", tmp_path / "scored").out
    )
    succeed("predict", model, new, "-o", tmp_path / "calls")
    called = pd.read_csv(tmp_path / "calls" / "slides.csv", index_col="slide")["label"]
    assert called.to_dict() == pd.read_csv(new).set_index("slide")["label"].to_dict()


def test_a_labelled_slide_of_two_patients_is_refused(tmp_path):
    data = write_bags(tmp_path / "a", 0)
    pd.read_csv(data).assign(patient=np.arange(72) // 3).to_csv(data, index=False)
    with pytest.raises(InputError, match="slide 'case-0-0' has the patients '0', '1'"):
        fewpatch.train(data, tmp_path / "model.safetensors", labels_of="slide", **OPTIONS)


def test_the_estimate_does_not_reward_knowing_slides_by_heart(tmp_path):
    data = write_bags(tmp_path / "a", 0, noise=True)
    assert fewpatch.train(data, tmp_path / "model.safetensors", labels_of="slide", **OPTIONS).estimate.accuracy < 0.6


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--labels-of", "patient"], "patient 'P100' has the labels 'tumour', 'normal'"),
        (["--normal", "fine"], "none of its labels"),
        (["--recipe", "best"], "it fine-tunes"),
        (["--labels-per-class", "3"], "need labels of patches"),
        (["--labels-of", "patch", "--normal", "normal"], "--normal needs labels of slides"),
    ],
)
def test_what_cannot_be_learned_is_refused(taught, tmp_path, more, message):
    ran = run("train", taught / "slides.csv", "-o", tmp_path / "model.safetensors", *NETWORK, *FIELD, *more)
    assert ran.code == 2 and message in ran.err


def test_slide_labels_never_pass_for_those_of_tiles(model, new, tmp_path):
    with pytest.raises(InputError, match="at least 3 patients, but has 4 'normal', 2 'tumour'"):
        fewpatch.train(new / "slides.csv", tmp_path / "model.safetensors", **OPTIONS)
    with pytest.raises(InputError, match="a model that learned from patches needs labels of patches"):
        fewpatch.evaluate(model, new / "slides.csv", tmp_path / "scored")
    with pytest.raises(InputError, match="a comparison needs labels of patches"):
        fewpatch.compare("more-labels", tmp_path / "curve", data=new / "slides.csv", patch_size=32)
    folder, _ = tiny.write_patches(tmp_path / "patches")
    with pytest.raises(InputError, match="has no slide"):
        fewpatch.train(folder, tmp_path / "model.safetensors", labels_of="slide", **OPTIONS)
    whole = fewpatch.train(new / "slides.csv", tmp_path / "model.safetensors", labels_of="patch", **OPTIONS).model
    assert whole.slide_head is None and whole.provenance["labels"] == {"normal": 6 * 32, "tumour": 2 * 32}


def test_a_finding_outranks_normal_and_two_findings_give_no_label():
    slides = pd.DataFrame({"patient": list("aabbbc"), "label": ["n", "x", "n", "x", "y", "n"]})
    assert label_patients(slides, "n").to_dict() == {"a": "x", "c": "n"}
    assert label_patients(slides, None).to_dict() == {"c": "n"}


def test_a_verdict_learns_from_patients_and_scores_a_new_cohort(model, taught, new, tmp_path):
    for name, folder in {"taught": taught, "new": new}.items():
        fewpatch.predict(model, folder, tmp_path / name)
    trained = fewpatch.verdict_train(tmp_path / "taught", taught / "diagnoses.csv", tmp_path / "verdict.json")
    assert (trained.model.labels_of, len(trained.slides), trained.model.estimate.accuracy) == ("patient", 8, 1)
    scored = fewpatch.verdict_predict(trained.path, tmp_path / "new", tmp_path / "out", labels=new / "diagnoses.csv")
    assert (scored.cohort.slides, scored.cohort.patients.patches, scored.cohort.patients.auc) == (None, 4, 1)
    assert pd.read_csv(tmp_path / "out" / "by-patient.csv")["label"].tolist() == ["tumour", "normal"] * 2
    arguments = "verdict", "predict", trained.path, tmp_path / "new", "-o", tmp_path / "out"
    said = succeed(*arguments, "--labels", new / "slides.csv", "--labels-of", "slide").out
    assert "8 slides: AUC 1.000" in said and "4 patients: AUC 1.000" in said
    with pytest.raises(InputError, match="training used all these slides"):
        fewpatch.verdict_predict(trained.path, tmp_path / "taught", tmp_path / "out", labels=taught / "diagnoses.csv")
