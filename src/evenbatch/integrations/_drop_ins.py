"""Base classes of the drop-ins, which have the names and arguments of other libraries' samplers.

fairchem's, metatrain's and GraphNeT's are built on these. Where the original sampler accepts data
that the planner would refuse, such as a structure above the cap, a drop-in accepts it too, and
warns of what is left out.

Words used here:
- A cap is the most, and a floor the least, that a batch may hold of a size such as atoms.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- A remainder says what to do if the ranks cannot get equal shares: "fill" adds fillers, "drop"
  leaves samples out, and "uneven" lets the ranks differ.
- A cost is a formula for a sample's time. The ranks get batches of like cost.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
"""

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
    """A sampler that tries each of `remainders` in turn, and keeps the first that gives a plan."""

    def __init__(self, sizes: Any, remainders: tuple[str, ...], **options: Any) -> None:
        errors = []
        for remainder in remainders:
            try:
                super().__init__(sizes, remainder=remainder, **options)
            except PlanError as error:
                errors.append(error)
            else:
                return
        raise errors[0]  # that of the remainder that was asked for

    def next_pass(self) -> Position:
        """Return the place in the epoch at which the next loop over this sampler begins."""
        return self._cursor.next_pass()


def remainders_for(drop_last: bool | None) -> tuple[str, ...]:
    """Return the remainders to try, the one that was asked for first."""
    # Dropping fails where there is not one whole step, and filling where a floor cannot be met.
    if drop_last:
        return ("drop", "fill")
    return ("fill", "drop")


class MaxAtoms(Lenient):
    """Batches of `min_atoms` to `max_atoms` atoms: the base of fairchem's and metatrain's."""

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
            batch_size: the structures of a step, for each rank. The caps then cut each step.
            name: of the dataset, for the log.
            skips_above_max_atoms: leave out a structure above `max_atoms`, as the originals do.
                Otherwise, and above any other limit, a structure gets a batch to itself.
        """
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        has_other_bound = max_edges or calibration or batch_size
        if not has_other_bound:  # only `max_atoms` can end a batch, so refuse None
            max_atoms = whole("max_atoms", max_atoms, 1)
        limits = Limits.checked(max_atoms, max_edges, memory_limit=None, cost=cost)
        loaded_calibration = as_calibration(calibration)
        self.max_atoms = limits.max_atoms
        self.min_atoms = whole("min_atoms", min_atoms, 0, max_atoms)
        if batch_size is not None:
            if min_atoms:
                raise PlanError(
                    "With a batch size, the cap cuts each step. Remove the floor on atoms."
                )
            ranks = options["num_replicas"]
            options["global_batch_size"] = whole("batch_size", batch_size, 1) * ranks
        if isinstance(sizes, dict):  # edges or neighbours were counted, so any limit can hold
            sizes_by_name = sizes
            options |= limits.options(sizes, loaded_calibration)
            options["min_total"] = {"atoms": min_atoms} if min_atoms else None
        elif max_edges or calibration:  # both need edges, and `sizes` has only the atoms
            raise PlanError("max_edges and calibration need the model's cutoff. Give cutoff too.")
        else:
            sizes_by_name = {"atoms": sizes}
            options |= {"max_total": max_atoms, "min_total": min_atoms, "cost": limits.cost}

        # Sort the structures that are above a cap into those that are skipped, and those that get
        # a batch to themselves. Only the latter stay in `exceeded`.
        exceeded = limits.exceeded(sizes_by_name, loaded_calibration, options)
        is_skipped = None
        if skips_above_max_atoms and "atoms" in exceeded:
            is_skipped = exceeded.pop("atoms")
            exceeded = {size: is_over & ~is_skipped for size, is_over in exceeded.items()}
        # `exceeded` has an entry for each cap, even for one that no structure is above.
        has_cap = exceeded or is_skipped is not None
        if has_cap:
            options["oversize"] = _oversize(is_skipped, exceeded)
        with in_trainers_words():
            named = DatasetSizes(sizes, name)
            super().__init__(named, remainders_for(drop_last), shuffle=shuffle, **options)
        limits.warn_of_lone(exceeded, sizes_by_name, name)
        too_large = 0 if is_skipped is None else int(is_skipped.sum())
        self._warn_of_skipped(sizes_by_name, too_large, name)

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
        if not self.min_atoms:
            return
        below_floor = len(self.plan.left_out()) - too_large
        if below_floor:
            warnings.warn(
                f"{below_floor:,} of {len(atoms):,} structures are skipped in each epoch, to give "
                f"every rank batches of min_atoms={self.min_atoms} or more. Lower min_atoms to "
                "keep them.",
                stacklevel=4,
            )

    @property
    def num_samples(self) -> int:
        """The number of batches of each rank, which the originals have under this name."""
        return len(self)

    @property
    def total_size(self) -> int:
        """The number of batches of all ranks."""
        return len(self) * self.num_replicas

    @property
    def all_batches(self) -> list[list[int]]:
        """The current epoch's batches over all ranks, step by step and without fillers."""
        ranks = range(self.num_replicas)
        batches = [self.plan.batches(self.epoch, rank) for rank in ranks]
        # Only a filler has the weight 0.
        is_real = [self.plan.loss_weights(self.epoch, rank) > 0 for rank in ranks]
        batches_by_step = itertools.chain.from_iterable(zip(*batches, strict=True))
        is_real_by_step = np.transpose(is_real).ravel()
        return [batch.tolist() for batch in itertools.compress(batches_by_step, is_real_by_step)]


def _oversize(is_skipped: Any, exceeded: dict[str, Any]) -> Any:
    """Return the sampler's option `oversize`, which says what becomes of too large structures.

    Args:
        is_skipped: which structures to leave out for their atoms, or None if none may be.
        exceeded: for each other cap, which structures are above it, and so must run alone.
    """
    if not any(is_over.any() for is_over in exceeded.values()):
        return "skip"  # none must run alone
    if is_skipped is None:
        return "alone"
    return {"atoms": "skip"}  # above a cap that is not named here, a structure runs alone


def single_size(sizes: Any) -> Any:
    """Return the atoms or nodes, where a dataset gives several sizes."""
    if not isinstance(sizes, dict):
        return sizes
    for name in ("atoms", "natoms", "nodes", "pulses"):
        if name in sizes:
            return sizes[name]
    raise PlanError(f"The dataset gives the sizes {list(sizes)}. Name one of them 'atoms'.")


def atoms_in(sample: Any) -> Any:
    """Return the atoms of one structure, or the nodes of one graph."""
    return single_size(usual_size(sample))
