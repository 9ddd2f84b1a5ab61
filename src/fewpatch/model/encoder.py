"""Encoder: a backbone with its input size, normalisation and pooling, from pixels to one vector a patch."""

import math
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fewpatch.errors import InputError
from fewpatch.model.backbones import Backbone, build_network, plan_backbone
from fewpatch.model.pixels import apply_symmetry, choose_layout, undo_symmetry
from fewpatch.model.presets import DEFAULT_BACKBONE, PRESETS, Pooling, Triple
from fewpatch.model.published import find_preset, find_weights, is_general_purpose, split_backbone
from fewpatch.patches.field_of_view import DEFAULT_MPP, DEFAULT_SIZE_PX
from fewpatch.settings import Settings
from fewpatch.storage.files import digest

Encoded = tuple[Tensor, list[Tensor]]  # features, and the feature maps whose means are among them
POOLED_DEPTHS = 4
DEPTH_POOLS: tuple[Pooling, ...] = ("mean", "token")
TOKEN_PX = 16
USUAL_INPUT_PX = (160, 224)
MAX_TOKEN_SIDE = 14
ASSUMED_MPP = 0.7  # between the two usual resolutions, 0.5 and 1 µm/px


class EncoderSettings(Settings):
    """The `[encoder]` table of a recipe. The defaults are those of `quick`."""

    backbone: str = DEFAULT_BACKBONE
    max_pool: bool = True
    input_px: tuple[PositiveInt, PositiveInt] | None = None
    token_um: PositiveFloat | None = None
    pools: tuple[Pooling, ...] | None = None
    blocks: tuple[PositiveInt, ...] | None = None
    turns: Annotated[int, Field(ge=1, le=8)] = 1

    def input_for(self, name: str, size_px: int, mpp: float | None) -> int:
        """The side of the network's input: by µm a token if the recipe or the preset has that, or else by pixels."""
        token_um = self.token_um or (PRESETS[name].token_um if name in PRESETS else None)
        if self.input_px or not token_um:
            least, most = self.input_px or USUAL_INPUT_PX
            return min(max(size_px, least), most)
        field_um = max(size_px * (mpp or ASSUMED_MPP), DEFAULT_SIZE_PX * DEFAULT_MPP)
        return TOKEN_PX * min(max(round(field_um / token_um), 1), MAX_TOKEN_SIDE)

    def pools_for(self, name: str, makers: tuple[Pooling, ...]) -> tuple[Pooling, ...]:
        """Unless the recipe says, several depths of an encoder of everyday pictures, and else its makers' embedding."""
        if self.pools is not None:
            return self.pools
        return DEPTH_POOLS if self.blocks or is_general_purpose(name) else makers


class EncoderInfo(Settings):
    """An encoder as the model file describes it."""

    name: str
    licence: str
    backbone: Backbone
    mean: Triple
    std: Triple
    pools: tuple[Pooling, ...]
    blocks: tuple[int, ...] | None
    turns: int


class Encoder(nn.Module):
    """Maps RGB in 0..1, (batch, 3, side, side) at any side, to float32 features (batch, width).

    With no `pools` the features are the network's own output, and with `token-mean` that and the mean of its last
    tokens. Otherwise the feature maps at several depths are each pooled in every way listed: the `mean` over
    positions, and a transformer's class `token`.
    Outside training, features are averaged over `turns` rotations and flips: test-time augmentation.

    The same maps give a vector of `token_width` for each of `token_side` by `token_side` tokens. Both are 0 for a
    network with no such maps. The tokens' mean is the features' `token_columns`, unless those are a class token alone.
    """

    mean: Tensor
    std: Tensor
    is_throwaway = False  # it will be scored once and dropped, which does not repay an export to ONNX

    def __init__(self, info: EncoderInfo, network: nn.Module | None = None) -> None:
        super().__init__()
        self.info = info
        self._keyed: tuple[object, str] | None = None
        self.network: Any = build_network(info.backbone) if network is None else network
        self.register_buffer("mean", torch.tensor(info.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(info.std).view(1, 3, 1, 1), persistent=False)
        stages = getattr(self.network, "feature_info", ())
        by_depth = info.pools and "token-mean" not in info.pools
        can_pool = by_depth and len(stages) and hasattr(self.network, "forward_intermediates")
        evenly = np.linspace(0, len(stages), POOLED_DEPTHS + 1)[1:].round().clip(1).astype(int).tolist()
        self.indices = sorted({min(block, len(stages)) - 1 for block in info.blocks or evenly}) if can_pool else []
        self.eval()
        try:
            features, maps = self._try_network()
        except InputError:
            self.indices = []  # a few of timm's networks cannot give their inner layers in the usual way
            features, maps = self._try_network()
        self.width = features.shape[1]
        self.token_columns = _find_means(features[0], maps)
        has_tokens = bool(self.token_columns) or getattr(self.network, "num_prefix_tokens", 0) > 0
        self.token_width = sum(one.shape[1] for one in maps if one.ndim == 4) if has_tokens else 0
        sides = {one.shape[-1] for one in maps}
        has_own_grid = len(sides) == 1 and 14 <= self.input_px / min(sides) <= 16  # as a ViT has
        self.token_side = min(sides) if has_own_grid else max(round(self.input_px / TOKEN_PX), 1)
        self.token_side = self.token_side if self.token_width else 0

    @property
    def input_px(self) -> int:
        return self.info.backbone.input_px

    @torch.no_grad()
    def _try_network(self) -> Encoded:
        try:
            return self.run_network(torch.linspace(-1, 1, 3 * self.input_px**2).view(1, 3, self.input_px, -1))
        except (AssertionError, RuntimeError, TypeError, ValueError):
            raise InputError(
                f"--backbone {self.info.name}: it cannot take {self.input_px} px. "
                "Choose a size that it can, as with --set 'encoder.input_px=[224,224]'."
            ) from None

    def key(self) -> str:
        """A digest of all that decides the features."""
        weights = [tensor.cpu().contiguous().numpy().reshape(-1) for tensor in self.state_dict().values()]
        # Sums of the weights' bits are many times quicker than the digest, and show whether training has moved them.
        state = (
            self.info,
            [np.frombuffer(array, np.uint32, array.nbytes // 4).sum(dtype=np.uint32) for array in weights],
        )
        if self._keyed is None or self._keyed[0] != state:
            self._keyed = state, digest(self.info.model_dump(), *(array.data for array in weights))
        return self._keyed[1]

    def forward(self, images: Tensor, readout: Tensor | None = None) -> Tensor:
        """With a `readout` (token width, n), each row goes on with its tokens times that, (side, side, n), flat."""
        return self.encode(self.run_network, self.normalise(images), readout)

    def normalise(self, images: Tensor) -> Tensor:
        """RGB in 0..1 at any side, as the network takes it."""
        side = int(images.shape[-1])
        if side != self.input_px:
            matrix = torch.from_numpy(resampling_matrix(side, self.input_px)).to(images.device, non_blocking=True)
            images = matrix @ images @ matrix.T
        return (images - self.mean) / self.std

    def encode(self, run: Callable[[Tensor], Encoded], images: Tensor, readout: Tensor | None) -> Tensor:
        """`forward` for any runtime's way to `run` the network, averaged over the test-time augmentation."""
        outputs = []
        for index in range(1 if self.training else self.info.turns):
            features, maps = run(apply_symmetry(images, index))
            if readout is not None:
                tokens = undo_symmetry(self._read_tokens(maps, readout), index).permute(0, 2, 3, 1)
                features = torch.cat([features, tokens.flatten(1)], dim=1)
            outputs.append(features)
        return outputs[0] if len(outputs) == 1 else torch.stack(outputs).mean(0)

    def _read_tokens(self, maps: list[Tensor], readout: Tensor) -> Tensor:
        """Feature maps of any sizes, brought to one grid and multiplied by the readout: (batch, n, side, side)."""
        parts, side = [], self.token_side
        for one, rows in zip(maps, readout.split([one.shape[1] for one in maps]), strict=True):
            part = (one.permute(0, 2, 3, 1).float() @ rows).permute(0, 3, 1, 2)
            if part.shape[-1] != side:
                part = F.interpolate(part, (side, side), mode="area" if part.shape[-1] > side else "bilinear")
            parts.append(part)
        return torch.stack(parts).sum(0)

    def run_network(self, images: Tensor) -> Encoded:
        """The features and feature maps of normalised images, with no test-time augmentation."""
        images = images.to(next(self.network.parameters()).dtype).contiguous(memory_format=choose_layout(images.device))
        if not self.indices:
            return self._pool_last_layer(self.network.forward_features(images))
        with_token = bool(getattr(self.network, "num_prefix_tokens", 0)) and "token" in self.info.pools
        outputs = self.network.forward_intermediates(
            images,
            indices=self.indices,
            norm=True,
            stop_early=True,
            intermediates_only=True,
            **({"return_prefix_tokens": True} if with_token else {}),
        )
        pooled, maps = [], []
        for output in outputs:
            if "mean" in self.info.pools or not with_token:
                maps.append(output[0] if with_token else output)
                pooled.append(maps[-1].mean((2, 3), dtype=torch.float32))
            if with_token:
                pooled.append(output[1][:, 0].float())
        return torch.cat(pooled, dim=1), maps

    def _pool_last_layer(self, last: Tensor) -> Encoded:
        own = self.network.forward_head(last).float()
        own = own[:, 0] if own.ndim == 3 else own  # a network that pools nothing gives all its tokens
        if not isinstance(last, Tensor) or last.ndim != 3:
            return own, [last]
        tokens = last[:, getattr(self.network, "num_prefix_tokens", 0) :]
        if "token-mean" in self.info.pools:
            own = torch.cat([own, tokens.mean(1, dtype=torch.float32)], dim=1)
        count, width = int(tokens.shape[1]), int(tokens.shape[2])
        side = math.isqrt(count)
        return own, [tokens.reshape(-1, side, side, width).permute(0, 3, 1, 2)] if side**2 == count else []


def _find_means(features: Tensor, maps: list[Tensor]) -> list[int]:
    """Where the mean of each map lies in one patch's features. Empty unless all are there."""
    columns: list[int] = []
    for one in maps:
        if not isinstance(one, Tensor) or one.ndim != 4:
            return []
        mean = one[0].mean((1, 2), dtype=torch.float32)
        starts = range(columns[-1] + 1 if columns else 0, len(features) - len(mean) + 1)
        start = next((at for at in starts if features[at : at + len(mean)].allclose(mean, 1e-3, 1e-5)), None)
        if start is None:
            return []
        columns += range(start, start + len(mean))
    return columns


@cache
def resampling_matrix(old_px: int, new_px: int) -> npt.NDArray[np.float32]:
    """Pillow's bilinear resize along one axis, as a (new, old) matrix: an operation that every runtime has."""
    identity = Image.fromarray(np.eye(old_px, dtype=np.float32))
    return np.array(identity.resize((old_px, new_px), Image.Resampling.BILINEAR))


def new_encoder(settings: EncoderSettings, size_px: int, pretrained: bool = True, mpp: float | None = None) -> Encoder:
    """An encoder for patches of `size_px` at `mpp`, with the backbone's published weights or random ones."""
    preset = find_preset(settings.backbone)
    # A model file holds no path.
    name = split_backbone(settings.backbone)[0] or f"local {preset.architecture.replace('/', ' ')}"
    backbone = plan_backbone(preset, settings.input_for(name, size_px, mpp), settings.max_pool)
    info = EncoderInfo(
        name=name,
        licence=preset.licence if pretrained else "",
        backbone=backbone,
        mean=preset.mean,
        std=preset.std,
        pools=settings.pools_for(name, preset.pools),
        blocks=settings.blocks or preset.blocks,
        turns=settings.turns,
    )
    return Encoder(info, build_network(backbone, find_weights(preset) if pretrained else None))


def adapt_encoder(source: Encoder, settings: EncoderSettings, size_px: int, mpp: float | None = None) -> Encoder:
    """The network of `source`, shared, with the pooling of `settings` and, where it can change, their input size."""
    backbone = source.info.backbone
    if not backbone.fixed_size:
        backbone = backbone.model_copy(update={"input_px": settings.input_for(source.info.name, size_px, mpp)})
    pools = settings.pools_for(source.info.name, source.info.pools)
    changes = {"pools": pools, "blocks": settings.blocks or source.info.blocks, "turns": settings.turns}
    return Encoder(source.info.model_copy(update={"backbone": backbone, **changes}), source.network)
