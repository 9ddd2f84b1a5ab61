"""The projection from features to embeddings: unit vectors that are near for the same tissue. It needs no labels."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fewpatch.inference.augmented_copies import augment_copies
from fewpatch.inference.features import Features, extract_features
from fewpatch.model.encoder import Encoder
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.settings import Settings

Embeddings = npt.NDArray[np.float32]

FITTED_ROWS = 2000  # more patches than this do not change the main directions
CHUNK_ROWS = 1024


class ProjectionSettings(Settings):
    """A recipe calls augmented copies `views`."""

    dimensions: PositiveInt = 384
    views: NonNegativeInt = 3  # of one patch, at most
    view_budget: PositiveInt = 512  # views in all
    invariance: NonNegativeFloat = 10


@dataclass(frozen=True, eq=False)
class Projection:
    """An embedding is `(features - centre) @ matrix`, scaled to unit length."""

    centre: Tensor
    matrix: Tensor

    def __call__(self, features: npt.NDArray[np.floating]) -> Embeddings:
        """Features (n, width) to embeddings (n, dimensions)."""
        embeddings = torch.empty(len(features), self.matrix.shape[1])
        for chunk, out in zip(torch.from_numpy(features).split(CHUNK_ROWS), embeddings.split(CHUNK_ROWS), strict=True):
            out.copy_(F.normalize((chunk.float() - self.centre) @ self.matrix))
        return embeddings.numpy()


def sample_rows(patches: PatchSet, count: int) -> Rows:
    """Positions of a sample drawn by the patches' content: random, yet much the same one from sets that overlap."""
    lots = pd.util.hash_array(patches.table["key"].to_numpy(object), categorize=False)
    return np.sort(np.argsort(lots, kind="stable")[:count])


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """Readable patches with their `features`. `copies[i, j]` are those of augmented copy j of patch `copied[i]`."""

    patches: PatchSet
    features: Features
    copied: Rows
    copies: Features
    settings: ProjectionSettings

    def head(self, count: int) -> "FeatureSet":
        """The first patches."""
        kept = self.copied < count
        return FeatureSet(
            self.patches.take(np.arange(count)),
            self.features[:count],
            self.copied[kept],
            self.copies[kept],
            self.settings,
        )

    def fit_projection(self, rows: Rows | None = None) -> Projection:
        """Learn from these patches, or from all."""
        rows = np.arange(len(self.patches)) if rows is None else rows
        kept = np.isin(self.copied, rows)
        groups = np.concatenate([self.features[self.copied[kept], None], self.copies[kept]], axis=1)
        return fit_projection(self.features[rows], groups, self.settings)


def fit_projection(features: Features, copied: Features, settings: ProjectionSettings) -> Projection:
    """Standardise, keep the principal directions, then shrink those along which augmented copies differ.

    `copied` is (n, 1 + copies, width): some of the features, each followed by those of its copies.
    """
    sample = torch.from_numpy(features[:: math.ceil(len(features) / FITTED_ROWS)]).float()
    centre, spread = sample.mean(0), sample.std(0, correction=0)
    spread = spread + 1e-2 * spread.mean() + 1e-8  # a feature that barely varies here must not be blown up
    sample, groups = (sample - centre) / spread, (torch.from_numpy(copied).float() - centre) / spread
    basis = _find_directions(torch.cat([sample, groups[:, 1:].flatten(0, 1)]), settings.dimensions)
    scatter = torch.eye(basis.shape[1])
    if len(groups):
        differences = (groups - groups.mean(1, keepdim=True)).flatten(0, 1) @ basis
        usual = (sample @ basis).square().sum(1).mean().clamp_min(1e-8) / settings.dimensions
        scatter += settings.invariance * differences.T @ differences / (len(differences) - len(groups)) / usual
    sizes, directions = torch.linalg.eigh(scatter)
    return Projection(centre, (basis / spread[:, None]) @ (directions / sizes.clamp_min(1).sqrt()))


def collect_features(
    encoder: Encoder, patches: PatchSet, settings: ProjectionSettings, device: str | torch.device
) -> FeatureSet:
    """The features of the readable patches, and of one augmented copy each of as many as the budget allows.

    Where the patches are few, each gets several copies. Feature files have none.
    """
    _, features, valid = extract_features(encoder, patches, device)
    if not valid.all():
        patches, features = patches.take(valid), features[valid]
    if not settings.views or patches.origin:
        return FeatureSet(patches, features, np.zeros(0, np.int64), features[:0, None], settings)
    rows = sample_rows(patches, settings.view_budget)
    count = min(settings.views, settings.view_budget // len(rows))
    copies = extract_features(encoder, augment_copies(patches.take(rows), count), device).features
    return FeatureSet(patches, features, rows, copies.reshape(count, len(rows), -1).swapaxes(0, 1), settings)


def _find_directions(rows: Tensor, count: int) -> Tensor:
    """Orthonormal columns (width, at most count) that span most of the rows' variance."""
    if len(rows) <= count:
        return torch.linalg.qr(rows.T)[0]  # type: ignore[no-any-return]
    # A randomised range finder with one power step (Halko et al., 2011). Only the span matters, so no SVD follows.
    mixed = torch.randn(len(rows), min(count, rows.shape[1]), generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(rows.T @ (rows @ torch.linalg.qr(rows.T @ mixed)[0]))[0]  # type: ignore[no-any-return]
