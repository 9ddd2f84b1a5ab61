import made_slides
import pytest
import tiny

from fewpatch.commands.train import train
from fewpatch.model.model import load_model
from fewpatch.model.out_of_distribution import OutOfDistribution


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
    trusting.ood = OutOfDistribution(trusting.encoder.width)
    trusting.save(path)
    return path
