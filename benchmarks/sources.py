"""Reading sizes beside ASE, counting edges beside ASE, and opening a large index."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ase.build
import ase.io
import numpy as np
from ase.neighborlist import neighbor_list
from common import memory, parser_for, print_machine, print_table, reset_peak_memory
from speed import in_new_process

from evenbatch import read_sizes


def structures(data: Path | None, folder: Path) -> Path:
    if data and (real := data / "files" / "mad_val_1000.extxyz").exists():
        return real
    print("(no files/mad_val_1000.extxyz under --data: using rattled copper crystals)")
    crystals = [ase.build.bulk("Cu").repeat((1 + i % 5, 3, 3)) for i in range(1000)]
    for seed, crystal in enumerate(crystals):
        crystal.rattle(0.1, seed)
    ase.io.write(folder / "copper.extxyz", crystals)
    return folder / "copper.extxyz"


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def ours(path: Path, workers: int | None) -> tuple[np.ndarray, float, float]:
    before = reset_peak_memory()
    sizes, seconds = timed(lambda: read_sizes(path, workers=workers))
    return sizes, seconds, (memory("VmHWM") - before) / 1e6


def reading(small: Path, folder: Path, megabytes: int) -> None:
    text, rows = small.read_bytes(), []
    for size in (megabytes // 10, megabytes):
        large = folder / "large.extxyz"
        with large.open("wb") as file:
            file.writelines([text] * -(-size * 10**6 // len(text)))
        sizes, seconds, peak = in_new_process(ours, large, 1)
        rows.append([f"evenbatch, one core, {size:,} MB", seconds, f"{peak:.0f}"])
    rows.append([f"evenbatch, all cores, {size:,} MB", in_new_process(ours, large, None)[1], ""])
    theirs, slow = timed(lambda: [len(atoms) for atoms in ase.io.iread(large)])
    assert sizes.tolist() == theirs
    rows += [
        [f"`ase.io.iread`, {size:,} MB", slow, ""],
        ["ASE ÷ one core", f"{slow / seconds:.0f}", ""],
    ]
    print_table("Atoms from extended XYZ", ["reader", "seconds", "extra peak MB"], rows)


def edges(path: Path) -> None:
    loaded = list(ase.io.iread(path))
    theirs, slow = timed(lambda: [len(neighbor_list("i", atoms, 5.0)) for atoms in loaded])
    read_sizes(path, "edges", 1.0, workers=1)  # imports vesin; ASE's import is not timed either
    rows = [["ASE's `neighbor_list`, structures in memory", slow, ""]]
    for label, workers in (("one core", 1), ("all cores", None)):
        counts, seconds = timed(lambda n=workers: read_sizes(path, "edges", 5.0, workers=n))
        assert counts.tolist() == theirs
        rows.append([f"evenbatch, {label}, from the file", seconds, f"{slow / seconds:.1f}"])
    print_table(f"Edges under 5 Å in {len(loaded):,} structures", ["", "seconds", "speed-up"], rows)


def index(folder: Path, samples: int = 100_000_000) -> None:
    np.save(source := folder / "many.npy", np.resize(np.arange(1, 400, dtype=np.uint16), samples))
    read_sizes(source, index=True)
    sizes, seconds, peak = in_new_process(opened, source)
    assert sizes == samples
    print(f"\nAn index of {samples:,} sizes opens in {seconds * 1e3:.0f} ms and {peak:.1f} MB.")


def opened(path: Path) -> tuple[int, float, float]:
    sizes, seconds, peak = ours(path, None)
    return len(sizes), seconds, peak


def main(arguments: argparse.Namespace) -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        small = structures(arguments.data, Path(name))
        edges(small)
        index(Path(name))
        reading(small, Path(name), arguments.megabytes)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the large XYZ file")
    main(parser.parse_args())
