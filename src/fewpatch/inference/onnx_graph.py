"""An encoder's network as an ONNX graph: exporting it, running it in ONNX Runtime, and keeping it in the cache."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpatch.model.encoder import Encoder
from fewpatch.storage import cache
from fewpatch.storage.formats import Arrays, DamagedFile, FileFormat

GRAPH_FORMAT = FileFormat("graph", 1)
OPSET = 20  # the first with GELU as one operator
INPUT = "images"
INLINE_BYTES = 1024  # ONNX Runtime reads shapes and axes from within the graph
_NODES = "/nodes"


@dataclass(frozen=True, eq=False)
class Graph:
    """From one batch of normalised images to features, then feature maps.

    The `weights` are kept apart from the `model`, since ONNX cannot hold more than 2 GB.
    """

    model: Any
    weights: Arrays

    def open(self, outputs: Sequence[str] = ()) -> Callable[[Tensor], list[Tensor]]:
        """The function that runs the graph on the calling thread, and gives these `outputs` or the graph's own."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        if outputs:
            del model.graph.output[:]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        large = {}
        for name, array in self.weights.items():
            if array.nbytes <= INLINE_BYTES:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                continue
            large[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
            stub = model.graph.initializer.add(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
            stub.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            stub.external_data.add(key="location", value="memory")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if large:
            options.add_external_initializers(list(large), list(large.values()))
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        session.kept_weights = large  # it may go on reading their memory
        return lambda images: [torch.from_numpy(one) for one in session.run(None, {INPUT: images.contiguous().numpy()})]

    @property
    def is_empty(self) -> bool:
        """An empty graph in the cache records that the network does not suit int8."""
        return not self.model.graph.node

    @property
    def has_int8_convolutions(self) -> bool:
        return any(node.op_type == "QLinearConv" for node in self.model.graph.node)

    def save(self, path: Path) -> None:
        """Keep the graph in the cache. If that cannot be written, the next run only makes the graph again."""
        nodes = np.frombuffer(self.model.SerializeToString(), np.uint8)
        with suppress(cache.CacheError):
            cache.write(GRAPH_FORMAT, path, {}, {**self.weights, _NODES: nodes})


def read_graph(path: Path) -> Graph | None:
    """The cached graph, unless it is missing or damaged."""
    try:
        weights = cache.read(GRAPH_FORMAT, path)
    except DamagedFile:
        return None
    return Graph(onnx.ModelProto.FromString(weights.pop(_NODES).tobytes()), weights)


class _Exported(nn.Module):
    """Large feature maps are shrunk to the tokens' grid within the graph, which spares copying them out."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, maps = self.encoder.run_network(images)
        side = self.encoder.token_side
        if not side:
            return (features,)
        return features, *(F.avg_pool2d(one, one.shape[-1] // side) if _shrinks(one, side) else one for one in maps)


def _shrinks(one: Tensor, side: int) -> bool:
    return one.shape[-1] > side and one.shape[-1] % side == 0


def export_graph(encoder: Encoder, batch: int) -> Graph:
    """The float32 graph for batches of exactly this size, of an encoder that is on the CPU and not in training."""
    example = torch.zeros(batch, 3, encoder.input_px, encoder.input_px)
    with _silence_exporter(), torch.no_grad():
        exported = torch.export.export(_Exported(encoder).eval(), (example,))
        program: Any = torch.onnx.export(exported, input_names=[INPUT], opset_version=OPSET, verbose=False)
    initializers = program.model.graph.initializers
    weights = {name: np.require(value.const_value.numpy(), requirements="C") for name, value in initializers.items()}
    initializers.clear()
    model = program.model_proto
    del model.graph.value_info[:]
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which are most of the graph's size
    return Graph(model, weights)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """It warns of much that does not matter, and prints a whole graph when it fails. Its result is checked by use."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
