"""Spreading independent pieces of work over this machine's devices, or over a Slurm cluster."""

import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from fewpatch.console import log
from fewpatch.errors import DISK_FULL, InputError
from fewpatch.executors.attempts import Replies, Reply, Work
from fewpatch.executors.attempts import describe_error as describe_error
from fewpatch.executors.local import run_in_workers
from fewpatch.executors.slurm import run_in_jobs
from fewpatch.gpus import usable_gpus

T = TypeVar("T")
R = TypeVar("R")

MAX_JOBS = 1000  # Slurm's usual limit on an array


@dataclass(frozen=True)
class Executor:
    """Where `predict`, `compare` and `embed` do their work: on this machine, or on a Slurm cluster.

    Args:
        kind: "local" or "slurm".
        jobs: The number of workers in all, from 1 to 1,000. By default, one for each local GPU, or up to 64 on Slurm.
        slurm: Long options of `sbatch`. `time` is in minutes.

    Raises:
        InputError: `kind` or `jobs` is out of range, or `slurm` is given for local work.

    Example:
        >>> cluster = fewpatch.Executor("slurm", jobs=32, slurm={"partition": "gpu", "time": 60})
        >>> fewpatch.compare("plan.toml", "study", executor=cluster, device="cuda")
    """

    kind: Literal["local", "slurm"] = "local"
    jobs: int | None = None
    slurm: Mapping[str, str | int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind not in ("local", "slurm"):
            raise InputError(f"--executor {self.kind}: there is no such executor. Use local or slurm.")
        if self.jobs is not None and not 1 <= self.jobs <= MAX_JOBS:
            raise InputError(f"--jobs {self.jobs}: give 1 to {MAX_JOBS:,}.")
        if self.slurm and self.kind != "slurm":
            raise InputError("Slurm options were given for a local run. Add --executor slurm, or leave them out.")


def spread(
    work: Callable[[T, str], R], items: Sequence[T], executor: Executor, device: str, folder: Path
) -> Generator[tuple[T, R | Exception], None, None]:
    """Yield each item once, as it finishes, with the result of `work(item, device)` or the exception that it raised.

    With one local device and no `jobs`, items run here in turn. Otherwise `work`, items and results must be picklable,
    and an item whose worker dies is tried again. Closing the iterator, as Ctrl-C does, stops the workers.
    A full disk is raised at once, since every later item would do its work and then fail too.

    `folder` is the output folder, which the caller has locked. Every Slurm node must see it under the same path.
    """
    if not items:
        return
    if executor.kind == "slurm":
        replies = run_in_jobs(work, items, executor.jobs, executor.slurm, device, folder)
    else:
        gpus = usable_gpus()[: len(items)] if device in ("auto", "cuda") else []
        devices = gpus if len(gpus) > 1 else [device]
        if executor.jobs or len(gpus) > 1:
            replies = run_in_workers(work, items, executor.jobs or len(gpus), devices)
        else:
            replies = _run_here(work, items, device)
    with closing(replies):
        for index, (result, warnings) in replies:
            for message in warnings:
                log.warning(message)
            if isinstance(result, OSError) and result.errno in DISK_FULL:
                raise result
            yield items[index], result


def _run_here(work: Work, items: Sequence[object], device: str) -> Replies:
    for index, item in enumerate(items):
        try:
            result = work(item, device)
        except Exception as error:
            # Or each failure would keep its pixels alive. The first frame is this one: clearing it would end it.
            traceback.clear_frames(error.__traceback__ and error.__traceback__.tb_next)
            result = error
        yield index, Reply(result)
