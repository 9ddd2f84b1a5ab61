"""The file that a training command writes, held from before the work starts until it is stored."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from fewpatch.errors import InputError
from fewpatch.model.model import read_model_header
from fewpatch.storage.files import exclusive
from fewpatch.training.finetune import ranks


@contextmanager
def model_output(path: Path, *, encoder: bool, init: Path | None) -> Iterator[Path]:
    """Lock `path` and yield the name for its checkpoint, which is deleted when the block succeeds.

    A model replaces only an earlier model, and an encoder only an earlier encoder.
    """
    kind = "encoder" if encoder else "model"
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give -o a file name, such as {path / kind}.safetensors.")
    if path.exists() and init and init.exists() and path.samefile(init):
        raise InputError(f"{path} is the file that training starts from. Choose another -o.")
    if path.exists() and ((header := read_model_header(path)) is None or bool(header.get("classes")) == encoder):
        raise InputError(f"{path} exists and is not a fewpatch {kind}. Move it, or choose another -o.")
    checkpoint, writer = path.with_name(f".{path.name}.checkpoint"), ranks.rank() == 0
    with exclusive(path.with_name(f".{path.name}.lock"), path) if writer else nullcontext():
        yield checkpoint
        if writer:
            checkpoint.unlink(missing_ok=True)
