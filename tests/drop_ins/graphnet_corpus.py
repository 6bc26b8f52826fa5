"""The batches of GraphNeT's drop-ins, as a commit served them.

    PYTHONPATH=CHECKOUT/src:tests python -m drop_ins.graphnet_corpus COMMIT

records them. Each case names its algorithm, so that a new default changes none.
"""

import itertools
import json
import os
import sys
import warnings
from unittest import mock

import launch
import torch
from cases import column, digest

from evenbatch.integrations.graphnet import LenMatchBatchSampler, RandomChunkSampler

CHOICES = {
    "algorithm": (1, 2),
    "ranks": (1, 3),
    "chunks": (None, [90, 120, 30, 160]),
    "workers": (0, 2),
    "extra": ("none", "drop_last", "num_samples", "single pulses"),
}
CASES = [dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values())]


class Events(torch.utils.data.Dataset):
    def __init__(self, case):
        self.pulses = column({"kind": "heavy", "count": 400, "top": 900, "least": 2})
        self.pulses[:: 3 if case["extra"] == "single pulses" else 400] = 1
        if case["chunks"]:
            self.chunk_sizes, self._cache_size = case["chunks"], 2

    def __len__(self):
        return len(self.pulses)

    def data_sizes(self, indices):
        return self.pulses[indices]


def served(case):
    """A digest of two epochs on all ranks, of both samplers."""
    batches, algorithm = [], {"algorithm": case["algorithm"]}
    for rank in range(case["ranks"]):
        place = {"WORLD_SIZE": str(case["ranks"]), "RANK": str(rank)}
        with mock.patch.dict(os.environ, place), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            draws = 150 if case["extra"] == "num_samples" else None
            inner = RandomChunkSampler(
                Events(case), draws, torch.Generator().manual_seed(5), **algorithm
            )
            options = {"drop_last": case["extra"] == "drop_last", "loader_workers": case["workers"]}
            outer = LenMatchBatchSampler(inner, 8, **options, **algorithm)
            for epoch in (0, 3):
                outer.set_epoch(epoch)
                batches += [*outer, list(inner)]
    return digest(batches)


def path_for(commit):
    return launch.ROOT / f"tests/golden/graphnet_{commit}.jsonl"


if __name__ == "__main__":
    with path_for(sys.argv[1]).open("x") as file:
        file.writelines(json.dumps({**case, "served": served(case)}) + "\n" for case in CASES)
