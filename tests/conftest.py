import logging
import os
from pathlib import Path

import made_maps
import made_slides
import pytest
import tiny
from hypothesis import settings

import fewpatch  # noqa: F401 - turns telemetry off before any test imports ONNX Runtime
from fewpatch.commands.train import train
from fewpatch.model.model import load_model
from fewpatch.model.out_of_distribution import OutOfDistribution

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache."""
    os.environ["FEWPATCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real tissue beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no real tissue in ../shared/data")
    return folder


@pytest.fixture(autouse=True)
def library_logging():
    """The command line takes over fewpatch's logger, which would hide messages from later tests."""
    yield
    log = logging.getLogger("fewpatch")
    log.handlers, log.propagate, log.level = [], True, logging.NOTSET


@pytest.fixture(scope="session")
def training_slide(tmp_path_factory):
    """A generated slide, annotated as "tumour" and "stroma", of the patient "P-train"."""
    folder = tmp_path_factory.mktemp("training")
    (folder / "patients.csv").write_text("slide,patient\ntaught,P-train\n", encoding="utf-8")
    return made_slides.annotated_slide(folder / "taught.tif", seed=99, names={"a": "tumour", "b": "stroma"})


@pytest.fixture(scope="session")
def wary_model(training_slide, tmp_path_factory):
    """A tiny model of 32 px patches at 0.5 µm/px, so that a made slide's cell is two tiles wide."""
    path = tmp_path_factory.mktemp("model") / "wary.safetensors"
    return train(training_slide.parent, path, recipe=tiny.recipe(), patch_size=32, at_mpp=0.5, device="cpu").path


@pytest.fixture(scope="session")
def model(wary_model):
    """The same model finding nothing unfamiliar, so that tests of geometry can be exact."""
    trusting, path = load_model(wary_model), wary_model.with_name("model.safetensors")
    trusting.ood = OutOfDistribution.without_anchors(trusting.encoder.width)
    trusting.save(path)
    return path


@pytest.fixture(scope="session")
def outlined(tmp_path_factory):
    """A folder with one generated slide, whose outlines cut through tiles and tokens."""
    lesion = made_maps.disc(150, 170, 170) | made_maps.disc(330, 210, 90)
    return made_maps.outlined_slide(tmp_path_factory.mktemp("outlined") / "slides" / "taught.tif", lesion, 99).parent


@pytest.fixture(scope="session")
def fine_model(outlined):
    """A tiny model of 64 px tiles and 16 px tokens at 0.5 µm/px, from those outlines."""
    return made_maps.train_model(outlined).path
