"""The guard on all outputs: results give way only to their finished successors, and a changed file is kept.

Two hidden records in a folder say which command owns each name, and what each file held when it was written.
"""

import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.storage.files import PathLike, digest_file, fit_name, read_record, write_json

OWNERS_RECORD, DIGESTS_RECORD = ".fewpatch-outputs", ".fewpatch-written"
_STAGING, _FINISHED, _MANIFEST = ".fewpatch-staging", ".fewpatch-finished", ".fewpatch-manifest"
_ABANDONED_S = 3600


@contextmanager
def exclusive(lock_file: Path, output: Path, option: str = "-o") -> Iterator[None]:
    """Hold `lock_file`, or refuse at once if another command does. A killed process releases it."""
    lock = FileLock(lock_file, blocking=False)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        remedy = f"Wait, or choose another {option}"
        raise InputError(f"{output}: another fewpatch command is writing here. {remedy}.") from None
    except OSError as error:
        raise InputError(f"{output}: cannot write here ({error.strerror}). Choose another {option}.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def output_file(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> Iterator[None]:
    """Lock one file, such as a model. It may replace an earlier file of its own kind, and nothing else."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give -o the name of a file, for the {kind}.")
    if path.exists() and not is_of_kind(path):
        raise InputError(f"{path} exists and is not a fewpatch {kind}. Move it, or choose another -o.")
    with exclusive(path.with_name(f".{path.name}.lock"), path):
        yield


@contextmanager
def output_folder(folder: PathLike, command: str, names: Iterable[str], option: str = "-o") -> Iterator[Path]:
    """Lock a folder for one command that will write the files or subfolders `names` in it. See `replacing`."""
    folder = Path(folder)
    with exclusive(folder / ".fewpatch-lock", folder, option):
        claim_names(folder, command, names, option)
        if (folder / _FINISHED).exists():  # a run was killed while it put finished results in place
            _put_in_place(folder)
        for leftover in folder.glob(".partial-*"):
            with suppress(FileNotFoundError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED_S:  # `train` may be writing here too
                    leftover.unlink()
        yield folder


def claim_names(folder: Path, command: str, names: Iterable[str], option: str = "-o") -> None:
    """Record `command` as the owner of these names. One that exists and has another owner is refused."""
    owners = read_owners(folder)
    for name in names:
        if (folder / name).exists() and owners.get(name) != command:
            remedy = f"Move it, or choose another {option}"
            raise InputError(f"{folder / name} exists and was not written by `fewpatch {command}`. {remedy}.")
        owners[name] = command
    write_json(folder / OWNERS_RECORD, owners)


def read_owners(folder: Path) -> dict[str, str]:
    """The names in a folder that fewpatch wrote, each with its command. The user's own files may lie beside them."""
    return read_record(folder / OWNERS_RECORD)


@contextmanager
def replacing(folder: Path, names: Sequence[str], keep_old: bool = False) -> Iterator[Path]:
    """Yield a hidden folder in which to write the successors of `names`, files or subfolders of a locked `folder`.

    Nothing changes unless the block succeeds. The old files then go, the last name first, and the new ones come, the
    last name last. An old file that someone changed, or any with `keep_old`, is renamed instead of deleted.
    """
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        files = [path for name in names for path in (staging / name, *sorted((staging / name).rglob("*")))]
        digests = {path.relative_to(staging).as_posix(): digest_file(path) for path in files if path.is_file()}
        write_json(staging / _MANIFEST, {"names": list(names), "digests": digests, "keep_old": keep_old})
        staging.rename(folder / _FINISHED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _put_in_place(folder)


def was_changed(path: Path) -> bool:
    """Whether the file exists, and is not as fewpatch last wrote it."""
    return path.exists() and digest_file(path) != read_record(path.with_name(DIGESTS_RECORD)).get(path.name)


@contextmanager
def output_table(path: Path, command: str, companions: Sequence[str] = ()) -> Iterator[Path]:
    """`replacing` for a CSV file that the user named, and is meant to type in. If they have, it is refused.

    One of which there is no digest, such as 0.1.0 wrote, may or may not have been changed. It is kept aside.
    """
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path}: the table is a CSV file. Give -o a name that ends in .csv.")
    with output_folder(path.parent, command, [path.name, *companions]) as folder:
        if path.name in read_record(folder / DIGESTS_RECORD) and was_changed(path):
            raise InputError(f"{path} already holds labels or other changes. Move it, or choose another -o.")
        with replacing(folder, [*companions, path.name]) as staging:
            yield staging


def remember_content(path: Path) -> None:
    """Record a file that was just written without `replacing`, for `was_changed`."""
    record = path.with_name(DIGESTS_RECORD)
    write_json(record, read_record(record) | {path.name: digest_file(path)})


def _put_in_place(folder: Path) -> None:
    """Move finished results into their folder. Any part of this can be repeated after a kill."""
    finished = folder / _FINISHED
    manifest, written = read_record(finished / _MANIFEST), read_record(folder / DIGESTS_RECORD)
    new = manifest.get("digests", {})
    outdated = [name for name in written if name.split("/")[0] in manifest.get("names", ()) and name not in new]
    waiting = [name for name in new if (finished / name).exists()]
    for name in reversed([*outdated, *waiting]):
        path = folder / name
        if not path.is_file():
            continue
        content = digest_file(path)
        if content == new.get(name) or (content == written.get(name) and not manifest["keep_old"]):
            path.unlink()
        else:
            _keep_aside(path)
    for name in waiting:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (finished / name).replace(folder / name)
    write_json(folder / DIGESTS_RECORD, {name: written[name] for name in written if name not in outdated} | new)
    shutil.rmtree(finished)


def _keep_aside(path: Path) -> None:
    names = (path.with_name(fit_name(path.stem, f"-kept-{number}{path.suffix}")) for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    log.warning(f"{path}: it may hold work that the new file lacks, so it is kept as {kept.name}.")
