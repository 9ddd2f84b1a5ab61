import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewpatch.errors import InputError
from fewpatch.patches.tables import reading
from fewpatch.patches.tables.reading import read_cells, read_table
from fewpatch.patches.tables.values import read_numbers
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
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", "", "no header row that names path"),
        ("s.csv", "a.png,tumor\n", "no header row"),
        ("s.csv", CLEAN.encode("utf-32"), "CSV UTF-8"),
        ("s.csv", "path,label\na.png,Опухоль\n".encode("cp1251"), "CSV UTF-8"),
        ("s.csv", CLEAN + "c.png,tumor, high grade,8\n", "line 4: 4 cells"),
        ("s.csv", CLEAN + 'c.png,"tumor,8\nd.png,stroma,9\n', "line 4.*quotation"),
        ("s.csv", "path,label,Label\na,b,c\n", "two columns"),
        ("s.xlsx", CLEAN, "cannot read this workbook"),
        ("s.xls", CLEAN, "Save it as .xlsx"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


def test_limits(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for cell in ("path", "a" * 30_000, "b"):
        book.active.append([cell])
    book.save(workbook := tmp_path / "s.xlsx")
    monkeypatch.setattr(reading, "MAX_TABLE_ROWS", 2)
    for path, content in (workbook, None), (tmp_path / "s.csv", CLEAN):
        with pytest.raises(InputError, match="at most 2 rows"):
            read(path, content)
    monkeypatch.setattr(reading, "MAX_TABLE_BYTES", workbook.stat().st_size)
    with pytest.raises(InputError, match="MiB"):
        read(workbook)


@given(st.lists(st.text("=+-@'\",;\t\n07aé ").map(str.strip), min_size=1, max_size=5))
def test_our_own_csv_reads_back_unchanged(tmp_path_factory, labels):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_csv(path, pd.DataFrame({"path": "a.png", "label": labels}))
    assert read_cells(path, ["path", "label"]).named["label"].tolist() == labels


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("label", ["é", "5 µm", "nécrose – œdème", "Größe", "São", "ÉPI à ½"])
def test_excels_encodings(tmp_path, encoding, label):
    assert read(tmp_path / "s.txt", f"path\tlabel\r\na\t{label}\r\n".encode(encoding))["label"].tolist() == [label]


@pytest.mark.parametrize(
    "word", ["NA", "n/a", "#N/A", "NaN", "null", "NULL", "<NA>", "-", "—", "#REF!", "#DIV/0!", "#NAME?", "#NV", "\\N"]
)
def test_words_for_nothing_are_missing(tmp_path, word):
    assert read(tmp_path / "s.csv", f"path,label,slide\na,{word},{word}\n").to_numpy().tolist() == [["a", "", ""]]


def test_names_that_look_like_numbers_or_like_nothing(tmp_path):
    table = read(tmp_path / "s.csv", "path,label,slide\na,1.0,007\nb,1,7.0\nc,None,None\nd,-,7.10\ne,++,#12\n")
    assert table["label"].tolist() == ["1", "1", "None", "-", "++"]
    assert table["slide"].tolist() == ["007", "7", "", "7.10", "#12"]


@pytest.mark.parametrize(
    "heading",
    [
        *("Patient No", "Patient No.", "PATIENT #", "Patient Nº", "MRN", "Pt ID", "PatID", "case number", "Case"),
        *("participant", "Donor", "subject_code", "bcr_patient_barcode", "Medical Record Number", "Anon. Patient ID"),
    ],
)
def test_patient_headings(tmp_path, heading):
    text = f"Patient age,pT,Inpatient,Slide No,{heading}\n61,T2,yes,S1,P1\n"
    (tmp_path / "s.csv").write_text(text, encoding="utf-8")
    assert read_table(tmp_path / "s.csv", ["slide", "patient"]).to_numpy().tolist() == [["S1", "P1"]]


def test_a_patient_outranks_a_case_and_a_file_outranks_a_slides_number(tmp_path):
    (tmp_path / "s.csv").write_text("Case,Slide No,File name,MRN\nC1,1,a.svs,M1\n")
    assert read_table(tmp_path / "s.csv", ["slide", "patient"]).to_numpy().tolist() == [["a.svs", "M1"]]


@pytest.mark.parametrize(
    ("cells", "numbers", "doubt"),
    [
        (["320.000", "0.000"], [320, 0], None),
        (["320.000", "1280.000"], [320, 1280], None),
        (["12,5", "320,000"], [12.5, 320], None),
        (["12,800", "1,280.5"], [12800, 1280.5], None),
        (["12.800", "1.280.000"], [12800, 1280000], None),
        (["12 800", "1'280", "1.28E+04"], [12800, 1280, 12800], None),
        (["\uff14\uff18\uff0e5", "1\xa0280"], [48.5, 1280], None),
        (["64.000", "320.000", "5"], [64, 320, 5], "320.000"),
    ],
)
def test_decimal_and_thousands_marks(tmp_path, cells, numbers, doubt):
    values, found = read_numbers(tmp_path, pd.DataFrame({"x": cells}), "")
    assert (values["x"].tolist(), found and found.cell) == (numbers, doubt)
