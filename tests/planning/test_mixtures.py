import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import all_batches, heavy_tailed, in_bounds, quiet_plan
from torch.utils.data import ConcatDataset

from evenbatch import Chunks, DistributedBatchSampler, Plan, PlanError

MODES = [
    {"max_total": 120},
    {"max_total": 200, "padded": True},
    {"batch_size": 3},
    {"global_batch_size": 9, "padded": True},
    {"max_total": 120, "chunks": Chunks(16)},
]


def draws(plan, sizes, options, epoch):
    batches = []
    for rank in range(options.get("num_replicas", 1)):
        mine, weights = list(plan.batches(epoch, rank)), plan.loss_weights(epoch, rank)
        assert len(mine) == plan.num_steps
        assert all(in_bounds(sizes, batch, options) for batch in mine)
        batches += [batch for batch, weight in zip(mine, weights, strict=True) if weight]
    assert not len(plan.left_out(epoch))
    return batches


@settings(max_examples=120)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 5)), min_size=1, max_size=4).filter(
        lambda sources: any(weight for _, weight in sources)
    ),
    st.integers(1, 90),
    st.sampled_from(MODES),
    st.integers(1, 3),
    st.booleans(),
)
def test_shares_cycles_and_bounds(sources, count, mode, ranks, apart):
    counts, weights = map(np.array, zip(*sources, strict=True))
    sizes, source = heavy_tailed(counts.sum(), top=100), np.repeat(range(len(counts)), counts)
    options = {**mode, "num_replicas": ranks, "one_source_per_batch": apart}
    plan = quiet_plan(sizes, sources=counts, weights=weights, num_samples=count, **options)
    seen = np.zeros(len(sizes), int)
    for epoch in range(8):
        batches = draws(plan, sizes, options, epoch)
        drawn = np.concatenate(batches)
        assert len(drawn) == count
        shares = np.bincount(source[drawn], minlength=len(counts))
        assert (abs(shares - count * weights / weights.sum()) <= 1).all()
        assert not shares[weights == 0].any()
        assert not apart or all(len(set(source[batch])) == 1 for batch in batches)
        seen += np.bincount(drawn, minlength=len(sizes))
        assert all(np.ptp(seen[source == number]) <= 1 for number in range(len(counts)))


def test_weights_for_each_sample_hold_in_the_long_run():
    weights = np.array([0, 0.013, 0.5, 0.5, 1.7, 4])
    plan = Plan([1] * 6, batch_size=2, weights=weights, num_samples=5)
    seen = collections.Counter(int(i) for e in range(512) for b in plan.batches(e) for i in b)
    expected = 512 * 5 * weights / weights.sum()
    assert seen[0] == 0 and all(abs(seen[i] - expected[i]) <= 2 for i in range(6))


@pytest.mark.parametrize("first", [0, 10**6, 4 * 10**15])
def test_short_epochs_walk_through_the_whole_set(first):
    plan = Plan(heavy_tailed(400), max_total=500, num_samples=100, num_replicas=2)
    epochs = [np.concatenate(all_batches(plan, 2, first + epoch)) for epoch in range(4)]
    assert sorted(np.concatenate(epochs)) == list(range(400))


def test_sources_come_from_a_concatenation_and_are_interleaved():
    dataset = ConcatDataset([[5] * 300, [9] * 20])
    sampler = DistributedBatchSampler(
        dataset, batch_size=4, weights=[3, 1], one_source_per_batch=True
    )
    assert set(np.diff(np.flatnonzero([batch[0] >= 300 for batch in sampler]))) == {4}


def test_a_heavy_tailed_mixture_is_full():
    sizes = np.concatenate([heavy_tailed(60_000), 20 * heavy_tailed(3000, 1)])
    plan = Plan(sizes, max_total=12_000, num_replicas=8, sources=[60_000, 3000], weights=[2, 1])
    for stats in map(plan.stats, range(4)):
        assert stats.fill > 0.99 and stats.left_out == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "weights has 2 entries"),
        ({"weights": [0, 0, 0]}, "Every weight is 0"),
        ({"weights": [1, -1, 1]}, r"weights\[1\] is -1"),
        ({"sources": [1, 1], "weights": [1, 1]}, "sources adds up to 2"),
        ({"sources": [3, 0], "weights": [1, 1]}, "Source 1 has a weight but no sample"),
        ({"sources": [3]}, "sources needs weights"),
        ({"one_source_per_batch": True}, "needs sources"),
        ({"num_samples": 0}, "num_samples must be at least 1"),
    ],
)
def test_bad_mixtures(options, message):
    with pytest.raises(PlanError, match=message):
        Plan([1, 2, 3], max_total=5, **options)
