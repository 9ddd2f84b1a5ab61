"""Ranking patches by their similarity to an example."""

import numpy as np
import pandas as pd

from fewpatch.console import progress
from fewpatch.inference.features import extract_features, stream_features
from fewpatch.inference.projection import Embeddings, ProjectionSettings
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.retrieval.pool import Pool, sample_pool


def top_rows(similarity: Embeddings, k: int) -> Rows:
    """The rows of the `k` highest similarities, highest first, ties in order. Rows at -inf are never given."""
    k = min(k, len(similarity))
    rows = np.flatnonzero((similarity >= np.partition(similarity, -k)[-k]) & (similarity > -np.inf))
    return rows[np.argsort(-similarity[rows], kind="stable")[:k]]


def rank_by_similarity(pool: Pool, example: PatchSet, k: int, device: str) -> pd.DataFrame:
    """The rows of the pool's table that are most like the one patch `example`, each with its `similarity`."""
    projection = sample_pool(pool.encoder, pool.patches, ProjectionSettings(), device).fit_projection()
    query = projection(extract_features(pool.encoder, example, device).features)[0]
    similarity = np.empty(len(pool.patches), np.float32)
    with progress("Searching patches", len(similarity)) as advance:
        for rows, features, valid in stream_features(pool.encoder, pool.patches, device):
            similarity[rows] = np.where(valid, projection(features) @ query, -np.inf)
            advance(len(rows))
    rows = top_rows(similarity, k)
    return (
        pool.patches.table.iloc[rows].assign(similarity=similarity[rows].astype(float).round(5)).reset_index(drop=True)
    )
