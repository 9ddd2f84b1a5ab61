import openpyxl
import pytest
from made_slides import picture, write_slide

from fewpatch.commands.load import load
from fewpatch.errors import InputError
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions

PATIENTS = "slide,patient\na,P1\nb,P2\n"
LABELS = "path,x,y,label\na.tif,64,64,t\nb.tif,64,64,n\n"


def slides(folder, *names):
    for seed, name in enumerate(names):
        write_slide(folder / f"{name}.tif", picture(seed=seed))


def write(path, text):
    path.write_text(text)
    return path


def patients(data, **options):
    return load(data, size_px=64, tiles="all", **options).table.drop_duplicates("source")["patient"].tolist()


@pytest.mark.parametrize("name", ["patients.csv", "Patients.CSV", "PATIENTS.tsv", "patients.xlsx"])
def test_the_table_is_found_beside_any_data(tmp_path, name):
    folder = tmp_path / "scans"
    slides(folder, "a", "b")
    write(folder / name, PATIENTS)
    if name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for line in PATIENTS.split():
            book.active.append(line.split(","))
        book.save(folder / name)
    above = write(tmp_path / "l.csv", LABELS.replace("\na", "\nscans/a").replace("\nb", "\nscans/b"))
    for data in folder, write(folder / "l.csv", LABELS), above:
        assert patients(data) == ["P1", "P2"]
    assert patients(folder / "b.tif") == ["P2"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"patients.csv": "slide,patient\nc,P1\n"}, "names none of the data's slides"),
        ({"patients.csv": "slide,who\na,P1\n"}, "no header row that names slide and patient"),
        ({"patients.csv": PATIENTS, "Patients.tsv": PATIENTS}, "Keep one"),
        ({"patients.xls": ""}, "Save it as .xlsx"),
        ({"patients.csv": PATIENTS, "l.csv": "path,patient\na,P1\nb,P1\n"}, "gives b.tif to 'P2', but .* to 'P1'"),
        ({"l.csv": "path,patient\na,P1\na,P2\n"}, "under two patients"),
        ({"l.csv": "path,slide,patient,x,y\na,1,P1,0,0\nb,1,P2,0,0\nb,1,,64,0\n"}, "Fill in its patient"),
    ],
)
def test_patients_are_never_passed_over(tmp_path, files, message):
    slides(tmp_path, "a", "b")
    for name, text in ({"l.csv": LABELS} | files).items():
        write(tmp_path / name, text)
    with pytest.raises(InputError, match=message):
        patients(tmp_path / "l.csv")


def test_a_table_that_could_change_no_split_only_warns(tmp_path, caplog):
    slides(tmp_path, "a", "b")
    write(tmp_path / "patients.csv", "slide,patient\nc,P1\n")
    assert patients(write(tmp_path / "l.csv", "path,patient\na,Q\nb,R\n")) == ["Q", "R"]
    assert patients(tmp_path / "a.tif") == [""]
    assert caplog.text.count("names none") == 2


@pytest.mark.parametrize(("ours", "theirs"), [("P2", "P1"), ("P2", "D:\\scans\\P1"), ("left", "right")])
@pytest.mark.parametrize("place", ["", "inside", "elsewhere"])
def test_a_row_is_not_given_to_a_namesake_in_another_folder(tmp_path, ours, theirs, place):
    slides(tmp_path / ours, "HE")
    for name in "right", "elsewhere":
        (tmp_path / name).mkdir()
    table = write(tmp_path / place.replace("inside", ours) / "p.csv", f"slide,patient\n{theirs}/HE.tif,first\n")
    with pytest.raises(InputError, match="names none"):
        patients(tmp_path / ours, patients=table)


def test_one_row_does_not_serve_two_namesakes(tmp_path):
    slides(tmp_path, "P1/HE", "P2/HE")
    write(tmp_path / "patients.csv", "slide,patient\nHE,first\n")
    with pytest.raises(InputError, match="line 2: 'HE' could be"):
        patients(tmp_path)


def test_dropped_zeros_match_only_where_there_is_no_doubt(tmp_path):
    slides(tmp_path, "007", "012")
    write(tmp_path / "patients.csv", "slide,patient\n7,003\n12.0,4\n")
    assert patients(tmp_path) == patients(write(tmp_path / "l.csv", "path,patient\n007,3\n012,4\n")) == ["003", "4"]
    write(tmp_path / "patients.csv", "slide,patient\n7,P1\n007,P2\n12,P3\n")
    assert patients(tmp_path) == ["P2", "P3"]
    slides(tmp_path, "007", "012", "12x", "0012")
    with pytest.raises(InputError, match="'12' could be"):
        patients(tmp_path)


def test_namesakes_stay_apart_under_their_own_name_but_not_under_an_id(tmp_path):
    slides(tmp_path, "P1/HE", "P2/HE")
    for slide, expected in ("HE", ["P1_HE.tif", "P2_HE.tif"]), ("S1", ["S1", "S1"]):
        path = write(
            tmp_path / "l.csv", f"path,slide,x,y,label\nP1/HE.tif,{slide},64,64,t\nP2/HE.tif,{slide},64,64,n\n"
        )
        assert load(path).table["slide"].tolist() == expected


def test_one_patient_in_two_tables_is_one_group(tmp_path):
    slides(tmp_path, "a", "b", "c", "d")
    first = write(tmp_path / "1.csv", "path,x,y,label,patient\na,64,64,t,007\nb,64,64,t,P1\n")
    second = write(tmp_path / "2.csv", "path,x,y,label,patient\nc,64,64,n,7\nd,64,64,n,p1\n")
    assert open_data([first, second], DataOptions()).table["patient"].tolist() == ["007", "P1"] * 2


def test_one_file_under_its_name_and_under_an_id_is_one_slide(tmp_path):
    slides(tmp_path, "a")
    first = write(tmp_path / "1.csv", "path,slide,x,y,label\na.tif,S1,64,64,t\n")
    second = write(tmp_path / "2.csv", "path,slide,x,y,label\na.tif,a,192,64,n\n")
    assert open_data([first, second], DataOptions(None, FieldOfView(64))).table["slide"].tolist() == ["S1", "S1"]
