"""The export for timm: the network in timm's own layout, with the head and a script that puts them together."""

from collections.abc import Callable
from importlib.resources import files
from itertools import product
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from fewpatch.errors import InputError
from fewpatch.exporters.standalone_script import ExportedModel
from fewpatch.model.head import PROXY_SCALE, Head
from fewpatch.model.model import Model
from fewpatch.model.pixels import apply_symmetry
from fewpatch.storage.files import write_bytes, write_json


@torch.no_grad()
def write_timm(model: Model, folder: Path) -> Callable[[Tensor], Tensor]:
    """Write the files, and return the function that runs them."""
    encoder, info = model.encoder, model.encoder.info
    if info.backbone.transformers_type:
        raise InputError(f"{info.name} is a transformers model, which timm cannot build. Use --to onnx or wsinfer.")
    card = {
        "input_size": (3, encoder.input_px, encoder.input_px),
        "fixed_input_size": info.backbone.fixed_size,
        "interpolation": "bilinear",
        "crop_pct": 1.0,
        "mean": info.mean,
        "std": info.std,
        "num_classes": 0,
        "license": info.licence,
    }
    pooling = {
        "indices": encoder.indices,
        "mean": "mean" in info.pools,
        "last_mean": "token-mean" in info.pools,
        "token": "token" in info.pools and bool(getattr(encoder.network, "num_prefix_tokens", 0)),
    }
    config = {
        "architecture": info.backbone.architecture,
        "num_classes": 0,
        "model_args": info.backbone.arguments,
        "pretrained_cfg": card,
        "fewpatch": {
            "classes": model.classes,
            "size_px": model.size_px,
            "mpp": model.mpp,
            "max_pool": info.backbone.max_pool,
            "pooling": pooling,
            "turns": [_as_rotation(index) for index in range(info.turns)],
        },
    }
    write_json(folder / "config.json", config)
    _save(encoder.network.state_dict(), folder / "model.safetensors")
    if model.classes:
        _save(_plain(model.head), folder / "head.safetensors")
    write_bytes(folder / "classify.py", files("fewpatch.exporters").joinpath("standalone_script.py").read_bytes())
    return ExportedModel(folder)


def _plain(head: Head) -> dict[str, Tensor]:
    """The head's weights with its temperature and any scaling of proxies folded in."""
    weight = PROXY_SCALE * F.normalize(head.weight, dim=1) if head.info.proxies else head.weight
    projection = {} if head.projection is None else head.projection.state_dict(prefix="projection.")
    landmarks = {"landmarks": head.landmarks} if head.info.landmarks else {}
    return {**projection, **landmarks, "weight": weight / head.temperature, "bias": head.bias / head.temperature}


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    write_bytes(path, safetensors.torch.save({name: tensor.detach().contiguous() for name, tensor in tensors.items()}))


def _as_rotation(index: int) -> tuple[bool, int]:
    """`turn(images, index)` as whether to mirror, and the quarter turns that follow."""
    square = torch.arange(4).view(1, 1, 2, 2)
    return next(
        (mirror, quarters)
        for mirror, quarters in product((False, True), range(4))
        if (square.flip(3) if mirror else square).rot90(quarters, (2, 3)).equal(apply_symmetry(square, index))
    )
