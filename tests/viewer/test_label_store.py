import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fewpatch.errors import FewpatchError, InputError
from fewpatch.viewer.label_store import LabelStore, Place

STORED = Path(__file__).parents[1] / "stored" / "labels-v1.sqlite"
PLACE = Place("abc", "a.svs@0,0", 0, 0, 32, "32 px")


def test_a_store_of_version_1_opens_whole(tmp_path):
    store = LabelStore(shutil.copy(STORED, tmp_path / "labels.sqlite"))
    assert store.classes() == ["tumour", "b", "nécrose"]
    assert store.given_names() == {"a": 0, "b": 1}
    found = [(a.id, a.kind, a.target, [place[1:] for place in a.places]) for a in store.actions()]
    field = "32 px at 0.5 µm/px"
    assert found == [
        (1, "label", 2, [("one.tif@64,64", 64, 64, 32, field), ("one.tif@96,64", 96, 64, 32, field)]),
        (2, "clear", None, [("one.tif@192,64", 192, 64, 32, field)]),
        (4, "skip", None, [("one.tif@192,64", 192, 64, 32, field)]),
    ]
    assert len({place.content for action in store.actions() for place in action.places}) == 1
    assert store.record("label", 0, [PLACE]) == 5


def test_history_outlives_undoing_and_renaming(tmp_path):
    store = LabelStore(tmp_path / "labels.sqlite")
    name = "x'); DROP TABLE classes; --"
    store.undo(store.record("label", store.add_class(name), [PLACE]))
    store.rename_class(0, "y")
    assert store.actions() == [] and store.classes() == ["y"]
    with closing(sqlite3.connect(store.path)) as db:
        assert db.execute("SELECT kind, undone IS NOT NULL FROM actions").fetchall() == [("label", 1)]
        assert db.execute("SELECT old_name FROM renames").fetchall() == [(name,)]
        assert db.execute("SELECT count(*) FROM places").fetchone() == (1,)


def test_an_action_is_stored_wholly_or_not_at_all(tmp_path):
    store = LabelStore(tmp_path / "labels.sqlite")
    with pytest.raises(FewpatchError):
        store.record("clear", None, [PLACE, PLACE._replace(x=None)])
    assert store.actions() == []


@pytest.mark.parametrize(
    ("change", "message"), [("user_version = 2", "format 2 is newer"), ("application_id = 7", "not a fewpatch label")]
)
def test_a_newer_or_foreign_file_is_refused_and_left_alone(tmp_path, change, message):
    path = LabelStore(tmp_path / "labels.sqlite").path
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA {change}")
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        LabelStore(path)
    assert path.read_bytes() == before


def test_a_damaged_store_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "labels.sqlite").write_bytes(cut := STORED.read_bytes()[:9000])
    with pytest.raises(InputError, match="Restore a copy"):
        LabelStore(path)
    assert path.read_bytes() == cut
