"""Messages and progress. Both go to standard error, so that standard output holds only results."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LINE_EVERY_S = 30.0

log = logging.getLogger("fewpatch")

_console = Console(stderr=True)
_bar_shown, _lines_logged = threading.Lock(), threading.Lock()


@dataclass(eq=False)
class Meter:
    """How far a piece of work has come. Call it with a count to advance it. `note` is shown beside it."""

    description: str
    total: int
    done: int
    note: str = ""
    draw: Callable[[], None] = lambda: None
    _advanced: int = 0
    _began: float = field(default_factory=time.monotonic)

    def __call__(self, count: int) -> None:
        self.done += count
        self._advanced += count
        self.draw()

    def __str__(self) -> str:
        parts = [f"{self.description}: {self.done:,} of {self.total:,}", self.note]
        if self._advanced:
            seconds = (time.monotonic() - self._began) * (self.total - self.done) / self._advanced
            parts.append(f"about {format_duration(seconds)} left")
        return ", ".join(filter(None, parts)) + "."


_open_meters: list[Meter] = []


@contextmanager
def progress(description: str, total: int, done: int = 0, bar: bool = True) -> Iterator[Meter]:
    """Show a bar with the time left on a terminal. With none, as in a Slurm log, log a line now and then.

    Only the outermost bar is drawn, so a function may show progress without knowing who calls it. Without `bar`, that
    is left to the work within. A line tells of all the work that is under way.
    """
    meter = Meter(description, total, done)
    has_terminal = _console.is_terminal or _console.is_jupyter
    show, lock = (_draw_bar, _bar_shown) if has_terminal else (_log_lines, _lines_logged)
    _open_meters.append(meter)
    try:
        if (has_terminal and not bar) or not lock.acquire(blocking=False):
            yield meter
            return
        try:
            with show(meter):
                yield meter
        finally:
            lock.release()
    finally:
        _open_meters.remove(meter)


@contextmanager
def _draw_bar(meter: Meter) -> Iterator[None]:
    description, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
    columns = description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), note
    with Progress(*columns, console=_console, transient=True) as bar:
        task = bar.add_task(meter.description, total=meter.total, completed=meter.done, note="")
        meter.draw = lambda: bar.update(task, completed=meter.done, note=meter.note)
        yield


@contextmanager
def _log_lines(meter: Meter) -> Iterator[None]:
    """A thread of its own keeps time, since a piece of work in another process may take hours."""
    finished = threading.Event()

    def keep_time() -> None:
        while not finished.wait(LINE_EVERY_S):
            log.info(" ".join(map(str, _open_meters.copy())))

    thread = threading.Thread(target=keep_time, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def format_duration(seconds: float) -> str:
    """Such as "40 seconds" or "3 hours"."""
    for unit, size in ("day", 86400), ("hour", 3600), ("minute", 60):
        if seconds >= 2 * size:
            return counted(round(seconds / size), unit)
    return counted(max(1, round(seconds)), "second")


def listed(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def counted(count: int, noun: str) -> str:
    """Such as "1 patch" or "1,200 patches"."""
    plural = noun + ("es" if noun.endswith(("ch", "s")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"
