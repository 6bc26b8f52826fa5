"""Small labelled crystals that differ in atoms and in density, for the real trainers."""

import ase.build
import ase.io
import numpy as np

COUNT, VALID = 24, 5


def written(folder, energy="energy", forces="forces"):
    """`folder`, with train.xyz and valid.xyz in it."""
    random, cells = np.random.RandomState(0), []
    for n in range(COUNT + VALID):
        cell = ase.build.bulk("Cu", a=3.3 + n % 7 / 10) * (2 + n % 4, 1 + n % 3, 1)
        cell.rattle(0.05, seed=n)
        cell.info[energy] = random.normal() * len(cell)
        cell.arrays[forces] = random.normal(size=(len(cell), 3))
        cells.append(cell)
    ase.io.write(folder / "train.xyz", cells[:COUNT])
    ase.io.write(folder / "valid.xyz", cells[COUNT:])
    return folder
