"""How many GPUs there are, for modules that must load without torch."""


def count_gpus() -> int:
    """The number of usable CUDA GPUs. torch's own count includes those whose driver is too old."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
