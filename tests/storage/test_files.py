import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewpatch.errors import InputError
from fewpatch.storage.files import atomic, csv_text, digest, unescape_formula
from fewpatch.storage.outputs import output_folder


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic(path) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.txt", "old")]


@given(st.text("'=+-@a1 ,\"", min_size=1))
def test_text_stays_text_in_a_spreadsheet_and_comes_back(text):
    written = pd.read_csv(io.StringIO(csv_text(pd.DataFrame({"t": [text], "n": [-1.5]}))), dtype=str, na_filter=False)
    assert written["t"][0][0] not in "=+-@"
    assert (unescape_formula(written["t"][0]), written["n"][0]) == (text, "-1.5")


def test_digests_keep_their_parts_apart():
    assert len({digest(b"ab", b"c"), digest(b"a", b"bc"), digest(b"abc"), digest(["ab", "c"])}) == 4


def test_a_folder_has_one_writer_who_replaces_only_its_own_files(tmp_path):
    with output_folder(tmp_path, "one", ["ours"]):
        (tmp_path / "ours").touch()
        with pytest.raises(InputError, match="another fewpatch command"), output_folder(tmp_path, "one", []):
            pass
    (tmp_path / "theirs").touch()
    with output_folder(tmp_path, "one", ["ours"]) as folder:
        assert folder == tmp_path
    for command, name in ("one", "theirs"), ("two", "ours"):
        with pytest.raises(InputError, match=f"{name} exists"), output_folder(tmp_path, command, [name]):
            pass
    (tmp_path / ".fewpatch-outputs").write_text("{damaged")
    with pytest.raises(InputError, match="ours exists"), output_folder(tmp_path, "one", ["ours"]):
        pass
