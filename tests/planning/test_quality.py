"""Fill, balance, padding and mixing, measured on the batches themselves."""

import itertools

import numpy as np
import pytest
from oracle import all_batches, heavy_tailed, repeats

from evenbatch import Plan

SIZES = heavy_tailed(30_000)


def balance(plan, cost, ranks, micro=1):
    table = [[cost[batch].sum() for batch in plan.batches(rank=rank)] for rank in range(ranks)]
    table = np.array(table).reshape(ranks, -1, micro).sum(axis=2)
    return table.sum() / (ranks * table.max(axis=0).sum())


def padding(batches, sizes):
    return 1 - sizes.sum() / sum(len(batch) * sizes[batch].max() for batch in batches)


def test_stats_describe_the_batches():
    plan = Plan(SIZES, max_total=512, num_replicas=4, accumulation_steps=2, cost=lambda n: n**2)
    stats, batches = plan.stats(), all_batches(plan, 4)
    assert stats.steps == stats.lower_bound == -(-SIZES.sum() // (512 * 8))
    assert stats.fill == pytest.approx(SIZES.sum() / (len(batches) * 512))
    assert stats.padding == pytest.approx(padding(batches, SIZES))
    assert stats.balance == pytest.approx(balance(plan, SIZES**2, 4, 2))
    assert stats.balance > 0.98
    assert stats.heaviest == {"size": max(SIZES[batch].sum() for batch in batches)}
    assert stats.most_samples == max(map(len, batches))


def test_two_caps_that_both_bind():
    edges = SIZES * (8 + heavy_tailed(len(SIZES), 1) % 8)
    caps = {"atoms": 1024, "edges": int(1024 * edges.sum() / SIZES.sum())}
    stats = Plan({"atoms": SIZES, "edges": edges}, max_total=caps).stats()
    assert stats.steps <= 1.01 * stats.lower_bound


def test_slack_is_spread():
    assert balance(Plan(SIZES[:200], max_total=1024, num_replicas=8), SIZES, 8) > 0.98


def test_a_split_step_is_no_worse_than_the_greedy_split():
    plan = Plan(SIZES[:4000], global_batch_size=32, num_replicas=8)
    for step in zip(*(plan.batches(rank=rank) for rank in range(8)), strict=True):
        loads = [0] * 8
        for size in sorted(SIZES[np.concatenate(step)], reverse=True):
            loads[loads.index(min(loads))] += size
        assert max(SIZES[batch].sum() for batch in step) <= max(loads)


def test_a_window_balances_what_one_step_cannot():
    options = {"batch_size": 4, "num_replicas": 16}
    assert balance(Plan(SIZES, **options), SIZES, 16) < 0.8
    assert balance(Plan(SIZES, window=64, **options), SIZES, 16) > 0.95


@pytest.mark.parametrize(
    "options", [{"batch_size": 32}, {"max_total": 1_000_000, "extra_padding": 0}]
)
def test_padding_is_near_sorted_yet_batches_change(options):
    sizes = np.random.RandomState(0).lognormal(10, 0.5, 5000).astype(int)
    plan = Plan(sizes, padded=True, **options)
    in_order = np.array_split(np.argsort(sizes), range(32, 5000, 32))
    assert padding(all_batches(plan), sizes) < padding(in_order, sizes) + 0.02
    assert repeats(all_batches(plan, epoch=1), all_batches(plan, epoch=2)) < 0.7


def test_batches_mix_as_if_filled_in_random_order():
    sizes = np.random.RandomState(0).lognormal(6, 0.6, 8000).astype(int)  # ties are rare

    def in_random_order(seed):
        order = np.random.RandomState(seed).permutation(len(sizes))
        return np.split(order, np.flatnonzero(np.diff(np.cumsum(sizes[order]) // 8000)) + 1)

    plan = Plan(sizes, max_total=8000, num_replicas=4)
    epochs = [all_batches(plan, 4, epoch) for epoch in range(5)]
    ours = np.mean([repeats(*pair) for pair in itertools.pairwise(epochs)])
    assert ours < 1.5 * repeats(in_random_order(0), in_random_order(1))


@pytest.mark.parametrize("count", [12, 48, 60, 300])
@pytest.mark.parametrize("options", [{"max_total": 6}, {"batch_size": 6}])
def test_equal_sizes_meet_as_in_a_true_shuffle(count, options):
    plan = Plan(np.ones(count), num_replicas=2, **options)
    met = np.zeros((count, count))
    for epoch in range(500):
        for batch in all_batches(plan, 2, epoch):
            met[np.ix_(batch, batch)] += 1
    met, chance = met[np.triu_indices(count, 1)], 5 / (count - 1)
    ratio = met.var() / (500 * chance * (1 - chance))
    assert abs(ratio - 1) < 5 * np.sqrt(2 / len(met))


@pytest.mark.parametrize(
    "options",
    [
        {"max_total": 512, "cost": lambda n: n**2},
        {"max_total": 2048, "padded": True},
        {"batch_size": 4, "window": 5000},
        {"batch_size": 4},
        {"global_batch_size": 16, "padded": True},
    ],
)
def test_sizes_drift_neither_through_an_epoch_nor_across_ranks(options):
    plan = Plan(SIZES, num_replicas=4, **options)
    tops = np.array([[SIZES[b].max() for b in plan.batches(rank=rank)] for rank in range(4)])
    assert abs(np.corrcoef(np.arange(plan.num_steps), tops.mean(axis=0))[0, 1]) < 0.2
    assert np.ptp(tops.mean(axis=1)) < 5 * tops.std() / np.sqrt(plan.num_steps)


def test_seeds_and_epochs_are_independent_unless_shuffle_is_off():
    def first(epoch, **options):
        return next(Plan(SIZES[:500], max_total=512, **options).batches(epoch)).tolist()

    assert first(1, seed=0) != first(0, seed=1)
    assert first(0, shuffle=False) == first(7, shuffle=False)


@pytest.mark.parametrize("unit", ["samples", "size"])
def test_weights_give_every_unit_the_same_say(unit):
    plan = Plan(SIZES[:999], batch_size=5, num_replicas=3, accumulation_steps=2, drop_last=True)
    each = np.ones(999) if unit == "samples" else SIZES
    units = np.array([[each[b].sum() for b in plan.batches(3, rank)] for rank in range(3)])
    by_epoch = np.array([plan.loss_weights(3, rank, unit) for rank in range(3)])
    assert by_epoch == pytest.approx(3 * units / (units.sum() / plan.num_steps))
    by_step = np.array([plan.loss_weights(3, rank, unit, "step") for rank in range(3)])
    steps = units.reshape(3, -1, 2).sum(axis=(0, 2)).repeat(2)
    assert by_step == pytest.approx(3 * units / steps)


@pytest.mark.parametrize(
    ("name", "cap", "most"),
    [
        ("mptrj", 512, 12_047),
        ("qm9", 256, 1153),
        ("qm9", 64, 4883),
        ("coremof", 12_000, 41),
        ("librispeech", 8000, 175),
        ("km3net_orca", 4096, 22),
        ("mad", 256, 15),
        ("squad", 384, 5104),
    ],
)
def test_steps_on_real_sizes(real_data, name, cap, most):
    sizes = np.load(real_data / "sizes" / f"{name}.npy")
    assert Plan(sizes, max_total=cap, num_replicas=8).num_steps <= most
