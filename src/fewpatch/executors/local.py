"""Worker processes on this machine. Each is a pool of one, so that it keeps its device and has one item at a time."""

import multiprocessing
import os
import pickle
import threading
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait

from pebble import ProcessExpired, ProcessPool

from fewpatch.console import log
from fewpatch.errors import FewpatchError
from fewpatch.executors.attempts import ATTEMPTS, Replies, Reply, Work, attempt

_work: Work  # in a worker: the function, with whatever it has loaded for earlier items


def run_in_workers(work: Work, items: Sequence[object], count: int, devices: Sequence[str]) -> Replies:
    """Run the items in `count` workers, which take the devices in turn and divide the CPU's threads."""
    from joblib import cpu_count  # type: ignore[import-untyped, unused-ignore]

    count = min(count, len(items))
    threads = max(cpu_count() // count, 1)  # unlike os.cpu_count, this heeds affinity and a container's quota
    idle, waiting, deaths = deque(range(count)), deque(range(len(items))), Counter[int]()
    pools: dict[int, ProcessPool] = {}
    busy: dict[Future[bytes], tuple[int, int]] = {}
    try:
        while waiting or busy:
            while waiting and idle:
                worker, index = idle.popleft(), waiting.popleft()
                task = [items[index], devices[worker % len(devices)]]
                if worker not in pools or not pools[worker].active:
                    pools[worker] = _start_worker(threads)
                    task.append(work)
                busy[pools[worker].schedule(_run_item, task)] = worker, index
            finished = wait(busy, return_when=FIRST_COMPLETED).done.pop()
            worker, index = busy.pop(finished)
            idle.append(worker)
            try:
                yield index, pickle.loads(finished.result())
            except (ProcessExpired, BrokenExecutor) as death:
                _stop_workers(pools.pop(worker))  # the process that pebble puts in its place would lack `work`
                code = getattr(death, "exitcode", "unknown")
                deaths[index] += 1
                if deaths[index] < ATTEMPTS:
                    log.warning(f"A worker died (exit code {code}). Its piece of work is tried again.")
                    waiting.append(index)
                    continue
                message = (
                    f"Its worker died {ATTEMPTS} times (exit code {code}). If memory ran out, use fewer --jobs. "
                    'A Python script must call fewpatch under `if __name__ == "__main__":`.'
                )
                yield index, Reply(FewpatchError(message))
    finally:
        _stop_workers(*pools.values())


def _start_worker(threads: int) -> ProcessPool:
    # Libraries size their thread pools as they load. The second stops rich from drawing over our progress bar.
    wanted = {"OMP_NUM_THREADS": str(threads), "TTY_COMPATIBLE": "0"}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    pool = ProcessPool(1, context=multiprocessing.get_context("spawn"))
    os.environ.update(added)
    try:
        _ = pool.active  # asking starts the process
    finally:
        for name in added:
            del os.environ[name]
    return pool


def _stop_workers(*pools: ProcessPool) -> None:
    for pool in pools:
        pool.stop()
        pool.join()


def _run_item(item: object, device: str, work: Work | None = None) -> bytes:
    """`work` comes with a worker's first item only."""
    global _work
    if work is not None:
        _work = work
        threading.Thread(target=_leave_with_parent, daemon=True).start()
    return attempt(_work, item, device)


def _leave_with_parent() -> None:
    """A killed parent no longer holds the output folder's lock, so its workers must not go on writing there."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
