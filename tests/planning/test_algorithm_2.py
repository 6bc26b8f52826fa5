"""What algorithm 2 does better than algorithm 1."""

import numpy as np
import pytest
from oracle import all_batches, heavy_tailed, quiet_plan, reads, repeats, served

from evenbatch import Chunks, Plan, PlanError
from evenbatch.planning.base import pinned


def repeats_of(plan):
    return repeats(all_batches(plan), all_batches(plan, epoch=1))


def drawn(plan, epoch=0):
    return set(np.concatenate(all_batches(plan, epoch=epoch)).tolist())


def test_a_little_padding_buys_fresh_batches():
    sizes = np.random.RandomState(0).randint(100, 3000, 14_000)
    options = {"max_total": 30_000, "padded": True}
    tight, usual, loose = (Plan(sizes, extra_padding=e, **options) for e in (0, None, 0.005))
    assert all(
        map(np.array_equal, all_batches(tight), all_batches(Plan(sizes, algorithm=1, **options)))
    )
    assert repeats_of(usual) < 0.1 < repeats_of(loose) < repeats_of(tight)
    assert usual.stats().padding < tight.stats().padding + 0.035
    assert loose.stats().padding < tight.stats().padding + 0.008


def test_no_padding_is_spent_where_ties_mix_for_free():
    sizes = np.random.RandomState(0).randint(20, 40, 20_000)
    old, new = (Plan(sizes, max_total=600, padded=True, algorithm=a) for a in (1, 2))
    assert all(map(np.array_equal, all_batches(old), all_batches(new)))


def test_extra_padding_under_a_count():
    sizes = np.random.RandomState(0).randint(100, 3000, 5000)
    tight, loose = (Plan(sizes, batch_size=16, padded=True, extra_padding=e) for e in (None, 0.04))
    assert repeats_of(loose) < repeats_of(tight) / 2 and loose.stats().padding < 0.06


@pytest.mark.parametrize("value", [-0.1, 1, 3, "0.1", True, float("nan")])
def test_extra_padding_is_a_share(value):
    with pytest.raises(PlanError, match="must be a share"):
        Plan([1, 2], max_total=9, padded=True, extra_padding=value)


def test_librispeech_beside_lhotse(real_data):
    plan = Plan(np.load(real_data / "sizes/librispeech.npy"), max_total=20_000, padded=True)
    assert repeats_of(plan) <= 0.1 and plan.num_steps < 612 and plan.stats().padding < 0.038


@pytest.mark.parametrize("mode", [{"batch_size": 32}, {"max_total": {"a": 4000, "b": 40_000}}])
def test_two_independent_lengths_are_grouped_at_once(mode):
    random = np.random.RandomState(0)
    sizes = {
        "a": random.lognormal(4, 0.6, 50_000).clip(4, 512) // 1,
        "b": random.randint(1, 2000, 50_000),
    }
    stats = Plan(sizes, padded=True, cost="a", num_replicas=4, **mode).stats()
    assert stats.padding < 0.06 and stats.balance > 0.95


@pytest.mark.parametrize("in_memory", [1, 3])
def test_the_longest_samples_in_memory_form_short_batches(in_memory):
    sizes, counts = heavy_tailed(30_000, top=2000), [1000] * 30
    plans = {}
    for short in (False, True):
        chunks = Chunks(counts, in_memory, 2, short)
        options = {"batch_size": 64, "padded": True, "num_replicas": 2, "chunks": chunks}
        plans[short] = Plan(sizes, **options)
        assert reads(served(plans[short], sizes, options, 1), counts, chunks) < 30 + 4
    assert plans[True].stats().padding < 0.8 * plans[False].stats().padding
    assert (
        plans[True].stats().balance > 0.88 and plans[True].num_steps < 1.12 * plans[False].num_steps
    )


def test_draws_by_distinct_weights_follow_the_seed_and_the_epoch():
    weights = np.linspace(0.5, 1.5, 2000)
    first, second = (
        Plan(heavy_tailed(2000), weights=weights, num_samples=200, batch_size=8, seed=seed)
        for seed in (0, 1)
    )
    others = [drawn(second), *(drawn(first, epoch) for epoch in (64, 256, 1 << 20))]
    assert all(8 < len(drawn(first) & other) < 38 for other in others)
    times = np.bincount([i for epoch in range(256) for i in drawn(first, epoch)], minlength=2000)
    assert abs(times - 256 * weights / 10).max() <= 1


def test_each_pass_through_a_source_has_other_short_epochs():
    plan = Plan(np.arange(2000) + 1, num_samples=200, batch_size=8)
    assert len(set().union(*(drawn(plan, epoch) for epoch in range(10)))) == 2000
    assert all(len(drawn(plan) & drawn(plan, epoch)) < 38 for epoch in (10, 20, 30))


@pytest.mark.parametrize("mode", [{"batch_size": 8}, {"max_total": 900, "num_replicas": 2}])
def test_a_rare_source_gets_its_share_over_the_epochs(mode):
    options = {"sources": [990, 10], "weights": [999, 1], "num_samples": 400, **mode}
    plan, rare = quiet_plan(heavy_tailed(1000), one_source_per_batch=True, **options), 0
    with pytest.warns() if "num_replicas" in mode and not plan.stats().fillers else np.errstate():
        for epoch in range(32):
            for rank in range(mode.get("num_replicas", 1)):
                pairs = [
                    *zip(plan.loss_weights(epoch, rank), plan.batches(epoch, rank), strict=True)
                ]
                assert len(pairs) == plan.num_steps
                rare += sum(int((batch >= 990).sum()) for weight, batch in pairs if weight)
    assert rare in (12, 13)
    with pytest.raises(PlanError, match="would never be drawn"):
        Plan(heavy_tailed(1000), one_source_per_batch=True, drop_last=True, **options)


def test_sizes_that_pair_up_are_found_for_every_seed():
    random = np.random.RandomState(0)
    small = random.randint(50, 480, 48)
    sizes = np.concatenate([small, random.randint(950, 1001, 48) - small])
    options = {"max_total": 1000, "min_total": 950}
    for seed in range(20):
        served(Plan(sizes, seed=seed, **options), sizes, options)


def test_a_padded_floor_drops_other_samples_in_each_epoch():
    sizes = np.arange(100, 193)
    options = {"max_total": 4000, "min_total": 3800, "padded": True, "remainder": "drop"}
    old, new = (Plan(sizes, algorithm=algorithm, **options) for algorithm in (1, 2))
    served(new, sizes, options, 1)
    assert len(new.left_out()) == len(old.left_out()) > 0
    assert len({tuple(new.left_out(epoch)) for epoch in range(4)}) == 4


def test_pairs_change_partners_in_as_many_steps():
    sizes = np.random.RandomState(0).normal(170, 60, 8000).clip(40, 384) // 1
    old, new = (Plan(sizes, max_total=384, algorithm=algorithm) for algorithm in (1, 2))
    served(new, sizes, {"max_total": 384})
    assert new.num_steps == old.num_steps and repeats_of(new) < 0.7 * repeats_of(old)


@pytest.mark.parametrize(
    "more",
    [
        {"chunks": Chunks(6000, 1, 2)},
        {"chunks": Chunks(2500, 3, 0), "cost": lambda n: n**2},
        {"groups": np.arange(30_000) % 2},
        {"num_replicas": 300},
    ],
)
def test_the_quick_ways_of_large_plans_keep_the_guarantees(more, monkeypatch):
    monkeypatch.setattr(pinned, "LARGE_PLAN", 1000)
    monkeypatch.setattr(pinned, "PART_TILE_ITEMS", 1000)
    sizes, options = heavy_tailed(30_000), {"max_total": 1024, "num_replicas": 2} | more
    plan = Plan(sizes, **options)
    real = served(plan, sizes, options, 1)
    assert plan.num_steps <= 1.01 * plan.stats().lower_bound + 1
    if chunks := more.get("chunks"):
        counts = [chunks.samples_per_chunk] * (30_000 // chunks.samples_per_chunk)
        assert reads(real, counts, chunks) < len(counts) + 2 * max(chunks.loader_workers, 1)


def test_the_calculated_room_suffices_for_every_epoch(monkeypatch, recwarn):
    monkeypatch.setattr(pinned, "MANY_DRAWS", 1000)
    monkeypatch.setattr(pinned, "TRIAL_EPOCHS", 0)
    weights = np.random.RandomState(0).rand(20_000)
    for options in ({}, {"weights": weights}):
        plan = Plan(heavy_tailed(20_000), max_total=500, num_samples=6000, **options)
        assert min(plan.stats(epoch).fill for epoch in range(12)) > 0.97
    assert not recwarn
