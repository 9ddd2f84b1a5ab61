"""Areas and shares of each class, measured on a map."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from fewpatch.evaluation.intervals import Floats
from fewpatch.maps.tissue_map import FULL, OFF_TISSUE, TissueMap
from fewpatch.patches.patchset import Mask
from fewpatch.settings import Settings
from fewpatch.slides.tokens import Window

MAX_SAMPLED_TOKENS = 200_000
EM_ROUNDS = 100
RARE_BELOW = 0.25  # a class is corrected fully at a share of 0, and not at all from this share on
HALF_CORRECTED_TILES = 50  # in less tissue, a few mistaken tiles would pass for a shift in the classes' frequencies
CERTAIN = 0.99


class Areas(Settings):
    """All tissue counts in `class_mm2`, by its likeliest class. `shares` add up to 1: see `correct_shares`."""

    class_mm2: tuple[float, ...]
    unfamiliar_mm2: float
    shares: tuple[float, ...]

    @property
    def tissue_mm2(self) -> float:
        return sum(self.class_mm2)


def measure_areas(
    tissue_map: TissueMap, tile_mm2: float, window: Window = np.s_[:, :], inside: Mask | None = None
) -> Areas:
    """Measure the whole map, or the tokens of a window that are `inside`. `tile_mm2` is a model's tile."""
    calls = tissue_map.calls[window] if inside is None else np.where(inside, tissue_map.calls[window], OFF_TISSUE)
    class_mm2 = np.array(
        [tissue_map.grid.measure_mm2(calls == number, window) for number in range(len(tissue_map.classes))]
    )
    on_tissue = calls != OFF_TISSUE
    unfamiliar_mm2 = tissue_map.grid.measure_mm2((tissue_map.levels[-1][window] > 0) & on_tissue, window)
    shares = measure_shares(class_mm2, tissue_map.levels[:-1, window[0], window[1]], on_tissue, tile_mm2)
    return Areas(class_mm2=class_mm2.tolist(), unfamiliar_mm2=unfamiliar_mm2, shares=shares)


def measure_shares(
    class_mm2: Floats, levels: npt.NDArray[np.uint8], counted: Mask, tile_mm2: float
) -> tuple[float, ...]:
    """The corrected shares of these areas, which were measured on the `counted` tokens of a map's `levels`."""
    if not class_mm2.any():
        return tuple(class_mm2.tolist())
    step = math.ceil(math.sqrt(np.count_nonzero(counted) / MAX_SAMPLED_TOKENS))
    sample = levels[:, ::step, ::step][:, counted[::step, ::step]].T / FULL
    # Counted on every token, since a sample can miss a small lesion.
    certain = np.array([np.count_nonzero((layer >= CERTAIN * FULL) & counted) for layer in levels]) / counted.sum()
    return tuple(correct_shares(class_mm2 / class_mm2.sum(), sample, certain, class_mm2.sum() / tile_mm2).tolist())


def correct_shares(counted: Floats, probabilities: Floats, certain: Floats, tiles: float) -> Floats:
    """The classes' shares, less the false alarms that inflate a rare class. The map itself is never changed.

    Heads are trained as if all classes were equally common. Where one is rare, most of its calls are mistakes, and
    its true share is better told by expectation-maximisation over the `probabilities` (tokens, classes), as in Saerens
    et al. (2002). That is noisier than counting for a common class or in little tissue, so there the count stands.
    No class falls below the share on which it is `certain`.
    """
    likeliest = np.maximum(estimate_priors(probabilities), certain)
    trust = tiles / (tiles + HALF_CORRECTED_TILES) * (1 - likeliest / RARE_BELOW).clip(min=0)
    lowered = counted - trust * (counted - likeliest).clip(min=0)
    gaining = (likeliest - counted).clip(min=0)
    return np.asarray(lowered + (1 - lowered.sum()) * gaining / gaining.sum() if gaining.any() else counted)


def estimate_priors(probabilities: Floats) -> Floats:
    """The classes' frequencies under which these probabilities of a balanced model are most likely."""
    priors = np.full(probabilities.shape[1], 1 / probabilities.shape[1])
    for _ in range(EM_ROUNDS):
        priors = priors * (1 / (probabilities @ priors).clip(min=1e-12) @ probabilities) / len(probabilities)
    return priors


def add_areas(parts: Sequence[Areas]) -> Areas:
    """Several slides as one. Each one's shares count by its tissue."""
    tissue = np.array([part.tissue_mm2 for part in parts])
    return Areas(
        class_mm2=np.sum([part.class_mm2 for part in parts], axis=0).tolist(),
        unfamiliar_mm2=sum(part.unfamiliar_mm2 for part in parts),
        shares=(tissue @ np.array([part.shares for part in parts]) / tissue.sum()).tolist(),
    )
