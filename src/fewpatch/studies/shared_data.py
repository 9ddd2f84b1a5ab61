"""Source: DATA that a process loads once, however many cells use it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from fewpatch.errors import InputError
from fewpatch.patches.loading import load
from fewpatch.patches.patchset import PatchSet, Rows

SETS_KEPT_BY_A_WORKER = 4  # training, validation, test and weak data

_Options = tuple[tuple[str, Any], ...]


@dataclass(frozen=True, eq=False)
class Source:
    """Sent to a worker, it leaves its pixels behind, and the worker loads them for itself."""

    path: str
    options: _Options
    key: str
    loaded: PatchSet | None = field(repr=False)

    @property
    def patches(self) -> PatchSet:
        return _reloaded(self.path, self.options, self.key) if self.loaded is None else self.loaded

    def __reduce__(self) -> tuple[type["Source"], tuple[object, ...]]:
        return Source, (self.path, self.options, self.key, None)


@dataclass(frozen=True, eq=False)
class Part:
    """Some positions in a Source."""

    source: Source
    rows: Rows

    @property
    def patches(self) -> PatchSet:
        return self.source.patches.take(self.rows)


def open_source(path: str, **options: Any) -> Source:
    """`options` are those of `load`."""
    patches = load(path, **options)
    return Source(path, tuple(options.items()), patches.key, patches)


@lru_cache(SETS_KEPT_BY_A_WORKER)
def _reloaded(path: str, options: _Options, key: str) -> PatchSet:
    patches = load(path, **dict(options))
    if patches.key != key:
        raise InputError(f"{path}: the data changed after the plan started. Run the command again.")
    return patches
