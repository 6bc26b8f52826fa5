"""Formats of atoms, each written with its own library, and edges counted against ASE."""

import io
import json
import os
import pickle
import sys
import zipfile

import ase.build
import ase.db
import ase.io
import h5py
import lmdb
import numpy as np
import pytest
import torch
from ase.build import bulk, fcc111, molecule
from ase.neighborlist import neighbor_list
from torch_geometric.data import Data

from evenbatch import DistributedBatchSampler, Plan, PlanError, read_sizes, sizes_of
from evenbatch.cli import main
from evenbatch.sizes import _format

CUTOFF = 4.1
ATOMS = [bulk("Cu").repeat((n, 1, 1)) for n in range(1, 11)]
ATOMS += [molecule("C6H6"), fcc111("Pt", (2, 1, 2))]


def write_ase(path):
    ase.io.write(path, ATOMS)


def write_database(path):
    with ase.db.connect(path) as database:
        for atoms in [ATOMS[5], *ATOMS]:
            database.write(atoms)
    database = ase.db.connect(path)
    database.delete([1])


def write_lmdb(path, values):
    with lmdb.open(str(path), subdir=False) as environment, environment.begin(write=True) as txn:
        for key, value in values.items():
            txn.put(str(key).encode(), pickle.dumps(value))


def write_ocp(path):
    graphs = [
        Data(
            pos=torch.tensor(a.positions).T.contiguous().T,
            cell=torch.tensor(a.cell.array)[None],
            pbc=torch.tensor(a.pbc),
            natoms=torch.tensor([len(a)]),
        )
        for a in ATOMS
    ]
    write_lmdb(path, {**dict(enumerate(graphs)), "length": len(graphs)})


def write_mace(path, batch=1, nested=False):
    with h5py.File(path, "w") as file:
        for i, atoms in enumerate(ATOMS):
            group = file.create_group(f"config_batch_{i // batch}/config_{i % batch}")
            group.update(atomic_numbers=atoms.numbers, positions=atoms.positions)
            group.update(cell=atoms.cell.array, pbc=atoms.pbc)
            group["properties/energy" if nested else "energy"] = 1.0


def npy(save, *arguments, **arrays):
    save(buffer := io.BytesIO(), *arguments, **arrays)
    return buffer.getvalue()


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        for i, a in reversed(list(enumerate(ATOMS))):
            arrays = {"types": a.numbers, "positions": a.positions, "cell": a.cell, "pbc": a.pbc}
            archive.writestr(f"{i}/system.mta", npy(np.savez, **arrays))


def write_memmap(path):
    path.mkdir()
    np.save(path / "ns.npy", len(ATOMS))
    np.save(path / "na.npy", np.cumsum([0, *map(len, ATOMS)]))
    np.concatenate([a.positions for a in ATOMS]).astype("f4").tofile(path / "x.bin")
    np.array([a.cell * a.pbc[:, None] for a in ATOMS], "f4").tofile(path / "c.bin")


WRITERS = {
    "a.extxyz": write_ase,
    "a.extxyz.gz": write_ase,
    "a.traj": write_ase,
    "a.db": write_database,
    "a.aselmdb": write_database,
    "a.lmdb": write_ocp,
    "old.h5": write_mace,
    "new.h5": lambda path: write_mace(path, len(ATOMS), nested=True),
    "a.zip": write_zip,
    "memmap": write_memmap,
}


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
