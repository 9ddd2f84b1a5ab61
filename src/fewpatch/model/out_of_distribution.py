"""Out-of-distribution detection: finding the tissue on which a model is likely to be wrong."""

from typing import Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpatch.model.head import Head

ANCHORS = 512
USUAL_SHARE = 0.95  # of anchors lie nearer to another anchor than the usual distance
# The weights of the distance among embeddings (blind to stain), of that among features, and of the head's doubt.
BLEND = (0.75, 0.25, 0.15)
BLEND_LIMIT = 1.1


class OutOfDistribution(nn.Module):
    """Scores patches by their distances to the nearest `anchors`, training patches' features. Over 1 is `unfamiliar`.

    With no anchors, nothing is. `limit` holds the two usual distances; in a version 1 model it holds one, and the score
    is the distance alone, after `scale`.
    """

    scale: Tensor
    anchors: Tensor
    limit: Tensor

    def __init__(self, scale: Tensor, anchors: Tensor, limit: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("anchors", anchors)
        self.register_buffer("limit", limit)

    @classmethod
    def without_anchors(cls, width: int) -> Self:
        return cls(torch.ones(width), torch.zeros(0, width), torch.ones(()))

    def forward(self, features: Tensor, head: Head, probabilities: Tensor) -> Tensor:
        if not len(self.anchors):
            return features.new_zeros(len(features))
        if not self.limit.ndim:
            return torch.cdist(features * self.scale, self.anchors).amin(1) / self.limit
        distances = _measure_distances(features, self.anchors, head).amin(2).T / self.limit
        return torch.column_stack([distances, 1 - probabilities.amax(1)]) @ torch.tensor(BLEND) / BLEND_LIMIT


@torch.no_grad()
def fit_out_of_distribution(features: npt.NDArray[np.floating], head: Head) -> OutOfDistribution:
    """Anchor on a sample of the training features. Slide ids play no part, so the flag is the same with and without."""
    anchors = (
        torch.from_numpy(features[np.random.default_rng(0).permutation(len(features))[:ANCHORS]]).float().unique(dim=0)
    )
    if len(anchors) < 2:
        return OutOfDistribution.without_anchors(features.shape[1])
    to_others = _measure_distances(anchors, anchors, head) + torch.full((len(anchors),), torch.inf).diag()
    usual = to_others.amin(2).quantile(USUAL_SHARE, dim=1).clamp_min(1e-6)
    return OutOfDistribution(torch.ones(features.shape[1]), anchors, usual)


def _measure_distances(features: Tensor, anchors: Tensor, head: Head) -> Tensor:
    """(2, features, anchors): between embeddings, and between features scaled to unit length."""
    return torch.stack([torch.cdist(unit(features), unit(anchors)) for unit in (head.embed, F.normalize)])
