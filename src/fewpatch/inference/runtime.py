"""Runtime: an encoder made ready for one device and precision, and the loop that feeds it a PatchSet."""

import copy
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from fewpatch.inference.devices import is_out_of_memory, use_device
from fewpatch.inference.onnx_graph import Graph
from fewpatch.model.encoder import Encoded, Encoder
from fewpatch.model.pixels import choose_layout, to_unit
from fewpatch.patches.patchset import Mask, PatchSet, Rows, split_rows
from fewpatch.slides.readers.pyramid import Pixels
from fewpatch.threads import READ_THREADS, map_in_threads

Precision = Literal["auto", "float32"]

GPU_BATCH = 256
CPU_BATCH_PX = 4 * 224**2  # a batch's activations then stay in the cache
MAX_CPU_BATCH = 16
CPU_CHUNK = 64
MEMORY_REMEDY = "Close other programs that use it, choose a smaller --backbone"

_starting = threading.Lock()


class Runtime:
    """One way to turn uint8 patches (n, side, side, 3) into float32 features (n, width), which arrive on the CPU.

    ONNX Runtime runs the encoder's `graph` if one is given, and else torch runs its network in `dtype`. Threads may
    share it.
    """

    def __init__(
        self, encoder: Encoder, device: torch.device, dtype: torch.dtype = torch.float32, graph: Graph | None = None
    ) -> None:
        self.name, self.device = str(dtype).removeprefix("torch."), device
        cpu_batch = min(math.ceil(CPU_BATCH_PX / encoder.input_px**2), MAX_CPU_BATCH)
        self.batch = cpu_batch if device.type == "cpu" else GPU_BATCH
        self.uses_onnx = graph is not None
        self.has_int8_convolutions = graph is not None and graph.has_int8_convolutions
        self._session = graph.open() if graph else None
        if graph:
            self.encoder = copy.deepcopy(encoder, {id(encoder.network): nn.Identity()}).eval().to(device)
        else:
            with use_device(device, MEMORY_REMEDY):
                self.encoder = copy.deepcopy(encoder).eval().to(device)
                self.encoder.network.to(dtype=dtype, memory_format=choose_layout(device))

    def __call__(self, pixels: Pixels) -> Tensor:
        return self.start(pixels)()

    def start(self, pixels: Pixels, readout: Tensor | None = None) -> Callable[[], Tensor]:
        """Begin the work, and return the function that waits for its result. `readout` is as in `Encoder.forward`."""
        if self.device.type == "cpu":
            streams, count = _get_streams(), len(pixels)
            futures = [streams.submit(self._run, batch, readout) for batch in self._split_batches(pixels)]
            return lambda: torch.from_numpy(np.concatenate([future.result().numpy() for future in futures])[:count])
        with use_device(self.device, MEMORY_REMEDY):
            while True:
                try:
                    return self._start_on_gpu(pixels, readout)
                except RuntimeError as error:
                    if self.batch == 1 or not is_out_of_memory(error):
                        raise
                self.batch //= 2

    def _start_on_gpu(self, pixels: Pixels, readout: Tensor | None) -> Callable[[], Tensor]:
        cuda = self.device.type == "cuda"
        batches = (batch.pin_memory() if cuda else batch for batch in self._split_batches(pixels))
        readout = None if readout is None else readout.to(self.device)
        outputs = [self._run(batch.to(self.device, non_blocking=cuda), readout) for batch in batches]
        features = torch.cat(outputs)[: len(pixels)].to("cpu", non_blocking=cuda)
        arrived = torch.cuda.current_stream(self.device).record_event() if cuda else None

        def wait() -> Tensor:
            if arrived is not None:
                arrived.synchronize()
            return features

        return wait

    def _split_batches(self, pixels: Pixels) -> tuple[Tensor, ...]:
        """Kernels differ with the batch's size. Padding the last keeps a patch's features the same in any company."""
        if len(pixels) % self.batch:
            pixels = np.resize(pixels, (self.batch * math.ceil(len(pixels) / self.batch), *pixels.shape[1:]))
        return tuple(torch.from_numpy(pixels).split(self.batch))

    @torch.no_grad()
    def _run(self, pixels: Tensor, readout: Tensor | None) -> Tensor:
        if self._session:  # it takes one colour after another, and bytes are the cheapest to rearrange
            pixels = pixels.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
        return self.encoder.encode(self._run_network, self.encoder.normalise(to_unit(pixels)), readout)

    def _run_network(self, images: Tensor) -> Encoded:
        if self._session is None:
            return self.encoder.run_network(images)
        features, *maps = self._session(images)
        return features, maps


def run_encoder(
    runtime: Runtime, patches: PatchSet, readout: Tensor | None = None
) -> Iterator[tuple[Rows, Tensor, Mask]]:
    """Positions, their features and which were valid, some at a time and in order. Later ones are read meanwhile."""
    on_cpu, threads = runtime.device.type == "cpu", torch.get_num_threads()
    batches = max(math.ceil(CPU_CHUNK / runtime.batch), threads) if on_cpu else 1
    chunks = split_rows(len(patches), batches * runtime.batch)
    readers = min(math.ceil(threads / (4 if on_cpu else 1)), READ_THREADS)
    started: deque[tuple[Rows, Callable[[], Tensor], Mask]] = deque()
    for rows, (pixels, valid) in zip(chunks, map_in_threads(patches.read_checked, chunks, readers), strict=True):
        started.append((rows, runtime.start(pixels, readout), valid))
        if len(started) > 1:
            rows, wait, valid = started.popleft()
            yield rows, wait(), valid
    for rows, wait, valid in started:
        yield rows, wait(), valid


def _get_streams() -> ThreadPoolExecutor:
    with _starting:
        return _start_streams(torch.get_num_threads(), os.getpid())


@cache
def _start_streams(threads: int, process: int) -> ThreadPoolExecutor:
    """Threads that each take whole batches, which beats sharing each layer among cores. A forked child has its own."""
    # glibc hands large freed blocks back to the system, and pays to fault them in again, until it has seen one larger.
    np.empty(31 << 20, np.uint8)
    pool, together = ThreadPoolExecutor(threads, "fewpatch-stream"), threading.Barrier(threads)

    def limit(_: int) -> None:
        torch.get_num_threads()  # a thread takes the process's count on first use, so that must come first
        torch.set_num_threads(1)
        together.wait()

    list(pool.map(limit, range(threads)))
    torch.set_num_threads(threads)  # the streams keep their count; threads made from now on get this one again
    return pool
