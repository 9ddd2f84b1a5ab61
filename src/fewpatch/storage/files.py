"""Digests, and writing files so that none is ever half-written."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")
_DEFUSED = re.compile(r"^'(?='*[=+\-@\t\r])")
_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
_MAX_NAME_BYTES = 255


def repair_name(name: str) -> str:
    """A file's name as valid text. Bytes that are not UTF-8 are read as Latin-1, which older systems wrote."""
    return name if name.isascii() else name.translate(_AS_LATIN_1)


def fit_name(stem: str, ending: str = "") -> str:
    """A file name of `stem` and `ending`. A stem that leaves no room is cut, and ends in a digest of itself."""
    encoded, room = os.fsencode(stem), _MAX_NAME_BYTES - len(ending.encode())
    if len(encoded) <= room:
        return stem + ending
    return f"{encoded[: room - 9].decode(errors='ignore')}-{digest(stem)[:8]}{ending}"


def digest(*parts: object) -> str:
    """A 32-character key of byte strings and JSON-like values that is the same on every machine."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
        state.update(memoryview(data).nbytes.to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:32]


def digest_file(path: Path) -> str:
    """`digest` of a file's bytes, which need not fit in memory."""
    length = path.stat().st_size.to_bytes(8, "little")
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(length)).hexdigest()[:32]


def sample_bytes(path: Path, count: int = 64, length: int = 1 << 15) -> Iterator[bytes | int]:
    """The file's size and evenly spaced pieces of it, which for a small file are all of it."""
    size = path.stat().st_size
    yield size
    with path.open("rb") as file:
        for offset in sorted({max(size - length, 0) * i // (count - 1) for i in range(count)}):
            file.seek(offset)
            yield file.read(length)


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


def write_bytes(path: Path, data: bytes, private: bool = False) -> None:
    """Write atomically. A `private` file can be read by its owner alone."""
    with atomic(path) as partial:
        partial.touch(0o600 if private else 0o666)
        partial.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 atomically."""
    write_bytes(path, repair_name(text).encode())


def write_json(path: Path, value: object) -> None:
    """Write JSON atomically."""
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    write_bytes(path, text.encode(errors="backslashreplace"))  # a path that is not UTF-8 reads back as it was


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object in one of our own files, or an empty one if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, IsADirectoryError, ValueError, TypeError, RecursionError):
        return {}


def csv_text(table: "pd.DataFrame") -> str:
    """The table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def defuse(value: object) -> object:
        return _FORMULA.sub("'", value) if isinstance(value, str) else value

    words = table.select_dtypes(exclude=["number", "bool"]).columns
    safe = table.assign(**{name: table[name].map(defuse) for name in words}).rename(columns=defuse)
    return repair_name(safe.to_csv(index=False, lineterminator="\n"))


def unescape_formula(value: str) -> str:
    """Undo the apostrophe that `csv_text` adds."""
    return _DEFUSED.sub("", value)


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Write `csv_text` atomically."""
    write_text(path, csv_text(table))
