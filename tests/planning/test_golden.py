"""Compiled and interpreted kernels give the same recorded plans."""

import hashlib
import json
import os
import random
from pathlib import Path

import launch
import numpy as np
import pytest
from oracle import all_batches

from evenbatch import Chunks, Plan
from evenbatch.planning.base import _compiler, _machine_code

HERE = Path(__file__)
GOLDEN = HERE.parent.parent / "golden" / "plans.json"


def spread(count, top):
    """Skewed sizes from integer arithmetic alone."""
    noise = (np.arange(count, dtype=np.int64) * 2654435761 >> 7) % 1000
    return 1 + noise**3 * top // 1000**3


SIZES = spread(1500, 200)
CASES = {
    "cap": (SIZES, {"max_total": 512}),
    "tight": (SIZES + 100, {"max_total": 384}),
    "floor": (SIZES, {"max_total": 512, "min_total": 480, "cost": lambda n: n**2}),
    "two caps": ({"a": SIZES, "b": SIZES[::-1]}, {"max_total": {"a": 512, "b": 520}}),
    "padded cap": (spread(1500, 9000), {"max_total": 60_000, "min_total": 45_000, "padded": True}),
    "count": (SIZES, {"batch_size": 4, "window": 8, "accumulation_steps": 2}),
    "global": (SIZES, {"global_batch_size": 50, "cost": SIZES / 7}),
    "padded global": (spread(1500, 9000), {"global_batch_size": 50, "padded": True}),
    "chunks": (SIZES, {"max_total": 512, "chunks": Chunks(200, 2, 2)}),
    "padded chunks": (SIZES, {"batch_size": 8, "padded": True, "chunks": Chunks(200)}),
    "mixture": (
        SIZES,
        {"max_total": 512, "sources": [1400, 100], "weights": [2, 1], "num_samples": 400},
    ),
    "tiled": (spread(400_000, 60), {"max_total": 1024}),
    "merged": (np.arange(1 << 20) % 50_000 + 50_000, {"max_total": 10**6}),
}
LARGE = ("tiled", "merged")


def pinned(name):
    sizes, options = CASES[name]
    plan = Plan(sizes, num_replicas=3, seed=7, algorithm=1, **options)
    digest = hashlib.sha256()
    for epoch in (0, 5):
        batches = all_batches(plan, 3, epoch) if name not in LARGE else [next(plan.batches(epoch))]
        digest.update(repr([batch.tolist() for batch in batches]).encode())
    return [plan.num_steps, plan.fingerprint, digest.hexdigest()[:16]]


@pytest.mark.parametrize("compile_", ["always", "never"])
@pytest.mark.parametrize("name", CASES)
def test_golden_plan(name, compile_, monkeypatch):
    monkeypatch.setenv("EVENBATCH_COMPILE", compile_)
    assert pinned(name) == json.loads(GOLDEN.read_text())[name]
    assert not (_machine_code.is_usable(pinned) and _compiler.dispatcher.cache_info().currsize)


def test_an_unknown_numba_compiles_the_ordinary_way_and_gives_the_same_plans():
    launch.python(
        "-c",
        "import json, evenbatch.planning.base._machine_code as code\n"
        "code._numba_version = lambda: '9.0.0'\n"
        "from test_golden import GOLDEN, pinned\n"
        "for name in ('floor', 'padded cap', 'count'):\n"
        "    assert pinned(name) == json.loads(GOLDEN.read_text())[name]\n"
        "from evenbatch.planning.base._compiler import dispatcher\n"
        "assert dispatcher.cache_info().currsize",
        env={
            "EVENBATCH_COMPILE": "always",
            "PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2])),
        },
    )


def test_global_random_state_is_left_alone():
    def states():
        return repr(np.random.get_state()), random.getstate()  # noqa: NPY002

    before = states()
    pinned("cap"), pinned("count")
    assert states() == before
