"""Drop-ins for fairchem's batch samplers: change the `_target_` in the Hydra config."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ..planning import whole
from ..sampler import DistributedBatchSampler, cursor_of
from ..sizes import NoSizes, sizes_of
from ..support import PlanError
from ._base import Lenient, MaxAtoms, atoms_in, remainders_for, single_size

__all__ = ["BalancedBatchSampler", "MaxAtomDistributedBatchSampler"]

_ON_ERROR = ("raise", "warn_and_balance", "warn_and_no_balance")


class _Restartable(DistributedBatchSampler):
    start_iter = 0

    def set_epoch_and_start_iteration(self, epoch: int, start_iter: int) -> None:
        """Every pass starts at batch `start_iter` of `epoch`, until either is set again."""
        super().set_epoch(epoch, start_iter)
        self.start_iter = cursor_of(self).restart_at = start_iter

    def __iter__(self) -> Iterator[list[int]]:
        cursor_of(self).restart_at = self.start_iter
        return super().__iter__()

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        if epoch != self.epoch or start_step is not None:
            self.start_iter = cursor_of(self).restart_at = 0
        super().set_epoch(epoch, start_step)


class MaxAtomDistributedBatchSampler(_Restartable, MaxAtoms):
    """Batches of `min_atoms` to `max_atoms` atoms, packed anew in each epoch."""

    def __init__(
        self,
        dataset: Any,
        max_atoms: int,
        num_replicas: int,
        rank: int,
        seed: int,
        shuffle: bool = True,
        drop_last: bool = False,
        min_atoms: int = 0,
        *,
        algorithm: int = 1,
    ) -> None:
        parallel = sys.modules.get("fairchem.core.common.gp_utils")
        if parallel and parallel.initialized() and min_atoms < parallel.get_gp_world_size():
            raise PlanError(
                f"Graph parallelism over {parallel.get_gp_world_size()} ranks needs as many atoms "
                f"in each batch, but min_atoms={min_atoms}. Raise it."
            )
        try:
            atoms = single_size(sizes_of(dataset))
        except NoSizes as error:
            # As in the original, a dataset without stored sizes may still look them up.
            look_up = getattr(dataset, "get_metadata", None)
            if look_up is None or (found := look_up("natoms", list(range(len(dataset))))) is None:
                raise error from None
            atoms = np.ravel(found)
            if len(atoms) != len(dataset):
                raise PlanError(
                    f"get_metadata gave {len(atoms):,} sizes for {len(dataset):,} samples, so "
                    "they are stale. Make its metadata again."
                ) from None
        self.seed = seed
        options = {"num_replicas": num_replicas, "rank": rank, "algorithm": algorithm}
        MaxAtoms.__init__(
            self, dataset, atoms, max_atoms, min_atoms, shuffle, drop_last, seed=seed, **options
        )


class BalancedBatchSampler(_Restartable, Lenient):
    """Steps of `batch_size × num_replicas` samples, split by atoms, with no collective."""

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        num_replicas: int,
        rank: int,
        device: Any = None,
        seed: int,
        mode: bool | Literal["atoms"] = "atoms",
        shuffle: bool = True,
        on_error: Literal["warn_and_balance", "warn_and_no_balance", "raise"] = "raise",
        drop_last: bool = False,
        algorithm: int = 1,
    ) -> None:
        if not isinstance(mode, bool) and str(mode).lower() != "atoms":
            raise PlanError(f"mode must be 'atoms', True or False, not {mode!r}.")
        if on_error not in _ON_ERROR:
            raise PlanError(f"on_error must be one of {list(_ON_ERROR)}, not {on_error!r}.")
        self.dataset, self.device, self.seed, self.shuffle = dataset, device, seed, shuffle
        self.batch_size = whole("batch_size", batch_size, 1)
        self.drop_last, self.on_error = drop_last, on_error
        self.disabled = mode is False or num_replicas == 1
        atoms = None if mode is False else self._atoms()
        count = {"global_batch_size": self.batch_size * whole("num_replicas", num_replicas, 1)}
        if atoms is None:
            atoms, count = np.ones(len(dataset), np.uint8), {"batch_size": self.batch_size}
        options = {"num_replicas": num_replicas, "rank": rank, "seed": seed, "shuffle": shuffle}
        Lenient.__init__(
            self, atoms, remainders_for(drop_last), algorithm=algorithm, **count, **options
        )

    def set_epoch_and_start_iteration(self, epoch: int, start_iteration: int) -> None:
        super().set_epoch_and_start_iteration(epoch, start_iteration)

    def _atoms(self) -> Any:
        try:
            return single_size(sizes_of(self.dataset))
        except NoSizes as error:
            if self.on_error == "raise":
                theirs = sys.modules.get("fairchem.core.datasets.base_dataset")
                raise getattr(theirs, "UnsupportedDatasetError", PlanError)(str(error)) from None
            measures = self.on_error == "warn_and_balance"
            action = "Measuring every sample" if measures else "Ranks will not be balanced"
            warnings.warn(f"{action}: {error}", stacklevel=3)
        if not measures or self.disabled:
            return None
        return single_size(sizes_of(self.dataset, atoms_in))
