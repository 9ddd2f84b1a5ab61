"""Where training starts: random weights, published ones, or an encoder that fewpatch made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fewpatch.errors import InputError
from fewpatch.model.encoder import USUAL_INPUT_PX, Encoder, EncoderSettings, adapt_encoder, new_encoder
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.model import Model, load_model
from fewpatch.model.published import find_preset, find_weights
from fewpatch.model.stored_features import StoredFeatures, check_has_features
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.patchset import PatchSet
from fewpatch.storage.files import PathLike
from fewpatch.training.recipe import Loop, Recipe, load_recipe

MEASURED_PIXELS = 20_000_000
LEAST_INPUT_PX = 32  # a CNN halves its input five times


@dataclass(frozen=True, eq=False)
class Start:
    """`kind` is random, imagenet, encoder or features. `loop` is the recipe's, with "as-pretrained" settled."""

    encoder: Encoder
    kind: str
    leakage: LeakageRecord
    loop: Loop | None

    def new_head(self, classes: int) -> Head:
        """An untrained head that suits the objective."""
        if self.loop and self.loop.objective == "proxynca":
            return Head(HeadInfo(embedding=self.loop.embedding, proxies=True), self.encoder.width, classes)
        return Head(HeadInfo(), self.encoder.width, classes)


def resolve_recipe(
    recipe: PathLike | Recipe,
    changes: Mapping[str, Any] | None = None,
    *,
    init: PathLike | None = None,
    backbone: str | None = None,
    field_of_view: FieldOfView = FieldOfView(),
    steps: int | None = None,
    has_features: bool = False,
) -> Recipe:
    """The recipe with a command's options in it. Its starting weights are looked for now, before any data is read."""
    options = {
        "init": init and str(init),
        "encoder.backbone": backbone,
        "mpp": field_of_view.mpp,
        "patch_size": field_of_view.size_px,
        "loop.steps": steps,
    }
    given = {key: value for key, value in options.items() if value is not None}
    chosen = load_recipe(recipe, {**(changes or {}), **given})
    if has_features:
        _refuse_network(chosen)
    elif chosen.init_file:
        own = load_model(chosen.init_file, allow_encoder=True).encoder.info.name
        if backbone and backbone.partition(".")[0] != own.partition(".")[0]:
            raise InputError(f"{chosen.init_file}: this encoder is a {own}, not a {backbone}. Leave out --backbone.")
    else:
        preset = find_preset(chosen.encoder.backbone)
        if chosen.init == "imagenet":
            find_weights(preset)
    return chosen


def _refuse_network(recipe: Recipe) -> None:
    is_plain = (recipe.init, recipe.encoder, recipe.normalise_by) == ("imagenet", EncoderSettings(), "backbone")
    if recipe.loop or not is_plain:
        raise InputError(
            f"recipe {recipe.name}: with --features there is no encoder to choose or to fine-tune. "
            "Use --recipe quick, with no --backbone or --init."
        )


def prepare_start(recipe: Recipe, patches: PatchSet, size_px: int, seed: int) -> Start:
    """The encoder for crops of `size_px` from `patches`. It also seeds all random weights drawn after it."""
    if patches.origin:
        _refuse_network(recipe)
        return Start(StoredFeatures(patches.origin), "features", LeakageRecord(), None)
    source = load_model(recipe.init_file, allow_encoder=True) if recipe.init_file else None
    torch.manual_seed(seed)
    if source:
        check_has_features(source.encoder, False)
        settings = _keep_magnification(recipe.encoder, source, size_px, patches.mpp)
        encoder = adapt_encoder(source.encoder, settings, size_px, patches.mpp)
    else:
        encoder = new_encoder(recipe.encoder, size_px, pretrained=recipe.init == "imagenet", mpp=patches.mpp)
    if recipe.normalise_by == "data":
        encoder = Encoder(encoder.info.model_copy(update=_measure_colours(patches)), encoder.network)
    loop = recipe.loop
    if loop and loop.objective == "as-pretrained":
        loop = loop.model_copy(
            update={"objective": "proxynca" if source and source.head.info.proxies else "classification"}
        )
    if source:
        return Start(encoder, "encoder", source.leakage, loop)
    return Start(encoder, recipe.init, LeakageRecord(), loop)


def _keep_magnification(settings: EncoderSettings, source: Model, size_px: int, mpp: float | None) -> EncoderSettings:
    """Unless the recipe sets the input's size, show the network tissue as large as `source` learned it."""
    if settings.input_px or settings.token_um:
        return settings
    learned_px = source.encoder.input_px
    field_ratio = size_px / source.size_px * (mpp / source.mpp if mpp and source.mpp else 1)
    least, most = min(learned_px, LEAST_INPUT_PX), max(learned_px, USUAL_INPUT_PX[1])
    input_px = min(max(round(learned_px * field_ratio), least), most)
    return settings.model_copy(update={"input_px": (input_px, input_px)})


def _measure_colours(patches: PatchSet) -> dict[str, tuple[float, ...]]:
    count = min(len(patches), max(1, MEASURED_PIXELS // patches.size_px**2))
    pixels = patches.read(np.linspace(0, len(patches) - 1, count).astype(int))
    measured = [torch.std_mean(torch.from_numpy(pixels[..., channel]).float() / 255) for channel in range(3)]
    return {
        "mean": tuple(round(float(mean), 4) for _, mean in measured),
        "std": tuple(max(round(float(std), 4), 0.01) for std, _ in measured),
    }
