"""Fitting the token head, from outlines, clicks and whole-patch labels together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt
import pandas as pd
import torch
from scipy.special import log_softmax

from fewpatch.console import progress
from fewpatch.inference.augmented_copies import augment_copies
from fewpatch.inference.features import Features, stream_tokens
from fewpatch.inference.projection import (
    FITTED_ROWS,
    Embeddings,
    FeatureSet,
    Projection,
    ProjectionSettings,
    fit_projection,
)
from fewpatch.model.encoder import Encoder
from fewpatch.model.pixels import undo_symmetry
from fewpatch.model.token_head import TokenHead, add_context
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.readers import join_sets
from fewpatch.patches.sources.slides import patches_at
from fewpatch.patches.splits import split_groups
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.slides.feature_files import FLOAT16_MAX
from fewpatch.slides.tokens import Shares, TokenGrid
from fewpatch.training.probe.classifier import fit_logistic, fit_temperature
from fewpatch.training.weights import balance_weights

MAX_TILES = 512  # that are encoded for their tokens, each once as it is and once rotated and restained
MAX_BAGS = 256  # whole patches that are encoded again, for their tokens
TOKENS_PER_TILE = 32
UNLABELLED_PER_TILE = 4  # more tokens, which only shape the projection
PENALTY_C = 40  # scikit-learn's C, times the root of the weight of all labels
CALIBRATION_FOLDS = 3
# Labels that are few, or are corrections of earlier mistakes, fail when held out, and would make a good map unsure.
MAX_TEMPERATURE = 1.5
_PROJECTION = ProjectionSettings(dimensions=384)

TokenSource = Callable[[PatchSet], Iterator[torch.Tensor | None]]


@dataclass(frozen=True, eq=False)
class _Examples:
    """`pairs` (n, 2, width) holds each example beside its augmented copy. `weights` is (n, classes), and may be 0."""

    pairs: Features
    weights: Shares
    groups: npt.NDArray[np.str_]


def encode_tokens(encoder: Encoder, device: torch.device, patches: PatchSet) -> Iterator[torch.Tensor | None]:
    """As `stream_tokens`, in float16, so that a head is the same whether or not its tokens were kept in between."""
    for tokens in stream_tokens(encoder, patches, device):
        yield None if tokens is None else tokens.clamp(-FLOAT16_MAX, FLOAT16_MAX).half()


def fit_token_head(
    encoder: Encoder, known: FeatureSet, patches: PatchSet, device: torch.device, source: TokenSource | None = None
) -> TokenHead | None:
    """None for an encoder with no spatial features. `known` has the features of some or all of the labelled patches.

    A `source` stands in for `encode_tokens`, to keep tokens from one fit to the next.
    """
    if not encoder.token_side:
        return None
    source = source or partial(encode_tokens, encoder, device)
    on_slides = patches.table.groupby("slide_key").indices
    drawn = [
        labels.within(patches.table.iloc[on_slides[labels.slide.key]])
        for labels in patches.drawn
        if labels.slide.key in on_slides
    ]
    rows = _find_whole_patches(known.patches, drawn, patches.classes)
    whole = known.patches.take(rows).with_classes(patches.classes)
    means = _gather_means(encoder, known, rows, whole) if encoder.token_columns else _find_means(encoder, whole, source)
    sure = _join([means, *_gather_tokens(encoder, drawn, patches, source)])
    if not sure.weights.sum(0).all():  # a class has neither a token nor a whole patch
        return None
    examples = _join([sure, *_gather_bags(encoder, whole, source)])
    pairs, weights, first = examples.pairs, examples.weights, len(sure.pairs)
    projection = fit_token_projection(pairs)
    projected = (torch.from_numpy(pairs).float() - projection.centre) @ projection.matrix
    scale = float(projected[:first].norm(dim=2).mean().clamp_min(1e-8))
    embeddings = projected.numpy() / scale
    if first < len(pairs):
        weight, bias = _fit_weighted(embeddings[:first], balance_classes(sure.weights))
        weights[first:] = _keep_likelier_half(weights[first:], embeddings[first:, 0] @ weight.T + bias)
    weight, bias = _fit_calibrated(embeddings, balance_classes(weights), examples.groups, first)
    matrix = projection.matrix @ torch.from_numpy(weight.T / scale)
    return TokenHead(matrix, torch.from_numpy(bias) - projection.centre @ matrix)


def fit_token_projection(pairs: Features) -> Projection:
    """Learn from tokens beside their augmented copies, (n, 2, width). A token with no copy stands twice."""
    copied = np.flatnonzero((pairs[:, 0] != pairs[:, 1]).any(1))
    return fit_projection(pairs[:, 0], pairs[copied[:: max(len(copied) // FITTED_ROWS, 1)]], _PROJECTION)


def pair_tokens(plain: torch.Tensor, rotated: torch.Tensor, patches: PatchSet) -> Features:
    """One tile's tokens, and those of its first augmented copy, in their context: (tokens, 2, width)."""
    upright = undo_symmetry(rotated[None], 1)[0]
    return _add_context(torch.cat([plain, upright]), patches).reshape(-1, 2, len(plain))


def weigh_tokens(
    labels: SlideLabels, corner: tuple[int, int], side: int, classes: Sequence[str], rng: np.random.Generator
) -> Shares:
    """(tokens, classes) for the tile at a level-0 corner. With n labelled tokens it weighs √n: neighbours say much
    the same thing.
    """
    grid = TokenGrid(labels.extent / side, labels.extent, labels.extent, labels.slide.mpp, corner)
    shares = labels.cover(grid, classes).reshape(len(classes), -1).T
    return _thin_tokens(shares, rng) / math.sqrt(max(shares.sum(), 1))


def _join(parts: Sequence[_Examples]) -> _Examples:
    return _Examples(*(np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)))


def _find_whole_patches(patches: PatchSet, drawn: list[SlideLabels], classes: Sequence[str]) -> Rows:
    """The rows that were labelled as a whole, and not by a shape."""
    shapes = [(labels.slide.key, shape.id) for labels in drawn for shape in labels.shapes]
    from_shapes = pd.MultiIndex.from_frame(patches.table[["slide_key", "region"]]).isin(shapes)
    return np.flatnonzero(~from_shapes & patches.table["label"].isin(classes))


def _weigh_patches(patches: PatchSet) -> Shares:
    """(patches, classes). A patch weighs 1 on average, and within a class its slides are balanced."""
    weights = np.zeros((len(patches), len(patches.classes)), np.float32)
    if len(patches):
        targets = patches.targets
        in_class = balance_weights(patches) * np.bincount(targets)[targets] * len(set(targets)) / len(patches)
        weights[np.arange(len(patches)), targets] = in_class
    return weights


def _gather_means(encoder: Encoder, known: FeatureSet, rows: Rows, whole: PatchSet) -> _Examples:
    """A patch labelled as a whole teaches by its mean token, since any one token in it may be of another class."""
    copies = max(known.copies.shape[1], 1)
    pairs = np.tile(known.features[:, None, None, encoder.token_columns], (1, copies, 2, 1))
    if len(known.copied):
        pairs[known.copied, :, 1] = known.copies[..., encoder.token_columns]
    return _Examples(
        pairs[rows].reshape(-1, *pairs.shape[2:]),
        _weigh_patches(whole).repeat(copies, 0) / np.float32(copies),
        _name_groups(whole.table).repeat(copies),
    )


def _find_means(encoder: Encoder, whole: PatchSet, source: TokenSource) -> _Examples:
    """As `_gather_means`, where the features are a class token alone, so that some patches must be encoded again."""
    whole = _choose_bags(whole)
    pairs = np.zeros((len(whole), 2, encoder.token_width), np.float16)
    for place, version in enumerate([whole, augment_copies(whole, 1)] if len(whole) else []):
        for row, tokens in enumerate(source(version)):
            if tokens is not None:
                pairs[row, place] = tokens.float().mean((1, 2)).numpy()
    return _Examples(pairs, _weigh_patches(whole), _name_groups(whole.table))


def _choose_bags(whole: PatchSet) -> PatchSet:
    """At most MAX_BAGS. Classes take turns."""
    turns = whole.table.reset_index(drop=True).sample(frac=1, random_state=0).groupby("label").cumcount()
    return whole.take(np.sort(turns.sort_values(kind="stable").index[:MAX_BAGS]))


def _gather_bags(encoder: Encoder, whole: PatchSet, source: TokenSource) -> Iterator[_Examples]:
    """TOKENS_PER_TILE tokens from each of some whole patches. Half of a patch's tokens weigh as much as it does."""
    if not len(whole):
        return
    whole = _choose_bags(whole)
    side, rng = encoder.token_side, np.random.default_rng(0)
    bags = zip(source(whole), _weigh_patches(whole), _name_groups(whole.table), strict=True)
    for tokens, weights, group in bags:
        if tokens is not None:
            chosen = _add_context(tokens, whole)[np.resize(rng.permutation(side**2), TOKENS_PER_TILE)]
            shares = np.tile(2 * weights / TOKENS_PER_TILE, (TOKENS_PER_TILE, 1))
            yield _Examples(chosen[:, None].repeat(2, axis=1), shares, np.full(TOKENS_PER_TILE, group))


def _keep_likelier_half(weights: Shares, logits: Embeddings) -> Shares:
    """Multiple-instance learning: the half of each bag that looks most like its class is taken to be of that class."""
    own = np.take_along_axis(log_softmax(logits, axis=1), weights.argmax(1)[:, None], axis=1)
    ranks = own.reshape(-1, TOKENS_PER_TILE).argsort(1).argsort(1).reshape(-1, 1)
    return np.asarray(weights * (ranks >= TOKENS_PER_TILE // 2))


def _add_context(tokens: torch.Tensor, patches: PatchSet) -> Features:
    """One tile's (width, side, side) tokens as rows, each mixed with its neighbours as it will be in a scan."""
    mixed = add_context(tokens.permute(1, 2, 0).float().numpy(), patches.size_px * (patches.mpp or 0))
    return mixed.reshape(-1, len(tokens)).clip(-FLOAT16_MAX, FLOAT16_MAX).astype(np.float16)


def _gather_tokens(
    encoder: Encoder, drawn: list[SlideLabels], patches: PatchSet, source: TokenSource
) -> Iterator[_Examples]:
    """Tokens under the shapes."""
    places = [labels.list_tiles().assign(owner=owner) for owner, labels in enumerate(drawn) if labels.shapes]
    if not places or patches.mpp is None:
        return
    chosen = choose_tiles(pd.concat(places, ignore_index=True), MAX_TILES)
    on_slides = chosen.groupby("owner")
    tiles = join_sets(
        [patches_at(drawn[owner].slide, own["x"], own["y"], patches.size_px, patches.mpp) for owner, own in on_slides]
    )
    ids = patches.table.drop_duplicates("slide_key").set_index("slide_key").loc[tiles.table["slide_key"]]
    groups = _name_groups(ids.assign(key=tiles.table["key"].to_numpy()))
    side, rng = encoder.token_side, np.random.default_rng(0)
    streams = source(tiles), source(augment_copies(tiles, 1))
    with progress("Embedding tokens", len(tiles)) as advance:
        for place, group, plain, rotated in zip(chosen.itertuples(), groups, *streams, strict=True):
            advance(1)
            if plain is None or rotated is None:
                continue
            weights = weigh_tokens(drawn[place.owner], (place.x, place.y), side, patches.classes, rng)
            rows = np.union1d(np.flatnonzero(weights.any(1)), rng.integers(side**2, size=UNLABELLED_PER_TILE))
            yield _Examples(pair_tokens(plain, rotated, patches)[rows], weights[rows], np.full(len(rows), group))


def choose_tiles(places: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most so many, slide by slide. Classes take turns, within them slides, and within those regions."""
    places = places.sample(frac=1, random_state=0)
    for level in ["label", "owner", "region"], ["label", "owner"], ["label"]:
        places = places.iloc[np.argsort(places.groupby(level).cumcount().to_numpy(), kind="stable")]
    return places.drop_duplicates(["owner", "x", "y"]).head(most).sort_values(["owner", "y", "x"])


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


def balance_classes(weights: Shares) -> Shares:
    """The same total, shared equally among the classes."""
    return np.asarray(weights / weights.sum(0) * weights.sum() / weights.shape[1])


def _fit_weighted(embeddings: Embeddings, weights: Shares) -> tuple[Embeddings, Embeddings]:
    """Weights (classes, dimensions) and biases, for embeddings (n, 2, dimensions) and their (n, classes) weights."""
    rows, targets = np.nonzero(weights)
    flat, c = embeddings[rows].reshape(2 * len(rows), -1), PENALTY_C / math.sqrt(weights.sum())
    return fit_logistic(flat, targets.repeat(2), weights[rows, targets].repeat(2) / 2, c, weights.shape[1])


def _fit_calibrated(
    embeddings: Embeddings, weights: Shares, groups: npt.NDArray[np.str_], sure: int
) -> tuple[Embeddings, Embeddings]:
    """As `_fit_weighted`, over a temperature that is held out. Only the first `sure` examples set it."""
    rows, targets = np.nonzero(weights)
    numbers, temperature = pd.factorize(groups[rows], sort=True)[0], 1.0
    if numbers.max() > 0:
        logits = np.zeros((len(rows), weights.shape[1]), np.float32)
        for train, test in split_groups(targets, numbers, CALIBRATION_FOLDS, 0):
            seen = np.unique(rows[train])
            weight, bias = _fit_weighted(embeddings[seen], weights[seen])
            logits[test] = embeddings[rows[test], 0] @ weight.T + bias
        # Drawn by weight, so that the probabilities take all classes to be equally common, as the fit does.
        count = np.count_nonzero(rows < sure)
        chances = balance_classes(weights[:sure])[rows[:count], targets[:count]].astype(float)
        drawn = np.random.default_rng(0).choice(count, count, p=chances / chances.sum())
        temperature = min(fit_temperature(logits[drawn], targets[drawn])[0], MAX_TEMPERATURE)
    weight, bias = _fit_weighted(embeddings, weights)
    return weight / temperature, bias / temperature
