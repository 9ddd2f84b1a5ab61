"""Public data sets: downloaded, checked against their published checksums, and laid out as DATA."""

import functools
import gzip
import re
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import pandas as pd

from fewpatch.console import progress
from fewpatch.errors import FewpatchError
from fewpatch.storage.files import atomic, write_csv

ZENODO = "https://zenodo.org/records"
MAX_FILE_BYTES = 16 << 30  # downloaded or unpacked; PCam's training pixels are 7.2 GB
MAX_CRC_BYTES = 2 << 30  # unpacked; its tiles are 0.3 GB

CRC_ARCHIVE = "53169/files/Kather_texture_2016_image_tiles_5000.zip"
CRC_MD5 = "0ddbebfc56344752028fda72602aaade"
CRC_MPP = 0.495
CRC_CLASSES = ("01_TUMOR", "02_STROMA", "03_COMPLEX", "04_LYMPHO", "05_DEBRIS", "06_MUCOSA", "07_ADIPOSE", "08_EMPTY")

PCAM_PREFIX = "2546921/files/camelyonpatch_level_2_split_"
# The table in PCam's README has the sums of valid and test the other way round; torchvision has them as here.
PCAM_MD5 = {
    "test_meta.csv": "3455fd69135b66734e1008f3af684566",
    "test_y.h5.gz": "60a7035772fbdb7f34eb86d4420cf66a",
    "test_x.h5.gz": "d8c2d60d490dbd479f8199bdfa0cf6ec",
    "valid_meta.csv": "67589e00a4a37ec317f2d1932c7502ca",
    "valid_y.h5.gz": "2b85f58b927af9964a4c15b8f7e8f179",
    "valid_x.h5.gz": "d5b63470df7cfa627aeec8b9dc0c066e",
    "train_meta.csv": "5a3dd671e465cfd74b5b822125e65b0a",
    "train_y.h5.gz": "35c2d7259d906cfc8143347bb8e05be7",
    "train_x.h5.gz": "1571f514728f59376b705fc836ff4b63",
}
PCAM_SPLITS = ("train", "valid", "test")

_CRC_TILE = re.compile(r"\w[\w.-]*?CRC-Prim-HE-(\d\d)[^\\:]*\.tif")
WORK_FOLDER = ".fewpatch-download"
_CHUNK = 1 << 20


def download_crc(folder: Path) -> tuple[Path, ...]:
    """Lay out CRC's class folders, and return its label table."""
    table_path = folder / "crc.csv"
    if table_path.exists() and all((folder / label).is_dir() for label in CRC_CLASSES):
        return (table_path,)
    download, staging = _download(CRC_ARCHIVE, CRC_MD5, folder), folder / WORK_FOLDER / "unpacked"
    shutil.rmtree(staging, ignore_errors=True)
    rows = []
    with zipfile.ZipFile(download) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.filename)
        # zipfile gives no more of a member than the size that it declares.
        _check_size(download, sum(member.file_size for member in members), MAX_CRC_BYTES)
        with progress("Unpacking", len(members)) as advance:
            for member in members:
                # Only a known class and a tile's own name reach the disk, never a path from the archive.
                path = PurePosixPath(member.filename)
                label, tile = path.parent.name, _CRC_TILE.fullmatch(path.name)
                if label in CRC_CLASSES and tile:
                    (staging / label).mkdir(parents=True, exist_ok=True)
                    (staging / label / path.name).write_bytes(archive.read(member))
                    rows.append((f"{label}/{path.name}", label, tile[1], CRC_MPP))
                advance(1)
    if {row[1] for row in rows} != set(CRC_CLASSES):
        raise FewpatchError(f"{download}: it lacks some of CRC's classes. Unpack it by hand, and report this.")
    for label in CRC_CLASSES:
        if not (folder / label).exists():
            (staging / label).rename(folder / label)
    write_csv(table_path, pd.DataFrame(rows, columns=["path", "label", "slide", "mpp"]))
    return (table_path,)


def download_pcam(folder: Path) -> tuple[Path, ...]:
    """Each split's pixels come last, so that they are never found without their labels and slides."""
    for ending, md5 in PCAM_MD5.items():
        target = folder / ending.partition("_")[0] / PurePosixPath(PCAM_PREFIX + ending).name.removesuffix(".gz")
        if target.exists():
            continue
        download = _download(PCAM_PREFIX + ending, md5, folder)
        with (
            download.open("rb") as raw,
            gzip.open(raw) if download.suffix == ".gz" else raw as source,
            atomic(target) as partial,
            partial.open("wb") as sink,
        ):
            # Pixels shrink little, so the packed size serves for the bar.
            _copy(str(download), iter(functools.partial(source.read, _CHUNK), b""), sink, download.stat().st_size)
        download.unlink()
    return tuple(folder / split for split in PCAM_SPLITS)


def _copy(what: str, chunks: Iterable[bytes], sink: BinaryIO, expected_bytes: int) -> None:
    with progress(f"{Path(what).name} (kB)", expected_bytes // 1000) as advance:
        for chunk in chunks:
            _check_size(what, sink.tell() + len(chunk), MAX_FILE_BYTES)
            sink.write(chunk)
            advance(len(chunk) // 1000)


def _check_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise FewpatchError(f"{what}: it holds over {limit:,} bytes, far more than the data set. It was not used.")


def _download(address: str, md5: str, folder: Path) -> Path:
    """The checked file. One that an earlier run finished is not downloaded again."""
    import pooch
    import requests

    url, name = f"{ZENODO}/{address}", PurePosixPath(address).name

    def stream(url: str, partial: str, _pooch: object) -> None:
        with requests.get(url, stream=True, timeout=60) as response, Path(partial).open("wb") as sink:
            response.raise_for_status()
            _copy(url, response.iter_content(_CHUNK), sink, int(response.headers.get("Content-Length", 0)))

    try:
        return Path(pooch.retrieve(url, f"md5:{md5}", name, folder / WORK_FOLDER, downloader=stream))
    except requests.RequestException as error:
        cause = f"HTTP {error.response.status_code}" if error.response is not None else type(error).__name__
        raise FewpatchError(
            f"{url}: the download failed ({cause}). Check the network and run this again, "
            f"or download the file elsewhere and put it in {folder / WORK_FOLDER}."
        ) from None
    except ValueError:
        raise FewpatchError(f"{url}: the download does not match its checksum, and was deleted. Try again.") from None
