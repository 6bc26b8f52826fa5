"""Each algorithm serves what was recorded of it."""

import sys

import corpus
import numpy as np
import pytest

from evenbatch import PlanError
from evenbatch.planning.base import _tuning

ENTRIES = corpus.entries()
SMALL = [entry for entry in ENTRIES if not corpus.is_large(entry)]
MEDIUM = [entry for entry in ENTRIES if entry["name"].startswith(("chunks, ", "counted blocks"))]


def patch_planner(monkeypatch, name, value):
    for module in [m for key, m in sys.modules.items() if key.startswith("evenbatch.planning")]:
        if hasattr(module, name):
            monkeypatch.setattr(module, name, value)


@pytest.fixture(autouse=True)
def _compiled(monkeypatch):
    monkeypatch.setenv("EVENBATCH_COMPILE", "always")


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["name"])
def test_recorded_case(entry):
    corpus.check(entry)


@pytest.mark.parametrize("entry", corpus.entries(refused=True), ids=lambda entry: entry["name"])
def test_a_last_step_that_can_need_a_filler_is_refused_under_error(entry):
    with pytest.raises(PlanError, match="too few samples"):
        corpus.check(entry)


@pytest.mark.slow
def test_tuning_constants_decide_nothing(monkeypatch):
    for name, value in vars(_tuning).copy().items():
        if name.isupper():
            patch_planner(monkeypatch, name, max(value // 300, 3))
    for entry in [*MEDIUM, *SMALL[::4]]:
        corpus.check(entry)


def test_threads_decide_nothing(monkeypatch):
    for name, value in {"THREADED_SAMPLES": 0, "BLOCK": 50, "cores": lambda: 3}.items():
        patch_planner(monkeypatch, name, value)
    for entry in SMALL[1::6]:
        corpus.check(entry)


def test_numpy_that_counts_in_int32_gives_the_same_batches(monkeypatch):
    """As NumPy 1 does on Windows."""

    def narrowed(function, dtype_at):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            chosen = "dtype" in options or len(arguments) > dtype_at
            of_python = not any(hasattr(argument, "dtype") for argument in arguments)
            small = result.dtype == np.int64 and abs(result).max(initial=0) < 1 << 31
            ours = sys._getframe(1).f_globals["__name__"].startswith("evenbatch")
            return (
                result.astype(np.int32) if ours and small and of_python and not chosen else result
            )

        return call

    monkeypatch.setenv("EVENBATCH_COMPILE", "never")
    monkeypatch.setattr(np, "arange", narrowed(np.arange, 3))
    monkeypatch.setattr(np, "full", narrowed(np.full, 2))
    for entry in SMALL:
        if entry["name"].startswith(("huge", "two lengths", "cost")):
            corpus.check(entry)
