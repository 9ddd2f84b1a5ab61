"""The leakage check: what a test set shares with a model's training data, and how the model does on the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.patches.patchset import PatchSet


@dataclass(frozen=True)
class Shared:
    """Test `patches` whose pixels, slide or patient training had. `same_pixels` counts those that it had exactly."""

    patches: int
    same_pixels: int
    slides: tuple[str, ...]
    patients: tuple[str, ...]

    def __str__(self) -> str:
        parts = [f"the very pixels of {counted(self.same_pixels, 'patch')}"] if self.same_pixels else []
        for noun, names in ("slide", self.slides), ("patient", self.patients):
            parts += [f"{counted(len(names), noun)} ({listed(names)})"] if names else []
        return "; ".join(parts)


@dataclass(frozen=True)
class Rest:
    """Accuracy on the patches that are left, or None if none is."""

    patches: int
    accuracy: float | None

    def __str__(self) -> str:
        return f"{self.accuracy:.1%} on {counted(self.patches, 'patch')}" if self.patches else "no patch is left"


@dataclass(frozen=True)
class Overlap:
    """Overlap with the tissue that training saw with labels, and with what it saw unlabelled or in pre-training."""

    labelled: Shared
    unlabelled: Shared
    without_labelled: Rest
    without_any: Rest

    def warnings(self) -> Iterator[str]:
        if self.labelled.patches:
            yield (
                f"The scores are optimistic, since the data overlap the labelled training data in "
                f"{counted(self.labelled.patches, 'patch')}: {self.labelled}. "
                f"Accuracy without them: {self.without_labelled}."
            )
        if self.unlabelled.patches:
            yield (
                f"The scores may be optimistic, since the data overlap tissue that training saw without labels in "
                f"{counted(self.unlabelled.patches, 'patch')}: {self.unlabelled}. "
                f"Accuracy with no overlap of either kind: {self.without_any}."
            )


def find_overlap(
    leakage: LeakageRecord, patches: PatchSet, right: npt.NDArray[np.bool_]
) -> tuple[Overlap, dict[str, pd.Series]]:
    """The overlap, and for each role a column that gives each patch's closest tie: pixels, slide, patient or ""."""
    found = {role: leakage.overlap(patches.table, role) for role in ("labelled", "unlabelled")}
    tied = {role: flags.any(axis=1).to_numpy() for role, flags in found.items()}

    def shared(role: str) -> Shared:
        slides, patients = (patches.table[name][found[role][name].to_numpy()] for name in ("slide", "patient"))
        names = tuple(sorted(slides.unique())), tuple(sorted(patients.unique()))
        return Shared(int(tied[role].sum()), int(found[role]["pixels"].sum()), *names)

    def rest(out: npt.NDArray[np.bool_]) -> Rest:
        return Rest(int((~out).sum()), None if out.all() else float(right[~out].mean()))

    overlap = Overlap(
        shared("labelled"), shared("unlabelled"), rest(tied["labelled"]), rest(tied["labelled"] | tied["unlabelled"])
    )
    return overlap, {f"overlap_{role}": flags.idxmax(axis=1).where(tied[role], "") for role, flags in found.items()}
