"""Small inputs on which samplers are known to fail."""

import numpy as np
import pytest
from oracle import all_batches, quiet_plan, served

from evenbatch import Plan, PlanError


def as_sets(plan, ranks=1, epoch=0):
    return sorted(sorted(batch.tolist()) for batch in all_batches(plan, ranks, epoch))


def weighted_mean(plan, ranks, losses, **weighting):
    terms = [
        weight * np.mean([losses[i] for i in batch])
        for rank in range(ranks)
        for batch, weight in zip(
            plan.batches(rank=rank), plan.loss_weights(rank=rank, **weighting), strict=True
        )
    ]
    return sum(terms) / ranks / plan.num_steps


@pytest.mark.parametrize(
    ("sizes", "options", "steps"),
    [
        ([9, 1, 9, 1, 9, 1], {"max_total": 10, "num_replicas": 2}, 2),
        ([6, 4, 6, 4], {"max_total": 10}, 2),
        ([3, 3, 3, 5, 5, 6], {"max_total": 13}, 2),
        (
            {"atoms": [4, 4, 4, 4], "edges": [12, 200, 200, 12]},
            {"max_total": {"atoms": 12, "edges": 250}},
            2,
        ),
        (np.array([50_000, 1, 2], np.int32), {"max_total": 50_000, "cost": lambda n: n**2}, 2),
        (np.array([255] * 7, np.uint8), {"max_total": 1000}, 3),
        ([0, 0, 0], {"max_total": 1, "num_replicas": 3}, 1),
        ([0, 0, 0], {"max_total": 1, "padded": True}, 1),
        ([10**9, 0, 5], {"max_total": 10**9, "cost": lambda n: n**2}, 2),
        ([1.0, 2.0], {"max_total": 10**30}, 1),
    ],
)
def test_steps_in_every_epoch(sizes, options, steps):
    plan = Plan(sizes, **options)
    assert plan.num_steps == steps
    for epoch in range(20):
        served(plan, sizes, options, epoch)


@pytest.mark.parametrize(("sizes", "index"), [([20, 3, 3, 3], 0), ([3, 3, 20], 2)])
def test_oversize(sizes, index):
    with pytest.raises(PlanError, match=f"max_total=10.*sample {index}, of size 20"):
        Plan(sizes, max_total=10)
    others = [i for i in range(len(sizes)) if i != index]
    skipping = Plan(sizes, max_total=10, oversize="skip")
    assert as_sets(skipping) == [others]
    assert skipping.left_out().tolist() == [index]
    assert as_sets(Plan(sizes, max_total=10, oversize="alone")) == sorted([[index], others])


def test_a_filler_weighs_nothing():
    with pytest.warns(UserWarning, match="1 of each epoch's 6 batches are fillers"):
        plan = Plan([6] * 5, max_total=10, num_replicas=2)
    assert plan.num_steps == 3
    assert weighted_mean(plan, 2, [0, 0, 0, 0, 5]) == pytest.approx(1)


def test_a_filler_is_the_smallest_sample_that_is_not_empty_and_meets_the_floor():
    assert as_sets(quiet_plan([1], max_total=5, num_replicas=2), 2) == [[0], [0]]
    for options, filler in [({}, [2]), ({"min_total": 4}, [0])]:
        plan = quiet_plan([5, 0, 3, 9], max_total=9, num_replicas=5, **options)
        assert next(plan.batches(rank=4)).tolist() == filler
    plan = quiet_plan([3, 3], max_total=6, min_total=4, num_replicas=2)
    assert as_sets(plan, 2) == [[0, 1], [0, 1]]
    assert plan.loss_weights(rank=1).tolist() == [0]


def test_an_unmeetable_floor_comes_with_its_proof():
    with pytest.raises(PlanError, match=r"impossible: they need at least 2 batches .* at most 1"):
        Plan([3, 3], min_total=4, max_total=5)


def test_a_heuristic_failure_is_not_called_impossible():
    with pytest.raises(PlanError, match="not found"):
        Plan([4] * 495 + [6] * 495, min_total=99, max_total=99)  # even sizes, an odd total


@pytest.mark.parametrize("seed", range(10))
def test_a_floor_loses_no_sample(seed):
    sizes = np.random.RandomState(seed).randint(5, 60, 200)
    options = {"min_total": 180, "max_total": 200, "num_replicas": 2}
    plan = Plan(sizes, **options)
    for epoch in range(3):
        served(plan, sizes, options, epoch)


def test_padded_totals():
    assert as_sets(Plan([2, 2, 2, 9], max_total=10, padded=True)) == [[0, 1, 2], [3]]


def test_ranks_are_balanced_on_the_cost():
    cost = np.array([9, 9, 1, 1])
    plan = Plan([1] * 4, cost=cost, batch_size=2, num_replicas=2)
    for epoch in range(30):
        assert [cost[batch].sum() for batch in all_batches(plan, 2, epoch)] == [10, 10]


def test_a_cost_that_overflows_int64_keeps_its_order():
    sizes = np.array([10**9, 10**9, 5 * 10**8, 5 * 10**8])
    plan = Plan(sizes, cost=lambda n: n**3, batch_size=2, num_replicas=2)
    assert [sizes[batch].sum() for batch in all_batches(plan, 2)] == [15 * 10**8] * 2


@pytest.mark.parametrize("over", ["epoch", "step"])
def test_weights_undo_the_mean_of_means(over):
    plan = Plan([9, 3, 3, 3], max_total=9, num_replicas=2)
    assert weighted_mean(plan, 2, [4, 0, 0, 0], over=over) == pytest.approx(1)
