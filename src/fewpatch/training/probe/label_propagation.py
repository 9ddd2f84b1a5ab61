"""Guessing labels for unlabelled patches, by letting the known ones spread among near neighbours."""

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from fewpatch.inference.projection import Embeddings
from fewpatch.patches.patchset import UNLABELLED, Rows

NEIGHBOURS = 10
ONWARD_SHARE = 0.9
ROUNDS = 30
LEAST_SURE_SHARE = 0.3  # of each class's guesses, which are dropped
MAX_LABELLED = 10_000
CHUNK_ROWS = 1024


def guess_labels(labelled: Embeddings, targets: Rows, pool: Embeddings) -> Rows:
    """A class index, or UNLABELLED, for each point of `pool` (Zhou et al., 2004). Every class spreads as much."""
    if len(labelled) > MAX_LABELLED:  # the graph's cost grows with the square of its size
        shuffled = pd.Series(targets).sample(frac=1, random_state=0)
        kept = shuffled.groupby(shuffled).head(MAX_LABELLED // shuffled.nunique() + 1).index.to_numpy()
        labelled, targets = labelled[kept], targets[kept]
    graph = _neighbour_graph(np.concatenate([labelled, pool]))
    sources = np.zeros((graph.shape[0], targets.max() + 1))
    sources[np.arange(len(targets)), targets] = 1 / np.bincount(targets)[targets]
    reached = sources
    for _ in range(ROUNDS):
        reached = ONWARD_SHARE * (graph @ reached) + (1 - ONWARD_SHARE) * sources
    reached = reached[len(labelled) :]
    sureness = reached.max(1) / reached.sum(1).clip(min=1e-300)
    guesses = np.where(sureness > 0, reached.argmax(1), UNLABELLED)
    for target in np.unique(guesses):
        mine = guesses == target
        guesses[mine & (sureness < np.quantile(sureness[mine], LEAST_SURE_SHARE))] = UNLABELLED
    return guesses


def _neighbour_graph(embeddings: Embeddings) -> sparse.csr_array:
    """Symmetric, with each edge divided by the root of both ends' degrees."""
    everything, count = torch.from_numpy(embeddings), min(NEIGHBOURS + 1, len(embeddings))
    nearest = [(chunk @ everything.T).topk(count) for chunk in everything.split(CHUNK_ROWS)]
    similarity, ends = (torch.cat(part).flatten().numpy() for part in zip(*nearest, strict=True))
    starts = np.repeat(np.arange(len(embeddings)), count)
    graph = sparse.csr_array((similarity.clip(min=0) ** 3 * (starts != ends), (starts, ends)), (len(embeddings),) * 2)
    graph = graph + graph.T
    scale = sparse.diags_array(graph.sum(1).clip(min=1e-12) ** -0.5)
    return scale @ graph @ scale
