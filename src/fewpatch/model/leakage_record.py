"""What a model was trained on, kept as digests so that a shared model names no patient, slide or path."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal, get_args

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.patches.identity import fold_name
from fewpatch.patches.patchset import PatchSet

Role = Literal["labelled", "unlabelled"]


@dataclass(frozen=True, eq=False)
class LeakageRecord:
    """64-bit digests of the pixels, slides and patients that training used, with or without their labels."""

    marks: npt.NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))

    def including(self, patches: PatchSet, role: Role) -> "LeakageRecord":
        table = patches.table
        cut = table["slide_key"] != ""
        columns = {
            "pixels": table["key"],
            "file": table["slide_key"],
            "stem": table["slide"][cut],
            "name": table["slide"][~cut],
            "patient": table["patient"],
        }
        new = [_marks(role, kind, set(column) - {""}) for kind, column in columns.items()]
        return LeakageRecord(np.unique(np.concatenate([self.marks, *new])))

    def overlap(self, table: pd.DataFrame, role: Role = "labelled") -> pd.DataFrame:
        """For each row of a PatchSet's table, whether training had its `pixels`, its `slide` and its `patient`.

        Two slide files are compared by content, so that a renamed copy is found and a namesake is not.
        Where either side is loose patches, only the slide's id is there to compare.
        """

        def known(kind: str, column: str) -> npt.NDArray[np.bool_]:
            codes, values = pd.factorize(table[column])
            found: npt.NDArray[np.bool_] = np.isin(_marks(role, kind, values), self.marks)[codes]
            return found

        loose = (table["slide_key"] == "").to_numpy()
        slide = known("file", "slide_key") | known("name", "slide") | (loose & known("stem", "slide"))
        return pd.DataFrame({"pixels": known("pixels", "key"), "slide": slide, "patient": known("patient", "patient")})

    def touches(self, table: pd.DataFrame) -> bool:
        """Whether training had any of these pixels, slides or patients, with labels or without."""
        return any(self.overlap(table, role).any(axis=None) for role in get_args(Role))


def _marks(role: Role, kind: str, values: Iterable[str]) -> npt.NDArray[np.int64]:
    digests = (blake2b(f"{role} {kind} {fold_name(value)}".encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(b"".join(digests), dtype="<i8")
