"""Samplers with the names and signatures of fairchem's. A sample is one structure.

Making one installs the hooks of `_units`, since a `_target_` in the config is all that we get.

Words used here:
- A unit is fairchem's object that trains or evaluates a model, as a Lightning module does.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
- A cost is a formula for a sample's time. The ranks get batches of like cost.
- An algorithm is a numbered version of the planner. A stored run goes on with its own.
- Ties are neighbours beyond `max_neighbors` that a model keeps, being as near as the last one.
"""

import dataclasses
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ...calibration import Calibration
from ...planning import LearntCost, bytes_in, whole
from ...sizes import ATOMS_AND_EDGES, NoSizes, StructureMeasure, sizes_of
from ...support import PlanError
from .._cache_names import cache_name_for
from .._drop_ins import Lenient, MaxAtoms, atoms_in, remainders_for, single_size
from .._limits import learnt_cost
from ._restartable import Restartable

# fairchem's `get_max_neighbors_mask` keeps one neighbour more than `max_neighbors`, and all whose
# squared distances are within this of that one's.
_TIE_TOLERANCE = 0.01
_ON_ERROR = ("raise", "warn_and_balance", "warn_and_no_balance")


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
        # A memory limit makes a calibration of its own, for which it must count edges.
        if memory_limit is not None and (cutoff is None or calibration):
            raise PlanError("memory_limit needs the model's cutoff, and no calibration beside it.")
        _check_graph_parallelism(min_atoms)
        # A cap on edges must hold for the most that a model keeps, which includes tied neighbours.
        counts_ties = bool(max_edges and cutoff)
        if cutoff is None:
            sizes = _stored_atoms(dataset)
        else:
            sizes = _sizes_at(dataset, cutoff, max_neighbors, counts_ties)
        self.seed = seed
        self.watch = watch
        self.weighted = weighted
        # Plan with the first algorithm until a training unit knows whether the run is new.
        # `batch_size` is not fairchem's option, so with it the planner's default holds at once.
        if algorithm is None and batch_size is None:
            algorithm = 1
            self._may_change_algorithm = True
        options: dict[str, Any] = {
            "num_replicas": num_replicas,
            "rank": rank,
            "sizes": sizes,
            "max_atoms": max_atoms,
            "max_edges": max_edges,
            "min_atoms": min_atoms,
            "shuffle": shuffle,
            "drop_last": drop_last,
            "seed": seed,
            "algorithm": algorithm,
            "batch_size": batch_size,
            "cost": cost,
        }
        if counts_ties:  # keep what `_count_without_ties` needs, in case an old run goes on
            self._without_ties = (cutoff, max_neighbors), {**options, "calibration": calibration}
        _install_hooks(weighted, for_other_options=bool(memory_limit or batch_size or watch))
        if memory_limit is None:
            with self._while_planning():
                MaxAtoms.__init__(self, dataset, calibration=calibration, **options)
            return
        # The real plan waits for the model. But fairchem logs a length before there is one, so
        # make a stand-in plan that can give a length.
        self.dataset = dataset
        self._unplanned = options
        self._memory_limit = bytes_in(memory_limit)
        Lenient.__init__(
            self, sizes["atoms"], ("uneven",), batch_size=1, num_replicas=num_replicas, rank=rank
        )

    def _count_without_ties(self) -> None:
        """Count edges without tied neighbours and plan again, for a run that began under 0.3."""
        if self._without_ties is None:
            return
        (cutoff, max_neighbors), options = self._without_ties
        sizes = _sizes_at(self.dataset, cutoff, max_neighbors)
        if self._unplanned:  # the plan still waits for the model, so change only its options
            self._unplanned["sizes"] = sizes
            return
        with self._while_planning():
            MaxAtoms.__init__(self, self.dataset, **{**options, "sizes": sizes})

    def _plan_with(self, calibration: Calibration) -> None:
        """Make the real plan under a memory limit, now that the model has been measured."""
        assert self._unplanned is not None
        with self._while_planning():
            MaxAtoms.__init__(self, self.dataset, calibration=calibration, **self._unplanned)
        self._unplanned = None
        self._measured = calibration

    def __iter__(self) -> Iterator[list[int]]:
        # Only a unit can measure the model, or add up a step that is cut into several batches.
        needs_unit = self._unplanned or self._cursor.plan_so_far.options.cuts_steps
        if needs_unit and not self._is_in_unit:
            raise PlanError(
                "memory_limit and batch_size work only once MLIPTrainEvalUnit or MLIPEvalUnit has "
                "started, and neither has. Give calibration or max_atoms in their place."
            )
        return super().__iter__()


def _install_hooks(weighted: bool, for_other_options: bool) -> None:
    """Wrap the methods of fairchem's units, if a sampler needs that and fairchem is imported.

    Args:
        weighted: the sampler needs them for its loss weights.
        for_other_options: it needs them even without those.
    """
    needs_hooks = weighted or for_other_options
    # A program that has not imported fairchem has no unit, and uses the sampler alone.
    if not needs_hooks or "fairchem.core" not in sys.modules:
        return
    from . import _units  # it needs torch, and the samplers do not

    try:
        _units.install()
    except PlanError as error:
        message = str(error)
        if not for_other_options:  # only then would that do away with the need for hooks
            message += " Or give weighted: false, to train without weights."
        raise PlanError(message) from None


def _check_graph_parallelism(min_atoms: int) -> None:
    """Raise `PlanError` if a batch could have fewer atoms than the ranks that share its graph."""
    parallel = sys.modules.get("fairchem.core.common.gp_utils")
    if parallel and parallel.initialized() and min_atoms < parallel.get_gp_world_size():
        raise PlanError(
            f"Graph parallelism over {parallel.get_gp_world_size()} ranks needs as many atoms "
            f"in each batch, but min_atoms={min_atoms}. Raise it."
        )


def _stored_atoms(dataset: Any) -> Any:
    """Return each structure's atoms, from what the dataset has stored."""
    try:
        return single_size(sizes_of(dataset))
    except NoSizes as error:
        # As in the original, a dataset without stored sizes may still look them up.
        metadata = None
        if getattr(dataset, "get_metadata", None) is not None:
            metadata = dataset.get_metadata("natoms", list(range(len(dataset))))
        if metadata is None:
            raise error from None
    atoms = np.ravel(metadata)
    if len(atoms) != len(dataset):
        raise PlanError(
            f"get_metadata gave {len(atoms):,} sizes for {len(dataset):,} samples, so they are "
            "stale. Make its metadata again."
        )
    return atoms


def _sizes_at(dataset: Any, cutoff: float, max_neighbors: int | None, ties: bool = False) -> Any:
    """Return each structure's atoms, and its edges at this cutoff.

    Args:
        ties: also count the neighbours beyond `max_neighbors` that fairchem's models keep, because
            they are as near as the last one.
    """
    measure: Any = StructureMeasure.of(ATOMS_AND_EDGES, cutoff, max_neighbors)
    if ties:
        measure = dataclasses.replace(measure, tie_tolerance=_TIE_TOLERANCE)
    name = cache_name_for(dataset, "edges", cutoff, max_neighbors, ties)
    return sizes_of(dataset, measure, cache=name)


class BalancedBatchSampler(Restartable, Lenient):
    """Steps of `batch_size × num_replicas` samples, split so that the ranks have like atoms.

    Each rank works the split out for itself, so none waits for another.
    """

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
        self.dataset = dataset
        self.device = device
        self.seed = seed
        self.shuffle = shuffle
        self.batch_size = whole("batch_size", batch_size, 1)
        self.drop_last = drop_last
        self.on_error = on_error
        self.watch = watch
        self.weighted = weighted
        self.disabled = mode is False or num_replicas == 1
        if mode is False:  # fairchem's way to switch balancing off
            sizes = None
        elif cutoff is None:
            sizes = self._atoms()
        else:
            sizes = _sizes_at(dataset, cutoff, max_neighbors)
        global_batch_size = self.batch_size * whole("num_replicas", num_replicas, 1)
        options: dict[str, Any] = {
            "num_replicas": num_replicas,
            "rank": rank,
            "seed": seed,
            "shuffle": shuffle,
        }
        if sizes is None:  # nothing is balanced, so every rank gets the same number of samples
            sizes = np.ones(len(dataset), np.uint8)
            options["batch_size"] = self.batch_size
        else:
            options["global_batch_size"] = global_batch_size
            # Balance on the user's cost, else on edges if counted, else on the only size: atoms.
            has_edges = isinstance(sizes, dict)
            if cost or has_edges:
                options["cost"] = learnt_cost(cost) or "edges"
        # Plan with the first algorithm until a training unit knows whether the run is new.
        if algorithm is None:
            algorithm = 1
            self._may_change_algorithm = True
        _install_hooks(weighted, for_other_options=watch)
        with self._while_planning():
            Lenient.__init__(self, sizes, remainders_for(drop_last), algorithm=algorithm, **options)

    def set_epoch_and_start_iteration(self, epoch: int, start_iteration: int) -> None:
        """Start every pass at step `start_iteration` of `epoch`, until either is set again."""
        # This differs from the base class only in the argument's name, which is fairchem's.
        super().set_epoch_and_start_iteration(epoch, start_iteration)

    def _atoms(self) -> Any:
        """Return each structure's atoms, or None if `on_error` says to do without them."""
        try:
            return single_size(sizes_of(self.dataset))
        except NoSizes as error:
            if self.on_error == "raise":
                # The original's error, where fairchem is imported, since callers may catch it.
                module = sys.modules.get("fairchem.core.datasets.base_dataset")
                error_class = getattr(module, "UnsupportedDatasetError", PlanError)
                raise error_class(str(error)) from None
            measures = self.on_error == "warn_and_balance"
            action = "Measuring every sample" if measures else "Ranks will not be balanced"
            warnings.warn(f"{action}: {error}", stacklevel=3)
        if not measures or self.disabled:  # a single rank has none to be balanced with
            return None
        name = cache_name_for(self.dataset, "atoms")
        return single_size(sizes_of(self.dataset, atoms_in, cache=name))
