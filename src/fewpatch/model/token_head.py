"""TokenHead: from the encoder's vector for each token, about 16 px, to one logit for each class."""

import numpy as np
import numpy.typing as npt
from torch import Tensor, nn

from fewpatch.patches.patchset import Mask

OWN_SHARE = 0.3  # of a token's logits; the rest is the Gaussian mean of its neighbourhood
CONTEXT_SQUARES = 1.5  # that Gaussian's standard deviation, in squares of the map
SPLIT_ABOVE_UM = 12


class TokenHead(nn.Module):
    """Calibrated logits are `tokens @ weight + bias`, mixed with those of their neighbours.

    It is linear, so the mixing can be done on the whole slide's logits, across the borders of tiles.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)


def choose_split(token_um: float) -> int:
    """The map's squares along a token's side. A coarse token has 2 by 2, so that outlines stay fine."""
    return 2 if token_um > SPLIT_ABOVE_UM else 1


def mix_with_neighbours(
    values: npt.NDArray[np.float32], known: Mask, sigma: float, repeats: int = 1
) -> npt.NDArray[np.float32]:
    """Give each place of (rows, columns, channels) its context, from those within about `sigma` that are `known`.

    Where each token stands `repeats` times along both axes, the places' own values are interpolated too.
    """
    own = values if repeats == 1 else _smooth_known(values, known, repeats / 3)
    return np.asarray(OWN_SHARE * own + (1 - OWN_SHARE) * _smooth_known(values, known, sigma))


def add_context(tokens: npt.NDArray[np.float32], tile_um: float) -> npt.NDArray[np.float32]:
    """One tile's (side, side, channels), each token mixed with its neighbours as it will be in a scan."""
    side = len(tokens)
    return mix_with_neighbours(tokens, np.ones((side, side), bool), CONTEXT_SQUARES / choose_split(tile_um / side))


def add_context_to_each(tiles: npt.NDArray[np.float32], tile_um: float) -> npt.NDArray[np.float32]:
    """`add_context` for many tiles at once: (tiles, side, side, channels)."""
    count, side, _, channels = tiles.shape
    mixed = add_context(tiles.transpose(1, 2, 0, 3).reshape(side, side, -1), tile_um)
    return mixed.reshape(side, side, count, channels).transpose(2, 0, 1, 3)


def _smooth_known(values: npt.NDArray[np.float32], known: Mask, sigma: float) -> npt.NDArray[np.float32]:
    from scipy.ndimage import gaussian_filter

    weights = known[..., None].astype(np.float32)
    sums, totals = (
        gaussian_filter(part, sigma, mode="constant", truncate=3, axes=(0, 1)) for part in (values * weights, weights)
    )
    return np.asarray(sums / totals.clip(min=1e-12))
