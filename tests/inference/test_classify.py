import numpy as np
import pytest
import torch
from made_models import patch_set, random_model, random_pixels

from fewpatch.inference import classify as module
from fewpatch.inference import runtime
from fewpatch.inference.classify import CHECKED_PATCHES, classify
from fewpatch.inference.devices import has_bf16
from fewpatch.model.pixels import to_unit

needs_bf16 = pytest.mark.skipif(not has_bf16(torch.device("cpu")), reason="this CPU has no bfloat16")


@pytest.fixture(scope="module")
def case():
    model, pixels = random_model(), random_pixels(1100)
    with torch.no_grad():
        return model, patch_set(pixels), model(to_unit(torch.from_numpy(pixels))).softmax(1).numpy()


@pytest.mark.parametrize(("count", "precision"), [(0, "auto"), (4 * CHECKED_PATCHES, "auto"), (300, "float32")])
def test_few_patches_or_a_request_give_float32(case, count, precision):
    model, patches, expected = case
    found = classify(model, patches.take(np.arange(count)), "cpu", precision)
    assert found.runtime == "float32"
    np.testing.assert_allclose(found.probabilities, expected[:count], atol=1e-4)


@needs_bf16
def test_near_ties_are_settled_in_float32(case, monkeypatch):
    model, patches, expected = case
    monkeypatch.setattr(module, "MAX_MEAN_DRIFT", 1)
    monkeypatch.setattr(module, "MAX_NEAR_TIES", 1)

    def changed_labels():
        found = classify(model, patches, "cpu")
        assert found.runtime != "float32"
        return (found.probabilities.argmax(1) != expected.argmax(1)).mean()

    assert changed_labels() <= 0.005  # the default expects 0.15%, which is under two patches here
    monkeypatch.setattr(module, "MAX_CHANGED", 0.0001)
    assert changed_labels() <= 0.002
    monkeypatch.setattr(module, "MAX_CHANGED", 1)
    assert changed_labels() > 0.005


@needs_bf16
def test_a_model_that_magnifies_rounding_falls_back(case, monkeypatch):
    model, patches, expected = case
    monkeypatch.setattr(module, "MAX_MEAN_DRIFT", 1e-5)
    found = classify(model, patches, "cpu")
    assert found.runtime == "float32"
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-4)


@pytest.mark.slow
def test_results_do_not_depend_on_earlier_work(case, monkeypatch):
    model, patches = random_model("resnet18", blocks=(1, 2)), case[1]
    monkeypatch.setattr(runtime, "INT8_PATCHES", 200)
    monkeypatch.setattr(module, "MAX_MEAN_DRIFT", 1)
    first = classify(model, patches.take(np.arange(200)), "cpu")
    runtime.cached_runtime.cache_clear()
    classify(model, patches.take(np.arange(500, 800)), "cpu")
    np.testing.assert_array_equal(
        classify(model, patches.take(np.arange(200)), "cpu").probabilities, first.probabilities
    )
