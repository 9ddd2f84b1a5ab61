"""`fewpatch cache`."""

from dataclasses import dataclass
from pathlib import Path

from fewpatch.storage.cache import cache_folder, cap_bytes, trim


@dataclass(frozen=True)
class CacheState:
    folder: Path
    size_bytes: int

    def summary(self) -> str:
        return f"{self.folder}: {self.size_bytes / 1e6:,.0f} MB of at most {cap_bytes() / 1e6:,.0f} MB."


def manage_cache(clear: bool = False) -> CacheState:
    """Say where the cache is and how large, after emptying it if `clear`."""
    return CacheState(cache_folder(), trim(-1 if clear else cap_bytes()))
