"""Spreading work over threads: reading pixels, and anything else that frees Python's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

READ_THREADS = min(os.cpu_count() or 1, 16)
Item = TypeVar("Item")
Made = TypeVar("Made")


def map_in_threads(make: Callable[[Item], Made], items: Iterable[Item], threads: int = READ_THREADS) -> Iterator[Made]:
    """`map(make, items)`, in order. Only a few results are made ahead, so memory stays flat and an error stops it."""
    items = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        waiting = deque(pool.submit(make, item) for item in islice(items, threads + 1))
        while waiting:
            result = waiting.popleft().result()
            waiting.extend(pool.submit(make, item) for item in islice(items, 1))
            yield result
