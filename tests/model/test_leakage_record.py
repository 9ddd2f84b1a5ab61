"""No id can be guessed from a model or its results, and the leakage check says when it lacks them."""

import shutil
from pathlib import Path

import made_slides as made
import pandas as pd
import pytest
from command_line import FIELD, NETWORK, WITH_LESION, contents, succeed, write_study

import fewpatch
from fewpatch.model.leakage_record import IDS_UNCHECKED, LeakageRecord, _digest_values
from fewpatch.model.model import load_model

STORED = Path(__file__).parents[1] / "stored" / "model-v1.safetensors"
IDS = "generated-taught-0", "generated-patient-0"
GUESSES = [
    _digest_values(role, kind, [name]).tobytes()
    for role in ("labelled", "unlabelled")
    for kind in ("stem", "name", "patient")
    for name in IDS
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = write_study(tmp_path_factory.mktemp("study"))
    succeed("train", folder / "slides", "-o", folder / "model", *NETWORK, *FIELD)
    succeed("predict", folder / "model", folder / "cohort", "-o", folder / "heatmaps")
    return folder


def test_only_the_private_file_gives_an_id_away(study):
    assert [name for name, data in contents(study).items() if any(guess in data for guess in GUESSES)] == [
        "model.private"
    ]
    assert (study / "model.private").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("with_private_file", [True, False])
def test_a_training_patient_is_found_or_the_check_is_said_to_be_missing(study, tmp_path, with_private_file):
    for name in ["model", "model.private"][: 1 + with_private_file]:
        shutil.copy(study / name, tmp_path / name)
    made.annotated_slide(tmp_path / "test" / "new.tif", seed=50, names={"a": "tumour", "b": "stroma"})
    (tmp_path / "test" / "patients.csv").write_text(f"slide,patient\nnew,{IDS[1]}\n")
    said = succeed("evaluate", tmp_path / "model", tmp_path / "test", "-o", tmp_path / "scored").out
    assert (IDS[1] in said, IDS_UNCHECKED in said) == (with_private_file, not with_private_file)
    warned = succeed("predict", tmp_path / "model", tmp_path / "test", "-o", tmp_path / "maps").err
    assert (IDS_UNCHECKED in warned) != with_private_file


def test_a_verdict_says_when_the_model_is_out_of_reach(study, tmp_path):
    arguments = study / "calls.csv", "-o", tmp_path / "verdict.json"
    assert "could not be checked" not in succeed("verdict", "train", study / "heatmaps", *arguments).err
    moved = shutil.copytree(study / "heatmaps", tmp_path / "heatmaps")
    assert "is not where `fewpatch predict` found it" in succeed("verdict", "train", moved, *arguments).err


@pytest.mark.slow
def test_a_verdict_finds_a_patient_by_number_from_a_model_that_was_given_as_an_object(tmp_path):
    write_study(tmp_path)
    (tmp_path / "slides" / "patients.csv").write_text("slide,patient\ngenerated-taught-0,007\ngenerated-taught-1,008")
    succeed("train", tmp_path / "slides", "-o", tmp_path / "model", *NETWORK, *FIELD)
    made.write_slide(tmp_path / "cohort" / "again.tif", made.picture(WITH_LESION, seed=60))
    fewpatch.predict(load_model(tmp_path / "model"), tmp_path / "cohort", tmp_path / "maps")
    with (tmp_path / "calls.csv").open("a") as file:
        file.write("\nagain,lesion,7")
    assert fewpatch.verdict_train(tmp_path / "maps", tmp_path / "calls.csv", tmp_path / "v.json").left_out == ("again",)


@pytest.mark.parametrize(
    ("trained", "tested", "found"),
    [("007", ["7", "70"], [1, 0]), ("7", ["0007", "P7"], [1, 0]), ("007", ["7", "007"], [0, 1])],
)
def test_leading_zeros_count_only_where_a_table_has_both_spellings(trained, tested, found):
    record = LeakageRecord(ids=_digest_values("labelled", "patient", [trained]))
    table = pd.DataFrame({"key": "", "slide_key": "", "slide": "", "patient": tested})
    assert record.overlap(table)["patient"].tolist() == found


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_stopped_save_leaves_a_model_with_its_own_ids(study, tmp_path, monkeypatch, moves):
    old, new, path = load_model(study / "model"), load_model(study / "model"), tmp_path / "model"
    old.save(path)
    new.leakage = LeakageRecord(ids=_digest_values("labelled", "patient", ["another"]))
    real, left = Path.replace, iter(range(moves))

    def replace_until_killed(source, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_killed)
        new.save(path)
    assert load_model(path).leakage.ids.tolist() == (new if moves == 2 else old).leakage.ids.tolist()
    old.save(path)
    assert sorted(contents(tmp_path)) == ["model", "model.private"]


@pytest.mark.slow
def test_without_the_private_file_validation_says_so_and_scans_keep_their_ties(study, tmp_path):
    made.annotated_slide(tmp_path / "test" / "new.tif", seed=50, names={"a": "tumour", "b": "stroma"})
    (tmp_path / "test" / "patients.csv").write_text(f"slide,patient\nnew,{IDS[1]}\n")
    shared = shutil.copy(study / "model", tmp_path / "shared")
    for model in study / "model", shared:
        assert fewpatch.predict(model, tmp_path / "test", tmp_path / "maps").table["trained_on"].tolist() == ["patient"]
    made.annotated_slide(tmp_path / "more" / "other.tif", seed=51, names={"a": "tumour", "b": "stroma"})
    arguments = "--init", shared, "--validation", tmp_path / "test", *NETWORK[-2:], *FIELD
    assert IDS_UNCHECKED in succeed("train", tmp_path / "more", "-o", tmp_path / "next", *arguments).out


def test_no_hidden_file_among_heatmaps_names_a_folder_of_the_data(study):
    assert [name for name, data in contents(study / "heatmaps").items() if b"../cohort" in data] == ["paths.private"]


def test_a_version_1_model_saved_again_keeps_its_digests_privately(tmp_path):
    old = load_model(STORED)
    old.save(tmp_path / "new")
    new = load_model(tmp_path / "new")
    assert len(old.leakage.content) and not len(new.leakage.content)
    assert new.leakage.ids.tolist() == old.leakage.content.tolist()
