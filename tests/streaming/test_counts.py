"""Streams under a fixed count, and under a calibration."""

import collections
import itertools
import json

import numpy as np
import pytest
import streams
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import Shelf, numbers, on_ranks, size
from torch.utils.data import DataLoader

from evenbatch import Calibration, PlanError, Stream, WeightedLoader

pytestmark = pytest.mark.filterwarnings("ignore:Some ranks' parts")


def run(shelf, way, ranks, state=None, stop=None, **options):
    """Return each rank's pairs in so many steps, and the state after them."""

    def own(rank):
        given = {"measure": size, "num_replicas": ranks, "rank": rank, **options}
        if way == "shards":
            stream = Stream(shelf, shards=list(shelf.shards), **given)
        else:
            part = [s for shard in list(shelf.shards.values())[rank::ranks] for s in shard]
            stream = Stream(
                part if way == "parts" else shelf.items, sharded=way == "parts", **given
            )
        loader, pairs = WeightedLoader(stream), []
        if state:
            loader.load_state_dict(state)
        for pair in loader if stop != 0 else ():
            pairs.append(pair)
            if stop == sum(info.ends_step for _, info in pairs):
                break
        return pairs, json.loads(json.dumps(loader.state_dict()))

    pairs, states = zip(*on_ranks(ranks, own), strict=True)
    assert all(each == states[0] for each in states)
    return list(pairs), states[0]


def steps_of(pairs):
    steps = collections.defaultdict(list)
    for batch, info in itertools.chain(*pairs):
        steps[info.step] += [] if info.filler else numbers(batch)
    return [sorted(steps[step]) for step in sorted(steps)]


shelves = st.builds(Shelf, st.lists(st.integers(0, 60), min_size=1, max_size=6))


@st.composite
def cases(draw):
    pick, ranks = lambda *values: draw(st.sampled_from(values)), draw(st.integers(1, 4))
    options = {"way": pick("whole", "parts", "shards"), "ranks": ranks}
    options |= {"global_batch_size": pick(8, 13, 50), "buffer": pick(5, 40, 1000)}
    options |= {"lookahead": pick(1, 4), "padded": pick(False, True), "cost": pick(None, np.square)}
    return options | pick(
        {}, {"accumulation_steps": 2}, {"max_total": 64}, {"max_total": 99, "max_samples": 3}
    )


@settings(max_examples=120)
@given(shelves, cases())
def test_every_step_but_the_last_has_the_count(shelf, options):
    pairs, _ = run(shelf, **options)
    steps = steps_of(pairs)
    assert sorted(itertools.chain(*steps)) == numbers(shelf.items)
    assert {len(step) for step in steps[:-1]} <= {options["global_batch_size"]}
    assert len({tuple((i.step, i.ends_step) for _, i in own) for own in pairs}) == 1
    if "max_total" not in options:
        assert len(pairs[0]) == len(steps) * options.get("accumulation_steps", 1)
    for batch, info in itertools.chain(*pairs):
        sizes = [*map(size, batch)]
        total = len(sizes) * max(sizes) if options["padded"] else sum(sizes)
        assert total <= options.get("max_total", total) and len(batch) <= options.get(
            "max_samples", 99
        )
        share = 0 if info.filler else len(batch) / len(steps[info.step])
        assert info.weight == pytest.approx(len(pairs) * share) and info.sizes == {"size": sizes}


@settings(max_examples=60)
@given(shelves, cases(), st.integers(0, 9), st.integers(0, 3))
def test_two_restarts_give_the_same_batches(shelf, options, first, second):
    one, state = run(shelf, stop=first, **options)
    two, state = run(shelf, state=state, stop=second, **options)
    three, _ = run(shelf, state=state, **options)
    assert [a + b + c for a, b, c in zip(one, two, three, strict=True)] == run(shelf, **options)[0]


@settings(max_examples=40)
@given(shelves, cases(), st.integers(1, 9), st.integers(1, 4))
def test_one_stream_keeps_its_steps_under_other_ranks_and_caps(shelf, options, stop, ranks):
    options |= {"way": "whole", "accumulation_steps": 1}
    before, state = run(shelf, stop=stop, **options)
    after, _ = run(shelf, state=state, **options | {"ranks": ranks, "max_total": 60})
    assert steps_of(before + after) == steps_of(run(shelf, **options)[0])


@pytest.mark.parametrize("way", ["whole", "parts"])
def test_ranks_are_balanced_and_padding_is_small(way):
    shelf, options = Shelf([1000] * 4), {"way": way, "ranks": 4, "global_batch_size": 64}
    totals = np.array([[sum(map(size, b)) for b, _ in own] for own in run(shelf, **options)[0]])
    assert totals.mean(axis=0).sum() / totals.max(axis=0).sum() > 0.94
    batches = [[*map(size, b)] for own in run(shelf, padded=True, **options)[0] for b, _ in own]
    assert sum(map(sum, batches)) / sum(len(b) * max(b) for b in batches) > 0.9


def test_the_short_last_step_can_be_dropped():
    for way in ("whole", "parts"):
        pairs, _ = run(Shelf([30, 9]), way, 2, global_batch_size=8, drop_last=True)
        assert [len(step) for step in steps_of(pairs)] == [8] * 4


def in_a_worker(samples):
    return torch.cat(samples), torch.utils.data.get_worker_info() is not None


def test_workers_collate_and_a_restart_may_fall_in_mid_step():
    rows = torch.arange(300)[:, None].repeat(1, 9)
    samples = [row[: 1 + n % 9] for n, row in enumerate(rows)]

    def fresh():
        stream = Stream(samples, measure=len, global_batch_size=32, max_total=70, buffer=50)
        return WeightedLoader(DataLoader(stream, None, collate_fn=in_a_worker, num_workers=2))

    def plain(pairs):
        return [(batch.unique().tolist(), is_in, info.step) for (batch, is_in), info in pairs]

    whole = plain(fresh())
    assert all(is_in_worker for _, is_in_worker, _ in whole)
    counts = collections.Counter(step for batch, _, step in whole for _ in batch)
    assert list(counts.values()) == [32] * 9 + [12]
    assert sorted(n for batch, *_ in whole for n in batch) == [*range(300)]
    first = fresh()
    assert plain(itertools.islice(first, 7)) == whole[:7] and whole[6][2] == whole[7][2]
    (second := fresh()).load_state_dict(first.state_dict())
    assert plain(second) == whole[7:]
    with pytest.raises(PlanError, match="WeightedLoader"):
        list(fresh().loader)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_replicas": 9, "rank": 0, "sharded": True}, "Raise it to 9"),
        ({"max_total": 9, "accumulation_steps": 2}, "Leave accumulation_steps at 1"),
        ({"sharded": True, "remainder": "uneven"}, "Remove remainder"),
        ({"padded": True, "shapes": [4]}, "Remove global_batch_size"),
        ({"max_total": 1}, "position 1 of the stream"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(PlanError, match=words):
        list(Stream([1, 2], measure=int, global_batch_size=8, **options))


def calibration(padded=False):
    memory = {"batch": 1000.0, "samples": 10.0, "size": 20.0, "size^2": 1.0}
    seconds = {"batch": 0.01, "samples": 0.0, "size": 0.0, "size^2": 1e-5}
    return Calibration(("size",), padded, memory, seconds, 21_000, 0.0, 20_000, gradients=4000)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("count", [None, 200])
@pytest.mark.parametrize("way", ["whole", "parts", "shards"])
def test_a_calibration_caps_predicted_memory_and_leaves_room_for_gradients(way, count, padded):
    shelf, found = Shelf([400] * 4), calibration(padded)
    options = {"calibration": found, "global_batch_size": count, "buffer": 300}
    before, state = run(shelf, way, 2, stop=3, **options)
    after, _ = run(shelf, way, 2, state, **options)
    assert sorted(itertools.chain(*steps_of(before + after))) == numbers(shelf.items)
    peak = max(found.predict([*map(size, batch)])[0] for own in before + after for batch, _ in own)
    limit = found.memory_limit - found.gradients * (2 if count else 1)
    assert 0.9 * limit < peak <= limit


def test_a_saved_calibration_beside_a_cap(tmp_path):
    calibration().save(path := tmp_path / "found.json")
    batches = list(Stream(streams.samples(300), measure=size, calibration=path, max_total=70))
    assert max(sum(map(size, batch)) for batch in batches) == 70
    with pytest.raises(PlanError, match="is for the sizes"):
        list(Stream([1], measure=lambda n: {"atoms": n}, calibration=path))
