"""Which GPUs can be used, for modules that must load without torch."""

import re


def find_gpus() -> dict[int, bool]:
    """Each CUDA GPU's index, and whether this torch has kernels for it. One whose driver is too old is left out."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {index: _has_kernels(torch.cuda.get_device_capability(index)) for index in range(count)}


def usable_gpus() -> list[str]:
    """The devices that this torch can run on, such as "cuda:0"."""
    return [f"cuda:{index}" for index, has_kernels in find_gpus().items() if has_kernels]


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Machine code, `sm_`, runs on later GPUs of its own major version. PTX, `compute_`, runs on all later ones."""
    import torch

    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not builds or any(  # a build for AMD's GPUs lists none of these
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in builds
    )
