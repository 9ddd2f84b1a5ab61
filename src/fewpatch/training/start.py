"""Where training starts: random weights, published ones, or an encoder that fewpatch made."""

from dataclasses import dataclass

import numpy as np
import torch

from fewpatch.model.encoder import Encoder, adapt_encoder, new_encoder
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.model import Model, load_model
from fewpatch.patches.patchset import PatchSet
from fewpatch.training.recipe import Loop, Recipe

MEASURED_PIXELS = 20_000_000


@dataclass(frozen=True, eq=False)
class Start:
    """`kind` is random, imagenet or encoder. `proxies` says that the encoder was trained with ProxyNCA."""

    encoder: Encoder
    kind: str
    seen: LeakageRecord
    proxies: bool


def prepare_start(recipe: Recipe, patches: PatchSet, size_px: int, seed: int) -> Start:
    """The encoder for crops of `size_px` from `patches`. It also seeds all random weights drawn after it."""
    source = load_model(recipe.init_file, allow_encoder=True) if recipe.init_file else None
    torch.manual_seed(seed)
    if source is None:
        start = Start(
            new_encoder(recipe.encoder, size_px, recipe.init == "imagenet"), recipe.init, LeakageRecord(), False
        )
    else:
        encoder = adapt_encoder(source.encoder, recipe.encoder, size_px)
        start = Start(encoder, "encoder", source.seen, source.head.info.proxies)
    if recipe.normalise_by == "backbone":
        return start
    count = min(len(patches), max(1, MEASURED_PIXELS // patches.size_px**2))
    pixels = patches.read(np.linspace(0, len(patches) - 1, count).astype(int))
    measured = [torch.std_mean(torch.from_numpy(pixels[..., channel]).float() / 255) for channel in range(3)]
    colours = {
        "mean": tuple(round(float(mean), 4) for _, mean in measured),
        "std": tuple(max(round(float(std), 4), 0.01) for std, _ in measured),
    }
    encoder = Encoder(start.encoder.info.model_copy(update=colours), start.encoder.network)
    return Start(encoder, start.kind, start.seen, start.proxies)


def resolve_objective(loop: Loop, start: Start) -> Loop:
    if loop.objective != "as-pretrained":
        return loop
    return loop.model_copy(update={"objective": "proxynca" if start.proxies else "classification"})


def new_model(encoder: Encoder, loop: Loop, patches: PatchSet, size_px: int) -> Model:
    """The encoder under an untrained head that suits the objective."""
    info = HeadInfo(embedding=loop.embedding, proxies=True) if loop.objective == "proxynca" else HeadInfo()
    return Model(encoder, Head(info, encoder.width, len(patches.classes)), patches.classes, size_px, patches.mpp)
