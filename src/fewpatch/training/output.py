"""The file that a training command writes, held from before the work starts until it is stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewpatch.errors import InputError
from fewpatch.model.model import MODEL_FORMAT
from fewpatch.storage.outputs import output_file
from fewpatch.training.finetune import ranks


@contextmanager
def model_output(path: Path, *, encoder: bool, init: Path | None) -> Iterator[Path]:
    """Lock `path` and yield the name for its checkpoint, which is deleted when the block succeeds.

    A model replaces only an earlier model, and an encoder only an earlier encoder.
    """

    def is_of_kind(existing: Path) -> bool:
        header = MODEL_FORMAT.read_header(existing)
        return header is not None and bool(header.get("classes")) != encoder

    if path.exists() and init and init.exists() and path.samefile(init):
        raise InputError(f"{path} is the file that training starts from. Choose another -o.")
    checkpoint = path.with_name(f".{path.name}.checkpoint")
    if ranks.rank() > 0:  # only the first rank writes
        yield checkpoint
        return
    with output_file(path, "encoder" if encoder else "model", is_of_kind):
        yield checkpoint
        checkpoint.unlink(missing_ok=True)
