"""From what `--backbone` names to a Preset, and to its weights on the hub or in a folder."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.model.presets import DEFAULT_BACKBONE, PRESET_PX, PRESETS, Preset
from fewpatch.model.transformers_network import TRANSFORMERS, describe_config

_HUB = re.compile(r"hf[-_]hub:(.*)")
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


def split_backbone(backbone: str) -> tuple[str, Path | None]:
    """The name and the path in NAME, PATH or NAME=PATH. The name is "" for a path alone."""
    name, _, path = backbone.partition("=")
    if _HUB.match(backbone):
        return backbone, None
    if name in PRESETS or timm.is_model(name):
        return name, Path(path).expanduser() if path else None
    return "", Path(backbone).expanduser()


def name_backbone(backbone: str) -> str:
    """A backbone's name with no path in it, since paths may be private."""
    return split_backbone(backbone)[0] or "a local encoder"


def anchor_backbone(backbone: str, folder: Path) -> str:
    """The backbone with any path in it made absolute, from that folder."""
    name, path = split_backbone(backbone)
    if path is None or not (folder / path).exists():
        return backbone
    return f"{name}={(folder / path).absolute()}".removeprefix("=")


def is_general_purpose(name: str) -> bool:
    """Whether an encoder is one of timm's own, which learned from everyday pictures and not from tissue."""
    return name == DEFAULT_BACKBONE or timm.is_model(name) or bool(re.match(r"hf[-_]hub:timm/", name))


def find_preset(backbone: str) -> Preset:
    """Describe a preset's name, a timm name, `hf-hub:OWNER/NAME`, a folder or a checkpoint in one way."""
    name, path = split_backbone(backbone)
    if path and not path.exists():
        raise InputError(
            f"--backbone {backbone}: unknown, and no such file or folder. Give a path, a timm name, "
            f"hf-hub:OWNER/NAME or {', '.join(PRESETS)}."
        )
    preset = replace(_find_named(name), path=path)
    if preset.architecture not in ("", TRANSFORMERS):
        return preset
    config, origin = _read_json(preset, "config.json"), f"--backbone {backbone}"
    if "architecture" in config:
        return _describe_timm(preset, config)
    if "model_type" not in config:
        raise InputError(f"{origin}: its config.json describes no timm or transformers network. Choose another.")
    architecture, arguments = describe_config(config, origin)
    if not preset.architecture:
        preset = _add_preprocessing(preset, origin)
    return replace(preset, architecture=architecture, arguments=arguments)


def _find_named(name: str) -> Preset:
    """Its architecture is "" where only its own files can tell."""
    if name in PRESETS:
        return PRESETS[name]
    on_hub = _HUB.match(name)
    if on_hub or not name:
        repository = on_hub[1] if on_hub else ""
        for preset in PRESETS.values():
            if preset.repository.lower() == repository.lower():  # as the hub compares them
                return replace(preset, input_px=preset.input_px or PRESET_PX)
        return Preset(repository, "", "see its model card")
    try:
        card = timm.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        card = None
    if card is None:
        raise InputError(f"--backbone {name}: unknown. Check its tag against timm's list of pretrained models.")
    return _read_card(Preset(card.hf_hub_id or "", name.partition(".")[0], "see its model card"), card.to_dict())


def _describe_timm(preset: Preset, config: dict[str, Any]) -> Preset:
    """A timm network, at the input size that its makers state."""
    architecture, arguments = config["architecture"].partition(".")[0], config.get("model_args") or {}
    card = config.get("pretrained_cfg", config)
    preset = replace(_read_card(preset, card), architecture=architecture, arguments=arguments)
    size = arguments.get("img_size") or card.get("input_size") or find_card(preset).input_size
    return replace(preset, input_px=size if isinstance(size, int) else size[-1])


def _read_card(preset: Preset, card: dict[str, Any]) -> Preset:
    colours: dict[str, Any] = {key: tuple(card[key]) for key in ("mean", "std") if card.get(key)}
    return replace(preset, licence=card.get("license") or preset.licence, **colours)


def find_card(preset: Preset) -> Any:
    """What timm knows of the preset's architecture."""
    card = timm.get_pretrained_cfg(preset.architecture)
    if card is None:
        raise InputError(
            f"{preset.path or preset.repository}: this timm has no {preset.architecture}. Upgrade timm, or name a "
            "preset for these weights, as in --backbone gigapath-flash=PATH."
        )
    return card


def _add_preprocessing(preset: Preset, origin: str) -> Preset:
    """The input size and the normalisation of a transformers model, which are never guessed."""
    values = _read_json(preset, "preprocessor_config.json")
    if not values.get("do_normalize", True):
        values |= {"image_mean": (0, 0, 0), "image_std": (1, 1, 1)}
    size = (values.get("crop_size") if values.get("do_center_crop", True) else None) or values.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    if not (size and values.get("image_mean") and values.get("image_std")):
        raise InputError(f"{origin}: its preprocessor_config.json lacks size, image_mean or image_std. Add them.")
    return replace(preset, input_px=size, mean=tuple(values["image_mean"]), std=tuple(values["image_std"]))


def _read_json(preset: Preset, name: str) -> dict[str, Any]:
    if preset.path is None:
        path = hub_file(preset.repository, name)
    else:
        path = (preset.path if preset.path.is_dir() else preset.path.parent) / name
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise InputError(
            f"{path}: no such file, so the network is unknown. Copy it there, or name a preset or a timm network "
            "for these weights, as in --backbone uni=PATH."
        ) from None
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Copy it again.") from None


def find_weights(preset: Preset) -> Path:
    """The file of a backbone's published weights, downloaded if need be."""
    if preset.path is None:
        if not preset.repository:
            raise InputError(
                f"{preset.architecture} has no published weights. Choose another --backbone, or --init random."
            )
        return hub_file(preset.repository, preset.weights_file, f" (licence: {preset.licence})", "pytorch_model.bin")
    for path in preset.path, *(preset.path / name for name in _WEIGHTS_FILES):
        if path.is_file():
            return path
    raise InputError(f"{preset.path}: it holds no {' or '.join(_WEIGHTS_FILES)}. Give the file of weights itself.")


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
            f"internet for one run, or run `hf download {repository} --local-dir DIR` elsewhere and copy DIR here. "
            "Give it as --backbone DIR, or for a preset as --backbone NAME=DIR"
        )
    raise InputError(f"{repository}: {remedy}.")
