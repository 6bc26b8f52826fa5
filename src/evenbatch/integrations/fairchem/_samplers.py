"""Samplers with the names and signatures of fairchem's."""

import dataclasses
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np

from ...calibration import Calibration
from ...planning import LearntCost, bytes_in, whole
from ...sampler import DistributedBatchSampler
from ...sizes import ATOMS_AND_EDGES, NoSizes, StructureMeasure, sizes_of
from ...support import PlanError
from .._cache_names import cache_name_for
from .._drop_ins import Lenient, MaxAtoms, atoms_in, remainders_for, single_size
from .._fillers import without_filler_warnings
from .._limits import learnt_cost

# fairchem's `get_max_neighbors_mask` keeps one neighbour more than `max_neighbors`, and all whose
# squared distances are within this of that one's.
_TIE_TOLERANCE = 0.01
_ON_ERROR = ("raise", "warn_and_balance", "warn_and_no_balance")


class Restartable(DistributedBatchSampler):
    """What fairchem's units need of a sampler."""

    start_iter = 0
    weighted = watch = False
    _is_in_unit = False  # a unit that we have stepped into has started with it
    _may_change_algorithm = False  # the user has named none
    # The arguments to count and plan with again, if edges were counted with ties.
    _without_ties: Any = None
    _unplanned: dict[str, Any] | None = None  # its arguments, until the model is measured
    _memory_limit: int | None = None
    _measured: Calibration | None = None

    def _join_units(self, weighted: bool, is_needed: bool = False) -> AbstractContextManager[None]:
        """Step into fairchem's units if it is imported, and return the context to plan in."""
        self.weighted = weighted
        if (weighted or is_needed) and "fairchem.core" in sys.modules:
            from . import _units  # it needs torch

            try:
                _units.install()
            except PlanError as error:
                advice = "" if is_needed else " Or give weighted: false, to train without weights."
                raise PlanError(f"{error}{advice}") from None
            if weighted:
                return without_filler_warnings()
        return nullcontext()

    def _count_without_ties(self) -> None:
        """Count edges as evenbatch 0.3 did. Only a cap on edges makes a difference."""

    def _take_algorithm(self, algorithm: int) -> None:
        """Plan with the algorithm of the run that is starting, unless the user has named one.

        Only a training unit knows whether the run is new. Until then the first algorithm holds.
        """
        if not self._may_change_algorithm:
            return
        if self._unplanned:
            self._unplanned["algorithm"] = algorithm
        elif algorithm != self.plan.algorithm:
            ranks: Any = {"num_replicas": self.num_replicas, "rank": self.rank}
            with self._join_units(self.weighted):
                DistributedBatchSampler.__init__(self, self.plan, algorithm=algorithm, **ranks)

    def set_epoch_and_start_iteration(self, epoch: int, start_iter: int) -> None:
        """Every pass starts at step `start_iter` of `epoch`, until either is set again."""
        super().set_epoch(epoch, start_iter)
        self.start_iter = start_iter
        self._follow_start_iter()

    def _follow_start_iter(self) -> None:
        self._cursor.restart_at = self.start_iter * self._cursor.plan_so_far.options.stride

    def state_after(self, steps: int) -> dict[str, Any]:
        """Return the state after fairchem's count of steps, which may go past the epoch's end."""
        return self.state_dict(min(steps, self._cursor.position.epoch_plan.last_step))

    def __iter__(self) -> Iterator[list[int]]:
        self._follow_start_iter()  # fairchem's callers may assign it
        return super().__iter__()

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        if epoch != self.epoch or start_step is not None:
            self.start_iter = self._cursor.restart_at = 0
        super().set_epoch(epoch, start_step)


class MaxAtomDistributedBatchSampler(Restartable, MaxAtoms):
    """Batches of `min_atoms` to `max_atoms` atoms, packed anew in each epoch.

    With `batch_size`, a step has that many structures for each rank, in as few batches as fit.
    With `watch`, a training unit logs where the time went after each epoch, and saves a `cost`.
    """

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
        algorithm: int | None = None,
        weighted: bool = True,
        cutoff: float | None = None,
        max_neighbors: int | None = None,
        max_edges: int | None = None,
        calibration: Calibration | str | None = None,
        memory_limit: int | str | None = None,
        batch_size: int | None = None,
        watch: bool = False,
        cost: LearntCost | str | None = None,
    ) -> None:
        if memory_limit is not None and (cutoff is None or calibration):
            raise PlanError("memory_limit needs the model's cutoff, and no calibration beside it.")
        parallel = sys.modules.get("fairchem.core.common.gp_utils")
        if parallel and parallel.initialized() and min_atoms < parallel.get_gp_world_size():
            raise PlanError(
                f"Graph parallelism over {parallel.get_gp_world_size()} ranks needs as many atoms "
                f"in each batch, but min_atoms={min_atoms}. Raise it."
            )
        # A cap on edges must hold for the most that a model keeps.
        counts_ties = bool(max_edges and cutoff)
        sizes = (
            _atoms(dataset)
            if cutoff is None
            else _sizes_at(dataset, cutoff, max_neighbors, counts_ties)
        )
        self.seed, self.watch = seed, watch
        ranks: Any = {"num_replicas": num_replicas, "rank": rank}
        options = ranks | {"sizes": sizes, "max_atoms": max_atoms, "max_edges": max_edges}
        options |= {"min_atoms": min_atoms, "shuffle": shuffle, "drop_last": drop_last}
        if algorithm is None and batch_size is None:
            algorithm, self._may_change_algorithm = 1, True
        options |= {"seed": seed, "algorithm": algorithm, "batch_size": batch_size, "cost": cost}
        if counts_ties:
            self._without_ties = (cutoff, max_neighbors), options | {"calibration": calibration}
        with self._join_units(weighted, is_needed=bool(memory_limit or batch_size or watch)):
            if memory_limit is None:
                MaxAtoms.__init__(self, dataset, calibration=calibration, **options)
                return
        self.dataset, self._unplanned, self._memory_limit = dataset, options, bytes_in(memory_limit)
        # fairchem logs a length before there is a model, so there is a plan to give one.
        Lenient.__init__(self, sizes["atoms"], ("uneven",), batch_size=1, **ranks)

    def _count_without_ties(self) -> None:
        """Count edges as evenbatch 0.3 did, for a run that began under it."""
        if self._without_ties is None:
            return
        neighbours, options = self._without_ties
        sizes = _sizes_at(self.dataset, *neighbours)
        if self._unplanned:
            self._unplanned["sizes"] = sizes
            return
        with self._join_units(self.weighted):
            MaxAtoms.__init__(self, self.dataset, **options | {"sizes": sizes})

    def _plan_with(self, found: Calibration) -> None:
        """Plan for a model that has now been measured."""
        assert self._unplanned is not None
        with self._join_units(self.weighted):
            MaxAtoms.__init__(self, self.dataset, calibration=found, **self._unplanned)
        self._unplanned, self._measured = None, found

    def __iter__(self) -> Iterator[list[int]]:
        needs_unit = self._unplanned or self._cursor.plan_so_far.options.cuts_steps
        if needs_unit and not self._is_in_unit:
            raise PlanError(
                "memory_limit and batch_size work only once MLIPTrainEvalUnit or MLIPEvalUnit has "
                "started, and neither has. Give calibration or max_atoms in their place."
            )
        return super().__iter__()


def _atoms(dataset: Any) -> Any:
    """Return each structure's atoms, from what the dataset has stored."""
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


def _sizes_at(dataset: Any, cutoff: float, max_neighbors: int | None, ties: bool = False) -> Any:
    """Count atoms and edges. With `ties`, an atom keeps as many neighbours as UMA lets it."""
    measure: Any = StructureMeasure.of(ATOMS_AND_EDGES, cutoff, max_neighbors)
    if ties:
        measure = dataclasses.replace(measure, tie_tolerance=_TIE_TOLERANCE)
    name = cache_name_for(dataset, "edges", cutoff, max_neighbors, ties)
    return sizes_of(dataset, measure, cache=name)


class BalancedBatchSampler(Restartable, Lenient):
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
        algorithm: int | None = None,
        weighted: bool = True,
        cutoff: float | None = None,
        max_neighbors: int | None = None,
        watch: bool = False,
        cost: LearntCost | str | None = None,
    ) -> None:
        if not isinstance(mode, bool) and str(mode).lower() != "atoms":
            raise PlanError(f"mode must be 'atoms', True or False, not {mode!r}.")
        if on_error not in _ON_ERROR:
            raise PlanError(f"on_error must be one of {list(_ON_ERROR)}, not {on_error!r}.")
        self.dataset, self.device, self.seed, self.shuffle = dataset, device, seed, shuffle
        self.batch_size = whole("batch_size", batch_size, 1)
        self.drop_last, self.on_error, self.watch = drop_last, on_error, watch
        self.disabled = mode is False or num_replicas == 1
        atoms = None
        if mode is not False:
            atoms = self._atoms() if cutoff is None else _sizes_at(dataset, cutoff, max_neighbors)
        count: Any = {"global_batch_size": self.batch_size * whole("num_replicas", num_replicas, 1)}
        if atoms is None:
            atoms, count = np.ones(len(dataset), np.uint8), {"batch_size": self.batch_size}
        elif cost or isinstance(atoms, dict):
            count["cost"] = learnt_cost(cost) or "edges"
        options = {"num_replicas": num_replicas, "rank": rank, "seed": seed, "shuffle": shuffle}
        if algorithm is None:
            algorithm, self._may_change_algorithm = 1, True
        with self._join_units(weighted, is_needed=watch):
            Lenient.__init__(
                self, atoms, remainders_for(drop_last), algorithm=algorithm, **count, **options
            )

    def set_epoch_and_start_iteration(self, epoch: int, start_iteration: int) -> None:
        """As for the other sampler. fairchem names this one's argument otherwise."""
        super().set_epoch_and_start_iteration(epoch, start_iteration)

    def _atoms(self) -> Any:
        """Return each structure's atoms, or None if `on_error` says to do without them."""
        try:
            return single_size(sizes_of(self.dataset))
        except NoSizes as error:
            if self.on_error == "raise":
                module = sys.modules.get("fairchem.core.datasets.base_dataset")
                raise getattr(module, "UnsupportedDatasetError", PlanError)(str(error)) from None
            measures = self.on_error == "warn_and_balance"
            action = "Measuring every sample" if measures else "Ranks will not be balanced"
            warnings.warn(f"{action}: {error}", stacklevel=3)
        if not measures or self.disabled:
            return None
        name = cache_name_for(self.dataset, "atoms")
        return single_size(sizes_of(self.dataset, atoms_in, cache=name))
