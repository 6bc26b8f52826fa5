import copy
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import heavy_tailed, in_bounds
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from evenbatch import (
    Chunks,
    DistributedBatchSampler,
    PlanError,
    Predictions,
    Stream,
    WeightedLoader,
)
from evenbatch.planning import view_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fillers", "ignore:The steps stay the same")

SIZES = heavy_tailed(90, top=60)
MODES = [
    {"max_total": 100},
    {"max_total": 150, "padded": True},
    {"max_total": 60, "cost": lambda n: n**2, "remainder": "uneven"},
    {"batch_size": 3, "window": 4},
    {"global_batch_size": 13, "padded": True},
    {"max_total": 100, "chunks": Chunks(20, 1, 2)},
    {"batch_size": 2, "padded": True, "chunks": Chunks([40, 0, 50])},
    {"max_total": 100, "weights": [1, 2], "sources": [70, 20], "num_samples": 60},
    {"batch_size": 2, "sources": [70, 20], "one_source_per_batch": True},
]


def job(ranks, state=None, sizes=SIZES, epoch=2, **options):
    samplers = [
        DistributedBatchSampler(sizes, num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]
    for sampler in samplers:
        if state is not None:
            sampler.load_state_dict(json.loads(json.dumps(state)))
        sampler.set_epoch(epoch)
    return samplers


def steps_of(samplers):
    """The real batches of each step that is left."""
    micro, steps = view_of(samplers[0].plan).options.accumulation_steps, {}
    for sampler in samplers:
        pairs = zip(sampler.loss_weights(), sampler, strict=True)
        for number, (weight, batch) in enumerate(pairs):
            steps.setdefault(number // micro, []).extend([batch] * bool(weight))
    return [sorted(map(sorted, step)) for step in steps.values()]


def samples_in(steps):
    return sorted(index for step in steps for batch in step for index in batch)


def saved_after(samplers, steps):
    states = [sampler.state_dict(sampler.start_step + steps) for sampler in samplers]
    assert all(state == states[0] for state in states)
    return states[0]


@settings(max_examples=80)
@given(st.sampled_from(MODES), st.lists(st.floats(0, 1), min_size=1, max_size=4), st.data())
def test_any_chain_of_resumes_equals_the_unbroken_run(mode, stops, data):
    splits = st.sampled_from([(4, 1), (2, 2), (1, 4)])
    ranks, micro = data.draw(splits)
    samplers = job(ranks, accumulation_steps=micro, **mode)
    whole, done = steps_of(samplers), 0
    for stop in stops:
        steps = round(stop * (len(whole) - done))
        state, done = saved_after(samplers, steps), done + steps
        if done or "chunks" not in mode:  # at step 0, chunks are dealt to the new ranks
            ranks, micro = data.draw(splits)
        samplers = job(ranks, state, accumulation_steps=micro, **mode)
        assert samplers[0].start_step == done
        assert steps_of(samplers) == whole[done:]


@settings(max_examples=80)
@given(
    st.sampled_from(MODES),
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(1, 2), st.integers(0, 3)),
        min_size=2,
        max_size=4,
    ),
    st.data(),
)
def test_other_options_finish_the_epoch_with_exactly_the_unseen(mode, changes, data):
    state, unseen = None, None
    for ranks, micro, scale, workers in changes:
        options = {**mode, "accumulation_steps": micro}
        options |= {
            name: mode[name] * scale for name in ("max_total", "batch_size") if name in mode
        }
        if "chunks" in mode:
            options["chunks"] = Chunks(mode["chunks"].samples_per_chunk, 1, workers)
        samplers = job(ranks, state, **options)
        left = steps_of(samplers)
        assert unseen in (None, samples_in(left))
        assert all(in_bounds(SIZES, batch, options) for step in left for batch in step)
        steps = data.draw(st.integers(0, len(left)))
        state, unseen = saved_after(samplers, steps), samples_in(left[steps:])
    for sampler in samplers:
        sampler.set_epoch(3)
    assert steps_of(samplers) == steps_of(job(ranks, epoch=3, **options))


def test_one_step_on_two_ranks_then_three():
    first = job(2, sizes=[6] * 8, max_total=10)
    seen = samples_in(steps_of(first)[:1])
    second = job(3, saved_after(first, 1), [6] * 8, max_total=10)
    assert [
        len(step) for step in steps_of(job(3, saved_after(first, 1), [6] * 8, max_total=10))
    ] == [3, 3]
    assert sorted(seen + samples_in(steps_of(second))) == list(range(8))


def test_the_rest_is_packed_and_balanced():
    sizes = heavy_tailed(20_000)
    state = saved_after(job(8, sizes=sizes, max_total=512), 50)
    left = steps_of(job(3, state, sizes, max_total=700))
    totals = np.array([[sizes[batch].sum() for batch in step] for step in left])
    assert len(left) == -(-totals.sum() // 2100)
    assert totals.mean() / totals.max(axis=1).mean() > 0.99


def test_a_state_loaded_before_the_ranks_are_known(monkeypatch):
    samplers = job(2, max_total=100)
    state, expected = saved_after(samplers, 3), list(samplers[1])[3:]
    early = DistributedBatchSampler(SIZES, max_total=100)
    early.load_state_dict(state)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert list(early) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(version=9), "format 9.*Upgrade"),
        (lambda state: state.update(epoch=5), "damaged"),
        (lambda state: state.pop("legs"), "damaged"),
        (lambda state: state["legs"][0].update(steps=object()), "damaged"),
        (lambda state: state.clear(), "not a sampler's state"),
        ({"sizes": SIZES[::-1]}, "other data.*sizes"),
        ({"cost": lambda n: n**2}, "cost is not the same"),
        ({"chunks": Chunks(9)}, "chunks"),
        ({"seed": 1}, "seed=1, not 0"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    state = saved_after(job(1, max_total=100, **({} if callable(change) else change)), 1)
    if callable(change):
        change(state)
    (sampler,), before = job(1, max_total=100), repr(state)
    sampler.set_epoch(4, 2)
    untouched = copy.deepcopy(sampler)
    with pytest.raises(PlanError, match=message):
        sampler.load_state_dict(state)
    assert repr(state) == before
    assert list(sampler) == list(untouched)


def test_loading_leaves_its_argument_alone():
    state = saved_after(job(2, max_total=100), 1)
    before = copy.deepcopy(state)
    job(3, max_total=100)[0].load_state_dict(state)
    assert state == before and len(json.dumps(state)) < 800


def new_loader(kind, workers, **options):
    sampler = DistributedBatchSampler(SIZES[:30], **{"max_total": 100, **options})
    return kind(range(30), batch_sampler=sampler, collate_fn=list, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["torchdata", "weighted"])
@pytest.mark.parametrize("then", [2, 3])
def test_loaders_save_the_batch_that_was_trained_on(kind, workers, then):
    def make():
        if kind == "torchdata":
            return new_loader(StatefulDataLoader, workers)
        return WeightedLoader(new_loader(DataLoader, workers))

    loader = make()
    loader.batch_sampler.set_epoch(2)
    batches, whole, states = iter(loader), [], []
    states.append(loader.state_dict())
    for batch in batches:
        whole.append(batch)
        states.append(loader.state_dict())
    states.append(loader.state_dict())
    loader.batch_sampler.set_epoch(3)
    following = list(loader)
    for done in [0, 1, len(whole), len(whole) + 1][2 * (then == 3) :]:
        loader = make()
        loader.load_state_dict(states[done])
        loader.batch_sampler.set_epoch(then)
        assert list(loader) == (whole[done:] if then == 2 else following)
        loader.batch_sampler.set_epoch(3)
        assert list(loader) == following


def test_prefetched_batches_are_not_skipped():
    loader = new_loader(DataLoader, 2)
    loader.batch_sampler.set_epoch(0)
    batches = iter(loader)
    next(batches)
    resumed = new_loader(DataLoader, 2)
    resumed.batch_sampler.load_state_dict(loader.batch_sampler.state_dict(steps_done=1))
    assert list(resumed) == list(batches)


def test_weights_of_several_units_come_with_their_batch():
    sizes = {"atoms": SIZES[:30], "edges": SIZES[30:60]}
    sampler = DistributedBatchSampler(sizes, max_total={"atoms": 100}, accumulation_steps=2)
    loader = WeightedLoader(DataLoader(range(30), batch_sampler=sampler, num_workers=2))
    loader.set_epoch(1, start_step=1)
    found = list(loader)
    assert [(info.step, info.ends_step) for _, info in found[:3]] == [
        (1, False),
        (1, True),
        (2, False),
    ]
    for batch, info in found:
        assert batch.tolist() == info.indices
        for unit, each in {"samples": np.ones(30), **sizes}.items():
            share = each[info.indices].sum() / each.sum()
            assert info.weights[unit] == pytest.approx(share * sampler.plan.num_steps)
    with pytest.raises(PlanError, match="in_order"):
        WeightedLoader(DataLoader(range(30), batch_sampler=sampler, in_order=False))


@pytest.mark.parametrize("remainder", ["fill", "uneven"])
@pytest.mark.parametrize("ranks", range(1, 9))
def test_predictions_and_metrics_do_not_depend_on_the_ranks(ranks, remainder):
    errors, predictions, mean = torch.tensor([0.0, 1, 0, 2, 5]), Predictions(), 0
    for sampler in job(ranks, sizes=[6] * 5, max_total=10, remainder=remainder):
        for batch, info in WeightedLoader(DataLoader(errors, batch_sampler=sampler)):
            predictions.add(info, batch)
            mean += info.weight * batch.mean() / (ranks * sampler.plan.num_steps)
    assert torch.equal(torch.stack(predictions.gather()), errors)
    assert mean == pytest.approx(1.6)


def test_a_forgotten_set_epoch_is_pointed_out():
    sampler = DistributedBatchSampler(SIZES, max_total=100)
    list(sampler)
    with pytest.warns(UserWarning, match="Call set_epoch"):
        list(sampler)


@pytest.mark.parametrize(
    ("kind", "workers"), [("plain", 0), ("plain", 1), ("torchdata", 0), ("weighted", 1)]
)
def test_a_look_leaves_a_loaded_position(kind, workers):
    def make():
        base = StatefulDataLoader if kind == "torchdata" else DataLoader
        loader = new_loader(base, workers, max_total=None, batch_size=3)
        return WeightedLoader(loader) if kind == "weighted" else loader

    first, second, whole = make(), make(), list(make())
    batches = iter(first)
    next(batches), next(batches)
    if kind == "plain":
        second.batch_sampler.load_state_dict(first.batch_sampler.state_dict(2))
    else:
        second.load_state_dict(first.state_dict())
    assert next(iter(second)) == next(iter(second)) == whole[2]
    second.batch_sampler.set_epoch(0)
    assert list(second) == whole[2:]
    assert list(second) == whole


def test_a_look_in_or_after_a_pass_leaves_its_state():
    def states(look):
        loader, found = WeightedLoader(new_loader(DataLoader, 0, shuffle=False)), []
        for batch, _ in loader:
            look(loader)
            found.append((batch, loader.state_dict()))
        look(loader)
        return found, loader.state_dict()

    assert states(lambda loader: next(iter(loader))) == states(lambda _: None)


def test_a_pass_whose_persistent_workers_were_taken_by_a_look_is_refused():
    sampler = DistributedBatchSampler(SIZES, max_total=100)
    inner = DataLoader(range(90), batch_sampler=sampler, num_workers=1, persistent_workers=True)
    loader = WeightedLoader(inner)
    with pytest.raises(PlanError, match="turn persistent_workers off"):
        for _ in loader:
            next(iter(loader))


@pytest.mark.parametrize("way", ["none", "info", "loss_weights", "named", "beside a plan"])
def test_fillers_are_not_trained_on_without_weights(way):
    options = {"remainder": "fill"} if way == "named" else {}
    sampler = DistributedBatchSampler([6] * 5, max_total=10, num_replicas=2, rank=1, **options)
    if way == "beside a plan":
        sampler = DistributedBatchSampler(sampler.plan, num_replicas=2, rank=1, remainder="fill")
    loader = DataLoader(range(5), batch_sampler=sampler)
    optimiser = torch.optim.SGD([torch.zeros(1)], 1)
    assert len(list(loader)) == 3  # a pass that does not train
    sampler.set_epoch(1)
    if way == "loss_weights":
        sampler.loss_weights()
    training = (optimiser.step() for _ in (WeightedLoader(loader) if way == "info" else loader))
    if way == "none":
        with pytest.raises(PlanError, match=r"1 filler.*WeightedLoader.*remainder='fill'"):
            list(training)
    else:
        assert len(list(training)) == 3


def weighted_loader(count=200):
    sampler = DistributedBatchSampler([1 + n % 7 for n in range(count)], max_total=20)
    return WeightedLoader(DataLoader(range(count), batch_sampler=sampler))


def test_a_loaded_position_holds_until_a_pass_has_finished_its_epoch():
    batches = iter(first := weighted_loader())
    list(itertools.islice(batches, 9))
    (second := weighted_loader()).load_state_dict(first.state_dict())
    list(itertools.islice(second, 5))
    assert [info.indices for _, info in second] == [info.indices for _, info in batches]
    assert len(list(second)) == len(second)


def test_a_state_is_refused_while_another_thread_reads_ahead():
    batches = iter(loader := weighted_loader())
    with ThreadPoolExecutor(1) as reader:
        state = reader.submit(lambda: next(batches) and loader.state_dict()).result()
        with pytest.raises(PlanError, match="Another thread reads"):
            loader.state_dict()
        reader.submit(list, batches).result()
    assert loader.state_dict() != state


def test_fillers_may_reach_a_validation_between_two_steps():
    sampler = DistributedBatchSampler([5] * 5, max_total=5, num_replicas=2, rank=0)
    optimiser, batches = torch.optim.SGD([torch.ones(1, requires_grad=True)]), iter(sampler)
    with torch.no_grad():
        next(batches)
    optimiser.step()
    next(batches), optimiser.step()
    with pytest.raises(PlanError, match="filler"):
        next(batches)


def weighted_stream():
    return WeightedLoader(Stream(range(200), measure=lambda n: 1 + n % 7, max_total=20, buffer=50))


def weighted_shards():
    def shard(number):
        return range(number, 200, 4)

    options = {"measure": lambda n: 1 + n % 7, "max_total": 20, "buffer": 50}
    return WeightedLoader(Stream(shard, shards=range(4), **options))


@pytest.mark.filterwarnings("ignore:This pass repeats")
@pytest.mark.parametrize("make", [weighted_loader, weighted_stream, weighted_shards])
@pytest.mark.parametrize("inner_batches", [1, 4, None])
def test_the_state_follows_the_outer_of_two_passes(make, inner_batches):
    expected, loader, states = [], make(), []
    for _ in (undisturbed := make()):
        expected.append(undisturbed.state_dict())
    for _, info in loader:
        states.append(loader.state_dict())
        if info.step == 5:
            list(itertools.islice(loader, inner_batches))
            if inner_batches == 1:
                assert loader.state_dict() == states[-1]
            else:
                with pytest.raises(PlanError, match="which of them trained"):
                    loader.state_dict()
    assert states == expected and loader.state_dict() == undisturbed.state_dict()


@pytest.mark.parametrize("make", [weighted_loader, weighted_stream])
def test_an_iterator_that_is_kept_from_a_look_or_an_earlier_epoch_decides_no_state(make):
    (undisturbed := make()).set_epoch(1)
    list(undisturbed)
    kept = [iter(loader := make())]
    list(itertools.islice(kept[0], 5))
    loader.set_epoch(1)
    kept.append(iter(loader)), next(kept[1])
    list(loader)
    assert loader.state_dict() == undisturbed.state_dict()


@pytest.mark.filterwarnings("ignore:This pass repeats")
def test_a_bare_streams_state_follows_the_outer_of_two_passes():
    stream, undisturbed = weighted_stream().dataset, weighted_stream().dataset
    for number, _ in enumerate(zip(stream, undisturbed, strict=True)):
        assert stream.state_dict() == undisturbed.state_dict()
        if number == 3:
            list(stream)


@pytest.mark.filterwarnings("ignore:This pass repeats")
@pytest.mark.parametrize("make", [weighted_loader, weighted_stream])
def test_the_state_of_a_finished_epoch_gives_one_empty_pass(make):
    batches = len(list(first := make()))
    (second := make()).load_state_dict(first.state_dict())
    assert list(second) == [] and second.state_dict() == first.state_dict()
    assert [len(list(second)) for _ in range(2)] == [batches, batches]


@pytest.mark.parametrize("make", [weighted_loader, weighted_stream])
def test_a_pass_does_not_go_on_after_a_rollback(make):
    batches = iter(loader := make())
    next(batches)
    state, expected = loader.state_dict(), next(batches)[1].indices
    loader.load_state_dict(state)
    with pytest.raises(PlanError, match="iterate over the loader anew"):
        next(batches)
    assert next(iter(loader))[1].indices == expected


def test_a_plain_loader_is_not_empty_for_ever_after_a_finished_epoch():
    list(first := weighted_loader())
    (plain := weighted_loader().loader).batch_sampler.load_state_dict(first.state_dict())
    with pytest.raises(PlanError, match=r"set_epoch\(1\)"):
        for _ in range(10):
            assert list(plain) == []
    plain.batch_sampler.set_epoch(1)
    assert len(list(plain)) == len(plain)
