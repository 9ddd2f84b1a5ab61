"""What searching, suggesting and the viewer need to turn a pool of patches into points."""

from fewpatch.errors import InputError
from fewpatch.inference.features import Features, extract_features
from fewpatch.inference.projection import (
    Projection,
    ProjectionSettings,
    extract_augmented_features,
    fit_projection,
    sample_rows,
)
from fewpatch.model.encoder import Encoder, EncoderSettings, new_encoder
from fewpatch.model.model import Model
from fewpatch.model.presets import DEFAULT_BACKBONE
from fewpatch.patches.patchset import PatchSet, Rows

SAMPLE_PATCHES = 1024  # embedded before anything can be compared, so this sets the wait


def encoder_of(model: Model | None, backbone: str | None, size_px: int) -> Encoder:
    """The model's encoder, or else the one that `quick` would use."""
    return model.encoder if model else new_encoder(EncoderSettings(backbone=backbone or DEFAULT_BACKBONE), size_px)


def field_of(
    model: Model | None, backbone: str | None, size_px: int | None, at_mpp: float | None
) -> tuple[int | None, float | None]:
    """The patch size and µm/px to work at. Options that a model would overrule are refused, not ignored."""
    if model is None:
        return size_px, at_mpp
    if backbone or size_px not in (None, model.size_px) or at_mpp not in (None, model.mpp):
        raise InputError("A model brings its own backbone, patch size and resolution. Leave those options out.")
    return model.size_px, model.mpp


def learn_pool_projection(
    encoder: Encoder, pool: PatchSet, settings: ProjectionSettings, device: str
) -> tuple[Projection, Rows, Features]:
    """The space learnt from a sample of the pool, with that sample's rows and features. Labels play no part."""
    rows = sample_rows(pool, SAMPLE_PATCHES)
    sample = pool.take(rows)
    vectors = extract_features(encoder, sample, device)
    return (
        fit_projection(vectors, extract_augmented_features(encoder, sample, settings, device), settings),
        rows,
        vectors,
    )
