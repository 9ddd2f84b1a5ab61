"""Choosing a device, and knowing which precisions it is fast at."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fewpatch.errors import FewpatchError, InputError
from fewpatch.gpus import count_gpus


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The named device; for "auto", CUDA, else Apple's MPS, else the CPU."""
    present = {"cuda": count_gpus(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = next(kind for kind, count in present.items() if count)
    kind, _, index = str(name).partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= present.get(kind, 0):
        usable = ", ".join(kind for kind, count in present.items() if count)
        raise InputError(f"--device {name}: this machine has no such device. Use auto, {usable}.")
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Where it only emulates it, float32 is several times faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return _cpu_has(device, "avx512_bf16") and _allowed()


def has_int8(device: torch.device) -> bool:
    """Whether the device is a CPU with VNNI. Without it, 8-bit products gain little and can overflow."""
    return (_cpu_has(device, "avx512_vnni") or _cpu_has(device, "avx_vnni")) and _allowed("VNNI")


def has_onednn(device: torch.device) -> bool:
    """Whether the device is an x86 CPU for which this torch has oneDNN's kernels."""
    return _cpu_has(device, "avx2") and bool(torch.backends.mkldnn.is_available())


def _cpu_has(device: torch.device, instructions: str) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get(instructions))


def _allowed(*older: str) -> bool:
    """Whether any limit that the user has put on oneDNN's instructions leaves it bfloat16, or one of these."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    return any(part in limit for part in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10", *older))


@contextmanager
def memory_remedy(remedy: str) -> Iterator[None]:
    """Turn a full GPU into a message that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "MPS backend out of memory" not in str(error):
            raise
        raise FewpatchError(f"The GPU ran out of memory. {remedy}, or use --device cpu.") from None
