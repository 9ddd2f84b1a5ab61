"""No id can be guessed from a model or its results, and the leakage check says when it lacks them."""

import shutil
from pathlib import Path

import made_slides as made
import pytest
from command_line import FIELD, NETWORK, contents, succeed, write_study

from fewpatch.model.leakage_record import IDS_UNCHECKED, _digest_values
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
    assert IDS_UNCHECKED not in succeed("verdict", "train", study / "heatmaps", *arguments).err
    moved = shutil.copytree(study / "heatmaps", tmp_path / "heatmaps")
    assert IDS_UNCHECKED in succeed("verdict", "train", moved, *arguments).err


def test_a_version_1_model_saved_again_keeps_its_digests_privately(tmp_path):
    old = load_model(STORED)
    old.save(tmp_path / "new")
    new = load_model(tmp_path / "new")
    assert len(old.leakage.content) and not len(new.leakage.content)
    assert new.leakage.ids.tolist() == old.leakage.content.tolist()
