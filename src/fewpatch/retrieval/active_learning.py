"""Active learning picks the patches to label next: those that best stand for the tissue that no label stands for yet.

This is uncertainty herding (Bae, Sutherland and Oliveira, 2025), with more weight on rare classes and small slides.
"""

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.inference.classify import classify_features
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import Embeddings, ProjectionSettings, sample_rows
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.retrieval.pool import Pool, sample_pool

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
    """Up to `count` rows of `embeddings`, the most useful first, none of them `labelled` or in `skip`.

    `embeddings` are the unit vectors of the whole pool. Without `probabilities` (pool, classes) the picks are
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
    most = max(CANDIDATES, CANDIDATES_PER_PICK * count)
    if len(rows) > most:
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
    """Greedily take the candidate that most raises the need-weighted similarity of all to their nearest label."""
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


def choose_patches(pool: Pool, earlier: pd.DataFrame, count: int, considered: int, seed: int, device: str) -> PatchSet:
    """The `count` patches to label next, from a sample of `considered`. `earlier` is a table of labelled ones."""
    patches, table = pool.patches, pool.patches.table
    done = table["key"].isin([*earlier["key"], *table["key"][table["label"] != ""]]).to_numpy()
    if pool.model:
        done = done | pool.model.leakage.overlap(table)["pixels"].to_numpy()
    fresh = np.flatnonzero(~done & ~table["key"].duplicated().to_numpy())
    if not len(fresh):
        raise InputError(f"{patches.name}: every patch is labelled already, or the model trained on it. Give more.")
    rows = np.union1d(*(some[sample_rows(patches.take(some), considered)] for some in (fresh, np.flatnonzero(done))))
    patches = patches.take(rows)
    _, features, valid = extract_features(pool.encoder, patches, device)
    embeddings = sample_pool(pool.encoder, patches, ProjectionSettings(), device).fit_projection()(features)
    probabilities = classify_features(pool.model, features).probabilities if pool.model else None
    labelled, unreadable = np.flatnonzero(done[rows]), np.flatnonzero(~valid)
    return patches.take(pick_patches(embeddings, count, labelled, probabilities, patches.groups, unreadable, seed))
