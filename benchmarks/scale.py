"""From a million to a billion samples, with the sizes mapped from a file."""

import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import peers
from common import memory, parser_for, print_machine, print_table, reset_peak_memory, sizes_named
from speed import in_new_process

import evenbatch
from evenbatch import Chunks, Plan


def mapped(path: Path, samples: int) -> np.ndarray:
    sizes = np.load(path, mmap_mode="r")[:samples]
    sizes.max()  # the file's own pages are not extra memory
    return sizes


def timed(make: Callable[[], Any], samples: int) -> list[Any]:
    """Seconds to the first batch and to the last, and extra bytes a sample."""
    before, start = reset_peak_memory(), time.perf_counter()
    batches = iter(make())
    next(batches)
    first = time.perf_counter() - start
    for _ in batches:
        pass
    return [first, time.perf_counter() - start, (memory("VmHWM") - before) / samples]


def sampler(sizes: Any, ranks: int = 8, **options: Any) -> Any:
    return evenbatch.DistributedBatchSampler(sizes, num_replicas=ranks, rank=0, **options)


@numba.njit
def counting_sort(sizes: np.ndarray, order: np.ndarray) -> None:
    cursors = np.zeros(1 << 16, np.int64)
    for size in sizes:
        cursors[size] += 1
    cursors = np.cumsum(cursors) - cursors
    for index in range(len(sizes)):
        order[cursors[sizes[index]]] = index
        cursors[sizes[index]] += 1


def ours(path: Path, samples: int) -> list[Any]:
    sizes = mapped(path, samples)
    next(iter(sampler(sizes[: 1 << 24], max_total=1024)))
    counting_sort(sizes[:9], np.empty(9, np.uint32))
    runs, limits = [], []
    for _ in range(1 if samples > 10**8 else 3):
        runs.append(timed(lambda: sampler(sizes, max_total=1024), samples))
        limits.append(sorting_time(sizes))
    stats = Plan(sizes, max_total=1024, num_replicas=8).stats()
    excess = f"{stats.steps / stats.lower_bound - 1:.3%}"
    first, epoch, size = np.median(runs, axis=0).tolist()
    return [float(np.median(limits)), first, epoch, f"{size:.1f}", excess]


def theirs(path: Path, samples: int) -> list[Any]:
    sizes = mapped(path, samples)
    peers.metatrain(sizes[:999], 1024, 1, 0)
    first, epoch, size = timed(lambda: peers.metatrain(sizes, 1024, 8, 0), samples)
    return [first, epoch, f"{size:.0f}"]


def by_samples(path: Path, most: int) -> None:
    rows = []
    for samples in (n for n in (10**6, 10**7, 10**8, 10**9) if n <= most):
        rival = in_new_process(theirs, path, samples) if samples <= 10**8 else ["", "", ""]
        rows.append([samples, *in_new_process(ours, path, samples), *rival])
    header = ["samples", "one counting sort (s)", "first batch (s)", "whole epoch (s)", "extra B"]
    header += ["steps over the bound", "metatrain: first batch", "whole epoch", "extra B"]
    print_table("By samples: cap 1,024, one of 8 ranks", header, rows)


def by_ranks(path: Path, samples: int) -> None:
    sizes, rows = mapped(path, samples), []
    next(iter(sampler(sizes, max_total=1024)))
    for ranks in (1, 8, 64, 512, 4096):
        first, epoch, _ = timed(lambda r=ranks: sampler(sizes, r, max_total=1024), samples)
        stats = Plan(sizes, max_total=1024, num_replicas=ranks).stats()
        rows.append([ranks, first, epoch - first, stats.steps, stats.lower_bound, stats.balance])
    header = ["ranks", "first batch (s)", "rest of the epoch (s)", "steps", "bound", "balance"]
    print_table(f"By ranks: {samples:,} samples, cap 1,024", header, rows)


def modes(atoms: np.ndarray) -> dict[str, tuple[Any, dict[str, Any]]]:
    noise = np.random.RandomState(0).randint(0, 1 << 20, len(atoms))
    edges = 20 * atoms + noise % (50 * atoms + 1)  # 20 to 70 an atom, as varied as in real data
    return {
        "cap": (atoms, {"max_total": 1024}),
        "two caps": ({"a": atoms, "e": edges}, {"max_total": {"a": 1024, "e": 46_000}}),
        "cap, all sizes distinct": ((atoms.astype(np.int64) << 20) + noise, {"max_total": 1 << 30}),
        "cap, padded": (atoms, {"max_total": 1024, "padded": True}),
        "cap, chunks": (atoms, {"max_total": 1024, "chunks": Chunks(50_000)}),
        "cap, half drawn": (atoms, {"max_total": 1024, "num_samples": len(atoms) // 2}),
        "cap, four groups": (atoms, {"max_total": 1024, "groups": (noise % 4).astype(np.uint8)}),
        "`global_batch_size` under a cap": (atoms, {"global_batch_size": 256, "max_total": 512}),
        "`batch_size`": (atoms, {"batch_size": 32}),
        "`batch_size`, padded": (atoms, {"batch_size": 32, "padded": True}),
        "`batch_size`, padded, chunks": (
            atoms,
            {"batch_size": 32, "padded": True, "chunks": Chunks(50_000)},
        ),
        "`global_batch_size`, `window=64`": (atoms, {"global_batch_size": 256, "window": 64}),
    }


def sorting_time(sizes: np.ndarray) -> float:
    start = time.perf_counter()
    counting_sort(sizes, np.empty(len(sizes), np.uint32))
    return time.perf_counter() - start


def by_mode(path: Path, samples: int) -> list[list[Any]]:
    """The modes and the peer take turns, so that a drift of the machine reaches all alike."""
    atoms = np.array(mapped(path, samples))
    makers = {name: partial(sampler, s, **o) for name, (s, o) in modes(atoms).items()}
    makers["metatrain, cap"] = partial(peers.metatrain, atoms, 1024, 8, 0)
    runs = np.median([[timed(make, samples) for make in makers.values()] for _ in range(3)], axis=0)
    limit, peer = np.median([sorting_time(atoms) for _ in range(3)]), runs[-1, 1]
    return [
        [name, first, epoch, f"{peer / epoch:.1f}", f"{epoch / limit:.0f}", f"{size:.0f}"]
        for name, (first, epoch, size) in zip(makers, runs.tolist(), strict=True)
    ]


def by_modes(path: Path) -> None:
    by_mode(path, 30_000)  # which loads the kernels
    header = ["mode", "first batch (s)", "whole epoch (s)", "metatrain ÷ epoch"]
    header += ["epoch ÷ counting sort", "extra B"]
    for samples in (10**6, 10**7):
        print_table(f"By mode: {samples:,} samples, one of 8 ranks", header, by_mode(path, samples))


def start_saved(path: Path, rank: int) -> tuple[float, float, int]:
    import torch  # noqa: F401  (every user has paid for this import already)

    before, start = memory("RssAnon"), time.perf_counter()
    served = evenbatch.DistributedBatchSampler(Plan.load(path), num_replicas=8, rank=rank)
    next(iter(served))
    return (
        time.perf_counter() - start,
        (memory("RssAnon") - before) / 1e6,
        len(pickle.dumps(served)),
    )


def saved(path: Path, samples: int) -> None:
    file = path.with_name("saved.plan")
    Plan(mapped(path, samples), max_total=1024, num_replicas=8).save(file)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        seconds, private, pickled = np.max([*pool.map(start_saved, [file] * 2, [0, 1])], axis=0)
    print(
        f"\nA saved plan of {samples:,} samples has {file.stat().st_size / samples:.1f} bytes a "
        f"sample. Two new processes at once get their first batch from it in {seconds:.2f} s, with "
        f"{private:.0f} MB of their own. "
        f"A pickle of the sampler has {pickled:,.0f} bytes."
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--most", type=int, default=10**9, help="samples; needs 8 bytes of disk each"
    )
    most = parser.parse_args().most
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sizes.npy")
        np.save(path, np.resize(sizes_named("mptrj", None).astype(np.uint16), max(most, 10**7)))
        by_samples(path, most)
        by_ranks(path, min(most, 10**8))
        by_modes(path)
        saved(path, most)


if __name__ == "__main__":
    main()
