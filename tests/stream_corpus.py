"""Recorded streams: the batches that a commit served, and a state that it stored.

    PYTHONPATH=tests python tests/stream_corpus.py < CASES

appends cases, one JSON object a line with a name, `samples`, `workers`, `stop` and `options`.
With `cropped`, the source draws random numbers. `shards` lists how many samples each has. With the
option `sharded`, each rank takes every n-th of those. The option `cost` may be "square" or "root".
"""

import functools
import hashlib
import itertools
import json
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import streams
import torch
from torch.utils.data import DataLoader

from evenbatch import Stream, WeightedLoader

GOLDEN = Path(__file__).parent / "golden"
FILE = GOLDEN / "streams_v3.jsonl"  # by the format of its states
PARTS = GOLDEN / "stream_parts_v1.json"  # of two ranks with a part each
COSTS = {"square": np.square, "root": np.sqrt}


def entries():
    files = sorted(GOLDEN.glob("streams_v*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def sample(number, largest):
    """From a hash, which unlike NumPy's generators can never change."""
    share = int.from_bytes(hashlib.sha256(b"%d" % number).digest()[:4], "big")
    return number, 1 + (share * share * largest >> 64)


class Cropped(streams.Stateful):
    """By the two global generators whose numbers are promised never to change."""

    def __iter__(self):
        for number, size in super().__iter__():
            yield number, 1 + int(size * random.random() * np.random.random_sample())  # noqa: NPY002


def two_sizes(sample):
    return {"atoms": sample[1], "edges": sample[1] * (sample[0] % 5)}


def loader(entry, rank, **changes):
    options = {"algorithm": 2, "num_replicas": 1, "sharded": False, **entry["options"], **changes}
    options["cost"] = COSTS.get(options.get("cost"), options.get("cost"))
    has_two = isinstance(options.get("max_total"), dict) or "padded_per" in options
    measure = two_sizes if has_two else streams.size
    items = [sample(number, entry.get("largest", 60)) for number in range(entry["samples"])]
    kind = Cropped if entry.get("cropped") else streams.Stateful
    ends = [0, *itertools.accumulate(entry.get("shards", ()))]
    shards = list(itertools.pairwise(ends))
    if options["sharded"]:
        source = kind([s for a, b in shards[rank :: options["num_replicas"]] for s in items[a:b]])
    elif shards:
        options |= {"shards": {(a, b): b - a for a, b in shards}, "sharded": None}
        source = functools.partial(_shard, kind, items)
    else:
        source = kind(items)
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
    stream = Stream(source, measure=measure, rank=rank, **options)
    stream.set_epoch(entry.get("epoch", 0))
    how = {"batch_size": None, "collate_fn": streams.numbers, "num_workers": entry["workers"]}
    return WeightedLoader(DataLoader(stream, **how))


def _shard(kind, items, ends):
    return kind(items[slice(*ends)])


def on_each_rank(entry, run, **changes):
    ranks = changes.get("num_replicas", entry["options"].get("num_replicas", 1))
    loaders = [loader(entry, rank, **changes) for rank in range(ranks)]
    if "shards" in entry:  # they talk to each other
        return streams.on_ranks(ranks, lambda rank: run(loaders[rank]))
    return [*map(run, loaders)]


def digest(entry, state=None, **changes):
    """Of all ranks' batches and weights."""

    def served(own):
        if state:
            own.load_state_dict(state)
        return [[batch, info.step, round(info.weight, 9)] for batch, info in own]

    everything = on_each_rank(entry, served, **changes)
    return hashlib.sha256(json.dumps(everything).encode()).hexdigest()[:24]


def results(entry, state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {"epoch": digest(entry), "rest": digest(entry, state)}
        # Ranks that are threads can neither fork workers nor share the global generators.
        is_elastic = state.get("ledger") and not (entry["workers"] or entry.get("cropped"))
        if is_elastic or not (state["served"] or state["settings"]["sharded"]):
            found["rest on 3 ranks"] = digest(entry, state, num_replicas=3)
    return found


def check(entry):
    assert results(entry, entry["state"]) == entry["recorded"], entry["name"]


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    assert not subprocess.check_output(["git", "status", "--short", "src"]), "commit src first"
    for entry in map(json.loads, sys.stdin):

        def stopped(own, stop=entry["stop"]):
            assert len(list(itertools.islice(own, stop))) == stop
            return json.loads(json.dumps(own.state_dict()))

        state = on_each_rank(entry, stopped)[0]
        entry |= {"commit": commit, "state": state, "recorded": results(entry, state)}
        with FILE.open("a") as file:
            print(json.dumps(entry), file=file)
