"""A trial skips the work that only mixes batches. It must come to the count of a real packing."""

import warnings

import pytest
from cases import arguments, digest
from combinations import random_case

from evenbatch import Plan, PlanError
from evenbatch.planning.inputs import Bounds

CASES_PER_TEST = 300


def makes_trials(options):
    return "max_total" in options and options.keys() & {"chunks", "num_samples", "weights"}


def outcome(case, algorithm):
    sizes, options = arguments(case)
    try:
        plan = Plan(sizes, algorithm=algorithm, **options)
    except PlanError as refusal:
        return str(refusal)
    return plan.num_steps, digest(plan.batches(0)), digest(plan.batches(1))


@pytest.mark.parametrize("algorithm", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_trials_decide_as_real_packings_do(algorithm, monkeypatch):
    monkeypatch.setenv("EVENBATCH_COMPILE", "always")
    warnings.simplefilter("ignore")
    seeds = range(algorithm * CASES_PER_TEST, (algorithm + 1) * CASES_PER_TEST)
    cases = [random_case(seed, (12, 30, 60, 120)) for seed in seeds]
    cases = [case for case in cases if makes_trials(case["options"])]
    with_trials = [outcome(case, algorithm) for case in cases]
    assert len(cases) > 40

    never = property(lambda self: False, lambda self, value: None)
    monkeypatch.setattr(Bounds, "is_trial", never, raising=False)
    assert [outcome(case, algorithm) for case in cases] == with_trials
