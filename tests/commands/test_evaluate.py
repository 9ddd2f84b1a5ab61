import json
import shutil

import made_slides
import pandas as pd
import pytest
import tiny

from fewpatch.commands.evaluate import evaluate
from fewpatch.commands.load import load
from fewpatch.errors import InputError
from fewpatch.model.model import load_model
from fewpatch.patches.options import SlideOptions


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.trained_model(tmp_path_factory.mktemp("model"))


def run(model, data, out, **options):
    found = evaluate(model, data, out, mpp=tiny.MPP, device="cpu", **options)
    text = (out / "metrics.json").read_text(encoding="utf-8")
    return found, json.loads(text, parse_constant=pytest.fail), (out / "report.html").read_text(encoding="utf-8")


def rows_of(sheet):
    table = pd.read_csv(sheet, dtype=str)
    return table.assign(path=[str(sheet.parent / path) for path in table["path"]])


def test_planted_mistakes_are_counted_placed_and_shown(model, tmp_path):
    rows = rows_of(tiny.write_patches(tmp_path / "test", seed=1)[1])
    rows.loc[[0, 4], "label"] = "pale"  # two dark patches of the first slide
    rows.to_csv(tmp_path / "sheet.csv", index=False)
    found, metrics, page = run(model, tmp_path / "sheet.csv", tmp_path / "out", notice="Generated data")
    assert metrics["version"] == 1 and metrics["accuracy"] == found.accuracy == 22 / 24
    assert metrics["classes"] == ["dark", "pale", "pink"]
    assert metrics["confusion"] == [[6, 0, 0], [2, 8, 0], [0, 0, 8]]
    assert [(one["slide"], one["accuracy"]) for one in metrics["per_slide"][:2]] == [
        ("case-1-0", 4 / 6),
        ("case-1-1", 1),
    ]
    assert (metrics["intervals"]["unit"], metrics["intervals"]["units"]) == ("slide", 4)
    assert metrics["overlap"]["without_any"] == {"patches": 24, "accuracy": 22 / 24}
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    wrong = table[table["label"] != table["predicted"]]
    assert [path[-5:] for path in wrong["path"]] == ["0.png", "4.png"] and (wrong["prob_dark"] > 0.5).all()
    assert page.count("data:image/jpeg") == 2 and "4.png" in page and "Generated data" in page
    assert "91.7%" in found.summary() and "optimistic" not in found.summary()


def test_overlap_is_named_by_role_and_the_rest_is_scored(model, tmp_path):
    rows = rows_of(tiny.write_patches(tmp_path / "test", seed=1)[1])
    rows.loc[rows["slide"] == "case-1-0", "slide"] = "case-0-3"  # a training slide
    rows.loc[1, "label"] = "pink"  # a mistake on the slide that is seen without labels
    shutil.copy(model.parent / "training" / "dark" / "0.png", tmp_path / "renamed.png")
    rows.loc[len(rows)] = [str(tmp_path / "renamed.png"), "dark", "case-1-2"]
    rows.to_csv(tmp_path / "sheet.csv", index=False)
    adapted, patches = load_model(model), load(tmp_path / "sheet.csv")
    adapted.leakage = adapted.leakage.including(patches.take(patches.table["slide"] == "case-1-1"), "unlabelled")
    found, metrics, page = run(adapted, tmp_path / "sheet.csv", tmp_path / "out")
    assert metrics["overlap"] == {
        "labelled": {"patches": 7, "same_pixels": 1, "slides": ["case-0-3"], "patients": []},
        "unlabelled": {"patches": 6, "same_pixels": 6, "slides": ["case-1-1"], "patients": []},
        "without_labelled": {"patches": 18, "accuracy": 17 / 18},
        "without_any": {"patches": 12, "accuracy": 1},
    }
    assert found.predictions["overlap_labelled"].value_counts().to_dict() == {"": 18, "slide": 6, "pixels": 1}
    for text in found.summary(), page:
        assert "(case-0-3). Accuracy without them: 94.4%" in text and "(case-1-1). Accuracy with no overlap" in text


def test_the_training_set_itself_leaves_nothing_to_believe(model, tmp_path):
    found, metrics, _ = run(model, model.parent / "training", tmp_path)
    assert metrics["overlap"]["without_labelled"] == {"patches": 0, "accuracy": None}
    assert "no patch is left" in found.summary() and "over patches" in found.summary()


@pytest.mark.slow
def test_patients_are_resampled_and_their_overlap_is_found(model, tmp_path):
    _, sheet = tiny.write_patches(tmp_path / "test", seed=1)
    patients = tmp_path / "patients.csv"
    patients.write_text("slide,patient\n" + "".join(f"case-1-{n},00{n // 2}\n" for n in range(4)), encoding="utf-8")
    known, one = load_model(model), load(sheet, patients=patients).take([0])
    one.table[["key", "slide"]] = "another"
    known.leakage = known.leakage.including(one, "labelled")
    _, metrics, _ = run(known, sheet, tmp_path / "out", patients=patients)
    assert (metrics["intervals"]["unit"], metrics["intervals"]["units"]) == ("patient", 2)
    assert metrics["overlap"]["labelled"] == {"patches": 12, "same_pixels": 0, "slides": [], "patients": ["000"]}


def test_a_lone_class_is_matched_by_name(model, tmp_path):
    folder, _ = tiny.write_patches(tmp_path / "test", seed=1, classes=["pink"])
    found, metrics, page = run(model, folder, tmp_path / "out")
    assert metrics["confusion"][2] == [0, 0, 8] and metrics["auc"] is None and metrics["balanced_accuracy"] == 1
    assert "No patch is labelled dark, pale" in found.summary() and "needs two classes" in page


def test_awkward_class_names_stay_text(model, tmp_path):
    names = {"dark": "<b>腫瘍</b>", "pale": "=é$\\x$", "pink": "None"}
    renamed = load_model(model)
    renamed.classes = tuple(names.values())
    rows = rows_of(tiny.write_patches(tmp_path / "test", seed=1)[1])
    rows.assign(label=rows["label"].map(names)).to_csv(tmp_path / "sheet.csv", index=False)
    _, metrics, page = run(renamed, tmp_path / "sheet.csv", tmp_path / "out")
    assert metrics["accuracy"] == 1 and metrics["classes"] == list(names.values())
    assert "&lt;b&gt;腫瘍" in page and "<b>腫瘍" not in page and "=é$\\x$" in page
    assert ",=é" not in (tmp_path / "out" / "predictions.csv").read_text(encoding="utf-8")


def test_annotated_slides_are_scored_only_at_a_known_resolution(model, tmp_path):
    slide = made_slides.annotated_slide(tmp_path / "one.tif", names={"a": "dark", "b": "pink"})
    _, metrics, _ = run(model, slide, tmp_path / "out")
    assert [one["patches"] for one in metrics["per_class"]] == [20, 0, 24]
    assert metrics["per_slide"][0]["slide"] == "one" and "one slide" in metrics["intervals"]["caveat"]
    unscaled = load_model(model)
    unscaled.mpp = None
    with pytest.raises(InputError, match="µm/px"):
        run(unscaled, slide, tmp_path / "out")


def test_the_cap_on_training_tiles_leaves_the_test_set_whole(model, tmp_path):
    slide = made_slides.annotated_slide(tmp_path / "one.tif", names={"a": "dark", "b": "pink"})
    _, metrics, _ = run(model, slide, tmp_path / "out", slide_options=SlideOptions(max_per_class=3))
    assert [one["patches"] for one in metrics["per_class"]] == [20, 0, 24]


def test_bad_input_is_refused_and_no_file_is_lost(model, tmp_path):
    folder, _ = tiny.write_patches(tmp_path / "test", seed=1)
    run(model, folder, tmp_path / "out")
    with pytest.raises(InputError, match="nothing here is labelled"):
        run(model, folder / "dark", tmp_path / "out")
    (folder / "dark").rename(folder / "other")
    with pytest.raises(InputError, match="no class named 'other'"):
        run(model, folder, tmp_path / "out")
    assert (tmp_path / "out" / "metrics.json").exists()
    (tmp_path / "report.html").write_text("mine", encoding="utf-8")
    with pytest.raises(InputError, match="was not written by"):
        run(model, folder, tmp_path)
