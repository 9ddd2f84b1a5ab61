import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fewpatch.retrieval import active_learning as picking
from fewpatch.retrieval.active_learning import pick_patches

NONE = np.zeros(0, np.int64)


def clusters(sizes, seed=0):
    which = np.repeat(np.arange(len(sizes)), sizes)
    points = np.eye(16)[which] + np.random.default_rng(seed).normal(0, 0.05, (len(which), 16))
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32), which


@given(seed=st.integers(0, 1000), count=st.integers(1, 40), labelled=st.integers(0, 5))
def test_against_a_naive_greedy_loop(seed, count, labelled):
    points = np.random.default_rng(seed).normal(size=(30, 4))
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    taken = list(range(labelled))

    def coverage(rows):
        return sum(max([0, *(points[i] @ points[j] for j in rows)]) for i in range(labelled, 30))

    picks = pick_patches(points, count, np.arange(labelled))
    assert len(set(picks) - set(taken)) == min(count, 30 - labelled) == len(picks)
    for row in picks[:4]:
        assert coverage([*taken, row]) >= max(coverage([*taken, other]) for other in range(30)) - 1e-4
        taken.append(row)


def test_first_picks_cover_every_kind_of_tissue(monkeypatch):
    monkeypatch.setattr(picking, "CANDIDATES", 500)
    points, which = clusters([400, 200, 100, 50])
    assert which[pick_patches(points, 4, NONE)].tolist() == [0, 1, 2, 3]
    assert which[pick_patches(points, 2, np.array([0]), skip=np.flatnonzero(which == 1))].tolist() == [2, 3]


def test_the_uncertain_the_rare_and_small_slides_come_first():
    points, which = clusters([100, 60, 30])
    unsure = np.array([[1, 0], [1, 0], [0.55, 0.45]], np.float32)[which]
    assert which[pick_patches(points, 1, NONE, unsure)] == 2
    points, which = clusters([100, 100, 100, 70])
    rare = np.array([[0.9, 0.1]] * 3 + [[0.1, 0.9]], np.float32)[which]
    assert which[pick_patches(points, 1, NONE, rare)] == 3
    assert which[pick_patches(points, 1, NONE, groups=which // 3)] == 3
