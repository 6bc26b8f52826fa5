"""Formats of atoms, each written with its own library, and edges counted against ASE."""

import json
import os
import pickle
import sys
import zipfile

import ase.build
import ase.db
import ase.io
import lmdb
import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.neighborlist import neighbor_list
from atom_files import (
    ATOMS,
    WRITERS,
    npy,
    write_database,
    write_lmdb,
    write_mace,
    write_ocp,
    write_zip,
)

from evenbatch import DistributedBatchSampler, Plan, PlanError, read_sizes, sizes_of
from evenbatch.cli import main
from evenbatch.sizes import _format

CUTOFF = 4.1


@pytest.fixture(params=[False, True], ids=["whole", "in spans"])
def _spans(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(_format.record_spans, "__code__", tiny_spans.__code__)
        monkeypatch.setattr("evenbatch.sizes.formats._xyz._SPAN_BYTES", 700)
        monkeypatch.setattr("evenbatch.sizes.formats._xyz._EDGE_SPAN_BYTES", 700)


def tiny_spans(count, query, least=0):
    return [(start, min(start + 5, count)) for start in range(0, count, 5)]


@pytest.mark.usefixtures("_spans")
@pytest.mark.parametrize("name", WRITERS)
def test_atoms_and_edges_in_dataset_order(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    neighbours = [np.bincount(neighbor_list("i", atoms, CUTOFF)) for atoms in ATOMS]
    assert read_sizes(path).tolist() == [len(atoms) for atoms in ATOMS]
    assert read_sizes(path, "edges", CUTOFF).tolist() == [n.sum() for n in neighbours]
    capped = read_sizes(path, "edges", CUTOFF, max_neighbors=10, workers=1)
    assert capped.tolist() == [n.clip(max=10).sum() for n in neighbours]
    named = read_sizes(path, ["neighbors", "atoms", "edges"], CUTOFF)
    assert named["neighbors"].tolist() == [n.max() for n in neighbours]
    assert named["edges"].tolist() == [n.sum() for n in neighbours]
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}


@pytest.mark.usefixtures("_spans")
@pytest.mark.parametrize("name", [name for name in WRITERS if name != "memmap"])
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.85])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    WRITERS[name](path := tmp_path / name)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(PlanError, match=name):
        read_sizes(path)


def test_ase_json_is_told_from_its_content(tmp_path):
    write_database(tmp_path / "a.json")
    assert read_sizes(tmp_path / "a.json").tolist() == [len(atoms) for atoms in ATOMS]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_pickle_is_run(tmp_path):
    write_lmdb(tmp_path / "a.lmdb", {0: {"natoms": 4, "other": Trap(tmp_path / "sprung")}})
    assert read_sizes(tmp_path / "a.lmdb").tolist() == [4]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({0: {"natoms": 1}, 2: {"natoms": 1}}, "record 1: missing"),
        ({0: {"natoms": 1}, "length": 10**15}, "declares 1000000000000000 records"),
    ],
)
def test_missing_records(tmp_path, values, message):
    write_lmdb(tmp_path / "a.lmdb", values)
    with pytest.raises(PlanError, match=message):
        read_sizes(tmp_path / "a.lmdb")


def test_a_file_that_the_dataset_has_open(tmp_path):
    write_ocp(path := tmp_path / "a.lmdb")
    with lmdb.open(str(path), subdir=False, readonly=True):
        assert read_sizes(path).tolist() == [len(atoms) for atoms in ATOMS]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(("stored", "used"), [(20, True), (3, False)])
def test_the_last_stored_counts_are_used_unless_too_few(tmp_path, stored, used):
    write_zip(path := tmp_path / "a.zip")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata/atom_counts.npy", npy(np.save, np.full(20, 98)))
        archive.writestr("metadata/atom_counts.npy", npy(np.save, np.full(stored, 99)))
    assert read_sizes(path).tolist() == [99 if used else len(atoms) for atoms in ATOMS]


def test_a_structure_without_edges_to_count_is_named(tmp_path):
    broken = molecule("H2", pbc=True)
    ase.io.write(tmp_path / "a.traj", [ATOMS[0], broken])
    with pytest.raises(PlanError, match=r"record 1.*no volume"):
        read_sizes(tmp_path / "a.traj", "edges", 3.0)


def test_a_missing_library_comes_with_its_command(tmp_path, monkeypatch):
    write_mace(tmp_path / "a.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(PlanError, match="pip install h5py"):
        read_sizes(tmp_path / "a.h5")


def test_a_library_that_is_installed_but_broken_is_not_called_missing(tmp_path, monkeypatch):
    write_mace(tmp_path / "a.h5")
    (tmp_path / "h5py.py").write_text("raise ImportError('built for another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "h5py")
    with pytest.raises(PlanError, match=r"another NumPy\. It is installed, so install another"):
        read_sizes(tmp_path / "a.h5")


def test_atoms_and_edges_come_from_one_pass_and_one_index(tmp_path, capsys):
    cells = [ase.build.bulk("Cu", a=3.3 + n / 10) * (1 + n % 3, 2, 1) for n in range(9)]
    ase.io.write(path := tmp_path / "cells.extxyz", cells)
    atoms, edges = read_sizes(path).tolist(), read_sizes(path, "edges", 4.0).tolist()
    main(["index", str(path), "--measure", "atoms,edges", "--cutoff", "4"])
    assert "9 sizes from 2 to 6" in capsys.readouterr().out
    (index,) = tmp_path.glob(".evenbatch/*.sizes")
    for found in (read_sizes(path, ["edges", "atoms"], 4.0), read_sizes(index)):
        assert {name: own.tolist() for name, own in found.items()} == {
            "atoms": atoms,
            "edges": edges,
        }
    assert sizes_of(cells).tolist() == atoms

    caps = {"atoms": 12, "edges": 400}
    plan = Plan({"atoms": atoms, "edges": edges}, max_total=caps, cost="edges")
    assert (
        DistributedBatchSampler(path, cutoff=4.0, max_total=caps).plan.fingerprint
        == plan.fingerprint
    )
    flags = "--cutoff 4 --max-total atoms=12 --max-total edges=400 --json"
    main(["plan", str(path), *flags.split()])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["fingerprint"], printed["fills"]) == (plan.fingerprint, plan.stats().fills)


def test_nequips_lmdb(tmp_path):
    structures = [bulk("Cu") * (2, 1, 1), molecule("H2O")]
    with (
        lmdb.open(str(path := tmp_path / "a.lmdb"), subdir=False) as file,
        file.begin(write=True) as t,
    ):
        for number, atoms in enumerate(structures):
            fields = {"pos": torch.tensor(atoms.positions)}
            if atoms.pbc.any():
                fields |= {
                    "cell": torch.tensor(atoms.cell.array[None]),
                    "pbc": torch.tensor(atoms.pbc[None]),
                }
            t.put(b"%d" % number, pickle.dumps(fields, -1))
        metadata = {"num_atoms_per_entry": np.array([2, 3]), "num_frames": 2}
        t.put(b"__metadata__", pickle.dumps(metadata, -1))
    assert read_sizes(path).tolist() == [2, 3]
    edges = [len(neighbor_list("i", atoms, 3.0)) for atoms in structures]
    assert read_sizes(path, "edges", 3.0).tolist() == edges
