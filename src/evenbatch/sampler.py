"""The batch sampler: a plan, an epoch and a position in it."""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from . import _state
from ._agreement import check_agreement
from ._arguments import plan_arguments
from ._callers import calling
from ._course import Course
from ._errors import PlanError
from ._ranks import Ranks
from .calibration._result import Calibration
from .planning._options import whole
from .planning._plan import Plan

__all__ = ["DistributedBatchSampler"]

_log = logging.getLogger("evenbatch")


class DistributedBatchSampler(Sampler[list[int]]):
    """This rank's batches of a `Plan`, for `DataLoader(dataset, batch_sampler=...)`.

    >>> sampler = DistributedBatchSampler([6, 4, 6, 4], max_total=10)
    >>> sampler.set_epoch(3)
    >>> len(sampler), sorted(index for batch in sampler for index in batch)
    (2, [0, 1, 2, 3])

    Args:
        dataset_or_sizes: a dataset that `sizes_of` understands, sizes as for `Plan`, a path for
            `read_sizes`, or a `Plan`, which is adapted if it is for another number of ranks.
        measure: for any other dataset, a function that gives a sample's size; see `sizes_of`.
        calibration: the result of `calibrate`, which gives the cap, the cost and `padded`.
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
        calibration: Calibration | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        self._ranks = Ranks(num_replicas, rank, process_group)
        if not isinstance(dataset_or_sizes, Plan):
            sizes, options = plan_arguments(dataset_or_sizes, measure, options, calibration)
            self._plan = Plan(sizes, num_replicas=self._ranks.likely_size, **options)
        elif options or measure or calibration:
            raise PlanError("A Plan has its options already. Pass only the ranks beside it.")
        else:
            self._plan = dataset_or_sizes
        self._announced: Plan | None = None
        self._course = Course.ordinary(self._plan, 0)
        # Positions count this rank's batches from the start of the epoch.
        self._start = 0  # of the pass under way, or else of the next
        self._position = 0
        self._begun = False  # a batch has been asked for since `_start` was set
        self._epoch_unused = False  # set_epoch was called, and no batch drawn since
        self._replays = 0  # finished passes, or -1 once set_epoch has been called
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
        return self._course.epoch

    @property
    def start_step(self) -> int:
        """The optimiser step at which the pass under way began, or else the next will."""
        return self._start // self._micro

    @property
    def sampler(self) -> "DistributedBatchSampler":
        """Itself. Lightning and Accelerate call `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        self._refuse_second_sharding()
        plan, rank = self._current()
        return plan._length(rank)

    def __iter__(self) -> Iterator[list[int]]:
        # Loaders make iterators that they never advance, so a start is spent only by a batch.
        self._refuse_second_sharding()
        if self._begun:
            self._go_to(Course.ordinary(self.plan, self.epoch), 0)
        return self._serve()

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass, and the optimiser step at which that pass starts.

        Without `start_step` a new epoch starts at 0, and the current one keeps its position.
        """
        epoch = whole("epoch", epoch, 0)
        if start_step is not None:
            plan, course = self.plan, self._course
            if epoch != self.epoch or whole("start_step", start_step, 0) < course.first_step:
                course = Course.ordinary(plan, epoch)
            self._go_to(course, self._batches_in(course, "start_step", start_step))
        elif epoch != self.epoch:
            self._go_to(Course.ordinary(self._plan, epoch), 0)
        self._epoch_unused, self._replays = True, -1

    def loss_weights(
        self, unit: str = "samples", over: Literal["epoch", "step"] = "epoch"
    ) -> NDArray[np.float64]:
        """`Plan.loss_weights` for the batches of this pass: after a resume, for those left."""
        rank, course = self._current()[1], self._course
        weights = course.plan.loss_weights(course.epoch, rank, unit, over)
        return weights[self._start - course.first_step * self._micro :]

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position as plain JSON data, which any rank can load.

        A DataLoader with workers draws batches ahead of training, so pass `steps_done`: the
        optimiser steps finished in this epoch, those before a resume included. torchdata's
        `StatefulDataLoader` does not need it.
        """
        self._current()
        if steps_done is None:
            return self._state_at(self._position)
        return self._state_at(self._batches_in(self._course, "steps_done", steps_done))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass. A refused state changes nothing.

        Under other ranks, accumulation, bounds or workers, that pass has the unseen samples.
        """
        course, position = self._loaded(state)
        # torchdata loads the state only after the training loop has set the next epoch.
        finished = position == course.last_step * self._micro
        if not (finished and self._epoch_unused and course.epoch != self.epoch):
            self._go_to(course, position)

    def check_ranks(self, process_group: Any = None) -> None:
        """Raise `PlanError` on every rank if their samplers differ, and name what does.

        This is the only method that communicates: call it on all processes of `process_group`,
        by default all of the job's.
        """
        plan, rank = self._current()
        facts = {**_state.described(plan), **plan._problem.options.as_data()}
        check_agreement(
            {**facts, "epoch": self.epoch, "position": self._start}, rank, process_group
        )

    @property
    def _micro(self) -> int:
        return self._plan._problem.options.accumulation_steps

    def _loaded(self, state: Mapping[str, Any]) -> tuple[Course, int]:
        return _state.load(self.plan, state)

    def _go_to(self, course: Course, position: int) -> None:
        self._course, self._start, self._position, self._begun = course, position, position, False

    def _state_at(self, position: int) -> dict[str, Any]:
        plan, course = self.plan, self._course
        # Under remainder="uneven" ranks end at different batches, but must save the same.
        if position and position >= self._end():
            position = course.last_step * self._micro
        return _state.dump(plan, course, position)

    def _end(self) -> int:
        return self._course.first_step * self._micro + self._course.plan._length(self.rank)

    def _batches_in(self, course: Course, name: str, steps: int) -> int:
        return whole(name, steps, course.first_step, course.last_step) * self._micro

    def _batches(self, course: Course, start: int) -> Iterator[NDArray[np.int64]]:
        step, skip = divmod(start, self._micro)
        batches = course.plan.batches(course.epoch, self.rank, step - course.first_step)
        return itertools.islice(batches, skip, None)

    def _serve(self) -> Iterator[list[int]]:
        if self._current()[0]._problem.options.shuffle and self._replays == 1:
            warnings.warn(
                "This pass repeats the previous one's batches. Call set_epoch(epoch) on the "
                "sampler before each epoch, or pass shuffle=False if that is meant.",
                stacklevel=2,
            )
        if self._begun:
            self._go_to(Course.ordinary(self._plan, self.epoch), 0)
        course, end = self._course, self._end()
        for position, batch in enumerate(self._batches(course, self._start), self._start + 1):
            if course is self._course:
                self._position, self._begun, self._epoch_unused = position, True, False
            self._replays += self._replays >= 0 and position == end
            yield batch.tolist()

    def _current(self) -> tuple[Plan, int]:
        size, rank = self._ranks.resolve()
        options = self._plan._problem.options
        if size != options.num_replicas:
            # A position that was loaded before the ranks were known is carried over.
            plan = self._plan._with_options(options.with_ranks(size))
            place = Course.ordinary(plan, self.epoch), 0
            if self._start and not self._begun:
                place = _state.load(plan, _state.dump(self._plan, self._course, self._start))
            self._plan = plan
            self._go_to(*place)
        if self._announced is not self._plan:
            self._announced = self._plan
            if rank == 0:
                _announce(self._plan)
        return self._plan, rank

    def _refuse_second_sharding(self) -> None:
        shard = calling("BatchSamplerShard")
        if shard is not None and shard.num_processes > 1 and self.num_replicas > 1:
            raise PlanError(
                "Accelerate is sharing out batches that are already this rank's, which would lose "
                f"{1 - 1 / shard.num_processes:.0%} of the data. Instead of accelerator.prepare("
                "loader), use evenbatch.integrations.accelerate.prepare(accelerator, loader); with "
                "transformers, use evenbatch.integrations.transformers.EvenBatchTrainer."
            )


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
