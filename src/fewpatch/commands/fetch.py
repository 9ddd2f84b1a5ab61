"""`fewpatch fetch`."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from fewpatch.errors import FewpatchError, InputError
from fewpatch.patches.downloads import CRC_CLASSES, PCAM_SPLITS, WORK_FOLDER, download_crc, download_pcam
from fewpatch.storage.files import PathLike
from fewpatch.storage.outputs import output_folder

_CREDITS = {
    "crc": "Kather et al., Scientific Reports 2016 (CC BY 4.0)",
    "pcam": "Veeling et al., MICCAI 2018 (CC0)",
}


@dataclass(frozen=True)
class Fetched:
    """`data` holds the paths to give as DATA: CRC's label table, or PCam's train, valid and test folders."""

    name: str
    folder: Path
    data: tuple[Path, ...]

    def summary(self) -> str:
        paths = "\n".join(f"  {path}" for path in self.data)
        return f"{self.name} is ready. Use as DATA:\n{paths}\nPlease credit {_CREDITS[self.name]}."


def fetch(name: str, out: PathLike | None = None) -> Fetched:
    """Download a public data set. A re-run skips finished files.

    Args:
        name: "crc" or "pcam".
        out: The folder to write in. By default, one of that name here.

    Returns:
        The paths to use as DATA.

    Raises:
        FewpatchError: The download failed, or does not match its checksum.

    Example:
        >>> fewpatch.train(fewpatch.fetch("crc").data[0], "model.safetensors")
    """
    if name not in _CREDITS:
        raise InputError(f"There is no data set named {name!r}. Choose crc or pcam.")
    names = (*CRC_CLASSES, "crc.csv") if name == "crc" else PCAM_SPLITS
    with output_folder(out or name, "fetch", names) as folder:
        try:
            for leftover in (*folder.glob(f"{WORK_FOLDER}/tmp*"), *folder.glob("*/.partial-*")):  # of a killed run
                leftover.unlink()
            data = download_crc(folder) if name == "crc" else download_pcam(folder)
        except OSError as error:
            raise FewpatchError(f"{folder}: cannot write here ({error}). Free some space and run this again.") from None
        shutil.rmtree(folder / WORK_FOLDER, ignore_errors=True)
    return Fetched(name, folder, data)
