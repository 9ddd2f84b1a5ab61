"""Fixed views of patches: the same tissue turned and restained, to learn which differences mean nothing."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from fewpatch.model.pixels import Restain, apply_symmetry, draw_stains, to_unit
from fewpatch.patches.patchset import PatchSet, Pixels, Rows
from fewpatch.storage.files import digest

STAIN_STRENGTH = 0.25


def augment_copies(patches: PatchSet, count: int) -> PatchSet:
    """Views 1 to `count` of every patch: all first views, then all second ones.

    A view depends only on the patch's content, so its embedding can be cached like any other.
    """
    table = pd.concat([patches.table] * count, ignore_index=True)
    table["key"] = [digest(key, 1 + row // len(patches), STAIN_STRENGTH) for row, key in enumerate(table["key"])]
    return replace(patches, table=table, reader=_Reader(patches, table["key"].tolist()))


@dataclass(frozen=True)
class _Reader:
    patches: PatchSet
    keys: list[str]

    def __call__(self, rows: Rows) -> Pixels:
        views, originals = np.divmod(rows, len(self.patches))
        uniform = np.stack([np.random.default_rng(int(self.keys[row], 16)).random(6) for row in rows])
        stains = torch.from_numpy(draw_stains(uniform, STAIN_STRENGTH))
        images = Restain()(to_unit(torch.from_numpy(self.patches.read(originals))), stains)
        turned = torch.cat(
            [apply_symmetry(image[None], int(view) + 1) for image, view in zip(images, views, strict=True)]
        )
        return (255 * turned).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
