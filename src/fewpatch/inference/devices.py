"""Choosing a device, and knowing which precisions it is fast at."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fewpatch.errors import FewpatchError, InputError
from fewpatch.gpus import find_gpus, usable_gpus

_gpu_in_use = threading.RLock()


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The named device; for "auto", a CUDA GPU that this torch can run on, else Apple's MPS, else the CPU."""
    if str(name) == "cpu":
        return torch.device("cpu")
    gpus = usable_gpus()
    usable = [*gpus, "mps", "cpu"] if torch.backends.mps.is_available() else [*gpus, "cpu"]
    if name == "auto":
        name = usable[0].partition(":")[0]
    if str(name) == "cuda" and gpus:
        # With no index, torch takes the current GPU, which the calling program may have chosen.
        return torch.device("cuda" if len(gpus) == len(find_gpus()) else gpus[0])
    if str(name) in usable or str(name).removesuffix(":0") in usable:
        return torch.device(name)
    remedy = f"Use auto, {', '.join(usable)}"
    for index in find_gpus():
        if str(name) in ("cuda", f"cuda:{index}"):
            raise InputError(
                f"--device {name}: torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}"
                f". {remedy}, or install a torch that has, from https://pytorch.org/get-started/locally/."
            )
    raise InputError(f"--device {name}: this machine has no such device. {remedy}.")


@contextmanager
def use_device(device: torch.device, memory_remedy: str) -> Iterator[None]:
    """Surround work on a device. On a GPU float32 is then exact, and a full memory says what to do.

    Threads take turns, since transfers from several at once can abort on MPS, and torch's flags are shared.
    """
    if device.type == "cpu":
        yield
        return
    try:
        with _gpu_in_use, _without_tf32():
            yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise FewpatchError(f"The GPU ran out of memory. {memory_remedy}, or use --device cpu.") from None


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether the error says that a GPU's memory is full."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 keeps 10 of float32's 23 bits. cuDNN uses it by default, and the calling program may ask for more."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    before = cudnn.conv.fp32_precision == "tf32", matmul.fp32_precision == "tf32"
    # torch has two sets of flags, and raises where they disagree.
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Where it only emulates it, float32 is several times faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16")) and _allows_bf16()


def _allows_bf16() -> bool:
    """Whether any limit that the user has put on oneDNN's instructions leaves it bfloat16."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    return any(part in limit for part in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
