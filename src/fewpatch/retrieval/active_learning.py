"""Which patches to label next: those that best stand for the tissue that no label stands for yet.

This is uncertainty herding (Bae, Sutherland and Oliveira, 2025), with more weight on rare classes and small slides.
"""

import numpy as np
import numpy.typing as npt

from fewpatch.inference.projection import Embeddings
from fewpatch.patches.patchset import Rows

CANDIDATES = 3000  # the work grows with the square of this
CANDIDATES_PER_PICK = 4
MAX_PICKS = 2000


def pick_patches(
    embeddings: Embeddings,
    count: int,
    labelled: Rows,
    probabilities: Embeddings | None = None,
    groups: Rows | None = None,
    skip: Rows | None = None,
    seed: int = 0,
) -> Rows:
    """Up to `count` rows of `points`, the most useful first, none of them `labelled` or in `skip`.

    `points` are the unit vectors of the whole pool. Without `probabilities` (pool, classes) the picks are a spread of
    typical patches; with them they lean to the uncertain and the rare. `groups` numbers each patch's slide.
    """
    free = np.ones(len(embeddings), bool)
    free[labelled] = False
    if skip is not None:
        free[skip] = False
    rows = np.flatnonzero(free)
    if not len(rows) or count < 1:
        return rows[:0]
    need = _need(rows, labelled, probabilities, groups)
    if len(rows) > (most := max(CANDIDATES, CANDIDATES_PER_PICK * count)):
        # Drawing in proportion to need stands in for weighing by it, and keeps rare tissue among the candidates.
        drawn = np.random.default_rng(seed).choice(len(rows), most, replace=False, p=need / need.sum())
        need = np.maximum(need[drawn], need.sum() / most)
        rows = rows[drawn]
    candidates = embeddings[rows]
    covered = np.zeros(len(rows), np.float32)
    for start in range(0, len(labelled), CANDIDATES):
        known = embeddings[labelled[start : start + CANDIDATES]]
        covered = np.maximum(covered, (candidates @ known.T).max(1))
    return rows[_herd(candidates @ candidates.T, covered, need.astype(np.float32), min(count, len(rows)))]


def _need(rows: Rows, labelled: Rows, probabilities: Embeddings | None, groups: Rows | None) -> npt.NDArray[np.float64]:
    """How much it matters that each of these rows has a label near it."""
    need = np.ones(len(rows))
    if groups is not None:
        need /= np.bincount(groups)[groups[rows]] ** 0.5
    if probabilities is not None and probabilities.shape[1] > 1:
        top = np.partition(probabilities[rows], -2, axis=1)
        calls = probabilities.argmax(1)
        need *= (1.05 - top[:, -1] + top[:, -2]) / np.bincount(calls)[calls[rows]] ** 0.5
    return need


def _herd(similarity: Embeddings, covered: Embeddings, need: Embeddings, count: int) -> list[int]:
    """Greedily take the candidate that most raises the need-weighted likeness of all to their nearest label."""
    gains = need @ np.maximum(similarity - covered[:, None], 0)
    taken: list[int] = []
    for _ in range(count):
        gains[taken] = -np.inf
        taken.append(int(gains.argmax()))
        nearer = np.flatnonzero(similarity[taken[-1]] > covered)
        old, new = covered[nearer, None], similarity[taken[-1], nearer, None]
        gains -= need[nearer] @ (np.clip(similarity[nearer], old, new) - old)
        covered[nearer] = new[:, 0]
    return taken
