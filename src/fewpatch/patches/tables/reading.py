"""Tables as people save them (CSV, TSV, xlsx), read as text so that `007` and `None` stay what they are."""

import csv
import io
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.tables.headings import find_columns, fold_heading
from fewpatch.patches.tables.values import read_names
from fewpatch.storage.files import PathLike, unescape_formula

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
UNREAD_TABLE_SUFFIXES = frozenset({".xls", ".ods", ".numbers"})
MAX_TABLE_ROWS = 5_000_000
MAX_TABLE_BYTES = 1 << 30  # for a workbook, once unpacked
MAX_WORKBOOK_COLUMNS = 256
HEADER_WITHIN_ROWS = 50

Line = tuple[int, list[str]]  # the number that an editor shows, and the cells
Chooser = Callable[[Sequence[str]], Sequence[str]]


@dataclass(frozen=True, eq=False)
class Cells:
    """A table's stripped text, indexed by line number.

    `named` has the columns asked for, all "" where the table lacks one, and `headings` how it heads those that it
    has. `others` are the remaining headings, and `chosen` the columns that were picked from among them.
    """

    named: pd.DataFrame
    headings: dict[str, str]
    others: list[str]
    chosen: pd.DataFrame


@dataclass(frozen=True)
class _Request:
    path: Path
    required: Sequence[str]
    optional: Sequence[str]
    choose: Chooser


def read_table(path: PathLike, required: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    """The named columns of `read_cells` as labels and ids, which are "" where missing."""
    cells = read_cells(path, required, optional).named
    return cells.assign(**{column: read_names(cells[column]) for column in cells})


def read_cells(
    path: PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    choose: Chooser = lambda others: (),
    frame: pd.DataFrame | None = None,
) -> Cells:
    """The named columns, and those that `choose` picks from the other headings. Blank rows are dropped.

    The header may follow a title, and may spell a column in any case or in a usual other way.
    A data `frame` is read as if it had been saved at `path`.
    """
    path = Path(path)
    if frame is not None:
        return _read_text(frame.to_csv(index=bool(frame.index.name)), _Request(path, required, optional, choose))
    if not path.is_file():
        raise InputError(f"{path}: no such table. Check the path.")
    if path.suffix.lower() in UNREAD_TABLE_SUFFIXES:
        raise InputError(f"{path}: this spreadsheet format cannot be read. Save it as .xlsx or CSV UTF-8.")
    request = _Request(path, required, optional, choose)
    try:
        _check_bytes(path, path.stat().st_size)
        return _read_workbook(path, request) if path.suffix.lower() == ".xlsx" else _read_text(_decode(path), request)
    except OSError as error:
        raise InputError(f"{path}: cannot read this table ({error.strerror}). Close it in other programs.") from None


def _decode(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode("utf-8-sig")  # left to choose, the library takes some short UTF-8 tables for Windows-1252
    except UnicodeDecodeError:
        text = str(charset_normalizer.from_bytes(data, cp_isolation=["utf_16", "cp1252"]).best() or "\0")
    if "\0" in text:
        raise InputError(f'{path}: this is not UTF-8, UTF-16 or Windows-1252 text. Save it as "CSV UTF-8" or as .xlsx.')
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_text(text: str, request: _Request) -> Cells:
    path = request.path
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
    choice, header, positions = _find_header(request, heads)
    return _collect_rows(request, lines(delimiters[choice], text, True), header, positions, workbook=False)


def _read_workbook(path: Path, request: _Request) -> Cells:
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
                choice, header, positions = _find_header(request, heads)
                return _collect_rows(request, lines(tabs[choice]), header, positions, workbook=True)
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
        raise InputError(f"{path}: a table may hold at most {MAX_TABLE_BYTES >> 20:,} MiB. Split it.")


def _check_rows(path: Path, count: int) -> None:
    if count > MAX_TABLE_ROWS:
        raise InputError(f"{path}: a table may have at most {MAX_TABLE_ROWS:,} rows. Split it.")


def _find_header(request: _Request, readings: list[list[Line]]) -> tuple[int, Line, dict[str, int]]:
    """Among several readings of a table's top, find the first line that names the most columns, and their places."""
    path, required, columns = request.path, request.required, [*request.required, *request.optional]
    found = []
    for choice, lines in enumerate(readings):
        for line in lines:
            positions = find_columns(line[1], columns)
            if positions and all(column in positions for column in required):
                found.append((choice, line, positions))
    if not found:
        raise InputError(
            f"{path}: found no header row that names {' and '.join(required or columns[:1])}. "
            f"Add a first row such as: {','.join(columns[: max(2, len(required))])}"
        )
    choice, (number, cells), positions = max(found, key=lambda candidate: len(candidate[2]))
    for position in positions.values():
        if [fold_heading(cell) for cell in cells].count(fold_heading(cells[position])) > 1:
            raise InputError(f"{path}, line {number}: two columns are named {cells[position]!r}. Rename one.")
    return choice, (number, cells), positions


def _collect_rows(
    request: _Request, lines: Iterable[Line], header: Line, positions: dict[str, int], workbook: bool
) -> Cells:
    start, headings = header[0], [cell.strip() for cell in header[1]]
    others = [heading for place, heading in enumerate(headings) if heading and place not in positions.values()]
    chosen = request.choose(others)
    for heading in chosen:
        if headings.count(heading) > 1:
            raise InputError(f"{request.path}, line {start}: two columns are named {heading!r}. Rename one.")
    places, width = [*positions.values(), *map(headings.index, chosen)], len(headings)
    kept_headings = [headings[place] for place in places]
    numbers, values = [], []  # one flat list: a list for each row would keep the garbage collector busy
    for number, cells in lines:
        if number <= start:
            continue
        if len(cells) > width and not workbook and "".join(cells[width:]).strip():
            raise InputError(
                f"{request.path}, line {number}: {len(cells)} cells under a header of {width}. "
                "Put quotation marks round a cell that holds the separator."
            )
        cells += [""] * (width - len(cells))
        row = [cells[place].strip() for place in places]
        if any(row) and row != kept_headings:  # tables joined end to end repeat their header
            numbers.append(number)
            values += row
    values = [unescape_formula(cell).strip() if "'" in cell else cell for cell in values]
    index, columns = pd.Index(numbers, dtype=int), [values[place :: len(places)] for place in range(len(places))]
    named = pd.DataFrame(dict(zip(positions, columns, strict=False)), index, dtype=str)
    return Cells(
        named.reindex(columns=[*request.required, *request.optional], fill_value=""),
        {column: headings[place] for column, place in positions.items()},
        others,
        pd.DataFrame(dict(zip(chosen, columns[len(positions) :], strict=True)), index, dtype=str),
    )
