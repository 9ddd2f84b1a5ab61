"""A model that was given with --model, and how labels correct it without replacing what it knows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

from fewpatch.inference.features import Features
from fewpatch.inference.projection import Embeddings, Projection
from fewpatch.model.head import PROXY_SCALE, Head, HeadInfo
from fewpatch.model.model import Model
from fewpatch.patches.patchset import UNLABELLED, Rows
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.learning.linear import Linear, fit_offsets

LEAST_ANCHOR_WEIGHT = 2  # in labels
_LANDMARK_NORM = 0.05


@dataclass(frozen=True, eq=False)
class Lineup:
    """The classes `targets` of a corrected model. The model's own logits, times `spread`, are where theirs start.

    A class that the model lacks is not `known`, and starts at the mean of the others.
    """

    targets: list[int]
    spread: Embeddings
    known: list[bool]

    def correct(self, inputs: Embeddings, logits: Embeddings, weights: Embeddings, c: float) -> Linear:
        """The offsets for examples with the model's own `logits`. Those past the labels' `weights` are anchors.

        Anchors are a sample of the tissue, labelled as the model sees it. They count as much as all the labels
        together, so that a correction moves the tissue that is like it, and leaves the rest.
        """
        logits = logits @ self.spread
        anchors = softmax(np.where(self.known, logits[len(weights) :], -np.inf), axis=1)
        anchors *= max(float(weights.sum()), LEAST_ANCHOR_WEIGHT) / len(anchors)
        return fit_offsets(inputs, np.concatenate([weights, anchors]), logits, c, self.targets)


class GivenModel:
    """Keeps for each of `count` rows the model's `logits`, and the `inputs` that a correction is linear in.

    Those are the embeddings of the model's own head, so that the corrected head is still one Head. For a head that
    has none, they are the features after the pool's projection. `targets` has the target of each of its classes.
    """

    def __init__(self, model: Model, targets: Sequence[int], count: int) -> None:
        self.model, self._targets = model, list(targets)
        self.logits = np.zeros((count, len(targets)), np.float32)
        self.inputs = np.zeros((count, 0), np.float32)
        self._projection: Projection | None = None

    @torch.no_grad()
    def keep(self, rows: Rows, features: Features, projection: Projection) -> None:
        """Note what the model says of these rows. The first call brings the sample that `projection` was fitted on."""
        head, values = self.model.head, torch.from_numpy(features).float()
        if self._projection is None:
            scale = ((values - projection.centre) @ projection.matrix).norm(dim=1).mean().clamp_min(1e-8)
            self._projection = Projection(projection.centre, projection.matrix / scale)
            self.inputs = np.zeros((len(self.logits), head.info.embedding or projection.matrix.shape[1]), np.float32)
        inputs = head.embed(values) if head.projection else (values - self._projection.centre) @ self._projection.matrix
        self.logits[rows], self.inputs[rows] = head(values).numpy(), inputs.numpy()

    def line_up(self, now: Snapshot, corrected: bool = True) -> Lineup | None:
        """The model's classes that were not deleted and, if `corrected`, others with labels. None if under two."""
        heirs = now.classes.inherit(self._targets).tolist()
        kept = [heir for heir in heirs if heir != UNLABELLED]
        targets = kept + [target for target in now.used if corrected and target not in kept]
        if len(targets) < 2:
            return None
        known = [target in kept for target in targets]
        spread = np.equal.outer(heirs, targets).astype(np.float32)
        spread[:, len(kept) :] = spread[:, : len(kept)].mean(1, keepdims=True)
        return Lineup(targets, spread, known)

    @torch.no_grad()
    def build_head(self, lineup: Lineup, offsets: Linear | None) -> Head:
        """The head that gives the model's logits plus these offsets."""
        old, spread = self.model.head, torch.from_numpy(lineup.spread).T
        weight = PROXY_SCALE * torch.nn.functional.normalize(old.weight, dim=1) if old.info.proxies else old.weight
        weight, bias, landmarks = spread @ weight / old.temperature, spread @ old.bias / old.temperature, old.landmarks
        if offsets and self._projection:
            added, bias = torch.from_numpy(offsets.weight).T, bias + torch.from_numpy(offsets.bias)
            if old.info.landmarks:
                # A kernel head has no linear part. But for a short l, exp(x·l - 1) - exp(-x·l - 1) is 2 x·l / e.
                shrink = added.norm(dim=1).max().clamp_min(1) / _LANDMARK_NORM
                gain = torch.eye(len(added)) * shrink * math.e / 2
                landmarks = torch.cat([landmarks, added / shrink, -added / shrink])
                weight = torch.cat([weight, gain, -gain], dim=1)
            elif old.projection:
                weight = weight + added
            else:
                added = added @ self._projection.matrix.T
                weight, bias = weight + added, bias - added @ self._projection.centre
        head = Head(
            HeadInfo(embedding=old.info.embedding, landmarks=len(landmarks)), self.model.encoder.width, len(bias)
        )
        changed = {"weight": weight, "bias": bias, "landmarks": landmarks, "temperature": torch.ones(())}
        head.load_state_dict(old.state_dict() | changed)
        return head
