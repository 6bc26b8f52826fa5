"""Streams beside grain, lhotse and TRL. It needs `pip install grain==0.2.19`."""

import importlib.util
import itertools
import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peers
import torch
import torch.distributed as dist
from common import memory, parser_for, print_machine, print_table, reset_peak_memory, sizes_named

from evenbatch import Stream, WeightedLoader

SAMPLES, BUFFER, RANKS = 100_000, 1000, 8
CAPS = {"mptrj": 512, "wikipedia": 2048, "squad": 384}
SPEECH_CAP, FRAMES_PER_SECOND = 20_000, 100
Packer = Callable[[list[int], int], Iterable[list[int]]]  # of sizes and a cap: each batch's sizes


def drawn(name: str, data: Path | None) -> list[int] | None:
    random = np.random.RandomState(0)
    if name == "wikipedia" and data and (path := data / "sizes/wikipedia_bert512.json").exists():
        histogram = json.loads(path.read_text())
        return random.choice(
            histogram["size"], SAMPLES, p=np.divide(histogram["count"], sum(histogram["count"]))
        ).tolist()
    sizes = sizes_named(name, data)
    return None if sizes is None else random.choice(sizes, SAMPLES).tolist()


def by_evenbatch(sizes: list[int], cap: int, **options: Any) -> Iterable[list[int]]:
    return Stream(sizes, measure=int, max_total=cap, buffer=BUFFER, **options)


def by_grain(sizes: list[int], cap: int) -> Iterator[list[int]]:
    """With as many open bins as a buffer fills."""
    import grain

    rows = grain.MapDataset.source(sizes).map(lambda n: {"x": np.ones(n, np.int8)})
    packed = grain.experimental.BestFitPackIterDataset(
        rows.to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"x": cap},
        num_packing_bins=round(BUFFER * np.mean(sizes) / cap),
    )
    return ([int(row["x"].sum())] for row in packed)


def by_trl(sizes: list[int], cap: int) -> Iterator[list[int]]:
    rows = datasets.Dataset.from_dict({"x": [np.ones(n, np.int8) for n in sizes]})
    pack = peers.imported("trl.data_utils").pack_dataset
    packed = pack(rows.to_iterable_dataset(), cap, "bfd", {"batch_size": BUFFER})
    return (row["seq_lengths"] for row in packed)


def by_lhotse(sizes: list[int], cap: int, buckets: int) -> Iterator[list[int]]:
    lhotse, sampling = peers.imported("lhotse"), peers.imported("lhotse.dataset.sampling")
    cuts = lhotse.CutSet.from_cuts(
        lhotse.MonoCut(str(n), 0, size / FRAMES_PER_SECOND, 0) for n, size in enumerate(sizes)
    )
    sampler = sampling.DynamicBucketingSampler(
        cuts,
        max_duration=cap / FRAMES_PER_SECOND,
        num_buckets=buckets,
        buffer_size=BUFFER,
        shuffle=True,
    )
    return ([round(cut.duration * FRAMES_PER_SECOND) for cut in batch] for batch in sampler)


def measured(pack: Packer, sizes: list[int], cap: int) -> tuple[list[list[int]], float]:
    """The batches, and the microseconds a sample. Building a peer's input is not timed."""
    list(pack(sizes[: 3 * BUFFER], cap))
    batches, start = pack(sizes, cap), time.process_time()
    return list(batches), (time.process_time() - start) / len(sizes) * 1e6


def summed(data: Path | None) -> None:
    packers: dict[str, Packer] = {
        "grain, best fit": by_grain,
        "TRL": by_trl,
        "evenbatch": by_evenbatch,
    }
    if importlib.util.find_spec("grain") is None:
        print("(skipping grain: it is not installed)")
        del packers["grain, best fit"]
    rows = []
    for name, cap in CAPS.items():
        if sizes := drawn(name, data):
            results = [measured(pack, sizes, cap) for pack in packers.values()]
            cells = [
                f"{sum(map(sum, b)) / len(b) / cap:.4f}, {micros:.1f} µs" for b, micros in results
            ]
            rows.append([f"{name}, {cap:,}", *cells])
    print_table("Fill, and time a sample", ["data, cap", *packers], rows)


def padded(data: Path | None) -> None:
    if not (sizes := drawn("librispeech", data)):
        return
    packers: dict[str, Any] = {
        f"lhotse, {n} buckets": lambda *a, n=n: by_lhotse(*a, n) for n in (10, 20, 30)
    }
    packers["evenbatch"] = lambda *given: by_evenbatch(*given, padded=True)
    rows = []
    for name, pack in packers.items():
        batches, micros = measured(pack, sizes, SPEECH_CAP)
        over = sum(len(batch) * max(batch) > SPEECH_CAP for batch in batches)
        rows.append(
            [name, sum(map(sum, batches)) / len(batches) / SPEECH_CAP, over, f"{micros:.1f}"]
        )
    print_table(
        "Padded: librispeech at 20,000", ["", "fill", "batches over the cap", "µs a sample"], rows
    )


def one_rank(rank: int, sizes: list[int], store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    cases: dict[str, Any] = {
        "one stream, `buffer=10_000`": (sizes, {"sharded": False, "buffer": 10_000}),
        "one stream": (sizes, {"sharded": False}),
        "a part each": (sizes[rank::RANKS], {"sharded": True}),
    }
    rows = []
    for name, (source, options) in cases.items():
        stream = Stream(source, measure=int, max_total=CAPS["mptrj"], cost=np.square, **options)
        own = [np.square(batch).sum() * (not info.filler) for batch, info in WeightedLoader(stream)]
        dist.all_gather_object(costs := [None] * RANKS, own)
        balance = np.mean(costs, axis=0).sum() / np.max(costs, axis=0).sum()
        rows.append([name, float(balance), f"{stream.filler_share:.1%}"])
    if rank == 0:
        header = ["", "balance", "fillers"]
        print_table("Squared sizes of mptrj on 8 real ranks", header, rows)


def long_stream(sizes: list[int]) -> None:
    def endless() -> Iterator[tuple[int, bytes]]:
        return ((size, bytes(1000)) for size in itertools.cycle(sizes))

    batches, seen, rows = iter(Stream(endless, measure=lambda s: s[0], max_total=512)), 0, []
    before = reset_peak_memory()
    for stop in (100_000, 1_000_000, 10_000_000):
        while seen < stop:
            seen += len(next(batches))
        rows.append([stop, f"{(memory('VmHWM') - before) / 1e6:.1f}"])
    print_table("Memory with samples of 1 kB", ["samples", "peak MB"], rows)


def main() -> None:
    data = parser_for(__doc__).parse_args().data
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print_machine()
    atoms = drawn("mptrj", data) or []
    list(by_evenbatch(atoms[: 3 * BUFFER], CAPS["mptrj"]))
    long_stream(atoms)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            one_rank, (atoms, f"{folder}/store"), RANKS, start_method="fork"
        )
    summed(data)
    padded(data)


if __name__ == "__main__":
    main()
