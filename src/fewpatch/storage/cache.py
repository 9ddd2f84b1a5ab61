"""The folder of results that can be computed again, and its size cap."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from fewpatch.errors import FewpatchError, InputError
from fewpatch.storage.formats import Arrays, FileFormat, Header

DEFAULT_CAP_GB = 20.0


class CacheError(FewpatchError):
    """The cache cannot be written."""


def read(kind: FileFormat, path: Path) -> Arrays:
    """A cached file's arrays, which then count as recently used. Raises DamagedFile if it is missing or damaged."""
    arrays = kind.read(path)[1]
    with suppress(OSError):
        os.utime(path)
    return arrays


def write(kind: FileFormat, path: Path, header: Header, arrays: Arrays) -> None:
    """Add a file to the cache, and keep that within its cap."""
    with writing():
        kind.write(path, header, arrays)
        trim(cap_bytes())


@contextmanager
def writing() -> Iterator[None]:
    """Surround a write to the cache, to turn its failure into a CacheError with the remedy."""
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"Embeddings could not be cached in {cache_folder()} ({error.strerror}). "
            "Free some space there, or set FEWPATCH_CACHE to a folder that you can write in."
        ) from None


def cache_folder() -> Path:
    """`FEWPATCH_CACHE` if it is set, else the system's place for caches. We use a subfolder, since we delete in it."""
    return Path(os.environ.get("FEWPATCH_CACHE") or platformdirs.user_cache_path("fewpatch")) / "fewpatch-cache"


def cap_bytes() -> int:
    """The most that the cache may hold."""
    text = os.environ.get("FEWPATCH_CACHE_GB", DEFAULT_CAP_GB)
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"FEWPATCH_CACHE_GB is {text!r}. Set it to a number of gigabytes.") from None


def _list_entries() -> list[tuple[Path, int]]:
    """Each cached file with its size in bytes, the most recently used first."""
    found = []
    for path in cache_folder().glob("*/*/*"):
        with suppress(FileNotFoundError):  # another command may be trimming
            status = path.stat()
            found.append((status.st_mtime, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def trim(keep_bytes: int) -> int:
    """Delete the least recently used files until the rest fit in `keep_bytes`, and return their size."""
    total = kept = 0
    for path, size in _list_entries():
        total += size
        if total > keep_bytes:
            path.unlink(missing_ok=True)
        else:
            kept = total
    return kept
