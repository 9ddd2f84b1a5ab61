"""Batched augmentation on the device, with its own parameters for each sample.

Parameters are drawn on the host and applied by fixed tensor operations. So a seed gives the same batches on every
device, and the whole step can be recorded as one CUDA graph.
"""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpatch.model.encoder import resampling_matrix
from fewpatch.model.pixels import Restain, draw_stains, to_unit
from fewpatch.training.recipe import Augmentation

# Columns of the parameter matrix.
AFFINE, BEFORE_HUE, HUE, AFTER_HUE, STAIN = slice(0, 6), slice(6, 15), 15, slice(16, 25), slice(25, 31)
PARAMETERS = 31

LUMA = (0.2989, 0.587, 0.114)


def draw(settings: Augmentation, rng: np.random.Generator, count: int, zoom: float = 1) -> npt.NDArray[np.float32]:
    """Parameters (count, PARAMETERS) for crops whose side is `zoom` times the side of the images they come from."""
    angle = {
        "any": rng.uniform(0, 2 * np.pi, count),
        "right-angles": rng.integers(0, 4, count) * np.pi / 2,
        "none": np.zeros(count),
    }[settings.rotation]
    mirror = np.where(settings.flip & (rng.random(count) < 0.5), -1, 1)
    shift = rng.uniform(-2 * settings.pad, 2 * settings.pad, (2, count)) * zoom  # an image is 2 units wide
    cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)
    strengths = np.array([settings.brightness, settings.contrast, settings.saturation])
    factors = 1 + rng.uniform(-1, 1, (count, 3)) * strengths
    order = rng.permuted(np.tile(np.arange(4), (count, 1)), axis=1)
    parameters = np.empty((count, PARAMETERS), np.float32)
    parameters[:, AFFINE] = np.stack([cos * mirror, -sin, shift[0], sin * mirror, cos, shift[1]], axis=1)
    parameters[:, BEFORE_HUE], parameters[:, AFTER_HUE] = blends(factors, order)
    parameters[:, HUE] = rng.uniform(-settings.hue, settings.hue, count)
    parameters[:, STAIN] = draw_stains(rng.random((count, 6)), settings.stain)
    return parameters


def blends(
    factors: npt.NDArray[np.floating], order: npt.NDArray[np.integer]
) -> tuple[npt.NDArray[np.floating], npt.NDArray[np.floating]]:
    """Put brightness, contrast and saturation in each sample's own order, as three blends before hue and three after.

    `factors` is (n, 3). Each row of `order` is a permutation of 0 to 3, where 3 is hue. Each blend is
    a · image + b · grey + c · mean grey, and one that a sample does not need is the identity. Results are (n, 9).
    """
    count = len(factors)
    kinds = order[order != 3].reshape(count, 3)
    factor = np.take_along_axis(factors, kinds, axis=1)
    weights = np.stack([factor, (1 - factor) * (kinds == 2), (1 - factor) * (kinds == 1)], axis=2)
    early = (np.arange(3) < np.argmax(order == 3, axis=1)[:, None])[..., None]
    return np.where(early, weights, (1, 0, 0)).reshape(count, 9), np.where(early, (1, 0, 0), weights).reshape(count, 9)


class Augment(nn.Module):
    """Maps uint8 (batch, side, side, 3) and `draw`'s parameters to float32 (batch, 3, out_px, out_px) in 0..1.

    A crop of `crop_px` that is larger than `out_px` is shrunk as the encoder shrinks it in prediction.
    """

    luma: Tensor
    shrink: Tensor | None
    sectors: Tensor

    def __init__(self, settings: Augmentation, crop_px: int, out_px: int) -> None:
        super().__init__()
        self.settings, self.restain = settings, Restain()
        self.sampled_px = max(crop_px, out_px)  # sampling more coarsely than the pixels would alias
        self.register_buffer("shrink", torch.tensor(resampling_matrix(crop_px, out_px)) if crop_px > out_px else None)
        self.register_buffer("luma", torch.tensor(LUMA).view(1, 3, 1, 1))
        self.register_buffer("sectors", torch.tensor([5.0, 3.0, 1.0]).view(1, 3, 1, 1))

    def forward(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        settings = self.settings
        shape = [len(pixels), 3, self.sampled_px, self.sampled_px]
        grid = F.affine_grid(parameters[:, AFFINE].reshape(-1, 2, 3), shape, align_corners=False)
        images = F.grid_sample(to_unit(pixels), grid, padding_mode="reflection", align_corners=False)
        if self.shrink is not None:
            images = self.shrink @ images @ self.shrink.T
        if settings.stain:
            images = self.restain(images, parameters[:, STAIN])
        if settings.brightness or settings.contrast or settings.saturation or settings.hue:
            images = self._blend(images, parameters[:, BEFORE_HUE])
            images = self._shift_hue(images, parameters[:, HUE])
            images = self._blend(images, parameters[:, AFTER_HUE])
        return images

    def _blend(self, images: Tensor, weights: Tensor) -> Tensor:
        for own, grey_share, mean_share in weights.T.reshape(3, 3, -1, 1, 1, 1):
            grey = (images * self.luma).sum(1, keepdim=True)
            other = torch.addcmul(mean_share * grey.mean((2, 3), keepdim=True), grey_share, grey)
            images = torch.addcmul(other, own, images).clamp_(0, 1)
        return images

    def _shift_hue(self, images: Tensor, turns: Tensor) -> Tensor:
        """The round trip through HSV, in which value and chroma stay as they are."""
        red, green, blue = images.split(1, dim=1)
        value = images.amax(1, keepdim=True)
        chroma = value - images.amin(1, keepdim=True)
        sixths = torch.where(
            value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
        ) / chroma.clamp_min(1e-8)
        place = (sixths + 6 * turns.view(-1, 1, 1, 1) + self.sectors).remainder_(6)
        return value - chroma * torch.minimum(place, 4 - place).clamp_(0, 1)
