"""Run a scan's tasks in this process, on several cores, or on a Ray cluster.

A task is a function without arguments that reads or measures one part. `_sharing` calls `run`.
"""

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
_tasks: Sequence[Task] = ()  # set in each worker, which inherits them and is sent only numbers
_PARENT_CHECK_SECONDS = 0.5


def run(tasks: Sequence[Task], workers: int, ray: str | None = None) -> Iterator[tuple[int, Any]]:
    """Run all tasks, and yield each one's position in `tasks` and its result as it finishes.

    With `ray`, the address of a cluster, they run there. Otherwise they run in up to `workers`
    forked processes, or in this one where it cannot fork or one is enough.
    """
    if ray is not None and tasks:
        return _on_ray(tasks, ray)
    # Workers are forked or not used: spawned ones would need `if __name__ == "__main__"` in the
    # user's script, and could not take a lambda as the measure.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if min(workers, len(tasks)) > 1 and can_fork:
        return _on_cores(tasks, min(workers, len(tasks)))
    return ((number, task()) for number, task in enumerate(tasks))


def usual_count() -> int:
    """Return how many processes a scan takes, unless the user says."""
    # Once polars has run, it hangs in a forked process.
    return 1 if "polars" in sys.modules else cores()


def in_new_interpreter(task: Task) -> Any:
    """Run a task in a fresh Python process, and return its result or raise its error.

    Unlike a fork, that process does not inherit this one's open files. The task must be picklable.
    """
    code = (
        "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer)\n"
        "try: result = pickle.load(sys.stdin.buffer)()\n"
        "except Exception as error: result = error\n"
        "pickle.dump(result, sys.stdout.buffer)"
    )
    pickles = pickle.dumps(sys.path) + pickle.dumps(task)
    process = subprocess.run(
        [sys.executable, "-c", code], input=pickles, stdout=subprocess.PIPE, check=True
    )
    result = pickle.loads(process.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def progress(total: int, unit: str) -> AbstractContextManager[Callable[[int], Any]]:
    """Return a progress bar for a scan, which gives a function to advance it with."""
    return progress_bar("scanning", unit, total, quiet=total <= 1)


def _on_cores(tasks: Sequence[Task], workers: int) -> Iterator[tuple[int, Any]]:
    """Run the tasks in forked processes, and yield each one's number and result."""
    other_children = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), initializer=_start_worker, initargs=(tasks,)
    )
    try:
        futures = {pool.submit(_run_task, number): number for number in range(len(tasks))}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    except BaseException as error:
        # On any error or interruption, kill the pool's own workers, or `shutdown` would wait for
        # all remaining tasks.
        for worker in set(multiprocessing.active_children()) - other_children:
            worker.kill()
        if isinstance(error, BrokenProcessPool):
            raise PlanError(
                "A process of the scan died, perhaps for want of memory. Run it again with fewer "
                "workers; workers=1 shows what happens."
            ) from error
        raise
    finally:
        pool.shutdown()


def _start_worker(tasks: Sequence[Task]) -> None:
    """Set up a forked worker, before it runs any task."""
    global _tasks
    _tasks = tasks
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent kills its workers
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()


def _die_with(parent: int) -> None:
    """Wait until the process `parent` is gone, and then end this worker."""
    # The wait is only a pause. A process whose parent has died is given another parent.
    while not threading.Event().wait(_PARENT_CHECK_SECONDS) and os.getppid() == parent:
        pass
    os._exit(1)


def _run_task(number: int) -> Any:
    """Run the task of this number, in a worker."""
    return _tasks[number]()


def _on_ray(tasks: Sequence[Task], address: str) -> Iterator[tuple[int, Any]]:
    """Run the tasks on the Ray cluster at `address`, and yield each one's number and result.

    If this process is connected to Ray already, that connection is used, and is left open.
    """
    ray = need("ray", "Scanning on a cluster")
    connects_here = not ray.is_initialized()
    try:
        if connects_here:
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
        if connects_here:
            ray.shutdown()
