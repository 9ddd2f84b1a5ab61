"""Areas and corrected shares, against loops and on generated probabilities whose true shares are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fewpatch.maps import measure
from fewpatch.maps.measure import Areas, add_areas, correct_shares, estimate_priors, measure_areas
from fewpatch.maps.tissue_map import FULL, TissueMap
from fewpatch.slides.tokens import TokenGrid

TOKEN_MM2, TILE_MM2 = 0.008**2, 0.08**2


def calibrated(shares, count=20_000, seed=0):
    """What a calibrated, balanced model says of tokens that are drawn with these shares."""
    rng, gap = np.random.default_rng(seed), 2.0
    evidence = gap * np.eye(len(shares))[rng.choice(len(shares), count, p=shares)]
    return softmax(gap * (evidence + rng.normal(size=evidence.shape)), axis=1)


def count_calls(probabilities):
    return np.bincount(probabilities.argmax(1), minlength=probabilities.shape[1]) / len(probabilities)


def correct(probabilities, tiles):
    return correct_shares(count_calls(probabilities), probabilities, (probabilities >= measure.CERTAIN).mean(0), tiles)


def make_map(tumour, unfamiliar=0):
    levels = np.rint(FULL * np.stack(np.broadcast_arrays(1 - tumour, tumour, unfamiliar))).astype(np.uint8)
    return TissueMap(TokenGrid(16, 16 * tumour.shape[1], 16 * tumour.shape[0], 0.5), ("stroma", "tumour"), levels)


def test_priors_are_those_of_the_published_iteration():
    probabilities, priors = calibrated([0.7, 0.25, 0.05], 60), np.full(3, 1 / 3)
    for _ in range(measure.EM_ROUNDS):
        priors = np.mean([row * priors / sum(row * priors) for row in probabilities], axis=0)
    np.testing.assert_allclose(estimate_priors(probabilities), priors)


def test_shares_are_corrected_as_a_loop_would():
    probabilities, tiles = calibrated([0.6, 0.37, 0.02, 0.01], 2000), 80
    counted, expected, gains = count_calls(probabilities), [], []
    for number, prior in enumerate(estimate_priors(probabilities)):
        likeliest = max(prior, np.mean(probabilities[:, number] >= measure.CERTAIN))
        trust = tiles / (tiles + measure.HALF_CORRECTED_TILES) * max(1 - likeliest / measure.RARE_BELOW, 0)
        expected.append(counted[number] - trust * max(counted[number] - likeliest, 0))
        gains.append(max(likeliest - counted[number], 0))
    expected += (1 - sum(expected)) * np.array(gains) / sum(gains)
    np.testing.assert_allclose(correct(probabilities, tiles), expected)


def test_a_rare_class_is_not_inflated_and_a_common_one_is_counted():
    rare, common = calibrated([0.99, 0.01]), calibrated([0.6, 0.4])
    assert count_calls(rare)[1] > 0.08
    assert correct(rare, 5000)[1] == pytest.approx(0.01, abs=0.01)
    assert correct(common, 5000) == pytest.approx(count_calls(common))


@given(st.integers(2, 5), st.integers(1, 50), st.floats(0.01, 3), st.floats(0, 1e6), st.integers(0, 99))
def test_shares_add_up_to_one(classes, tokens, evenness, tiles, seed):
    rng = np.random.default_rng(seed)
    probabilities = np.rint(FULL * rng.dirichlet(evenness * rng.uniform(0.1, 1, classes), tokens)) / FULL
    shares = correct(probabilities, tiles)
    assert shares.sum() == pytest.approx(1) and shares.min() >= 0


@pytest.mark.parametrize("sampled", [200**2, 400])
def test_a_small_certain_lesion_keeps_its_area_and_its_share(monkeypatch, sampled):
    monkeypatch.setattr(measure, "MAX_SAMPLED_TOKENS", sampled)
    tumour = np.full((200, 200), 0.1)
    tumour[51:54, 71:74] = 1
    areas = measure_areas(make_map(tumour), TILE_MM2)
    assert areas.class_mm2[1] == pytest.approx(9 * TOKEN_MM2)
    assert areas.shares[1] == pytest.approx(9 / 200**2)


def test_a_small_doubtful_lesion_stays_on_the_map():
    tumour = np.full((200, 200), 0.1)
    tumour[51:54, 71:74] = 0.6
    tissue_map = make_map(tumour)
    areas = measure_areas(tissue_map, TILE_MM2)
    assert (tissue_map.calls == 1).sum() == 9 and areas.class_mm2[1] == pytest.approx(9 * TOKEN_MM2)
    assert 0 < areas.shares[1] < 9 / 200**2


def test_unfamiliar_tissue_counts_in_its_class_and_glass_in_none():
    tissue_map = make_map(np.array([[0, 1, 1], [0, 0, 1.0]]), np.array([[0, 1, 1], [1, 0, 0]]))
    tissue_map.levels[:, 1, 1] = 0
    areas = measure_areas(tissue_map, TILE_MM2)
    assert np.array([*areas.class_mm2, areas.unfamiliar_mm2]) / TOKEN_MM2 == pytest.approx([2, 3, 3])
    assert areas.shares == pytest.approx((0.4, 0.6))
    part = measure_areas(tissue_map, TILE_MM2, np.s_[0:2, 1:3], np.array([[True, False], [True, True]]))
    assert np.array([*part.class_mm2, part.unfamiliar_mm2]) / TOKEN_MM2 == pytest.approx([0, 2, 1])


def test_slides_add_up_by_their_tissue():
    large = Areas(class_mm2=(6, 3), unfamiliar_mm2=1, shares=(0.8, 0.2))
    total = add_areas([large, Areas(class_mm2=(0, 1), unfamiliar_mm2=0.5, shares=(0, 1))])
    assert (total.class_mm2, total.unfamiliar_mm2) == ((6, 4), 1.5)
    assert total.shares == pytest.approx((0.72, 0.28))
