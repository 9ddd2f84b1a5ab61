"""An encoder rebuilt for inference on x86 CPUs, on the oneDNN operators that `torch.compile` would choose.

Calling them directly needs no compiler and no time to compile. Weights are laid out for the kernels once, not on
each call, and oneDNN's matrix product is far quicker than torch's default on AMD processors.
"""

import copy
from itertools import pairwise
from typing import Any

import torch
from timm.layers import Attention, GluMlp, Mlp, PatchEmbed
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fewpatch.model.encoder import Encoder

# Channels differ widely in range. Giving each a step in proportion to this power of its range shares the cost of that
# between inputs and weights (Xiao et al., SmoothQuant, 2023).
SMOOTHING = 0.5
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")
_PLAIN_LAYERS = {
    "Conv2d", "Linear", "BatchNorm2d", "LayerNorm", "LayerScale", "ReLU", "GELU", "SiLU",
    "MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d", "Flatten", "Dropout", "Identity",
}  # fmt: skip


def can_rebuild(encoder: Encoder) -> bool:
    """Only plain ResNets and ViTs are known to call their layers, not reach into them, and to accept mixed types."""
    leaves = {type(module).__name__ for module in encoder.network.modules() if not list(module.children())}
    return type(encoder.network) in (ResNet, VisionTransformer) and leaves <= _PLAIN_LAYERS


def rebuild_for_onednn(encoder: Encoder, dtype: torch.dtype, int8: bool = False) -> Encoder:
    """A copy whose layers compute in `dtype`, with batch norm folded in. With `int8`, a ViT's blocks use that.

    Its first call prepares the layers, and must not be made from two threads.
    """
    encoder = copy.deepcopy(encoder).cpu().eval()
    for parent in list(encoder.modules()):
        if isinstance(parent, Attention) and dtype == torch.bfloat16:
            parent.fused_attn = False  # two plain products are quicker at these few tokens
        for (name, layer), (following, norm) in pairwise(list(parent.named_children())):
            if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, name, fuse_conv_bn_eval(layer, norm))
                setattr(parent, following, nn.Identity())
        for name, layer in list(parent.named_children()):
            if isinstance(parent, PatchEmbed) and type(layer) is nn.Conv2d:
                setattr(parent, name, Tokens(layer, dtype))
            elif type(layer) is nn.Conv2d or (type(layer) is nn.Linear and type(parent) in (Attention, Mlp, GluMlp)):
                quantise = int8 and type(layer) is nn.Linear
                setattr(parent, name, Int8(layer, dtype) if quantise else Packed(layer, dtype))
    return encoder


class Packed(nn.Module):
    """A convolution or linear layer that computes in `dtype`, whatever the type of its input."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.weight, self.bias = dtype, layer.weight.detach(), _bias(layer)
        self.geometry = (layer.padding, layer.stride, layer.dilation, layer.groups) if self.weight.ndim == 4 else ()

    def forward(self, inputs: Tensor) -> Any:
        inputs, ops = inputs.to(self.dtype), torch.ops.mkldnn
        if not self.weight.is_mkldnn:
            weight = self.weight.to(self.dtype)
            if self.geometry:
                self.weight = ops._reorder_convolution_weight(weight, *self.geometry, inputs.shape)
            else:
                self.weight = ops._reorder_linear_weight(weight, inputs.shape[:-1].numel())
        operator = ops._convolution_pointwise if self.geometry else ops._linear_pointwise
        return operator(inputs, self.weight, self.bias, *self.geometry, *_NO_ACTIVATION)


class Tokens(Packed):
    """A ViT's first convolution as the linear layer that it is, since oneDNN has no quick kernel for that stride."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        self.token_px, self.geometry = layer.kernel_size, ()
        self.weight = self.weight.permute(0, 2, 3, 1).flatten(1)

    def forward(self, inputs: Tensor) -> Any:
        (height, width), pixels = self.token_px, inputs.permute(0, 2, 3, 1)
        squares = pixels.unfold(1, height, height).unfold(2, width, width).permute(0, 1, 2, 4, 5, 3)
        return super().forward(squares.flatten(3)).permute(0, 3, 1, 2)


class Int8(nn.Module):
    """A linear layer in 8 bits, with output in `dtype`. Its first input sets each channel's range."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.weight, self.bias = dtype, layer.weight.detach(), _bias(layer)

    def forward(self, inputs: Tensor) -> Any:
        if not self.weight.is_mkldnn:
            self._calibrate(inputs.flatten(0, -2).float())
        # torch has no vector instruction for float to uint8, but has one for each of these two steps.
        levels = torch.addcmul(self.offset, inputs, self.gain).clamp_(0, 255).short().byte()
        weights = self.weight, self.scales, self.zeros, self.bias
        return torch.ops.onednn.qlinear_pointwise(levels, 1.0, 0, *weights, 1.0, 0, self.dtype, *_NO_ACTIVATION)

    def _calibrate(self, values: Tensor) -> None:
        low, high, mean = values.amin(0), values.amax(0), values.mean(0)
        step = channel_steps(high - low)
        offset = 127.5 - (low + high) / 2 / step
        levels, self.scales = weight_levels((self.weight * step)[..., None])
        levels = levels[..., 0]
        # Pooling averages noise away, but not a shift. So the mean input is made to give exactly the right output.
        self.bias = nn.Parameter(self.bias + self.weight @ mean - self.scales * (levels @ (mean / step + offset)))
        self.gain, self.offset, self.zeros = 1 / step, offset + 0.5, torch.zeros(len(levels), dtype=torch.int64)
        self.weight = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), list(values.shape))


def channel_steps(spans: Tensor) -> Tensor:
    """The value of one of 255 levels, for channels whose values span this much."""
    spans = spans.clamp_min(1e-6)
    return spans.max() * (spans / spans.max()).clamp_min(0.01) ** SMOOTHING / 255


def weight_levels(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Weights (outputs, inputs, positions) as whole numbers within ±127, and each output's value of one level.

    Each rounding error is carried to the next position. Neighbouring pixels are alike, so the errors then cancel.
    """
    scales = weight.abs().amax((1, 2)).clamp_min(1e-12) / 126
    sums = (weight / scales[:, None, None]).cumsum(2).round()
    return sums.diff(dim=2, prepend=torch.zeros_like(sums[..., :1])), scales


def _bias(layer: Any) -> nn.Parameter:
    return nn.Parameter(torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach())
