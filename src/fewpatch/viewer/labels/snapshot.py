"""Snapshot: the labels at one moment. Other threads read it while newer ones are made."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fewpatch.patches.patchset import UNLABELLED, Mask, PatchSet, Rows
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.viewer.labels.classes import Classes
from fewpatch.viewer.labels.drawing import Drawing

MAX_FITTED_LABELS = 2000  # so that a refit stays quick


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The arrays have a value for each row of the pool, and `drawings` one for each slide.

    Attributes:
        colours: Each target's RGB.
        actions: The id of the action that last set each row, or 0 if none did.
        outlined: The rows that have their label from a shape, and not as a whole.
        painted: Those of them whose shape is the user's.
        version: Grows with every change.
        taught: The last version that changed more than which patches are skipped.
    """

    pool: PatchSet
    classes: Classes
    colours: tuple[Colour, ...]
    targets: Rows
    actions: Rows
    outlined: Mask
    painted: Mask
    skipped: Mask
    drawings: tuple[Drawing, ...]
    version: int
    taught: int

    @property
    def has_shapes(self) -> bool:
        """Whether any outline, line or click is drawn."""
        return any(drawing.shapes for drawing in self.drawings)

    @cached_property
    def labelled(self) -> Mask:
        """The rows that have a label."""
        return np.asarray(self.targets != UNLABELLED)

    @cached_property
    def whole(self) -> Mask:
        """The rows that are labelled as a whole."""
        return np.asarray(self.labelled & ~self.outlined)

    @cached_property
    def used(self) -> list[int]:
        """The classes that have a label or a shape."""
        drawn = {int(shape.label) for drawing in self.drawings for shape in drawing.shapes}
        return sorted(drawn.union(np.flatnonzero(np.bincount(self.targets + 1)[1:]).tolist()))

    def patches(self, rows: Rows) -> PatchSet:
        """These labelled rows under their present labels, with the living classes. One action counts as one region."""
        table, actions, names = self.pool.table.iloc[rows], self.actions[rows], self.classes.names
        regions = np.where(actions > 0, np.char.add("action ", actions.astype(str)), table["region"].to_numpy(str))
        table = table.assign(label=np.array(names, object)[self.targets[rows]], region=regions)
        return replace(self.pool, table=table, classes=tuple(names[target] for target in self.classes.living), drawn=())

    @cached_property
    def training(self) -> Rows:
        """The labelled rows to fit on, newest first. Past the limit, classes take turns, and within them the slides'
        regions and strokes, so that a single click is not drowned by a large annotation.
        """
        return self.choose_rows(np.flatnonzero(self.labelled), MAX_FITTED_LABELS)

    def choose_rows(self, rows: Rows, most: int) -> Rows:
        """At most so many of these labelled rows, as for `training`."""
        rows = rows[np.argsort(rows * 2654435761 % 2**32)]  # a shuffle that one more label does not change
        if len(rows) > most:
            origins = self.pool.table[["slide", "region"]].iloc[rows].reset_index(drop=True)
            origins = origins.assign(target=self.targets[rows], action=self.actions[rows])
            turns = origins.groupby(list(origins), sort=False).cumcount().to_numpy()
            rows = rows[np.lexsort((-self.actions[rows], turns))]
            turns = pd.Series(rows).groupby(self.targets[rows]).cumcount().to_numpy()
            rows = rows[np.argsort(turns, kind="stable")[:most]]
        return rows[np.argsort(-self.actions[rows], kind="stable")]
