"""Edges and neighbours, in memory and in files, and a scan that processes share."""

import multiprocessing
import os
import time

import ase.io
import launch
import numpy as np
import pytest
from ase.neighborlist import neighbor_list
from atom_files import ATOMS

from evenbatch import DistributedBatchSampler, read_sizes, sizes_of

NAMES = ["atoms", "edges", "neighbors"]


def by_ase(structures, cutoff):
    firsts = [neighbor_list("i", each, cutoff) for each in structures]
    most = [np.bincount(first).max(initial=0) for first in firsts]
    return {"atoms": [*map(len, structures)], "edges": [*map(len, firsts)], "neighbors": most}


@pytest.mark.parametrize("cutoff", [0.5, 2.9, 4.5])
@pytest.mark.filterwarnings("ignore:.*0")
def test_structures_in_memory_and_in_a_file_have_the_counts_of_ase(tmp_path, cutoff):
    expected = by_ase(ATOMS, cutoff)
    ase.io.write(path := tmp_path / "a.extxyz", ATOMS)
    np.testing.assert_equal(sizes_of(ATOMS, NAMES, cutoff), expected)
    np.testing.assert_equal(read_sizes(path, NAMES, cutoff), expected)
    np.testing.assert_equal(sizes_of(ATOMS, "neighbors", cutoff), expected["neighbors"])


def test_a_sampler_counts_the_edges_of_structures_in_memory():
    edges = np.array(by_ase(ATOMS, 4.5)["edges"])
    batches = list(DistributedBatchSampler(ATOMS, measure="edges", cutoff=4.5, max_total=600))
    assert max(edges[batch].sum() for batch in batches) <= 600 and len(batches) < len(ATOMS)


@pytest.mark.parametrize(
    "header",
    [
        'Lattice="3 0 0 0 3 0 0 0 3"',
        'pbc="T F T" Lattice="3 0 0 0 3 0 0 0 3"',
        'note="Lattice=\\"9 0 0 0 9 0 0 0 9\\"" Lattice="3 0 0 0 3 0 0 0 3" pbc="F F F"',
        'Lattice="3,0,0,0,3,0,0,0,3" pbc=T',
        "Lattice={3 0 0 0 3 0 0 0 3}",
        'Lattice = "3 0 0 0 3 0 0 0 3"',
        'old_Lattice="3 0 0 0 3 0 0 0 3"',
        "a plain comment",
    ],
)
def test_the_header_of_a_frame_is_read_as_ase_reads_it(tmp_path, header):
    (path := tmp_path / "a.xyz").write_text(f"2\n{header}\nH 0 0 0\nH 1 0.5 0\n")
    np.testing.assert_equal(read_sizes(path, NAMES, 4.0), by_ase(ase.io.read(path, ":"), 4.0))


def test_the_golden_index_opens():
    sizes = read_sizes(launch.ROOT / "tests/golden/index_v3.sizes")
    np.testing.assert_equal(sizes, {"atoms": [2, 3, 12], "neighbors": [12, 2, 8]})


class Slow:
    """Notes which process loads each sample."""

    def __init__(self, log):
        self._log = log

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        time.sleep(0.001)
        with open(self._log, "a") as log:
            print(os.getpid(), file=log)
        return "x" * (1 + index % 9)


def scan(log):
    assert sizes_of(Slow(log), len, cache="slow", workers=1).tolist() == [
        1 + index % 9 for index in range(2000)
    ]


def test_processes_that_share_a_cache_folder_take_parts_of_one_scan(tmp_path):
    log, context = tmp_path / "log", multiprocessing.get_context("fork")
    processes = [context.Process(target=scan, args=(log,)) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    loads = np.unique(log.read_text().split(), return_counts=True)[1]
    assert loads.sum() < 2100 and loads.min() > 400
