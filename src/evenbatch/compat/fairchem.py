"""Drop-ins for fairchem's batch samplers: change the `_target_` in the Hydra config."""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from .._atomistic import Limits
from ..calibration import Calibration
from ..planning import whole
from ..sampler import DistributedBatchSampler, cursor_of
from ..sizes import NoSizes, atoms_and_edges, sizes_of
from ..support import PlanError
from ._base import Lenient, MaxAtoms, atoms_in, remainders_for, single_size

__all__ = ["BalancedBatchSampler", "MaxAtomDistributedBatchSampler"]

_ON_ERROR = ("raise", "warn_and_balance", "warn_and_no_balance")


class _Restartable(DistributedBatchSampler):
    start_iter = 0
    weighted = False
    _weighs_over: Literal["epoch", "step"] = "epoch"
    _weights: tuple[int, dict[str, Any]] | None = None  # and their epoch

    def _join_units(self, weighted: bool, measures: bool = False) -> None:
        """With `measures`, there are no batches without them."""
        self.weighted = weighted
        if (weighted or measures) and "fairchem.core" in sys.modules:
            from . import _fairchem_training  # it needs torch

            try:
                _fairchem_training.install()
            except PlanError as error:
                if measures:
                    raise
                warnings.warn(f"{error} Until then, losses are not weighted.", stacklevel=3)

    def _weights_at(self, step: int) -> dict[str, float]:
        """Of this step's batch, for fairchem's means over all ranks' "samples" or "atoms"."""
        if self._weights is None or self._weights[0] != self.epoch:
            names = cursor_of(self).plan.samples.names
            units = {"samples": "samples", "atoms": "atoms" if "atoms" in names else "size"}
            weights = functools.partial(
                self.plan.loss_weights, self.epoch, self.rank, across_ranks=True
            )
            table = {
                name: weights(unit=unit, over=self._weighs_over) for name, unit in units.items()
            }
            self._weights = self.epoch, table
        return {name: float(values[step]) for name, values in self._weights[1].items()}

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

    _unplanned: dict[str, Any] | None = None  # the arguments, until the model is measured
    _measured: Calibration | None = None

    def __init__(
        self,
        dataset: Any,
        max_atoms: int | None,
        num_replicas: int,
        rank: int,
        seed: int,
        shuffle: bool = True,
        drop_last: bool = False,
        min_atoms: int = 0,
        *,
        algorithm: int = 1,
        weighted: bool = True,
        cutoff: float | None = None,
        max_neighbors: int | None = None,
        max_edges: int | None = None,
        calibration: Calibration | str | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        if memory_limit is not None and (cutoff is None or calibration):
            raise PlanError("memory_limit needs the model's cutoff, and no calibration beside it.")
        parallel = sys.modules.get("fairchem.core.common.gp_utils")
        if parallel and parallel.initialized() and min_atoms < parallel.get_gp_world_size():
            raise PlanError(
                f"Graph parallelism over {parallel.get_gp_world_size()} ranks needs as many atoms "
                f"in each batch, but min_atoms={min_atoms}. Raise it."
            )
        sizes = _atoms(dataset) if cutoff is None else _sizes_at(dataset, cutoff, max_neighbors)
        self.seed = seed
        ranks: Any = {"num_replicas": num_replicas, "rank": rank}
        options = ranks | {"sizes": sizes, "max_atoms": max_atoms, "max_edges": max_edges}
        options |= {"min_atoms": min_atoms, "shuffle": shuffle, "drop_last": drop_last}
        options |= {"seed": seed, "algorithm": algorithm}
        if memory_limit is None:
            MaxAtoms.__init__(self, dataset, calibration=calibration, **options)
        else:
            self._memory_limit = Limits.checked(max_atoms, max_edges, memory_limit).memory_limit
            self.dataset, self._unplanned = dataset, options
            # fairchem logs a length before there is a model, so there is a plan to give one.
            Lenient.__init__(self, sizes["atoms"], ("uneven",), batch_size=1, **ranks)
        self._join_units(weighted, memory_limit is not None)

    def _plan_with(self, found: Calibration) -> None:
        assert self._unplanned is not None
        MaxAtoms.__init__(self, self.dataset, calibration=found, **self._unplanned)
        self._unplanned, self._measured = None, found

    def __iter__(self) -> Iterator[list[int]]:
        if self._unplanned:
            raise PlanError(
                "memory_limit is measured when MLIPTrainEvalUnit or MLIPEvalUnit starts, and "
                "neither has. Give calibration or max_atoms in its place."
            )
        return super().__iter__()


def _atoms(dataset: Any) -> Any:
    try:
        return single_size(sizes_of(dataset))
    except NoSizes as error:
        # As in the original, a dataset without stored sizes may still look them up.
        look_up = getattr(dataset, "get_metadata", None)
        if look_up is None or (found := look_up("natoms", list(range(len(dataset))))) is None:
            raise error from None
    atoms = np.ravel(found)
    if len(atoms) != len(dataset):
        raise PlanError(
            f"get_metadata gave {len(atoms):,} sizes for {len(dataset):,} samples, so they are "
            "stale. Make its metadata again."
        )
    return atoms


def _sizes_at(dataset: Any, cutoff: float, max_neighbors: int | None) -> Any:
    return sizes_of(dataset, functools.partial(_atoms_and_edges, cutoff, max_neighbors))


def _atoms_and_edges(cutoff: float, max_neighbors: int | None, sample: Any) -> dict[str, int]:
    positions, cell, pbc = (part.numpy() for part in (sample.pos, sample.cell, sample.pbc))
    return atoms_and_edges(positions, cell, pbc, cutoff, max_neighbors)


class BalancedBatchSampler(_Restartable, Lenient):
    """Steps of `batch_size × num_replicas` samples, split by atoms, with no collective."""

    _weighs_over = "step"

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
        weighted: bool = True,
        cutoff: float | None = None,
        max_neighbors: int | None = None,
    ) -> None:
        if not isinstance(mode, bool) and str(mode).lower() != "atoms":
            raise PlanError(f"mode must be 'atoms', True or False, not {mode!r}.")
        if on_error not in _ON_ERROR:
            raise PlanError(f"on_error must be one of {list(_ON_ERROR)}, not {on_error!r}.")
        self.dataset, self.device, self.seed, self.shuffle = dataset, device, seed, shuffle
        self.batch_size = whole("batch_size", batch_size, 1)
        self.drop_last, self.on_error = drop_last, on_error
        self.disabled = mode is False or num_replicas == 1
        atoms = None
        if mode is not False:
            atoms = self._atoms() if cutoff is None else _sizes_at(dataset, cutoff, max_neighbors)
        count: Any = {"global_batch_size": self.batch_size * whole("num_replicas", num_replicas, 1)}
        if isinstance(atoms, dict):
            count["cost"] = "edges"
        elif atoms is None:
            atoms, count = np.ones(len(dataset), np.uint8), {"batch_size": self.batch_size}
        options = {"num_replicas": num_replicas, "rank": rank, "seed": seed, "shuffle": shuffle}
        Lenient.__init__(
            self, atoms, remainders_for(drop_last), algorithm=algorithm, **count, **options
        )
        self._join_units(weighted)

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
