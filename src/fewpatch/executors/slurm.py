"""Jobs on a Slurm cluster, submitted through submitit.

A job runs its share of the items and leaves a file for each, so results arrive one by one and a lost job loses only
the item under way. Jobs are watched with squeue: submitit asks sacct, and waits for ever where accounting is off.
"""

import getpass
import os
import pickle
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from fewpatch.console import log
from fewpatch.errors import FewpatchError, InputError
from fewpatch.executors.attempts import ATTEMPTS, Replies, Reply, Work, attempt
from fewpatch.storage.files import digest, write_bytes

DEFAULT_JOBS = 64
DEFAULT_OPTIONS = {"time": 240, "cpus_per_task": 4}
LOOK_S = 1.0  # between looks for results
ASK_S = 10.0  # between questions to Slurm's controller, which all of a cluster's users share
SETTLE_S = 20.0  # for the last file of a job that has ended to show on a network disk
ENDING_S = 300.0  # for jobs that are cancelled or finished to leave the queue

_PREFIX = ".fewpatch-jobs-"
_RESERVED_OPTIONS = ("array", "error", "job_name", "output", "wait")

Share = dict[int, object]  # one job's items, by position


class Cluster:
    """This user's Slurm jobs that are called `name`."""

    def __init__(self, name: str, options: Mapping[str, str | int], device: str) -> None:
        try:
            import submitit  # noqa: F401
        except ImportError:
            raise InputError("--executor slurm needs submitit. Run `pip install 'fewpatch[slurm]'`.") from None
        for program in "sbatch", "srun", "squeue", "scancel":
            if not shutil.which(program):
                raise InputError(f"--executor slurm: {program} was not found. Run this on the cluster's login node.")
        given = {key.lstrip("-").replace("-", "_"): value for key, value in options.items()}
        for key in given:
            if key in _RESERVED_OPTIONS:
                raise InputError(f"The Slurm option {key.replace('_', '-')} is fewpatch's to set. Leave it out.")
        self._options: dict[str, str | int] = {**DEFAULT_OPTIONS, **given}
        if "cpus_per_gpu" in given and "cpus_per_task" not in given:  # sbatch refuses the two together
            del self._options["cpus_per_task"]
        if device.startswith("cuda") and not any(key.startswith(("gpus", "gres")) for key in given):
            self._options["gpus_per_node"] = 1
        self._name = name

    def submit(self, home: Path, run: "partial[None]", shares: Sequence[Share]) -> list[str]:
        """Start one job for each share, as an array, and give their ids."""
        import submitit
        from submitit.core.utils import FailedJobError

        executor = submitit.SlurmExecutor(home)
        executor.update_parameters(
            job_name=self._name,
            array_parallelism=len(shares),
            stderr_to_stdout=True,
            use_srun=False,  # under srun, submitit's warning of a time limit would be raised inside an item as its own
            additional_parameters=self._options,
        )
        try:
            return [job.job_id for job in executor.map_array(run, shares)]
        except FailedJobError as error:
            said = " ".join(str(error).split())
            raise InputError(f"Slurm refused the jobs ({said}). Correct the Slurm options.") from None

    def alive(self) -> set[str] | None:
        """The ids of the jobs that wait or run, or None if Slurm does not answer."""
        answer = self._call("squeue", "--all", "--array", "--noheader", "--format=%i")
        return None if answer.returncode else set(answer.stdout.split())

    def cancel(self) -> None:
        """Cancel them all."""
        answer = self._call("scancel")
        if answer.returncode:
            log.warning(f"Slurm's jobs may go on ({answer.stderr.strip()}). Run `scancel --name {self._name}`.")

    def _call(self, *command: str) -> "subprocess.CompletedProcess[str]":
        # A user's SQUEUE_PARTITION or SQUEUE_STATES would hide living jobs.
        plain = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
        whose = f"--user={getpass.getuser()}", f"--name={self._name}"
        return subprocess.run([*command, *whose], env=plain, capture_output=True, encoding="utf-8", errors="replace")


def run_in_jobs(
    work: Work, items: Sequence[object], count: int | None, options: Mapping[str, str | int], device: str, folder: Path
) -> Replies:
    """Run the items in at most `count` jobs at a time."""
    folder = folder.resolve()
    cluster = Cluster(f"fewpatch-{digest(str(folder))[:12]}", options, device)
    _clear_earlier_run(cluster, folder)
    folder.mkdir(parents=True, exist_ok=True)
    home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))  # only its owner can open it
    write_bytes(home / "work", pickle.dumps(work))
    count = min(count or DEFAULT_JOBS, len(items))
    waiting = [{index: items[index] for index in range(first, len(items), count)} for first in range(count)]
    running: dict[str, Share] = {}
    ended: dict[str, float] = {}
    losses, asked = Counter[int](), time.monotonic()
    log.info(f"Submitting {count} Slurm jobs. Their logs are in {home}.")
    try:
        while waiting or running:
            if waiting:
                running.update(
                    zip(cluster.submit(home, partial(_run_share, home, device), waiting), waiting, strict=True)
                )
                waiting = []
            time.sleep(LOOK_S)
            now = time.monotonic()
            if now - asked >= ASK_S:
                asked, alive = now, cluster.alive()
                if alive is None:
                    log.warning("Slurm does not answer. Waiting for it; Ctrl-C stops.")
                else:
                    ended = {job: ended.get(job, now) for job in running if job not in alive}
            home.chmod(0o700)  # makes NFS drop its cached listing
            files = {path.name for path in home.iterdir()}
            for job, share in list(running.items()):
                for index in [index for index in share if f"{index}.done" in files]:
                    del share[index]
                    yield index, pickle.loads((home / f"{index}.done").read_bytes())
                if share and (job not in ended or now - ended[job] < SETTLE_S):
                    continue
                yield from _count_loss(home, job, share, losses, files)
                if share:
                    log.warning(f"Slurm job {job} ended early. Its unfinished work is submitted again.")
                    waiting.append(share)
                del running[job]
    finally:
        if waiting or running:
            cluster.cancel()
    _wait_for_end(cluster)  # submitit still writes in the folder after a job's last item
    if max(losses.values(), default=0) < ATTEMPTS:
        shutil.rmtree(home, ignore_errors=True)


def _count_loss(home: Path, job: str, share: Share, losses: Counter[int], files: set[str]) -> Replies:
    """Count the loss against the item under way, or against all if none was. Those out of attempts leave `share`."""
    for index in [index for index in share if f"{index}.begun" in files] or list(share):
        (home / f"{index}.begun").unlink(missing_ok=True)
        losses[index] += 1
        if losses[index] == ATTEMPTS:
            del share[index]
            remedy = f"It may need more time or mem: see {home / job}_0_log.out."
            yield index, Reply(FewpatchError(f"Its Slurm job was lost {ATTEMPTS} times. {remedy}"))


def _clear_earlier_run(cluster: Cluster, folder: Path) -> None:
    """A run that was killed leaves its jobs behind, and they would write the same files as ours."""
    alive = cluster.alive()
    if alive:
        log.warning(f"{folder}: cancelling the Slurm jobs that an earlier run left.")
        cluster.cancel()
        alive = _wait_for_end(cluster)
    if alive is None:
        raise FewpatchError("Slurm does not answer. Check that `squeue` works here, and run this again.")
    if alive:
        raise FewpatchError(f"{folder}: Slurm job {min(alive)} still writes here. Run this again when it has ended.")
    for earlier in folder.glob(f"{_PREFIX}*"):
        shutil.rmtree(earlier, ignore_errors=True)


def _wait_for_end(cluster: Cluster) -> set[str] | None:
    """Wait for the jobs to leave the queue, and give those that did not in time."""
    deadline = time.monotonic() + ENDING_S
    while cluster.alive() and time.monotonic() < deadline:
        time.sleep(ASK_S / 4)
    return cluster.alive()


def _run_share(home: Path, device: str, share: Share) -> None:
    """A job's body. Slurm may itself start it again, as after a node's failure."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, so that a cancelled job would work on
    work = pickle.loads((home / "work").read_bytes())
    for index, item in share.items():
        if not (home / f"{index}.done").exists():
            (home / f"{index}.begun").touch()
            write_bytes(home / f"{index}.done", attempt(work, item, device))
