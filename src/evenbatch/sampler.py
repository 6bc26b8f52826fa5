"""The batch sampler: a plan, an epoch and a position in it.

This is the public face. All that a sampler remembers is in its `Cursor`, from `serving`. A *pass*
is one iteration over the sampler: a whole epoch, or its rest after a resume.

A *position* is how far into its epoch a pass is. The *host* is the framework that is calling, if
any is. A *filler* is a batch of loss weight 0 that only keeps the ranks in step.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._migrations.plan_pickles import upgraded_sampler
from .calibration import Calibration, as_calibration
from .planning import (
    EpochPlan,
    Plan,
    known_algorithm,
    plan_of,
    view_of,
    whole,
)
from .serving import (
    Cursor,
    EpochUse,
    IfHostExpects,
    Phase,
    Position,
    Provenance,
    Ranks,
    check_agreement,
    find_host,
    plan_arguments,
)
from .support import PlanError, check_version

if TYPE_CHECKING or importlib.util.find_spec("torch"):
    import torch
    from torch.utils.data import Sampler

    check_version("torch", torch)
else:  # as for JAX: a sampler is then a plain iterable
    from collections.abc import Iterable as Sampler

__all__ = ["DistributedBatchSampler"]


class DistributedBatchSampler(Sampler[list[int]]):
    """This rank's batches of a `Plan`, for `DataLoader(dataset, batch_sampler=...)`.

    It also works where torch is not installed, as an iterable of lists of indices.

    >>> sampler = DistributedBatchSampler([6, 4, 6, 4], max_total=10)
    >>> sampler.set_epoch(3)
    >>> len(sampler), sorted(index for batch in sampler for index in batch)
    (2, [0, 1, 2, 3])

    Args:
        dataset_or_sizes: a dataset that `sizes_of` understands, sizes as for `Plan`, a path for
            `read_sizes`, or a `Plan`, which is adapted if it is for another number of ranks.
        measure: for any other dataset, a function that gives a sample's size; see `sizes_of`.
            For a path, or for ASE's `Atoms`, the `measure` of `read_sizes`.
        calibration: the result of `calibrate`, or the path of a saved one. It gives the cap, the
            cost and `padded`.
        num_replicas: the number of ranks. By default that of `process_group`, else of a
            framework's device mesh, of the default group or of the launcher's environment,
            looked up when the sampler is used.
        rank: this process's, by default found in the same way.
        process_group: the data-parallel group. It is only asked for its size and rank.
        **options: any other of `Plan`'s, and those of `read_sizes` or `sizes_of`, such as
            `column`. Beside a `Plan`, only `algorithm`.
    """

    # Most frameworks that see a `batch_size` rebuild the sampler, or trim its batches.
    batch_size: Any = IfHostExpects()

    def __init__(
        self,
        dataset_or_sizes: Any,
        *,
        measure: Callable[[Any], Any] | str | Sequence[str] | None = None,
        calibration: Calibration | str | os.PathLike[str] | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        ranks = Ranks(num_replicas, rank, process_group)
        calibration = as_calibration(calibration)
        # A user who names this option accepts fillers, so training without weights is not refused.
        asks_for_fillers = options.get("remainder") == "fill"
        if isinstance(dataset_or_sizes, Plan):
            if _changes_plan(dataset_or_sizes, options) or measure or calibration:
                raise PlanError("A Plan has its options already. Pass only the ranks beside it.")
            self._plan = _with_algorithm(dataset_or_sizes, options.get("algorithm"))
            provenance = Provenance()
        else:
            size = ranks.likely_size
            sizes, options, source = plan_arguments(
                dataset_or_sizes, measure, options, calibration, size
            )
            self._plan = Plan(sizes, num_replicas=size, **options)
            provenance = Provenance(source, measured=callable(measure), calibration=calibration)
        self._cursor = Cursor(view_of(self._plan), ranks, provenance)
        self._cursor.knows_of_fillers = asks_for_fillers
        _guard_against_ray()
        if ranks.settled:  # the ranks are final, so check them and log the plan at once
            self._cursor.settled()

    @property
    def plan(self) -> Plan:
        """The plan of ordinary epochs, for this job's ranks."""
        view = self._cursor.plan
        if view_of(self._plan) is not view:  # the ranks or a loaded state have changed the plan
            self._plan = plan_of(view)
        return self._plan

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel ranks."""
        return self._cursor.ranks.likely_size

    @property
    def rank(self) -> int:
        """This process's data-parallel rank."""
        _, rank = self._cursor.ranks.resolve()
        return rank

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self._cursor.epoch

    @property
    def start_step(self) -> int:
        """The optimiser step at which the pass under way began, or else the next will."""
        return self._cursor.in_force().start_step

    @property
    def sampler(self) -> "DistributedBatchSampler":
        """This sampler. Lightning and Accelerate call `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        """Return this rank's batches in the whole of the current epoch, also after a resume."""
        host = find_host()
        host.check_sharing(self.num_replicas)
        host.note_length(self._cursor)
        return self._cursor.length()

    def __iter__(self) -> Iterator[list[int]]:
        """Return the next pass: a list of indices for each of this rank's batches."""
        find_host().check_sharing(self.num_replicas)
        # Loaders make iterators that they never advance. So only note that there is a new one: the
        # position moves when its first batch is drawn.
        self._cursor.position.renewed = True
        return self._cursor.serve()

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass, and the optimiser step at which that pass starts.

        Without `start_step` a new epoch starts at 0, and the current one keeps its position.
        """
        self._cursor.set_epoch(epoch, start_step)

    def loss_weights(
        self,
        unit: str = "samples",
        over: Literal["epoch", "step"] = "epoch",
        *,
        across_ranks: bool = False,
    ) -> NDArray[np.float64]:
        """Return a loss weight for each batch of this pass: after a resume, for those left.

        The arguments are those of `Plan.loss_weights`.
        """
        cursor = self._cursor.settled()
        # Once a new iterator exists, the caller means the pass that it will serve.
        position = cursor.next_pass() if cursor.position.renewed else cursor.position
        return cursor.loss_weights(position, unit, over, across_ranks)

    def left_out(self) -> NDArray[np.int64]:
        """Return the samples that this epoch does not serve, as `Plan.left_out` does.

        After a resume, they include what the new options leave out.
        """
        return self._cursor.settled().position.epoch_plan.left_out()

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """Return the position as plain JSON data, which any rank can load.

        A DataLoader with workers draws batches ahead of training, so pass `steps_done`: the
        optimiser steps finished in this epoch, those before a resume included. torchdata's
        `StatefulDataLoader` does not need it.
        """
        cursor = self._cursor.settled()
        position = cursor.in_force()
        if steps_done is None:
            has_run_out = position.phase is Phase.EXHAUSTED
            return cursor.state_at(position, position.drawn, finished=has_run_out)
        # The steps are those of the latest pass, even if an iterator for the next exists already.
        if whole("steps_done", steps_done) >= cursor.position.epoch_plan.first_step:
            position = cursor.position
        return cursor.state_at(position, position.epoch_plan.batches_in("steps_done", steps_done))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass. A refused state changes nothing.

        Under other ranks, accumulation, bounds or workers, that pass has the unseen samples.
        The sampler takes the state's algorithm, unless one was named.
        """
        plan, position = self._cursor.loaded(state)
        # torchdata loads the state only after the training loop has set the next epoch. A state
        # of a finished epoch must then not take the sampler back.
        stored_epoch = position.epoch_plan.epoch
        # Under remainder="uneven" this rank may run out before the epoch's finish. That counts as
        # finished only if the loop has gone on to the very next epoch.
        end = position.end(self.rank) if self.epoch == stored_epoch + 1 else position.finish
        moved_on = self._cursor.epoch_use is EpochUse.JUST_SET and stored_epoch != self.epoch
        if position.start >= end and moved_on:
            position = Position.at(EpochPlan.ordinary(plan, self.epoch))
        self._cursor.go_to(plan, position)

    def check_ranks(self, process_group: Any = None) -> None:
        """Raise `PlanError` on every rank if their samplers differ, and name what does.

        This is the only method that communicates: call it on all processes of `process_group`,
        by default all of the job's.
        """
        check_agreement(self._cursor.facts(), self.rank, process_group)

    def __copy__(self) -> "DistributedBatchSampler":
        """Return a sampler of the same plan, whose position is its own."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _cursor=self._cursor.copy())
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Return the plan's inputs, the stored state, and whatever a subclass has added."""
        cursor = self._cursor
        return {**vars(self), "_plan": plan_of(cursor.plan_so_far), "_cursor": cursor.as_data()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        plan = view_of(state["_plan"])
        if "_cursor" not in state:  # it was pickled by evenbatch 0.1
            state = upgraded_sampler(state, plan.options.accumulation_steps)
        vars(self).update(state)
        self._cursor = Cursor.from_data(plan, state["_cursor"])
        _guard_against_ray()


def _with_algorithm(plan: Plan, algorithm: Any) -> Plan:
    """Return the plan under the algorithm that the user has named, or as it is for None."""
    if algorithm is None:
        return plan
    return plan_of(view_of(plan).with_algorithm(known_algorithm(algorithm), "named"))


def _changes_plan(plan: Plan, options: Mapping[str, Any]) -> bool:
    """Return whether these options hold more than an algorithm and the plan's own remainder."""
    remainder = view_of(plan).options.remainder
    others = options.keys() - {"algorithm", "remainder"}
    return bool(others) or options.get("remainder", remainder) != remainder


def _guard_against_ray() -> None:
    """In a worker of Ray Train, keep Ray from putting a sampler of its own in place of ours."""
    if "ray.train.torch" in sys.modules:
        importlib.import_module("evenbatch.integrations._ray").keep_our_samplers()


def cursor_of(sampler: DistributedBatchSampler) -> Cursor:
    """Return a sampler's cursor. This is for the rest of the package, and is not public."""
    return sampler._cursor  # noqa: SLF001
