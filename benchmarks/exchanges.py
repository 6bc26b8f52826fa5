"""Exchanges through the job's store: among many simulated ranks, and in a stream on two real ones.

torch looks up a name for each connection, which may take seconds. So run this without a network:
unshare -rn sh -c "ip link set lo up && python benchmarks/exchanges.py"
"""

import datetime
import multiprocessing
import os
import pickle
import resource
import statistics
import threading
import time
from typing import Any
from unittest import mock

import torch.distributed as dist
from common import parser_for, print_table

from evenbatch import Stream, WeightedLoader
from evenbatch.streaming import _exchange
from evenbatch.support._gathering import Channel

HOST = "127.0.0.1"
PATIENCE = datetime.timedelta(seconds=300)
FORK = multiprocessing.get_context("fork")
PROCESSES, ROUNDS = 8, 6


def simulate(first: int, ranks: int, port: int, length: int, go: Any, results: Any) -> None:
    """Run every eighth rank as a thread with its own connection, and report when rounds end."""

    def one_rank(channel: Channel) -> None:
        for number in range(ROUNDS):
            channel.exchange(os.urandom(length), PATIENCE.seconds)
            ends[number].append(time.monotonic())

    ends: list[list[float]] = [[] for _ in range(ROUNDS)]
    channels = [
        Channel(
            dist.TCPStore(HOST, port, timeout=PATIENCE), range(ranks), rank, f"{ranks} {length}"
        )
        for rank in range(first, ranks, PROCESSES)
    ]
    threads = [threading.Thread(target=one_rank, args=[channel]) for channel in channels]
    go.wait()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    results.put([max(of_round) for of_round in ends])


def among_many(ranks: int, length: int) -> list[Any]:
    server = dist.TCPStore(HOST, 0, is_master=True, timeout=PATIENCE)
    go, results = FORK.Barrier(PROCESSES + 1), FORK.SimpleQueue()
    for first in range(PROCESSES):
        FORK.Process(target=simulate, args=[first, ranks, server.port, length, go, results]).start()
    go.wait()
    began = time.monotonic()
    ends = [max(round_) for round_ in zip(*(results.get() for _ in range(PROCESSES)), strict=True)]
    return [ranks, length, ends[0] - began, (ends[-1] - ends[0]) / (ROUNDS - 1)]


def stream_on_two_ranks(rank: int, port: int) -> None:
    dist.init_process_group("gloo", store=dist.TCPStore(HOST, port), rank=rank, world_size=2)
    sizes = [1 + (number * number + rank) % 199 for number in range(30_000)]

    def over_gloo(value: Any, *_: Any) -> list[Any]:
        dist.all_gather_object(everyone := [None, None], value)
        return everyone

    def seconds(lookahead: int) -> float:
        stream = Stream(sizes, measure=int, max_total=1600, sharded=True, lookahead=lookahead)
        dist.barrier()
        began = time.perf_counter()
        batches = sum(1 for _ in WeightedLoader(stream))
        return (time.perf_counter() - began) / batches

    rows = []
    for lookahead in (64, 1):
        ours, theirs = [], []
        for _ in range(5):
            ours.append(seconds(lookahead))
            with mock.patch.object(_exchange, "gathered", over_gloo):
                theirs.append(seconds(lookahead))
        rows.append([lookahead, 1e6 * statistics.median(ours), 1e6 * statistics.median(theirs)])
    if rank == 0:
        print_table("A stream on two ranks, µs a batch", ["lookahead", "store", "gloo"], rows)


def size_of_store(count: int) -> None:
    server = dist.TCPStore(HOST, 0, is_master=True, timeout=PATIENCE)

    def one_rank(rank: int) -> None:
        channel = Channel(dist.TCPStore(HOST, server.port), range(2), rank, "")
        for number in range(1, count + 1):
            channel.exchange(pickle.dumps(number), PATIENCE.seconds)
            if rank == 0 and number in (10, count):
                print(f"After {number:,} exchanges the store has {server.num_keys()} keys.")

    (other := FORK.Process(target=one_rank, args=[1])).start()
    one_rank(0)
    other.join()


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--exchanges", type=int, default=10_000, help="to watch the store's size")
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    header = ["ranks", "bytes from each", "the first, s", "each later one, s"]
    rows = [among_many(*case) for case in [(64, 32), (1024, 32), (1024, 1000)]]
    print_table("One exchange among simulated ranks", header, rows)
    store = dist.TCPStore(HOST, 0, is_master=True)
    pair = [FORK.Process(target=stream_on_two_ranks, args=[rank, store.port]) for rank in range(2)]
    for process in pair:
        process.start()
    for process in pair:
        process.join()
    size_of_store(arguments.exchanges)
