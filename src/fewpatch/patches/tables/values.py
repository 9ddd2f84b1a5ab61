"""What a table's cells mean: which are missing, and the numbers in them."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.errors import InputError

# R's, pandas' and databases' words, dashes, and Excel's errors in any language.
_MISSING = re.compile(
    r"n/?a|n\.a\.?|<na>|nan|nat|null|\\n|[-–—−]+|[.?]|#(n/?[a-z]|#+|[\w/¡¿]+[!?])|err:\d+", re.IGNORECASE
)
_WHOLE = re.compile(r"(-?\d+)[.,]00?")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3})")


def is_missing(cell: str) -> bool:
    """Whether a stripped cell holds nothing, or a program's word for nothing."""
    return not cell or bool(_MISSING.fullmatch(cell))


def read_names(cells: pd.Series) -> pd.Series:
    """Labels or ids: "" where missing, and 1 for 1.0. `None` is a label but no id, and so is `-` beside `+`."""
    names = {cell: "" if is_missing(cell) else cell for cell in cells.unique()}
    if cells.name != "label":
        names["None"] = ""
    elif any(set(cell) == {"+"} for cell in names):
        names |= {dash: dash for dash in "-–−"}
    for cell, name in names.items():
        whole = _WHOLE.fullmatch(name)
        if whole:
            names[cell] = whole[1]
    return cells.map(names).astype(str)


@dataclass(frozen=True)
class Doubt:
    """The largest cell, such as 320.000, that was read as a decimal though its mark may separate thousands."""

    cell: str
    column: str
    line: int

    @property
    def as_thousands(self) -> float:
        """The other reading."""
        return float(re.sub("[.,]", "", self.cell))

    def refuse(self, path: Path) -> InputError:
        """The error for a table in which both readings are possible."""
        return InputError(
            f"{path}, line {self.line}: {self.column} is {self.cell!r}, which could be {self.as_thousands / 1000:g} "
            f"or {self.as_thousands:.0f}. Write it with no thousands separator, and with other than three decimals."
        )


def read_numbers(path: Path, cells: pd.DataFrame, wanted: str) -> tuple[pd.DataFrame, Doubt | None]:
    """Columns as floats of 0 or more, NaN where missing or -1. `wanted` says what to give instead of a bad cell.

    Whether a point or a comma separates decimals or thousands is learned from all the cells together.
    """
    coded = {column: pd.factorize(cells[column]) for column in cells}
    text = "\n".join(cell for _, distinct in coded.values() for cell in distinct.tolist())
    marks = [mark for mark in ".," if mark in text]
    decimal = [mark for mark in marks if _shows_decimals(mark, text)]
    thousands = [mark for mark in marks if mark not in decimal and (decimal or _shows_thousands(mark, text))]
    unsettled = not decimal and len(thousands) < len(marks)
    numbers, doubts = {}, []
    for column, (codes, distinct) in coded.items():
        words = distinct.tolist()
        values = np.array([_parse_number(word, thousands) for word in words], float)[codes]
        bad = np.flatnonzero(np.isinf(values) | ((values < 0) & (values != -1)))
        if len(bad):
            raise InputError(
                f"{path}, line {cells.index[bad[0]]}: {column} is {words[codes[bad[0]]]!r}. Give {wanted}."
            )
        numbers[column] = np.where(values == -1, np.nan, values)
        if unsettled:
            marked = cells[column][cells[column].str.fullmatch(r"\d+[.,]\d{3}")]
            doubts += [Doubt(cell, column, line) for line, cell in marked.drop_duplicates().items()]
    return pd.DataFrame(numbers, cells.index), max(doubts, key=lambda doubt: doubt.as_thousands, default=None)


def _shows_decimals(mark: str, text: str) -> bool:
    """Whether some line uses the mark as no thousands separator is used: 0.500, 1280.000, 1,280.000 or 12.5."""
    mark, other = re.escape(mark), re.escape(".,".replace(mark, ""))
    return bool(
        re.search(rf"^(0\d*|\d{{4,}}|.*{other}\d{{3}}){mark}\d|\d{mark}(\d\d?|\d{{4,}})(e.*)?$", text, re.M | re.I)
    )


def _shows_thousands(mark: str, text: str) -> bool:
    return bool(re.search(rf"{re.escape(mark)}\d{{3}}[.,]\d", text))


def _parse_number(cell: str, thousands: list[str]) -> float:
    """NaN if the cell is missing, and infinity if it is no number."""
    digits = cell
    for mark in thousands:
        digits = digits.replace(mark, "")
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        if is_missing(cell) or cell == "None":
            return np.nan
        joined = _SPACED_THOUSANDS.sub("", unicodedata.normalize("NFKC", cell))
        return np.inf if joined == cell else _parse_number(joined, thousands)
