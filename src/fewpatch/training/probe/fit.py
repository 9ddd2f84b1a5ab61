"""Fitting, cross-validating and calibrating a head on frozen features. `train` and the viewer both do it here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

from fewpatch.console import progress
from fewpatch.evaluation.estimate import Estimate, InnerFolds, estimate_from_folds
from fewpatch.inference.projection import Embeddings, FeatureSet, Projection, collect_features, sample_rows
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import IDS_UNCHECKED, LeakageRecord
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.readers import join_sets
from fewpatch.patches.splits import Fold, find_unrelated
from fewpatch.threads import map_in_threads
from fewpatch.training.probe.classifier import (
    ONE_THREAD_ROWS,
    Classifier,
    Logits,
    fit_classifier,
    fit_classifiers,
    fit_temperature,
    limit_threads,
)
from fewpatch.training.recipe import ProbeSettings
from fewpatch.training.start import Start

PRETRAINED_ON_THEM = "The starting encoder was trained on some of these slides or pixels, so this is optimistic."


@dataclass(frozen=True, eq=False)
class Assessment:
    """What cross-validation says of a head. `probabilities` (patches, classes) are held-out ones."""

    temperature: float
    probabilities: Embeddings
    estimate: Estimate


@dataclass(frozen=True, eq=False)
class Probe:
    """A fitted head, the `known` features of its patches and then its pool, and any `assessment`."""

    head: Head
    known: FeatureSet
    assessment: Assessment | None


def fit_probe(
    start: Start,
    patches: PatchSet,
    settings: ProbeSettings,
    inner: InnerFolds,
    device: torch.device,
    unlabelled: PatchSet | None = None,
) -> Probe:
    """Fit a head on the labelled `patches`. The folds choose its regularisation and its temperature."""
    count, everything = len(patches), patches
    if unlabelled is not None:
        unlabelled = unlabelled.take(~unlabelled.table["key"].isin(patches.table["key"]).to_numpy())
        everything = join_sets([patches, unlabelled.take(sample_rows(unlabelled, settings.pool))])
    known = collect_features(start.encoder, everything, settings, device)
    pool = np.arange(count, len(known.patches))

    def embed_fold(train: Rows, test: Rows) -> Embeddings:
        """The labelled patches, then the pool less its held-out slides, in the fold's own projection."""
        table = known.patches.table
        allowed = pool[find_unrelated(table.iloc[pool], table.iloc[train], table.iloc[test])]
        projection = known.fit_projection(np.concatenate([train, allowed]))
        return np.concatenate([projection(known.features[:count]), projection(known.features[allowed])])

    assessment = None
    if inner.folds:
        by_fold = [embed_fold(train, test) for train, test in inner.folds]
        cs = [settings.c * factor for factor in settings.c_factors]
        tried = _cross_validate_each([fold[:count] for fold in by_fold], patches, inner.folds, settings, cs)
        best = int(np.argmin([fit_temperature(logits, patches.targets, balanced=True)[1] for logits in tried]))
        settings = settings.model_copy(update={"c": cs[best]})
        logits = cross_validate(by_fold, patches, inner.folds, settings) if len(pool) else tried[best]
        assessment = assess(logits, patches, inner, start.leakage)
    projection = known.fit_projection()
    embeddings = projection(known.features)
    classifier = fit_classifier(embeddings[:count], patches, settings, embeddings[count:])
    head = build_head(projection, classifier, assessment.temperature if assessment else 1)
    return Probe(head, known, assessment)


def cross_validate(
    by_fold: Sequence[Embeddings], patches: PatchSet, folds: list[Fold], settings: ProbeSettings
) -> Logits:
    """Each patch's logits from a classifier that its fold had no part in.

    `by_fold` holds, for each fold, the embeddings of all the patches and then of any unlabelled pool.
    """
    return _cross_validate_each(by_fold, patches, folds, settings, [settings.c])[0]


def _cross_validate_each(
    by_fold: Sequence[Embeddings], patches: PatchSet, folds: list[Fold], settings: ProbeSettings, cs: Sequence[float]
) -> list[Logits]:
    """Folds are fitted side by side, each on one thread."""

    def score_fold(number: int) -> list[Logits]:
        embeddings, (train, test) = by_fold[number], folds[number]
        classifiers = fit_classifiers(embeddings[train], patches.take(train), settings, cs, embeddings[len(patches) :])
        return [classifier.logits(embeddings[test]) for classifier in classifiers]

    logits = np.zeros((len(cs), len(patches), len(patches.classes)), np.float32)
    threads = torch.get_num_threads() if len(patches) <= ONE_THREAD_ROWS else 1
    with limit_threads(len(patches)), progress("Cross-validating", len(folds)) as advance:
        for (_, test), scores in zip(folds, map_in_threads(score_fold, range(len(folds)), threads), strict=True):
            logits[:, test] = scores
            advance(1)
    return list(logits)


def assess(logits: Logits, patches: PatchSet, inner: InnerFolds, encoder_leakage: LeakageRecord) -> Assessment:
    """Calibrate held-out logits, and estimate the accuracy from them."""
    temperature = fit_temperature(logits, patches.targets)[0]
    probabilities = softmax(logits / temperature, axis=1)
    estimate = estimate_from_folds(probabilities, patches, inner)
    if encoder_leakage.touches(patches.table):
        estimate = estimate.with_caveat(PRETRAINED_ON_THEM)
    elif encoder_leakage.ids_missing:
        estimate = estimate.with_caveat(IDS_UNCHECKED)
    return Assessment(temperature, probabilities, estimate)


def build_head(projection: Projection, classifier: Classifier, temperature: float) -> Head:
    """The Head that gives the classifier's probabilities from an encoder's features."""
    width, dimensions = projection.matrix.shape
    landmarks = torch.zeros(0, dimensions) if classifier.landmarks is None else torch.from_numpy(classifier.landmarks)
    head = Head(HeadInfo(embedding=dimensions, landmarks=len(landmarks)), width, len(classifier.bias))
    head.load_state_dict(
        {
            "projection.weight": projection.matrix.T,
            "projection.bias": -projection.centre @ projection.matrix,
            "landmarks": landmarks,
            "weight": torch.from_numpy(classifier.weight),
            "bias": torch.from_numpy(classifier.bias),
            "temperature": torch.tensor(temperature),
        }
    )
    return head
