"""One attempt at an item in another process, and the reply that comes back.

The only pickles that executors read are those that the same command wrote: through a pipe, or in a new private folder.
"""

import logging
import pickle
import sys
import traceback
from collections.abc import Callable, Generator
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from fewpatch.console import log
from fewpatch.errors import FewpatchError

ATTEMPTS = 3  # for an item whose worker dies


class Reply(NamedTuple):
    """An item's result or exception, and its warnings, which the user would not see from a cluster's node."""

    result: Any
    warnings: tuple[str, ...] = ()


Work = Callable[[Any, str], Any]  # called with an item and a device
Replies = Generator[tuple[int, Reply], None, None]  # each with its item's position, as they finish


def attempt(work: Work, item: object, device: str) -> bytes:
    """Run one item in a worker, and give its pickled Reply."""
    kept = BufferingHandler(sys.maxsize)
    kept.setLevel(logging.WARNING)
    log.handlers, log.propagate = [kept], False

    def pack(result: object) -> bytes:
        return pickle.dumps(Reply(result, tuple(record.getMessage() for record in kept.buffer)))

    try:
        return pack(work(item, device))
    except Exception as error:
        return pack(_copy_error(error))


def describe_error(error: Exception) -> str:
    """Say why an item failed: fewpatch's own message, or the type and text of any other error."""
    return str(error) if isinstance(error, FewpatchError) else f"{type(error).__name__}: {error}"


def _copy_error(error: Exception) -> Exception:
    """A copy that survives pickling, which drops tracebacks and fails on exceptions with constructors of their own."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(describe_error(error))
    if not isinstance(error, FewpatchError):
        copy.add_note("In the worker: " + "".join(traceback.format_exception(error)))
    return copy
