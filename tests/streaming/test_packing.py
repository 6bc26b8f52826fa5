"""What a stream promises of its batches, against a plain oracle."""

import itertools
import json
import re
import sys
import tracemalloc

import launch
import numpy as np
import pytest
import streams
from hypothesis import given
from hypothesis import strategies as st
from streams import numbers, size

from evenbatch import DistributedBatchSampler, Plan, PlanError, Stream, WeightedLoader, sizes_of

pytestmark = pytest.mark.filterwarnings("ignore:buffer=")


def both(sample):
    return {"atoms": sample[1], "edges": sample[1] * (sample[0] % 5)}


@st.composite
def cases(draw):
    pick, ranks = lambda *values: draw(st.sampled_from(values)), draw(st.integers(1, 4))
    options = {"measure": size, "max_total": pick(25, 60, 200), "num_replicas": ranks}
    options |= pick(
        {},
        {"max_samples": 3},
        {"padded": True},
        {"padded": True, "pad_to_multiple_of": 4, "max_samples": 5},
        {"padded": True, "shapes": [8, 24]},
        {"rows": 3},
        {"rows": 2, "max_samples": 6},
        {"measure": both, "max_total": {"atoms": 60, "edges": 100}},
        {"measure": both, "max_total": {"atoms": 60, "edges": 300}, "padded": True},
        {"measure": both, "max_total": {"edges": 90}, "cost": "atoms"},
        {"cost": np.square},
    )
    options["oversize"] = pick("skip", "skip" if options.keys() & {"shapes", "rows"} else "alone")
    options |= {
        "buffer": pick(12, 30, 100),
        "accumulation_steps": pick(1, 1, 3),
        "seed": pick(0, 1),
    }
    return streams.samples(draw(st.integers(0, 250)), pick(0, 1, 2)), options


def totals(batch, options):
    """Each capped size's total, as its cap counts it."""
    caps, multiple = options["max_total"], options.get("pad_to_multiple_of", 1)
    caps = caps if isinstance(caps, dict) else {None: caps}
    for name, cap in caps.items():
        own = [-(-(both(s)[name] if name else size(s)) // multiple) * multiple for s in batch]
        own = [next(w for w in [*options.get("shapes", [n]), 10**9] if w >= n) for n in own]
        yield (max(own) * len(own) if options.get("padded") else sum(own)), cap


def fits(batch, options):
    rows = [[]]
    for sample in batch:  # rows are listed one after another
        if options.get("rows") and sum(map(size, [*rows[-1], sample])) > options["max_total"]:
            rows.append([])
        rows[-1].append(sample)
    within = all(total <= cap for row in filter(None, rows) for total, cap in totals(row, options))
    return (
        within
        and len(rows) <= options.get("rows", 1)
        and len(batch) <= options.get("max_samples", 999)
    )


def loaders(items, options, **changes):
    options = options | changes
    return [
        WeightedLoader(Stream(items, sharded=False, rank=rank, **options))
        for rank in range(options["num_replicas"])
    ]


def real_numbers(pairs):
    return sorted(n for batch, info in pairs if not info.filler for n in numbers(batch))


@given(cases())
def test_every_sample_once_under_the_caps_in_equal_steps(case):
    items, options = case
    ranks = [list(loader) for loader in loaders(items, options)]
    pairs = [pair for own in ranks for pair in own]
    expected = [s[0] for s in items if options["oversize"] == "alone" or fits([s], options)]
    assert real_numbers(pairs) == expected
    assert all(
        fits(b, options) or (len(b) == 1 and options["oversize"] == "alone") for b, _ in pairs
    )
    assert all(info.indices == numbers(batch) for batch, info in pairs)
    each = options["accumulation_steps"]
    for own in ranks:
        assert [(i.step, i.ends_step) for _, i in own] == [
            (n // each, n % each == each - 1) for n in range(len(ranks[0]))
        ]
    for step in range(len(ranks[0]) // each):
        real = [info for _, info in pairs if info.step == step and not info.filler]
        count = sum(len(info.indices) for info in real)
        assert [i.weight for i in real] == pytest.approx(
            [len(ranks) * len(i.indices) / count for i in real]
        )


def advanced(made, count):
    """What each loader gives in its next `count` batches, and the state after those."""
    seen = [list(itertools.islice(loader, count)) for loader in made]
    states = [json.loads(json.dumps(loader.state_dict())) for loader in made]
    assert all(state == states[0] for state in states)
    return seen, states[0]


def resumed(made, state):
    for loader in made:
        loader.load_state_dict(state)
    return made


@given(cases(), st.integers(0, 20), st.integers(0, 5), st.booleans())
def test_two_restarts_give_the_same_batches(case, first, second, has_state):
    items, options = case

    def fresh():
        return [
            loaders(streams.Stateful(items) if has_state else items, options)[rank]
            for rank in range(options["num_replicas"])
        ]

    one, state = advanced(fresh(), first)
    two, state = advanced(resumed(fresh(), state), second)
    three, _ = advanced(resumed(fresh(), state), None)
    assert [a + b + c for a, b, c in zip(one, two, three, strict=True)] == [*map(list, fresh())]


@given(cases(), st.integers(0, 12), st.integers(0, 2), st.integers(1, 4), st.integers(1, 4))
def test_restarts_on_other_ranks_lose_and_repeat_nothing(case, first, second, ranks, last_ranks):
    items, options = case
    one, state = advanced(loaders(items, options), first * options["accumulation_steps"])
    other = {"num_replicas": ranks, "accumulation_steps": 1}
    two, state = advanced(resumed(loaders(items, options, **other), state), second)
    three, _ = advanced(resumed(loaders(items, options, num_replicas=last_ranks), state), None)
    whole = [pair for loader in loaders(items, options) for pair in loader]
    assert real_numbers(pair for own in one + two + three for pair in own) == real_numbers(whole)
    assert len({len(own) for own in three}) == 1


def test_a_restart_under_a_lower_cap():
    items = streams.samples(500)
    first, second = (Stream(items, measure=size, max_total=cap, buffer=100) for cap in (200, 70))
    before = list(itertools.islice(first, 9))
    second.load_state_dict(first.state_dict())
    after = list(second)
    assert sorted(itertools.chain(*before, *after)) == items
    assert max(sum(map(size, batch)) for batch in after) <= 70


@pytest.mark.parametrize("options", [{}, {"padded": True}, {"num_replicas": 4, "sharded": False}])
def test_no_sample_waits_longer_than_two_buffers(options):
    for rank in range(options.get("num_replicas", 1)):
        source = streams.Stateful(streams.samples(3000))
        stream = Stream(source, measure=size, max_total=64, buffer=100, rank=rank, **options)
        assert (
            100
            < max(source.read - min(numbers(batch)) for batch, _ in WeightedLoader(stream))
            <= 200
        )


def test_memory_does_not_grow_with_an_endless_stream():
    def endless():
        return ((n, 1 + n * 7 % 50, bytes(1000)) for n in itertools.count())

    batches = iter(Stream(endless, measure=size, max_total=500, buffer=200))
    assert len(list(itertools.islice(batches, 100))) == 100
    tracemalloc.start()
    read = sum(map(len, itertools.islice(batches, 1000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 200 * 1200 < read * 1000 / 20


def test_a_source_with_a_state_is_read_again_for_two_buffers_and_another_says_that_it_skips(caplog):
    items, options = streams.samples(3000), {"measure": size, "max_total": 99, "buffer": 100}
    first = Stream(before := streams.Stateful(items), **options)
    batches = iter(first)
    assert len(list(itertools.islice(batches, 300))) == 300
    state, read, rest = first.state_dict(), before.read, list(batches)
    assert len(json.dumps(state)) < 1000
    for source in (after := streams.Stateful(items), items):
        assert not caplog.text
        (again := Stream(source, **options)).load_state_dict(state)
        assert list(again) == rest
    assert after.read - (len(items) - read) == 200
    assert "skips ahead" in caplog.text


def test_fill_and_balance():
    """The built-in histogram stands for mptrj."""
    import common

    atoms = common.sizes_named("mptrj", None)[:40_000].tolist()
    assert sum(atoms) / len(list(Stream(atoms, measure=int, max_total=512))) / 512 >= 0.999
    options = {"buffer": 10_000, "sharded": False, "num_replicas": 8, "cost": np.square}
    ranks = [Stream(atoms, measure=int, max_total=512, rank=rank, **options) for rank in range(8)]
    costs = np.array([[np.square(batch).sum() for batch in stream] for stream in ranks])
    assert costs.mean(axis=0).sum() / costs.max(axis=0).sum() >= 0.95


def costs_on_8_ranks(sharded, count=40_000, **options):
    import common

    atoms = common.sizes_named("mptrj", None)[:count].tolist()
    options |= {"measure": int, "max_total": 512, "cost": np.square, "num_replicas": 8}

    def own(rank):
        stream = Stream(atoms[rank::8] if sharded else atoms, sharded=sharded, rank=rank, **options)
        return [
            np.square(batch).sum() * (not info.filler) for batch, info in WeightedLoader(stream)
        ]

    return np.array(streams.on_ranks(8, own))


@pytest.mark.filterwarnings("ignore:By the batches' costs")
@pytest.mark.parametrize(("sharded", "gain"), [(False, 0.07), (True, 0.01)])
def test_algorithm_3_levels_the_costs_and_keeps_the_fill(sharded, gain):
    old, new = (costs_on_8_ranks(sharded, algorithm=algorithm) for algorithm in (2, 3))
    before, after = (costs.mean(axis=0).sum() / costs.max(axis=0).sum() for costs in (old, new))
    assert after > before + gain and (new > 0).sum() <= (old > 0).sum() * 1.001


@pytest.mark.parametrize(
    ("sharded", "option", "low"), [(False, "buffer", 200), (True, "lookahead", 2)]
)
def test_much_waiting_is_said_once_with_advice_that_helps(sharded, option, low, recwarn):
    def messages(value):
        recwarn.clear()
        costs_on_8_ranks(sharded, 60_000, **{option: value})
        return [str(each.message) for each in recwarn if "ranks wait" in str(each.message)]

    (message,) = messages(low)
    assert not messages(int(re.search(rf"{option}=(\d+)", message)[1]))


@pytest.mark.parametrize("option", ["buffer", "lookahead", "max_samples", "global_batch_size"])
@pytest.mark.parametrize("number", [10**9, sys.maxsize, 10**30])
def test_huge_options_take_no_memory(option, number):
    def fresh():
        return Stream(streams.samples(200), measure=size, max_total=99, **{option: number})

    batches = iter(first := fresh())
    head = next(batches)
    (second := fresh()).load_state_dict(first.state_dict())
    assert sorted(itertools.chain(head, *second)) == streams.samples(200)


def test_seed_and_epoch_decide_the_batches():
    def batches(epoch, source=list, **options):
        stream = Stream(source(streams.samples(200)), measure=size, max_total=99, **options)
        stream.set_epoch(epoch)
        return list(stream)

    assert batches(1) == batches(1) != batches(0) != batches(0, seed=1) != batches(1)
    assert batches(0, shuffle=False) == batches(1, shuffle=False)
    # A source's own shuffle or augmentation goes on changing.
    own = [batches(epoch, streams.Shuffled, shuffle=False) for epoch in (0, 1, 1)]
    assert own[0] != own[1] == own[2]
    stream = Stream([(0, 1)], measure=size, max_total=9)
    assert list(stream)
    with pytest.warns(UserWarning, match="set_epoch"):
        list(stream)


def test_the_other_remainders():
    items, options = (
        [(n, 10) for n in range(7)],
        {"measure": size, "max_total": 10, "num_replicas": 3},
    )
    uneven = [list(loader) for loader in loaders(items, options, remainder="uneven")]
    assert sorted(map(len, uneven)) == [2, 2, 3]
    assert real_numbers(itertools.chain(*uneven)) == [*range(7)]
    dropped = [list(loader) for loader in loaders(items, options, remainder="drop")]
    assert [len(own) for own in dropped] == [2] * 3
    assert len(real_numbers(itertools.chain(*dropped))) == 6
    with pytest.raises(PlanError, match="is a filler"):
        [list(Stream(items, sharded=False, rank=rank, **options)) for rank in range(3)]
    filled = [Stream(items, sharded=False, rank=r, remainder="fill", **options) for r in range(3)]
    assert [len(list(stream)) for stream in filled] == [3] * 3
    assert filled[0].filler_share == 2 / 9


def test_shapes():
    stream = Stream(streams.samples(300), measure=size, max_total=128, padded=True, shapes=[16, 64])
    assert stream.shapes == [(8, 16), (2, 64)]
    for batch, info in WeightedLoader(stream):
        assert info.shape == stream.shape_of([*map(size, batch)])
        assert info.shape == stream.shapes[max(map(size, batch)) > 16]


@pytest.mark.parametrize(
    "bad",
    [
        -1,
        2.5,
        None,
        "7",
        float("nan"),
        {"atoms": 1},
        [1, 2],
        10**30,
        KeyError(),
        StopIteration(),
        11,
    ],
)
def test_a_bad_size_names_its_position(bad):
    def measure(number):
        if number == 1234 and isinstance(bad, Exception):
            raise bad
        return bad if number == 1234 else 1

    with pytest.raises(PlanError, match="position 1,234"):
        list(Stream(range(2000), measure=measure, max_total=10))


def test_sizes_may_be_any_kind_of_whole_number():
    import torch

    for kind in (float, np.uint8, torch.tensor, lambda n: {"n": torch.tensor([n])}):
        assert sorted(map(sum, Stream([1, 2, 3, 4], measure=kind, max_total=5))) == [5, 5]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_replicas": 2, "rank": 0}, "sharded=True if"),
        ({"num_replicas": 2, "rank": 0, "sharded": True}, "init_process_group"),
        ({"num_replicas": 9, "rank": 0, "sharded": False, "buffer": 8}, "Raise it"),
        ({"shapes": 2, "padded": True}, "the widths"),
        ({"shapes": [4, 99], "padded": True}, "within max_total"),
        ({"remainder": "error"}, "another remainder"),
        ({"cost": [1, 2]}, "name of a size"),
        ({"cost": "edges"}, "not among the sizes"),
        ({"max_total": {"atoms": 5}}, "one plain array"),
        ({"measure": "length"}, "must be a function"),
        ({"algorithm": 1}, "at least 2"),
        ({"timeout": 0}, "seconds"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(PlanError, match=words):
        list(Stream([1, 2], **{"measure": int, "max_total": 10} | options))


@pytest.mark.parametrize(
    ("source", "change", "words"),
    [
        (streams.samples(300, seed=1), {}, "does not give the samples"),
        (streams.samples(90), {}, "does not give the samples"),
        (None, {"seed": 1}, "seed=0"),
        (None, {"buffer": 51}, "buffer=50"),
        (None, {"max_total": 80}, "middle of a step"),
    ],
)
def test_what_cannot_be_resumed_is_refused(source, change, words):
    options = {"measure": size, "max_total": 99, "buffer": 50, "accumulation_steps": 2}
    first = Stream(streams.samples(300), **options)
    assert list(itertools.islice(first, 21))
    second = Stream(source or streams.samples(300), **options | change)
    second.load_state_dict(state := first.state_dict())
    with pytest.raises(PlanError, match=words):
        list(second)
    for edit, complaint in (
        ({"epoch": 4}, "damaged"),
        ({"version": 99}, "Upgrade"),
        ({"kind": 0}, "no state"),
    ):
        with pytest.raises(PlanError, match=complaint):
            second.load_state_dict(state | edit)


def test_a_generator_is_not_read_twice_in_silence():
    stream = Stream((n for n in (1, 2)), measure=int, max_total=9, shuffle=False)
    assert len(list(stream)) == 1
    with pytest.raises(PlanError, match="only once"):
        list(stream)


def test_entry_points_for_indexed_data_point_to_stream():
    import torch

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1, 2])

    for stream in (Rows(), (n for n in (1, 2))):
        for use in (
            sizes_of,
            lambda s: DistributedBatchSampler(s, measure=len, max_total=9),
            lambda s: DistributedBatchSampler(s, max_total=9),
            lambda s: Plan(s, max_total=9),
        ):
            with pytest.raises(PlanError, match=r"evenbatch\.Stream"):
                use(stream)
    with pytest.raises(PlanError, match=r"evenbatch\.Stream"):
        WeightedLoader(torch.utils.data.DataLoader(Rows()))


def test_torch_is_imported_only_by_the_user():
    program = (
        "import evenbatch, sys\n"
        "stream = evenbatch.Stream([1, 2], measure=int, max_total=9, shuffle=False)\n"
        "assert list(stream) and 'torch' not in sys.modules\n"
        "import torch\n"
        "print(*torch.utils.data.DataLoader(stream, batch_size=None, collate_fn=sum))"
    )
    assert launch.python("-c", program).stdout == "3\n"
