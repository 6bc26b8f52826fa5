"""Recorded streams: the batches that a commit served, and a state that it stored.

    PYTHONPATH=tests python tests/stream_corpus.py < CASES

appends cases, one JSON object a line with a name, `samples`, `workers`, `stop` and `options`.
With `cropped`, the source draws random numbers.
"""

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
from torch.utils.data import DataLoader

from evenbatch import Stream, WeightedLoader

FILE = Path(__file__).parent / "golden" / "streams_v1.jsonl"
PARTS = FILE.with_name("stream_parts_v1.json")  # of two ranks with a part each


def entries():
    return [*map(json.loads, FILE.read_text().splitlines())]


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
    measure = two_sizes if isinstance(options["max_total"], dict) else streams.size
    items = [sample(number, entry.get("largest", 60)) for number in range(entry["samples"])]
    source = Cropped(items) if entry.get("cropped") else streams.Stateful(items)
    stream = Stream(source, measure=measure, rank=rank, **options)
    stream.set_epoch(entry.get("epoch", 0))
    how = {"batch_size": None, "collate_fn": streams.numbers, "num_workers": entry["workers"]}
    return WeightedLoader(DataLoader(stream, **how))


def digest(entry, state=None, **changes):
    """Of all ranks' batches and weights."""
    served = []
    for rank in range(changes.get("num_replicas", entry["options"].get("num_replicas", 1))):
        own = loader(entry, rank, **changes)
        if state:
            own.load_state_dict(state)
        served.append([[batch, info.step, round(info.weight, 9)] for batch, info in own])
    return hashlib.sha256(json.dumps(served).encode()).hexdigest()[:24]


def results(entry, state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {"epoch": digest(entry), "rest": digest(entry, state)}
        if not state["served"]:
            found["rest on 3 ranks"] = digest(entry, state, num_replicas=3)
    return found


def check(entry):
    assert results(entry, entry["state"]) == entry["recorded"], entry["name"]


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    assert not subprocess.check_output(["git", "status", "--short", "src"]), "commit src first"
    for entry in map(json.loads, sys.stdin):
        first = loader(entry, 0)
        assert len(list(itertools.islice(first, entry["stop"]))) == entry["stop"]
        state = first.state_dict()
        entry |= {"commit": commit, "state": state, "recorded": results(entry, state)}
        with FILE.open("a") as file:
            print(json.dumps(entry), file=file)
