"""Versioned files, and the one way to store arrays under a checksum. No file is ever unpickled."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fewpatch.errors import InputError
from fewpatch.storage.files import digest, write_bytes

Header = dict[str, Any]
Arrays = dict[str, npt.NDArray[Any]]


class DamagedFile(InputError):
    """A file is missing, is of another kind, or does not match its checksum."""


@dataclass(frozen=True)
class FileFormat:
    """A kind of file, and the newest version of it that this fewpatch writes and reads.

    `checksum_v1` gives the checksum of a version 1 file, for formats that had their own in that version.
    """

    name: str
    version: int
    checksum_v1: Callable[[Path, Header, Arrays], str] | None = None

    def require_readable(self, path: Path, version: object) -> None:
        """Refuse a file that a later fewpatch wrote."""
        if isinstance(version, int) and version > self.version:
            raise InputError(
                f"{path}: {self.name} format {version} is newer than this fewpatch reads ({self.version}). "
                "Upgrade fewpatch."
            )

    def write(self, path: Path, header: Header, arrays: Arrays, private: bool = False) -> None:
        """Write a safetensors file whose checksum covers both the header and the arrays."""
        arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        header = json.loads(json.dumps({"format": self.name, "version": self.version, **header}))
        header["checksum"] = _checksum(header, arrays)
        write_bytes(path, safetensors.numpy.save(arrays, {"fewpatch": json.dumps(header)}), private)

    def read_header(self, path: Path) -> Header | None:
        """The header alone, unchecked, or None if the file is not of this kind."""
        try:
            with safe_open(path, "np") as file:
                header = json.loads((file.metadata() or {})["fewpatch"])
        except (OSError, SafetensorError, KeyError, ValueError):
            return None
        return header if isinstance(header, dict) and header.get("format") == self.name else None

    def read(self, path: Path) -> tuple[Header, Arrays]:
        """The header and the arrays. Raises DamagedFile unless they match their checksum."""
        header = self.read_header(path)
        if header is None:
            raise DamagedFile(f"{path}: not a fewpatch {self.name}, or cut short. Check the path, or copy it again.")
        self.require_readable(path, header.get("version"))
        with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):
            arrays = safetensors.numpy.load_file(path)
            stated = header.pop("checksum")
            if self.checksum_v1 and header["version"] == 1:
                found = self.checksum_v1(path, header, arrays)
            else:
                found = _checksum(header, arrays)
            if found == stated:
                return header, arrays
        raise DamagedFile(f"{path}: the file is damaged. Copy it again, or make it again.")


def digest_arrays(arrays: Arrays) -> str:
    """A digest of the arrays' bytes, in the order of their names."""
    return digest(*(arrays[name].ravel().data for name in sorted(arrays)))


def _checksum(header: Header, arrays: Arrays) -> str:
    layout = {name: (str(array.dtype), array.shape) for name, array in arrays.items()}
    return digest(header, layout, digest_arrays(arrays))
