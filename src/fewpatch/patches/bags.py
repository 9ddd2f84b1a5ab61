"""Labels that describe a whole slide or patient: a bag of tiles, of which any one may be of another class.

They lie in a column of their own, `slide_label` or `patient_label`, so that nothing takes them for a tile's `label`.
"""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.labels import unify_spelling
from fewpatch.patches.options import LabelsOf
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.patients import UNKNOWN_GROUP
from fewpatch.patches.problems import Problems

Unit = Literal["slide", "patient"]
BAG_COLUMNS: dict[Unit, str] = {"slide": "slide_label", "patient": "patient_label"}


@dataclass(frozen=True, eq=False)
class Bags:
    """The label that each row has from its slide or patient, as `unit` says, or "" if it is in no bag."""

    unit: Unit
    labels: pd.Series

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.labels.unique()) - {""}))


def find_bags(table: pd.DataFrame) -> Bags | None:
    """Those of a PatchSet's table, if it has any."""
    for unit, column in BAG_COLUMNS.items():
        if column in table and (table[column] != "").any():
            return Bags(unit, table[column])
    return None


def refuse_bags(patches: PatchSet, needer: str) -> None:
    """Raise InputError if labels describe slides or patients, since `needer` can use only those of patches."""
    bags = find_bags(patches.table)
    if bags:
        raise InputError(
            f"{patches.name}: its labels describe whole {bags.unit}s, and {needer} needs labels of patches. "
            "Give those or, if each slide is wholly of its class, --labels-of patch."
        )


def settle_bags(table: pd.DataFrame, labels_of: LabelsOf | None, problems: Problems) -> pd.DataFrame:
    """Put the labels in the column of what they describe, and check that each bag has one.

    Beside labels of whole slides, all others stay those of their patches. Without any, `labels_of` speaks of all.
    """
    given = table.filter(list(BAG_COLUMNS.values())).fillna("")
    table, whole = table.drop(columns=given.columns), pd.Series("", table.index)
    for column in given:
        whole = whole.mask(given[column] != "", given[column])
    if labels_of == "patch":
        return table.assign(label=table["label"].mask(table["label"] == "", whole))
    are_of_patches = (whole == "").all()
    if labels_of and are_of_patches:
        table, whole = table.assign(label=""), table["label"]
    if (whole == "").all():
        return table
    unit = labels_of or ("patient" if "patient_label" in given else "slide")
    both = unify_spelling(pd.concat([whole, table["label"]]).rename("label"), problems).to_numpy()
    table, whole = table.assign(label=both[len(table) :]), pd.Series(both[: len(table)], table.index)
    labels = label_each_bag(table[whole != ""].assign(label=whole[whole != ""]), unit, problems)
    if are_of_patches:  # one labelled row speaks for its whole bag
        whole = table[unit].map(labels).fillna("")
    return table.assign(**{BAG_COLUMNS[unit]: whole})


def label_each_bag(rows: pd.DataFrame, unit: Unit, problems: Problems) -> pd.Series:
    """The one `label` that the rows give each slide or patient."""
    nameless = rows["id"][rows[unit].isin(["", UNKNOWN_GROUP])]
    if len(nameless):
        raise InputError(
            f"{problems.name}: the labels describe {unit}s, but {nameless.iloc[0]} has no {unit}. "
            f"Give a label table with a full {unit} column, or another --labels-of."
        )
    for column in "patient", "label":  # a slide of several patients would lie on both sides of a split
        pairs = rows.drop_duplicates(list({unit, column}))
        for name in pairs[unit][pairs[unit].duplicated()]:
            raise InputError(
                f"{problems.name}: the labels describe {unit}s, but {unit} {name!r} has the {column}s "
                f"{listed(map(repr, pairs[column][pairs[unit] == name]))}. Keep one, or give another --labels-of."
            )
    return pairs.set_index(unit)["label"]
