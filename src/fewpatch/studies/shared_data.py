"""DATA that a process loads once, however many runs use it."""

from dataclasses import dataclass, field
from functools import lru_cache

from fewpatch.errors import InputError
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.storage.files import digest


@dataclass(frozen=True, eq=False)
class SharedData:
    """Patches, and how to load them. Sent to a worker, it leaves its pixels behind, and the worker loads its own."""

    path: str
    options: DataOptions
    key: str
    loaded: PatchSet | None = field(repr=False)
    subset_keys: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def patches(self) -> PatchSet:
        """All its patches."""
        return _reload(self.path, self.options, self.key) if self.loaded is None else self.loaded

    def __reduce__(self) -> tuple[type["SharedData"], tuple[object, ...]]:
        return SharedData, (self.path, self.options, self.key, None)


@dataclass(frozen=True, eq=False)
class Subset:
    """Some rows of shared data, such as one fold."""

    data: SharedData
    rows: Rows

    @property
    def patches(self) -> PatchSet:
        """The patches in those rows."""
        return self.data.patches.take(self.rows)

    @property
    def key(self) -> str:
        """A digest of the patches. It is taken once, though every method and budget asks for the same fold's."""
        which = digest(self.rows.tobytes())
        if which not in self.data.subset_keys:
            self.data.subset_keys[which] = self.patches.key
        return self.data.subset_keys[which]


def open_shared(path: str, options: DataOptions) -> SharedData:
    """Load the data at `path`."""
    patches = open_data(path, options)
    return SharedData(path, options, patches.key, patches)


@lru_cache(4)  # training, validation, test and weak data
def _reload(path: str, options: DataOptions, key: str) -> PatchSet:
    patches = open_data(path, options)
    if patches.key != key:
        raise InputError(f"{path}: the data changed after the plan started. Run the command again.")
    return patches
