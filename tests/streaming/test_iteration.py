"""Every way in which an object can be iterated gives what a plain DataLoader reads of it."""

import collections
import dataclasses
import functools
import itertools
import json
import logging

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from streams import Shelf, numbers, on_ranks, samples, size
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset

from evenbatch import Plan, PlanError, Stream, Watch, WeightedLoader, predict
from evenbatch.integrations.transformers import PackedCollator

ITEMS = samples(130)
OPTIONS = {"measure": size, "max_total": 99, "buffer": 24}


class Iterated(IterableDataset):
    def __init__(self, items=ITEMS):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Rewinding(IterableDataset):
    """Its own iterator, as litData's datasets are."""

    passes = 0

    def __iter__(self):
        self.next, self.passes = 0, self.passes + 1
        return self

    def __next__(self):
        if self.next == len(ITEMS):
            raise StopIteration
        self.next += 1
        return ITEMS[self.next - 1]


class Restarting(Rewinding):
    """It begins again by itself once it has ended."""

    def __next__(self):
        try:
            return super().__next__()
        except StopIteration:
            self.next = 0
            raise


class WithBareIterator(IterableDataset):
    def __iter__(self):
        return type("Bare", (), {"__next__": iter(ITEMS).__next__})()


class WithWrongLength(Iterated):
    def __len__(self):
        return 5


class Indexed:
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return ITEMS[index]


class Wrapping(Indexed, Dataset):
    """It never raises `IndexError`, so only its length ends it."""

    def __getitem__(self, index):
        return ITEMS[index % len(ITEMS)]


class IndexedAndIterated(Wrapping):
    def __iter__(self):
        return iter(ITEMS[:3])


class Callable(Indexed):
    def __call__(self):
        return []


KINDS = {
    "list": lambda: ITEMS,
    "deque": lambda: collections.deque(ITEMS),
    "array": lambda: np.array(ITEMS),
    "tensor": lambda: torch.tensor(ITEMS),
    "chain": lambda: ChainDataset([Iterated(ITEMS[:50]), Iterated(ITEMS[50:])]),
    "concatenation": lambda: ConcatDataset([ITEMS[:50], ITEMS[50:]]),
    **{
        kind.__name__: kind
        for kind in (Iterated, Rewinding, Restarting, WithBareIterator, WithWrongLength)
    },
    **{kind.__name__: kind for kind in (Indexed, Wrapping, IndexedAndIterated, Callable)},
}


def read_by(loader):
    batches = itertools.islice(loader, 10 * len(ITEMS))  # so that an endless one fails
    return sorted(number for batch in batches for number in numbers(batch))


def through_loader(source, workers=0):
    loader = DataLoader(Stream(source, **OPTIONS), None, collate_fn=list, num_workers=workers)
    return read_by(batch for batch, _ in WeightedLoader(loader))


WAYS = {
    "Stream": lambda make: read_by(Stream(make(), **OPTIONS)),
    "a function": lambda make: read_by(Stream(lambda: make(), **OPTIONS)),
    "workers": lambda make: through_loader(make(), workers=2),
    "a shard": lambda make: read_by(Stream(lambda _: make(), shards=[0], **OPTIONS)),
    "predict": lambda make: [*itertools.islice(predict(numbers, make(), **OPTIONS), 999)],
    "Watch": lambda make: read_by(
        Watch(torch.nn.Linear(1, 1), DataLoader(make(), 4, collate_fn=list), sizes=numbers)
    ),
}


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_samples_are_those_of_a_plain_dataloader(kind, way):
    expected = read_by(DataLoader(KINDS[kind](), 4, collate_fn=list))
    assert WAYS[way](KINDS[kind]) == expected == numbers(ITEMS)


@pytest.mark.parametrize("way", ["Stream", "a shard", "predict"])
def test_an_index_error_inside_a_dataset_is_not_its_end(way):
    class Broken(Indexed):
        def __getitem__(self, index):
            return [][0] if index == 4 else ITEMS[index]

    with pytest.raises((IndexError, PlanError), match="index out of range"):
        WAYS[way](Broken)


@pytest.mark.parametrize("way", ["Stream", "a function", "a shard", "predict"])
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: pd.DataFrame(ITEMS), "to_dict"),
        (lambda: pyarrow.table({"a": [1]}), "to_pylist"),
        (lambda: {"train": ITEMS}, "one split"),
        (type("Endless", (), {"__getitem__": lambda _, index: ITEMS[0]}), "__len__"),
    ],
)
def test_what_would_give_other_things_than_its_samples_is_refused(make, advice, way):
    with pytest.raises(PlanError, match=advice):
        WAYS[way](make)


def test_a_watch_begins_one_pass_and_can_be_asked_for_the_next_batch():
    model, loader = torch.nn.LazyLinear(1), Rewinding()
    for item in Watch(model, loader, sizes=lambda item: [size(item)]):
        model(torch.ones(size(item), 2)).sum().backward()
    assert loader.passes == 1
    watch = Watch(model, (item for item in ITEMS), sizes=lambda item: [size(item)])
    assert [next(watch), next(watch), *watch] == ITEMS


def test_a_loader_whose_own_code_would_not_run_is_refused():
    class Own(DataLoader):
        def __iter__(self):
            return map(reversed, super().__iter__())

    with pytest.raises(PlanError, match="its own __iter__"):
        WeightedLoader(Own(Stream(ITEMS, **OPTIONS), None))


def shards_on_two_ranks(open_on, shards_on, **options):
    def own(rank):
        ranks = {"shards": shards_on(rank), "num_replicas": 2, "rank": rank}
        pairs = WeightedLoader(Stream(open_on(rank), **OPTIONS | ranks | options))
        return [batch for batch, info in pairs if not info.filler]

    return [*itertools.chain(*on_ranks(2, own))]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_shards_of_datasets_that_are_shuffled_differently_are_refused(is_streamed):
    dataset = datasets.Dataset.from_dict({"size": [*range(1, 61)]})
    dataset = dataset.to_iterable_dataset(6) if is_streamed else dataset

    def run(seeds):
        return shards_on_two_ranks(
            lambda rank: functools.partial(dataset.shuffle(seed=seeds[rank]).shard, 1),
            lambda _: [0],
            measure=lambda row: row["size"],
        )

    assert sorted(row["size"] for batch in run([1, 1]) for row in batch) == [*range(1, 61)]
    with pytest.raises(PlanError, match="seed"):
        run([1, 2])


@dataclasses.dataclass
class Part:
    number: int


TABLE = datasets.Dataset.from_dict({"number": [0, 1]})


@pytest.mark.parametrize(
    "shards",
    [
        [Part(0), Part(1)],
        [TABLE.shard(2, n) for n in (0, 1)],
        [TABLE.shuffle(seed=0).shard(2, n, contiguous=False) for n in (0, 1)],
        [TABLE.to_iterable_dataset(2).shard(2, n) for n in (0, 1)],
        [pd.DataFrame({"number": [n]}) for n in (0, 1)],
        [pyarrow.table({"number": [n]}) for n in (0, 1)],
    ],
)
def test_shards_that_are_objects_are_compared_by_what_they_hold(shards):
    def run(steps):
        return shards_on_two_ranks(
            lambda _: lambda shard: ITEMS[shard is shards[1] :: 2],
            lambda rank: shards[:: steps[rank]],
        )

    assert read_by(run([1, 1])) == numbers(ITEMS)
    with pytest.raises(PlanError, match="in one order"):
        run([1, -1])


def test_a_source_that_is_used_up_is_refused():
    once = iter(ITEMS)
    stream = Stream(lambda: (item for item in once), shuffle=False, **OPTIONS)
    assert read_by(stream) == numbers(ITEMS)
    with pytest.raises(PlanError, match="anew in each pass"):
        list(stream)


def test_dropping_says_what_it_leaves_out_and_never_empties_an_epoch(caplog):
    def run(count):
        return shards_on_two_ranks(
            lambda _: lambda n: ITEMS[n::count], lambda _: range(count), drop_last=True
        )

    with caplog.at_level(logging.WARNING, "evenbatch"):
        assert len(read_by(run(3))) < len(ITEMS)
    assert "is left out" in caplog.text
    with pytest.raises(PlanError, match="shard"):
        run(1)


def stopped(shelf, batches):
    loader = WeightedLoader(Stream(shelf, shards=list(shelf.shards), **OPTIONS))
    collections.deque(itertools.islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("changed", range(6))
def test_one_open_shard_that_was_shuffled_is_noticed_under_another_cap(changed):
    shelf = Shelf([90] * 6)
    state = stopped(shelf, 25)
    shelf.shards[f"{changed}.tar"] = shelf.shards[f"{changed}.tar"][::-1]
    loader = WeightedLoader(Stream(shelf, shards=list(shelf.shards), **OPTIONS | {"max_total": 80}))
    loader.load_state_dict(state)
    with pytest.raises(PlanError):
        list(loader)


def test_the_places_in_the_shards_are_under_the_checksum():
    shelf = Shelf([30] * 20)
    state = stopped(shelf, 25)
    text = json.dumps(state["sources"])
    assert '"begun": ' in text
    state["sources"] = json.loads(text.replace('"begun": ', '"begun": 1', 1))
    with pytest.raises(PlanError, match="checksum"):
        Stream(shelf, shards=list(shelf.shards), **OPTIONS).load_state_dict(state)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Stream(lambda _: ITEMS, shards=itertools.cycle("ab"), **OPTIONS),
        lambda: Stream(lambda _: ITEMS, shards=range(10**10), **OPTIONS),
        lambda: Plan(range(10**10), max_total=9),
        lambda: Plan([1, 2], max_total=9, groups=range(10**10)),
        lambda: [
            *Stream(
                lambda _: itertools.repeat((0, 999)),
                shards=[0],
                oversize="skip",
                **OPTIONS | {"buffer": 1000},
            )
        ],
    ],
)
def test_endless_input_is_refused(call):
    with pytest.raises(PlanError):
        call()


@dataclasses.dataclass
class Output:
    parts: dict


def test_outputs_are_copied_at_any_depth_and_unknown_ones_are_refused():
    buffer = np.zeros(99)

    def run(batch):
        buffer[: len(batch)] = numbers(batch)
        return [Output({"view": buffer[n : n + 1]}) for n in range(len(batch))]

    outputs = [*predict(run, ITEMS, **OPTIONS)]
    assert [output.parts["view"][0] for output in outputs] == numbers(ITEMS)
    with pytest.raises(PlanError, match="to_dict"):
        [*predict(pd.DataFrame, ITEMS, **OPTIONS)]


def test_predict_keeps_the_rows_of_a_packed_batch():
    collate = PackedCollator(pad_to=4, rows=2)
    rows = [{"input_ids": [number] * length} for number, length in enumerate([1, 4, 1], 1)]

    def run(batch):
        assert collate(batch)["input_ids"].shape == (2, 4)
        return [sample["input_ids"][0] for sample in batch]

    options = {"measure": lambda row: len(row["input_ids"]), "max_total": 4, "rows": 2}
    assert [*predict(run, rows, **options)] == [1, 2, 3]


def test_a_function_that_sorts_its_samples_in_place_is_refused():
    def run(batch):
        batch.sort(key=lambda sample: sample[0] % 3)
        return numbers(batch)

    with pytest.raises(PlanError, match="reordered"):
        [*predict(run, ITEMS, **OPTIONS)]


@pytest.mark.parametrize(
    "run",
    [
        lambda batch: torch.nested.nested_tensor(batch, layout=torch.jagged),
        lambda batch: torch.cat(batch).to_sparse(),
    ],
)
def test_nested_and_sparse_outputs(run):
    rows = [torch.full((length, 2), float(length)) for length in (2, 4, 3)]
    outputs = predict(run, rows, measure=len, max_total=9)
    assert [output.to_dense().tolist() for output in outputs] == [row.tolist() for row in rows]


def test_a_list_that_may_be_of_heads_or_of_samples_warns():
    def run(batch):
        return [np.array([*map(len, batch)]), np.zeros(len(batch))]

    with pytest.warns(UserWarning, match="several outputs"):
        [*predict(run, ["aaaa", "bbb"] * 2, measure=len, max_total=7)]


def unseeded(make):
    return lambda *_: (make(int(n)) for n in np.random.default_rng().permutation(200))


EQUAL_SIZES = {"measure": lambda _: 4, "max_total": 20, "buffer": 24}


@dataclasses.dataclass(slots=True)
class Slotted:
    number: int


KINDS_OF_SAMPLES = {
    "slots": Slotted,
    "number": int,
    "array": lambda n: np.full(4, n),
    "tensor": lambda n: torch.full((4,), n, dtype=torch.bfloat16),
    "dict": lambda n: {"same": 1, "tokens": [n] * 4},
}


@pytest.mark.parametrize("wrap", [WeightedLoader, lambda loader: loader], ids=["weighted", "plain"])
@pytest.mark.parametrize("measure", [lambda _: 4, lambda n: 1 + n % 17], ids=["equal", "varied"])
def test_workers_that_shuffle_without_a_seed_are_refused(wrap, measure):
    stream = Stream(unseeded(int), measure=measure, max_total=20)
    with pytest.raises(PlanError, match="workers got different samples"):
        list(wrap(DataLoader(stream, batch_size=None, num_workers=2)))


def test_an_unseeded_augmentation_beside_an_id_is_no_other_sample(tmp_path, monkeypatch):
    def source():
        return ({"id": n, "noise": np.random.default_rng().random(4)} for n in range(100))

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    loader = DataLoader(Stream(source, **EQUAL_SIZES), batch_size=None, num_workers=2)
    assert sorted(sample["id"] for batch in loader for sample in batch) == list(range(100))
    assert not list(tmp_path.glob("evenbatch-*"))


@pytest.mark.parametrize("shards", [None, range(3)])
@pytest.mark.parametrize("make", KINDS_OF_SAMPLES.values(), ids=KINDS_OF_SAMPLES)
def test_a_restart_tells_samples_of_one_size_apart(make, shards):
    first, second = (
        WeightedLoader(Stream(unseeded(make), shards=shards, **EQUAL_SIZES)) for _ in range(2)
    )
    list(itertools.islice(first, 12))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    with pytest.raises(PlanError, match="cannot be resumed exactly"):
        list(second)


class GoesOn:
    """Each pass begins where the last one was left."""

    position = 0

    def __iter__(self):
        while self.position < 200:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class GoesOnAndCountsLate(GoesOn):
    def __iter__(self):
        for number in range(self.position, 200):
            yield number
            self.position = number + 1
        self.position = 0


class BeginsAnew(GoesOn):
    loaded = 0

    def __iter__(self):
        start, self.loaded = self.loaded, 0
        for number in range(start, 200):
            self.position = number + 1
            yield number

    def load_state_dict(self, state):
        self.loaded = state["position"]


@pytest.mark.parametrize("kind", [GoesOn, GoesOnAndCountsLate, BeginsAnew])
def test_a_look_takes_nothing_from_a_source_with_a_position(kind):
    stream = Stream(kind(), **EQUAL_SIZES)
    for epoch in range(2):
        stream.set_epoch(epoch)
        next(iter(stream))
        assert sorted(itertools.chain(*stream)) == list(range(200))


def test_a_break_does_not_lose_what_was_read_ahead():
    anew, going_on = Stream(BeginsAnew(), **EQUAL_SIZES), Stream(GoesOn(), **EQUAL_SIZES)
    for stream in (anew, going_on):
        list(itertools.islice(stream, 7))
        stream.set_epoch(1)
    assert sorted(itertools.chain(*anew)) == list(range(200))
    with pytest.raises(PlanError, match="Keep one iterator"):
        list(going_on)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}, lambda x: (x[:2], 0)])
def test_a_source_that_writes_over_its_samples_is_refused(wrap):
    def source():
        buffer = np.zeros(4)
        for number in range(20):
            buffer[:] = number
            yield wrap(buffer)

    with pytest.raises(PlanError, match="deepcopy"):
        list(Stream(source, **EQUAL_SIZES))
    with pytest.raises(PlanError, match="deepcopy"):
        list(predict(lambda batch: batch, source(), measure=len, max_total=20))
    assert len(list(Stream(lambda: [wrap(np.zeros(4))] * 20, **EQUAL_SIZES))) == 4


@pytest.mark.parametrize("slots", [1, 2, 5])
def test_slices_of_a_ring_of_buffers_are_refused(slots):
    def source():
        ring = np.zeros((slots, 9))
        for number in range(20):
            ring[number % slots] = number
            yield ring[number % slots, : 1 + number % 7]

    with pytest.raises(PlanError, match="deepcopy"):
        list(Stream(source, measure=len, max_total=20))


class Span(IterableDataset):
    def __init__(self):
        self.start, self.end, self.generator = 0, 120, np.random.default_rng(0)

    def __iter__(self):
        self.generator.random()
        return iter(range(self.start, self.end))


def take_half(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    half = dataset.end // 2
    dataset.start, dataset.end = worker * half, (worker + 1) * half


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_worker_init_fn_reaches_the_source(is_weighted):
    stream = Stream(Span(), splits_workers=True, **EQUAL_SIZES)
    loader = DataLoader(stream, batch_size=None, num_workers=2, worker_init_fn=take_half)
    batches = [batch for batch, _ in WeightedLoader(loader)] if is_weighted else loader
    assert sorted(itertools.chain(*batches)) == list(range(120))


def test_a_generator_that_would_not_persist_is_refused():
    loader = DataLoader(Stream(Span(), **EQUAL_SIZES), None, num_workers=1, persistent_workers=True)
    with pytest.raises(PlanError, match="set_epoch"):
        list(WeightedLoader(loader))
