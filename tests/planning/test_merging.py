"""Sizes that seldom tie are packed in merged classes, and must lose next to nothing by it."""

import numpy as np
import pytest
from oracle import all_batches, quiet_plan, served

from evenbatch import Plan, PlanError
from evenbatch.planning import view_of
from evenbatch.planning.base import _pinned
from evenbatch.planning.schedules._merged import MergedSchedule

RANDOM = np.random.RandomState(0)
CLOSE = RANDOM.choice([0, 30_000, 70_000, 99_990], 2000) + RANDOM.randint(0, 200, 2000)


def is_merged(plan):
    return isinstance(view_of(plan).schedule, MergedSchedule)


@pytest.fixture
def at_any_size(monkeypatch):
    for name in ("MERGED_SAMPLES", "MERGED_CLASSES", "MERGED_PER_BATCH"):
        monkeypatch.setattr(_pinned, name, 1)
    monkeypatch.setattr(_pinned, "FREQUENT_CLASS", 10)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (CLOSE, {"max_total": 400_000, "max_samples": 9}),
        (CLOSE, {"max_total": 100_050, "oversize": "skip"}),
        (CLOSE, {"max_total": 100_050, "oversize": "alone", "remainder": "drop"}),
        (CLOSE, {"max_total": 400_000, "cost": lambda n: n**2, "accumulation_steps": 2}),
        ({"a": CLOSE // 9000, "b": CLOSE}, {"max_total": {"b": 400_000}}),
        (70_000 + np.arange(1000), {"max_total": 71_000}),  # one each, and so a filler
    ],
)
def test_guarantees(sizes, options):
    options = {**options, "num_replicas": 3}
    plan = quiet_plan(sizes, **options)
    assert is_merged(plan)
    assert served(plan, sizes, options) != served(plan, sizes, options, epoch=1)


@pytest.mark.usefixtures("at_any_size")
def test_figures_are_those_of_the_true_sizes():
    plan = Plan(CLOSE, max_total=400_000)
    totals = np.array([CLOSE[batch].sum() for batch in all_batches(plan)])
    assert is_merged(plan)
    assert plan.stats().heaviest == {"size": totals.max()}
    assert plan.loss_weights(unit="size") == pytest.approx(totals / totals.mean(), rel=1e-9)


@pytest.mark.usefixtures("at_any_size")
def test_a_sample_that_just_fits_twice_is_not_rounded_up():
    sizes = np.concatenate([np.arange(499_901, 500_001), [500_001]])
    plan = Plan(sizes, max_total=1_000_000)
    assert (is_merged(plan), plan.num_steps) == (True, 51)


@pytest.mark.usefixtures("at_any_size")
def test_refusals_are_proved_on_the_true_sizes():
    with pytest.raises(PlanError, match="impossible"):
        Plan(70_000 + np.arange(1000), max_total=71_000, num_replicas=3, remainder="error")


def test_a_million_distinct_sizes_stay_near_the_bound_and_can_be_saved(tmp_path):
    sizes = np.random.RandomState(0).lognormal(12, 1, 1 << 20).clip(1, 10**7).astype(np.int64)
    plan = Plan(sizes, max_total=10**7, num_replicas=8, cost=lambda n: n**2)
    stats, batches = plan.stats(), all_batches(plan, 8)
    assert is_merged(plan)
    assert stats.steps <= 1.001 * stats.lower_bound
    assert stats.balance > 0.99
    assert max(sizes[batch].sum() for batch in batches) <= 10**7
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(len(sizes)))
    plan.save(tmp_path / "a.plan")
    assert np.array_equal(next(Plan.load(tmp_path / "a.plan").batches()), batches[0])


def test_pairs_find_their_exact_partners():
    sizes = np.arange(1 << 20) % 100_000 + 1
    stats = Plan(np.concatenate([sizes, 100_001 - sizes]), max_total=100_001).stats()
    assert stats.steps <= 1.001 * stats.lower_bound
