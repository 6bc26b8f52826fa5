"""The batch sampler: a plan, an epoch and a position in it."""

import dataclasses
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Sampler

from . import _state
from ._agreement import check_agreement
from ._arguments import plan_arguments
from ._callers import lightning_trainer, sharding_caller
from ._course import Course
from ._errors import PlanError
from ._position import EpochUse, Phase, Position
from ._ranks import Ranks
from ._versions import check_version
from .calibration._result import MEMORY, Calibration
from .planning._options import known_algorithm, whole
from .planning._plan import Plan

check_version("torch", torch)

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
            For a path, the `measure` of `read_sizes`.
        calibration: the result of `calibrate`, which gives the cap, the cost and `padded`.
        num_replicas, rank: by default those of `process_group`, else of the default group,
            else from the launcher's environment, looked up when the sampler is used.
        process_group: the data-parallel group. It is only asked for its size and rank.
        **options: any other of `Plan`'s, and those of `read_sizes` or `sizes_of`, such as
            `column`. Beside a `Plan`, only `algorithm`.
    """

    # There is no `batch_size` attribute on purpose: frameworks that see one rebuild or trim.

    _source: str | None = None  # where the sizes come from
    _measured = False  # they were measured on the dataset, and have been spot-checked
    _calibration: Calibration | None = None
    _length_given_for: int | None = None  # the ranks that `len` assumed, before they were known
    _warned: frozenset[str] = frozenset()

    def __init__(
        self,
        dataset_or_sizes: Any,
        *,
        measure: Callable[[Any], Any] | str | None = None,
        calibration: Calibration | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        self._ranks = Ranks(num_replicas, rank, process_group)
        if not isinstance(dataset_or_sizes, Plan):
            ranks = self._ranks.likely_size
            sizes, options, self._source = plan_arguments(
                dataset_or_sizes, measure, options, calibration, ranks
            )
            self._plan = Plan(sizes, num_replicas=ranks, **options)
            self._measured, self._calibration = callable(measure), calibration
        elif options.keys() - {"algorithm"} or measure or calibration:
            raise PlanError("A Plan has its options already. Pass only the ranks beside it.")
        elif (algorithm := options.get("algorithm")) is not None:
            self._plan = dataset_or_sizes._with_algorithm(known_algorithm(algorithm), "named")
        else:
            self._plan = dataset_or_sizes
        self._announced: Plan | None = None
        self._position = Position.at(Course.ordinary(self._plan, 0))
        self._epoch_use = EpochUse.NEVER_SET
        if self._ranks.settled:
            self._current()

    @property
    def plan(self) -> Plan:
        self._adapt(self._ranks.likely_size)
        return self._plan

    @property
    def num_replicas(self) -> int:
        return self._ranks.likely_size

    @property
    def rank(self) -> int:
        return self._ranks.resolve()[1]

    @property
    def epoch(self) -> int:
        return self._position.course.epoch

    @property
    def start_step(self) -> int:
        """The optimiser step at which the pass under way began, or else the next will."""
        return self._in_force().start // self._micro

    @property
    def sampler(self) -> "DistributedBatchSampler":
        """Itself. Lightning and Accelerate call `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        self._refuse_second_sharding()
        plan = self.plan
        if not self._ranks.settled:
            self._length_given_for = self._ranks.likely_size
        # Only under remainder="uneven" does the length depend on the rank.
        return plan._length(self.rank if plan._problem.options.remainder == "uneven" else 0)

    def __iter__(self) -> Iterator[list[int]]:
        # Loaders make iterators that they never advance, so a start is spent only by a batch.
        self._refuse_second_sharding()
        self._position.renewed = True
        return self._serve()

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass, and the optimiser step at which that pass starts.

        Without `start_step` a new epoch starts at 0, and the current one keeps its position.
        """
        epoch = whole("epoch", epoch, 0)
        if start_step is not None:
            plan, course = self.plan, self._position.course
            step = whole("start_step", start_step, 0)
            if epoch != self.epoch or not course.earlier or step < course.first_step:
                course = self._ordinary(epoch)
            position = Position.at(course, self._batches_in(course, "start_step", step))
            if step and not course.earlier:
                plan._warn_if_algorithm_matters(epoch)
            self._position = position
        elif epoch != self.epoch:
            self._position = Position.at(Course.ordinary(self._plan, epoch))
        self._epoch_use = EpochUse.JUST_SET

    def loss_weights(
        self,
        unit: str = "samples",
        over: Literal["epoch", "step"] = "epoch",
        *,
        across_ranks: bool = False,
    ) -> NDArray[np.float64]:
        """`Plan.loss_weights` for the batches of this pass: after a resume, for those left."""
        rank, position = self._current()[1], self._position
        if position.renewed:
            position = self._next_pass()
        course = position.course
        weights = course.plan.loss_weights(
            course.epoch, rank, unit, over, across_ranks=across_ranks
        )
        return weights[position.start - course.first_step * self._micro :]

    def left_out(self) -> NDArray[np.int64]:
        """`Plan.left_out` for this epoch. After a resume, it has what the new options leave out."""
        self._current()
        return self._position.course.left_out()

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position as plain JSON data, which any rank can load.

        A DataLoader with workers draws batches ahead of training, so pass `steps_done`: the
        optimiser steps finished in this epoch, those before a resume included. torchdata's
        `StatefulDataLoader` does not need it.
        """
        self._current()
        position = self._in_force()
        if steps_done is None:
            return self._state_at(position, position.drawn, position.phase is Phase.EXHAUSTED)
        if whole("steps_done", steps_done) >= self._position.course.first_step:
            position = self._position
        return self._state_at(position, self._batches_in(position.course, "steps_done", steps_done))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass. A refused state changes nothing.

        Under other ranks, accumulation, bounds or workers, that pass has the unseen samples.
        The sampler takes the state's algorithm, unless one was named.
        """
        plan, position = self._loaded(state)
        # torchdata loads the state only after the training loop has set the next epoch.
        epoch = position.course.epoch
        end = position.end(self.rank) if self.epoch == epoch + 1 else position.finish
        if position.start >= end and self._epoch_use is EpochUse.JUST_SET and epoch != self.epoch:
            position = Position.at(Course.ordinary(plan, self.epoch))
        self._go_to(plan, position)

    def check_ranks(self, process_group: Any = None) -> None:
        """Raise `PlanError` on every rank if their samplers differ, and name what does.

        This is the only method that communicates: call it on all processes of `process_group`,
        by default all of the job's.
        """
        plan, rank = self._current()
        facts = {**_state.described(plan._problem), **plan._problem.options.as_data()}
        check_agreement(
            {**facts, "epoch": self.epoch, "position": self._position.start}, rank, process_group
        )

    @property
    def _micro(self) -> int:
        return self._plan._problem.options.accumulation_steps

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_begun" in state:  # evenbatch 0.1 pickled the position as loose counters
            course, start = (vars(self).pop(name) for name in ("_course", "_start"))
            start = 0 if state["_begun"] else start
            stored = _state.from_old_pickle(self._plan, course, start, state["_begun"])
            self._position, self._epoch_use = Position.at(*stored), EpochUse.USED

    def _loaded(self, state: Mapping[str, Any]) -> tuple[Plan, Position]:
        plan, course, start = _state.load(self.plan, state)
        return plan, Position.at(course, start)

    def _go_to(self, plan: Plan, position: Position) -> None:
        if self._announced is self._plan and plan.num_steps == self._plan.num_steps:
            self._announced = plan
        self._plan, self._position = plan, position
        course = position.course
        if course.unplanned is not None and self.rank == 0 and len(left_out := course.left_out()):
            _log.warning(
                f"evenbatch: after this restart, epoch {course.epoch} leaves out {len(left_out):,} "
                f"of {len(plan._problem.samples):,} samples; sampler.left_out() lists them"
            )

    def _ordinary(self, epoch: int) -> Course:
        """The epoch from its start. The current course serves if it is that, with what it knows."""
        course = self._position.course
        same = course.epoch == epoch and course.plan is self._plan and course.unplanned is None
        return course if same else Course.ordinary(self._plan, epoch)

    def _next_pass(self) -> Position:
        """Where an iterator would begin, were it first advanced now."""
        position = self._position
        return (
            position if position.phase is Phase.WAITING else Position.at(self._ordinary(self.epoch))
        )

    def _in_force(self) -> Position:
        """The pass under way. One that has run out gives way once a new iterator exists."""
        position = self._position
        over = position.renewed and position.phase is Phase.EXHAUSTED
        return self._next_pass() if over else position

    def _state_at(self, position: Position, batches: int, finished: bool = False) -> dict[str, Any]:
        # Under remainder="uneven" ranks end at different batches, but must save the same.
        if finished or batches >= position.end(0):
            batches = position.finish
        return _state.dump(self.plan, position.course, batches)

    def _batches_in(self, course: Course, name: str, steps: int) -> int:
        return whole(name, steps, course.first_step, course.last_step) * self._micro

    def _batches(self, position: Position) -> Iterator[NDArray[np.int64]]:
        course, (step, skip) = position.course, divmod(position.start, self._micro)
        batches = course.plan._batches(course.epoch, self.rank, step - course.first_step)
        return itertools.islice(batches, skip, None)

    def _serve(self) -> Iterator[list[int]]:
        plan, rank = self._current()
        if self._epoch_use is EpochUse.NEVER_SET_AND_SERVED and plan._problem.options.shuffle:
            self._epoch_use = EpochUse.USED
            warnings.warn(
                "This pass repeats the previous one's batches. Call set_epoch(epoch) on the "
                "sampler before each epoch, or pass shuffle=False if that is meant.",
                stacklevel=2,
            )
        self._warn_of_doubtful_passes()
        self._position = position = self._next_pass()
        end = position.end(rank)
        for drawn, batch in enumerate(self._batches(position), position.start + 1):
            position.drawn, position.phase, position.renewed = drawn, Phase.SERVING, False
            if self._epoch_use is EpochUse.JUST_SET and position is self._position:
                self._epoch_use = EpochUse.USED
            elif self._epoch_use is EpochUse.NEVER_SET and drawn == end:
                self._epoch_use = EpochUse.NEVER_SET_AND_SERVED
            yield batch.tolist()
        if position.phase is Phase.SERVING:
            position.phase, position.renewed = Phase.EXHAUSTED, False

    def _current(self) -> tuple[Plan, int]:
        size, rank = self._ranks.resolve()
        self._adapt(size)
        if self._announced is not self._plan:
            self._announced = self._plan
            if rank == 0:
                _announce(self._plan, self._source)
        return self._plan, rank

    def _adapt(self, size: int) -> None:
        """Plan anew if the number of ranks has turned out to be another."""
        before = self._plan._problem.options
        if size == before.num_replicas:
            return
        options = before.with_ranks(size)
        if self._calibration is not None:
            caps = self._calibration.max_total_for(size, options.accumulation_steps)
            own = self._calibration.max_total_for(before.num_replicas, options.accumulation_steps)
            if (given := options.max_total or {}).get(MEMORY) == own[MEMORY]:
                options = dataclasses.replace(options, max_total=given | caps)
        plan, old = self._plan._with_options(options), self._position
        if self._length_given_for == before.num_replicas and plan.num_steps != self._plan.num_steps:
            self._warn_once(
                f"len() was {self._plan._length(0):,} when this process did not know of the other "
                f"ranks yet, and is {plan._length(0):,} on {size} ranks. A schedule that was sized "
                f"from it is wrong. Pass num_replicas={size}, or ask once training has begun."
            )
        position = Position.at(Course.ordinary(plan, self.epoch))
        if old.start and old.phase is Phase.WAITING:  # it was loaded before the ranks were known
            plan, course, start = _state.load(plan, _state.dump(self._plan, old.course, old.start))
            position = Position.at(course, start)
        self._plan, self._position = plan, position

    def _warn_of_doubtful_passes(self) -> None:
        if self._ranks.rests_on_launcher:
            self._warn_once(
                f"This pass holds only this rank's share of the data, one of {self.num_replicas}, "
                "going by the launcher's variables: there is no process group yet. Statistics from "
                "it would differ between ranks. For all of the data, pass num_replicas=1; for the "
                "share, pass num_replicas and rank, or call init_process_group first."
            )
        trainer = lightning_trainer()
        if (
            trainer
            and trainer.overfit_batches
            and trainer.training
            and self._plan._problem.options.shuffle
        ):
            self._warn_once(
                "overfit_batches needs the same batches in every epoch. Pass shuffle=False to the "
                "sampler."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warnings.warn(message, stacklevel=4)

    def _refuse_second_sharding(self) -> None:
        if (shards := sharding_caller()) and self.num_replicas > 1:
            raise PlanError(
                "Accelerate is sharing out batches that are already this rank's, which would lose "
                f"{1 - 1 / shards:.0%} of the data. Instead of accelerator.prepare("
                "loader), use evenbatch.integrations.accelerate.prepare(accelerator, loader); with "
                "transformers, use evenbatch.integrations.transformers.EvenBatchTrainer."
            )


def _announce(plan: Plan, source: str | None) -> None:
    left_out, samples = len(plan.left_out()), len(plan._problem.samples)
    level = logging.WARNING if left_out else logging.INFO
    if not _log.isEnabledFor(level):
        return
    stats, exact = plan._glance()
    about = "" if exact else "about "
    fill = "" if stats.fill is None else f"fill {about}{stats.fill:.3f}, "
    fillers = plan._fillers
    _log.log(
        level,
        f"evenbatch: {plan.num_steps:,} steps an epoch for {plan._problem.options.lane_words()}, "
        f"{fill}balance {about}{stats.balance:.3f}, {left_out:,} of {samples:,} samples left out "
        f"({100 * left_out / samples:.3g}%)"
        + (f", {fillers:,} filler batches" if fillers else "")
        + (f"; sizes from {source}" if source else ""),
    )
