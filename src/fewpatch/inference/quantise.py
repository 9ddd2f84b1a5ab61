"""Rewriting an ONNX graph so that its heavy layers use ONNX Runtime's int8 operators.

A transformer's linear layers scale each token by its own range, so nothing is ever clipped. A CNN stays in bytes from
layer to layer, over fixed ranges. All that is fixed comes from the calibration images, never from a user's patches.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import torch
from torch import Tensor

from fewpatch.inference.onnx_graph import INPUT, OPSET, Graph

Floats = npt.NDArray[np.float32]

# Channels differ widely in range. Dividing each by this power of its range shares the cost of that between inputs and
# weights (Xiao et al., SmoothQuant, 2023).
SMOOTHING = 0.5
MIN_CHANNELS = 8  # a convolution over fewer, such as the one over the pixels, gains little and stays exact
GELU_MIN = -0.17
GELU_ZERO = 24  # the level of 0 after a GELU, which leaves most levels to positive values
_ORT = "com.microsoft"


@dataclass(frozen=True, eq=False)
class _Seen:
    """Each of a tensor's channels' extremes and mean over the calibration images."""

    low: Floats
    high: Floats
    mean: Floats


def quantise_graph(graph: Graph, batches: Sequence[Tensor]) -> Graph | None:
    """The graph in int8, calibrated on batches of normalised images. None if it has no layer that would gain."""
    weighted = [node for node in graph.model.graph.node if len(node.input) > 1 and node.input[1] in graph.weights]
    linear = [node for node in weighted if node.op_type == "MatMul" and graph.weights[node.input[1]].ndim == 2]
    convolutions = [
        node for node in weighted if node.op_type == "Conv" and graph.weights[node.input[1]].shape[1] >= MIN_CHANNELS
    ]
    if linear:
        return _LinearRewriter(graph, linear, batches).rewrite()
    return _ConvolutionRewriter(graph, convolutions, batches).rewrite() if convolutions else None


def weight_levels(weight: Floats) -> tuple[Floats, Floats]:
    """Weights (outputs, inputs, positions) as whole numbers within ±127, and each output's value of one level.

    Each rounding error is carried to the next position. Neighbouring pixels are alike, so the errors then cancel.
    """
    sizes = np.abs(weight)
    if signed_weights_overflow():
        sizes = np.maximum(sizes, _add_pairs(weight))
    scales = sizes.max((1, 2)).clip(min=1e-12) / 126
    sums = (weight / scales[:, None, None]).cumsum(2).round()
    return np.diff(sums, axis=2, prepend=np.float32(0)), scales


def _add_pairs(weight: Floats) -> Floats:
    """A bound on the sum of each weight and the one that it is paired with. Within 128 levels, no pair overflows."""
    if weight.shape[1] % 2:  # pairs then span positions
        return np.asarray(2 * np.abs(weight))
    return np.asarray(np.abs(weight[:, 0::2] + weight[:, 1::2]).repeat(2, axis=1))


@cache
def signed_weights_overflow() -> bool:
    """Without VNNI, x86 adds the products of inputs 0 and 1, 2 and 3, and so on, in only 16 bits."""
    nodes = [
        onnx.helper.make_node("Cast", [INPUT], ["levels"], to=onnx.TensorProto.UINT8),
        onnx.helper.make_node("MatMulInteger", ["levels", "weight"], ["sums"]),
    ]
    inputs = [onnx.helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, (16, 16))]
    model = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(nodes, "probe", inputs, []), opset_imports=[onnx.helper.make_opsetid("", OPSET)]
    )
    run = Graph(model, {"weight": np.full((16, 16), 127, np.int8)}).open(["sums"])
    return bool((run(torch.full((16, 16), 255.0))[0] != 16 * 255 * 127).any())


class _Writer:
    """A new graph, written a node at a time."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._weights = graph, dict(graph.weights)
        self.nodes: list[Any] = []

    def add(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input is a tensor's name, or a constant."""
        names = [one if isinstance(one, str) else self._add_constant(one) for one in inputs]
        output = output or f"int8/{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        name = f"int8/constant{len(self._weights)}"
        self._weights[name] = np.require(value, requirements="C")
        return name

    def finish(self) -> Graph:
        model = onnx.ModelProto()
        model.CopyFrom(self._graph.model)
        del model.graph.node[:]
        model.graph.node.extend(self.nodes)
        model.opset_import.append(onnx.helper.make_opsetid(_ORT, 1))
        used = {name for node in self.nodes for name in node.input}
        return Graph(model, {name: array for name, array in self._weights.items() if name in used})


class _LinearRewriter:
    """Each linear layer takes floats, multiplies in bytes, and gives floats."""

    def __init__(self, graph: Graph, layers: list[Any], batches: Sequence[Tensor]) -> None:
        self.graph, self.writer = graph, _Writer(graph)
        self.outputs = {node.output[0] for node in layers}
        self.seen = _observe(graph, (node.input[0] for node in layers), batches, channel_axis=-1)
        self.from_gelu = {node.output[0] for node in graph.model.graph.node if node.op_type == "Gelu"}

    def rewrite(self) -> Graph:
        for node in self.graph.model.graph.node:
            if node.output[0] in self.outputs:
                self._add_linear(node)
            else:
                self.writer.nodes.append(node)
        return self.writer.finish()

    def _add_linear(self, node: Any) -> None:
        add, seen, weight = self.writer.add, self.seen[node.input[0]], self.graph.weights[node.input[1]]
        tokens = node.input[0]
        if tokens in self.from_gelu:
            zero, least = GELU_ZERO, -GELU_MIN * (255 - GELU_ZERO) / GELU_ZERO
            sizes = tokens
        else:
            zero, least = 128, 1e-12
            reach = np.maximum(seen.high, -seen.low).clip(min=1e-12)
            divisors = (reach / reach.max()).clip(min=0.01) ** SMOOTHING
            tokens, weight = add("Mul", tokens, 1 / divisors), weight * divisors[:, None]
            sizes = add("Abs", tokens)
        largest = add("Max", add("ReduceMax", sizes, np.array([-1])), np.float32(least))
        step = np.float32(1 / (255 - zero))
        levels = add("QuantizeLinear", add("Div", tokens, largest), step, np.uint8(zero))
        whole, scales = weight_levels(weight.T[..., None])
        stored = whole[..., 0].T.astype(np.int8)
        product = add("MatMulIntegerToFloat", levels, stored, step, scales, np.uint8(zero), np.int8(0), domain=_ORT)
        add("Mul", product, largest, output=node.output[0])


class _ConvolutionRewriter:
    """Convolutions and the sums of their outputs pass bytes to each other. Other nodes get floats."""

    def __init__(self, graph: Graph, layers: list[Any], batches: Sequence[Tensor]) -> None:
        self.graph, self.writer, nodes = graph, _Writer(graph), graph.model.graph.node
        self.outputs = {node.output[0] for node in layers}
        uses = Counter([name for node in nodes for name in node.input] + [one.name for one in graph.model.graph.output])
        # Bytes that start at 0 clip as a ReLU does, so the layer before one can write its output.
        self.relus = {n.input[0]: n.output[0] for n in nodes if n.op_type == "Relu" and uses[n.input[0]] == 1}
        self.sums: set[str] = set()
        for node in nodes:
            made_in_bytes = {self.relus.get(name, name) for name in self.outputs | self.sums}
            if node.op_type == "Add" and made_in_bytes & {*node.input} and not graph.weights.keys() & {*node.input}:
                self.sums.add(node.output[0])
        wanted = [node.input[0] for node in layers] + [self.relus.get(name, name) for name in self.outputs | self.sums]
        wanted += [name for node in nodes if node.output[0] in self.sums for name in node.input]
        self.seen = _observe(graph, wanted, batches, channel_axis=1)
        self.bytes: dict[str, str] = {}
        self.only_bytes: set[str] = set()

    def rewrite(self) -> Graph:
        for node in self.graph.model.graph.node:
            output = self.relus.get(node.output[0], node.output[0])
            if node.output[0] in self.outputs:
                self.bytes[output] = self._add_convolution(node, output)
                self.only_bytes.add(output)
            elif node.output[0] in self.sums:
                terms = (*self._as_bytes(node.input[0]), *self._as_bytes(node.input[1]))
                self.bytes[output] = self.writer.add("QLinearAdd", *terms, *self._choose_scale(output), domain=_ORT)
                self.only_bytes.add(output)
            elif node.output[0] not in self.only_bytes:
                self._restore_floats(node.input)
                self.writer.nodes.append(node)
        self._restore_floats(output.name for output in self.graph.model.graph.output)
        return self.writer.finish()

    def _add_convolution(self, node: Any, output: str) -> str:
        weight, *bias = (self.graph.weights[name] for name in node.input[1:] if name)
        attributes = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
        flat = weight.reshape(*weight.shape[:2], -1)
        whole, scales = weight_levels(flat)
        # Pooling averages noise away, but not a shift. So the mean input is made to give exactly the right output.
        groups = attributes.get("group", 1)
        means = self.seen[node.input[0]].mean.reshape(groups, -1).repeat(len(weight) // groups, 0)
        shift = ((flat - whole * scales[:, None, None]).sum(2) * means).sum(1) + sum(bias)
        levels, step, zero = self._as_bytes(node.input[0])
        stored = whole.reshape(weight.shape).astype(np.int8)
        shift = np.rint(shift / (step * scales)).clip(-(2**30), 2**30).astype(np.int32)
        inputs = levels, step, zero, stored, scales, np.int8(0), *self._choose_scale(output), shift
        return self.writer.add("QLinearConv", *inputs, **attributes)

    def _choose_scale(self, name: str) -> tuple[np.float32, np.uint8]:
        """The value of one level, and the level of 0."""
        low, high = min(self.seen[name].low.min(), 0), max(self.seen[name].high.max(), 1e-6)
        step = (high - low) / 255
        return np.float32(step), np.uint8(round(-low / step))

    def _as_bytes(self, name: str) -> tuple[str, np.float32, np.uint8]:
        if name not in self.bytes:
            self.bytes[name] = self.writer.add("QuantizeLinear", name, *self._choose_scale(name))
        return self.bytes[name], *self._choose_scale(name)

    def _restore_floats(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.only_bytes:
                self.writer.add("DequantizeLinear", *self._as_bytes(name), output=name)
                self.only_bytes.remove(name)


def _observe(graph: Graph, names: Iterable[str], batches: Sequence[Tensor], channel_axis: int) -> dict[str, _Seen]:
    distinct = sorted(set(names))
    run = graph.open(distinct)
    found: dict[str, list[Floats]] = {}
    for batch in batches:
        for name, values in zip(distinct, run(batch), strict=True):
            rows = values.movedim(channel_axis, -1).flatten(0, -2)
            found.setdefault(name, []).append(torch.stack([rows.amin(0), rows.amax(0), rows.mean(0)]).numpy())
    stacks = {name: np.stack(parts, axis=1) for name, parts in found.items()}
    return {name: _Seen(low.min(0), high.max(0), mean.mean(0)) for name, (low, high, mean) in stacks.items()}
