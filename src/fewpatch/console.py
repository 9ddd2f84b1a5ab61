"""Messages and progress bars. Both go to standard error, so that standard output holds only results."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("fewpatch")

_console = Console(stderr=True)
_bar_shown = threading.Lock()


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time left on a terminal, and yield the function that advances it.

    Only the outermost bar is drawn, so a function may show progress without knowing who calls it.
    """
    if not (_console.is_terminal or _console.is_jupyter) or not _bar_shown.acquire(blocking=False):
        yield lambda count: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    try:
        with Progress(*columns, console=_console, transient=True) as bar:
            task = bar.add_task(description, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
    finally:
        _bar_shown.release()


def listed(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def counted(count: int, noun: str) -> str:
    """Such as "1 patch" or "1,200 patches"."""
    plural = noun + ("es" if noun.endswith(("ch", "s")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"
