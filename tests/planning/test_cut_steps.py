"""`global_batch_size` and `max_total` together."""

import numpy as np
import pytest
from cases import job
from oracle import heavy_tailed, quiet_plan
from properties import check_steps, in_steps, passes_of, real_samples
from torch.utils.data import DataLoader

from evenbatch import Chunks, DistributedBatchSampler, Plan, PlanError, WeightedLoader

SIZES = heavy_tailed(3000)
USUAL = {"global_batch_size": 64, "num_replicas": 4, "remainder": "fill"}


def steps_of(plan, options, epoch=0):
    steps = in_steps(passes_of(plan, options, epoch), plan.batches_per_step(epoch))
    return [sorted(real_samples(step)) for step in steps]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"window": 8},
        {"padded": True},
        {"padded": True, "window": 1},
        {"num_replicas": 20},
        {"sources": [2000, 1000], "weights": [1, 2], "num_samples": 1500},
        {"groups": np.arange(3000) % 3, "min_samples": 2},
    ],
)
def test_steps_are_those_without_the_cap(more):
    options = USUAL | more
    cap = {"max_total": 900 if "padded" in more else 450}
    plan = Plan(SIZES, **options, **cap)
    assert steps_of(plan, options, 2) == steps_of(Plan(SIZES, **options), options, 2)
    check_steps(passes_of(plan, options, 2), plan.batches_per_step(2), SIZES, options | cap)


def test_batches_are_near_the_bound_and_ranks_are_even():
    sizes = {"atoms": SIZES, "edges": SIZES * (10 + np.arange(3000) % 20)}
    caps = {"atoms": 400, "edges": 12_000}
    plan = Plan(sizes, max_total=caps, **USUAL)
    bounds = [
        max(-(-sizes[name][step].sum() // (4 * cap)) for name, cap in caps.items())
        for step in steps_of(plan, USUAL)
    ]
    assert sum(bounds) <= plan.batches_per_step().sum() <= 1.02 * sum(bounds)
    assert plan.stats().balance > 0.98


def test_a_tight_step_is_found():
    sizes = [5, 5, 4, 4, 3, 3, 3, 3]  # evenly spread, or by first fit, these need four batches
    assert Plan(sizes, global_batch_size=8, max_total=10).batches_per_step().tolist() == [3]


def test_len_and_ends_step_follow_the_epoch():
    sampler = DistributedBatchSampler(SIZES, max_total=450, rank=1, **USUAL)
    loader, lengths = WeightedLoader(DataLoader(range(3000), batch_sampler=sampler), "step"), set()
    for epoch in range(4):
        loader.set_epoch(epoch)
        infos = [info for _, info in loader]
        ends = np.cumsum(sampler.plan.batches_per_step(epoch)) - 1
        assert len(infos) == len(sampler)
        assert [n for n, info in enumerate(infos) if info.ends_step] == ends.tolist()
        assert [infos[n].step for n in ends] == list(range(sampler.plan.num_steps))
        lengths.add(len(infos))
    assert len(lengths) > 1


@pytest.mark.parametrize("changes", [{"max_total": 400}, {"num_replicas": 3}, {"max_total": None}])
def test_a_restart_keeps_every_step(changes):
    options = USUAL | {"max_total": 450}
    first = job(SIZES, options)[0]
    samplers = job(SIZES, options | changes, first.state_dict(10))
    steps = [[] for _ in range(first.plan.num_steps)]
    for sampler in samplers:
        for batch, info in WeightedLoader(DataLoader(range(3000), batch_sampler=sampler)):
            steps[info.step] += batch.tolist()
    assert [sorted(step) for step in steps] == [[]] * 10 + steps_of(first.plan, options)[10:]


def test_a_state_from_inside_a_step_goes_on_with_the_next_batch():
    options = {"global_batch_size": 64, "max_total": 400}
    first, second = (DistributedBatchSampler(SIZES, **options) for _ in range(2))
    whole = list(first)
    first.set_epoch(0, 0)
    batches = iter(first)
    for _ in range(first.plan.batches_per_step()[0] + 1):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert len(second.loss_weights()) == len(rest := list(second))
    assert rest == list(batches) == whole[-len(rest) :]


def test_a_step_of_too_few_samples_gets_fillers():
    with pytest.warns(UserWarning, match="get fillers"):
        plan = Plan([9] * 8, global_batch_size=4, max_total=10, num_replicas=3)
        weights = np.array([plan.loss_weights(0, rank, over="step") for rank in range(3)])
    assert weights.shape == (3, 4) and (weights == 0).sum() == 4 and weights.sum() == 6


def test_skipped_samples_leave_the_steps_full():
    options = USUAL | {"max_total": 200, "oversize": "skip"}
    plan = quiet_plan(SIZES, **options)
    assert plan.left_out().tolist() == np.flatnonzero(SIZES > 200).tolist()
    assert {len(step) for step in steps_of(plan, options)[:-1]} == {64}


@pytest.mark.parametrize(
    ("more", "fix"),
    [
        ({"accumulation_steps": 2}, "Leave accumulation_steps at 1"),
        ({"min_total": 5}, "Remove min_total"),
        ({"remainder": "error", "global_batch_size": 63}, "too few samples"),
        ({"chunks": Chunks(100)}, "chunks=None"),
        ({"remainder": "uneven"}, "remainder='fill'"),
        ({"global_batch_size": None, "batch_size": 4}, "give global_batch_size"),
    ],
)
def test_what_cannot_be_kept_is_refused(more, fix):
    with pytest.raises(PlanError, match=fix):
        Plan(SIZES, max_total=450, **USUAL | more)


@pytest.mark.parametrize(
    ("name", "count", "ranks", "cap"),
    [("mptrj", 256, 8, 512), ("qm9", 64, 8, 64), ("squad", 128, 8, 1024), ("mad", 32, 2, 200)],
)
def test_real_sizes(real_data, name, count, ranks, cap):
    sizes = np.load(real_data / "sizes" / f"{name}.npy")[:30_000].astype(np.int64)
    options = {"global_batch_size": count, "num_replicas": ranks}
    plan = Plan(sizes, max_total=cap, **options)
    bound = sum(-(-sizes[step].sum() // (ranks * cap)) for step in steps_of(plan, options))
    assert plan.batches_per_step().sum() <= 1.02 * bound and plan.stats().balance >= 0.95
