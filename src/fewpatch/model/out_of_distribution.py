"""Out-of-distribution detection: how unlike the training patches a patch is."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from fewpatch.patches.patchset import Rows

ANCHORS = 512
FAMILIAR_SHARE = 0.99


class OutOfDistribution(nn.Module):
    """A patch's distance to the nearest of some anchors, in units of a limit that ordinary unseen tissue stays under.

    Above 1 a patch is flagged as unfamiliar. With no anchors, nothing is.
    """

    scale: Tensor
    anchors: Tensor
    limit: Tensor

    def __init__(self, features: int, anchors: int = 0) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("anchors", torch.zeros(anchors, features))
        self.register_buffer("limit", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        if not len(self.anchors):
            return features.new_zeros(len(features))
        return torch.cdist(features * self.scale, self.anchors).amin(1) / self.limit


def fit_out_of_distribution(vectors: npt.NDArray[np.floating], folds: Sequence[tuple[Rows, Rows]]) -> OutOfDistribution:
    """Anchor on a sample of the training features. The limit comes from each fold's distances to the other folds.

    With no folds, such as where a class has one label, alternate rows stand in for them.
    """
    chosen = np.zeros(len(vectors), bool)
    chosen[np.random.default_rng(0).permutation(len(vectors))[:ANCHORS]] = True
    features = torch.from_numpy(vectors[chosen]).float()
    ood = OutOfDistribution(features.shape[1], len(features))
    ood.scale = 1 / measure_spread(features)
    ood.anchors = features * ood.scale
    distances, rows = [], np.arange(len(vectors))
    for train, test in folds or [(rows[::2], rows[1::2]), (rows[1::2], rows[::2])]:
        anchors = ood.anchors[torch.from_numpy(np.isin(np.flatnonzero(chosen), train))]
        if len(anchors) and len(test):
            held_out = torch.from_numpy(vectors[test[:: math.ceil(len(test) / ANCHORS)]]).float()
            distances.append(torch.cdist(held_out * ood.scale, anchors).amin(1))
    if not distances:
        return OutOfDistribution(features.shape[1])
    ood.limit = torch.cat(distances).quantile(FAMILIAR_SHARE).clamp_min(1e-6)
    return ood


def measure_spread(features: Tensor) -> Tensor:
    """Each feature's standard deviation, with a floor so that one which barely varies is not blown up."""
    spread = features.std(0, correction=0)
    return spread + 1e-2 * spread.mean() + 1e-8
