"""Space: unit vectors in which near means the same tissue. It is learnt from features alone, with no labels."""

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
CHUNK_ROWS = 4096


class ProjectionSettings(Settings):
    dimensions: PositiveInt = 384
    views: NonNegativeInt = 3  # of one patch, at most
    view_budget: PositiveInt = 512  # views in all
    invariance: NonNegativeFloat = 10


@dataclass(frozen=True, eq=False)
class AugmentedCopies:
    """`vectors[i, j]` are the features of view j of the patch at position `rows[i]`."""

    rows: Rows
    vectors: Features

    def within(self, rows: Rows) -> "AugmentedCopies":
        """The views of the patches at these sorted positions, numbered as `PatchSet.take` would number them."""
        kept = np.isin(self.rows, rows)
        return AugmentedCopies(np.searchsorted(rows, self.rows[kept]), self.vectors[kept])


@dataclass(frozen=True, eq=False)
class Projection:
    """A point is `(features - centre) @ matrix`, scaled to unit length."""

    centre: Tensor
    matrix: Tensor

    def __call__(self, vectors: npt.NDArray[np.floating]) -> Embeddings:
        """Features (n, width) to points (n, dimensions)."""
        chunks = torch.from_numpy(vectors).split(CHUNK_ROWS)
        return torch.cat([F.normalize((chunk.float() - self.centre) @ self.matrix) for chunk in chunks]).numpy()


def sample_rows(patches: PatchSet, count: int) -> Rows:
    """Positions of a sample drawn by the patches' content: random, yet much the same one from sets that overlap."""
    lots = pd.util.hash_array(patches.table["key"].to_numpy(object), categorize=False)
    return np.sort(np.argsort(lots, kind="stable")[:count])


def extract_augmented_features(
    encoder: Encoder, patches: PatchSet, settings: ProjectionSettings, device: str | torch.device = "auto"
) -> AugmentedCopies:
    """One view each of as many patches as the budget allows; more views each where the patches are few."""
    if not settings.views:
        return AugmentedCopies(np.zeros(0, np.int64), np.zeros((0, 0, encoder.width), np.float16))
    rows = sample_rows(patches, settings.view_budget)
    count = min(settings.views, settings.view_budget // len(rows))
    vectors = extract_features(encoder, augment_copies(patches.take(rows), count), device)
    return AugmentedCopies(rows, vectors.reshape(count, len(rows), -1).swapaxes(0, 1))


def fit_projection(vectors: Features, views: AugmentedCopies, settings: ProjectionSettings) -> Projection:
    """Standardise, keep the main directions, then shrink those along which the views of one patch differ."""
    sample = torch.from_numpy(vectors[:: -(-len(vectors) // FITTED_ROWS)]).float()
    centre, spread = sample.mean(0), sample.std(0, correction=0)
    spread = spread + 1e-2 * spread.mean() + 1e-8  # a feature that barely varies here must not be blown up
    sample = (sample - centre) / spread
    together = np.concatenate([vectors[views.rows, None], views.vectors], axis=1)
    groups = (torch.from_numpy(together).float() - centre) / spread
    basis = _main_directions(torch.cat([sample, groups[:, 1:].flatten(0, 1)]), settings.dimensions)
    scatter = torch.eye(basis.shape[1])
    if views.vectors.size:
        differences = (groups - groups.mean(1, keepdim=True)).flatten(0, 1) @ basis
        usual = (sample @ basis).square().sum(1).mean().clamp_min(1e-8) / settings.dimensions
        scatter += settings.invariance * differences.T @ differences / (len(differences) - len(groups)) / usual
    sizes, directions = torch.linalg.eigh(scatter)
    return Projection(centre, (basis / spread[:, None]) @ (directions / sizes.clamp_min(1).sqrt()))


def _main_directions(rows: Tensor, count: int) -> Tensor:
    """Orthonormal columns (width, at most count) that span most of the rows' variance."""
    if len(rows) <= count:
        return torch.linalg.qr(rows.T)[0]  # type: ignore[no-any-return]
    # A randomised range finder with one power step (Halko et al., 2011). Only the span matters, so no SVD follows.
    mixed = torch.randn(len(rows), min(count, rows.shape[1]), generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(rows.T @ (rows @ torch.linalg.qr(rows.T @ mixed)[0]))[0]  # type: ignore[no-any-return]
