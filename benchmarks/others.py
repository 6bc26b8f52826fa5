"""lhotse, Hugging Face, trl and PyG, each on its own job; then chunks."""

import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import peers
from common import (
    Ranks,
    balance,
    memory,
    padding,
    parser_for,
    print_machine,
    print_table,
    reset_peak_memory,
    sizes_named,
)

from evenbatch import Chunks, DistributedBatchSampler, Plan

Maker = Callable[[int], Any]  # from a rank to its batches


def lhotse_job(frames: np.ndarray, cap: int = 30_000) -> tuple[Maker, dict[str, Any]]:
    lhotse = peers.imported("lhotse")
    sampling = peers.imported("lhotse.dataset.sampling")
    cuts = lhotse.CutSet.from_cuts(
        lhotse.MonoCut(str(i), 0, n / 100, 0) for i, n in enumerate(frames.tolist())
    )

    def make(rank: int) -> Any:
        options = {
            "max_duration": cap / 100,
            "seed": 0,
            "num_buckets": 30,
            "shuffle": True,
            "world_size": 1,
            "rank": 0,
        }
        return (
            [int(cut.id) for cut in b] for b in sampling.DynamicBucketingSampler(cuts, **options)
        )

    return make, {"max_total": cap, "padded": True}


def length_grouped_job(tokens: np.ndarray) -> tuple[Maker, dict[str, Any]]:
    peers.length_grouped(tokens[:999], 32)
    return lambda _: peers.length_grouped(tokens, 32), {"batch_size": 32, "padded": True}


def rebalance_job(tokens: np.ndarray) -> tuple[Maker, dict[str, Any]]:
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    def make(rank: int) -> Any:
        return BatchRebalanceSampler(tokens.tolist(), 128, 8, 1, rank=rank, drop_last=False)

    options = {"global_batch_size": 128, "padded": True, "window": 1, "num_replicas": 8}
    return make, {**options, "cost": lambda n: n + 0.001 * n**2}  # its own cost


def trl_job(tokens: np.ndarray) -> tuple[Maker, dict[str, Any]]:
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    pack = peers.imported("trl.data_utils").pack_dataset
    # Each token is its sample's index, so that the packing can be read off the result.
    offsets = np.concatenate([[0], tokens.cumsum()]).astype(np.int32)
    ids = pa.ListArray.from_arrays(
        offsets, np.repeat(np.arange(len(tokens), dtype=np.int32), tokens)
    )
    dataset = datasets.Dataset(pa.table({"input_ids": ids}))

    def make(rank: int) -> Any:
        packed = pack(dataset, 1024, map_kwargs={"batch_size": None})
        return packed.data["input_ids"].combine_chunks()

    return make, {"max_total": 1024}


def pyg_job(atoms: np.ndarray) -> tuple[Maker, dict[str, Any]]:
    from torch_geometric.loader import DynamicBatchSampler

    graphs = [SimpleNamespace(num_nodes=n) for n in atoms.tolist()]
    return lambda _: iter(DynamicBatchSampler(graphs, 256, shuffle=True)), {"max_total": 256}


JOBS = [
    ("lhotse `DynamicBucketingSampler`", lhotse_job, "librispeech", "300 s padded"),
    ("HF `LengthGroupedSampler`", length_grouped_job, "squad", "32 padded"),
    ("HF `BatchRebalanceSampler`", rebalance_job, "squad", "128 on 8 ranks, random steps"),
    ("trl `pack_dataset`, best fit", trl_job, "squad", "1,024 tokens"),
    ("PyG `DynamicBatchSampler`", pyg_job, "qm9", "256 atoms"),
]


def measured(make: Maker, sizes: np.ndarray, options: dict[str, Any]) -> list[Any]:
    list(make(0))
    before, start = reset_peak_memory(), time.perf_counter()
    for _ in make(0):
        pass
    seconds, peak = time.perf_counter() - start, memory("VmHWM") - before
    ranks: Ranks = [
        [np.unique(getattr(batch, "values", batch)) for batch in make(rank)]
        for rank in range(options.get("num_replicas", 1))
    ]
    batches = [batch for rank in ranks for batch in rank]
    quality = [f"{len(ranks[0]):,} steps"]
    if options.get("padded"):
        quality.append(f"padding {padding(batches, sizes):.3f}")
    if "cost" in options:
        cost = np.array([len(b) * options["cost"](sizes[b].max()) for b in batches])
        table = np.arange(len(batches)).reshape(len(ranks), -1, 1)
        quality.append(f"balance {balance(list(table), cost):.3f}")
    return [", ".join(quality), seconds, f"{peak / 1e6:.0f}"]


def beside_peers(data: Path | None) -> None:
    rows = []
    for peer, job, name, setting in JOBS:
        if (sizes := sizes_named(name, data)) is not None:
            theirs, options = job(sizes)

            def ours(rank: int, sizes: np.ndarray = sizes, options: Any = options) -> Any:
                return DistributedBatchSampler(sizes, **{"num_replicas": 1, **options}, rank=rank)

            rows.append([f"{name}, {setting}", peer, *measured(theirs, sizes, options)])
            rows.append(["", "evenbatch", *measured(ours, sizes, options)])
    print_table("One rank's epoch", ["job", "sampler", "quality", "seconds", "extra MB"], rows)


def with_chunks(chunk: int = 5000, count: int = 256) -> None:
    sizes = np.random.RandomState(0).choice(sizes_named("mptrj", None), 50 * chunk)
    rows = []
    for short_batches in (False, True):
        chunks = Chunks(chunk, 1, 2, short_batches=short_batches)
        stats = Plan(sizes, batch_size=count, padded=True, num_replicas=8, chunks=chunks).stats(1)
        rows.append([str(short_batches), stats.padding, stats.steps])
    title = f"mptrj at {count} a batch in chunks of {chunk:,}, one in memory, 8 ranks of 2 workers"
    print_table(title, ["`short_batches`", "padding", "steps"], rows)


if __name__ == "__main__":
    folder = parser_for(__doc__).parse_args().data
    print_machine()
    beside_peers(folder)
    with_chunks()
