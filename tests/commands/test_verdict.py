import json
import shutil
from pathlib import Path

import made_slides as made
import numpy as np
import pandas as pd
import pytest
import shapely
from made_maps import annotate

from fewpatch.commands.predict import predict
from fewpatch.commands.verdict import verdict_predict, verdict_train
from fewpatch.errors import InputError
from fewpatch.evaluation.intervals import wilson
from fewpatch.maps.scan_files import read_scans
from fewpatch.maps.verdict.labels import choose_lesion, read_slide_labels
from fewpatch.maps.verdict.lesions import FEATURES
from fewpatch.maps.verdict.model import cross_validate_slides, fit_linear, load_verdict_model
from fewpatch.patches.options import SlideOptions
from fewpatch.patches.problems import Problems
from fewpatch.slides.annotations.regions import read_annotations

EVERYTHING = {"slide_options": SlideOptions(tissue="everything")}
LAYOUTS = {"clear": ("bbbb", "bbbb"), "micro": ("abbb", "bbbb"), "macro": ("aaab", "aaab")}


def write_labels(path, *more, kinds=tuple(LAYOUTS), count=3):
    rows = [f"slide-{kind}{number}.tif,{kind},patient-{kind}{number}" for kind in kinds for number in range(count)]
    path.write_text("\n".join(["slide,label,patient", *rows, *more]), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def heatmaps(model, training_slide, tmp_path_factory):
    """Four generated slides of each kind, and the patch model's own training slide."""
    folder = tmp_path_factory.mktemp("cohort")
    for seed, (kind, number) in enumerate((kind, number) for kind in LAYOUTS for number in range(4)):
        made.write_slide(folder / "slides" / f"slide-{kind}{number}.tif", made.picture(LAYOUTS[kind], seed=seed))
    shutil.copy(training_slide, folder / "slides" / "renamed.tif")
    predict(model, folder / "slides", folder / "heatmaps")
    return folder / "heatmaps"


@pytest.fixture(scope="module")
def trained(heatmaps):
    return verdict_train(heatmaps, write_labels(heatmaps.parent / "labels.csv"), heatmaps.parent / "verdict.json")


def test_three_classes_are_called_with_their_lesions(trained, heatmaps, tmp_path):
    assert (trained.model.lesion, trained.model.estimate.accuracy) == ("tumour", 1)
    assert "cross-validated by patient" in trained.summary()
    result = verdict_predict(trained.path, heatmaps, tmp_path)
    calls = pd.read_csv(result.path, index_col="slide", keep_default_na=False)
    assert [calls["label"][f"slide-{kind}3"] for kind in LAYOUTS] == list(LAYOUTS)
    assert calls["trained_on"][["renamed", "slide-clear0", "slide-clear3"]].tolist() == ["slide", "verdict", ""]
    lesions = pd.read_csv(tmp_path / "lesions.csv", index_col="slide")
    assert lesions["area_mm2"]["slide-macro3"] == pytest.approx(6 * 0.032**2)
    assert "slide-clear3" not in lesions.index
    shapes = tmp_path / "lesions" / "slide-macro3.lesions.geojson"
    (feature,) = json.loads(shapes.read_bytes())["features"]
    assert shapely.geometry.shape(feature["geometry"]).equals(shapely.box(0, 0, 192, 128))
    assert not read_annotations(shapes).regions
    assert "slide-macro3: macro" in result.report.read_text(encoding="utf-8")


def test_the_model_names_nobody(trained):
    text = trained.path.read_text(encoding="utf-8")
    assert not any(word in text for word in ("slide-", "patient-", ".tif", "cohort"))
    assert load_verdict_model(trained.path) == trained.model


def test_the_patch_models_slides_and_patients_are_left_out(trained, heatmaps, tmp_path):
    more = "renamed,clear,shared", "slide-macro3,clear,shared", "slide-micro3,clear,P-train"
    result = verdict_train(heatmaps, write_labels(tmp_path / "labels.csv", *more), tmp_path / "verdict.json")
    assert set(result.left_out) == {"renamed", "slide-macro3", "slide-micro3"}
    assert "renamed" in result.summary()
    assert result.model == trained.model


@pytest.mark.parametrize(
    "change, message", [({}, "another patch model"), ({"stride": 16}, "--stride 32"), (EVERYTHING, "--tissue")]
)
def test_other_heatmaps_are_refused(trained, heatmaps, model, wary_model, tmp_path, change, message):
    mixed = shutil.copytree(heatmaps, tmp_path / "mixed")
    slide = heatmaps.parent / "slides" / "slide-micro1.tif"
    predict(model if change else wary_model, slide, mixed, **change)
    with pytest.raises(InputError, match=f"slide-micro1 came.*{message}"):
        verdict_predict(trained.path, mixed, tmp_path / "out")
    with pytest.raises(InputError, match=message):
        verdict_train(mixed, write_labels(tmp_path / "labels.csv"), tmp_path / "verdict.json")


def test_a_scan_of_part_of_a_slide_is_refused(trained, model, tmp_path):
    slide = made.write_slide(tmp_path / "part.tif", made.picture(LAYOUTS["macro"]))
    annotate(slide, ("Region*", shapely.box(0, 0, 128, 128)))
    predict(model, slide, tmp_path / "heatmaps", within="Region*")
    with pytest.raises(InputError, match="Leave out --within"):
        verdict_predict(trained.path, tmp_path / "heatmaps", tmp_path / "out")


def test_a_slide_unlike_training_is_flagged(trained, wary_model, tmp_path):
    pixels = np.random.default_rng(0).integers((150, 0, 150), (256, 120, 256), (128, 128, 3), np.uint8)
    predict(wary_model, made.write_slide(tmp_path / "odd.tif", pixels), tmp_path / "heatmaps")
    patch_model = json.loads((tmp_path / "heatmaps" / "odd" / "scan.json").read_bytes())["method"]["model"]
    verdict = trained.model.model_copy(update={"patch_model": patch_model})
    (tmp_path / "verdict.json").write_text(verdict.model_dump_json(), encoding="utf-8")
    result = verdict_predict(tmp_path / "verdict.json", tmp_path / "heatmaps", tmp_path / "out")
    assert result.table["unlike_training"].tolist() == [1]
    assert "look before trusting the call: odd" in result.summary()


def test_an_unfinished_slide_gets_no_call(trained, heatmaps, tmp_path):
    partial = shutil.copytree(heatmaps, tmp_path / "partial")
    (partial / "slide-macro3" / "tiles.csv").unlink()
    result = verdict_predict(trained.path, partial, tmp_path / "out")
    assert result.failures == ("slide-macro3",)
    assert "slide-macro3" not in set(result.table["slide"])


@pytest.mark.parametrize(
    "more, options, message",
    [
        ((), {"count": 2}, "at least 3 patients"),
        ((), {"kinds": ["clear"]}, "two or more labels"),
        (("slide-clear0,macro,",), {}, "another label"),
        (("nobody,clear,",), {"kinds": []}, "names none of the slides"),
        (("renamed,clear,",), {"kinds": []}, "but has none"),
    ],
)
def test_unusable_labels(heatmaps, tmp_path, more, options, message):
    with pytest.raises(InputError, match=message):
        verdict_train(heatmaps, write_labels(tmp_path / "labels.csv", *more, **options), tmp_path / "verdict.json")


def test_only_a_verdict_model_is_replaced(heatmaps, tmp_path):
    labels = write_labels(tmp_path / "labels.csv")
    with pytest.raises(InputError, match="not a fewpatch verdict model"):
        verdict_train(heatmaps, labels, labels)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 99}, "format 99 is newer"),
        ({"classes": ["a", "b"]}, "do not match"),
        ({"format": 1}, "not a verdict"),
    ],
)
def test_bad_model_files(trained, tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(trained.model.model_dump() | change), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load_verdict_model(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "classes, chosen",
    [
        (["01_TUMOR", "02_STROMA"], "01_TUMOR"),
        (["non-tumour", "tumour"], "tumour"),
        (["tumour", "invasive carcinoma"], None),
        (["tumour stroma", "fat"], None),
        (["0", "1"], None),
    ],
)
def test_the_lesion_is_chosen_only_where_plain(classes, chosen):
    if chosen:
        assert choose_lesion(classes, None, Path()) == chosen
    else:
        with pytest.raises(InputError, match="--lesion"):
            choose_lesion(classes, None, Path())


@pytest.mark.parametrize("classes", [2, 3])
def test_stored_weights_give_scikit_learns_probabilities(classes):
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import scale

    rng = np.random.default_rng(0)
    features, targets = rng.exponential(size=(40, len(FEATURES))), rng.integers(classes, size=40)
    linear = fit_linear(features, targets, 0.1)
    scaled = scale(np.log1p(features / linear.unit))
    expected = LogisticRegression(class_weight="balanced").fit(scaled, targets).predict_proba(scaled)
    np.testing.assert_allclose(linear.probabilities(features), expected, atol=1e-6)


def test_folds_keep_a_patients_slides_together():
    """The labels are noise, so only a patient's other slides could give them away."""
    patients = np.arange(12).repeat(8)
    features, targets = np.random.default_rng(0).exponential(size=(12, len(FEATURES)))[patients], patients % 2
    assert (cross_validate_slides(features, targets, np.arange(96), 5, 0.1, True, 0)[0] == targets).mean() > 0.9
    assert (cross_validate_slides(features, targets, patients, 5, 0.1, True, 0)[0] == targets).mean() < 0.75


@pytest.mark.parametrize("right, trials", [(0, 6), (7, 10), (20, 20)])
def test_the_interval_is_wilsons(right, trials):
    from scipy.stats import binomtest

    expected = tuple(binomtest(right, trials).proportion_ci(method="wilson"))
    assert wilson(right / trials, trials) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["taught", "old/taught.tif"])
def test_a_training_slide_with_no_heatmap_still_gives_its_patient_away(heatmaps, tmp_path, name):
    labels = write_labels(tmp_path / "labels.csv", f"{name},macro,shared", "slide-macro3,macro,Shared", "gone,clear,x")
    assert verdict_train(heatmaps, labels, tmp_path / "verdict.json").left_out == ("slide-macro3",)


def test_labels_find_numbered_slides_but_not_namesakes(model, tmp_path):
    for seed, name in enumerate(["007", "P2/HE"]):
        made.write_slide(tmp_path / "slides" / f"{name}.tif", made.picture(LAYOUTS["micro"], seed=seed + 50))
    (tmp_path / "all.csv").write_text("path\nslides/007.tif\nslides/P2/HE.tif\n")
    predict(model, tmp_path / "all.csv", tmp_path / "maps")
    (tmp_path / "labels.csv").write_text("File name,label,MRN\n7,1.0,12\nP1/HE.tif,0,13\n")
    table, *_ = read_slide_labels(
        tmp_path / "labels.csv", tmp_path / "maps", read_scans(tmp_path / "maps"), None, Problems("")
    )
    assert table.to_numpy().tolist() == [["007", "1", "12"]]
