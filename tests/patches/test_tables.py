import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewpatch.errors import InputError
from fewpatch.patches import tables as sheets
from fewpatch.patches.tables import read_table
from fewpatch.storage.files import write_csv

CLEAN = "path,label,slide\na.png,Tumör,007\nb c.png,None,7\n"
ROWS = [["a.png", "Tumör", "007"], ["b c.png", "None", "7"]]


def read(path, content=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, ["path"], ["label", "slide"])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        "\ufeff" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Labels, first round\nFile\n\n" + CLEAN,
        CLEAN + "path,label,slide\n",
        CLEAN.replace("path,label,slide", " File Name ,CLASS,Slide_ID"),
        'id,notes,slide,path,label\n1,"a, b\nc",007,a.png,Tumör\n2,,7,b c.png,None',
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path / "s.csv", text).to_numpy().tolist() == ROWS


def test_a_workbook_reads_as_excel_shows_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    tab = book.create_sheet()
    for row in (["Title"], [], ["Filename", "Class", "Slide"], ["a.png", "Tumör", 7], [], ["b c.png", "None", 7.0]):
        tab.append(row)
    tab["C4"].number_format = "000"
    book.save(tmp_path / "s.xlsx")
    table = read(tmp_path / "s.xlsx")
    assert table.to_numpy().tolist() == ROWS
    assert table.index.tolist() == [4, 6]


def test_missing_cells_and_columns_are_empty(tmp_path):
    table = read(tmp_path / "s.csv", "path,label\na.png\n")
    assert table.to_numpy().tolist() == [["a.png", "", ""]]
    assert table.attrs["absent"] == ["slide"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", "", "no header row that names path"),
        ("s.csv", "a.png,tumor\n", "no header row"),
        ("s.csv", CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("s.csv", CLEAN + "c.png,tumor, high grade,8\n", "line 4: 4 cells"),
        ("s.csv", CLEAN + 'c.png,"tumor,8\nd.png,stroma,9\n', "line 4.*quotation"),
        ("s.csv", "path,label,Label\na,b,c\n", "two columns"),
        ("s.xlsx", CLEAN, "cannot read this workbook"),
        ("s.xls", CLEAN, "Save it as .xlsx"),
    ],
)
def test_a_sheet_that_could_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


def test_limits(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for cell in ("path", "a" * 30_000, "b"):
        book.active.append([cell])
    book.save(workbook := tmp_path / "s.xlsx")
    monkeypatch.setattr(sheets, "MAX_TABLE_ROWS", 2)
    for path, content in (workbook, None), (tmp_path / "s.csv", CLEAN):
        with pytest.raises(InputError, match="at most 2 rows"):
            read(path, content)
    monkeypatch.setattr(sheets, "MAX_TABLE_BYTES", workbook.stat().st_size)
    with pytest.raises(InputError, match="MiB"):
        read(workbook)


@given(st.lists(st.text("=+-@'\",;\t\n07aé ").map(str.strip), min_size=1, max_size=5))
def test_our_own_csv_reads_back_unchanged(tmp_path_factory, labels):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_csv(path, pd.DataFrame({"path": "a.png", "label": labels}))
    assert read(path)["label"].tolist() == labels
