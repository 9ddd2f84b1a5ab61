"""The file that a finished run leaves. It is whole and belongs to its key, or it counts as absent."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
from filelock import FileLock

from fewpatch.patches.patchset import Rows
from fewpatch.storage.files import digest
from fewpatch.storage.formats import Arrays, DamagedFile, FileFormat, Header

_ARRAYS = ("probabilities", "targets", "label_counts")


def _checksum_v1(path: Path, header: Header, arrays: Arrays) -> str:
    layout = [(str(arrays[name].dtype), arrays[name].shape) for name in _ARRAYS]
    return digest(path.stem, header["facts"], layout, *(arrays[name].tobytes() for name in _ARRAYS))


RUN_FORMAT = FileFormat("cell", 2, _checksum_v1)  # the name that files have had since version 1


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
    facts = {"classes": result.classes, "steps": result.steps, "seconds": result.seconds}
    RUN_FORMAT.write(path, {"key": path.stem, "facts": facts}, {name: getattr(result, name) for name in _ARRAYS})


def read_result(path: Path) -> RunResult | None:
    """None where the file is missing or damaged."""
    with suppress(DamagedFile):
        header, arrays = RUN_FORMAT.read(path)
        facts = header["facts"]
        if header.get("key", path.stem) == path.stem:
            return RunResult(tuple(facts["classes"]), steps=facts["steps"], seconds=facts["seconds"], **arrays)
    return None


@contextmanager
def claim(path: Path) -> Iterator[Path]:
    """Wait until no other worker is making `path`, and yield the name of its checkpoint, which success deletes."""
    checkpoint = path.parent / ".work" / f"{path.stem}.checkpoint"
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(checkpoint.with_suffix(".lock")):
        yield checkpoint
        checkpoint.unlink(missing_ok=True)
