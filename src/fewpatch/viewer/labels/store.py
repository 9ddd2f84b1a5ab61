"""The label store: every action that a user took, in one SQLite file. Rows are added, and never removed."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from fewpatch.errors import FewpatchError, InputError
from fewpatch.storage.formats import FileFormat

STORE_FORMAT = FileFormat("label store", 1)
APPLICATION_ID = int.from_bytes(b"fwpL")

Kind = Literal["label", "clear", "skip"]

_SCHEMA = f"""
BEGIN;
CREATE TABLE classes (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE given_names (name TEXT PRIMARY KEY, class INTEGER NOT NULL REFERENCES classes);
CREATE TABLE renames (class INTEGER NOT NULL REFERENCES classes, old_name TEXT NOT NULL, time TEXT NOT NULL);
CREATE TABLE actions (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, class INTEGER REFERENCES classes, time TEXT NOT NULL, undone TEXT
);
CREATE TABLE places (
    action INTEGER NOT NULL REFERENCES actions, content TEXT NOT NULL, name TEXT NOT NULL,
    x INTEGER NOT NULL, y INTEGER NOT NULL, extent INTEGER NOT NULL, field TEXT NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {STORE_FORMAT.version};
COMMIT;
"""


class Place(NamedTuple):
    """On a slide: its content key, and a square in level-0 pixels. Otherwise: a digest of the pixels, and -1 thrice.

    `name` is the patch's id, and `field` the patch size and resolution at which it was seen.
    """

    content: str
    name: str
    x: int
    y: int
    extent: int
    field: str


class Action(NamedTuple):
    """`target` is the class's number from 0, for the kind "label" only."""

    id: int
    kind: Kind
    target: int | None
    places: list[Place]


class LabelStore:
    """A method that returns has reached the disk. No connection is held, so the file is whole between calls."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with self._transaction() as db:
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    db.executescript(_SCHEMA)
                maker, version, state = (
                    db.execute(f"PRAGMA {name}").fetchone()[0]
                    for name in ("application_id", "user_version", "quick_check")
                )
        except FewpatchError as error:
            maker, version, state = APPLICATION_ID, 0, error.__cause__
        if maker != APPLICATION_ID:
            raise InputError(f"{path}: this is not a fewpatch label store. Choose another --project.")
        STORE_FORMAT.require_readable(path, version)
        if state != "ok":
            raise InputError(f"{path}: cannot be opened ({state}). Restore a copy of it, or choose another --project.")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA foreign_keys = ON")
                yield db
        except sqlite3.Error as error:
            raise FewpatchError(f"{self.path}: {error}. Check that its disk is connected and has room.") from error

    def classes(self) -> list[str]:
        with self._transaction() as db:
            return [name for (name,) in db.execute("SELECT name FROM classes ORDER BY id")]

    def add_class(self, name: str) -> int:
        with self._transaction() as db:
            query = "INSERT INTO classes SELECT count(*), ? FROM classes"
            return db.execute(query, [name]).lastrowid or 0

    def rename_class(self, target: int, name: str) -> None:
        with self._transaction() as db:
            db.execute("INSERT INTO renames SELECT id, name, ? FROM classes WHERE id = ?", [_now(), target])
            db.execute("UPDATE classes SET name = ? WHERE id = ?", [name, target])

    def given_names(self) -> dict[str, int]:
        """The class that each name in the data or a model stands for, whatever it is called by now."""
        with self._transaction() as db:
            return dict(db.execute("SELECT name, class FROM given_names"))

    def add_given_name(self, name: str, target: int) -> None:
        with self._transaction() as db:
            db.execute("INSERT INTO given_names VALUES (?, ?)", [name, target])

    def record(self, kind: Kind, target: int | None, places: Iterable[Place]) -> int:
        """Add one action, wholly or not at all, and return its id."""
        with self._transaction() as db:
            action = db.execute("INSERT INTO actions VALUES (NULL, ?, ?, ?, NULL)", [kind, target, _now()]).lastrowid
            db.executemany("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?, ?)", ((action, *place) for place in places))
        return action or 0

    def undo(self, action: int) -> None:
        with self._transaction() as db:
            db.execute("UPDATE actions SET undone = ? WHERE id = ?", [_now(), action])

    def actions(self) -> list[Action]:
        """The actions that were not undone, oldest first."""
        with self._transaction() as db:
            standing = db.execute("SELECT id, kind, class FROM actions WHERE undone IS NULL ORDER BY id")
            actions = {number: Action(number, kind, target, []) for number, kind, target in standing}
            for number, *place in db.execute("SELECT * FROM places ORDER BY rowid"):
                if number in actions:
                    actions[number].places.append(Place(*place))
        return list(actions.values())


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
