"""The label store: every action that a user took, in one SQLite file. Rows are added, and never removed."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

import shapely

from fewpatch.errors import FewpatchError, InputError
from fewpatch.slides.annotations.shapes import Geometry
from fewpatch.storage.formats import FileFormat

STORE_FORMAT = FileFormat("label store", 2)
APPLICATION_ID = int.from_bytes(b"fwpL")

Kind = Literal["label", "clear", "skip", "paint", "erase", "add", "rename", "merge", "delete"]

_CLASSES = "(id INTEGER PRIMARY KEY, name TEXT NOT NULL)"
_STROKES = """(
    action INTEGER PRIMARY KEY REFERENCES actions, content TEXT NOT NULL, name TEXT NOT NULL,
    area TEXT NOT NULL, hides TEXT NOT NULL
)"""
_CHANGES = "(id TEXT PRIMARY KEY, tab TEXT NOT NULL, action INTEGER NOT NULL REFERENCES actions, time TEXT NOT NULL)"
_SCHEMA = f"""
BEGIN;
CREATE TABLE classes {_CLASSES};
CREATE TABLE given_names (name TEXT PRIMARY KEY, class INTEGER NOT NULL REFERENCES classes);
CREATE TABLE actions (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, class INTEGER REFERENCES classes, time TEXT NOT NULL, undone TEXT,
    name TEXT, heir INTEGER REFERENCES classes
);
CREATE TABLE places (
    action INTEGER NOT NULL REFERENCES actions, content TEXT NOT NULL, name TEXT NOT NULL,
    x INTEGER NOT NULL, y INTEGER NOT NULL, extent INTEGER NOT NULL, field TEXT NOT NULL, hides INTEGER NOT NULL
);
CREATE TABLE strokes {_STROKES};
CREATE TABLE changes {_CHANGES};
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 2;
COMMIT;
"""
# Version 1 held each class's last name and a table of its earlier ones, and every `clear` hid the data's own label.
_FROM_VERSION_1 = f"""
PRAGMA foreign_keys = OFF;
BEGIN;
ALTER TABLE actions ADD name TEXT;
ALTER TABLE actions ADD heir INTEGER REFERENCES classes;
ALTER TABLE places ADD hides INTEGER NOT NULL DEFAULT 0;
UPDATE places SET hides = 1 WHERE action IN (SELECT id FROM actions WHERE kind = 'clear');
CREATE TABLE strokes {_STROKES};
CREATE TABLE changes {_CHANGES};
INSERT INTO actions (kind, class, time, name)
    SELECT 'rename', class, time, lead(old_name, 1, name) OVER (PARTITION BY class ORDER BY renames.rowid)
    FROM renames JOIN classes ON id = class ORDER BY renames.rowid;
CREATE TABLE first_names {_CLASSES};
INSERT INTO first_names
    SELECT id, coalesce((SELECT old_name FROM renames WHERE class = id ORDER BY rowid), name) FROM classes;
DROP TABLE renames;
DROP TABLE classes;
ALTER TABLE first_names RENAME TO classes;
PRAGMA user_version = 2;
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


class Stroke(NamedTuple):
    """The `area` that a brush or an eraser covered, in level-0 pixels of the slide with the content key `content`.

    `hides` is the part of it in which an eraser met the data's own labels.
    """

    content: str
    name: str
    area: Geometry
    hides: Geometry


class Sender(NamedTuple):
    """The `id` that a page gave to a change, and the browser's `tab` that it came from."""

    id: str
    tab: str


@dataclass(frozen=True, eq=False)
class Action:
    """`target` is a class's number from 0, `name` its new name, and `heir` the class that it is merged into.

    `places` says of each patch whether clearing it met one of the data's own labels.
    """

    kind: Kind
    target: int | None = None
    name: str | None = None
    heir: int | None = None
    places: dict[Place, bool] = field(default_factory=dict)
    stroke: Stroke | None = None
    undone: bool = False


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
        if version == 1:
            with self._transaction() as db:
                db.executescript(_FROM_VERSION_1)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA foreign_keys = ON")
                yield db
        except sqlite3.Error as error:
            raise FewpatchError(f"{self.path}: {error}. Check that its disk is connected and has room.") from error

    def read_classes(self) -> list[str]:
        """The name that each class was made with. Actions may have renamed or removed it since."""
        with self._transaction() as db:
            return [name for (name,) in db.execute("SELECT name FROM classes ORDER BY id")]

    def read_given_names(self) -> dict[str, int]:
        """The class that each name in the data or a model stands for, whatever it is called by now."""
        with self._transaction() as db:
            return dict(db.execute("SELECT name, class FROM given_names"))

    def add_given_name(self, name: str, target: int) -> None:
        """Let a name stand for a class, which is made if it is the next."""
        with self._transaction() as db:
            db.execute("INSERT OR IGNORE INTO classes VALUES (?, ?)", [target, name])
            db.execute("INSERT INTO given_names VALUES (?, ?)", [name, target])

    def record(self, action: Action, sender: Sender) -> int:
        """Add one action, wholly or not at all, and return its id."""
        with self._transaction() as db:
            if action.kind == "add":
                db.execute("INSERT INTO classes VALUES (?, ?)", [action.target, action.name])
            values = action.kind, action.target, _now(), action.name, action.heir
            number = db.execute("INSERT INTO actions VALUES (NULL, ?, ?, ?, NULL, ?, ?)", values).lastrowid
            places = ((number, *place, hides) for place, hides in action.places.items())
            db.executemany("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?, ?, ?)", places)
            if action.stroke:
                content, name, area, hides = action.stroke
                db.execute("INSERT INTO strokes VALUES (?, ?, ?, ?, ?)", [number, content, name, area.wkt, hides.wkt])
            db.execute("INSERT INTO changes VALUES (?, ?, ?, ?)", [*sender, number, _now()])
        return number or 0

    def set_undone(self, action: int, undone: bool, sender: Sender) -> None:
        """Undo an action, or redo it."""
        with self._transaction() as db:
            db.execute("UPDATE actions SET undone = ? WHERE id = ?", [_now() if undone else None, action])
            db.execute("INSERT INTO changes VALUES (?, ?, ?, ?)", [*sender, action, _now()])

    def read_changes(self) -> list[tuple[Sender, int]]:
        """Each change that was applied, oldest first, with the id of the action that it made, undid or redid."""
        with self._transaction() as db:
            rows = db.execute("SELECT id, tab, action FROM changes ORDER BY rowid")
            return [(Sender(change, tab), action) for change, tab, action in rows]

    def read_actions(self) -> dict[int, Action]:
        """Every action by its id, oldest first."""
        with self._transaction() as db:
            strokes = {
                number: Stroke(content, name, *shapely.from_wkt(shapes))
                for number, content, name, *shapes in db.execute("SELECT * FROM strokes")
            }
            rows = db.execute("SELECT id, kind, class, name, heir, undone FROM actions ORDER BY id")
            actions = {
                number: Action(kind, target, name, heir, {}, strokes.get(number), undone is not None)
                for number, kind, target, name, heir, undone in rows
            }
            for number, *place, hides in db.execute("SELECT * FROM places ORDER BY rowid"):
                actions[number].places[Place(*place)] = bool(hides)
        return actions


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
