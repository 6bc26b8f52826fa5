"""The batch sampler: a plan, an epoch and a position in it."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

try:
    from torch.utils.data import Sampler
except ImportError as error:
    raise ImportError(
        "DistributedBatchSampler needs PyTorch: pip install torch. Plan works without it."
    ) from error

from . import _state
from ._ranks import Ranks
from .planning._options import whole
from .planning._plan import Plan
from .sizes._dataset import plan_arguments

__all__ = ["DistributedBatchSampler"]

_log = logging.getLogger("evenbatch")


class DistributedBatchSampler(Sampler[list[int]]):
    """This rank's batches of a `Plan`, for `DataLoader(dataset, batch_sampler=...)`.

    >>> sampler = DistributedBatchSampler([6, 4, 6, 4], max_total=10)
    >>> sampler.set_epoch(3)
    >>> len(sampler), sorted(index for batch in sampler for index in batch)
    (2, [0, 1, 2, 3])

    Args:
        dataset_or_sizes: a dataset that `sizes_of` understands, or sizes as for `Plan`.
        measure: for any other dataset, a function that gives a sample's size; see `sizes_of`.
        num_replicas, rank: by default those of `process_group`, else of the default group,
            else from the launcher's environment, looked up when the sampler is used.
        process_group: the data-parallel group. It is only asked for its size and rank.
        **options: any other of `Plan`'s.
    """

    # There is no `batch_size` attribute on purpose: frameworks that see one rebuild or trim.

    def __init__(
        self,
        dataset_or_sizes: Any,
        *,
        measure: Callable[[Any], Any] | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        self._ranks = Ranks(num_replicas, rank, process_group)
        sizes, options = plan_arguments(dataset_or_sizes, measure, options)
        self._plan = Plan(sizes, num_replicas=self._ranks.likely_size, **options)
        self._announced: Plan | None = None
        self._epoch = 0
        self._start = 0  # the batch at which the next pass begins
        self._position = 0  # batches of this epoch that have been handed out or skipped
        self._epoch_unused = False  # set_epoch was called, and no batch drawn since
        if self._ranks.settled:
            self._current()

    @property
    def plan(self) -> Plan:
        return self._current()[0]

    @property
    def num_replicas(self) -> int:
        return self._ranks.resolve()[0]

    @property
    def rank(self) -> int:
        return self._ranks.resolve()[1]

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def sampler(self) -> "DistributedBatchSampler":
        """Itself. Lightning and Accelerate call `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        plan, rank = self._current()
        return plan._length(rank)

    def __iter__(self) -> Iterator[list[int]]:
        # Loaders make iterators that they never advance, so nothing is spent until the first next.
        self._position = self._start
        return self._serve()

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass, and the optimiser step at which that pass starts.

        Without `start_step` a new epoch starts at 0, and the current one keeps a loaded position.
        """
        epoch = whole("epoch", epoch, 0)
        if start_step is not None:
            self._start = self._batches_in("start_step", start_step)
        elif epoch != self._epoch:
            self._start = 0
        self._epoch, self._position, self._epoch_unused = epoch, self._start, True

    def loss_weights(
        self, unit: str = "samples", over: Literal["epoch", "step"] = "epoch"
    ) -> NDArray[np.float64]:
        """`Plan.loss_weights` for this rank's whole epoch, also after a resume."""
        plan, rank = self._current()
        return plan.loss_weights(self._epoch, rank, unit, over)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position as plain JSON data, which any rank can load.

        A DataLoader with workers draws batches ahead of training, so pass `steps_done`: the
        optimiser steps finished in this epoch. torchdata's `StatefulDataLoader` does not need it.
        """
        plan = self.plan
        if steps_done is not None:
            position = self._batches_in("steps_done", steps_done)
        elif self._position and self._position >= len(self):
            position = self._batches_in("steps_done", plan.num_steps)
        else:
            position = self._position
        return _state.dump(plan, self._epoch, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass. A refused state changes nothing."""
        epoch, position = _state.load(self.plan, state)
        finished = position == self._batches_in("steps_done", self.plan.num_steps)
        # torchdata loads the state only after the training loop has set the next epoch.
        if finished and self._epoch_unused and epoch != self._epoch:
            return
        self._epoch, self._start, self._position = epoch, position, position

    def _batches_in(self, name: str, steps: int) -> int:
        plan = self.plan
        return whole(name, steps, 0, plan.num_steps) * plan._problem.options.accumulation_steps

    def _serve(self) -> Iterator[list[int]]:
        plan, rank = self._current()
        start, self._start, self._epoch_unused = self._start, 0, False
        step, skip = divmod(start, plan._problem.options.accumulation_steps)
        batches = itertools.islice(plan.batches(self._epoch, rank, step), skip, None)
        for position, batch in enumerate(batches, start + 1):
            self._position = position
            yield batch.tolist()

    def _current(self) -> tuple[Plan, int]:
        size, rank = self._ranks.resolve()
        if size != self._plan._problem.options.num_replicas:
            self._plan = self._plan._for_ranks(size)
        if self._announced is not self._plan:
            self._announced = self._plan
            if rank == 0:
                _announce(self._plan)
        return self._plan, rank


def _announce(plan: Plan) -> None:
    left_out, samples = len(plan.left_out()), len(plan._problem.samples)
    level = logging.WARNING if left_out else logging.INFO
    if not _log.isEnabledFor(level):
        return
    stats, exact = plan._glance()
    about = "" if exact else "about "
    fill = "" if stats.fill is None else f"fill {about}{stats.fill:.3f}, "
    fillers = 0 if plan._filler is None else plan._schedule.holes
    _log.log(
        level,
        f"evenbatch: {plan.num_steps:,} steps an epoch for {plan._problem.options.lane_words()}, "
        f"{fill}balance {about}{stats.balance:.3f}, {left_out:,} of {samples:,} samples left out "
        f"({100 * left_out / samples:.3g}%)" + (f", {fillers:,} filler batches" if fillers else ""),
    )
