"""What the drop-ins share: they go on where the originals do, and say what that costs."""

import itertools
import warnings
from typing import Any

import numpy as np

from ..calibration import Calibration, as_calibration
from ..planning import whole
from ..sampler import DistributedBatchSampler, cursor_of
from ..sizes import usual_size
from ..support import PlanError
from ._limits import Limits, balanced_by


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
        **options: Any,
    ) -> None:
        """`sizes` are the atoms, or a dict of atoms and edges. `batch_size` is for one rank."""
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        if not (max_edges or calibration):
            max_atoms = whole("max_atoms", max_atoms, 1)
        limits = Limits.checked(max_atoms, max_edges, None, cost)
        self.max_atoms = limits.max_atoms
        self.min_atoms = whole("min_atoms", min_atoms, 0, max_atoms)
        if batch_size is not None:
            if min_atoms:
                raise PlanError(
                    "With a batch size, the cap cuts each step. Remove the floor on atoms."
                )
            ranks = options["num_replicas"]
            options["global_batch_size"] = whole("batch_size", batch_size, 1) * ranks
        caps = limits.caps
        if isinstance(sizes, dict):
            options |= {"max_total": caps, "min_total": {"atoms": min_atoms} if min_atoms else None}
            options |= balanced_by(as_calibration(calibration), limits.cost)
        elif max_edges or calibration:
            raise PlanError("max_edges and calibration need the model's cutoff. Give cutoff too.")
        else:
            options |= {"max_total": max_atoms, "min_total": min_atoms, "cost": limits.cost}
        super().__init__(
            sizes, remainders_for(drop_last), shuffle=shuffle, oversize="skip", **options
        )
        columns = sizes if isinstance(sizes, dict) else {"atoms": sizes}
        if found := options.get("calibration"):
            columns, caps = found.sizes(columns), dict(cursor_of(self).plan.options.max_total or {})
        self._warn_of_skipped(columns, caps)

    def _warn_of_skipped(self, columns: dict[str, Any], caps: dict[str, int]) -> None:
        """Say how many structures are too large for a cap, and how many the floor leaves out."""
        atoms, min_atoms, over = columns["atoms"], self.min_atoms, np.empty(0, np.int64)
        for name, cap in caps.items():
            above = np.flatnonzero(columns[name] > cap)
            over = np.union1d(over, above)
            if len(above):
                warnings.warn(
                    f"{len(above):,} of {len(atoms):,} structures exceed max_{name}={cap} and are "
                    f"skipped; the largest is {columns[name].argmax()}, with "
                    f"{columns[name].max()} {name}.",
                    stacklevel=4,
                )
        if min_atoms and (short := len(self.plan.left_out()) - len(over)):
            warnings.warn(
                f"{short:,} of {len(atoms):,} structures are skipped in each epoch, to give every "
                f"rank batches of min_atoms={min_atoms} or more. Lower min_atoms to keep them.",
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
