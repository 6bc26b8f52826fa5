"""What the drop-ins share: they go on where the originals do, and say what that costs."""

import itertools
import warnings
from typing import Any

import numpy as np

from ..planning import whole
from ..sampler import DistributedBatchSampler
from ..sizes import usual_size
from ..support import PlanError


class Lenient(DistributedBatchSampler):
    """Tries each of `remainders` in turn."""

    def __init__(self, sizes: Any, remainders: tuple[str, ...], **options: Any) -> None:
        errors = []
        for remainder in remainders:
            try:
                super().__init__(sizes, remainder=remainder, **options)
            except PlanError as error:
                errors.append(error)
            else:
                return
        raise errors[0]


def remainders_for(drop_last: bool | None) -> tuple[str, ...]:
    """Dropping fails where there is not one whole step, and filling where a floor cannot be met."""
    return ("drop", "fill") if drop_last else ("fill", "drop")


class MaxAtoms(Lenient):
    """The sampler that fairchem and metatrain both have."""

    def __init__(
        self,
        dataset: Any,
        atoms: Any,
        max_atoms: int,
        min_atoms: int,
        shuffle: bool,
        drop_last: bool,
        **options: Any,
    ) -> None:
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.max_atoms = whole("max_atoms", max_atoms, 1)
        self.min_atoms = whole("min_atoms", min_atoms, 0, self.max_atoms)
        bounds = {"max_total": max_atoms, "min_total": min_atoms, "oversize": "skip"}
        super().__init__(atoms, remainders_for(drop_last), shuffle=shuffle, **bounds, **options)
        over = np.flatnonzero(atoms > max_atoms)
        if len(over):
            warnings.warn(
                f"{len(over):,} of {len(atoms):,} structures exceed max_atoms={max_atoms} and are "
                f"skipped; the largest is {atoms.argmax()}, with {atoms.max()} atoms.",
                stacklevel=3,
            )
        if min_atoms and (short := len(self.plan.left_out()) - len(over)):
            warnings.warn(
                f"{short:,} of {len(atoms):,} structures are skipped in each epoch, to give every "
                f"rank batches of min_atoms={min_atoms} or more. Lower min_atoms to keep them.",
                stacklevel=3,
            )

    @property
    def num_samples(self) -> int:
        """Batches, not samples, for each rank."""
        return len(self)

    @property
    def total_size(self) -> int:
        return len(self) * self.num_replicas

    @property
    def all_batches(self) -> list[list[int]]:
        """The current epoch's batches over all ranks, step by step and without fillers."""
        ranks = [self.plan.batches(self.epoch, rank) for rank in range(self.num_replicas)]
        real = [self.plan.loss_weights(self.epoch, rank) > 0 for rank in range(self.num_replicas)]
        batches = (batch for step in zip(*ranks, strict=True) for batch in step)
        return [batch.tolist() for batch in itertools.compress(batches, np.ravel(real, "F"))]


def single_size(sizes: Any) -> Any:
    """Atoms or nodes, where a dataset gives several sizes."""
    if not isinstance(sizes, dict):
        return sizes
    for name in ("atoms", "natoms", "nodes", "pulses"):
        if name in sizes:
            return sizes[name]
    raise PlanError(f"The dataset gives the sizes {list(sizes)}. Name one of them 'atoms'.")


def atoms_in(sample: Any) -> Any:
    return single_size(usual_size(sample))
