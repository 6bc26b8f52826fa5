"""Advice is never refused in its turn, and a number past a limit gets a quick message."""

import itertools
import warnings

import launch
import pytest
from refusals import advice_in

from evenbatch import Plan, PlanError, Stream

UNEQUAL = {"max_total": 10, "num_replicas": 2}


@pytest.mark.filterwarnings("ignore:.*fillers")
@pytest.mark.parametrize(
    ("sizes", "options", "advised"),
    [
        ([1, 1, 9], {"max_total": 8}, ["alone", "skip"]),
        ([1, 1, 9], {"max_total": 8, "shapes": 1}, ["skip"]),
        ([1, 1, 9], {"max_total": 8, "rows": 2}, ["skip"]),
        ([6] * 5, UNEQUAL | {"remainder": "error"}, ["fill", "uneven"]),
        ([6] * 5, UNEQUAL | {"remainder": "error", "groups": [0, 0, 1, 1, 1]}, ["fill"]),
        ([6] * 5, UNEQUAL | {"remainder": "error", "global_batch_size": 2}, ["fill"]),
    ],
)
def test_a_refusal_advises_what_works(sizes, options, advised):
    with pytest.raises(PlanError) as refusal:
        Plan(sizes, **options)
    advice = advice_in(refusal.value)
    assert [value for change in advice for value in change.values()] == advised
    for change in advice:
        Plan(sizes, **options | change)


@pytest.mark.parametrize(
    "options", [{}, {"groups": [0, 0, 1, 1, 1]}, {"padded": True, "shapes": 1}]
)
def test_the_warning_of_fillers_advises_what_works(options):
    with pytest.warns(UserWarning, match="fillers") as heard:
        Plan([6] * 5, **UNEQUAL, **options)
    advice = advice_in(heard[0].message)
    assert advice
    for change in advice:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            Plan([6] * 5, **UNEQUAL, **options, **change)


def test_a_stream_takes_drop_last_as_a_plan_does():
    options = {"measure": int, "sharded": False, "rank": 0, **UNEQUAL}
    assert len(list(Stream([6] * 5, drop_last=True, **options))) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"max_total": 20, "shapes": range(1, 10**10)},
        {"max_total": 20, "shapes": itertools.count(1)},
        {"batch_size": 10**30, "shapes": 2},
        {"global_batch_size": 10**30, "shapes": 2},
    ],
)
def test_shapes_past_a_limit(options):
    with pytest.raises(PlanError, match="limit"):
        Plan([1, 2, 3], padded=True, **options)


def test_a_huge_max_samples_caps_nothing():
    assert Plan([4], max_total=20, padded=True, shapes=2, max_samples=10**30).shapes == [(5, 4)]


@pytest.mark.parametrize("draws", [2**33, 2**27])
def test_more_draws_than_the_memory_holds(draws):
    code = (
        "import evenbatch, resource; resource.setrlimit(resource.RLIMIT_AS, (2200 * 10**6,) * 2);"
        f"evenbatch.Plan([1, 2, 3], max_total=9, num_samples={draws})"
    )
    failure = launch.python("-c", code, check=False).stderr
    assert "PlanError" in failure and "limit of 2.2 GB" in failure
