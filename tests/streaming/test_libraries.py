"""Hugging Face's datasets and WebDataset, over three epochs, beside the same source without us."""

import collections
import functools
import itertools
import random

import datasets.distributed
import pytest
import streams
import webdataset as wds
from streams import on_ranks
from torch.utils.data import DataLoader, IterableDataset

from evenbatch import PlanError, Stream, WeightedLoader

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("libraries")]
SHARDS, EACH = 12, 10
ROWS = [{"number": n, "size": length} for n, length in streams.samples(SHARDS * EACH)]


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    for shard in range(SHARDS):
        with wds.TarWriter(str(folder / f"{shard:02}.tar")) as tar:
            for row in ROWS[shard * EACH :][:EACH]:
                tar.write({"__key__": str(row["number"]), "json": row})
    return sorted(map(str, folder.iterdir()))


def web(tars, shardshuffle=False, **options):
    source = wds.WebDataset(tars, shardshuffle=shardshuffle, **options)
    return source.decode().map(lambda sample: sample["json"])


def thirds(tars, change=lambda source: source, **options):
    return [change(web(tars[n::3], **options)) for n in range(3)]


def resampled(tars):
    shards = wds.ResampledShards(tars, nshards=2, deterministic=True)
    return wds.DataPipeline(
        shards, wds.tarfile_to_samples(), wds.decode(), wds.map(lambda s: s["json"])
    )


def hugging_face(rows=ROWS):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(4)


def interleaved(_):
    halves = [hugging_face(ROWS[:40]).shuffle(1, buffer_size=9), hugging_face(ROWS[40:])]
    return datasets.interleave_datasets(halves, [0.5, 0.5], seed=0)


# These give the same samples with us as without.
SEEDED = {
    "detshuffle": lambda tars: web(tars, 100, detshuffle=True, seed=3).with_epoch(25),
    "resampled shards": resampled,
    "round robin": lambda tars: wds.RoundRobin(
        thirds(tars, shardshuffle=9, detshuffle=True, seed=3)
    ),
    "random mix": lambda tars: wds.RandomMix(thirds(tars), longest=True),
    "shuffled mix": lambda tars: wds.RandomMix(thirds(tars, lambda s: s.shuffle(15)), longest=True),
    "own generator": lambda tars: web(tars).shuffle(15, rng=random.Random(0)),
    "shuffled rows": lambda _: hugging_face().shuffle(0, buffer_size=20, max_buffer_input_shards=1),
    "interleaved": interleaved,
}
# These draw by the clock without us.
DRAWN = {
    "resampled": lambda tars: web(tars, resampled=True).with_epoch(30),
    "resampled mix": lambda tars: wds.RandomMix(
        thirds(tars, lambda s: s.with_epoch(15), resampled=True)
    ),
}
WORKERS = {"batch_size": None, "num_workers": 2, "persistent_workers": True}


def loader_of(source, **options):
    stream = Stream(source, measure=lambda row: row["size"], max_total=99, buffer=12, **options)
    return WeightedLoader(DataLoader(stream, collate_fn=list, **WORKERS))


def numbers_in(pairs):
    return [row["number"] for batch, info in pairs if not info.filler for row in batch]


@pytest.mark.parametrize("name", SEEDED | DRAWN)
def test_three_epochs_and_a_restart_in_the_second(name, tars):
    make = functools.partial((SEEDED | DRAWN)[name], tars)
    loader, stock, epochs = loader_of(make()), DataLoader(source := make(), **WORKERS), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        epochs.append([])
        for pair in loader:
            epochs[-1].append(pair)
            if (epoch, len(epochs[-1])) == (1, 2):
                state = loader.state_dict()
        if name in SEEDED:
            getattr(source, "set_epoch", id)(epoch)
            assert sorted(numbers_in(epochs[-1])) == sorted(row["number"] for row in stock)
    (again := loader_of(make())).load_state_dict(state)
    assert list(again) == epochs[1][2:]
    if name in DRAWN or name in ("detshuffle", "resampled shards"):
        assert len({frozenset(numbers_in(epoch)) for epoch in epochs}) == 3


def test_a_source_that_counts_epochs_needs_no_set_epoch_and_a_look_is_no_epoch(tars):
    loader, stock = loader_of(resampled(tars)), DataLoader(resampled(tars), **WORKERS)
    next(iter(loader))
    for _ in range(3):
        assert sorted(numbers_in(loader)) == sorted(row["number"] for row in stock)


def test_each_worker_decodes_only_its_own_part_of_a_mix(tars, tmp_path):
    def noted(row):
        with (tmp_path / "decoded").open("a") as file:
            print(row["number"], file=file)
        return row

    list(loader_of(wds.RandomMix(thirds(tars, lambda s: s.map(noted)), longest=True)))
    assert set(collections.Counter((tmp_path / "decoded").read_text().split()).values()) == {1}


class CountingEpochs(IterableDataset):
    def __init__(self):
        self.epoch = -1

    def __iter__(self):
        self.epoch += 1
        return iter(ROWS)


def test_an_unknown_source_that_counts_epochs_is_told_of_set_epoch():
    with pytest.raises(PlanError, match="set_epoch"):
        list(loader_of(CountingEpochs()))


def test_a_shuffle_before_the_split_needs_one_seed(tars):
    def with_datasets(rank, seed):
        shuffled = hugging_face().shuffle(seed, buffer_size=20, max_buffer_input_shards=1)
        return datasets.distributed.split_dataset_by_node(shuffled, rank, 2)

    def with_webdataset(_, seed):
        stages = wds.SimpleShardList(tars), wds.detshuffle(9, seed=seed), wds.split_by_node
        return wds.DataPipeline(
            *stages, wds.tarfile_to_samples(), wds.decode(), wds.map(lambda s: s["json"])
        )

    def served(make, seeds):
        def own(rank):
            options = {"max_total": 99, "sharded": True, "num_replicas": 2, "rank": rank}
            stream = Stream(make(rank, seeds[rank]), measure=lambda row: row["size"], **options)
            return numbers_in(WeightedLoader(stream))

        return sorted(n for part in on_ranks(2, own) for n in part)

    assert served(with_datasets, (5, 5)) == [*range(len(ROWS))]
    for make, seeds in ((with_datasets, (None, None)), (with_webdataset, (0, 1))):
        with pytest.raises(PlanError, match="one seed on all ranks"):
            served(make, seeds)


def test_one_tar_or_one_of_a_datasets_shards_is_read_whole_by_its_worker(tars):
    by_tar = loader_of(lambda tar: web([tar]), shards=tars)
    by_rows = loader_of(functools.partial(hugging_face().shard, 4), shards=range(4))
    assert sorted(numbers_in(by_tar)) == sorted(numbers_in(by_rows)) == [*range(len(ROWS))]
    splitting = functools.partial(web, nodesplitter=wds.split_by_node)
    given = {"shards": tars, "num_replicas": 2, "rank": 0, "remainder": "uneven"}
    with pytest.raises(PlanError, match="nodesplitter=None"):
        list(loader_of(splitting, **given))


def test_a_source_that_draws_by_the_clock_changes_without_set_epoch(tars):
    def plain(source):
        stream = Stream(source, measure=lambda row: row["size"], max_total=99)
        return DataLoader(stream, None, collate_fn=list, num_workers=1)

    make = functools.partial(DRAWN["resampled"], tars)
    for loader in (plain(make()), plain(make)):
        epochs = {frozenset(row["number"] for batch in loader for row in batch) for _ in range(4)}
        assert len(epochs) > 1


def test_a_datasets_shards_seek_rightly_through_many_restarts():
    seen, state = [], None
    for cap in (99, 80, 80, 70, 99, 99, 90):
        options = {"measure": lambda row: row["size"], "max_total": cap, "buffer": 8}
        stream = Stream(functools.partial(hugging_face().shard, 4), shards=range(4), **options)
        if state:
            stream.load_state_dict(state)
        seen += itertools.islice(stream, None if cap == 90 else 4 if state is None else 1)
        state = stream.state_dict()
        assert cap != 70 or state["seeks"]
    assert sorted(row["number"] for batch in seen for row in batch) == [*range(len(ROWS))]
