"""Pool: the patches that `search`, `suggest`, `embed` and `view` look through, with the encoder that compares them."""

from dataclasses import dataclass

from fewpatch.errors import InputError
from fewpatch.inference.model_data import open_for_model
from fewpatch.inference.projection import FeatureSet, ProjectionSettings, collect_features, sample_rows
from fewpatch.model.encoder import Encoder, EncoderSettings, new_encoder
from fewpatch.model.model import Model
from fewpatch.model.presets import DEFAULT_BACKBONE
from fewpatch.model.stored_features import StoredFeatures
from fewpatch.patches.loading import Data, open_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import PatchSet

SAMPLE_PATCHES = 1024  # embedded before anything can be compared, so this sets the wait


@dataclass(frozen=True, eq=False)
class Pool:
    """Every patch or tissue tile of some DATA. `model` is the one that brought the encoder, if any did."""

    patches: PatchSet
    encoder: Encoder
    model: Model | None


def open_pool(data: Data, options: DataOptions, model: Model | None, backbone: str | None) -> Pool:
    """Open DATA for the model's encoder, or else for the one that `quick` would use with this backbone."""
    if model and backbone:
        raise InputError("A model brings its own backbone. Leave out --backbone.")
    if options.features and backbone:
        raise InputError("With --features there is no encoder to choose. Leave out --backbone.")
    patches = open_for_model(data, options.for_pool(), model) if model else open_data(data, options.for_pool())
    require_pixels(patches)
    return Pool(patches, choose_encoder(model, backbone, patches), model)


def require_pixels(patches: PatchSet) -> None:
    """Refuse tiles that cannot be looked at, since only their features are at hand."""
    alone = patches.table["source"][patches.table["source"] == patches.table.get("feature_file")]
    if len(alone):
        raise InputError(f"{alone.iloc[0]}: its tiles cannot be shown without its slide. Give the slides as DATA.")


def choose_encoder(model: Model | None, backbone: str | None, patches: PatchSet) -> Encoder:
    """The model's encoder, or else the patches' feature files, or else the backbone with its published weights."""
    if model:
        return model.encoder
    if patches.origin:
        return StoredFeatures(patches.origin)
    return new_encoder(EncoderSettings(backbone=backbone or DEFAULT_BACKBONE), patches.size_px, mpp=patches.mpp)


def sample_pool(encoder: Encoder, patches: PatchSet, settings: ProjectionSettings, device: str) -> FeatureSet:
    """The features of a sample of the pool, from which to learn its projection. Labels play no part."""
    return collect_features(encoder, patches.take(sample_rows(patches, SAMPLE_PATCHES)), settings, device)
