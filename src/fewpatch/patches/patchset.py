"""PatchSet: a table of patches and the means to read their pixels."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.problems import Problem
from fewpatch.slides.annotations.qupath import fold_class, split_class
from fewpatch.slides.annotations.token_labels import SlideLabels
from fewpatch.slides.colours import choose_colours
from fewpatch.slides.feature_files import FeatureOrigin
from fewpatch.slides.readers.pyramid import Colour, Pixels
from fewpatch.storage.files import digest

Mask = npt.NDArray[np.bool_]
Rows = npt.NDArray[np.int64]

UNLABELLED = -1
COLUMNS = ("id", "label", "slide", "patient", "region", "source", "x", "y", "extent", "key", "slide_key")


class Read(NamedTuple):
    """uint8 `pixels` (patches, side, side, 3). A patch is not `valid`, and is blank, where its slide is damaged."""

    pixels: Pixels
    valid: Mask

    @classmethod
    def whole(cls, pixels: Pixels) -> "Read":
        return cls(pixels, np.ones(len(pixels), bool))


Reader = Callable[[Rows], Read]


@dataclass(frozen=True, eq=False)
class PatchSet:
    """Square RGB patches of one size and resolution. `load` makes one, and `take` picks rows from it.

    `table` has one row for each patch. Text columns hold "" where nothing is known.

    | Column | Meaning |
    | --- | --- |
    | `id` | The name shown to users: a path relative to DATA, with a position or index where a file holds many |
    | `label` | A class name, or "" |
    | `slide`, `patient` | Ids that keep related patches on one side of a split |
    | `region` | The annotation that gave the label, unique within its slide |
    | `source` | The absolute path of the file that holds the pixels, or "" for an image in memory |
    | `x`, `y`, `extent` | Top-left corner and side in level-0 pixels of a slide; -1 for other sources |
    | `key` | A digest of the patch's content: equal keys at equal `size_px` and `mpp` mean equal pixels |
    | `slide_key` | A digest of the slide file's content, for patches cut from one |

    Labels of whole slides or patients are in one more column, `slide_label` or `patient_label`.
    Tiles from feature files have an `origin`, and a `feature_file`, its digest `feature_key`, and a `feature_row`.
    The table's index numbers the patches as `reader` knows them, and survives `take`.
    `given_mpp` is the µm/px of each source that had it from a table or an option, and not from itself.
    `reader` is safe to call from several threads, and can be pickled. `drawn` has the outlines and clicks that gave
    the labels on slides.

    It is also a PyTorch dataset, of the images that a Model takes and their `targets`.

    Example:
        >>> patches = fewpatch.load("crc/crc.csv")
        >>> tumour = patches.take(patches.table["label"] == "01_TUMOR")
        >>> images, targets = next(iter(torch.utils.data.DataLoader(patches, batch_size=32, shuffle=True)))
    """

    table: pd.DataFrame
    classes: tuple[str, ...]
    size_px: int
    mpp: float | None
    reader: Reader = field(repr=False)
    name: str = "DATA"
    problems: tuple[Problem, ...] = ()
    drawn: tuple[SlideLabels, ...] = field(default=(), repr=False)
    given_mpp: dict[str, float] = field(default_factory=dict, repr=False)
    origin: FeatureOrigin | None = None

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> tuple[npt.NDArray[np.float32], int]:
        """One patch as RGB in 0..1, (3, size_px, size_px), and its index in `classes` or UNLABELLED."""
        pixels = self.read([operator.index(row)])[0]
        return pixels.transpose(2, 0, 1) / np.float32(255), int(self.targets[row])

    @property
    def failed(self) -> int:
        """The number of inputs that were left out."""
        return sum(problem.failed for problem in self.problems)

    def read(self, rows: npt.ArrayLike) -> Pixels:
        """uint8 pixels of the patches at these positions, in that order: (len(rows), size_px, size_px, 3)."""
        return self.read_checked(rows).pixels

    def read_checked(self, rows: npt.ArrayLike) -> Read:
        """As `read`, with which patches were valid. Use it for unlabelled tiles, which may lie on damaged parts."""
        return self.reader(self.table.index.to_numpy()[np.asarray(rows, dtype=np.int64)])

    def take(self, rows: npt.ArrayLike) -> "PatchSet":
        """The patches at these positions, or where this mask is true. The classes stay as they are."""
        return replace(self, table=self.table.iloc[np.asarray(rows)])

    def labelled(self) -> "PatchSet":
        """The patches that have a label."""
        return self.take(self.targets != UNLABELLED)

    def relabel(self, labels: Sequence[str] | npt.NDArray[np.str_]) -> "PatchSet":
        """The same patches under other labels, with the classes that those name."""
        table = self.table.assign(label=list(labels))
        return replace(self, table=table, classes=list_classes(table))

    def with_classes(self, classes: Sequence[str]) -> "PatchSet":
        """Number the labels by a model's classes. They are matched by name, never by position."""
        own_spelling = {tuple(split_class(name)): name for name in classes}  # QuPath respells grade:3 as "grade: 3"
        renamed = {
            label: own_spelling.get(tuple(split_class(label))) for label in set(self.table["label"]) - {"", *classes}
        }
        unknown = sorted(label for label, name in renamed.items() if name is None)
        if unknown:
            raise InputError(
                f"{self.name}: the model has no class named {', '.join(map(repr, unknown))}. "
                f"Its classes are {', '.join(map(repr, classes))}. Rename or remove those labels."
            )
        table = self.table.replace({"label": renamed}) if renamed else self.table
        return replace(self, table=table, classes=tuple(classes))

    @cached_property
    def targets(self) -> Rows:
        """Each patch's index in `classes`, or UNLABELLED."""
        return np.asarray(pd.Index(self.classes).get_indexer(self.table["label"]), dtype=np.int64)

    @cached_property
    def group_by(self) -> str | None:
        """The column that splits must respect: "patient", else "slide", or None unless every patch has one."""
        return next((name for name in ("patient", "slide") if len(self) and (self.table[name] != "").all()), None)

    @property
    def colours(self) -> dict[str, Colour]:
        """Each class's colour, which is the one that its annotations have most often, if they have any."""
        shapes = (shape for labels in self.drawn for shape in (*labels.annotations.regions, *labels.annotations.marks))
        counts = Counter((fold_class(shape.label), shape.colour) for shape in shapes if shape.colour)
        own = dict(pair for pair, _ in reversed(counts.most_common()))
        return choose_colours(
            self.classes, {name: own[fold_class(name)] for name in self.classes if fold_class(name) in own}
        )

    @cached_property
    def groups(self) -> Rows | None:
        """Each patch's patient or slide as a number from 0, or None where they are unknown."""
        if self.group_by is None:
            return None
        return np.asarray(pd.factorize(self.table[self.group_by], sort=True)[0], dtype=np.int64)

    @cached_property
    def key(self) -> str:
        """A digest of the pixels, labels and groups in order. It does not depend on where the files lie."""
        columns = [self.table[name].tolist() for name in ("key", "label", "slide", "patient", "region")]
        return digest(columns, self.classes, self.size_px, self.mpp)


def list_classes(table: pd.DataFrame) -> tuple[str, ...]:
    """The classes that a table's labels name, sorted."""
    return tuple(sorted(set(table["label"].unique()) - {""}))


def split_rows(count: int, step: int) -> list[Rows]:
    """The positions up to `count`, `step` at a time."""
    return [np.arange(start, min(start + step, count)) for start in range(0, count, step)]
