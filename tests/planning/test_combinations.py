"""Random combinations of all options keep every guarantee, through chains of restarts too."""

import logging

import pytest
from combinations import PADDED_PER
from properties import check_case

CASES_PER_TEST = 25


@pytest.mark.parametrize(
    "first", [*range(0, 200, CASES_PER_TEST), *range(PADDED_PER, PADDED_PER + 100, CASES_PER_TEST)]
)
def test_random_combinations(first, caplog, monkeypatch):
    monkeypatch.setenv("EVENBATCH_COMPILE", "always")
    for seed in range(first, first + CASES_PER_TEST):
        caplog.set_level(logging.INFO if seed % 2 else logging.WARNING, "evenbatch")
        print("seed", seed)
        check_case(seed)
