"""Samplers with the names and signatures of metatrain's, for a program with its own loaders.

The loaders of metatrain's trainers are built in `_loaders`.
"""

from typing import Any

from ...calibration import Calibration
from ...sizes import ATOMS_AND_EDGES, NoSizes, sizes_of
from .._cache_names import cache_name_for
from .._drop_ins import MaxAtoms, atoms_in, single_size


class MaxAtomDistributedBatchSampler(MaxAtoms):
    """Batches of `min_atoms` to `max_atoms` atoms, packed anew in each epoch."""

    def __init__(
        self,
        dataset: Any,
        max_atoms: int | None,
        num_replicas: int = 1,
        rank: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        min_atoms: int = 0,
        *,
        algorithm: int | None = 1,
        cutoff: float | None = None,
        max_edges: int | None = None,
        calibration: Calibration | str | None = None,
    ) -> None:
        super().__init__(
            dataset,
            sizes_in(dataset, cutoff),
            max_atoms,
            min_atoms,
            shuffle,
            drop_last,
            max_edges=max_edges,
            calibration=calibration,
            num_replicas=num_replicas,
            rank=rank,
            algorithm=algorithm,
        )


class MaxAtomBatchSampler(MaxAtomDistributedBatchSampler):
    """Batches of `min_atoms` to `max_atoms` atoms, for a single process."""

    def __init__(
        self,
        dataset: Any,
        max_atoms: int,
        shuffle: bool = True,
        drop_last: bool = False,
        min_atoms: int = 0,
        *,
        algorithm: int = 1,
    ) -> None:
        super().__init__(
            dataset,
            max_atoms,
            num_replicas=1,
            rank=0,
            shuffle=shuffle,
            drop_last=drop_last,
            min_atoms=min_atoms,
            algorithm=algorithm,
        )


def sizes_in(dataset: Any, cutoff: float | None) -> Any:
    """Return each structure's atoms, or with a cutoff a dict of its atoms and edges."""
    if cutoff is not None:
        name = cache_name_for(dataset, "edges", cutoff)
        return sizes_of(dataset, ATOMS_AND_EDGES, cutoff, cache=name, workers=1)
    try:
        return single_size(sizes_of(dataset))
    except NoSizes:  # it stores none, so load each structure
        name = cache_name_for(dataset, "atoms")
        return single_size(sizes_of(dataset, atoms_in, cache=name, workers=1))
