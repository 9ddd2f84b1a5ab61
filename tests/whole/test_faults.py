"""Whatever stops a command, it says so plainly, and running it again gives the result of an unbroken run."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time

import pytest
from command_line import FIELD, NETWORK, contents, run, succeed, write_study

from fewpatch.training.finetune import loop

STEPS = "--steps", 4, "--set", "loop.batch=4"
COMMANDS = {
    "inspect": ["inspect", "slides", "-o", "out", *FIELD],
    "pretrain": ["pretrain", "slides", "-o", "out/encoder", *NETWORK, *FIELD, *STEPS],
    "train": ["train", "slides", "-o", "out/model", *NETWORK, *FIELD],
    "evaluate": ["evaluate", "model", "slides", "-o", "out"],
    "predict": ["predict", "model", "slides", "-o", "out"],
    "compare": ["compare", "plan.toml", "-o", "out"],
    "suggest": ["suggest", "cohort", "-o", "out/round.csv", "-n", 4, "--model", "model"],
    "search": ["search", "slides", "generated-taught-0.tif:64,64", "-o", "out/hits.csv", "--model", "model"],
    "export": ["export", "model", "--to", "timm", "-o", "out"],
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = write_study(tmp_path_factory.mktemp("study"))
    succeed("train", folder / "slides", "-o", folder / "model", *NETWORK, *FIELD)
    return folder


@pytest.fixture
def here(study, tmp_path, monkeypatch):
    """A copy of the study as the working folder. The cache is in `out`, so that one snapshot holds all state."""
    folder = shutil.copytree(study, tmp_path / "study")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FEWPATCH_CACHE", str(folder / "out" / ".cache"))
    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(loop, "CHECK_EVERY_STEPS", 1)
    return folder


def results(out):
    """The files that a user sees, but for those that hold a timing, a random UUID or how far a batch has got."""
    varying = ".", "cells/", "timings.csv", "paths.private"
    found = contents(out).items()
    return {name: data for name, data in found if not name.startswith(varying) and "/." not in name} | {
        name: None for name, _ in found if name.endswith(".ome.tif") and "/." not in name
    }


def run_with(command, at_write):
    """Call `at_write(number)` each time that a file is about to be put in its place. Returns the run and the count."""
    writes = []

    def fsync(_):
        writes.append(None)
        at_write(len(writes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        return run(*command), len(writes)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_ctrl_c_and_a_full_disk_at_seeded_writes(here, name):
    command, out, rng = COMMANDS[name], here / "out", random.Random(name)
    # What is on disk at a moment is what a kill at that moment would leave.
    ran, writes = run_with(command, lambda number: shutil.copytree(out, here / f"killed-{number}"))
    unbroken = results(out)
    assert ran.code == 0 and unbroken

    def resume(killed, fault, first):
        def fail(number):
            if number == first or (number > first and isinstance(fault, OSError)):
                raise fault

        shutil.rmtree(out)
        (here / f"killed-{killed}").rename(out)
        assert results(out).items() <= unbroken.items()
        ran, _ = run_with(command, fail)
        assert results(out).items() <= unbroken.items()
        return ran

    early, late = rng.randint(1, writes // 2), rng.randint(writes // 2 + 1, writes)
    stopped = resume(early, KeyboardInterrupt(), rng.randint(1, writes - early + 1))
    assert (stopped.code, stopped.out) == (130, "")
    succeed(*command)
    assert results(out) == unbroken

    full = resume(late, OSError(errno.ENOSPC, "No space left on device"), rng.randint(1, writes - late + 1))
    assert full.code == 1 and "No space left on device. Free some space" in full.err
    succeed(*command)
    assert results(out) == unbroken


def test_a_full_disk_stops_a_cohort_at_the_first_slide(here):
    def full(_):
        if any(here.glob("out/generated-*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    ran, _ = run_with(["predict", "model", "cohort", "-o", "out"], full)
    assert ran.code == 1 and ran.err.count("No space left") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train", "compare", "search"])
def test_damaged_caches_and_cells_are_made_again(here, name):
    out, rng = here / "out", random.Random(0)
    succeed(*COMMANDS[name])
    unbroken, stored = results(out), sorted(out.glob("*/**/*.safetensors"))
    assert len(stored) > 1
    for number, path in enumerate(stored):
        data = path.read_bytes()
        path.write_bytes(data[: rng.randrange(len(data))] if number % 2 else data[:-8] + rng.randbytes(8))
    succeed(*COMMANDS[name])
    assert results(out) == unbroken


@pytest.mark.parametrize("name", COMMANDS)
def test_a_second_command_on_the_same_output_is_refused(here, name):
    second = []

    def intrude(number):
        if number == 1:
            second.append(run(*COMMANDS[name]))
            raise KeyboardInterrupt

    run_with(COMMANDS[name], intrude)
    assert second[0].code == 2 and "another fewpatch command is writing here" in second[0].err


@pytest.mark.slow
def test_a_killed_process_leaves_no_lock_and_its_finished_slides_are_kept(here):
    command, out = ["predict", "model", "cohort", "-o", "out"], here / "out"
    with subprocess.Popen([sys.executable, "-m", "fewpatch", *command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(out.glob("*/scan.json")):
            time.sleep(0.005)
        process.kill()
    finished = len(list(out.glob("*/scan.json")))
    assert f"kept {finished} finished before" in succeed(*command).out
    resumed = results(out)
    shutil.rmtree(out)
    succeed(*command)
    assert results(out) == resumed
