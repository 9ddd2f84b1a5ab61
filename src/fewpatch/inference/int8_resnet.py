"""A ResNet that stays in 8 bits from pixels to pooling.

Each convolution writes bytes, with its batch norm, shortcut and ReLU fused in. Converting to floats and back between
layers would take nearly as long as the convolutions do.
"""

from dataclasses import dataclass
from typing import Any

import torch
from timm.models import ResNet
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fewpatch.inference.kernels import channel_steps, weight_levels
from fewpatch.model.encoder import Encoded, Encoder
from fewpatch.model.pixels import to_unit

_SIGNED_ZERO = 128
_ROWS_IN_INT16 = 128


def is_plain_resnet(encoder: Encoder) -> bool:
    """Whether the network is made as torchvision's ResNets are, with or without the max-pool."""
    network, plain = encoder.network, (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential)
    return (
        type(network) is ResNet
        and type(network.conv1) is nn.Conv2d
        and type(network.maxpool) in (nn.MaxPool2d, nn.Identity)
        and all(
            type(layer) in plain for stage in _stages(network) for block in stage for layer in list(block.modules())[1:]
        )
    )


@dataclass(frozen=True, eq=False)
class _Maps:
    """Feature maps of the calibration patches: `exact` is about `levels` times each channel's `step`."""

    exact: Tensor
    levels: Tensor
    step: Tensor


class _Conv:
    """A convolution from bytes to bytes. Both sides' steps are folded into its weights."""

    def __init__(self, conv: nn.Conv2d, inputs: _Maps, step: Tensor, padded: bool = False) -> None:
        outputs, groups = conv.out_channels, conv.groups
        self.geometry = conv.stride, (0, 0) if padded else conv.padding, conv.dilation, groups
        weight = conv.weight.reshape(groups, outputs // groups, conv.weight.shape[1], -1)
        levels, scales = weight_levels((weight * inputs.step.view(groups, 1, -1, 1)).flatten(0, 1))

        def response(weight: Tensor, maps: Tensor) -> Tensor:
            return (weight * maps.mean((0, 2, 3), dtype=torch.float32).view(groups, 1, -1, 1)).sum((2, 3)).flatten()

        # The mean input is made to give exactly the right output. For the stem, this also takes in the normalisation.
        shift = response(weight, inputs.exact) - scales * response(levels.view(weight.shape), inputs.levels)
        bias, scales = shift + conv.get_parameter("bias"), scales / step
        packed = torch.ops.onednn.qconv_prepack(
            levels.to(torch.int8).reshape(conv.weight.shape), scales, 1.0, 0, *self.geometry, list(inputs.levels.shape)
        )
        self.weights, self.bias = (1.0, 0, packed, scales, torch.zeros(outputs, dtype=torch.int64)), bias / step

    def __call__(self, levels: Tensor, scale: float = 1.0, zero: int = 0, activation: str = "relu") -> Any:
        output: tuple[object, ...] = scale, zero, torch.uint8, activation, [], ""
        return torch.ops.onednn.qconv_pointwise(levels, *self.weights, self.bias, *self.geometry, *output)

    def onto(self, levels: Tensor, shortcut: Tensor, scale: float, zero: int) -> Any:
        """The ReLU of this convolution plus `shortcut`, written over that."""
        output: tuple[object, ...] = 1.0, 0, torch.uint8, scale, zero, "sum", None, "relu", [], ""
        return torch.ops.onednn.qconv2d_pointwise.binary(
            levels, *self.weights, shortcut, self.bias, *self.geometry, *output
        )


class _Block:
    """A residual block whose output has `step`. Without a convolution on its shortcut, its input must have it too."""

    def __init__(self, block: Any, inputs: _Maps, step: Tensor) -> None:
        numbers = [number for number in (1, 2, 3) if hasattr(block, f"conv{number}")]
        *inner, last = (fuse_conv_bn_eval(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers)
        self.inner, maps = [], inputs
        for conv in inner:
            exact = conv(maps.exact).relu()
            own = _steps(exact)
            self.inner.append(_Conv(conv, maps, own))
            maps = _Maps(exact, self.inner[-1](maps.levels), own)
        self.last, self.shortcut, self.scale, self.zero = _Conv(last, maps, step), None, 1.0, 0
        if block.downsample is not None:
            conv = fuse_conv_bn_eval(*block.downsample)
            reach = float((conv(inputs.exact).abs().amax((0, 2, 3)) / step).max())
            self.shortcut, self.scale, self.zero = _Conv(conv, inputs, step), max(reach / 127, 1e-6), _SIGNED_ZERO

    def __call__(self, levels: Tensor) -> Any:
        shortcut = self.shortcut(levels, self.scale, self.zero, "none") if self.shortcut else levels
        for conv in self.inner:
            levels = conv(levels)
        return self.last.onto(levels, shortcut, self.scale, self.zero)


class Int8ResNet:
    """Maps uint8 (batch, side, side, 3) to the encoder's features, over the ranges that `calibration` patches give."""

    @torch.no_grad()
    def __init__(self, encoder: Encoder, calibration: Tensor) -> None:
        self.encoder, network = encoder, encoder.network
        self._wanted = encoder.indices or [len(_stages(network))]
        self.has_pool = type(network.maxpool) is nn.MaxPool2d
        self.border_px, self.border = network.conv1.padding[0], (255 * encoder.mean).round().byte()
        stem = fuse_conv_bn_eval(network.conv1, network.bn1)
        images = (encoder.resize(to_unit(calibration)) - encoder.mean) / encoder.std
        outputs = [[stem(images).relu()]]  # of each block of each stage, after the stem's
        exact = network.maxpool(outputs[0][0])
        for stage in _stages(network):
            outputs.append([])
            for block in stage:
                exact = block(exact)
                outputs[-1].append(exact)
        # A stage's blocks add onto one stream, so they share their steps. The first stage may add onto the stem's.
        self.steps = [_steps(*stage) for stage in outputs]
        if network.layer1[0].downsample is None:
            self.steps[0] = self.steps[1] = _steps(*outputs[0], *outputs[1])

        levels = self._padded(self._levels(calibration))
        bordered = (levels / 255 - encoder.mean) / encoder.std
        self.stem = _Conv(stem, _Maps(bordered, levels, 1 / (255 * encoder.std.flatten())), self.steps[0], padded=True)
        maps = _Maps(network.maxpool(outputs[0][0]), self._pooled(self.stem(levels)), self.steps[0])
        self.stages: list[list[_Block]] = []
        for stage, exacts, step in zip(_stages(network), outputs[1:], self.steps[1:], strict=True):
            self.stages.append([])
            for block, exact in zip(stage, exacts, strict=True):
                self.stages[-1].append(_Block(block, maps, step))
                maps = _Maps(exact, self.stages[-1][-1](maps.levels), step)

    def __call__(self, pixels: Tensor, readout: Tensor | None = None) -> Tensor:
        if readout is not None:  # it will meet levels, so it takes in their steps
            readout = readout * torch.cat([self.steps[index] for index in self._wanted])[:, None]
        return self.encoder.encode(self._run_network, self._levels(pixels), readout)

    def _run_network(self, levels: Tensor) -> Encoded:
        outputs = [self.stem(self._padded(levels))]
        levels = self._pooled(outputs[0])
        for stage in self.stages[: max(self._wanted)]:
            # A stage with no convolution on its shortcut writes over its input.
            levels = levels.clone() if levels is outputs[-1] and not stage[0].shortcut else levels
            for block in stage:
                levels = block(levels)
            outputs.append(levels)
        means = [_mean(outputs[index]) * self.steps[index] for index in self._wanted]
        return torch.cat(means, dim=1), [outputs[index] for index in self._wanted]

    def _levels(self, pixels: Tensor) -> Tensor:
        levels = pixels.permute(0, 3, 1, 2)
        return (
            levels if levels.shape[-1] == self.encoder.input_px else self.encoder.resize(levels.float()).round().byte()
        )

    def _padded(self, levels: Tensor) -> Tensor:
        """The stem pads normalised pixels with zero, which is the mean colour."""
        edge, side = self.border_px, levels.shape[-1]
        padded = self.border.view(3).repeat(len(levels), side + 2 * edge, side + 2 * edge, 1).permute(0, 3, 1, 2)
        padded[:, :, edge : edge + side, edge : edge + side] = levels
        return padded

    def _pooled(self, levels: Tensor) -> Tensor:
        """The 3 × 3 max-pool at stride 2, one axis at a time. torch's own takes no bytes."""
        for axis in (2, 3) if self.has_pool else ():
            lines = levels.transpose(0, axis)
            pooled, odd = lines[::2].clone(), lines[1::2]
            pooled[: len(odd)].clamp_min_(odd)
            pooled[1:].clamp_min_(odd[: len(pooled) - 1])
            levels = pooled.transpose(0, axis)
        return levels.contiguous(memory_format=torch.channels_last)


def _stages(network: Any) -> list[nn.Sequential]:
    return [network.layer1, network.layer2, network.layer3, network.layer4]


def _steps(*maps: Tensor) -> Tensor:
    return channel_steps(torch.stack([one.amax((0, 2, 3)) for one in maps]).amax(0))


def _mean(levels: Tensor) -> Tensor:
    """Over positions. Summing rows in 16 bits is three times as quick as in 32."""
    bands = levels.permute(0, 2, 3, 1).short().split(_ROWS_IN_INT16, dim=1)
    return torch.stack([band.sum(1, dtype=torch.int16).sum(1) for band in bands]).sum(0) / levels[0, 0].numel()
