"""The encoder's tokens: their place, their mean, and their context."""

import itertools

import numpy as np
import pytest
import torch
from made_models import random_model, random_pixels

from fewpatch.inference.runtime import Runtime
from fewpatch.model import token_head
from fewpatch.model.pixels import to_unit

CPU, SIDE = torch.device("cpu"), 64
ENCODERS = {
    "cnn": {},
    "cnn, no pools": {"pools": ()},
    "cnn, turned": {"turns": 8},
    "vit": {"backbone": "test_vit"},
    "vit, last token and mean": {"backbone": "test_vit", "pools": ("token-mean",)},
    "vit, turned": {"backbone": "test_vit", "turns": 8},
}


def read_tokens(encoder, run, pixels):
    """The features, and the tokens as (patches, rows, columns, width)."""
    found, side = run.start(pixels, torch.eye(len(encoder.token_columns)))(), encoder.token_side
    return found[:, : encoder.width], found[:, encoder.width :].reshape(len(pixels), side, side, -1)


@pytest.mark.parametrize("settings", ENCODERS.values(), ids=ENCODERS)
def test_the_mean_token_is_part_of_the_features(settings):
    encoder, pixels = random_model(side=SIDE, **settings).encoder, random_pixels(3, SIDE)
    features, tokens = read_tokens(encoder, Runtime(encoder, CPU, torch.float32), pixels)
    assert encoder.token_side == encoder.input_px // 16
    torch.testing.assert_close(features, encoder(to_unit(torch.from_numpy(pixels))), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(tokens.mean((1, 2)), features[:, encoder.token_columns], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["cnn", "cnn, turned", "vit", "vit, turned"])
def test_a_spot_changes_the_token_that_it_lies_in(name):
    encoder = random_model(side=SIDE, blocks=(1, 2), **ENCODERS[name]).encoder
    pixels = np.full((2, SIDE, SIDE, 3), 200, np.uint8)
    pixels[1, 16:32, 48:64] = 40
    _, (plain, spotted) = read_tokens(encoder, Runtime(encoder, CPU, torch.float32), pixels)
    place = np.array(divmod(int((spotted - plain).norm(dim=2).argmax()), encoder.token_side))
    assert ((place + 0.5) * SIDE / encoder.token_side).tolist() == pytest.approx([24, 56], abs=8)


def test_context_comes_only_from_known_neighbours_as_a_loop_finds():
    rng = np.random.default_rng(0)
    values, known = rng.normal(size=(6, 9, 2)).astype(np.float32), rng.random((6, 9)) > 0.3
    sigma = 1
    mixed = token_head.mix_with_neighbours(values, known, sigma)
    for row, column in np.argwhere(known):
        total, weights = 0, 0
        for y, x in itertools.product(range(6), range(9)):
            if known[y, x] and max(abs(y - row), abs(x - column)) <= round(3 * sigma):
                weight = np.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * sigma**2))
                total, weights = total + weight * values[y, x], weights + weight
        expected = token_head.OWN_SHARE * values[row, column] + (1 - token_head.OWN_SHARE) * total / weights
        np.testing.assert_allclose(mixed[row, column], expected, atol=1e-5)
