"""Bad sizes and options are refused by name, and good ones are taken in any form."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from oracle import all_batches, heavy_tailed

from evenbatch import Plan, PlanError
from evenbatch.planning import Options
from evenbatch.planning.base import _jit

TWO = {"a": [1, 2], "b": [3, 4]}


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(_jit, "_choice", lambda: pytest.fail("a kernel ran"))


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([], "no samples"),
        ({}, "empty mapping"),
        ([1, -2, -3], r"sizes\[1\] is -2"),
        ([1, 2, float("nan")], r"sizes\[2\] is nan"),
        ([float("inf")], r"sizes\[0\] is inf"),
        ([1, 2.5], r"sizes\[1\] is 2.5.*Scale"),
        ([1, "2"], r"sizes\[1\] is '2'"),
        ([1, None], r"sizes\[1\] is None"),
        ([True, False], r"sizes\[0\] is True"),
        ([1, [2, 3]], r"sizes\[1\] is \[2, 3\]"),
        ([1, 2**70], r"sizes\[1\].*2\*\*40"),
        (np.array([1, 2**63], np.uint64), r"sizes\[1\].*2\*\*40"),
        (np.append(np.ones(100_000, int), -1), r"sizes\[100000\] is -1"),
        (np.ma.array([1, 2], mask=[0, 1]), r"sizes\[1\] is masked"),
        ([[1, 2], [3, 4]], r"shape \(2, 2\)"),
        (7, "flat array"),
        ("sizes.npy", "flat array"),
        ({"size": [1, -1]}, r"sizes\['size'\]\[1\] is -1"),
        ({"a": [1, 2], "size": [1]}, "'a' has 2, 'size' has 1"),
        ({1: [1]}, "cannot name a size"),
    ],
)
def test_bad_sizes(sizes, message):
    with pytest.raises(PlanError, match=message):
        Plan(sizes, max_total={"size": 10})


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([1], {}, "exactly one of"),
        ([1], {"max_total": 4, "batch_size": 2}, "max_total and batch_size.*max_samples"),
        ([1], {"max_total": 0}, "max_total must be at least 1"),
        ([1], {"max_total": 2.5}, "max_total must be a whole number"),
        ([1], {"batch_size": True}, "batch_size must be a whole number"),
        ([1], {"max_total": 4, "min_total": 5}, "min_total=5 is above max_total=4"),
        ([1], {"max_total": 4, "window": 2}, "window applies only"),
        ([1], {"batch_size": 4, "min_total": 2}, "min_total applies only"),
        ([1], {"batch_size": 4, "max_samples": 2}, "max_samples applies only"),
        ([1], {"batch_size": 4, "oversize": "skip"}, "oversize applies only"),
        ([1], {"batch_size": 4, "pad_to_multiple_of": 8}, "needs padded=True"),
        ([1], {"batch_size": 4, "padded": "yes"}, "padded must be True or False"),
        ([1], {"batch_size": 4, "remainder": "pad"}, "remainder must be one of"),
        ([1], {"batch_size": 4, "remainder": "fill", "drop_last": True}, "drop_last=True means"),
        ([1], {"global_batch_size": 3, "num_replicas": 4}, "Raise it to 4"),
        ([1], {"batch_size": 1, "num_replicas": 0}, "num_replicas must be at least 1"),
        ([1], {"batch_size": 1, "seed": None}, "seed must be a whole number"),
        ([1], {"batch_size": 1, "cost": [1, 2]}, "cost has 2 entries where 1"),
        ([1, 1], {"batch_size": 1, "cost": [1, -2]}, r"cost\[1\] is -2"),
        ([1], {"max_total": {"atoms": 4}}, "names 'atoms', but the sizes are one plain array"),
        (TWO, {"max_total": 4}, "which of the sizes"),
        (TWO, {"max_total": {}}, "empty mapping"),
        (TWO, {"batch_size": 1}, "say what to balance"),
        (TWO, {"batch_size": 1, "cost": "c"}, "cost='c' is not among"),
    ],
)
def test_bad_options(sizes, options, message):
    with pytest.raises(PlanError, match=message):
        Plan(sizes, **options)


@pytest.mark.parametrize(
    ("cost", "message"),
    [(lambda n: -n, "not negative"), (lambda n: n.sum(), "flat"), (float, "element by element")],
)
def test_bad_cost_functions(cost, message):
    with pytest.raises(PlanError, match=message):
        Plan([1, 2], batch_size=1, cost=cost)


def test_bad_positions_fail_at_the_call():
    plan = Plan(TWO, batch_size=1, cost="a")
    for call in (
        lambda: plan.batches(rank=1),
        lambda: plan.batches(epoch=-1),
        lambda: plan.batches(start_step=3),
        lambda: plan.loss_weights(unit="size"),
        lambda: plan.loss_weights(over="batch"),
    ):
        with pytest.raises(PlanError):
            call()
    assert list(plan.batches(start_step=2)) == []


def test_the_form_of_the_sizes_does_not_matter():
    sizes = heavy_tailed(300, top=100)
    strided = np.repeat(sizes, 2)[::2]
    forms = [sizes.tolist(), torch.tensor(sizes), strided]
    forms += [sizes.astype(dtype) for dtype in ("u1", "i1", ">i4", "u8", "f2", "f8", object)]
    plan = Plan(sizes, max_total=200)
    for other in [*(Plan(form, max_total=2e2) for form in forms), pickle.loads(pickle.dumps(plan))]:
        assert other.fingerprint == plan.fingerprint
        assert all(map(np.array_equal, all_batches(other), all_batches(plan)))


def test_the_order_of_a_mapping_does_not_matter():
    a, b = heavy_tailed(200, 0), heavy_tailed(200, 1)
    one = Plan({"a": a, "b": b}, max_total={"a": 500, "b": 450})
    other = Plan({"b": b, "a": a}, max_total={"b": 450, "a": 500})
    assert one.fingerprint == other.fingerprint
    assert all(map(np.array_equal, all_batches(one), all_batches(other)))


def test_the_fingerprint_follows_every_input():
    changes = [{}, {"seed": 1}, {"max_total": 9}, {"num_replicas": 2}, {"shuffle": False}]
    changes += [{"cost": lambda n: n**2}, {"cost": [1, 2, 1]}, {"cost": [2, 1, 1]}]
    prints = {Plan([1, 2, 3], **{"max_total": 8, **change}).fingerprint for change in changes}
    prints.add(Plan([2, 1, 3], max_total=8).fingerprint)
    assert len(prints) == len(changes) + 1


def test_a_plan_keeps_its_own_copy_of_the_sizes():
    sizes = np.arange(1, 50, dtype=np.uint16)
    plan, expected = Plan(sizes, max_total=60), Plan(sizes.copy(), max_total=60)
    sizes[:] = 1
    assert all(map(np.array_equal, all_batches(plan), all_batches(expected)))


def test_every_argument_of_a_plan_is_a_declared_option():
    arguments = set(inspect.signature(Plan).parameters)
    not_plain_data = {"sizes", "cost", "chunks", "groups", "sources", "weights"}
    options = set(Options.declared()) - {
        "in_memory",
        "loader_workers",
        "short_batches",
    }  # those of Chunks
    assert arguments - not_plain_data - {"drop_last"} == options
