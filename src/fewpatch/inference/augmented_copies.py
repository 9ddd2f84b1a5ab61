"""Augmented copies of patches: the same tissue rotated and restained, to learn which differences mean nothing."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from fewpatch.model.pixels import Restain, apply_symmetry, draw_stains, to_unit
from fewpatch.patches.patchset import PatchSet, Read, Rows
from fewpatch.storage.files import digest

STAIN_STRENGTH = 0.25


def augment_copies(patches: PatchSet, count: int) -> PatchSet:
    """`count` copies of every patch: all first copies, then all second ones.

    A copy depends only on the patch's content, so its embedding can be cached like any other.
    """
    table = pd.concat([patches.table] * count, ignore_index=True)
    table["key"] = [digest(key, 1 + row // len(patches), STAIN_STRENGTH) for row, key in enumerate(table["key"])]
    return replace(patches, table=table, reader=_Reader(patches, table["key"].tolist()))


@dataclass(frozen=True)
class _Reader:
    patches: PatchSet
    keys: list[str]

    def __call__(self, rows: Rows) -> Read:
        copies, originals = np.divmod(rows, len(self.patches))
        uniform = np.stack([np.random.default_rng(int(self.keys[row], 16)).random(6) for row in rows])
        stains = torch.from_numpy(draw_stains(uniform, STAIN_STRENGTH))
        pixels, valid = self.patches.read_checked(originals)
        images = Restain()(to_unit(torch.from_numpy(pixels)), stains)
        turned = torch.cat(
            [apply_symmetry(image[None], int(copy) + 1) for image, copy in zip(images, copies, strict=True)]
        )
        return Read((255 * turned).round().byte().permute(0, 2, 3, 1).contiguous().numpy(), valid)
