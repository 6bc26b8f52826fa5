"""Plans at the edges: draws under a floor, tiny chunks, and very large numbers."""

import numpy as np
import pytest
from oracle import all_batches, heavy_tailed, quiet_plan, reads, served

from evenbatch import Chunks, Plan, PlanError


@pytest.mark.parametrize("algorithm", [1, 2])
def test_every_epoch_of_draws_at_a_floor_works(algorithm):
    options = {"max_total": 10, "min_total": 10, "num_replicas": 2, "algorithm": algorithm}
    plan = quiet_plan([5] * 6, num_samples=6, **options)
    for epoch in range(20):
        served(plan, [5] * 6, options, epoch)


def test_draws_that_no_step_count_suits_are_refused_at_construction():
    with pytest.raises(PlanError, match="min_total"):
        Plan([5] * 40 + [7], max_total=10, min_total=10, num_samples=4)


def test_draws_that_do_not_fit_are_exchanged_with_a_warning():
    sizes = np.array([5] * 40 + [7])
    for seed in range(20):
        try:
            plan = Plan(sizes, max_total=10, min_total=10, num_samples=2, algorithm=1, seed=seed)
        except PlanError:
            continue
        with pytest.warns(UserWarning, match="exchanged for draws of epoch 0"):
            epochs = [all_batches(plan, 1, epoch) for epoch in range(42)]
        assert {tuple(sizes[batch].sum() for batch in epoch) for epoch in epochs} == {(10,)}
        return
    pytest.fail("no seed made a plan")


def test_a_filler_comes_from_the_source_of_its_step():
    plan = quiet_plan(
        [5] * 6, batch_size=1, num_replicas=2, sources=[3, 3], one_source_per_batch=True
    )
    for epoch in range(5):
        steps = zip(plan.batches(epoch, 0), plan.batches(epoch, 1), strict=True)
        assert all(first[0] // 3 == second[0] // 3 for first, second in steps)


@pytest.mark.filterwarnings("ignore:.*chunks are ignored")
@pytest.mark.parametrize("algorithm", [1, 2])
def test_a_carried_batch_that_takes_too_many_samples(algorithm):
    sizes = [10, 1, 7, 3, 6, 7, 10]
    options = {"max_total": 10, "min_total": 4, "num_replicas": 2, "chunks": Chunks(6, 1, 2)}
    served(quiet_plan(sizes, algorithm=algorithm, **options), sizes, options, epoch=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chunks", [Chunks(100), Chunks(60, 3, 2)])
@pytest.mark.parametrize(
    ("bounds", "fill", "reads_again"),
    [
        ({"max_total": 512}, 0.98, 0),
        ({"max_total": 512, "min_total": 480}, 0.98, 40),
        ({"max_total": 2048, "padded": True}, 0.35, 0),
    ],
)
def test_small_pools_are_kept_to(bounds, fill, reads_again, chunks):
    sizes, options = heavy_tailed(24_000, top=200), {**bounds, "num_replicas": 2, "chunks": chunks}
    plan, counts = (
        Plan(sizes, **options),
        [chunks.samples_per_chunk] * (24_000 // chunks.samples_per_chunk),
    )
    epochs = [served(plan, sizes, options, epoch) for epoch in range(3)]
    assert len({tuple(real[0][0]) for real in epochs}) == 3
    assert max(reads(real, counts, chunks) for real in epochs) < len(counts) + 4 + reads_again
    assert plan.stats().fill > fill


def test_a_cost_that_overflows_integers_is_taken_in_floats():
    sizes = np.array([70_000, 66_000, 60_000, 5, 9, 300, 1000, 7, 7, 41, 2000, 20_000])
    plans = [
        Plan(sizes, batch_size=2, num_replicas=3, cost=cost)
        for cost in (lambda n: n**4, lambda n: n**4 / 1, lambda n: n.astype(float) ** 4)
    ]
    assert len({plan.fingerprint for plan in plans}) == 1


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([2**39] * 5000, {"max_total": 2**51, "min_total": 2**51}, r"2\*\*50"),
        ([2**39] * 5000, {"max_total": 2**55, "remainder": "error"}, r"2\*\*50"),
        ([1, 2], {"batch_size": 1, "num_replicas": 10**12}, "the limit is"),
        ([1, 2], {"max_total": 5, "accumulation_steps": 10**12}, "the limit is"),
        ([1, 2], {"max_total": 5, "num_samples": 10**12}, "above the limit"),
        (
            [1, 2],
            {"batch_size": 1, "padded": True, "pad_to_multiple_of": 2**70},
            "pad_to_multiple_of",
        ),
    ],
)
def test_numbers_beyond_the_limits_are_refused(sizes, options, message):
    with pytest.raises(PlanError, match=message):
        Plan(sizes, **options)


@pytest.mark.parametrize("huge", [10**12, 10**30])
@pytest.mark.parametrize("padded", [False, True])
def test_huge_options_that_mean_no_limit_work(huge, padded):
    sizes = heavy_tailed(50)
    for options in [
        {"max_total": huge, "max_samples": huge},
        {"batch_size": huge, "window": huge},
        {"global_batch_size": huge, "chunks": Chunks(huge, huge, 2)},
        {"batch_size": 4, "window": huge, "chunks": Chunks(7, huge, 2)},
        {"max_total": 900, "chunks": Chunks(7, huge, 2), "seed": huge},
    ]:
        options |= {"padded": padded, "num_replicas": 2}
        served(Plan(sizes, **options), sizes, options, epoch=huge)
