"""What the drop-ins share: they go on where the originals do, and say what that costs."""

import itertools
import warnings
from typing import Any

import numpy as np

from ..calibration import Calibration, as_calibration
from ..planning import whole
from ..sampler import DistributedBatchSampler
from ..serving import DatasetSizes, Position
from ..sizes import usual_size
from ..support import PlanError
from ._limits import Limits, Sizes, in_trainers_words


class Lenient(DistributedBatchSampler):
    """A sampler under the first of `remainders` that can be planned."""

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

    def next_pass(self) -> Position:
        """Return where the next pass begins."""
        return self._cursor.next_pass()


def remainders_for(drop_last: bool | None) -> tuple[str, ...]:
    """Return the remainders to try, the one that was asked for first."""
    # Dropping fails where there is not one whole step, and filling where a floor cannot be met.
    return ("drop", "fill") if drop_last else ("fill", "drop")


class MaxAtoms(Lenient):
    """The sampler that fairchem and metatrain both have."""

    def __init__(
        self,
        dataset: Any,
        sizes: Any,
        max_atoms: int | None,
        min_atoms: int,
        shuffle: bool,
        drop_last: bool,
        max_edges: int | None = None,
        calibration: Calibration | str | None = None,
        batch_size: int | None = None,
        cost: Any = None,
        name: str = "the dataset",
        skips_above_max_atoms: bool = True,
        **options: Any,
    ) -> None:
        """Plan the batches.

        Args:
            sizes: the atoms, or a dict of them and the edges or the neighbours.
            batch_size: for one rank.
            name: of the dataset, for the log.
            skips_above_max_atoms: as the originals do. Above any other limit, a structure gets a
                batch to itself.
        """
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        if not (max_edges or calibration or batch_size):
            max_atoms = whole("max_atoms", max_atoms, 1)
        limits, found = (
            Limits.checked(max_atoms, max_edges, None, cost),
            as_calibration(calibration),
        )
        self.max_atoms = limits.max_atoms
        self.min_atoms = whole("min_atoms", min_atoms, 0, max_atoms)
        if batch_size is not None:
            if min_atoms:
                raise PlanError(
                    "With a batch size, the cap cuts each step. Remove the floor on atoms."
                )
            ranks = options["num_replicas"]
            options["global_batch_size"] = whole("batch_size", batch_size, 1) * ranks
        if isinstance(sizes, dict):
            columns = sizes
            options |= limits.options(sizes, found)
            options["min_total"] = {"atoms": min_atoms} if min_atoms else None
        elif max_edges or calibration:
            raise PlanError("max_edges and calibration need the model's cutoff. Give cutoff too.")
        else:
            columns = {"atoms": sizes}
            options |= {"max_total": max_atoms, "min_total": min_atoms, "cost": limits.cost}

        exceeded = limits.exceeded(columns, found, options)
        skipped = exceeded.pop("atoms", None) if skips_above_max_atoms else None
        if skipped is not None:
            exceeded = {size: is_over & ~skipped for size, is_over in exceeded.items()}
        if exceeded or skipped is not None:
            options["oversize"] = _oversize(skipped, exceeded)
        with in_trainers_words():
            named = DatasetSizes(sizes, name)
            super().__init__(named, remainders_for(drop_last), shuffle=shuffle, **options)
        limits.warn_of_lone(exceeded, columns, name)
        self._warn_of_skipped(columns, 0 if skipped is None else int(skipped.sum()), name)

    def _warn_of_skipped(self, sizes: Sizes, too_large: int, name: str) -> None:
        """Say how many structures are above `max_atoms`, and how many the floor leaves out."""
        atoms = sizes["atoms"]
        if too_large:
            warnings.warn(
                f"{too_large:,} of {len(atoms):,} structures exceed max_atoms={self.max_atoms} and "
                f"are skipped; the largest of {name} is {atoms.argmax()}, with {atoms.max()} "
                "atoms.",
                stacklevel=4,
            )
        if self.min_atoms and (short := len(self.plan.left_out()) - too_large):
            warnings.warn(
                f"{short:,} of {len(atoms):,} structures are skipped in each epoch, to give every "
                f"rank batches of min_atoms={self.min_atoms} or more. Lower min_atoms to keep "
                "them.",
                stacklevel=4,
            )

    @property
    def num_samples(self) -> int:
        """The batches of each rank. The originals count those under this name."""
        return len(self)

    @property
    def total_size(self) -> int:
        """The batches of all ranks."""
        return len(self) * self.num_replicas

    @property
    def all_batches(self) -> list[list[int]]:
        """The current epoch's batches over all ranks, step by step and without fillers."""
        ranks = [self.plan.batches(self.epoch, rank) for rank in range(self.num_replicas)]
        real = [self.plan.loss_weights(self.epoch, rank) > 0 for rank in range(self.num_replicas)]
        batches = (batch for step in zip(*ranks, strict=True) for batch in step)
        return [batch.tolist() for batch in itertools.compress(batches, np.ravel(real, "F"))]


def _oversize(skipped: Any, exceeded: dict[str, Any]) -> Any:
    """Return the plainest `oversize` that leaves out `skipped`, and runs the `exceeded` alone."""
    if not any(is_over.any() for is_over in exceeded.values()):
        return "skip"
    return "alone" if skipped is None else {"atoms": "skip"}


def single_size(sizes: Any) -> Any:
    """Return the atoms or nodes, where a dataset gives several sizes."""
    if not isinstance(sizes, dict):
        return sizes
    for name in ("atoms", "natoms", "nodes", "pulses"):
        if name in sizes:
            return sizes[name]
    raise PlanError(f"The dataset gives the sizes {list(sizes)}. Name one of them 'atoms'.")


def atoms_in(sample: Any) -> Any:
    """Measure one structure or graph."""
    return single_size(usual_size(sample))
