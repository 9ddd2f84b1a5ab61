"""A vision model of the transformers library, behind the interface of a timm network.

Only the library's own classes are built, from plain values. No repository's code is run, and no connection is made.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fewpatch.errors import InputError

TRANSFORMERS = "transformers"  # such a network's architecture is "transformers/" and its model type

# Each type is tested. Others may shuffle their tokens, name further models to download, or not fit in ONNX.
MODEL_TYPES = (
    *("beit", "clip_vision_model", "convnext", "convnextv2", "deit", "dinov2", "dinov3_vit"),
    *("ijepa", "resnet", "siglip_vision_model", "swin", "swinv2", "vit"),
)


class TransformersNetwork(nn.Module):
    """Its features are the last layer's, and its output is their class token, or their mean if there is none."""

    def __init__(self, model_type: str, arguments: Mapping[str, Any], input_px: int, weights: Any = None) -> None:
        super().__init__()
        self.model = _build_model(_make_config(model_type, arguments), weights).eval()
        with torch.no_grad():
            last = self.forward_features(torch.zeros(1, 3, input_px, input_px))
        self.num_prefix_tokens = last.shape[1] - math.isqrt(last.shape[1]) ** 2 if last.ndim == 3 else 0
        self.register_load_state_dict_pre_hook(_rename_published_weights)  # type: ignore[no-untyped-call]

    def forward_features(self, images: Tensor) -> Tensor:
        """(batch, tokens, width), or (batch, width, rows, columns) from a convolutional network."""
        last: Tensor = self.model(pixel_values=images).last_hidden_state
        return last

    def forward_head(self, last: Tensor) -> Tensor:
        """(batch, width)."""
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.num_prefix_tokens else last.mean(1)

    def list_published_weights(self) -> dict[str, Tensor]:
        """The weights as a checkpoint on the hub names them. Their names in memory change with the library."""
        from transformers.core_model_loading import revert_weight_conversion

        weights = revert_weight_conversion(self.model, self.model.state_dict())
        return {f"model.{name}": weight for name, weight in weights.items()}


def _rename_published_weights(network: TransformersNetwork, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    prefix += "model."
    given = {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}
    if given.keys() != network.model.state_dict().keys():
        given = _build_model(network.model.config, given).state_dict()
    weights.update({prefix + name: weight for name, weight in given.items()})


def describe_config(config: Mapping[str, Any], origin: str) -> tuple[str, dict[str, Any]]:
    """The architecture and all the arguments of the network in a config.json, or of its vision tower."""
    if "auto_map" in config:
        raise InputError(f"{origin}: it needs its repository's code, which is never run. Choose another.")
    model_type = str(config["model_type"])
    if model_type in ("clip", "siglip"):
        model_type, config = f"{model_type}_vision_model", config.get("vision_config") or {}
    if model_type not in MODEL_TYPES:
        raise InputError(f"{origin}: a {model_type} model cannot be used. These can: {', '.join(MODEL_TYPES)}.")
    values = _make_config(model_type, config).to_dict()
    return f"{TRANSFORMERS}/{model_type}", {key: values[key] for key in _list_arguments(model_type) if key in values}


def _list_arguments(model_type: str) -> list[str]:
    """Those that describe the network. The library's general ones could name a path, or a kernel to download."""
    library = _import_library()
    return sorted(library.AutoConfig.for_model(model_type).to_dict().keys() - library.PreTrainedConfig().to_dict())


def _make_config(model_type: str, values: Mapping[str, Any]) -> Any:
    if model_type not in MODEL_TYPES:
        raise InputError(f"{model_type}: not a network that this fewpatch can build. Upgrade fewpatch.")
    arguments = {key: values[key] for key in _list_arguments(model_type) if key in values}
    return _import_library().AutoConfig.for_model(model_type, **arguments)


def _build_model(config: Any, weights: Any) -> Any:
    """With random weights, or with these. It raises RuntimeError unless they fit, apart from those of other heads."""
    kind = _import_library().MODEL_MAPPING[type(config)]
    # The library's pooling layer is unused here, and many checkpoints have no weights for it.
    options = {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(kind).parameters else {}
    if weights is None:
        return kind(config, **options)
    with _quietly():
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    parts, prefix = tuple(f"{name}." for name, _ in model.named_children()), f"{model.base_model_prefix}."
    unused = [name for name in report["unexpected_keys"] if name.removeprefix(prefix).startswith(parts)]
    unfit = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"]), *unused])
    if unfit:
        raise RuntimeError(f"{len(unfit)} are missing, left over or of another shape, such as {unfit[0]}")
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """The library would draw a progress bar and print a table of the weights, which are judged here."""
    logging = _import_library().logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _import_library() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("This encoder needs transformers. Run `pip install 'fewpatch[transformers]'`.") from None
    return transformers
