"""From a backbone's name to a timm network: its description, and its weights from the hub."""

import json
import math
import pickle
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.model.presets import PRESET_PX, PRESETS, Preset
from fewpatch.settings import Settings


class Backbone(Settings):
    """All that is needed to rebuild a timm network with no network connection."""

    architecture: str
    arguments: dict[str, Any]
    input_px: int
    fixed_size: bool
    max_pool: bool = True


def find_preset(name: str) -> Preset:
    """Describe a preset's name, a timm name or `hf-hub:OWNER/NAME` in one way."""
    if name in PRESETS:
        return PRESETS[name]
    if name.startswith(("hf-hub:", "hf_hub:")):
        return _describe_repository(name.partition(":")[2])
    try:
        card = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known architecture with an unknown tag
        card = None
    if card is None:
        raise InputError(f"--backbone {name}: unknown. Give a timm name, hf-hub:OWNER/NAME or {', '.join(PRESETS)}.")
    return _read_card(card.hf_hub_id or "", name.partition(".")[0], card.to_dict())


def _describe_repository(repository: str) -> Preset:
    """A timm network on the hub, at the input size that its makers state."""
    for preset in PRESETS.values():
        if preset.repository.lower() == repository.lower():  # as the hub compares them
            return replace(preset, input_px=preset.input_px or PRESET_PX)
    config = json.loads(hub_file(repository, "config.json").read_bytes())
    if "architecture" not in config:
        raise InputError(
            f"--backbone hf-hub:{repository}: its config.json does not describe a timm network. Choose another."
        )
    architecture, arguments = config["architecture"].partition(".")[0], config.get("model_args") or {}
    card = config.get("pretrained_cfg", config)
    size = arguments.get("img_size") or card.get("input_size") or _find_card(repository, architecture).input_size
    side_px = size if isinstance(size, int) else size[-1]
    return replace(_read_card(repository, architecture, card), arguments=arguments, input_px=side_px)


def _read_card(repository: str, architecture: str, card: dict[str, Any]) -> Preset:
    colours: dict[str, Any] = {key: tuple(card[key]) for key in ("mean", "std") if card.get(key)}
    return Preset(repository, architecture, card.get("license") or "see its model card", **colours)


def _find_card(repository: str, architecture: str) -> Any:
    card = timm.get_pretrained_cfg(architecture)
    if card is None:
        raise InputError(f"{repository}: this timm has no {architecture}. Upgrade timm.")
    return card


def plan_backbone(preset: Preset, input_px: int, max_pool: bool) -> Backbone:
    """The network for inputs of about `input_px`. A ViT gets whole tokens, since it would drop the remainder."""
    card = _find_card(preset.repository, preset.architecture)
    arguments = dict(preset.arguments)
    input_px = preset.input_px or input_px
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
    """The timm network without its classifier, with the weights in that file or random ones."""
    # The description may come from a stranger's model file, so it must not be able to name a file or an address.
    if not timm.is_model(backbone.architecture) or any(re.search("pretrained|path", key) for key in backbone.arguments):
        raise InputError(f"{backbone.architecture}: not a network that this timm can build. Upgrade timm.")
    arguments = {**backbone.arguments, "num_classes": 0}
    if re.match(r"resnet\d+$", backbone.architecture):
        arguments["zero_init_last"] = False  # as torchvision, which the papers used
    network: nn.Module
    if weights:
        network = _load_network(backbone.architecture, arguments, weights)
    else:
        network = timm.create_model(backbone.architecture, **arguments)
    if not backbone.max_pool and hasattr(network, "maxpool"):
        network.maxpool = nn.Identity()
    return network


def _load_network(architecture: str, arguments: dict[str, Any], weights: Path) -> nn.Module:
    """Build the network with those weights, and refuse any but the classifier's that are missing or left over."""
    source = {"file": str(weights)} if weights.suffix == ".safetensors" else {"state_dict": _read_tensors(weights)}
    # Told that the weights have classes, timm loads what matches and goes on, so that the rest can be judged here.
    card = {**source, "custom_load": False, "num_classes": 1}
    remedy = "The network may need arguments that its config.json lacks. Choose another --backbone, such as a preset"
    try:
        with _record_loads() as loads:
            network: Any = timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=card, **arguments)
    except SafetensorError:
        raise InputError(f"{weights}: damaged. Delete it, or change --backbone.") from None
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{weights}: these weights do not fit a {architecture} ({cause}). {remedy}.") from None
    classifiers = network.pretrained_cfg.get("classifier") or ()
    heads = {name.partition(".")[0] for name in ([classifiers] if isinstance(classifiers, str) else classifiers)}
    missing, unused = loads[network]
    unused = [key for key in unused if key.partition(".")[0] not in heads]
    if missing or unused:
        raise InputError(
            f"{weights}: these weights do not fit a {architecture} ({len(missing)} are missing and {len(unused)} "
            f"have no place, such as {(missing + unused)[0]}). {remedy}."
        )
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


def _read_tensors(path: Path) -> Any:
    """Read here, since some versions of timm would run the code that a .bin file can hold."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise InputError(f"{path}: damaged, or holds more than tensors. Delete it, or change --backbone.") from None


def hub_weights(preset: Preset) -> Path:
    """The file of a backbone's published weights, downloaded if need be."""
    if not preset.repository:
        raise InputError(
            f"{preset.architecture} has no published weights. Choose another --backbone, or --init random."
        )
    return hub_file(preset.repository, preset.weights_file, f" (licence: {preset.licence})", "pytorch_model.bin")


def hub_file(repository: str, name: str, note: str = "", otherwise: str | None = None) -> Path:
    """A file from the Hugging Face hub, or `otherwise` if the repository lacks it.

    Once either is cached, no connection is made, not even to look for a newer one.
    """
    page = f"https://huggingface.co/{repository}"
    try:
        for file in (name, otherwise or name):
            cached = try_to_load_from_cache(repository, file)
            if isinstance(cached, str):
                return Path(cached)
        log.info("Downloading %s from %s%s. This happens once.", name, page, note)
        with suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(repository, name))
        return Path(hf_hub_download(repository, otherwise or name))
    except GatedRepoError:
        remedy = f"access is gated. Ask for it at {page}, then run `hf auth login`"
    except (RepositoryNotFoundError, RemoteEntryNotFoundError, HFValidationError):
        remedy = f"there is no {name} at {page}. Check the name; if the model is private, run `hf auth login`"
    except Exception as error:  # the hub's client passes on whatever its HTTP library raises
        remedy = (
            f"its weights are not on this machine and cannot be downloaded ({type(error).__name__}). Connect to the "
            f"internet for one run, or run `hf download {repository}` elsewhere and copy ~/.cache/huggingface here"
        )
    raise InputError(f"{repository}: {remedy}.")
