"""From a Preset to a network: its description in the model file, and building it with its weights."""

import math
import pickle
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fewpatch.errors import InputError
from fewpatch.model.presets import Preset
from fewpatch.model.published import find_card
from fewpatch.model.transformers_network import TRANSFORMERS, TransformersNetwork
from fewpatch.settings import Settings

Weights = dict[str, Any]

_WRAPPERS = ("teacher", "model", "state_dict")  # under which DINO, timm and Lightning save a network


class Backbone(Settings):
    """All that is needed to rebuild a network with no network connection."""

    architecture: str
    arguments: dict[str, Any]
    input_px: int
    fixed_size: bool
    max_pool: bool = True

    @property
    def transformers_type(self) -> str:
        """The model type of a network of the transformers library, or "" for one of timm's."""
        return self.architecture.partition(f"{TRANSFORMERS}/")[2]


def plan_backbone(preset: Preset, input_px: int, max_pool: bool) -> Backbone:
    """The network for inputs of about `input_px`. A ViT gets whole tokens, since it would drop the remainder."""
    arguments = dict(preset.arguments)
    input_px = preset.input_px or input_px
    if preset.architecture.startswith(TRANSFORMERS):
        return Backbone(architecture=preset.architecture, arguments=arguments, input_px=input_px, fixed_size=True)
    card = find_card(preset)
    tokens = re.match(r"(?:vit|deit3?)_[a-z0-9]+_patch(\d+)_", preset.architecture)
    if tokens:
        token_px = arguments.get("patch_size", int(tokens[1]))
        input_px = arguments["img_size"] = math.ceil(input_px / token_px) * token_px
    elif card.fixed_input_size:
        input_px = preset.input_px or card.input_size[-1]
        if input_px != card.input_size[-1]:
            arguments["img_size"] = input_px
    elif card.min_input_size:
        input_px = max(input_px, card.min_input_size[-1])
    return Backbone(
        architecture=preset.architecture,
        arguments=arguments,
        input_px=input_px,
        fixed_size=bool(tokens or card.fixed_input_size or preset.input_px),
        max_pool=max_pool,
    )


def build_network(backbone: Backbone, weights: Path | None = None) -> nn.Module:
    """The network without its classifier, with the weights in that file or random ones."""
    build = _build_transformers if backbone.transformers_type else _build_timm
    if weights is None:
        return build(backbone, None)
    try:
        return build(backbone, _read_tensors(weights))
    except (AttributeError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{weights}: these weights do not fit a {backbone.architecture} ({cause}). The network may need arguments "
            "that its config.json lacks. Choose another --backbone, or name the weights' preset, as in uni=PATH."
        ) from None


def _build_transformers(backbone: Backbone, weights: Weights | None) -> nn.Module:
    return TransformersNetwork(backbone.transformers_type, backbone.arguments, backbone.input_px, weights)


def _build_timm(backbone: Backbone, weights: Weights | None) -> nn.Module:
    # The description may come from a stranger's model file, so it must not be able to name a file or an address.
    if not timm.is_model(backbone.architecture) or any(re.search("pretrained|path", key) for key in backbone.arguments):
        raise InputError(f"{backbone.architecture}: not a network that this timm can build. Upgrade timm.")
    arguments = {**backbone.arguments, "num_classes": 0}
    if re.match(r"resnet\d+$", backbone.architecture):
        arguments["zero_init_last"] = False  # as torchvision, which the papers used
    network: nn.Module
    if weights is not None:
        network = _load_network(backbone.architecture, arguments, weights)
    else:
        network = timm.create_model(backbone.architecture, **arguments)
    if not backbone.max_pool and hasattr(network, "maxpool"):
        network.maxpool = nn.Identity()
    return network


def _load_network(architecture: str, arguments: dict[str, Any], weights: Weights) -> nn.Module:
    """Build it with those weights. Any that are missing or left over, but the classifier's, raise RuntimeError."""
    # Told that the weights have classes, timm loads what matches and goes on, so that the rest can be judged here.
    card = {"state_dict": weights, "custom_load": False, "num_classes": 1}
    with _record_loads() as loads:
        network: Any = timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=card, **arguments)
    classifiers = network.pretrained_cfg.get("classifier") or ()
    heads = {name.partition(".")[0] for name in ([classifiers] if isinstance(classifiers, str) else classifiers)}
    missing, unused = loads[network]
    unused = [key for key in unused if key.partition(".")[0] not in heads]
    if missing or unused:
        first = (missing + unused)[0]
        raise RuntimeError(f"{len(missing)} are missing and {len(unused)} have no place, such as {first}")
    return cast(nn.Module, network)


@contextmanager
def _record_loads() -> Iterator[dict[nn.Module, tuple[list[str], list[str]]]]:
    """The missing and unexpected keys of each module that is built and loaded within. timm only logs them."""
    loads: dict[nn.Module, tuple[list[str], list[str]]] = {}
    with ExitStack() as hooks:

        def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(loads.__setitem__))

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield loads


def _read_tensors(path: Path) -> Weights:
    """Read here, since a library might run the code that a .bin file can hold. Training checkpoints are unwrapped."""
    try:
        is_safe = path.suffix == ".safetensors"
        weights = load_file(path) if is_safe else torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        weights = None
    for wrapper in _WRAPPERS:
        if isinstance(weights, dict) and isinstance(weights.get(wrapper), dict):
            weights = weights[wrapper]
    if not isinstance(weights, dict) or not weights:  # given none, timm would download its own
        raise InputError(f"{path}: damaged, or holds more than tensors. Delete it, or change --backbone.")
    return {re.sub(r"^(module\.|_orig_mod\.|backbone\.)+", "", str(name)): weight for name, weight in weights.items()}
