"""Data, measures and tables that the benchmarks share."""

import argparse
import ctypes
import gc
import json
import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata, resources
from pathlib import Path

import numpy as np

# Times are those of compiled code, whatever has run before. `first_use.py` measures the rest.
os.environ.setdefault("EVENBATCH_COMPILE", "always")

Ranks = list[list[Sequence[int]]]  # each rank's batches


def parser_for(doc: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("EVENBATCH_DATA"),
        help="folder of real data (see docs/benchmarks.md); rows that need it are skipped without",
    )
    return parser


def sizes_named(name: str, data: Path | None) -> np.ndarray | None:
    """Real sizes as int64. MPtrj comes from the built-in histogram; the others need `data`."""
    if name == "mptrj":
        text = resources.files("evenbatch").joinpath("mptrj_histogram.json").read_text()
        histogram = json.loads(text)
        return np.random.RandomState(0).permutation(
            np.repeat(histogram["size"], histogram["count"])
        )
    if data and (path := data / "sizes" / f"{name}.npy").exists():
        return np.load(path).astype(np.int64)
    print(f"(skipping {name}: no sizes/{name}.npy under --data)")
    return None


def balance(ranks: Ranks, cost: np.ndarray) -> float:
    table = np.array([[cost[batch].sum() for batch in batches] for batches in ranks])
    return float(table.sum() / (len(table) * table.max(axis=0).sum()))


def padding(batches: Iterable[Sequence[int]], sizes: np.ndarray) -> float:
    held = [sizes[batch] for batch in batches]
    return float(1 - sum(b.sum() for b in held) / sum(len(b) * b.max() for b in held))


def repeats(first: list[Sequence[int]], second: list[Sequence[int]]) -> float:
    """The share of the pairs in a batch of `first` that share one of `second` too."""
    owners = np.zeros((2, max(map(max, first + second)) + 1), np.int64)
    for owner, batches in zip(owners, (first, second), strict=True):
        owner[np.concatenate(batches)] = np.repeat(range(len(batches)), [*map(len, batches)])
    again = np.unique(owners[0] * len(second) + owners[1], return_counts=True)[1]
    before = np.bincount(owners[0])
    return float((again * (again - 1)).sum() / (before * (before - 1)).sum())


def memory(field: str) -> int:
    """Bytes of this process's `VmRSS`, `VmHWM` or `RssAnon`. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field + ":"))


def reset_peak_memory() -> int:
    """Return the bytes in use. Freed memory is handed back first, or its reuse would not show."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks as a GPU's allocator does. Page faults would swamp timings."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
    mallopt(-4, 0)  # M_MMAP_MAX


def print_machine() -> None:
    versions = ", ".join(f"{n} {metadata.version(n)}" for n in ("numpy", "numba", "torch"))
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(versions)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def text(cell: object) -> str:
        if isinstance(cell, (int, np.integer)):
            return f"{cell:,}"
        return "absent" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)

    lines = ["| " + " | ".join(map(text, row)) + " |" for row in [header, *rows]]
    print("", f"### {title}", "", lines[0], "|---" * len(header) + "|", sep="\n")
    print(*lines[1:], sep="\n", flush=True)
