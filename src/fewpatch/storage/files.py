"""Writing files so that nothing is half-written, and nothing of the user's is replaced by surprise."""

import hashlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from fewpatch.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_ABANDONED_S = 3600
OUTPUTS_RECORD = ".fewpatch-outputs"
_FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")
_DEFUSED = re.compile(r"^'(?='*[=+\-@\t\r])")


def digest(*parts: object) -> str:
    """A 32-character key of byte strings and JSON-like values that is the same on every machine."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
        state.update(memoryview(data).nbytes.to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:32]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path` to write to; it becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def csv_text(table: "pd.DataFrame") -> str:
    """The table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def defuse(cell: object) -> object:
        return _FORMULA.sub("'", cell) if isinstance(cell, str) else cell

    words = table.select_dtypes(exclude=["number", "bool"]).columns
    safe = table.assign(**{name: table[name].map(defuse) for name in words}).rename(columns=defuse)
    return str(safe.to_csv(index=False, lineterminator="\n"))


def unescape_formula(cell: str) -> str:
    """Undo the apostrophe that `csv_text` adds."""
    return _DEFUSED.sub("", cell)


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    write_text(path, csv_text(table))


@contextmanager
def exclusive(lock_file: Path, what: Path) -> Iterator[None]:
    """Hold `lock_file`, or refuse at once if another command does. A killed process releases it."""
    lock = FileLock(lock_file, blocking=False)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{what}: another fewpatch command is writing here. Wait, or choose another -o.") from None
    except OSError as error:
        raise InputError(f"{what}: cannot write here ({error.strerror}). Choose another -o.") from None
    try:
        yield
    finally:
        lock.release()


def written_by(folder: Path) -> dict[str, str]:
    """The names in a folder that fewpatch wrote, each with its command. The user's own files may lie beside them."""
    try:
        return dict(json.loads((folder / OUTPUTS_RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


@contextmanager
def output_folder(folder: PathLike, command: str, names: Iterable[str]) -> Iterator[Path]:
    """Lock a folder for one command that will write the files or subfolders `names` in it.

    A name that exists is replaced only if the same command wrote it there before.
    """
    folder = Path(folder)
    with exclusive(folder / ".fewpatch-lock", folder):
        owners = written_by(folder)
        for name in names:
            if (folder / name).exists() and owners.get(name) != command:
                raise InputError(
                    f"{folder / name} exists and was not written by `fewpatch {command}`. "
                    "Move it, or choose another -o."
                )
            owners[name] = command
        write_json(folder / OUTPUTS_RECORD, owners)
        for leftover in folder.glob(".partial-*"):
            with suppress(FileNotFoundError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED_S:  # `train` may be writing here too
                    leftover.unlink()
        yield folder
