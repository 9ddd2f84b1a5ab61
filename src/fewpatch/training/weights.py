"""How much each labelled patch counts."""

import numpy as np
import numpy.typing as npt

from fewpatch.patches.patchset import PatchSet


def balance_weights(patches: PatchSet) -> npt.NDArray[np.float64]:
    """Weights with mean 1 under which every class counts the same.

    Within a class, a slide or region with n patches counts as √n: neighbours say much the same thing, yet one stray
    label should not count as much as a whole slide.
    """
    table = patches.table.assign(weight=1.0)
    for level, power in (["label", "slide", "region"], 0.5), (["label", "slide"], 0.5), (["label"], 1):
        if level == ["label"] or (table[level[-1]] != "").any():
            table["weight"] /= table.groupby(level)["weight"].transform("sum") ** power
    return np.asarray(table["weight"] / table["weight"].mean())
