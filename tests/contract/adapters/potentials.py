"""Crystals that show their ids by their volumes, for the trainers of potentials."""

import ase.build
import ase.io
import numpy as np

SAMPLES, EPOCHS, CUTOFF, CAP = 24, 2, 3.0, 40
TRAIN, VALID = range(SAMPLES), range(SAMPLES, SAMPLES + 7)


def crystal(i):
    random = np.random.RandomState(i)
    cell = ase.build.bulk("Cu", a=3.3 + i * 7 % 31 / 50) * (2 + i % 4, 1 + i % 3, 1)
    cell.rattle(0.05, seed=i)
    cell.info["energy"] = random.normal() * len(cell) / 4
    cell.info["stress"] = np.diag(random.normal(size=3)) / 10
    cell.arrays["forces"] = random.normal(size=(len(cell), 3))
    return cell


CRYSTALS = [crystal(i) for i in (*TRAIN, *VALID)]
_VOLUMES = np.array([cell.get_volume() for cell in CRYSTALS])
assert np.diff(np.sort(_VOLUMES)).min() > 0.01


def ids_of(cells):
    """From the cells' vectors, however those are rotated."""
    volumes = np.abs(np.linalg.det(cells.detach().cpu().double().reshape(-1, 3, 3).numpy()))
    return np.abs(volumes[:, None] - _VOLUMES).argmin(axis=1).tolist()


def write(rank, change=lambda cell, i: None, prefix=""):
    """Write a training and a validation file for this rank, and return their names."""
    for name, ids in (("train", TRAIN), ("valid", VALID)):
        cells = [CRYSTALS[i].copy() for i in ids]
        for cell, i in zip(cells, ids, strict=True):
            change(cell, i)
            for holder in (cell.info, cell.arrays):
                for key in {"energy", "stress", "forces"} & holder.keys():
                    holder[prefix + key] = holder.pop(key)
        ase.io.write(f"{name}{rank}.xyz", cells)
    return f"train{rank}.xyz", f"valid{rank}.xyz"


def caps(job):
    caps = {"atoms": job.row.ours.get("max_atoms", CAP), "edges": job.row.ours.get("max_edges")}
    return {name: int(cap * job.share) for name, cap in caps.items() if cap}


def limits(job):
    """Our options, by the names that all four trainers share."""
    options = job.row.ours | {f"max_{name}": cap for name, cap in caps(job).items()}
    if "memory_limit" in options:
        options["memory_limit"] = int(options["memory_limit"] * job.share)
    return {name: value for name, value in options.items() if value is not None}


def scales(job, epoch, step):
    """What a term by structure and a term by atom weigh in a step, against one batch of it.

    Under a count, 1. Under a cap alone every structure and every atom of the epoch weighs the
    same, so a step weighs its share against that of the mean step.
    """
    if job.row.mode == "count":
        return 1, 1
    atoms = [sum(len(CRYSTALS[i]) for i in some) for some in (step, TRAIN)]
    return len(epoch) * len(step) / SAMPLES, len(epoch) * atoms[0] / atoms[1]
