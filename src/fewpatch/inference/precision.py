"""Choosing an encoder's runtime: the exact one, and the fastest that agrees with it.

The choice depends on the encoder and the device alone, never on timing or on the patches that will be run.
"""

import math
import threading
from pathlib import Path

import onnx
import torch
from cachetools import LRUCache, cached

from fewpatch import __version__
from fewpatch.console import log
from fewpatch.inference.devices import has_bf16
from fewpatch.inference.generated_patches import generate_patches
from fewpatch.inference.onnx_graph import Graph, export_graph, read_graph
from fewpatch.inference.quantise import quantise_graph, signed_weights_overflow
from fewpatch.inference.runtime import Runtime
from fewpatch.model.encoder import Encoder
from fewpatch.model.pixels import to_unit
from fewpatch.storage import cache
from fewpatch.storage.files import digest

GRAPH_CODE_VERSION = 3  # raise it with any change that gives another graph for the same encoder
MIN_EXPORTED_WEIGHTS = 1_000_000  # a smaller network is about as quick in torch, and would not repay the export
MAX_EXPORTED_WEIGHTS = 700_000_000  # the export holds several copies of them, which a laptop has no room for
CALIBRATION_PATCHES = 16
CHECKED_PATCHES = 8
# Errors in the features, as shares of how much those differ between patches.
MAX_EXPORT_ERROR = 1e-3
MAX_ROUNDING_ERROR = 0.1
KEPT_RUNTIMES = 2

_setting_up = threading.RLock()


def _name_runtime(encoder: Encoder, device: torch.device) -> tuple[str, torch.device]:
    return encoder.key(), device


@cached(LRUCache(KEPT_RUNTIMES), _name_runtime, _setting_up)
def exact_runtime(encoder: Encoder, device: torch.device) -> Runtime:
    """The runtime in float32. It is set up once in a process, and found again by the encoder's content."""
    return Runtime(encoder, device, graph=_find_exact_graph(encoder) if _suits_onnx(encoder, device) else None)


@cached(LRUCache(KEPT_RUNTIMES), _name_runtime, _setting_up)
def fast_runtime(encoder: Encoder, device: torch.device) -> Runtime:
    """The runtime in int8, or where torch runs the network in bfloat16, if that agrees on generated patches."""
    if _suits_onnx(encoder, device):
        path = _locate_graph(encoder, "int8-paired" if signed_weights_overflow() else "int8")
        graph = read_graph(path) or _make_int8_graph(encoder, path)
        if graph and not graph.is_empty:
            return Runtime(encoder, device, torch.int8, graph)
    exact = exact_runtime(encoder, device)
    if has_bf16(device) and not exact.uses_onnx:
        fast = Runtime(encoder, device, torch.bfloat16)
        if _measure_error(fast, exact) <= MAX_ROUNDING_ERROR:
            return fast
    return exact


def _suits_onnx(encoder: Encoder, device: torch.device) -> bool:
    weights = sum(weight.numel() for weight in encoder.parameters())
    return device.type == "cpu" and not encoder.is_throwaway and MIN_EXPORTED_WEIGHTS <= weights <= MAX_EXPORTED_WEIGHTS


def _locate_graph(encoder: Encoder, kind: str) -> Path:
    key = digest(__version__, GRAPH_CODE_VERSION, encoder.key())
    return cache.cache_folder() / "graphs" / key / f"{kind}.safetensors"


@cached(LRUCache(1), lambda encoder: encoder.key(), _setting_up)
def _find_exact_graph(encoder: Encoder) -> Graph | None:
    """The cached graph, or a new one. None for a network that ONNX Runtime cannot run, or runs to other results."""
    path = _locate_graph(encoder, "float32")
    graph = read_graph(path)
    if graph:
        return graph
    log.info("Preparing %s for the CPU. This happens once.", encoder.info.name)
    graph = _export_checked(encoder)
    if graph:
        graph.save(path)
    else:
        log.info("ONNX Runtime cannot run %s, so PyTorch does, more slowly.", encoder.info.name)
    return graph


def _export_checked(encoder: Encoder) -> Graph | None:
    plain = Runtime(encoder, torch.device("cpu"))
    try:
        with _setting_up:  # torch's exporter changes state that all threads share
            graph = export_graph(plain.encoder, plain.batch)
        exported = Runtime(encoder, plain.device, graph=graph)
        return graph if _measure_error(exported, plain) <= MAX_EXPORT_ERROR else None
    except Exception as error:  # the exporter passes on whatever a network's own code raises while it is traced
        log.debug("The export failed: %s", error)
        return None


def _make_int8_graph(encoder: Encoder, path: Path) -> Graph | None:
    """The graph in int8, which is cached at `path`. It is empty if its features would differ too much."""
    exact_graph, cpu = _find_exact_graph(encoder), torch.device("cpu")
    if exact_graph is None:
        return None
    exact = exact_runtime(encoder, cpu)
    count = exact.batch * math.ceil(CALIBRATION_PATCHES / exact.batch)
    pixels = generate_patches(CHECKED_PATCHES + count, encoder.input_px)[CHECKED_PATCHES:]
    graph = quantise_graph(exact_graph, exact.encoder.normalise(to_unit(torch.from_numpy(pixels))).split(exact.batch))
    if graph is None or not _measure_error(Runtime(encoder, cpu, torch.int8, graph), exact) <= MAX_ROUNDING_ERROR:
        log.info("%s does not suit int8, so it runs in float32.", encoder.info.name)
        graph = Graph(onnx.ModelProto(), {})
    graph.save(path)
    return graph


def _measure_error(runtime: Runtime, reference: Runtime) -> float:
    pixels = generate_patches(CHECKED_PATCHES, runtime.encoder.input_px)
    found, expected = runtime(pixels), reference(pixels)
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())
