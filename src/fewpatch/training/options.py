"""The options that `train` and `pretrain` share, laid over their recipe."""

from collections.abc import Mapping
from typing import Any

from fewpatch.errors import InputError
from fewpatch.model.backbones import find_preset, hub_weights
from fewpatch.model.model import load_model
from fewpatch.storage.files import PathLike
from fewpatch.training.recipe import Recipe, load_recipe


def resolve_recipe(
    recipe: PathLike | Recipe,
    init: PathLike | None,
    backbone: str | None,
    at_mpp: float | None,
    patch_size: int | None,
    steps: int | None,
    changes: Mapping[str, Any] | None,
    seed: int,
) -> Recipe:
    """The recipe with these options in it. Its starting weights are looked for now, before any data is read."""
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed {seed}: give a number from 0 to {2**32 - 1}.")
    options = {
        "init": None if init is None else str(init),
        "encoder.backbone": backbone,
        "mpp": at_mpp,
        "patch_size": patch_size,
        "loop.steps": steps,
    }
    chosen = load_recipe(recipe, {**(changes or {}), **{key: v for key, v in options.items() if v is not None}})
    if chosen.init_file:
        own = load_model(chosen.init_file, allow_encoder=True).encoder.info.name
        if backbone and backbone.partition(".")[0] != own.partition(".")[0]:
            raise InputError(f"{chosen.init_file}: this encoder is a {own}, not a {backbone}. Leave out --backbone.")
    else:
        preset = find_preset(chosen.encoder.backbone)
        if chosen.init == "imagenet":
            hub_weights(preset)
    return chosen
