"""A label table's positions on slides: which columns give them, in what unit and frame, and as corners or centres."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.tables.headings import fold_heading
from fewpatch.patches.tables.values import Doubt, is_missing, read_numbers

# A heading is read as a run of these words. Where two begin alike, the longer comes first.
_WORDS = {
    "filler": "coordinates?|coords?|position|pos|location|loc|bounding|bbox|box|roi|global|in(?!$)",
    "x": "x",
    "y": "y",
    "left": "left",
    "top": "top|upper",
    "right": "right",
    "bottom": "bottom|lower",
    "near": "min|start|origin|corner|tl",
    "far": "max|end|br",
    "centre": "centroid|center|centre|middle|mid|point|c",
    "width": "width|w",
    "height": "height|h",
    "size": "extent|size",
    "px": "pixels?|pix|px|(?:level|lvl|l)0",
    "um": "[uμ]m|microns?|micromet(?:er|re)s?",
    "mm": "mm",
    "nm": "nm",
    "tile": "tile|patch",
    "n0": "0",
    "n1": "1",
    "n2": "2",
}
_WORD = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _WORDS.items()))
_MICRONS = {"um": 1.0, "mm": 1000.0, "nm": 0.001}
_ROLES = {
    **dict.fromkeys(["x", "near x", "n0 x", "left", "left x", "left top x", "left near top x"], "left"),
    **dict.fromkeys(["y", "near y", "n0 y", "top", "top y", "left top y", "left near top y"], "top"),
    **dict.fromkeys(["far x", "n2 x", "right", "right x", "bottom right x"], "right"),
    **dict.fromkeys(["far y", "n2 y", "bottom", "bottom y", "bottom right y"], "bottom"),
    "n1 x": "x1",
    "n1 y": "y1",
    "centre x": "centre x",
    "centre y": "centre y",
    "width": "width",
    "height": "height",
    "size": "size",
}
_OWN_HEADINGS = ("x", "y", "extent", "minx", "miny")
_QUPATH_CENTROID = re.compile(r"centroid[xy]([uμ]m|px)")
_SCALES = {"level": 0, "pyramidlevel": 0, "downsample": 1}  # their values at level 0
_PLACE_WORD = re.compile(
    "coord|position|location|centre|center|centroid|box|bounds|corner|offset|geom|polygon|wkt|^xy|^(pos|loc|points?|roi)$"
)
_SLIDE_FACT = re.compile("mpp|res|size|dim|spacing|scale|width|height|shape")
_PARTNERS = ("x", "y"), ("col", "row"), ("column", "row"), ("left", "top")
POSITION_REMEDY = "Head each patch's top-left corner x and y, in level-0 pixels, or x_um and y_um."


@dataclass(frozen=True)
class Frame:
    """How to read the `x`, `y`, `width` and `height` of the table at `path`.

    `position_um` and `size_um` are the µm in one unit, or None for level-0 pixels. Positions are top-left corners
    unless `centred`, and are counted from the scan's origin unless from QuPath's.
    """

    path: Path
    position_um: float | None
    size_um: float | None
    centred: bool
    from_qupath: bool
    doubt: Doubt | None


class _Column(NamedTuple):
    heading: str
    role: str
    unit: str  # "" where the heading states none

    @property
    def rank(self) -> tuple[bool, bool]:
        return _join_words(self.heading) not in _OWN_HEADINGS, self.unit in _MICRONS


def find_position_headings(headings: Sequence[str]) -> list[str]:
    """The headings that `read_positions` needs: all that may tell a place, whether it can read them or not."""
    paired = _find_pairs(headings)
    return [
        heading
        for heading in headings
        if _parse_heading(heading)
        or heading in paired
        or fold_heading(heading) in _SCALES
        or _PLACE_WORD.search(fold_heading(heading))
    ]


def find_placed(cells: pd.DataFrame) -> pd.Series:
    """Which rows give something for a position."""
    columns = filter(None, map(_parse_heading, cells.columns))
    placed = pd.Series(False, cells.index)
    for heading in [column.heading for column in columns if column.role in ("left", "x1", "centre x")]:
        placed |= cells[heading].isin(
            [cell for cell in cells[heading].unique() if not is_missing(cell) and cell != "-1"]
        )
    return placed


def read_positions(path: Path, cells: pd.DataFrame) -> pd.DataFrame:
    """`x`, `y`, `width`, `height`, `is_point` and `frame` of the rows that have a position.

    Args:
        path: The table.
        cells: The columns of `find_position_headings`, for the rows that name slides.
    """
    roles = _choose_columns(path, list(cells.columns))
    centred = "centre x" in roles and not {"left", "top"} <= roles.keys()
    across, down = (roles.get(role) for role in (("centre x", "centre y") if centred else ("left", "top")))
    if not (across and down and find_placed(cells[[across.heading]]).any()):
        _refuse_unread(path, cells)
        return pd.DataFrame(columns=["x", "y", "width", "height", "is_point", "frame"], dtype=float)
    sizes = _choose_sizes(roles, centred)
    position_um, size_um = _find_units(path, [across, down], sizes)
    _refuse_other_levels(path, cells)
    headings = list(dict.fromkeys(column.heading for column in (across, down, *sizes)))
    numbers, doubt = read_numbers(path, cells[headings], "a number of 0 or more, such as 12800")
    if doubt and not position_um and not doubt.cell.endswith("000"):
        raise doubt.refuse(path)  # few positions are thousandths of a pixel
    places = pd.DataFrame({"x": numbers[across.heading], "y": numbers[down.heading], "width": np.nan, "height": np.nan})
    for column, side, axis in zip(sizes, ("width", "height"), "xy", strict=False):
        places[side] = numbers[column.heading] - (places[axis] if column.role in ("right", "bottom") else 0)
    faults = {
        f"only one of {across.heading} and {down.heading} is given": places["x"].isna() != places["y"].isna(),
        "only one side of the patch is given": places["width"].isna() != places["height"].isna(),
        "the patch has no area": (places["width"] <= 0) | (places["height"] <= 0),
    }
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{path}, line {rows.idxmax()}: {fault}. Correct or remove that row.")
    places = places[places["x"].notna()]
    corners = places[["x", "y"]].to_numpy()
    if not position_um and corners.max(initial=0) <= 1 and (corners % 1).any():
        raise InputError(f"{path}: its positions look like fractions of the slide. {POSITION_REMEDY}")
    from_qupath = bool(_QUPATH_CENTROID.fullmatch(_join_words(across.heading)))
    frame = Frame(path, position_um, size_um, centred, from_qupath, doubt)
    return places.assign(is_point=places["width"].isna() & centred, frame=frame)


def _join_words(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def _parse_heading(heading: str) -> _Column | None:
    text = _join_words(heading)
    words = list(_WORD.finditer(text))
    if "".join(word[0] for word in words) != text:
        return None
    kinds = {str(word.lastgroup) for word in words}
    units = kinds & {"px", *_MICRONS}
    role = _ROLES.get(" ".join(sorted(kinds - units - {"filler", "tile"})))
    if role is None or len(units) > 1 or (role == "size" and text.startswith("pix")):
        return None
    if "tile" in kinds and not units and role in ("left", "top") and kinds & {"x", "y"}:
        return None  # tile_x counts tiles as often as pixels
    return _Column(heading, role, next(iter(units), ""))


def _choose_columns(path: Path, headings: list[str]) -> dict[str, _Column]:
    """The column for each role. fewpatch's own headings come first, and then pixels."""
    columns = list(filter(None, map(_parse_heading, headings)))
    from_zero = any(_join_words(column.heading).startswith("x0") for column in columns)
    numbered = {"x1": "right", "y1": "bottom"} if from_zero else {"x1": "left", "y1": "top"}
    rivals = defaultdict(list)
    for column in columns:
        role = numbered.get(column.role, column.role)
        rivals[role].append(column._replace(role=role))
    chosen = {}
    for role, alike in rivals.items():
        first, *rest = sorted(alike, key=lambda column: column.rank)
        if rest and rest[0].rank == first.rank and rivals.keys() & {"left", "centre x"}:
            raise InputError(f"{path}: both {first.heading!r} and {rest[0].heading!r} could place a patch. Remove one.")
        chosen[role] = first
    return chosen


def _choose_sizes(roles: dict[str, _Column], centred: bool) -> list[_Column]:
    """The columns that give the width and the height, or none."""
    choices = [("size", "size"), ("width", "height"), ("width", "width"), ("height", "height")]
    if not centred:
        choices.insert(1, ("right", "bottom"))
    return next(([roles[role] for role in pair] for pair in choices if set(pair) <= roles.keys()), [])


def _find_units(path: Path, position: list[_Column], sizes: list[_Column]) -> tuple[float | None, float | None]:
    """The µm in a unit of position and of size. Only a size may differ from the rest, and then it must say so."""
    stated = [column for column in sizes if column.unit or _join_words(column.heading) == "extent"]
    apart = stated == sizes and all(column.role not in ("right", "bottom") for column in sizes)
    for group in (position, sizes) if apart else ([*position, *sizes],):
        if len({_MICRONS.get(column.unit) for column in group}) > 1:
            names = ", ".join(dict.fromkeys(repr(column.heading) for column in group))
            raise InputError(f"{path}: {names} do not state one unit. Add it to each heading, as in width_um.")
    return _MICRONS.get(position[0].unit), _MICRONS.get(sizes[0].unit) if sizes else None


def _refuse_other_levels(path: Path, cells: pd.DataFrame) -> None:
    for heading in cells:
        if fold_heading(heading) in _SCALES:
            other = pd.to_numeric(cells[heading], errors="coerce") > _SCALES[fold_heading(heading)]
            if other.any():
                raise InputError(
                    f"{path}, line {other.idxmax()}: {heading} is {cells[heading][other].iloc[0]}, so its pixels may "
                    "not be level 0's. Give positions and sizes in level-0 pixels, and remove that column."
                )


def _find_pairs(headings: Sequence[str]) -> set[str]:
    """Headings that differ only as x does from y, or a column from a row, and those like centroid-0."""
    known = {_join_words(heading): heading for heading in headings}
    pairs = {known[letter] for both in ("ij", "rc") if set(both) <= known.keys() for letter in both}
    pairs |= {heading for text, heading in known.items() if _PLACE_WORD.search(text) and text[-1].isdigit()}
    for text, heading in known.items():
        for word, partner in _PARTNERS:
            for match in re.finditer(word, text):
                other = text[: match.start()] + partner + text[match.end() :]
                if other in known and not _SLIDE_FACT.search(text):
                    pairs |= {heading, known[other]}
    return pairs


def _refuse_unread(path: Path, cells: pd.DataFrame) -> None:
    """Stop at numbers that look like a place, since without one a row's label would cover its whole slide."""
    paired = _find_pairs(list(cells.columns))
    for heading in cells:
        column = _parse_heading(heading)
        is_axis = heading in paired or (column and column.role not in ("width", "height", "size"))
        pattern = r"(?!-1$)[^a-zA-Z]*\d" if is_axis else r".*\d([,;]\s*|[ _x])\d"
        numbers = cells[heading][cells[heading].str.match(pattern)]
        if len(numbers):
            raise InputError(
                f"{path}, line {numbers.index[0]}: {heading!r} looks like a position, but it cannot be read as one. "
                f"{POSITION_REMEDY} If each row means a whole slide, remove that column."
            )
