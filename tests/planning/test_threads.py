"""Large plans are made on several threads, or on fewer where Python starts none."""

import json
import threading
import zlib

import launch
import numpy as np
import pytest

from evenbatch import Plan
from evenbatch.planning.base import on_threads

SAMPLES = 600_000

AFTER_THE_MAIN_THREAD = f"""
import json, threading, zlib
import numpy as np
from evenbatch import Plan
from evenbatch.planning.base import _threads

_threads.cores = lambda: 2  # also on a machine with one
assert _threads.threads_for({SAMPLES}) == 2

def plan():
    threading.main_thread().join()
    batches = list(Plan(np.arange({SAMPLES}) % 199 + 1, max_total=1600).batches())
    print(json.dumps([len(batches), zlib.crc32(np.concatenate(batches))]))

threading.Thread(target=plan).start()
"""


def test_a_thread_that_outlives_the_main_one_gets_the_same_large_plan():
    batches = list(Plan(np.arange(SAMPLES) % 199 + 1, max_total=1600).batches())
    done = launch.python("-c", AFTER_THE_MAIN_THREAD)
    assert done.stdout, done.stderr  # an error in a thread leaves the exit status at 0
    assert json.loads(done.stdout) == [len(batches), zlib.crc32(np.concatenate(batches))]


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_each_item_is_worked_on_once_however_many_threads_start(monkeypatch, allowed):
    """Some work is done in place, so doing it twice would change the batches."""
    start, started, worked_on = threading.Thread.start, [], []
    refused = threading.Event()

    def start_a_few(thread):
        if len(started) == allowed:
            refused.set()
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    def square(item):
        assert refused.wait(60)  # while the threads are busy, the pool asks for more
        worked_on.append(item)
        return item * item

    monkeypatch.setattr(threading.Thread, "start", start_a_few)
    assert on_threads(square, range(20), 4) == [item * item for item in range(20)]
    assert sorted(worked_on) == list(range(20))
