"""Work for executors to run in other processes. An item is (folder, name); its name says how it behaves."""

import os
import time

from fewpatch.console import log
from fewpatch.errors import InputError


class Awkward(Exception):
    """Cannot be unpickled, since its constructor does not take its own `args`."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def runs(folder, name):
    """The ids of the processes that have begun this item."""
    path = folder / f"{name}.runs"
    return [int(line) for line in path.read_text(encoding="utf-8").split()] if path.exists() else []


def work(item, device):
    folder, name = item
    with (folder / f"{name}.runs").open("a", encoding="utf-8") as file:
        file.write(f"{os.getpid()}\n")
    if name == "deadly" or (name == "dies-once" and len(runs(folder, name)) == 1):
        os._exit(9)
    if name == "bad":
        raise InputError("bad item")
    if name == "awkward":
        raise Awkward("this", "that")
    if name == "warns":
        log.warning("mind this")
    while name == "endless":
        with (folder / "pulse").open("ab") as file:
            file.write(b".")
        time.sleep(0.02)
    return {"name": name, "device": device, "threads": os.environ.get("OMP_NUM_THREADS"), "pid": os.getpid()}


class Counting:
    """Work that returns how many items this copy of it has had."""

    count = 0

    def __call__(self, item, device):
        self.count += 1
        return self.count
