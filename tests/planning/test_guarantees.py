"""Every mode against a brute-force oracle. A refusal must be justified too."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import count_of, heavy_tailed, quiet_plan, served, under_caps, ways

from evenbatch import PlanError

REMAINDERS = st.sampled_from(["fill", "drop", "uneven", "error"])
COMMON = {
    "num_replicas": st.integers(1, 4),
    "accumulation_steps": st.sampled_from([1, 1, 2]),
    "remainder": REMAINDERS,
    "padded": st.booleans(),
    "seed": st.integers(0, 5),
}


@st.composite
def capped(draw):
    count = draw(st.integers(1, 7))
    column = st.lists(st.integers(0, 7), min_size=count, max_size=count)
    options = draw(st.fixed_dictionaries(COMMON, optional={"max_samples": st.integers(1, 4)}))
    options["oversize"] = draw(st.sampled_from(["error", "alone", "skip"]))
    if options["padded"] and draw(st.booleans()):
        options["pad_to_multiple_of"] = 2
    cap, floor = draw(st.integers(5, 12)), draw(st.sampled_from([0, 0, 2, 4, 5]))
    if draw(st.booleans()):
        return draw(column), {**options, "max_total": cap, "min_total": floor}
    caps = draw(st.sampled_from([{"a": cap}, {"a": cap, "b": 9}]))
    floors = {draw(st.sampled_from("ab")): floor}
    sizes = {"a": draw(column), "b": draw(column)}
    return sizes, {**options, "max_total": caps, "min_total": floors}


@given(capped(), st.integers(1, 2**40))
def test_under_a_cap_plans_are_optimal_and_refusals_are_true(case, epoch):
    sizes, options = case
    lanes = options["num_replicas"] * options["accumulation_steps"]
    over = sum(not under_caps(sizes, [i], options) for i in range(count_of(sizes)))
    possible = {way for way in ways(sizes, options) if way[0]}
    if options["remainder"] != "drop":
        possible = {way for way in possible if way[1] == 0}
    if options["remainder"] in ("drop", "error"):
        possible = {way for way in possible if way[0] % lanes == 0}
    if not possible or (over and options["oversize"] == "error"):
        with pytest.raises(PlanError) as refusal:
            quiet_plan(sizes, **options)
        assert "not found" not in str(refusal.value)
        return

    plan = quiet_plan(sizes, **options)
    drops, holes, batches = min((way[1], -way[0] % lanes, way[0]) for way in possible)
    for number in (0, epoch):
        real = sum(map(len, served(plan, sizes, options, number)))
        assert plan.num_steps * lanes - real == holes
        assert len(plan.left_out(number)) == drops + over * (options["oversize"] == "skip")
        assert drops or real == batches


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=60),
    st.fixed_dictionaries(COMMON, optional={"window": st.integers(1, 5)}),
    st.sampled_from(["batch_size", "global_batch_size"]),
    st.integers(1, 4),
    st.integers(0, 2**40),
)
def test_a_fixed_count_is_kept(sizes, options, mode, count, epoch):
    ranks, micro = options["num_replicas"], options["accumulation_steps"]
    lanes = ranks * micro
    step = count * lanes if mode == "batch_size" else lanes + 3 * (count - 1)
    options = {**options, mode: count if mode == "batch_size" else step}
    drop = options["remainder"] == "drop"
    steps = len(sizes) // step if drop else -(-len(sizes) // step)
    holes = max(steps * lanes - len(sizes), 0)
    if steps == 0 or (holes and options["remainder"] == "error"):
        with pytest.raises(PlanError, match="num_replicas"):
            quiet_plan(sizes, **options)
        return

    plan = quiet_plan(sizes, **options)
    real = served(plan, sizes, options, epoch)
    assert plan.num_steps == steps
    assert sum(map(len, real)) == steps * lanes - holes
    held = [
        sum(len(batch) for rank in real for batch in rank[s * micro : (s + 1) * micro])
        for s in range(steps)
    ]
    assert max(held) <= step
    short = sum(samples < step for samples in held)
    assert short <= (0 if drop else 2 if step >= 2 * lanes else lanes)


SIZES = heavy_tailed(3000)
BOTH = {"atoms": SIZES, "edges": SIZES * (5 + heavy_tailed(3000, seed=1) % 20)}
LARGER = [
    (SIZES, {"max_total": 512, "cost": lambda n: n**2}),
    (SIZES, {"max_total": 512, "min_total": 490}),
    (SIZES, {"max_total": 512, "min_total": 510, "remainder": "drop"}),
    (SIZES, {"max_total": 512, "max_samples": 17}),
    (SIZES, {"max_total": 100, "oversize": "alone", "min_total": 60}),
    (SIZES, {"max_total": 100, "oversize": "skip", "cost": np.sqrt(SIZES[::-1])}),
    (SIZES, {"max_total": 2048, "padded": True, "pad_to_multiple_of": 8, "min_total": 1200}),
    (SIZES, {"max_total": 420, "padded": True, "min_total": 330, "remainder": "drop"}),
    (SIZES * 10**7 + np.arange(3000), {"max_total": 6 * 10**9}),
    (SIZES + 600, {"max_total": 1000, "remainder": "drop", "num_replicas": 7}),
    (BOTH, {"max_total": {"atoms": 512, "edges": 10_000}}),
    (BOTH, {"max_total": {"atoms": 2048, "edges": 40_000}, "padded": True}),
    (BOTH, {"batch_size": 7, "window": 8, "cost": "edges"}),
    (BOTH, {"global_batch_size": 50, "padded": True, "cost": lambda s: s["atoms"] ** 2}),
    (SIZES, {"global_batch_size": 45, "window": 3, "remainder": "drop"}),
    (SIZES, {"batch_size": 16, "padded": True, "window": 4}),
]


@pytest.mark.parametrize(("sizes", "options"), LARGER)
@pytest.mark.parametrize("micro", [1, 3])
def test_options_combine_on_thousands_of_samples(sizes, options, micro):
    options = {"num_replicas": 4, "accumulation_steps": micro, **options}
    plan = quiet_plan(sizes, **options)
    assert served(plan, sizes, options, 0) != served(plan, sizes, options, 1)
    assert plan.stats().fillers == 0


@pytest.mark.parametrize(
    "options",
    [
        {"max_total": 1024},
        {"max_total": 1024, "min_total": 1010},
        {"max_total": 300, "oversize": "alone", "max_samples": 12},
        {"max_total": 4096, "padded": True, "min_total": 2000},
        {"batch_size": 64, "padded": True, "window": 500},
    ],
)
def test_guarantees_hold_where_patterns_repeat(options):
    sizes = heavy_tailed(400_000)
    options = {"num_replicas": 3, **options}
    served(quiet_plan(sizes, **options), sizes, options, epoch=2)


def test_dropping_picks_other_samples_each_epoch():
    for sizes, options in [
        ([6] * 5, {"max_total": 10}),
        (np.arange(51, 100), {"max_total": 100}),
        (range(1, 12), {"batch_size": 2}),
    ]:
        plan = quiet_plan(sizes, num_replicas=2, drop_last=True, **options)
        assert len({tuple(plan.left_out(epoch)) for epoch in range(30)}) >= 5
