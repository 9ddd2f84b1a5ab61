"""What a model was trained on, for the leakage check.

A digest of pixels is safe to share. One of a slide's or patient's id can be guessed, so those stay in a private file.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal, get_args

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.patches.identity import find_lone_numbers, fold_name, fold_number
from fewpatch.patches.patchset import Mask, PatchSet

Role = Literal["labelled", "unlabelled"]
Digests = npt.NDArray[np.int64]
NO_DIGESTS: Digests = np.zeros(0, np.int64)
_MAX_DIGITS = 20
IDS_UNCHECKED = (
    "Slide and patient ids could not be checked against training, since the model's .private file is not beside it. "
    "Only identical pixels and slide files were looked for."
)


@dataclass(frozen=True, eq=False)
class LeakageRecord:
    """64-bit digests of the `content` (pixels, slide files) and the `ids` that training used, with labels or without.

    `ids_missing` says that some ids are not known here. Version 1 models kept both kinds `mixed` in `content`.
    """

    content: Digests = field(default_factory=NO_DIGESTS.copy)
    ids: Digests = field(default_factory=NO_DIGESTS.copy)
    ids_missing: bool = False
    mixed: bool = False

    def separated(self) -> "LeakageRecord":
        """The same record with nothing guessable in `content`. Mixed digests all count as ids."""
        return LeakageRecord(ids=self.content) if self.mixed else self

    def including(self, patches: PatchSet, role: Role) -> "LeakageRecord":
        """The record with these patches added."""
        table, record = patches.table, self.separated()
        cut = table["slide_key"] != ""

        def extend(digests: Digests, **columns: pd.Series) -> Digests:
            new = [_digest_values(role, kind, set(column) - {""}) for kind, column in columns.items()]
            return np.unique(np.concatenate([digests, *new]))

        content = extend(record.content, pixels=table["key"], file=table.filter(["slide_key", "feature_key"]).stack())
        ids = extend(record.ids, stem=table["slide"][cut], name=table["slide"][~cut], patient=table["patient"])
        return LeakageRecord(content, ids, record.ids_missing)

    def overlap(self, table: pd.DataFrame, role: Role = "labelled") -> pd.DataFrame:
        """For each row of a PatchSet's table, whether training had its `pixels`, its `slide` and its `patient`.

        Two slide files are compared by content, so that a renamed copy is found and a namesake is not.
        Where either side is loose patches, only the slide's id is there to compare. A slide is also known by its
        feature file, since either side may have had that alone.
        """
        digests = pd.Index(np.concatenate([self.content, self.ids])).unique()  # hashed once, for all the look-ups

        def known(kind: str, column: str) -> Mask:
            codes, values = pd.factorize(table[column])
            found = digests.get_indexer(_digest_values(role, kind, values)) >= 0
            if column in ("slide", "patient"):  # a spreadsheet may have dropped the leading zeros on either side
                numbers = list(find_lone_numbers(values))
                for width in range(1, _MAX_DIGITS + 1):
                    padded = _digest_values(role, kind, (fold_number(number).zfill(width) for number in numbers))
                    found[values.get_indexer(numbers)] |= digests.get_indexer(padded) >= 0
            return np.asarray(found[codes])

        loose = (table["slide_key"] == "").to_numpy()
        slide = known("file", "slide_key") | known("name", "slide") | (loose & known("stem", "slide"))
        if "feature_key" in table:
            slide = slide | known("file", "feature_key")
        return pd.DataFrame({"pixels": known("pixels", "key"), "slide": slide, "patient": known("patient", "patient")})

    def touches(self, table: pd.DataFrame) -> bool:
        """Whether training had any of these pixels, slides or patients, with labels or without."""
        return any(self.overlap(table, role).any(axis=None) for role in get_args(Role))


def _digest_values(role: Role, kind: str, values: Iterable[str]) -> Digests:
    digests = (blake2b(f"{role} {kind} {fold_name(value)}".encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(b"".join(digests), dtype="<i8")
