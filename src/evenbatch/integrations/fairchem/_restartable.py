"""The base class of both of fairchem's drop-ins: all that a unit needs of a sampler.

fairchem makes its samplers before it has a model or has read a checkpoint. So when a unit starts,
`_starting` may have the sampler plan again, through the methods here.

Words used here:
- A unit is fairchem's object that trains or evaluates a model, as a Lightning module does.
- A pass is one loop over the sampler. Its cursor holds the plan, and the position in that.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- An algorithm is a numbered version of the planner. A stored run goes on with its own.
- Ties are neighbours beyond `max_neighbors` that a model keeps, being as near as the last one.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...calibration import Calibration
from ...sampler import DistributedBatchSampler
from .._fillers import without_filler_warnings


class Restartable(DistributedBatchSampler):
    """A sampler that can start at any step as fairchem's do, and plan again when a unit starts.

    Attributes:
        start_iter: the step at which every pass starts.
        weighted: a unit multiplies its losses by our weights.
        watch: a training unit logs where the time went after each epoch.
    """

    start_iter = 0
    weighted = False
    watch = False
    _is_in_unit = False  # a unit with our hooks has started with this sampler
    _may_change_algorithm = False  # the user has named none
    # Set if edges were counted with tied neighbours. It holds the arguments to count them again
    # without those, `(cutoff, max_neighbors)`, and then the options to plan with.
    _without_ties: Any = None
    # Under a memory limit: the options to plan with, until the model has been measured.
    _unplanned: dict[str, Any] | None = None
    _memory_limit: int | None = None
    _measured: Calibration | None = None  # the model's memory and time, once measured

    def _while_planning(self) -> AbstractContextManager[None]:
        """Return a context that silences warnings of fillers, if a unit will weight the losses."""
        if self.weighted and "fairchem.core" in sys.modules:
            return without_filler_warnings()
        return nullcontext()

    def _count_without_ties(self) -> None:
        """Count edges as evenbatch 0.3 did. Without a cap on edges, there is nothing to change."""

    def _take_algorithm(self, algorithm: int) -> None:
        """Plan with the algorithm of the run that is starting, unless the user has named one.

        Only a training unit knows whether the run is new. Until then the first algorithm holds.
        """
        if not self._may_change_algorithm:
            return
        if self._unplanned:  # the plan is still to be made, so change only its options
            self._unplanned["algorithm"] = algorithm
        elif algorithm != self.plan.algorithm:
            ranks: dict[str, Any] = {"num_replicas": self.num_replicas, "rank": self.rank}
            with self._while_planning():
                DistributedBatchSampler.__init__(self, self.plan, algorithm=algorithm, **ranks)

    def set_epoch_and_start_iteration(self, epoch: int, start_iter: int) -> None:
        """Start every pass at step `start_iter` of `epoch`, until either is set again."""
        super().set_epoch(epoch, start_iter)
        self.start_iter = start_iter
        self._follow_start_iter()

    def _follow_start_iter(self) -> None:
        """Tell the cursor the batch at which each pass starts, which follows from `start_iter`."""
        # The cursor counts in batches, and `stride` is how many it allows for each step.
        self._cursor.restart_at = self.start_iter * self._cursor.plan_so_far.options.stride

    def state_after(self, steps: int) -> dict[str, Any]:
        """Return the state after fairchem's count of steps, which may go past the epoch's end."""
        return self.state_dict(min(steps, self._cursor.position.epoch_plan.last_step))

    def __iter__(self) -> Iterator[list[int]]:
        self._follow_start_iter()  # fairchem's callers may have assigned `start_iter`
        return super().__iter__()

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass. Another epoch, or a step, ends any `start_iter`."""
        if epoch != self.epoch or start_step is not None:
            self.start_iter = 0
            self._cursor.restart_at = 0
        super().set_epoch(epoch, start_step)
