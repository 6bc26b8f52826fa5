"""Large inputs are worked through in blocks. Tiny blocks put every seam to the test."""

import gc
import sys
import weakref

import numpy as np
import pytest
from oracle import all_batches, heavy_tailed, quiet_plan, served

from evenbatch import Chunks, Plan
from evenbatch.planning import view_of
from evenbatch.planning.base import _pinned

SIZES = heavy_tailed(1203)
DRAWN = {"max_total": 512, "num_samples": 1500}


def shrink_blocks(monkeypatch, size):
    modules = [m for name, m in sys.modules.items() if name.startswith("evenbatch.planning")]
    for module in modules:
        if hasattr(module, "BLOCK"):
            monkeypatch.setattr(module, "BLOCK", size)


@pytest.mark.parametrize("block", [7, 300])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"a": SIZES, "b": SIZES[::-1] * 300}, {"max_total": {"a": 512, "b": 150_000}}),
        (SIZES, {"max_total": 100, "oversize": "skip", "chunks": Chunks(200, 2, 2)}),
        (SIZES, {"batch_size": 8, "remainder": "drop", "chunks": Chunks([500, 0, 3, 700])}),
        (SIZES, {**DRAWN, "max_total": 100, "oversize": "skip"}),
        (SIZES, {**DRAWN, "weights": np.arange(1203) % 500}),
        (SIZES, {**DRAWN, "sources": [900, 3, 300], "weights": [3, 0, 2]}),
        (SIZES, {**DRAWN, "sources": [900, 3, 300], "one_source_per_batch": True}),
    ],
)
def test_the_block_size_does_not_change_a_plan(sizes, options, block, monkeypatch):
    def epochs():
        plan = quiet_plan(sizes, num_replicas=3, **options)
        return [[batch.tolist() for batch in all_batches(plan, 3, epoch)] for epoch in (0, 3)]

    whole = epochs()
    shrink_blocks(monkeypatch, block)
    assert epochs() == whole


@pytest.mark.parametrize("chunks", [Chunks(150), Chunks(100, 2, 2)])
def test_pools_are_sorted_alike_in_any_blocks(chunks, monkeypatch):
    options = {"batch_size": 8, "padded": True, "num_replicas": 3, "chunks": chunks}
    whole = quiet_plan(SIZES, **options).stats()
    monkeypatch.setattr(_pinned, "SORTED_POOL_SAMPLES", 200)
    plan = quiet_plan(SIZES, **options)
    served(plan, SIZES, options)
    assert plan.stats().padding == pytest.approx(whole.padding, abs=0.005)


@pytest.mark.parametrize("cap", [{}, {"max_total": 40}])
def test_an_epoch_is_freed_without_the_garbage_collector(cap):
    """A long training loop may never run a full collection."""
    view = view_of(Plan(np.arange(1, 21), global_batch_size=4, **cap))
    list(view.lists(1, 0))
    earlier = weakref.ref(view.epoch(1))
    gc.disable()
    try:
        view.epoch(2)
        assert earlier() is None
    finally:
        gc.enable()
