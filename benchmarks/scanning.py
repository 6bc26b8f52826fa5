"""Counting neighbours in each format of atoms, beside the search alone; and sharing one scan."""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import ase.io
import vesin
from common import parser_for, print_machine, print_table
from sources import structures

from evenbatch import read_sizes, sizes_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from atom_files import WRITERS

CUTOFF, MEASURE, ROUNDS = 4.5, ["atoms", "edges", "neighbors"], 7


def seconds_of(function, *arguments, **options):
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def search(loaded):
    finder = vesin.NeighborList(cutoff=CUTOFF, full_list=False, n_threads=1)
    for positions, cell, pbc in loaded:
        finder.compute(positions, cell, pbc, "P", copy=False)


def formats(path, folder):
    """Each format's time, and that of the search in the same rounds: the least of each."""
    atoms, rows = ase.io.read(path, ":"), []
    loaded = [(each.positions, each.cell.complete().array, each.pbc) for each in atoms]
    scans = {"`Atoms` in memory": (sizes_of, atoms)}
    for name, write in WRITERS.items():
        write(folder / name, atoms)
        scans[name] = read_sizes, folder / name
    for name, (scan, source) in scans.items():
        rounds = [
            (seconds_of(search, loaded), seconds_of(scan, source, MEASURE, CUTOFF, workers=1))
            for _ in range(ROUNDS)
        ]
        alone, whole = (1e6 * min(each) / len(atoms) for each in zip(*rounds, strict=True))
        rows.append([name, f"{whole:.0f}", f"{alone:.0f}", f"{whole / alone:.1f}"])
    print_table("One core", ["from", "µs a structure", "of which the search", "ratio"], rows)


def scan_on(core, path, index):
    os.sched_setaffinity(0, [core])
    read_sizes(path, MEASURE, CUTOFF, index=index)


def sharing(path, folder):
    (large := folder / "large.extxyz").write_bytes(path.read_bytes() * 50)
    seconds = {1: [], 2: []}
    for turn in range(3):
        for count, found in seconds.items():
            cores, index = sorted(os.sched_getaffinity(0))[:count], folder / f"{turn}{count}.sizes"
            jobs = [multiprocessing.Process(target=scan_on, args=(c, large, index)) for c in cores]
            start = time.perf_counter()
            for job in jobs:
                job.start()
            for job in jobs:
                job.join()
            found.append(time.perf_counter() - start)
    one, two = min(seconds[1]), min(seconds[2])
    print(
        f"\nTwo processes on a core each scan in {two:.1f} s, and one in {one:.1f}: "
        f"{two / one:.2f}."
    )


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        small = structures(parser_for(__doc__).parse_args().data, Path(name))
        formats(small, Path(name))
        sharing(small, Path(name))
