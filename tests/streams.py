"""Sources for the tests of streams. A sample is its number and its size."""

import itertools
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np


def sizes(count, seed=0, largest=60):
    return np.random.RandomState(seed).lognormal(2.2, 0.8, count).clip(1, largest).astype(int)


def samples(count, seed=0, largest=60):
    return list(enumerate(sizes(count, seed, largest).tolist()))


def size(sample):
    return sample[1]


def numbers(batch):
    return [int(sample[0]) for sample in batch]


class Stateful:
    """It goes on from a loaded state, and counts what is read of it."""

    def __init__(self, items):
        self.items, self.start, self.next, self.read = items, 0, 0, 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < len(self.items):
            self.next, self.read = self.next + 1, self.read + 1
            yield self.items[self.next - 1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = self.next = state["next"]


class SplitsItself:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        from torch.utils.data import get_worker_info

        info = get_worker_info()
        return iter(self.items[info.id :: info.num_workers] if info else self.items)


class Shuffled:
    """By the global generator, which differs between loader workers; or by no seed at all."""

    def __init__(self, items, seeded=True):
        self.items, self.seeded = items, seeded

    def __iter__(self):
        generator = random if self.seeded else random.SystemRandom()
        return iter(generator.sample(self.items, len(self.items)))


def on_ranks(ranks, run):
    """Return `run(rank)` of each rank. They are threads, which is quicker than processes."""
    from evenbatch.streaming import _exchange

    values, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)

    def gather_among(recipe, group):
        def gather(value):
            values[recipe.rank] = pickle.dumps(value)
            barrier.wait()
            everyone = [*map(pickle.loads, values)]
            barrier.wait()
            return everyone

        return gather

    with (
        mock.patch.object(_exchange, "gather_among", gather_among),
        ThreadPoolExecutor(ranks) as pool,
    ):
        return list(pool.map(run, range(ranks)))


class Shelf:
    """Shards of these numbers of samples, which counts what is opened and read."""

    def __init__(self, counts, has_state=False):
        items, ends = samples(sum(counts)), [0, *itertools.accumulate(counts)]
        self.shards = {f"{n}.tar": items[a:b] for n, (a, b) in enumerate(itertools.pairwise(ends))}
        self.items, self.has_state, self.opened = items, has_state, []

    def __call__(self, name):
        self.opened.append((name, shard := Stateful(self.shards[name])))
        return shard if self.has_state else iter(shard)

    @property
    def read(self):
        return sum(shard.read for _, shard in self.opened)
