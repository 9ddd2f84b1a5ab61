import os
import subprocess
import sys
import time
from pathlib import Path

import made_work
import pytest
from made_work import runs, work

from fewpatch import executors
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors import Executor, describe_error, slurm, spread
from fewpatch.executors.attempts import ATTEMPTS

IMPORT_PATH = os.pathsep.join([str(Path(made_work.__file__).parent), str(Path(executors.__file__).parents[2])])

posix = pytest.mark.skipif(os.name != "posix", reason="submitit's local executor needs POSIX signals")


def results(folder, names, executor, device="cpu"):
    found = list(spread(work, [(folder, name) for name in names], executor, device, folder))
    assert sorted(name for (_, name), _ in found) == sorted(names)
    return {name: result for (_, name), result in found}


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pulse_stopped(folder):
    before = (folder / "pulse").stat().st_size
    time.sleep(0.3)
    return (folder / "pulse").stat().st_size == before


@pytest.fixture
def cluster(monkeypatch):
    """submitit's local executor in Slurm's place."""
    submitit = pytest.importorskip("submitit")

    class Local:
        def __init__(self):
            self.jobs, self.shares, self.modes, self.cancels = [], [], [], 0

        def submit(self, home, run, shares):
            jobs = submitit.LocalExecutor(home).map_array(run, shares)
            self.jobs += jobs
            self.shares += [list(share) for share in shares]
            self.modes.append(home.stat().st_mode & 0o777)
            return [job.job_id for job in jobs]

        def alive(self):
            return {job.job_id for job in self.jobs if not job.done()}

        def cancel(self):
            self.cancels += 1
            for job in self.jobs:
                job.cancel()

    local = Local()
    monkeypatch.setattr(slurm, "Cluster", lambda *_: local)
    monkeypatch.setenv("PYTHONPATH", IMPORT_PATH)
    for name in ("LOOK_S", "ASK_S", "SETTLE_S"):
        monkeypatch.setattr(slurm, name, 0.05)
    yield local
    local.cancel()


def test_one_device_runs_here_in_turn_and_pickles_nothing(tmp_path):
    found = list(spread(lambda item, device: (6 // item, device), [3, 0, 2], Executor(), "cpu", tmp_path))
    assert [found[0], found[2]] == [(3, (2, "cpu")), (2, (3, "cpu"))]
    assert isinstance(found[1][1], ZeroDivisionError)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_workers_take_the_gpus_in_turn_and_divide_the_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "usable_gpus", lambda: ["cuda:0", "cuda:1"])
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    each = results(tmp_path, "abcde", Executor(), "auto").values()
    assert len({result["pid"] for result in each} - {os.getpid()}) == 2
    assert {(result["device"], result["threads"]) for result in each} == {("cuda:0", "6"), ("cuda:1", "6")}
    shared = results(tmp_path, "abc", Executor(jobs=3), "auto").values()
    assert sorted(result["device"] for result in shared) == ["cuda:0", "cuda:0", "cuda:1"]
    assert {result["threads"] for result in shared} == {"4"}
    assert "OMP_NUM_THREADS" not in os.environ


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", pytest.param("slurm", marks=posix)])
def test_deaths_are_retried_and_exceptions_are_not(kind, tmp_path, request, caplog):
    if kind == "slurm":
        request.getfixturevalue("cluster")
    names = ["first", "bad", "deadly", "dies-once", "last", "awkward", "warns"]
    found = results(tmp_path, names, Executor(kind, jobs=2))
    assert {name: len(runs(tmp_path, name)) for name in names} == dict.fromkeys(names, 1) | {
        "deadly": ATTEMPTS,
        "dies-once": 2,
    }
    assert all(found[name]["name"] == name for name in ("first", "dies-once", "last", "warns"))
    assert isinstance(found["bad"], InputError) and str(found["bad"]) == "bad item"
    assert isinstance(found["deadly"], FewpatchError) and f"{ATTEMPTS} times" in str(found["deadly"])
    assert str(found["awkward"]) == "Awkward: this and that" and "made_work.py" in found["awkward"].__notes__[0]
    assert caplog.messages.count("mind this") == 1
    if kind == "slurm":
        assert Path(str(found["deadly"]).rpartition("see ")[2].removesuffix(".")).is_file()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", pytest.param("slurm", marks=posix)])
def test_ctrl_c_stops_the_workers(kind, tmp_path, request):
    if kind == "slurm":
        request.getfixturevalue("cluster")
    items = [(tmp_path, "endless"), (tmp_path, "quick")]
    with pytest.raises(KeyboardInterrupt):
        for _ in spread(work, items, Executor(kind, jobs=2), "cpu", tmp_path):
            wait_for((tmp_path / "pulse").exists)
            raise KeyboardInterrupt
    wait_for(lambda: pulse_stopped(tmp_path))


@pytest.mark.slow
def test_a_worker_keeps_its_work_from_one_item_to_the_next(tmp_path):
    counts = spread(made_work.Counting(), "abc", Executor(jobs=1), "cpu", tmp_path)
    assert [count for _, count in counts] == [1, 2, 3]


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "script.py").write_text(
        "import functools; from fewpatch.executors import Executor, spread\n"
        "large = functools.partial(print, bytes(1_000_000))\n"
        "print(*spread(large, [1], Executor(jobs=1), 'cpu', None))",
        encoding="utf-8",
    )
    said = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=60)
    assert "must call fewpatch under" in said.stdout


def test_only_foreign_errors_are_described_with_their_type():
    assert describe_error(InputError("bad item")) == "bad item"
    assert describe_error(ValueError("bad item")) == "ValueError: bad item"


@pytest.mark.slow
def test_workers_end_with_a_killed_parent(tmp_path):
    code = (
        "import pathlib, sys, made_work; from fewpatch.executors import Executor, spread; here = pathlib.Path.cwd(); "
        "assert 'torch' not in sys.modules; "
        "list(spread(made_work.work, [(here, 'endless')], Executor(jobs=1), 'cpu', here))"
    )
    environment = os.environ | {"PYTHONPATH": IMPORT_PATH}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=environment) as parent:
        try:
            wait_for((tmp_path / "pulse").exists)
        finally:
            parent.kill()
    wait_for(lambda: pulse_stopped(tmp_path))


@posix
def test_slurm_groups_items_in_a_fresh_private_folder_and_removes_it(tmp_path, cluster):
    (stale := tmp_path / ".fewpatch-jobs-earlier").mkdir()
    (stale / "0.done").write_bytes(b"never read")
    results(tmp_path, [str(number) for number in range(9)], Executor("slurm", jobs=2))
    assert cluster.shares == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]
    assert cluster.modes == [0o700] and cluster.cancels == 0
    assert not list(tmp_path.glob(".fewpatch-jobs-*"))


@posix
def test_jobs_that_never_begin_are_given_up_together(tmp_path, cluster, monkeypatch):
    submitted = []
    monkeypatch.setattr(cluster, "submit", lambda home, run, shares: submitted.append(len(shares[0])) or ["7"])
    assert all(isinstance(error, FewpatchError) for error in results(tmp_path, "abcd", Executor("slurm", 1)).values())
    assert submitted == [4] * ATTEMPTS


@posix
def test_a_silent_controller_is_not_taken_for_lost_jobs(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(cluster, "alive", lambda: None if cluster.jobs else set())
    assert results(tmp_path, "a", Executor("slurm"))["a"]["name"] == "a"
    assert cluster.shares == [[0]]


@posix
def test_jobs_of_a_killed_run_are_cancelled_first(tmp_path, cluster, monkeypatch):
    alive = cluster.alive
    monkeypatch.setattr(cluster, "alive", lambda: alive() if cluster.cancels else {"41"})
    results(tmp_path, "a", Executor("slurm"))
    assert cluster.cancels == 1


@posix
def test_options_reach_sbatch_and_its_refusal_reaches_the_user(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    refuse = f'/bin/cp "$1" "{tmp_path}/script"; echo "invalid partition specified" >&2; exit 1'
    for name, body in {"sbatch": refuse, "srun": "", "squeue": "", "scancel": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n", encoding="utf-8")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="invalid partition"):
        results(tmp_path, "abc", Executor("slurm", 2, {"partition": "none", "cpus-per-task": 2}), "cuda")
    script = (tmp_path / "script").read_text(encoding="utf-8")
    for line in ("--partition=none", "--cpus-per-task=2", "--gpus-per-node=1", "--array=0-1%2", "--time=240"):
        assert f"#SBATCH {line}\n" in script
    assert script.count("--cpus-per-task") == 1
    with pytest.raises(InputError, match="job-name"):
        results(tmp_path, "a", Executor("slurm", slurm={"job-name": "mine"}))


def test_what_slurm_lacks_is_named(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="sbatch was not found"):
        results(tmp_path, "a", Executor("slurm"))
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(InputError, match=r"fewpatch\[slurm\]"):
        results(tmp_path, "a", Executor("slurm"))


@pytest.mark.parametrize("settings", [{"kind": "pbs"}, {"jobs": 0}, {"jobs": 10**6}, {"slurm": {"time": 5}}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        Executor(**settings)
