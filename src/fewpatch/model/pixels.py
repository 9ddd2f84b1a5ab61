"""Batched changes to pixels that both augmented copies and random augmentation are made of."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from fewpatch.slides.colours import STAINS

SHIFT_PER_GAIN = 0.2


def to_unit(pixels: Tensor) -> Tensor:
    """uint8 (batch, height, width, 3) to float32 (batch, 3, height, width) in 0..1."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def choose_layout(device: torch.device) -> torch.memory_format:
    """Channels last is faster, but on MPS batch norm's gradient can be wrong in it (pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def apply_symmetry(images: Tensor, index: int) -> Tensor:
    """One of the square's eight symmetries on (batch, 3, side, side). The first four are the rotations, from none."""
    transpose = index % 2
    flips = ((), (2,), (2, 3), (3,), (3,), (), (2,), (2, 3))[index % 8]
    images = images.transpose(2, 3) if transpose else images
    return images.flip(flips) if flips else images


def undo_symmetry(images: Tensor, index: int) -> Tensor:
    """The inverse of `apply_symmetry`. The two quarter turns undo each other, and every other undoes itself."""
    return apply_symmetry(images, {1: 3, 3: 1}.get(index, index))


def draw_stains(uniform: npt.NDArray[np.floating], strength: float) -> npt.NDArray[np.float32]:
    """From (n, 6) numbers in 0..1, a gain within 1 ± strength and a smaller shift in density for each stain."""
    signed = strength * (2 * uniform - 1)
    return np.concatenate([1 + signed[:, :3], SHIFT_PER_GAIN * signed[:, 3:]], axis=1, dtype=np.float32)


class Restain(nn.Module):
    """Scale and shift the amount of each stain, as Tellez et al. (2018) do."""

    mix: Tensor
    unmix: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mix", torch.from_numpy(STAINS))
        self.register_buffer("unmix", torch.from_numpy(np.linalg.inv(STAINS)))

    def forward(self, images: Tensor, stains: Tensor) -> Tensor:
        """`images` is (batch, 3, height, width) in 0..1, and `stains` is (batch, 6) from `draw_stains`."""
        gains, shifts = stains[:, :3], stains[:, 3:]
        matrix = ((self.unmix * gains[:, None]) @ self.mix).transpose(1, 2)
        log_light = images.clamp_min(1 / 255).log().flatten(2)
        changed = torch.baddbmm(-(shifts @ self.mix)[..., None], matrix, log_light)
        return changed.exp().clamp_max(1).reshape(images.shape)
