import copy
import dataclasses
import json
import os
import random
import warnings
from unittest import mock

import graph_network
import launch
import numpy as np
import pytest
import torch
import transformer
from contract.meter import Meter
from oracle import all_batches, heavy_tailed
from torch.profiler import profile

from evenbatch import Calibration, DistributedBatchSampler, Plan, PlanError, calibrate
from evenbatch.calibration import _meter


def trainer(model, loss):
    optimiser = torch.optim.Adam(model.parameters())

    def step(batch):
        optimiser.zero_grad()
        loss(model, batch).backward()
        optimiser.step()

    return step, [model, optimiser]


def graphs():
    dataset = graph_network.as_graphs(graph_network.load_structures(None)[::2])
    sizes = {"atoms": [len(g.numbers) for g in dataset], "edges": [len(g.senders) for g in dataset]}
    step, state = trainer(
        graph_network.GraphNetwork(), lambda m, b: sum(e.mean() for e in graph_network.errors(m, b))
    )
    return step, dataset, graph_network.collate, 3_000_000, {"state": state, "sizes": sizes}


def events():
    dataset = [torch.randn(n, transformer.FEATURES) for n in heavy_tailed(300, top=150)]
    step, state = trainer(transformer.Transformer(), lambda m, b: m(*b).square().mean())
    options = {"state": state, "sizes": [*map(len, dataset)], "padded": True}
    return step, dataset, transformer.pad, 4_000_000, options


def peak_of(action):
    """From the running total in the profiler's own trace, not from the meter under test."""
    with profile(profile_memory=True) as profiler:
        action()
    nodes, totals = list(profiler.profiler.kineto_results.experimental_event_tree()), []
    while nodes:
        nodes += (node := nodes.pop()).children
        if hasattr(fields := node.extra_fields, "total_allocated"):
            totals.append((node.start_time_ns, fields.total_allocated, fields.alloc_size))
    _, first, size = min(totals)
    return max(total for _, total, _ in totals) - (first - size)


@pytest.mark.parametrize("problem", [graphs, events])
def test_no_batch_passes_the_limit_and_the_heaviest_comes_close(problem):
    step, dataset, collate, limit, options = problem()
    found = calibrate(step, dataset, collate, limit, **options)
    assert 20 < found.probes < 80 and found.worst_memory_error < 0.05 and found.headroom >= 0.05
    step(collate(dataset[:1]))
    model, peaks = options["state"][0], []
    held = 3 * sum(4 * p.numel() for p in model.parameters())  # with Adam's two moments
    for batch in DistributedBatchSampler(options["sizes"], calibration=found):
        model.zero_grad()
        peaks.append(held + peak_of(lambda b=batch: step(collate([dataset[i] for i in b]))))
    assert 0.85 * limit < max(peaks) < limit


def small(fail_above=10**9):
    dataset = [torch.randn(n, 4) for n in heavy_tailed(200, top=50) + 1]
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout()
    )

    def loss(model, batch):
        random.random(), np.random.rand()  # noqa: NPY002
        result = model(batch).square().mean()
        if len(batch) > fail_above:
            torch.empty(1 << 60, dtype=torch.uint8)  # a real failure of the allocator
        return result

    step, state = trainer(model, loss)
    return step, dataset, {"state": state, "sizes": [*map(len, dataset)]}


@pytest.mark.parametrize("trained", [False, True])
def test_it_survives_running_out_of_memory_and_leaves_no_trace(trained):
    step, dataset, options = small(fail_above=300)
    if trained:
        step(dataset[0])

    def everything():
        gradients = [p.grad for p in options["state"][0].parameters()]
        states = [item.state_dict() for item in options["state"]]
        randoms = torch.get_rng_state().tolist(), np.random.get_state()[1:3], random.getstate()  # noqa: NPY002
        return repr((states, gradients, randoms))

    before = everything()
    found = calibrate(step, dataset, torch.cat, 10**7, **options)
    assert everything() == before
    assert found.out_of_memory > 0
    plan = Plan(found.sizes(options["sizes"]), max_total=found.max_total, cost=found.cost)
    assert 200 < plan.stats().heaviest["size"] <= 300


@pytest.mark.parametrize("limit", [10**6, 1000], ids=["it fits", "it is refused"])
def test_the_allocators_cache_is_emptied_once_the_probes_gradients_are_gone(limit, monkeypatch):
    step, dataset, options = small()
    model, events = options["state"][0], []

    def noted_step(batch):
        step(batch)
        events.append(10_000 + 100 * len(batch))

    allocator = mock.Mock(max_memory_allocated=lambda _: events[-1])
    allocator.empty_cache = lambda: events.append([p.grad for p in model.parameters()])
    monkeypatch.setattr(_meter, "allocator_of", lambda _: allocator)
    with pytest.raises(PlanError) if limit == 1000 else warnings.catch_warnings():
        calibrate(noted_step, dataset, torch.cat, limit, **options)
    assert events[-1] == [None] * 4


def test_frozen_weights_are_not_copied():
    step, dataset, options = small()
    with Meter() as meter:
        frozen = torch.nn.Parameter(torch.zeros(10**7), requires_grad=False)
        options["state"][0].register_parameter("frozen", frozen)

        def refused():  # after the copies and two probes
            with pytest.raises(PlanError, match="one small sample needs"):
                calibrate(step, dataset, torch.cat, 1000, **options)

        assert frozen.nbytes < meter.peak_of(refused) < 1.1 * frozen.nbytes


@pytest.mark.parametrize(
    "write", [lambda p: p.data.mul_(0.9), lambda p: p[1, 1].add_(1)], ids=["by data", "one entry"]
)
def test_frozen_weights_that_the_step_sets_are_put_back_if_listed_and_else_refused(write):
    step, dataset, options = small()
    model, optimiser = options["state"]
    model[0].average = average = copy.deepcopy(model[0]).requires_grad_(False)
    before = average.weight.clone()

    def calibrated(*state):
        def averaging(batch):
            step(batch)
            write(average.weight)

        calibrate(averaging, dataset, torch.cat, 300_000, state=state, sizes=options["sizes"])

    calibrated(model, average, optimiser)
    assert torch.equal(average.weight, before)
    with pytest.raises(PlanError, match="changed frozen weights"):
        calibrated(model, optimiser)


def test_what_cannot_be_calibrated():
    step, dataset, options = small()
    for limit, changes, message in [
        (1000, {}, "one small sample needs"),
        (10**6, {"state": []}, "state must list"),
        (10**6, {"sizes": [1]}, "one entry for each"),
        (10**6, {"headroom": 5}, "headroom must be a share"),
    ]:
        with pytest.raises(PlanError, match=message):
            calibrate(step, dataset, torch.cat, limit, **{**options, **changes})
    with pytest.raises(ZeroDivisionError):
        calibrate(lambda _: 1 / 0, dataset, torch.cat, 10**6, **options)


def test_each_format_loads(tmp_path):
    golden = launch.ROOT / "tests/golden/calibration_v1.json"
    found = Calibration.load(golden)
    assert found.predict({"atoms": [2, 3]}) == (
        1000 + 2 * 10 + 5 * 100 + 13 * 2,
        pytest.approx(0.015),
    )
    found.save(tmp_path / "again.json")
    assert Calibration.load(tmp_path / "again.json") == found
    second = golden.with_name("calibration_v2.json")
    Calibration.load(second).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(second.read_text())
    for text, message in [
        (golden.read_text()[:-20], "no whole calibration"),
        (golden.read_text().replace('"version": 1', '"version": 9'), "Upgrade"),
    ]:
        (tmp_path / "bad.json").write_text(text)
        with pytest.raises(PlanError, match=message):
            Calibration.load(tmp_path / "bad.json")
    with pytest.raises(PlanError, match=r"for the sizes \['atoms'\]"):
        DistributedBatchSampler([1, 2], calibration=found)


def test_all_ranks_get_the_same(tmp_path):
    launch.torchrun("tests/ranks/calibrating.py", tmp_path)
    first, second = launch.by_rank(tmp_path)
    assert first == second and first["out_of_memory"] > 0


@pytest.mark.parametrize(
    "mode", [{"max_total": {"a": 900, "b": 700}}, {"batch_size": 5, "cost": "a", "padded": True}]
)
def test_heaviest_batches(mode):
    sizes = {"a": heavy_tailed(900), "b": heavy_tailed(900, 1), "samples": np.ones(900)}
    plan = Plan({"a": sizes["a"], "b": sizes["b"]}, num_replicas=3, **mode)
    total = (lambda s: len(s) * s.max()) if mode.get("padded") else np.sum
    for name, batch in plan.heaviest_batches(2).items():
        assert total(sizes[name][batch]) == max(
            total(sizes[name][b]) for b in all_batches(plan, 3, 2)
        )


def wide_model():
    """Its gradients take a tenth of the limit."""
    dataset = [torch.randn(n, 256) for n in heavy_tailed(200, top=50)]
    model = torch.nn.Sequential(
        torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256)
    )
    return dataset, model, [*map(len, dataset)], 5_000_000


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_stays_under_the_limit(set_to_none):
    dataset, model, sizes, limit = wide_model()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        optimiser.zero_grad(set_to_none)
        model(batch).square().mean().backward()
        optimiser.step()

    found = calibrate(step, dataset, torch.cat, limit, state=[model, optimiser], sizes=sizes)
    sampler = DistributedBatchSampler(sizes, calibration=found, accumulation_steps=1 + set_to_none)
    step(dataset[0])  # which leaves gradients, as a step's first batch does
    held = 2 * sum(4 * p.numel() for p in model.parameters())
    batches = (torch.cat([dataset[i].clone() for i in batch]) for batch in sampler)
    peak = max(b.nbytes + peak_of(lambda b=b: model(b).square().mean().backward()) for b in batches)
    assert 0.7 * limit < held + peak < limit


def test_ranks_that_are_known_late_leave_room_for_buckets(monkeypatch):
    found = Calibration.load(launch.ROOT / "tests/golden/calibration_v2.json")
    sampler = DistributedBatchSampler({"atoms": [2] * 50_000}, calibration=found)
    alone = sampler.plan.stats().heaviest["memory"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert sampler.plan.stats().heaviest["memory"] <= found.cap - found.gradients < alone


def test_a_bad_time_fit_gives_way_to_the_sizes():
    found = Calibration.load(launch.ROOT / "tests/golden/calibration_v2.json")
    constant = dict.fromkeys(found.seconds, 0.0) | {"batch": 1.0}
    bad, sizes = dataclasses.replace(found, seconds=constant, time_error=0.76), {"atoms": [2, 9]}
    with pytest.warns(UserWarning, match="off by 76%"):
        DistributedBatchSampler(sizes, calibration=bad)
    assert bad.cost(sizes).tolist() == bad.sizes(sizes)["memory"].tolist()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        DistributedBatchSampler(sizes, calibration=bad, cost="atoms")


def test_it_shows_progress_and_not_the_profiler():
    code = "import test_calibration as t; s, d, o = t.small()\n"
    code += "import sys; sys.stderr.isatty = lambda: True\n"
    code += "t.calibrate(s, d, t.torch.cat, 10**6, **o)"
    path = os.pathsep.join(str(launch.ROOT / name) for name in ("tests", "examples", "benchmarks"))
    lines = launch.python("-W", "ignore", "-c", code, env={"PYTHONPATH": path}).stderr.splitlines()
    assert lines and all("evenbatch: calibrating" in line for line in filter(None, lines))


def test_a_fixed_count_under_a_calibration_leaves_room_for_waiting_gradients():
    found = Calibration.load(launch.ROOT / "tests/golden/calibration_v2.json")
    sizes = {name: np.ones(40, int) for name in found.names}
    sampler = DistributedBatchSampler(sizes, calibration=found, global_batch_size=8)
    caps = sampler.state_dict()["legs"][0]["options"]["max_total"]
    assert caps == found.max_total_for(1, 2) != found.max_total_for(1)
    with pytest.raises(PlanError, match="Remove calibration"):
        DistributedBatchSampler(sizes, calibration=found, shapes=1)


def test_a_limit_with_a_unit_and_a_calibration_by_its_path(tmp_path):
    step, dataset, collate, _, options = events()
    found = calibrate(step, dataset, collate, "4MB", **options)
    assert found.memory_limit == 4_000_000
    found.save(tmp_path / "fit.json")
    by_path, by_value = (
        DistributedBatchSampler(options["sizes"], calibration=given, cost="size")
        for given in (tmp_path / "fit.json", found)
    )
    assert list(by_path) == list(by_value)
