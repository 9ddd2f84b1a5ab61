"""Opening DATA for a model, which brings its own field of view."""

from dataclasses import replace

from fewpatch.errors import InputError
from fewpatch.model.model import Model
from fewpatch.model.stored_features import check_has_features, check_origin
from fewpatch.patches.loading import Data, has_features, open_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.problems import Problems


def open_for_model(data: Data, options: DataOptions, model: Model) -> PatchSet:
    """The patches at the model's size and resolution. Options that ask for another are refused, not ignored."""
    wanted = options.field_of_view
    if wanted.size_px not in (None, model.size_px) or wanted.mpp not in (None, model.mpp):
        raise InputError("A model brings its own backbone, patch size and resolution. Leave those options out.")
    check_has_features(model.encoder, has_features(data, options.features))
    patches = open_data(data, options.at(model.size_px, model.mpp))
    check_origin(model.encoder, patches)
    if model.mpp or not patches.mpp or not model.classes:
        return patches
    if (patches.table["slide_key"] != "").any():
        require_mpp(model)
    problems = Problems(patches.name, found=list(patches.problems))
    problems.warn(
        f"the model states no resolution, so the pixels are taken as they are, at {patches.mpp:g} µm/px. "
        "If its training patches had another, train it again with --mpp."
    )
    return replace(patches, problems=tuple(problems.found))


def require_mpp(model: Model) -> float:
    """The µm/px at which to cut slides for a model, which must know it."""
    if model.mpp is None:
        raise InputError(
            "The model does not know the µm/px of its training patches, so slides cannot be cut to match. "
            "Train it again with --mpp, the resolution of those patches."
        )
    return model.mpp
