"""The command line in this process, and a small generated study for it to work on with the tiny network."""

import io
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple

import made_slides

from fewpatch.cli import main

NETWORK = ["--init", "random", "--backbone", "test_resnet", "--set", "encoder.input_px=[16, 64]"]
LOOPBACK = {"127.0.0.1", "::1"}
FIELD = ["--patch-size", "32"]
PLAN = """
data = "slides"
budgets = [2]
folds = 2
[changes]
init = "random"
patch_size = 32
encoder = { backbone = "test_resnet", input_px = [16, 64] }
head = { views = 0, estimate_folds = 0 }
[[methods]]
name = "Frozen"
"""
WITH_LESION, CLEAR = ("....", ".ab.", "...."), ("....", ".bb.", "....")


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments):
    """Any exception that would show a traceback is left to fail the test."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Ran(stop.code, out.getvalue(), err.getvalue())


def succeed(*arguments):
    ran = run(*arguments)
    assert ran.code == 0, (arguments, ran)
    return ran


def write_study(folder, word="generated"):
    """Write slides/ (annotated), cohort/ with calls.csv, and plan.toml. Each slide's and patient's name has `word`."""
    patients, calls = ["slide,patient"], ["slide,label,patient"]
    for number in range(2):
        path = folder / "slides" / f"{word}-taught-{number}.tif"
        made_slides.annotated_slide(path, WITH_LESION, seed=number, names={"a": "tumour", "b": "stroma"})
        patients.append(f"{path.stem},{word}-patient-{number}")
    for number in range(2, 8):
        path = folder / "cohort" / f"{word}-case-{number}.tif"
        made_slides.write_slide(path, made_slides.picture(WITH_LESION if number % 2 else CLEAR, seed=number))
        calls.append(f"{path.stem},{'lesion' if number % 2 else 'clear'},{word}-patient-{number}")
    (folder / "slides" / "patients.csv").write_text("\n".join(patients), encoding="utf-8")
    (folder / "calls.csv").write_text("\n".join(calls), encoding="utf-8")
    (folder / "plan.toml").write_text(PLAN, encoding="utf-8")
    return folder


def contents(folder):
    """Every file below a folder, by its relative path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def watch_sockets():
    """Yield a list of each host that Python binds, connects to or looks up. Any but loopback is stopped unsent."""
    hosts, watching = [], [True]

    def audit(event, arguments):
        if not watching or not event.startswith("socket."):
            return
        if event in ("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"):
            host = arguments[1]
        elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"):
            host = arguments[0]
        else:
            return
        hosts.append(str(host[0] if isinstance(host, tuple) else host))
        if hosts[-1] not in LOOPBACK:
            raise PermissionError(f"{event} to {hosts[-1]}")

    sys.addaudithook(audit)
    try:
        yield hosts
    finally:
        watching.clear()  # a hook cannot be removed
