"""A job that ends while one of gloo's threads still needs the interpreter."""

import atexit
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from evenbatch import DistributedBatchSampler

dist.init_process_group("gloo")
if sys.argv[2] == "lookup":
    list(DistributedBatchSampler([5] * 4, max_total=10))
else:
    DistributedBatchSampler([5] * 4, max_total=10, process_group=dist.group.WORLD).check_ranks()
is_held, is_exiting = threading.Event(), threading.Event()


def linger(_):
    """Hold the thread that ran the collective, as a busy machine may."""
    is_held.set()
    is_exiting.wait()
    Path(sys.argv[1], "finished").touch()


# Rank 1 joins the collective only once the callback is set, so that a thread of gloo's runs it.
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
    dist.send(torch.ones(1), 1)
    is_held.wait()
    atexit.register(is_exiting.set)
    sys.setswitchinterval(60)  # from here on, that thread runs only if this one lets it
else:
    dist.recv(torch.ones(1), 0)
    dist.all_reduce(torch.ones(1))
