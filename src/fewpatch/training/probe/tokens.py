"""Fitting the token head, from outlines, clicks and whole-patch labels together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd
import torch

from fewpatch.console import progress
from fewpatch.inference.augmented_copies import augment_copies
from fewpatch.inference.features import FLOAT16_MAX, Features, stream_tokens
from fewpatch.inference.projection import FITTED_ROWS, Embeddings, FeatureSet, ProjectionSettings, fit_projection
from fewpatch.model.encoder import Encoder
from fewpatch.model.pixels import undo_symmetry
from fewpatch.model.token_head import CONTEXT_SQUARES, TokenHead, choose_split, mix_with_neighbours
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.readers import join_sets
from fewpatch.patches.sources.slides import patches_at
from fewpatch.patches.splits import split_groups
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.slides.tokens import Shares, TokenGrid
from fewpatch.training.probe.classifier import fit_logistic, fit_temperature
from fewpatch.training.weights import balance_weights

MAX_TILES = 512  # that are encoded for their tokens, each once as it is and once rotated and restained
TOKENS_PER_TILE = 32
UNLABELLED_PER_TILE = 4  # more tokens, which only shape the projection
PENALTY_C = 40  # scikit-learn's C, times the root of the weight of all labels
CALIBRATION_FOLDS = 3
_PROJECTION = ProjectionSettings(dimensions=384)


@dataclass(frozen=True, eq=False)
class _Examples:
    """`pairs` (n, 2, width) holds each example beside its augmented copy. `weights` is (n, classes), and may be 0."""

    pairs: Features
    weights: Shares
    groups: npt.NDArray[np.str_]


def fit_token_head(encoder: Encoder, known: FeatureSet, patches: PatchSet, device: torch.device) -> TokenHead | None:
    """None for an encoder with no spatial features. `known` has the features of some or all of the labelled patches."""
    if not encoder.token_side:
        return None
    on_slides = patches.table.groupby("slide_key").indices
    drawn = [
        labels.within(patches.table.iloc[on_slides[labels.slide.key]])
        for labels in patches.drawn
        if labels.slide.key in on_slides
    ]
    parts = [_gather_patches(encoder, known, drawn, patches.classes), *_gather_tokens(encoder, drawn, patches, device)]
    pairs, weights, groups = (
        np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)
    )
    if not weights.sum(0).all():  # a class has neither a token nor a whole patch
        return None
    copied = np.flatnonzero((pairs[:, 0] != pairs[:, 1]).any(1))
    projection = fit_projection(pairs[:, 0], pairs[copied[:: max(len(copied) // FITTED_ROWS, 1)]], _PROJECTION)
    rows, targets = np.nonzero(weights)
    embeddings = (torch.from_numpy(pairs).float() - projection.centre) @ projection.matrix
    scale = float(embeddings.norm(dim=2).mean().clamp_min(1e-8))
    balanced = (weights / weights.sum(0) * weights.sum() / len(patches.classes))[rows, targets]
    weight, bias = _fit_calibrated(embeddings[rows].numpy() / scale, targets, balanced, groups[rows])
    matrix = projection.matrix @ torch.from_numpy(weight.T / scale)
    return TokenHead(matrix, torch.from_numpy(bias) - projection.centre @ matrix)


def _gather_patches(encoder: Encoder, known: FeatureSet, drawn: list[SlideLabels], classes: Sequence[str]) -> _Examples:
    """A patch labelled as a whole teaches by its mean token, since any one token in it may be of another class."""
    table = known.patches.table
    shapes = [(labels.slide.key, shape.id) for labels in drawn for shape in labels.shapes]
    rows = np.flatnonzero(
        ~pd.MultiIndex.from_frame(table[["slide_key", "region"]]).isin(shapes) & table["label"].isin(classes)
    )
    pairs = known.features[:, None].repeat(2, axis=1)
    if len(known.copied):
        pairs[known.copied, 1] = known.copies[:, 0]
    weights = np.zeros((len(rows), len(classes)), np.float32)
    if len(rows):
        labelled = known.patches.take(rows).with_classes(classes)
        counts = np.bincount(labelled.targets)[labelled.targets]
        weights[np.arange(len(rows)), labelled.targets] = (
            balance_weights(labelled) * counts * len(set(labelled.targets)) / len(rows)
        )
    return _Examples(pairs[rows][..., encoder.token_columns], weights, _name_groups(table.iloc[rows]))


def _gather_tokens(
    encoder: Encoder, drawn: list[SlideLabels], patches: PatchSet, device: torch.device
) -> Iterator[_Examples]:
    """Tokens under the shapes. A tile with n labelled tokens weighs √n: neighbours say much the same thing."""
    places = [labels.list_tiles().assign(owner=owner) for owner, labels in enumerate(drawn) if labels.shapes]
    if not places or patches.mpp is None:
        return
    chosen = _choose_tiles(pd.concat(places, ignore_index=True))
    on_slides = chosen.groupby("owner")
    tiles = join_sets(
        [patches_at(drawn[owner].slide, own["x"], own["y"], patches.size_px, patches.mpp) for owner, own in on_slides]
    )
    ids = patches.table.drop_duplicates("slide_key").set_index("slide_key").loc[tiles.table["slide_key"]]
    groups = _name_groups(ids.assign(key=tiles.table["key"].to_numpy()))
    side, rng = encoder.token_side, np.random.default_rng(0)
    sigma = CONTEXT_SQUARES / choose_split(patches.size_px * patches.mpp / side)
    streams = (stream_tokens(encoder, version, device) for version in (tiles, augment_copies(tiles, 1)))
    with progress("Embedding tokens", len(tiles)) as advance:
        for place, group, plain, rotated in zip(chosen.itertuples(), groups, *streams, strict=True):
            advance(1)
            if plain is None or rotated is None:
                continue
            labels = drawn[place.owner]
            grid = TokenGrid(labels.extent / side, labels.extent, labels.extent, labels.slide.mpp, (place.x, place.y))
            shares = labels.cover(grid, patches.classes).reshape(len(patches.classes), -1).T
            weights = _thin_tokens(shares, rng) / math.sqrt(max(shares.sum(), 1))
            rows = np.union1d(np.flatnonzero(weights.any(1)), rng.integers(side**2, size=UNLABELLED_PER_TILE))
            upright = undo_symmetry(rotated[None], 1)[0]
            both = torch.cat([plain, upright]).permute(1, 2, 0).numpy()
            pairs = mix_with_neighbours(both, np.ones((side, side), bool), sigma).reshape(side**2, 2, -1)[rows]
            yield _Examples(
                pairs.clip(-FLOAT16_MAX, FLOAT16_MAX).astype(np.float16), weights[rows], np.full(len(rows), group)
            )


def _choose_tiles(places: pd.DataFrame) -> pd.DataFrame:
    """At most MAX_TILES, slide by slide. Classes take turns, within them slides, and within those regions."""
    places = places.sample(frac=1, random_state=0)
    for level in ["label", "owner", "region"], ["label", "owner"], ["label"]:
        places = places.iloc[np.argsort(places.groupby(level).cumcount().to_numpy(), kind="stable")]
    return places.drop_duplicates(["owner", "x", "y"]).head(MAX_TILES).sort_values(["owner", "y", "x"])


def _thin_tokens(shares: Shares, rng: np.random.Generator) -> Shares:
    """At most TOKENS_PER_TILE of (tokens, classes), shared among the classes, each of which keeps its total."""
    thinned, present = np.zeros_like(shares), np.flatnonzero(shares.any(0))
    for column in present:
        rows = rng.permutation(np.flatnonzero(shares[:, column]))[: math.ceil(TOKENS_PER_TILE / len(present))]
        thinned[rows, column] = shares[rows, column] * shares[:, column].sum() / shares[rows, column].sum()
    return thinned


def _name_groups(table: pd.DataFrame) -> npt.NDArray[np.str_]:
    """What calibration holds out together: a patient, else a slide, else, where there are too few of those, a tile."""
    groups = table["patient"].where(table["patient"] != "", table["slide"])
    return np.asarray(groups if groups.nunique() >= CALIBRATION_FOLDS else table["key"], str)


def _fit_calibrated(
    embeddings: Embeddings, targets: Rows, weights: Shares, groups: npt.NDArray[np.str_]
) -> tuple[Embeddings, Embeddings]:
    """Weights (classes, dimensions) and biases for embeddings (n, 2, dimensions), over a held-out temperature."""
    classes = int(targets.max()) + 1

    def fit_rows(rows: Rows) -> tuple[Embeddings, Embeddings]:
        flat, c = embeddings[rows].reshape(2 * len(rows), -1), PENALTY_C / math.sqrt(weights[rows].sum())
        return fit_logistic(flat, targets[rows].repeat(2), weights[rows].repeat(2) / 2, c, classes)

    numbers, temperature = pd.factorize(groups, sort=True)[0], 1.0
    if numbers.max() > 0:
        logits = np.zeros((len(targets), classes), np.float32)
        for train, test in split_groups(targets, numbers, CALIBRATION_FOLDS, 0):
            weight, bias = fit_rows(train)
            logits[test] = embeddings[test, 0] @ weight.T + bias
        # Drawn by weight, so that the probabilities take all classes to be equally common, as the fit does.
        chances = weights.astype(float) / weights.sum(dtype=float)
        drawn = np.random.default_rng(0).choice(len(targets), len(targets), p=chances)
        temperature = fit_temperature(logits[drawn], targets[drawn])[0]
    weight, bias = fit_rows(np.arange(len(targets)))
    return weight / temperature, bias / temperature
