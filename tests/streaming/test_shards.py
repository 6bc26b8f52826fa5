"""Streams that deal out their own shards."""

import collections
import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import Shelf, numbers, on_ranks, size
from torch.utils.data import DataLoader

from evenbatch import PlanError, Stream, WeightedLoader

pytestmark = pytest.mark.filterwarnings("ignore:Some ranks' parts")
OPTIONS = {"measure": size, "max_total": 99, "buffer": 24, "lookahead": 5}


def run(shelf, ranks, state=None, stop=None, workers=0, epoch=0, **options):
    """Return each rank's pairs, and the state after them."""

    def own(rank):
        given = OPTIONS | {"shards": list(shelf.shards), "num_replicas": ranks, "rank": rank}
        stream = Stream(shelf, **given | options)
        loader = WeightedLoader(DataLoader(stream, None, collate_fn=list, num_workers=workers))
        loader.set_epoch(epoch)
        if state:
            loader.load_state_dict(state)
        return list(itertools.islice(loader, stop)), json.loads(json.dumps(loader.state_dict()))

    pairs, states = zip(*(on_ranks(ranks, own) if ranks > 1 else [own(0)]), strict=True)
    assert all(each == states[0] for each in states)
    assert len({len(own) for own in pairs}) == 1
    return list(pairs), states[0]


def served(pairs):
    return sorted(
        n for own in pairs for batch, info in own if not info.filler for n in numbers(batch)
    )


shelves = st.builds(Shelf, st.lists(st.integers(0, 30), min_size=1, max_size=22), st.booleans())
settings_of_a_run = st.fixed_dictionaries(
    {"ranks": st.integers(1, 4), "max_total": st.sampled_from([60, 99, 250])}
).flatmap(
    lambda given: st.sampled_from(
        [{}, {"padded": True}, {"accumulation_steps": 2}, {"global_batch_size": 11}]
    ).map(given.__or__)
)


@settings(max_examples=60)
@given(shelves, settings_of_a_run)
def test_every_sample_once_in_equal_steps_with_exact_weights(shelf, options):
    pairs, _ = run(shelf, **options)
    assert served(pairs) == numbers(shelf.items)
    assert sorted(name for name, _ in shelf.opened) == sorted(shelf.shards)
    steps = collections.defaultdict(list)
    for batch, info in itertools.chain(*pairs):
        steps[info.step].append((info.weight, 0 if info.filler else len(batch)))
        assert sum(map(size, batch)) <= options["max_total"]
    for weights, counts in (np.transpose(step) for step in steps.values()):
        assert weights == pytest.approx(len(pairs) * counts / counts.sum())


@settings(max_examples=60)
@given(shelves, settings_of_a_run, st.integers(0, 15), st.integers(0, 6))
def test_two_restarts_give_the_same_batches(shelf, options, first, second):
    one, state = run(shelf, stop=first, **options)
    two, state = run(shelf, state=state, stop=second, **options)
    three, _ = run(shelf, state=state, **options)
    assert [a + b + c for a, b, c in zip(one, two, three, strict=True)] == run(shelf, **options)[0]


@settings(max_examples=80)
@given(shelves, st.lists(st.tuples(settings_of_a_run, st.integers(0, 9)), min_size=2, max_size=4))
def test_restarts_under_other_settings_serve_each_unseen_sample_once(shelf, legs):
    seen, state = [], None
    for options, stop in legs:
        pairs, state = run(shelf, state=state, stop=stop, **options)
        seen += pairs
    rest, _ = run(shelf, state=state, **legs[-1][0])  # the last leg goes on exactly
    assert served(seen + rest) == numbers(shelf.items)


def test_other_workers_and_skipped_samples():
    shelf, seen, state = Shelf([40, 3, 0, 70, 25, 25, 60]), [], None
    for workers, stop in ((2, 9), (3, 7), (0, 4), (2, None)):
        pairs, state = run(shelf, 1, state, stop, workers, max_total=30, oversize="skip")
        seen += pairs
    assert served(seen) == [number for number, length in shelf.items if length <= 30]


@pytest.mark.parametrize("has_state", [False, True])
def test_a_restart_reads_again_only_the_shards_that_were_open(has_state):
    shelf = Shelf([200] * 48, has_state)
    pairs, state = run(shelf, 2, stop=330, buffer=80)
    used, begun = set(served(pairs)), {name for name, _ in shelf.opened}
    done = {name for name, items in shelf.shards.items() if used >= set(numbers(items))}
    assert len(done) >= 16 and len(begun - done) <= 16
    shelf.opened.clear()
    rest, _ = run(shelf, 3, state, buffer=80, max_total=80)
    assert served(pairs + rest) == numbers(shelf.items)
    assert sorted(name for name, _ in shelf.opened) == sorted(shelf.shards.keys() - done)
    again = shelf.read - len(served(rest))
    assert again <= 2 * 3 * 80 if has_state else again == len(used) - 200 * len(done)


def test_the_state_takes_about_a_kilobyte_a_worker_and_a_bit_a_shard():
    options = {"buffer": 1000, "lookahead": 64, "max_total": 300, "stop": 150}
    assert len(json.dumps(run(Shelf([500] * 64), 4, **options)[1])) < 4 * 1500
    assert len(json.dumps(run(Shelf([3] * 20_000), 1, **options)[1])) < 3000 + 20_000 / 6


def test_each_epoch_has_another_deal_and_shards_are_mixed():
    shelf = Shelf([100] * 18)
    epochs = [run(shelf, 2, epoch=epoch, buffer=200, max_total=200)[0] for epoch in (0, 1)]
    assert served(epochs[0][:1]) != served(epochs[1][:1])
    kinds = [{n // 900 for n in numbers(batch)} for own in epochs[0] for batch, _ in own]
    assert np.mean([len(own) == 1 for own in kinds]) < 0.2


def test_rough_sizes_even_the_ranks_out():
    shelf = Shelf(np.random.RandomState(0).lognormal(4.5, 1, 200).astype(int).tolist())
    rough = {name: sum(map(size, items)) + 10 * len(items) for name, items in shelf.shards.items()}
    shares = []
    for shards in (rough, list(rough)):
        pairs, _ = run(shelf, 8, shards=shards, buffer=1000, lookahead=64, max_total=256)
        shares.append(np.mean([info.filler for own in pairs for _, info in own]))
    assert shares[0] <= 0.02 < shares[1]


def test_a_shards_own_random_numbers_are_the_same_for_any_reader():
    class Shuffling(Shelf):
        generator = random

        def __call__(self, name):
            items = self.generator.sample(self.shards[name], len(self.shards[name]))
            return ((number, 1 + int(length * random.random())) for number, length in items)

    shelf = Shuffling([50] * 5)
    pairs, state = run(shelf, 1, stop=6)
    assert served(pairs + run(shelf, 1, state, workers=2)[0]) == numbers(shelf.items)
    shelf.generator = random.Random(1)
    with pytest.raises(PlanError, match=r"The shard '\d.tar' .* another sample .* a seed"):
        run(shelf, 1, state, max_total=80)


def test_a_shard_that_fails_is_named_on_every_rank():
    shelf = Shelf([30] * 4)

    def failure(rank):
        given = {"shards": [*shelf.shards, "lost.tar"], "num_replicas": 3, "rank": rank}
        with pytest.raises(PlanError, match=r"The shard 'lost\.tar' could not be read: KeyError"):
            list(WeightedLoader(Stream(shelf, **OPTIONS | given)))
        return True

    assert all(on_ranks(3, failure))
    with pytest.raises(PlanError, match=r"position \d+ of the shard '\d.tar', with"):
        run(shelf, 1, max_total=5)


def test_the_shards_of_a_state_may_move_but_not_change():
    def stream(folder, count=6, **options):
        shards = [f"{folder}/{n % 2}/{n}.tar" for n in range(count)]
        return Stream(lambda name: [(name[-5], 9)] * 30, shards=shards, **OPTIONS | options)

    batches = iter(first := stream("/data"))
    next(batches)
    (moved := stream("s3://bucket/data")).load_state_dict(state := first.state_dict())
    assert list(moved) == list(batches)
    for other, words in ((stream("/data", 7), "shards=6"), (stream("/data", seed=1), "seed=0")):
        other.load_state_dict(state)
        with pytest.raises(PlanError, match=words):
            list(other)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ([1, 2], {"shards": [0]}, "must be a function"),
        (range, {"shards": "data/*.tar"}, "Pass a list"),
        (range, {"shards": {1, 2}}, "one order"),
        (range, {"shards": []}, "is empty"),
        (range, {"shards": {1: "big"}}, "Map each shard to a number"),
        (range, {"shards": {1: float("nan")}}, "Map each shard to a number"),
        (range, {"shards": [1], "sharded": False}, "Remove sharded"),
        (str, {"shards": [1]}, "shard 1 could not be read: A str is no stream"),
    ],
)
def test_bad_shards(source, options, words):
    with pytest.raises(PlanError, match=words):
        list(Stream(source, measure=int, max_total=9, **options))
