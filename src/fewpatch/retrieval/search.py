"""Ranking patches by their similarity to an example."""

import numpy as np
import pandas as pd

from fewpatch.console import progress
from fewpatch.inference.features import extract_features, stream_features
from fewpatch.inference.projection import Embeddings, ProjectionSettings
from fewpatch.model.encoder import Encoder
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.sources.slide_reader import unreadable_rows
from fewpatch.retrieval.pool import learn_pool_projection


def top_rows(similarity: Embeddings, k: int) -> Rows:
    """The rows of the `k` highest similarities, highest first, ties in order. Rows at -inf are never given."""
    k = min(k, len(similarity))
    rows = np.flatnonzero((similarity >= np.partition(similarity, -k)[-k]) & (similarity > -np.inf))
    return rows[np.argsort(-similarity[rows], kind="stable")[:k]]


def rank_by_similarity(encoder: Encoder, pool: PatchSet, example: PatchSet, k: int, device: str) -> pd.DataFrame:
    projection = learn_pool_projection(encoder, pool, ProjectionSettings(), device)[0]
    point = projection(extract_features(encoder, example, device))[0]
    similarity = np.empty(len(pool), np.float32)
    with progress("Searching patches", len(pool)) as advance:
        for rows, vectors in stream_features(encoder, pool, device):
            similarity[rows] = projection(vectors) @ point
            advance(len(rows))
    similarity[unreadable_rows(pool)] = -np.inf
    rows = top_rows(similarity, k)
    return pool.table.iloc[rows].assign(similarity=similarity[rows].astype(float).round(5)).reset_index(drop=True)
