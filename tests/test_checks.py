"""A loader holds the plan against its dataset, its ranks and its outputs."""

import os
import random
import warnings

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from oracle import heavy_tailed, quiet_plan
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset
from torch_geometric.data import Data

from evenbatch import DistributedBatchSampler, Plan, PlanError, WeightedLoader
from evenbatch.integrations import _patching

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIZES = heavy_tailed(200, top=120)
KINDS = {
    "tensor": lambda n: torch.zeros(n, 3),
    "tokens": lambda n: {"input_ids": [1] * n, "label": 0},
    "graph": lambda n: Data(
        x=torch.zeros(n, 1), edge_index=torch.zeros(2, 7 * n + n % 5, dtype=int)
    ),
    "pair": lambda n: (np.zeros((80, n)), "a path"),
}


def loader_of(dataset, sizes, collate=list, workers=0, cap=None, options=None, **checks):
    sampler = DistributedBatchSampler(sizes, max_total=cap or 4 * int(max(sizes)), **options or {})
    return WeightedLoader(
        DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=workers),
        **checks,
    )


def test_lengths_are_compared():
    with pytest.raises(PlanError, match="9 sizes for the dataset's 8"):
        loader_of(range(8), [3] * 9)
    with pytest.raises(PlanError, match=r"last 2 would never be .*Subset\(dataset, range\(6\)\)"):
        loader_of(range(8), [3] * 6)
    assert list(loader_of(Subset(range(8), range(6)), [3] * 6))


@pytest.mark.parametrize("kind", KINDS)
def test_sizes_in_another_order_are_caught(kind):
    dataset = [KINDS[kind](n) for n in SIZES.tolist()]
    next(iter(loader_of(dataset, SIZES)))
    for seed in range(30):
        other = np.random.RandomState(seed).permutation(SIZES)
        with pytest.raises(PlanError, match="spot_check=False"):
            next(iter(loader_of(dataset, other)))
    next(iter(loader_of(dataset, other, spot_check=False)))


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (KINDS["graph"], 7 * SIZES + SIZES % 5),  # edges
        (KINDS["tokens"], SIZES + 2),  # an upper bound
        (KINDS["tokens"], np.minimum(SIZES, 50)),  # the collator truncates
        (lambda n: torch.zeros(160 * n + 3), SIZES),  # frames of a waveform
        (lambda n: {"input_ids": [1] * 128, "attention_mask": [1] * n + [0] * (128 - n)}, SIZES),
        (lambda n: f"file-{n * 7919 % 1000}.npy", SIZES),
        (lambda n: torch.zeros(random.Random(n).randint(1, n)), SIZES),  # a random crop
        (lambda n: n, SIZES),
    ],
)
def test_sizes_in_another_unit_pass_in_silence(make, sizes):
    assert next(iter(loader_of([make(n) for n in SIZES.tolist()], sizes)))


class Augmented:
    """Draws from every random stream, and opens its file at the first load."""

    def __init__(self):
        self.rng, self.loads, self.opened_by = np.random.default_rng(0), 0, None

    def __len__(self):
        return len(SIZES)

    def __getitem__(self, index):
        self.loads, self.opened_by = self.loads + 1, self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        noise = random.random() + np.random.rand() + self.rng.random()  # noqa: NPY002
        return torch.rand(int(SIZES[index])) + noise


@pytest.mark.parametrize("workers", [0, 1])
def test_the_spot_check_leaves_no_trace(workers):
    runs, loads = [], []
    for spot_check in (True, False):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
        loader = loader_of(Augmented(), SIZES, torch.cat, workers, spot_check=spot_check)
        runs.append([])
        for epoch in range(2):
            loader.set_epoch(epoch)
            runs[-1] += [batch.tolist() for batch, _ in loader]
        loads.append(loader.dataset.loads)
    assert runs[0] == runs[1]
    assert loads[0] - loads[1] == (0 if workers else 8)


def test_forgotten_padding_is_pointed_out():
    dataset = [torch.zeros(n, 3) for n in SIZES]

    def collate(samples):
        return pad_sequence(samples, batch_first=True)

    with pytest.warns(UserWarning, match="Plan with padded=True"):
        list(loader_of(dataset, SIZES, collate))
    assert list(loader_of(dataset, SIZES, collate, options={"padded": True}))


@pytest.mark.parametrize("unit", ["samples", "size"])
@pytest.mark.parametrize(
    ("sizes", "ranks", "micro"),
    [(SIZES, 8, 1), (SIZES, 1, 1), (SIZES, 2, 3), (SIZES[:5] + 60, 3, 1)],
)
def test_a_mean_over_all_ranks_gives_every_sample_the_same_weight(sizes, ranks, micro, unit):
    plan = quiet_plan(sizes, max_total=180, num_replicas=ranks, accumulation_steps=micro)
    each, total = sizes if unit == "size" else np.ones(len(sizes)), np.zeros(len(sizes))
    weights = np.array(
        [plan.loss_weights(0, rank, unit, across_ranks=True) for rank in range(ranks)]
    )
    for turn, batches in enumerate(
        zip(*(plan.batches(0, rank) for rank in range(ranks)), strict=True)
    ):
        count = sum(each[batch].sum() for batch in batches)
        for rank, batch in enumerate(batches):  # DDP's mean undoes the loss's factor for the ranks
            total[batch] += weights[rank, turn] / count
    assert total == pytest.approx(np.full(len(sizes), plan.num_steps / each.sum()))


def test_a_pass_before_the_process_group_warns(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(UserWarning, match="only this rank's share"):
        share = list(DistributedBatchSampler(SIZES, max_total=200))
    assert list(DistributedBatchSampler(SIZES, max_total=200, num_replicas=2, rank=1)) == share
    assert sum(map(len, DistributedBatchSampler(SIZES, max_total=200, num_replicas=1))) == len(
        SIZES
    )


def test_the_length_needs_no_rank(monkeypatch):
    expected = Plan(SIZES, max_total=200, num_replicas=2).num_steps
    parent, told = (
        DistributedBatchSampler(SIZES, max_total=200, **n) for n in ({}, {"num_replicas": 2})
    )
    assert len(parent) > len(told) == expected
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(DistributedBatchSampler(SIZES, max_total=200)) == len(told) == expected
    with pytest.warns(UserWarning, match="Pass num_replicas=2"):
        assert len(parent) == expected


def test_a_subclass_of_accelerates_shard_is_refused_too():
    class Renamed(BatchSamplerShard):
        def __iter__(self):
            yield from super().__iter__()

    sampler = DistributedBatchSampler(SIZES, max_total=200, num_replicas=2, rank=0)
    with pytest.raises(PlanError, match="50% of the data"):
        list(Renamed(sampler, num_processes=2, even_batches=False))


def test_an_old_framework_is_named(monkeypatch):
    from evenbatch.support import check_version

    monkeypatch.setattr(warnings, "__version__", "4.46.3", raising=False)
    with pytest.raises(ImportError, match=r"transformers 4\.49\.0 or later, and 4\.46\.3"):
        check_version("transformers", warnings)


def test_an_untested_trainer_gets_a_warning_and_a_missing_hook_an_error(monkeypatch):
    """pytest stands in for a trainer."""
    monkeypatch.setitem(_patching.TESTED, "pytest", "0.1")
    with pytest.warns(UserWarning, match="tested with pytest 0.1"):
        _patching.check_trainer("pytest", [_patching.Hook("pytest:approx", ["rel"])])
    for hook in (("pytest:approx", ["missing"]), ("pytest:Config.missing",)):
        with pytest.raises(PlanError, match=r"has no pytest.*Install pytest==0.1"):
            _patching.check_trainer("pytest", [_patching.Hook(*hook)])
