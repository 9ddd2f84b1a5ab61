"""Which patches to run again in float32, so that a lower precision leaves the results as they would have been.

Rounding is taken to move the lead of a patch's first class over its second, in logits, by an amount with Laplace's
distribution. Its scale is measured on patches that were run at both precisions.
"""

import numpy as np
import numpy.typing as npt
from scipy.special import expit, logit, logsumexp

from fewpatch.patches.patchset import Mask

Floats = npt.NDArray[np.floating]

# The shares that may be expected to differ from float32.
MAX_CHANGED_PATCHES = 0.0015
MAX_CHANGED_TOKENS = 0.0046
MAX_MOVED_PATCHES = 0.001
LARGE_MOVE = 0.1  # in a probability
NEIGHBOURS_RISK = 0.5  # the share of a tile's risk that comes, through its tokens' context, from the tiles around it


def measure_leads(logits: Floats, ranking: Floats | None = None) -> Floats:
    """By how much the first class leads the second, along the last axis. The `ranking` logits say which those are."""
    if ranking is None:
        pair = np.partition(logits, -2, axis=-1)[..., -2:]
    else:
        pair = np.take_along_axis(logits, ranking.argsort(-1)[..., -2:], axis=-1)
    return np.asarray(pair[..., 1] - pair[..., 0])


def measure_lead_error(fast: Floats, exact: Floats) -> float:
    """The mean change in the lead between two sets of logits."""
    return max(float(np.abs(measure_leads(fast, exact) - measure_leads(exact)).mean()), 1e-6)


def find_unsafe_patches(logits: Floats, fast: Floats, exact: Floats) -> Mask:
    """Of (patches, classes), the fewest to run again for the others' labels and probabilities to be safe.

    `fast` and `exact` are the logits of some patches at the two precisions.
    """
    changed = _chance_to_exceed(measure_leads(logits), measure_lead_error(fast, exact))
    odds_error = max(float(np.abs(_measure_odds(fast, exact) - _measure_odds(exact, exact)).mean()), 1e-6)
    odds = _measure_odds(logits, logits)
    limits = (logit((expit(odds) + move).clip(1e-30, 1)) for move in (-LARGE_MOVE, LARGE_MOVE))
    moved = np.sum([_chance_to_exceed(np.abs(limit - odds), odds_error) for limit in limits], axis=0)
    return _pick_riskiest(changed, MAX_CHANGED_PATCHES) | _pick_riskiest(moved, MAX_MOVED_PATCHES)


def _measure_odds(logits: Floats, ranking: Floats) -> Floats:
    """The log odds of each row's first class in `ranking`, against all the others."""
    is_first = ranking.argmax(1)[:, None] == np.arange(logits.shape[1])
    return np.asarray(logits[is_first] - logsumexp(np.where(is_first, -np.inf, logits), axis=1))


def find_unsafe_tiles(leads: Floats, error: float) -> Mask:
    """From the leads of (tiles, tokens), the fewest tiles to run again for the map to be safe.

    A tile that is run again keeps some of its risk, as long as its neighbours are not.
    """
    risks = _chance_to_exceed(leads, error).mean(1)
    return _pick_riskiest(risks, MAX_CHANGED_TOKENS, NEIGHBOURS_RISK)


def _chance_to_exceed(distances: Floats, error: float) -> Floats:
    """In one given direction."""
    return np.asarray(np.exp(-distances / error) / 2)


def _pick_riskiest(risks: Floats, allowed: float, from_neighbours: float = 0) -> Mask:
    safest_first = np.argsort(risks, kind="stable")
    left = risks[safest_first].cumsum(dtype=np.float64)
    share_left = np.arange(1, len(risks) + 1) / len(risks)
    expected = left + from_neighbours * share_left * (left[-1] - left)
    picked = np.zeros(len(risks), bool)
    picked[safest_first] = expected > allowed * len(risks)
    return picked
