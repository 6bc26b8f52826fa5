"""Jobs whose ranks talk through the store. Arguments: what to run, and a folder for the results.

Ranks are forked, so that torch is imported once. Their main group serves only CUDA, like NCCL's.
"""

import datetime
import itertools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, Predictions, Stream, WeightedLoader
from evenbatch.support import _gathering

FOLDER, SIZES = Path(sys.argv[2]), [1 + n * n % 41 for n in range(600)]
FORK = multiprocessing.get_context("fork")


def failure(run):
    try:
        run()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def sampler(**options):
    return DistributedBatchSampler(options.pop("sizes", SIZES), **{"max_total": 99} | options)


def loader(**options):
    return WeightedLoader(DataLoader(range(600), batch_sampler=sampler(**options)))


def shards(**options):
    def shard(number):
        return range(number, 600, 6)

    how = {"measure": SIZES.__getitem__, "max_total": 99, "lookahead": 4}
    return WeightedLoader(Stream(shard, shards=range(6), **how, **options))


def start(name, rank, ranks, run, address, timeout=60, prepare=None):
    """Fork a rank, which writes what `run(rank)` returns. The first rank hosts the store."""

    def main():
        if prepare:
            prepare(rank)
        patience = datetime.timedelta(seconds=60)
        store = dist.TCPStore(*address, ranks, is_master=rank == 0, timeout=patience)
        dist.init_process_group("cuda:gloo", None, patience, ranks, rank, store)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # NCCL finds its network without it
        # Only now, since a busy machine may be slow to start.
        dist.group.WORLD._get_backend(torch.device("cuda"))._set_default_timeout(
            datetime.timedelta(seconds=timeout)
        )
        (FOLDER / f"{name} {rank}.json").write_text(json.dumps(run(rank)))

    (process := FORK.Process(target=main)).start()
    return process


def on_loopback(name, ranks, run, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    return [start(name, rank, ranks, run, address, **options) for rank in range(ranks)]


def everything(rank):
    """All that communicates, without a group of ours."""
    groups, predictions = dist.get_pg_count(), Predictions()
    sampler().check_ranks()
    for batch, info in loader():
        predictions.add(info, batch[:, None].expand(-1, 4000).double())  # 10 MB for each rank
    streamed = [n for batch, info in shards() if not info.filler for n in batch]
    return {
        "predicted": [int(row[-1]) for row in predictions.gather()],
        "streamed": streamed,
        "new groups": dist.get_pg_count() - groups,
    }


def subgroups(rank):
    """Ranks 0 and 2 talk, after a group that only one of them is in."""
    pair = dist.new_group([0, 2])
    dist.new_group([0, 1])
    found = {}
    if rank != 1:
        sampler(process_group=pair).check_ranks(pair)
        found["differing"] = failure(
            lambda: sampler(process_group=pair, seed=rank).check_ranks(pair)
        )
        found["streamed"] = [n for b, info in shards(process_group=pair) if info.weight for n in b]
    predictions = Predictions()
    for batch, info in loader(num_replicas=1) if rank == 1 else loader(process_group=pair):
        predictions.add(info, batch * 0 + rank % 2)
    return found | {"models": sorted({int(output) for output in predictions.gather()})}


def threads(rank):
    """Two streams that the ranks read in different orders; and at once, each in its own group."""
    both = [iter(shards(seed=1)), iter(shards(seed=1))]
    next(both[0]), next(both[1])
    found = {"crossed": failure(lambda: list(both[rank % 2]))}
    loaders = [shards(seed=seed, process_group=dist.new_group()) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        passes = pool.map(lambda own: [n for b, info in own if info.weight for n in b], loaders)
        return found | {"passes": list(passes)}


def own_loop(rank):
    """What `WeightedLoader` notices, and what it lets pass."""

    def in_epoch(epoch, **options):
        (own := loader(**options)).set_epoch(epoch)
        return own

    def from_step(step, **options):
        (own := loader(**options)).set_epoch(0, step)
        return own

    def alone_first():
        if rank == 0:
            list(itertools.islice(in_epoch(7, seed=9), 3))
            list(loader(num_replicas=1))
            list(in_epoch(8, seed=9))  # while the others wait: it would hang if this waited too
        batches = iter(loader())
        next(batches), sampler().check_ranks()  # as a step of training would join the ranks
        return batches

    def far_apart():
        short = loader(max_total=5000)
        for epoch in range(600 if rank == 0 else 1):
            short.set_epoch(epoch), list(short)
        sampler().check_ranks()
        return short

    def after_a_healthy_epoch(seed, move):
        list(own := loader(seed=seed))
        sampler().check_ranks()
        return move(own) or own

    def after_a_look():
        next(iter(own := loader(seed=80)))
        own.set_epoch(0, 5 * (not rank))
        sampler().check_ranks()
        return itertools.islice(own, 20)

    def in_any_order():
        both = [loader(seed=31), loader(seed=32), loader(seed=33)]
        sampler().check_ranks()
        return itertools.chain(*both[rank:], *both[:rank])

    def unchecked():
        return WeightedLoader(loader(seed=40 + rank).loader, spot_check=False)

    cases = {
        "a step after a look": after_a_look,
        "any order": in_any_order,
        "unchecked": unchecked,
        "one rank's epoch": lambda: after_a_healthy_epoch(
            50, lambda own: own.set_epoch(int(not rank))
        ),
        "one rank's step": lambda: after_a_healthy_epoch(
            51, lambda own: own.set_epoch(0, 5 * (not rank))
        ),
        "a later seed": lambda: after_a_healthy_epoch(60, lambda _: loader(seed=60 + rank)),
        "local ranks": lambda: loader(seed=70, num_replicas=3, rank=rank % 2),
        "a look and an evaluation alone": alone_first,
        "two at once": lambda: zip(loader(seed=1), loader(seed=2), strict=True),
        "own positions": lambda: from_step(rank, remainder="uneven"),
        "seed": lambda: loader(seed=10 + rank),
        "endless": lambda: itertools.islice(loader(seed=20 + rank), 17),
        "sizes": lambda: loader(sizes=SIZES[rank:] + SIZES[:rank], seed=3),
        "epoch": lambda: in_epoch(rank, seed=4),
        "position": lambda: from_step(rank, seed=5),
        "far apart": far_apart,
    }
    found = {}
    for name, make in cases.items():
        found[name] = failure(lambda make=make: list(make()))
        sampler().check_ranks()
        failure(lambda: list(loader(seed=6)))  # so that the next case begins in agreement
        sampler().check_ranks()
    return found


def losing_a_rank(moment):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def run(rank):
        own, batches = sampler(), iter(shards())
        if moment == "in a stream":
            next(batches)
        elif moment != "before the first":
            own.check_ranks()
        if rank == 2 and moment == "during":
            _gathering.Channel._read = die
        elif rank == 2:
            die()
        calls = (lambda: list(batches)) if moment == "in a stream" else own.check_ranks
        error = failure(calls) or failure(calls)
        time.sleep(1 if rank == 0 else 0)  # as Python takes to shut down
        return error

    return run


def on_one_machine():
    list(sampler(num_replicas=2, rank=0)), list(shards(num_replicas=1))  # to load the kernels once
    for name, run in {"subgroups": subgroups, "own loop": own_loop, "threads": threads}.items():
        for process in on_loopback(name, 3, run):
            process.join()
    processes = []
    for moment in ("before the first", "during", "after", "in a stream"):
        processes += on_loopback(moment, 3, losing_a_rank(moment), timeout=8)
    for process in processes:
        process.join()


def on_two_machines():
    """Give each rank a network namespace. This must run as the root of a user namespace."""

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    has_namespace, has_cable = FORK.Barrier(3, timeout=60), FORK.Barrier(3, timeout=60)

    def move_in(rank):
        import ctypes

        assert ctypes.CDLL(None).unshare(0x40000000 | 0x04000000) == 0  # network and host name
        socket.sethostname("localhost")
        has_namespace.wait(), has_cable.wait()
        (
            ip("link set lo up"),
            ip(f"addr add 10.7.0.{rank + 1}/24 dev cable"),
            ip("link set cable up"),
        )
        os.environ["GLOO_SOCKET_IFNAME"] = "cable"

    def run(rank):
        found = everything(rank)
        short = datetime.timedelta(seconds=3)
        return found | {"gloo": failure(lambda: dist.new_group(backend="gloo", timeout=short))}

    ranks = [
        start("machine", rank, 2, run, ("10.7.0.1", 29500), prepare=move_in) for rank in (0, 1)
    ]
    has_namespace.wait()
    ip(f"link add cable netns {ranks[0].pid} type veth peer name cable netns {ranks[1].pid}")
    has_cable.wait()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    {"one machine": on_one_machine, "two machines": on_two_machines}[sys.argv[1]]()
