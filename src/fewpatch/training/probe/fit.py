"""Fitting a head on a frozen encoder's cached features."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

from fewpatch.evaluation.estimate import InnerFolds
from fewpatch.inference.features import Features, extract_features
from fewpatch.inference.projection import (
    Embeddings,
    Projection,
    extract_augmented_features,
    fit_projection,
    sample_rows,
)
from fewpatch.model.encoder import Encoder
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.model import Model
from fewpatch.model.out_of_distribution import fit_out_of_distribution
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.readers import joined
from fewpatch.training.probe.classifier import Classifier, Logits, fit_classifier, fit_temperature, held_out_logits
from fewpatch.training.recipe import ProbeSettings


@dataclass(frozen=True, eq=False)
class FrozenFit:
    """`held_out` is each training patch's calibrated probabilities from a head fitted without its fold."""

    model: Model
    held_out: Embeddings | None


def fit_frozen(
    encoder: Encoder,
    patches: PatchSet,
    settings: ProbeSettings,
    inner: InnerFolds,
    device: torch.device,
    unlabelled: PatchSet | None = None,
) -> FrozenFit:
    """Fit a head on the labelled `patches`. The folds choose its regularisation and its temperature."""
    count = len(patches)
    everything = patches
    if unlabelled is not None:
        unlabelled = unlabelled.take(~unlabelled.table["key"].isin(patches.table["key"]).to_numpy())
        everything = joined([patches, unlabelled.take(sample_rows(unlabelled, settings.pool))])
    vectors = extract_features(encoder, everything, device)
    views = extract_augmented_features(encoder, everything, settings, device)

    def points_for(train: Rows) -> tuple[Projection, Embeddings]:
        """The space of these labelled rows and the pool, less the pool's patches from held-out slides or patients."""
        pool = np.arange(count, len(everything))
        for ids in everything.table["slide"], everything.table["patient"]:
            held_out = set(ids.iloc[:count]) - set(ids.iloc[train]) - {""}
            pool = pool[~ids.iloc[pool].isin(held_out).to_numpy()]
        rows = np.concatenate([train, pool])
        projection = fit_projection(vectors[rows], views.within(rows), settings)
        return projection, np.concatenate([projection(vectors[:count]), projection(vectors[pool])])

    logits = None
    if inner.folds:
        of_fold = {train.tobytes(): points_for(train)[1] for train, _ in inner.folds}

        def cross_validated(option: ProbeSettings, stop: int | None) -> Logits:
            return held_out_logits(lambda train: of_fold[train.tobytes()][:stop], patches, inner.folds, option)

        options = [settings.model_copy(update={"c": settings.c * factor}) for factor in settings.c_factors]
        tried = [(option, cross_validated(option, count)) for option in options]
        settings, logits = min(tried, key=lambda pair: fit_temperature(pair[1], patches.targets)[1])
        if len(everything) > count:
            logits = cross_validated(settings, None)
    projection, embeddings = points_for(np.arange(count))
    classifier = fit_classifier(embeddings[:count], patches, settings, embeddings[count:])
    held_out = None
    if logits is not None:
        classifier = classifier.calibrated(logits, patches.targets)
        held_out = softmax(logits / classifier.temperature, axis=1)
    return FrozenFit(assemble(encoder, projection, classifier, patches, vectors[:count], inner), held_out)


@torch.no_grad()
def assemble(
    encoder: Encoder,
    projection: Projection,
    classifier: Classifier,
    patches: PatchSet,
    vectors: Features,
    inner: InnerFolds,
) -> Model:
    """The Model that gives `classifier`'s probabilities in `space`. `vectors` are the labelled `patches`' features."""
    dimensions = projection.matrix.shape[1]
    landmarks = torch.zeros(0, dimensions) if classifier.landmarks is None else torch.from_numpy(classifier.landmarks)
    head = Head(HeadInfo(embedding=dimensions, landmarks=len(landmarks)), encoder.width, len(patches.classes))
    head.load_state_dict(
        {
            "projection.weight": projection.matrix.T,
            "projection.bias": -projection.centre @ projection.matrix,
            "landmarks": landmarks,
            "weight": torch.from_numpy(classifier.weight),
            "bias": torch.from_numpy(classifier.bias),
            "temperature": torch.tensor(classifier.temperature),
        }
    )
    ood, seen = fit_out_of_distribution(vectors, inner.folds), LeakageRecord().including(patches, "labelled")
    return Model(encoder, head, patches.classes, patches.size_px, patches.mpp, ood, seen)
