"""The file that a finished run leaves. It is whole and belongs to its key, or it counts as absent."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
import safetensors.numpy
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from fewpatch.errors import InputError
from fewpatch.patches.patchset import Rows
from fewpatch.storage.files import digest, write_bytes

FORMAT_VERSION = 1

_ARRAYS = ("probabilities", "targets", "label_counts")


@dataclass(frozen=True, eq=False)
class RunResult:
    """A run's `probabilities` (test patches, classes), their true `targets`, and its labels in each class."""

    classes: tuple[str, ...]
    probabilities: npt.NDArray[np.float32]
    targets: Rows
    label_counts: Rows
    steps: int
    seconds: float


def write_result(path: Path, result: RunResult) -> None:
    """Store a result under its key, which is the stem of `path`."""
    arrays = {name: np.ascontiguousarray(getattr(result, name)) for name in _ARRAYS}
    facts = {"classes": result.classes, "steps": result.steps, "seconds": result.seconds}
    header = {"format": "cell", "version": FORMAT_VERSION, "facts": facts, "checksum": _checksum(path, facts, arrays)}
    write_bytes(path, safetensors.numpy.save(arrays, {"fewpatch": json.dumps(header)}))


def read_result(path: Path) -> RunResult | None:
    """None where the file is missing or damaged."""
    try:
        with safe_open(path, "np") as file:
            header = json.loads(file.metadata()["fewpatch"])
            if header["version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path}: cell format {header['version']} is newer than this fewpatch reads ({FORMAT_VERSION}). "
                    "Upgrade fewpatch, or choose another -o."
                )
            arrays = {name: file.get_tensor(name) for name in _ARRAYS}
        facts = header["facts"]
        if header["checksum"] != _checksum(path, facts, arrays):
            return None
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None
    return RunResult(tuple(facts["classes"]), steps=facts["steps"], seconds=facts["seconds"], **arrays)


@contextmanager
def claim(path: Path) -> Iterator[Path]:
    """Wait until no other worker is making `path`, and yield the name of its checkpoint, which success deletes."""
    checkpoint = path.parent / ".work" / f"{path.stem}.checkpoint"
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(checkpoint.with_suffix(".lock")):
        yield checkpoint
        checkpoint.unlink(missing_ok=True)


def _checksum(path: Path, facts: object, arrays: dict[str, np.ndarray]) -> str:
    layout = [(str(array.dtype), array.shape) for array in arrays.values()]
    return digest(path.stem, facts, layout, *(array.tobytes() for array in arrays.values()))
