"""Running an encoder over a PatchSet at the lowest precision that agrees with float32 on those patches."""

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
from cachetools import LRUCache, cached
from timm.models import VisionTransformer
from torch import Tensor
from torch.nn import functional as F

from fewpatch.console import log
from fewpatch.inference.devices import has_bf16, has_int8, has_onednn, use_device
from fewpatch.inference.int8_resnet import Int8ResNet, is_plain_resnet
from fewpatch.inference.kernels import can_rebuild, rebuild_for_onednn
from fewpatch.model.encoder import Encoder
from fewpatch.model.pixels import choose_layout, to_unit
from fewpatch.patches.patchset import Mask, PatchSet, Rows, split_rows
from fewpatch.slides.colours import STAINS
from fewpatch.slides.readers.pyramid import Pixels
from fewpatch.threads import READ_THREADS, map_in_threads

Precision = Literal["auto", "float32"]

GPU_BATCH = 256
CPU_BATCH_PX = 4 * 224**2  # a batch's activations then stay in the cache
CPU_CHUNK = 64
MAX_STREAMS = 8  # more would queue for Python's lock
KEPT_RUNTIMES = 4
INT8_PATCHES = 1024  # fewer would not repay calibration and its check
CALIBRATION_PATCHES = 12
GENERATED_PATCHES = 4
MEMORY_REMEDY = "Close other programs that use it, choose a smaller --backbone"

_setting_up = threading.RLock()


class Runtime:
    """One way to turn uint8 patches (n, side, side, 3) into float32 features (n, width) on the CPU.

    With `calibration` patches it computes in int8, over the ranges that those give. Threads may share it.
    """

    def __init__(
        self, encoder: Encoder, device: torch.device, dtype: torch.dtype, calibration: Pixels | None = None
    ) -> None:
        self.name = str(dtype).removeprefix("torch.") if calibration is None else "int8"
        self.device = device
        side = encoder.input_px
        self.batch = min(math.ceil(CPU_BATCH_PX / side**2), 16) if device.type == "cpu" else GPU_BATCH
        self._resnet: Int8ResNet | None = None
        if calibration is not None and is_plain_resnet(encoder):
            self.batch = min(2 * self.batch, 16)  # its activations are smaller
            self._resnet = _get_streams().submit(Int8ResNet, encoder, torch.from_numpy(calibration)).result()
        elif has_onednn(device) and can_rebuild(encoder):
            self.encoder = rebuild_for_onednn(encoder, dtype, int8=calibration is not None)
            first = np.zeros((self.batch, side, side, 3), np.uint8) if calibration is None else calibration
            _get_streams().submit(self._run, torch.from_numpy(first)).result()
        else:
            with use_device(device, MEMORY_REMEDY):
                self.encoder = copy.deepcopy(encoder).eval().to(device)
                self.encoder.network.to(dtype=dtype, memory_format=choose_layout(device))

    def __call__(self, pixels: Pixels) -> Tensor:
        return self.start(pixels)()

    def start(self, pixels: Pixels, readout: Tensor | None = None) -> Callable[[], Tensor]:
        """Begin the work, and return the function that waits for its result. `readout` is as in `Encoder.forward`."""
        count = len(pixels)
        if count % self.batch:
            # Kernels differ with the batch's size. Padding keeps a patch's features the same in any company.
            pixels = np.resize(pixels, (self.batch * math.ceil(count / self.batch), *pixels.shape[1:]))
        batches = torch.from_numpy(pixels).split(self.batch)
        if self.device.type == "cpu":
            streams = _get_streams()
            futures = [streams.submit(self._run, batch, readout) for batch in batches]
            return lambda: torch.from_numpy(np.concatenate([future.result().numpy() for future in futures])[:count])
        cuda = self.device.type == "cuda"
        with use_device(self.device, MEMORY_REMEDY):
            sent = ((batch.pin_memory() if cuda else batch).to(self.device, non_blocking=cuda) for batch in batches)
            readout = None if readout is None else readout.to(self.device)
            features = torch.cat([self._run(batch, readout) for batch in sent])[:count].to("cpu", non_blocking=cuda)
        arrived = torch.cuda.current_stream(self.device).record_event() if cuda else None

        def wait() -> Tensor:
            if arrived is not None:
                arrived.synchronize()
            return features

        return wait

    @torch.no_grad()
    def _run(self, pixels: Tensor, readout: Tensor | None = None) -> Tensor:
        features: Tensor = self._resnet(pixels, readout) if self._resnet else self.encoder(to_unit(pixels), readout)
        return features


def choose_runtime(
    encoder: Encoder,
    patches: PatchSet,
    device: torch.device,
    precision: Precision,
    agrees: Callable[[Tensor, Tensor], bool],
    checked: int,
    allow_int8: bool = False,
) -> Runtime:
    """The fastest runtime for which `agrees(its features, float32's)` on `checked` patches spread over the set.

    The choice never depends on timing. int8 is calibrated on other patches of the set, so it must not feed a cache.
    """
    exact = cached_runtime(encoder, device, torch.float32)
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    candidates: list[Callable[[], Runtime]] = []
    suits_int8 = is_plain_resnet(encoder) or (type(encoder.network) is VisionTransformer and can_rebuild(encoder))
    if allow_int8 and len(patches) >= INT8_PATCHES and has_int8(device) and has_onednn(device) and suits_int8:
        candidates.append(lambda: Runtime(encoder, device, dtype, _draw_calibration(patches)))
    if dtype != torch.float32:
        candidates.append(lambda: cached_runtime(encoder, device, dtype))
    if precision == "float32" or not candidates:
        return exact
    sample = patches.read(np.unique(np.linspace(0, len(patches) - 1, checked).astype(int)))
    expected = cache(exact.start(sample))
    for make in candidates:
        fast = make()
        if agrees(fast(sample), expected()):
            return fast
        log.info("%s disagrees with float32 on these patches, so a higher precision is used.", fast.name)
    return exact


@cached(LRUCache(KEPT_RUNTIMES), key=lambda encoder, device, dtype: (encoder.key(), device, dtype), lock=_setting_up)
def cached_runtime(encoder: Encoder, device: torch.device, dtype: torch.dtype) -> Runtime:
    """A runtime that is set up once in a process, and found again by the encoder's content."""
    return Runtime(encoder, device, dtype)


def run_encoder(
    runtime: Runtime, patches: PatchSet, readout: Tensor | None = None
) -> Iterator[tuple[Rows, Tensor, Mask]]:
    """Positions, their features and which were valid, some at a time and in order. Later ones are read meanwhile."""
    on_cpu = runtime.device.type == "cpu"
    chunks = split_rows(len(patches), runtime.batch * math.ceil(CPU_CHUNK / runtime.batch) if on_cpu else runtime.batch)
    readers = min(math.ceil(torch.get_num_threads() / (4 if on_cpu else 1)), READ_THREADS)
    started: deque[tuple[Rows, Callable[[], Tensor], Mask]] = deque()
    for rows, (pixels, valid) in zip(chunks, map_in_threads(patches.read_checked, chunks, readers), strict=True):
        started.append((rows, runtime.start(pixels, readout), valid))
        if len(started) > 1:
            rows, wait, valid = started.popleft()
            yield rows, wait(), valid
    for rows, wait, valid in started:
        yield rows, wait(), valid


def generate_patches(count: int, side_px: int) -> Pixels:
    """Blotches of stain at every scale and strength, the same on every call. They look like no real tissue."""
    rng = np.random.default_rng(0)

    def noise(grain_px: int) -> Tensor:
        coarse = rng.normal(size=(count, 3, side_px // grain_px + 2, side_px // grain_px + 2))
        return F.interpolate(torch.from_numpy(coarse * rng.random((count, 1, 1, 1))), size=side_px, mode="bicubic")

    field = torch.stack([noise(grain_px) for grain_px in (2, 4, 8, 16, 32)]).sum(0).permute(0, 2, 3, 1).numpy()
    contrast, level = rng.uniform(1, 4, (count, 1, 1, 3)), rng.uniform(-3, 1, (count, 1, 1, 3))
    cover = 1 / (1 + np.exp(-contrast * field / field.std((1, 2, 3), keepdims=True) - level))
    amounts = cover * np.linspace(0.2, 1, count).reshape(-1, 1, 1, 1) * (2.5, 1.5, 0.2)
    return np.ascontiguousarray(245 * np.exp(-amounts @ STAINS), np.uint8)


def _draw_calibration(patches: PatchSet) -> Pixels:
    """Patches that the check does not use. Generated ones widen the ranges for tissue too rare to be in a sample."""
    rows = ((np.arange(CALIBRATION_PATCHES) + 0.5) * len(patches) / CALIBRATION_PATCHES).astype(int)
    return np.concatenate([patches.read(rows), generate_patches(GENERATED_PATCHES, patches.size_px)])


def _get_streams() -> ThreadPoolExecutor:
    with _setting_up:
        return _start_streams(torch.get_num_threads(), os.getpid())


@cache
def _start_streams(threads: int, process: int) -> ThreadPoolExecutor:
    """Threads that each take whole batches, which beats sharing each layer among cores. A forked child has its own."""
    # glibc hands large freed blocks back to the system, and pays to fault them in again, until it has seen one larger.
    np.empty(31 << 20, np.uint8)
    each = math.ceil(threads / MAX_STREAMS)
    count = threads // each
    pool, together = ThreadPoolExecutor(count, "fewpatch-stream"), threading.Barrier(count)

    def limit(_: int) -> None:
        torch.get_num_threads()  # a thread takes the process's count on first use, so that must come first
        torch.set_num_threads(each)
        together.wait()

    list(pool.map(limit, range(count)))
    torch.set_num_threads(threads)  # the streams keep their count; threads made from now on get this one again
    return pool
