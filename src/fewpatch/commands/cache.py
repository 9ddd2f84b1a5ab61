"""`fewpatch cache`."""

from dataclasses import dataclass
from pathlib import Path

from fewpatch.storage.cache import cache_folder, cap_bytes, trim


@dataclass(frozen=True)
class CacheState:
    """The embedding cache."""

    folder: Path
    size_bytes: int

    def summary(self) -> str:
        return f"{self.folder}: {self.size_bytes / 1e6:,.0f} MB of at most {cap_bytes() / 1e6:,.0f} MB."


def manage_cache(clear: bool = False) -> CacheState:
    """Say where the embedding cache is, and how large.

    Args:
        clear: Empty it first. What it held can all be computed again.

    Returns:
        Its folder, and its size in bytes.

    Raises:
        InputError: FEWPATCH_CACHE_GB is not a number.

    Example:
        >>> fewpatch.manage_cache(clear=True).size_bytes
        0
    """
    return CacheState(cache_folder(), trim(-1 if clear else cap_bytes()))
