from pathlib import Path

import pytest
from command_line import contents
from hypothesis import given
from hypothesis import strategies as st

from fewpatch.storage import outputs
from fewpatch.storage.files import digest, digest_file, write_text
from fewpatch.storage.outputs import output_folder, replacing

NAMES = "pictures", "table.csv"


def publish(folder, **files):
    with output_folder(folder, "test", NAMES), replacing(folder, NAMES) as staging:
        for name, text in files.items():
            write_text(staging / ("table.csv" if name == "table" else f"pictures/{name}"), text)


def shown(folder):
    return {name: data.decode() for name, data in contents(folder).items() if not name.startswith(".")}


def test_untouched_files_give_way_and_all_others_stay(tmp_path):
    publish(tmp_path, table="1", a="1", b="1", c="1")
    for name in "table.csv", "pictures/b", "pictures/mine":
        (tmp_path / name).write_text("typed")
    publish(tmp_path, table="2", a="2")
    kept = dict.fromkeys(["table-kept-1.csv", "pictures/b-kept-1", "pictures/mine"], "typed")
    assert shown(tmp_path) == {"table.csv": "2", "pictures/a": "2", **kept}


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_kill_while_results_are_put_in_place_is_mended_by_the_next_run(tmp_path, monkeypatch, moves):
    publish(tmp_path, table="1", a="1", b="1")
    real, left = Path.replace, iter(range(moves))

    def replace_until_killed(path, target):
        if outputs._FINISHED in path.parts and next(left, None) is None:
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_killed)
        publish(tmp_path, table="2", a="2", b="2")
    assert set(shown(tmp_path).values()) <= {"2"} and "table.csv" not in shown(tmp_path)
    with output_folder(tmp_path, "test", NAMES):
        assert shown(tmp_path) == dict.fromkeys(["table.csv", "pictures/a", "pictures/b"], "2")


@given(st.binary())
def test_a_files_digest_is_that_of_its_bytes(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("digest") / "file"
    path.write_bytes(data)
    assert digest_file(path) == digest(data)


def test_a_table_whose_digest_is_not_known_is_kept_aside(tmp_path):
    for text in "1", "2":
        with outputs.output_table(tmp_path / "hits.csv", "test") as staging:
            write_text(staging / "hits.csv", text)
        (tmp_path / outputs.DIGESTS_RECORD).unlink()
    assert shown(tmp_path) == {"hits.csv": "2", "hits-kept-1.csv": "1"}
