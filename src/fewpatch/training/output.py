"""The file that a training command writes, held until it is stored, and the files that go beside it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fewpatch.errors import InputError
from fewpatch.model.model import MODEL_FORMAT
from fewpatch.storage.files import csv_text, write_bytes
from fewpatch.storage.outputs import output_file, remember_content, was_changed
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


def write_label_errors(errors: pd.DataFrame | None, model: Path) -> Path | None:
    """Write MODEL.doubtful.csv, if any labels are suspect."""
    content = None if errors is None or errors.empty else csv_text(errors).encode()
    return _replace_companion(model, "doubtful", ".csv", content)


def write_loss_curve(losses: pd.Series | None, model: Path) -> Path | None:
    """Write MODEL.loss.png, if training took steps."""
    if losses is None:
        return _replace_companion(model, "loss", ".png", None)
    from fewpatch.reports import plots

    return _replace_companion(model, "loss", ".png", plots.plot_losses(losses).to_png())


def describe_losses(losses: pd.Series, picture: Path | None) -> str:
    """One line on how training went."""
    return f"The loss went from {losses.iloc[0]:.3f} to {losses.iloc[-1]:.3f}. Its curve is in {picture}"


def _replace_companion(model: Path, kind: str, suffix: str, content: bytes | None) -> Path | None:
    """An earlier file gives way, or with no `content` goes, unless it was changed. The new one then gets a number.

    A run that was stopped may have written this very content, and not yet recorded that it did.
    """
    endings = itertools.chain([kind], (f"{kind}-{number}" for number in itertools.count(2)))
    paths = (model.with_name(f"{model.name}.{ending}{suffix}") for ending in endings)
    path = next(path for path in paths if not was_changed(path) or path.read_bytes() == content)
    if content is None:
        path.unlink(missing_ok=True)
        return None
    write_bytes(path, content)
    remember_content(path)
    return path
