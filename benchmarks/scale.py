"""Up to a billion samples, with the sizes mapped from a file."""

import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
from common import memory, parser_for, print_machine, print_table, reset_peak_memory, sizes_named
from speed import in_new_process

import evenbatch
from evenbatch import Plan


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


def ours(path: Path, samples: int) -> list[Any]:
    sizes = mapped(path, samples)
    next(iter(sampler(sizes[: 1 << 24], max_total=1024)))  # loads the kernels
    return timed(lambda: sampler(sizes, max_total=1024), samples)


def theirs(path: Path, samples: int) -> list[Any]:
    sizes = mapped(path, samples)
    peers.metatrain(sizes[:999], 1024, 1, 0)
    return timed(lambda: peers.metatrain(sizes, 1024, 8, 0), samples)


def largest(path: Path, most: int) -> None:
    """Time metatrain on as many samples as `by_ranks` has, and evenbatch on any larger number."""
    samples = min(most, 10**8)
    rows = [["metatrain", samples, *in_new_process(theirs, path, samples)]]
    if most > samples:
        rows.append(["evenbatch", most, *in_new_process(ours, path, most)])
    header = ["sampler", "samples", "first batch (s)", "whole epoch (s)", "extra bytes a sample"]
    print_table("Cap 1,024, one of 8 ranks", header, rows)


def by_ranks(path: Path, samples: int) -> None:
    sizes, rows = mapped(path, samples), []
    next(iter(sampler(sizes, max_total=1024)))
    for ranks in (1, 8, 64, 512, 4096):
        first, epoch, _ = timed(lambda r=ranks: sampler(sizes, r, max_total=1024), samples)
        stats = Plan(sizes, max_total=1024, num_replicas=ranks).stats()
        rows.append([ranks, first, epoch - first, stats.steps, stats.lower_bound, stats.balance])
    header = ["ranks", "first batch (s)", "rest of the epoch (s)", "steps", "bound", "balance"]
    print_table(f"By ranks: {samples:,} samples, cap 1,024", header, rows)


def two_caps(path: Path, samples: int) -> list[list[Any]]:
    """Time two caps, one cap and the peer in turn, so that a drift of the machine reaches all."""
    atoms = np.array(mapped(path, samples))
    noise = np.random.RandomState(0).randint(0, 1 << 20, len(atoms))
    edges = 20 * atoms + noise % (50 * atoms + 1)  # 20 to 70 an atom, as varied as in real data
    both, caps = {"atoms": atoms, "edges": edges}, {"atoms": 1024, "edges": 46_000}
    makers = {
        "one cap": partial(sampler, atoms, max_total=1024),
        "two caps": partial(sampler, both, max_total=caps),
        "metatrain, one cap": partial(peers.metatrain, atoms, 1024, 8, 0),
    }
    runs = np.median([[timed(make, samples) for make in makers.values()] for _ in range(3)], axis=0)
    return [[name, *figures] for name, figures in zip(makers, runs.tolist(), strict=True)]


def by_caps(path: Path, samples: int = 10**7) -> None:
    two_caps(path, 30_000)  # loads the kernels
    header = ["caps", "first batch (s)", "whole epoch (s)", "extra bytes a sample"]
    print_table(f"By caps: {samples:,} samples, one of 8 ranks", header, two_caps(path, samples))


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
        largest(path, most)
        by_ranks(path, min(most, 10**8))
        by_caps(path)
        saved(path, most)


if __name__ == "__main__":
    main()
