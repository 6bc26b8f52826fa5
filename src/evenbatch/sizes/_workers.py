"""Run tasks here, on several cores, or on a Ray cluster."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from typing import Any

from ..planning import cores
from ..support import PlanError, need, progress_bar

Task = Callable[[], Any]
_tasks: Sequence[Task] = ()  # in a worker


def run(tasks: Sequence[Task], workers: int, ray: str | None = None) -> Iterator[tuple[int, Any]]:
    """Each task's number and result, as they finish."""
    if ray is not None and tasks:
        return _on_ray(tasks, ray)
    # Only forked workers can do without a guard on the user's main module, and take any closure.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if min(workers, len(tasks)) > 1 and can_fork:
        return _on_cores(tasks, min(workers, len(tasks)))
    return ((number, task()) for number, task in enumerate(tasks))


def usual_count() -> int:
    """Return how many processes a scan takes, unless the user says."""
    # Once polars has run, it hangs in a forked process.
    return 1 if "polars" in sys.modules else cores()


def in_new_interpreter(task: Task) -> Any:
    code = (
        "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer)\n"
        "try: result = pickle.load(sys.stdin.buffer)()\n"
        "except Exception as error: result = error\n"
        "pickle.dump(result, sys.stdout.buffer)"
    )
    given = pickle.dumps(sys.path) + pickle.dumps(task)
    done = subprocess.run(
        [sys.executable, "-c", code], input=given, stdout=subprocess.PIPE, check=True
    )
    result = pickle.loads(done.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def progress(total: int, unit: str) -> AbstractContextManager[Callable[[int], Any]]:
    """Return a bar for a scan."""
    return progress_bar("scanning", unit, total, quiet=total <= 1)


def _on_cores(tasks: Sequence[Task], workers: int) -> Iterator[tuple[int, Any]]:
    before = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (tasks,))
    try:
        futures = {pool.submit(_run_adopted, number): number for number in range(len(tasks))}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    except BaseException as error:
        for worker in set(multiprocessing.active_children()) - before:
            worker.kill()
        if isinstance(error, BrokenProcessPool):
            raise PlanError(
                "A process of the scan died, perhaps for want of memory. Run it again with fewer "
                "workers; workers=1 shows what happens."
            ) from error
        raise
    finally:
        pool.shutdown()


def _adopt(tasks: Sequence[Task]) -> None:
    global _tasks
    _tasks = tasks
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()


def _die_with(parent: int) -> None:
    while not threading.Event().wait(0.5) and os.getppid() == parent:
        pass
    os._exit(1)


def _run_adopted(number: int) -> Any:
    return _tasks[number]()


def _on_ray(tasks: Sequence[Task], address: str) -> Iterator[tuple[int, Any]]:
    ray = need("ray", "Scanning on a cluster")
    ours = not ray.is_initialized()
    try:
        if ours:
            ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise PlanError(f"No Ray cluster answers at {address!r}: {error}") from error
    remote = ray.remote(lambda task: task())
    waiting = {remote.remote(task): number for number, task in enumerate(tasks)}
    try:
        while waiting:
            (ready,), _ = ray.wait(list(waiting))
            yield waiting.pop(ready), ray.get(ready)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        hint = " Every node needs evenbatch, the format's library and the files at the same paths."
        raise PlanError(f"{cause}{hint}") from error
    finally:
        for reference in waiting:
            ray.cancel(reference)
        if ours:
            ray.shutdown()
