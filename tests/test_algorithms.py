"""Algorithms side by side, the witness of a state, and restarts that once lost samples."""

import json
import logging
import pickle
import re
import warnings

import launch
import numpy as np
import pytest
from cases import column, job
from oracle import all_batches, heavy_tailed
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from evenbatch import Chunks, DistributedBatchSampler, Plan, PlanError, WeightedLoader
from evenbatch.integrations import fairchem, graphnet, metatrain
from evenbatch.planning.base import _pinned

pytestmark = pytest.mark.filterwarnings("ignore:.*fillers", "ignore:This pass repeats")

SIZES = heavy_tailed(700, top=60)
DIFFERING = {"max_total": 100, "chunks": Chunks(5), "num_replicas": 2}
TWO = {"audio": heavy_tailed(4000, 1, 3000), "text": heavy_tailed(4000, 2, 300)}


def real(samplers, steps=None):
    passes = [list(zip(s.loss_weights(), s, strict=True))[:steps] for s in samplers]
    return [index for mine in passes for weight, batch in mine if weight for index in batch]


def as_lists(plan, epoch, ranks=2):
    return [batch.tolist() for batch in all_batches(plan, ranks, epoch)]


def test_the_default_is_the_newest_and_the_drop_ins_keep_the_first():
    assert Plan(SIZES, max_total=100).algorithm == 2
    ranks = {"num_replicas": 1, "rank": 0, "seed": 0}
    for named, expected in [({}, 1), ({"algorithm": 2}, 2)]:
        inner = graphnet.RandomChunkSampler(SIZES, **named)
        samplers = [
            fairchem.MaxAtomDistributedBatchSampler(SIZES, 100, **ranks, **named),
            fairchem.BalancedBatchSampler(SIZES, batch_size=4, **ranks, **named),
            metatrain.MaxAtomBatchSampler(SIZES, 100, **named),
            inner._indices(),
        ]
        assert {sampler.plan.algorithm for sampler in samplers} == {expected}
    with pytest.raises(PlanError, match="algorithm=4 is unknown"):
        Plan(SIZES, max_total=100, algorithm=4)


@pytest.mark.parametrize("through", ["sampler", "weighted", "torchdata"])
def test_a_state_brings_its_algorithm_for_later_epochs_too(through):
    def make(**named):
        sampler = DistributedBatchSampler(SIZES, rank=1, **DIFFERING, **named)
        kind = StatefulDataLoader if through == "torchdata" else DataLoader
        loader = kind(range(700), batch_sampler=sampler, collate_fn=list)
        return sampler, {"sampler": sampler, "weighted": WeightedLoader(loader)}.get(
            through, loader
        )

    (old_sampler, old), (new_sampler, new) = make(algorithm=1), make()
    assert list(old_sampler) != list(new_sampler)
    old_sampler.set_epoch(1)
    batches = iter(old)
    next(batches), next(batches)
    new.load_state_dict(old.state_dict())
    assert list(new) == list(batches)
    old_sampler.set_epoch(2), new_sampler.set_epoch(2)
    assert list(new) == list(old)
    assert (new_sampler.plan.algorithm, len(new)) == (1, len(old))


def test_naming_a_newer_algorithm_finishes_the_epoch_with_the_unseen():
    old = job(SIZES, {**DIFFERING, "algorithm": 1})
    new = job(SIZES, {**DIFFERING, "algorithm": 2}, old[0].state_dict(20))
    state, plan = new[0].state_dict(30), Plan(SIZES, **DIFFERING)
    assert sorted(real(old, 20) + real(new)) == list(range(700))
    assert len(new[0]) == plan.num_steps
    again = job(SIZES, DIFFERING, state)
    assert sorted(
        real(old, 20)
        + real(job(SIZES, {**DIFFERING, "algorithm": 2}, old[0].state_dict(20)), 10)
        + real(again)
    ) == list(range(700))
    again[0].set_epoch(1)
    assert list(again[0]) == [batch.tolist() for batch in plan.batches(1)]


def test_naming_a_newer_algorithm_keeps_the_steps_where_they_are_the_same():
    (old,) = job(SIZES, {"max_total": 100, "algorithm": 1})
    (new,) = job(SIZES, {"max_total": 100, "algorithm": 2}, old.state_dict(20))
    assert list(new) == list(old)[20:]


def test_a_saved_plan_brings_its_algorithm_unless_one_is_named(tmp_path):
    old = Plan(SIZES, algorithm=1, **DIFFERING)
    old.save(tmp_path / "a.plan")
    for named, expected in [({}, old), ({"algorithm": 2}, Plan(SIZES, **DIFFERING))]:
        loaded = Plan.load(tmp_path / "a.plan")
        sampler = DistributedBatchSampler(loaded, num_replicas=2, rank=0, **named)
        assert as_lists(pickle.loads(pickle.dumps(sampler)).plan, 3) == as_lists(expected, 3)


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        (DIFFERING, True),
        ({**DIFFERING, "algorithm": 2}, False),
        ({**DIFFERING, "chunks": Chunks(200)}, False),
        ({"max_total": 100}, False),
        ({"max_total": 100, "num_samples": 300}, True),
        (
            {
                "batch_size": 1,
                "num_replicas": 4,
                "sources": [349, 351],
                "one_source_per_batch": True,
            },
            True,
        ),
    ],
)
def test_a_step_number_warns_only_where_the_algorithms_differ(options, warns):
    sampler = job(SIZES, options)[0]
    for resume in (lambda: sampler.set_epoch(1, 3), lambda: sampler.plan.batches(1, 0, 3)):
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            sampler.set_epoch(1, 0)
            resume()
            list(sampler)
        assert ["algorithm=1" in str(warning.message) for warning in heard] == [True] * warns


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize(
    ("count", "options", "constant"),
    [
        (
            150_000,
            {"batch_size": 32, "padded": True, "chunks": Chunks(5000)},
            "SORTED_POOL_SAMPLES",
        ),
        (600_000, {"max_total": 90_000}, "TILE_BATCHES"),
        (3000, {"max_total": 20_000, "padded": True}, "EXTRA_PADDING"),
    ],
)
def test_a_release_that_plans_otherwise_refuses_the_state(
    count, options, constant, restarts, monkeypatch
):
    sizes = column({"kind": "heavy", "count": count, "top": 4000})
    state = job(sizes, options)[0].state_dict(3)
    if restarts:
        options = {**options, "num_replicas": 2}
        state = job(sizes, options, state)[0].state_dict(5)
    value = getattr(_pinned, constant)
    monkeypatch.setattr(_pinned, constant, type(value)(value / 2))
    with pytest.raises(PlanError, match="plans other batches"):
        job(sizes, options, state)


@pytest.mark.parametrize("algorithm", [1, 2])
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        ([4, 2], {}),
        ([3, 7], {"drop_last": True}),
        ([4, 2, 3], {"sources": [3000, 1000], "weights": [1, 1]}),
        ([4, 2, 4, 3], {}),
    ],
)
def test_the_log_level_decides_nothing(ranks, options, algorithm, caplog):
    options = {**options, "batch_size": 8, "padded": True, "cost": "audio", "algorithm": algorithm}
    runs = []
    for level in (logging.INFO, logging.ERROR):
        caplog.set_level(level, "evenbatch")
        state, seen = None, []
        for count in ranks:
            samplers = job(TWO, {**options, "num_replicas": count}, state)
            state, left_out = (
                samplers[0].state_dict(samplers[0].start_step + 20),
                samplers[0].left_out(),
            )
            seen += real(samplers, 20 if len(seen) < 160 * sum(ranks[:-1]) else None)
        runs.append(seen)
    plan = Plan(TWO, num_replicas=ranks[0], **options)
    everything = [*np.concatenate(all_batches(plan, ranks[0])), *plan.left_out()]
    assert runs[0] == runs[1]
    assert sorted([*seen, *left_out]) == sorted(everything)


def test_a_rest_that_makes_no_step_is_listed_as_left_out(caplog):
    options = {"max_total": 10, "min_total": 10, "drop_last": True}
    first = job([1] * 80, options)
    second = job([1] * 80, {**options, "num_replicas": 4}, first[0].state_dict(6))
    assert real(second) == []
    assert sorted([*real(first, 6), *second[3].left_out()]) == list(range(80))
    assert "leaves out 20 of 80 samples" in caplog.text
    second[0].set_epoch(1)
    assert len(list(second[0])) == 2 and not len(second[0].left_out())


def test_a_rest_keeps_its_old_batches_where_no_packing_is_found(monkeypatch):
    options = {"max_total": 100, "min_total": 90}
    first = job(SIZES, options)
    sampler, state = job(SIZES, {**options, "num_replicas": 3}), first[0].state_dict(6)

    def refuse(_):
        raise PlanError("not found")

    monkeypatch.setattr("evenbatch.planning._rest.part_schedule", refuse)
    for each in sampler:
        each.load_state_dict(state)
    assert sorted(real(first, 6) + real(sampler)) == list(range(700))


def test_uneven_ranks_save_the_same_state():
    samplers = job([10] * 3, {"max_total": 10, "remainder": "uneven", "num_replicas": 2})
    loaders = [WeightedLoader(DataLoader(range(3), batch_sampler=sampler)) for sampler in samplers]
    passes = [iter(loader) for loader in loaders]
    for step in (1, 2):
        for batches in passes:
            next(batches, None)
        states = [each.state_dict() for each in (*samplers, *loaders)]
        assert states == [samplers[1].state_dict(step)] * 4
        assert states[0]["legs"][0]["steps"] == step


@pytest.mark.parametrize("resumed", [False, True])
def test_an_unused_iterator_leaves_the_state_alone(resumed):
    state = job(SIZES, {"max_total": 80})[0].state_dict(4) if resumed else None
    (sampler,) = job(SIZES, {"max_total": 100}, state)
    loader = WeightedLoader(DataLoader(range(700), batch_sampler=sampler))
    batches = iter(loader)
    next(batches), next(batches)
    before = sampler.state_dict()
    iter(sampler)
    assert sampler.state_dict() == loader.state_dict() == before
    assert sampler.state_dict(sampler.start_step + 2) == before
    assert list(job(SIZES, {"max_total": 100}, before)[0]) == [info.indices for _, info in batches]


@pytest.mark.parametrize("file", ["pickles_c00ea34.pkl", "pickles_v1.pkl"])
def test_pickles_of_the_first_release_open(file):
    stored = pickle.loads((launch.ROOT / "tests/golden" / file).read_bytes())
    for name, (thing, batches, fingerprint) in stored.items():
        plan = getattr(thing, "plan", thing)
        served = [batch.tolist() for batch in plan.batches(2)] if thing is plan else list(thing)
        assert (served, plan.fingerprint, plan.algorithm) == (batches, fingerprint, 1), name


def test_a_pickle_names_no_private_module_and_goes_on_with_the_same_batches():
    sampler = job(SIZES, {"max_total": 100, "cost": lambda n: n**2})[0]
    sampler.load_state_dict(sampler.state_dict(3))
    stored = pickle.dumps(sampler)
    assert not re.search(rb"evenbatch[\w.]*\._", stored)
    assert list(pickle.loads(stored)) == list(sampler)


def test_a_state_is_json_with_a_witness():
    state = job(SIZES, {"max_total": 100})[0].state_dict(2)
    assert json.loads(json.dumps(state)) == state
    assert (state["version"], len(state["legs"][0]["witness"])) == (3, 8)
