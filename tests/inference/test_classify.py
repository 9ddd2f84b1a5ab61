import math

import numpy as np
import pytest
import torch
from made_models import patch_set, random_model, random_pixels

from fewpatch.inference import classify as module
from fewpatch.inference import near_ties
from fewpatch.inference.classify import classify
from fewpatch.inference.rounding import PILOT_PATCHES
from fewpatch.inference.runtime import Runtime
from fewpatch.model.pixels import to_unit
from fewpatch.model.token_head import TokenHead, add_context


@pytest.fixture(scope="module")
def case():
    model, pixels = random_model(), random_pixels(1100)
    with torch.no_grad():
        return model, patch_set(pixels), model(to_unit(torch.from_numpy(pixels))).softmax(1).numpy()


@pytest.mark.parametrize(("count", "precision"), [(0, "auto"), (PILOT_PATCHES, "auto"), (300, "float32")])
def test_few_patches_or_a_request_give_float32(case, count, precision):
    model, patches, expected = case
    found = classify(model, patches.take(np.arange(count)), "cpu", precision)
    assert found.runtime == "float32"
    np.testing.assert_allclose(found.probabilities, expected[:count], atol=1e-4)


def round_coarsely(monkeypatch, noise):
    """Make the fast runtime one whose pixels are noisy, on any CPU."""

    def noisy_runtime(encoder, device):
        run = Runtime(encoder, device)
        run.name = "noisy"
        pattern = noise * torch.randn(16, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        run.encoder.network.conv1.register_forward_pre_hook(lambda _, inputs: inputs[0] + pattern)
        return run

    monkeypatch.setattr(module, "fast_runtime", noisy_runtime)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.003, 0.3])
def test_labels_and_probabilities_are_settled_in_float32(case, monkeypatch, noise):
    model, patches, expected = case
    round_coarsely(monkeypatch, noise)
    found = classify(model, patches, "cpu").probabilities
    assert (found.argmax(1) != expected.argmax(1)).mean() <= 0.005
    assert (np.abs(found - expected) > 0.1).mean() <= 0.001
    monkeypatch.setattr(near_ties, "MAX_CHANGED_PATCHES", 1)
    monkeypatch.setattr(near_ties, "MAX_MOVED_PATCHES", 1)
    assert (classify(model, patches, "cpu").probabilities.argmax(1) != expected.argmax(1)).mean() > 0.005


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "runtime", "most_runs"), [(0.0003, "noisy", 1.3), (0.3, "float32", 1.12)])
def test_a_lower_precision_is_given_up_early_where_it_would_save_nothing(case, monkeypatch, noise, runtime, most_runs):
    model, patches, _ = case
    round_coarsely(monkeypatch, noise)
    counts, real = [], module.run_encoder
    monkeypatch.setattr(module, "run_encoder", lambda *given: counts.append(len(given[1])) or real(*given))
    assert classify(model, patches, "cpu").runtime == runtime
    assert len(patches) < sum(counts) < most_runs * len(patches)


@pytest.mark.slow
def test_tokens_are_settled_in_float32(case, monkeypatch):
    model, patches = random_model(), case[1]
    weight = torch.randn(len(model.encoder.token_columns), 3)
    mean = model.encoder(to_unit(torch.from_numpy(random_pixels(64)))).detach()[:, model.encoder.token_columns].mean(0)
    model.token_head = TokenHead(weight, -mean @ weight)
    round_coarsely(monkeypatch, 0.003)
    monkeypatch.setattr(near_ties, "MAX_CHANGED_PATCHES", 1)
    monkeypatch.setattr(near_ties, "MAX_MOVED_PATCHES", 1)

    def call_tokens(precision):
        tiles = classify(model, patches, "cpu", precision, tokens=True).tokens.astype(np.float32)
        return np.stack([add_context(tile, 16).argmax(2) for tile in tiles])

    expected = call_tokens("float32")
    assert (call_tokens("auto") != expected).mean() <= 0.006
    monkeypatch.setattr(near_ties, "MAX_CHANGED_TOKENS", 1)
    assert (call_tokens("auto") != expected).mean() > 0.01


def test_a_shift_of_all_tokens_is_taken_away(case, monkeypatch):
    model, patches = random_model(), case[1].take(np.arange(200))
    model.token_head = TokenHead(torch.randn(len(model.encoder.token_columns), 3) / 100, torch.tensor([9.0, 0, 0]))
    shifted = Runtime(model.encoder, torch.device("cpu"))
    shifted.name, read = "shifted", shifted.encoder._read_tokens
    shifted.encoder._read_tokens = lambda *given: read(*given) + torch.tensor([0, 0.2, -0.1]).view(3, 1, 1)
    monkeypatch.setattr(module, "fast_runtime", lambda *_: shifted)
    fast, exact = (classify(model, patches, "cpu", precision, tokens=True) for precision in ("auto", "float32"))
    assert fast.runtime == "shifted"
    np.testing.assert_allclose(fast.tokens, exact.tokens, atol=0.02)


def test_the_fewest_tiles_are_run_again_as_a_loop_finds():
    leads, error = np.random.default_rng(0).exponential(2, (200, 9)), 0.1
    risks = {row: sum(math.exp(-lead / error) / 2 for lead in tile) / 9 for row, tile in enumerate(leads)}
    settled = 0
    while sum(risks.values()) + 0.5 * settled * len(risks) / 200 > near_ties.MAX_CHANGED_TOKENS * 200:
        settled += risks.pop(max(risks, key=risks.get))
    assert 0 < len(risks) < 200
    assert np.flatnonzero(~near_ties.find_unsafe_tiles(leads, error)).tolist() == list(risks)


def test_a_lead_is_negative_where_the_order_has_changed():
    exact, fast = np.array([[3.0, 1, 2], [0, 5, 1]]), np.array([[2.0, 1, 2.5], [0, 5, 1]])
    assert near_ties.measure_leads(fast, exact).tolist() == [-0.5, 4]
    assert near_ties.measure_lead_error(fast, exact) == 0.75
