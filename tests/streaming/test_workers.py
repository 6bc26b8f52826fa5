"""Streams behind real loader workers, in one process."""

import itertools

import pytest
import streams
from hypothesis import given
from hypothesis import strategies as st
from streams import numbers, size
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from evenbatch import PlanError, Predictions, Stream, WeightedLoader
from evenbatch.streaming import progress_of
from evenbatch.streaming._packing import BufferPacker

ITEMS = streams.samples(400)
OPTIONS = {"measure": size, "max_total": 99, "buffer": 40}


def loader_of(source, kind=DataLoader, loading=(), **options):
    given = {"batch_size": None, "collate_fn": numbers, "num_workers": 2, **dict(loading)}
    return kind(Stream(source, **OPTIONS | options), **given)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (ITEMS, {}),
        (streams.Shuffled(ITEMS), {}),
        (streams.SplitsItself(ITEMS), {}),
        (streams.SplitsItself(ITEMS), {"splits_workers": True}),
        (ITEMS[:1], {}),
        (ITEMS[:90], {"buffer": 16}),
    ],
)
def test_workers_neither_repeat_nor_drop(source, options):
    plain = list(loader_of(source, **options))
    assert sorted(itertools.chain(*plain)) == sorted(numbers(source))
    assert [batch for batch, _ in WeightedLoader(loader_of(source, **options))] == plain


@given(st.integers(0, 150), st.integers(1, 9), st.integers(1, 40), st.integers(0, 9), st.booleans())
def test_any_number_of_readers_share_a_source_and_go_on(count, workers, buffer, stop, has_state):
    def batches(worker, mark=None):
        source = streams.Stateful(ITEMS[:count]) if has_state else ITEMS[:count]
        recipe = progress_of(Stream(source, **OPTIONS | {"buffer": buffer})).checked_recipe()
        items = BufferPacker(recipe, worker, workers).items(mark)
        return [item for item in items if isinstance(item, tuple)]

    for worker in range(workers):
        whole = batches(worker)
        assert sorted(s for batch, *_ in whole for s in batch) == ITEMS[worker:count:workers]
        if stop < len(whole):
            _, turns, number = whole[stop]
            rest = batches(worker, (turns.start, turns.first + number + 1))
            assert [item[0] for item in rest] == [item[0] for item in whole[stop + 1 :]]


def test_workers_that_see_different_orders_are_refused():
    with pytest.raises(PlanError, match="different samples"):
        list(WeightedLoader(loader_of(streams.Shuffled(ITEMS, seeded=False))))
    with pytest.raises(PlanError, match="cannot share one iterator"):
        list(loader_of(iter(ITEMS)))
    with pytest.raises(PlanError, match="batch_size=None"):
        WeightedLoader(loader_of(ITEMS, loading={"batch_size": 2}))


def test_a_restart_at_any_step():
    def fresh(workers=2):
        source = streams.Stateful(ITEMS[:200])
        return WeightedLoader(
            loader_of(source, loading={"num_workers": workers}, accumulation_steps=2)
        )

    whole, states = [], []
    for pair in (loader := fresh()):
        whole.append(pair), states.append(loader.state_dict())
    for done, state in enumerate([*states, loader.state_dict()], 1):
        (again := fresh()).load_state_dict(state)
        assert list(again) == whole[done:]
    (again := fresh(workers=1)).load_state_dict(states[3])
    with pytest.raises(PlanError, match="num_workers=2"):
        list(again)


def test_spawned_and_persistent_workers_move_on_to_the_next_epoch():
    how = {"multiprocessing_context": "spawn", "persistent_workers": True, "num_workers": 1}
    loader, alone = loader_of(ITEMS, loading=how), Stream(ITEMS, **OPTIONS)
    for epoch in range(2):
        alone.set_epoch(epoch)
        assert list(loader) == [*map(numbers, alone)]


def test_torchdatas_loader_stores_the_position_too():
    first, second = (loader_of(streams.Stateful(ITEMS), StatefulDataLoader) for _ in range(2))
    batches = iter(first)
    assert len(list(itertools.islice(batches, 25))) == 25
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches) != []


def test_the_state_of_a_stream_that_workers_served_is_refused():
    loader = loader_of(ITEMS)
    loader.dataset.load_state_dict(start := loader.dataset.state_dict())
    next(iter(loader))
    with pytest.raises(PlanError, match="WeightedLoader"):
        loader.dataset.state_dict()
    loader.dataset.load_state_dict(start)
    assert loader.dataset.state_dict() == start


@pytest.mark.parametrize("workers", [0, 2])
def test_a_look_after_loading_a_state_moves_nothing(workers):
    def fresh():
        stream = Stream(ITEMS, measure=size, max_total=99, buffer=50)
        return WeightedLoader(DataLoader(stream, None, collate_fn=numbers, num_workers=workers))

    batches = iter(first := fresh())
    list(itertools.islice(batches, 7))
    (second := fresh()).load_state_dict(first.state_dict())
    next(iter(second)), list(itertools.islice(second, 3)), second.set_epoch(0)
    assert [batch for batch, _ in second] == [batch for batch, _ in batches] != []
    second.set_epoch(0)
    assert sum(len(batch) for batch, _ in second) == len(ITEMS)


def test_outputs_are_matched_to_inputs():
    predictions = Predictions()
    for rank in range(3):
        loader = loader_of(ITEMS, sharded=False, num_replicas=3, rank=rank, buffer=100)
        for batch, info in WeightedLoader(loader):
            predictions.add(info, [-number for number in batch])
    assert predictions.gather() == [-number for number in numbers(ITEMS)]
