import functools
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import all_batches, heavy_tailed, quiet_plan, reads, repeats, served
from torch.utils.data import DataLoader, Dataset

from evenbatch import Chunks, DistributedBatchSampler, Plan, PlanError

MODES = [
    {"max_total": 400},
    {"max_total": 800, "padded": True},
    {"batch_size": 8},
    {"batch_size": 8, "padded": True},
    {"global_batch_size": 50, "window": 5},
    {"global_batch_size": 50, "padded": True},
]


@given(
    st.lists(st.sampled_from([0, 1, 2, 5, 20, 70]), min_size=1, max_size=9).filter(sum),
    st.sampled_from([*MODES, {"max_total": 30, "oversize": "skip"}, {"batch_size": 1}]),
    st.fixed_dictionaries(
        {
            "num_replicas": st.integers(1, 4),
            "accumulation_steps": st.integers(1, 2),
            "remainder": st.sampled_from(["fill", "drop", "uneven"]),
        }
    ),
    st.integers(1, 3),
    st.integers(0, 3),
)
def test_guarantees_and_reads_with_uneven_empty_and_few_chunks(counts, mode, ranks, held, workers):
    sizes, chunks = heavy_tailed(sum(counts)), Chunks(counts, held, workers)
    options = {**mode, **ranks, "chunks": chunks}
    try:
        quiet_plan(sizes, **mode, **ranks)
    except PlanError:
        with pytest.raises(PlanError):
            quiet_plan(sizes, **options)
        return
    plan = quiet_plan(sizes, **options)
    for epoch in range(3):
        real = served(plan, sizes, options, epoch)
        assert reads(real, counts, chunks) < len(counts) + len(real) * max(workers, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("each", [7, 150, 1000])
@pytest.mark.parametrize(
    "bounds",
    [
        {"max_total": 1000, "min_total": 700},
        {"max_total": 200, "oversize": "alone", "max_samples": 6},
        {"max_total": {"a": 1000, "b": 1050}},
    ],
)
def test_floors_and_several_caps(bounds, each):
    sizes = heavy_tailed(4000, top=250)
    if isinstance(bounds["max_total"], dict):
        sizes = {"a": sizes, "b": sizes[::-1]}
    options = {**bounds, "num_replicas": 3, "chunks": Chunks(each, 1, 2)}
    plan = Plan(sizes, **options)
    assert served(plan, sizes, options, 1) != served(plan, sizes, options, 0)


def test_bounds_come_before_chunks():
    options = {"max_total": 10, "min_total": 10, "chunks": Chunks(50)}
    with pytest.warns(UserWarning, match="chunks are ignored"):
        plan = Plan([7] * 100 + [3] * 100, **options)
    served(plan, [7] * 100 + [3] * 100, options)


@pytest.mark.parametrize("mode", MODES)
def test_each_epoch_has_a_new_order_and_new_batches(mode):
    plan = Plan(
        heavy_tailed(6000, top=300) * 1000 + np.arange(6000) % 1000,
        chunks=Chunks(300),
        **{name: value * 1001 if name == "max_total" else value for name, value in mode.items()},
    )
    epochs = [all_batches(plan, 1, epoch) for epoch in range(6)]
    assert len({int(batches[0][0]) // 300 for batches in epochs}) > 3
    assert repeats(*epochs[1:3]) < 0.9


def test_large_chunks_cost_little_fill_padding_or_balance():
    sizes = heavy_tailed(120_000)
    options = {"num_replicas": 4, "chunks": Chunks(5000, 1, 2)}
    assert Plan(sizes, max_total=4096, **options).stats().fill > 0.97
    stats = Plan(sizes, batch_size=64, padded=True, **options).stats()
    widths = np.sort(sizes.reshape(-1, 5000))[:, ::-1][:, ::64]
    assert stats.padding < 1 - sizes.sum() / (widths * ([64] * 78 + [8])).sum() + 0.03
    assert stats.balance > 0.9


@pytest.mark.parametrize(
    ("chunks", "message"),
    [(Chunks([2, 2]), "adds up to 4"), (Chunks(), "needs samples_per_chunk"), (5, "must be an")],
)
def test_bad_chunks(chunks, message):
    with pytest.raises(PlanError, match=message):
        Plan([1] * 5, batch_size=2, chunks=chunks)


class ParquetFiles(Dataset):
    def __init__(self, folder, chunk_sizes, in_memory):
        self.folder, self.chunk_sizes = folder, chunk_sizes
        self.sizes, self.ends = heavy_tailed(sum(chunk_sizes)), np.cumsum(chunk_sizes)
        for chunk, rows in enumerate(np.split(np.arange(self.ends[-1]), self.ends[:-1])):
            pq.write_table(pa.table({"row": rows}), folder / f"{chunk}.parquet")
        self.load = functools.lru_cache(in_memory)(self.load)

    def load(self, chunk):
        with open(self.folder / "reads", "a") as log:
            print(os.getpid(), file=log)
        return pq.read_table(self.folder / f"{chunk}.parquet", use_threads=False)["row"].to_numpy()

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        chunk = int(np.searchsorted(self.ends, index, side="right"))
        return self.load(chunk)[index - self.ends[chunk]]

    def data_sizes(self, indices):
        return self.sizes[indices]


@pytest.mark.parametrize(("mode", "held"), [*zip(MODES, [1, 2, 3, 1, 2, 1], strict=True)])
def test_real_reads_in_real_workers(tmp_path, mode, held):
    dataset = ParquetFiles(tmp_path, [100, 0, 37, 250, 3] * 4, held)
    chunks, seen = Chunks(in_memory=held, loader_workers=2), []
    for rank in range(2):
        sampler = DistributedBatchSampler(dataset, chunks=chunks, num_replicas=2, rank=rank, **mode)
        sampler.set_epoch(1)
        for batch in DataLoader(dataset, batch_sampler=sampler, num_workers=2):
            seen += batch.tolist()
    assert sorted(seen) == list(range(len(dataset)))
    readers = (tmp_path / "reads").read_text().split()
    assert len(set(readers)) == 4
    assert len(readers) < 16 + 2 * 2
