"""The checks that only a GPU can run."""

import pytest
import tiny
import torch

from fewpatch.commands.load import load
from fewpatch.inference.classify import classify
from fewpatch.training.finetune import step
from fewpatch.training.fit import fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def patches(tmp_path):
    return load(tiny.write_patches(tmp_path / "data")[1])


@pytest.mark.parametrize("name", ["paper-crc", "pi-plus"])
def test_replaying_the_graph_trains_as_plain_steps_do(patches, monkeypatch, name):
    recipe = tiny.recipe(name, loop={"steps": 12, "precision": "float32", "keep_best_epoch": False})
    graphed = fit(patches, recipe, device="cuda")
    monkeypatch.setattr(step, "WARM_UP_STEPS", 12)
    plain = fit(patches, recipe, device="cuda")
    assert graphed.log.losses == pytest.approx(plain.log.losses, rel=0.02)
    torch.testing.assert_close(graphed.model.head.weight, plain.model.head.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("compile_from", [0, step.COMPILE_FROM_IMAGES])
def test_the_fast_path_learns(patches, monkeypatch, compile_from):
    monkeypatch.setattr(step, "COMPILE_FROM_IMAGES", compile_from)
    recipe = tiny.recipe("paper-crc", loop={"steps": 100, "learning_rate": 3e-3, "decay": 1}, augment={"hue": 0})
    model = fit(patches, recipe, device="cuda").model
    assert (classify(model, patches, "cuda").probabilities.argmax(1) == patches.targets).mean() > 0.9
