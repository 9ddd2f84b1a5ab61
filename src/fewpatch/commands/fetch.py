"""`fewpatch fetch`."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from fewpatch.errors import FewpatchError, InputError
from fewpatch.patches.downloads import _PCAM_SPLITS, _WORK, CRC_CLASSES, _crc, _pcam
from fewpatch.storage.files import PathLike, output_folder

_CREDITS = {
    "crc": "Kather et al., Scientific Reports 2016 (CC BY 4.0)",
    "pcam": "Veeling et al., MICCAI 2018 (CC0)",
}


@dataclass(frozen=True)
class Fetched:
    """`data` holds the paths to give as DATA: CRC's sheet, or PCam's train, valid and test folders."""

    name: str
    folder: Path
    data: tuple[Path, ...]

    def summary(self) -> str:
        paths = "\n".join(f"  {path}" for path in self.data)
        return f"{self.name} is ready. Use as DATA:\n{paths}\nPlease credit {_CREDITS[self.name]}."


def fetch(name: str, out: PathLike | None = None) -> Fetched:
    """Download "crc" or "pcam" into `out`, by default a folder of that name here. A re-run skips finished files."""
    if name not in _CREDITS:
        raise InputError(f"There is no data set named {name!r}. Choose crc or pcam.")
    names = (*CRC_CLASSES, "crc.csv") if name == "crc" else _PCAM_SPLITS
    with output_folder(out or name, "fetch", names) as folder:
        try:
            for leftover in (*folder.glob(f"{_WORK}/tmp*"), *folder.glob("*/.partial-*")):  # of a killed run
                leftover.unlink()
            data = _crc(folder) if name == "crc" else _pcam(folder)
        except OSError as error:
            raise FewpatchError(f"{folder}: cannot write here ({error}). Free some space and run this again.") from None
        shutil.rmtree(folder / _WORK, ignore_errors=True)
    return Fetched(name, folder, data)
