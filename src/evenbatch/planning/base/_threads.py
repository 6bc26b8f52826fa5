"""Work on several cores, for large plans. It changes no batch."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ._cores import cores
from ._tuning import AHEAD_RUNS, MAX_THREADS, THREADED_SAMPLES

_T = TypeVar("_T")
_R = TypeVar("_R")


def threads_for(samples: int) -> int:
    """Return how many threads a job over so many samples is worth."""
    return min(cores(), MAX_THREADS) if samples >= THREADED_SAMPLES else 1


def on_threads(work: Callable[[_T], _R], items: Iterable[_T], threads: int) -> list[_R]:
    """Return `work` of each item. No call may change what another reads."""
    items = list(items)
    if threads == 1 or len(items) <= 1:
        return [work(item) for item in items]
    waiting = enumerate(items)
    results: dict[int, _R] = {}

    def work_through() -> None:
        # All threads share `waiting`, so each item is taken once, however many of them start.
        for number, item in waiting:
            results[number] = work(item)

    # The threads end with the call, so a later fork cannot inherit one's lock.
    with ThreadPoolExecutor(threads - 1) as pool:
        others = []
        # Python starts no more threads once the main one has ended.
        with contextlib.suppress(RuntimeError):
            for _ in range(threads - 1):
                others.append(pool.submit(work_through))
        work_through()
        for other in others:
            other.result()
    return [results[number] for number in range(len(items))]


def in_turns(work: Callable[[_T], _R], items: Iterator[_T], threads: int) -> Iterator[_R]:
    """Yield `work` of each item. The first come one by one, and later ones ever more at once."""
    at_once = 1
    while some := list(itertools.islice(items, at_once)):
        yield from on_threads(work, some, threads)
        if threads > 1:
            at_once = min(2 * at_once, AHEAD_RUNS)
