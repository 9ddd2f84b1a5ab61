import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fewpatch.errors import FewpatchError, InputError
from fewpatch.viewer.labels.classes import replay_classes
from fewpatch.viewer.labels.store import Action, LabelStore, Place, Sender

STORED = Path(__file__).parents[1] / "stored" / "labels-v1.sqlite"
PLACE, SENDER = Place("abc", "a.svs@0,0", 0, 0, 32, "32 px"), Sender("change", "tab")


def name_classes(store):
    classes = replay_classes(store.read_classes(), store.read_actions().values())
    return [classes.names[target] for target in classes.living]


def list_columns(store):
    with closing(sqlite3.connect(store.path)) as db:
        assert not db.execute("PRAGMA foreign_key_check").fetchall()
        return db.execute(
            "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c ORDER BY t.name, cid"
        ).fetchall()


def test_a_store_of_version_1_opens_whole(tmp_path):
    LabelStore(shutil.copy(STORED, tmp_path / "labels.sqlite"))
    store = LabelStore(tmp_path / "labels.sqlite")
    assert name_classes(store) == ["tumour", "b", "nécrose"]
    assert store.read_given_names() == {"a": 0, "b": 1}
    actions, field = store.read_actions(), "32 px at 0.5 µm/px"
    found = [
        (number, one.kind, one.target, {place[1:]: hides for place, hides in one.places.items()})
        for number, one in actions.items()
        if not one.undone
    ]
    assert found == [
        (1, "label", 2, {("one.tif@64,64", 64, 64, 32, field): False, ("one.tif@96,64", 96, 64, 32, field): False}),
        (2, "clear", None, {("one.tif@192,64", 192, 64, 32, field): True}),
        (4, "skip", None, {("one.tif@192,64", 192, 64, 32, field): False}),
        (5, "rename", 0, {}),
    ]
    assert actions[3].undone and actions[3].places
    assert list_columns(store) == list_columns(LabelStore(tmp_path / "new.sqlite"))
    assert store.record(Action("add", 3, "a"), SENDER) == 6


def test_every_renaming_of_version_1_is_kept_in_order(tmp_path):
    with closing(sqlite3.connect(shutil.copy(STORED, tmp_path / "labels.sqlite"))) as db, db:
        for target, name in (1, "a"), (0, "b"), (1, "stroma"):
            db.execute("INSERT INTO renames SELECT id, name, '' FROM classes WHERE id = ?", [target])
            db.execute("UPDATE classes SET name = ? WHERE id = ?", [name, target])
    store = LabelStore(tmp_path / "labels.sqlite")
    renames = [(one.target, one.name) for one in store.read_actions().values() if one.kind == "rename"]
    assert store.read_classes()[:2] == ["a", "b"] and renames == [(0, "tumour"), (1, "a"), (0, "b"), (1, "stroma")]


def test_a_migration_that_fails_leaves_version_1(tmp_path):
    path = shutil.copy(STORED, tmp_path / "labels.sqlite")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE first_names (in_the_way)")
    before = path.read_bytes()
    with pytest.raises(FewpatchError):
        LabelStore(path)
    assert path.read_bytes() == before


def test_a_store_of_version_2_opens_whole(tmp_path):
    store = LabelStore(shutil.copy(STORED.with_name("labels-v2.sqlite"), tmp_path / "labels.sqlite"))
    assert name_classes(store) == ["tumour", "b"] and store.read_given_names() == {"a": 0, "b": 1}
    actions = list(store.read_actions().values())
    kinds = "add label paint erase clear skip label rename merge add delete"
    assert [one.kind for one in actions] == kinds.split() and [one.undone for one in actions].index(True) == 6
    assert actions[2].stroke.area.bounds == (90, 90, 170, 110) and actions[2].stroke.hides.is_empty
    assert actions[3].stroke.hides.bounds == (290, 118, 310, 138) and list(actions[4].places.values()) == [True]
    assert (actions[8].target, actions[8].heir) == (2, 1) and len(store.read_changes()) == 12


def test_an_action_is_stored_wholly_or_not_at_all(tmp_path):
    store = LabelStore(tmp_path / "labels.sqlite")
    with pytest.raises(FewpatchError):
        store.record(Action("clear", places={PLACE: False, PLACE._replace(x=None): False}), SENDER)
    assert store.read_actions() == {} and store.read_changes() == []


@pytest.mark.parametrize(
    ("change", "message"), [("user_version = 3", "format 3 is newer"), ("application_id = 7", "not a fewpatch label")]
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
