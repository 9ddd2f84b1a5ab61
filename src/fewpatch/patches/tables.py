"""Sheets as people save them (CSV, TSV, xlsx), read as text so that `007` and `None` stay what they are."""

import csv
import io
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from fewpatch.errors import InputError
from fewpatch.storage.files import PathLike, unescape_formula

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
MAX_TABLE_ROWS = 5_000_000
MAX_TABLE_BYTES = 1 << 30  # for a workbook, once unpacked
MAX_WORKBOOK_COLUMNS = 256
HEADER_WITHIN_ROWS = 50

# Other names for a column, best first, after dropping case, spaces and punctuation.
_ALIASES = {
    "path": ("filepath", "imagepath", "filename", "file", "image", "imagename", "imageid", "patch", "tile", "id"),
    "label": ("labels", "class", "classname", "classlabel", "category"),
    "slide": ("slideid", "slidename", "wsi"),
    "patient": ("patientid", "case", "caseid", "subject", "subjectid"),
    "x": ("minx",),
    "y": ("miny",),
}

Line = tuple[int, list[str]]  # the number that an editor shows, and the cells


def read_table(path: PathLike, required: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    """The named columns as stripped text, "" where empty, indexed by line number.

    The header may follow a title, and may spell a column in any case or by a usual alias. Blank rows and other
    columns are dropped. An optional column that the sheet lacks is all "", and is named in `attrs["absent"]`.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such sheet. Check the path.")
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: this spreadsheet format cannot be read. Save it as .xlsx or CSV UTF-8.")
    read = _read_workbook if path.suffix.lower() == ".xlsx" else _read_text
    try:
        _check_bytes(path, path.stat().st_size)
        return read(path, required, optional)
    except OSError as error:
        raise InputError(f"{path}: cannot read this sheet ({error.strerror}). Close it in other programs.") from None


def _read_text(path: Path, required: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path}: this is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from None
    _check_rows(path, text.count("\n"))

    def lines(delimiter: str, text: str, strict: bool) -> Iterator[Line]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {start}: {error}. Check its quotation marks.") from None

    delimiters = ",;\t|"
    heads = [list(islice(lines(delimiter, text[:100_000], False), HEADER_WITHIN_ROWS)) for delimiter in delimiters]
    choice, header, positions = _find_header(path, heads, required, optional)
    return _collect_rows(path, lines(delimiters[choice], text, True), header, positions, [*required, *optional], False)


def _read_workbook(path: Path, required: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
    import openpyxl

    def lines(worksheet: Any) -> Iterator[Line]:
        worksheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
        for number, cells in enumerate(worksheet.iter_rows(), 1):
            _check_rows(path, number)
            yield number, [_show_cell(cell) for cell in cells[:MAX_WORKBOOK_COLUMNS]]

    try:
        with zipfile.ZipFile(path) as archive:
            _check_bytes(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # about styles and drop-down lists, which are not read
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                tabs = [tab for tab in book.worksheets if tab.sheet_state == "visible"]
                heads = [list(islice(lines(tab), HEADER_WITHIN_ROWS)) for tab in tabs]
                choice, header, positions = _find_header(path, heads, required, optional)
                return _collect_rows(path, lines(tabs[choice]), header, positions, [*required, *optional], True)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # a damaged workbook fails in zipfile, zlib, the XML parser or openpyxl
        raise InputError(f"{path}: cannot read this workbook ({error}). Save it again as .xlsx or CSV UTF-8.") from None


def _show_cell(cell: Any) -> str:
    """A workbook cell as Excel shows it: 7 under the format 000 is 007."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return str(value)


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: a sheet may hold at most {MAX_TABLE_BYTES >> 20:,} MiB. Split it.")


def _check_rows(path: Path, count: int) -> None:
    if count > MAX_TABLE_ROWS:
        raise InputError(f"{path}: a sheet may have at most {MAX_TABLE_ROWS:,} rows. Split it.")


def _fold_heading(heading: str) -> str:
    """A heading without case, spaces, punctuation or a unit in brackets."""
    return re.sub(r"\([^()]*\)|[\W_]", "", heading.casefold())


def _find_header(
    path: Path, readings: list[list[Line]], required: Sequence[str], optional: Sequence[str]
) -> tuple[int, Line, dict[str, int]]:
    """Among several readings of a sheet's top, find the first line that names the most columns, and their places."""
    found = []
    for choice, lines in enumerate(readings):
        for line in lines:
            headings = [_fold_heading(cell) for cell in line[1]]
            positions = {}
            for column in (*required, *optional):
                spellings = (_fold_heading(column), *_ALIASES.get(column, ()))
                if spelling := next((name for name in spellings if name in headings), None):
                    positions[column] = headings.index(spelling)
            if positions and all(column in positions for column in required):
                found.append((choice, line, positions))
    if not found:
        raise InputError(
            f"{path}: found no header row that names {' and '.join(required or optional[:1])}. "
            f"Add a first row such as: {','.join([*required, *optional][: max(2, len(required))])}"
        )
    choice, (number, cells), positions = max(found, key=lambda candidate: len(candidate[2]))
    for position in positions.values():
        if [_fold_heading(cell) for cell in cells].count(_fold_heading(cells[position])) > 1:
            raise InputError(f"{path}, line {number}: two columns are named {cells[position]!r}. Rename one.")
    return choice, (number, cells), positions


def _collect_rows(
    path: Path, lines: Iterable[Line], header: Line, positions: dict[str, int], columns: list[str], workbook: bool
) -> pd.DataFrame:
    width = len(header[1])
    headings = [header[1][position].strip() for position in positions.values()]
    rows = {}
    for number, cells in lines:
        if number <= header[0]:
            continue
        if not workbook and "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under a header of {width}. "
                "Put quotation marks round a cell that holds the separator."
            )
        cells += [""] * (width - len(cells))
        row = [unescape_formula(cells[position]).strip() for position in positions.values()]
        if any(row) and row != headings:  # sheets joined end to end repeat their header
            rows[number] = row
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=list(positions), dtype=str)
    absent = [column for column in columns if column not in positions]
    table = table.assign(**dict.fromkeys(absent, ""))[columns]
    table.attrs["absent"] = absent
    return table


def make_label_table(table: pd.DataFrame, table_path: Path, mpp: float | None) -> pd.DataFrame:
    """A label sheet with only the columns that say something."""
    columns = {
        "path": [relate_path(source, table_path.parent) for source in table["source"]],
        "label": table["label"].tolist(),
    }
    columns |= {name: table[name].tolist() for name in ("slide", "patient") if (table[name] != "").any()}
    if (table["x"] >= 0).any():
        columns |= {name: table[name].tolist() for name in ("x", "y", "extent")}
    return pd.DataFrame(columns | ({"mpp": [mpp] * len(table)} if mpp else {}))


def relate_path(source: PathLike, folder: Path) -> str:
    """Relative, so that the sheet and the data can move together; there is no such path between Windows drives."""
    path, folder = Path(source).parent.resolve() / Path(source).name, folder.resolve()
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()
