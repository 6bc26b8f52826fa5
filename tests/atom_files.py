"""Write structures in each format of atoms, for tests and benchmarks."""

import io
import pickle
import zipfile

import ase.build
import ase.db
import ase.io
import h5py
import lmdb
import numpy as np
import torch
from ase.build import bulk, fcc111, molecule
from torch_geometric.data import Data

ATOMS = [bulk("Cu").repeat((n, 1, 1)) for n in range(1, 11)]
ATOMS += [molecule("C6H6"), fcc111("Pt", (2, 1, 2))]


def write_ase(path, structures=ATOMS):
    ase.io.write(path, structures)


def write_database(path, structures=ATOMS):
    with ase.db.connect(path) as database:
        for atoms in [structures[5], *structures]:
            database.write(atoms)
    database = ase.db.connect(path)
    database.delete([1])


def write_lmdb(path, values):
    with (
        lmdb.open(str(path), subdir=False, map_size=1 << 30) as environment,
        environment.begin(write=True) as txn,
    ):
        for key, value in values.items():
            txn.put(str(key).encode(), pickle.dumps(value))


def write_ocp(path, structures=ATOMS):
    graphs = [
        Data(
            pos=torch.tensor(a.positions).T.contiguous().T,
            cell=torch.tensor(a.cell.array)[None],
            pbc=torch.tensor(a.pbc),
            natoms=torch.tensor([len(a)]),
        )
        for a in structures
    ]
    write_lmdb(path, {**dict(enumerate(graphs)), "length": len(graphs)})


def write_mace(path, structures=ATOMS, batch=1, nested=False):
    with h5py.File(path, "w") as file:
        for i, atoms in enumerate(structures):
            group = file.create_group(f"config_batch_{i // batch}/config_{i % batch}")
            group.update(atomic_numbers=atoms.numbers, positions=atoms.positions)
            group.update(cell=atoms.cell.array, pbc=atoms.pbc)
            group["properties/energy" if nested else "energy"] = 1.0


def npy(save, *arguments, **arrays):
    save(buffer := io.BytesIO(), *arguments, **arrays)
    return buffer.getvalue()


def write_zip(path, structures=ATOMS):
    with zipfile.ZipFile(path, "w") as archive:
        for i, a in reversed(list(enumerate(structures))):
            arrays = {"types": a.numbers, "positions": a.positions, "cell": a.cell, "pbc": a.pbc}
            archive.writestr(f"{i}/system.mta", npy(np.savez, **arrays))


def write_memmap(path, structures=ATOMS):
    path.mkdir()
    np.save(path / "ns.npy", len(structures))
    np.save(path / "na.npy", np.cumsum([0, *map(len, structures)]))
    np.concatenate([a.positions for a in structures]).astype("f4").tofile(path / "x.bin")
    np.array([a.cell * a.pbc[:, None] for a in structures], "f4").tofile(path / "c.bin")


def write_nequip(path, structures=ATOMS):
    frames = [
        {"pos": a.positions, "cell": a.cell.array[None], "pbc": a.pbc[None]} for a in structures
    ]
    frames = [{name: torch.tensor(value) for name, value in each.items()} for each in frames]
    write_lmdb(path, {**dict(enumerate(frames)), "__metadata__": {"num_frames": len(frames)}})


WRITERS = {
    "a.extxyz": write_ase,
    "a.extxyz.gz": write_ase,
    "a.traj": write_ase,
    "a.db": write_database,
    "a.aselmdb": write_database,
    "a.lmdb": write_ocp,
    "nequip.lmdb": write_nequip,
    "old.h5": write_mace,
    "new.h5": lambda path, structures=ATOMS: write_mace(path, structures, len(structures), True),
    "a.zip": write_zip,
    "memmap": write_memmap,
}
