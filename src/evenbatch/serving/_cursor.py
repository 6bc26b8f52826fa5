"""A plan, the ranks that it is served to, and the position in it: all that a sampler remembers.

The sampler, the loader and the integrations all work through this one object.

- A *pass* is one iteration over the sampler.
- The *ordinary* plan is that of a whole epoch. After a restart under other options, the rest of
  that one epoch has a plan of its own, `position.epoch_plan`. Its `first_step` is the number of
  steps that were taken before, and `earlier` describes those.
- A *position* in an epoch is a number: `stride` for each finished optimiser step, plus this rank's
  batches of the next step. A `Position` holds such numbers for one pass.
- A *filler* is a batch of loss weight 0 that only keeps the ranks in step.
- A *state* is the plain data that a checkpoint holds of a sampler.
"""

import copy
import dataclasses
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..calibration import MEMORY, Calibration
from ..planning import (
    EpochPlan,
    Options,
    PlanView,
    described_problem,
    dump_state,
    load_state,
    loss_weights,
    position_in,
    whole,
)
from ..support import VERSION, PlanError, count_of
from ._host import find_host
from ._position import EpochUse, Phase, Position
from ._ranks import Ranks
from ._unweighted import refused_in_training

_MOST_EMPTY_PASSES = 4  # torchdata may make two iterators, for each of Lightning's two
_log = logging.getLogger("evenbatch")


@dataclasses.dataclass
class Provenance:
    """Where a plan's sizes and cap come from.

    Attributes:
        source: in words, for the log.
        measured: the sizes were measured on the dataset, and have been spot-checked.
    """

    source: str | None = None
    measured: bool = False
    calibration: Calibration | None = None


class Cursor:
    """Follows the ranks as they become known, and the passes as a loader draws them.

    Attributes:
        position: the pass under way, or the next.
        epoch_use: whether `set_epoch` has been called, and batches drawn since.
        restart_at: the batch at which every later pass of this epoch begins. fairchem sets it.
        arrange: reorders each batch's indices, for a dataset that sorts them, as lhotse's do.
        knows_of_fillers: the loop has the loss weights, or the user has asked for fillers.
    """

    def __init__(self, plan: PlanView, ranks: Ranks, provenance: Provenance) -> None:
        self.ranks, self.provenance = ranks, provenance
        self.position = Position.at(EpochPlan.ordinary(plan, 0))
        self.epoch_use = EpochUse.NEVER_SET
        self.restart_at = 0
        self.arrange: Callable[[list[int]], list[int]] | None = None
        self.knows_of_fillers = False
        self._plan = plan
        self._announced: PlanView | None = None  # the plan that the log has described
        # The number of ranks that `length` assumed, if it was called before they were known.
        self._length_given_for: int | None = None
        self._warned: set[str] = set()  # the warnings that were given

    @property
    def plan(self) -> PlanView:
        """The ordinary plan, for as many ranks as are known of."""
        self._plan_for_ranks(self.ranks.likely_size)
        return self._plan

    @property
    def plan_so_far(self) -> PlanView:
        """The ordinary plan as it is, without looking the ranks up."""
        return self._plan

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self.position.epoch_plan.epoch

    def copy(self) -> "Cursor":
        """Return a cursor at the start of this one's next pass. Moving one leaves the other."""
        other = copy.copy(self)
        position = self.next_pass()
        other.position = Position.at(position.epoch_plan, position.start)
        other.epoch_use = EpochUse.USED  # its pass is no repeat to warn of
        return other

    def settled(self) -> "Cursor":
        """Move to the plan for the true number of ranks, and return this cursor."""
        self.rank()
        return self

    def rank(self) -> int:
        """Return this process's rank. From here on the plan is for the true number of ranks.

        The first time that a plan is used here, rank 0 logs one line about it.
        """
        size, rank = self.ranks.resolve()
        self._plan_for_ranks(size)
        if self._announced is not self._plan:
            self._announced = self._plan
            if rank == 0:
                _announce(self._plan, self.provenance.source)
        return rank

    def length(self) -> int:
        """Return this rank's batches in the whole of the current epoch."""
        plan = self.plan
        # Remember the assumption, to warn later if the true number of ranks gives another length.
        if not self.ranks.settled:
            self._length_given_for = self.ranks.likely_size
        # Only under remainder="uneven" does the length depend on the rank.
        rank = self.rank() if plan.options.remainder == "uneven" else 0
        return plan.length(rank, self.epoch)

    def set_epoch(self, epoch: int, start_step: int | None) -> None:
        """Move to an epoch's start or to a step of it. The current epoch keeps its position."""
        epoch = whole("epoch", epoch, 0)
        if start_step is not None:
            plan = self.plan
            epoch_plan = self.position.epoch_plan
            step = whole("start_step", start_step, 0)
            # After a restart under other options, the rest of the epoch has a plan of its own.
            is_in_replanned_rest = (
                epoch == self.epoch and bool(epoch_plan.earlier) and step >= epoch_plan.first_step
            )
            if not is_in_replanned_rest:
                epoch_plan = self._whole_epoch_plan(epoch)
            position = Position.at(epoch_plan, epoch_plan.batches_in("start_step", step))
            # Unlike a state, a step's number does not say which algorithm planned the run.
            if step and not epoch_plan.earlier:
                plan.warn_if_algorithm_matters(epoch)
            self.position = position
        elif epoch != self.epoch:
            self.position = Position.at(EpochPlan.ordinary(self._plan, epoch))
        self.epoch_use = EpochUse.JUST_SET

    def next_pass(self) -> Position:
        """Return where an iterator would begin, were it first advanced now.

        That is at the same start again if the latest pass has not begun, only peeked at the data,
        or was left early by a `WeightedLoader`. Otherwise the epoch is served anew.
        """
        if self.position.phase is Phase.WAITING:
            return self.position
        if self.position.keeps_its_start:
            return Position.at(self.position.epoch_plan, self.position.start)
        return Position.at(self._whole_epoch_plan(self.epoch), self.restart_at)

    def in_force(self) -> Position:
        """Return the pass that a state or `start_step` should describe.

        That is the latest pass, unless it has run out and a new iterator exists: then it is the
        next.
        """
        is_over = self.position.renewed and self.position.phase is Phase.EXHAUSTED
        return self.next_pass() if is_over else self.position

    def batches(self, position: Position) -> Iterator[list[int]]:
        """Return this rank's batches of a pass. Looking at them moves nothing."""
        epoch_plan = position.epoch_plan
        step, batches_into_step = divmod(position.start, position.stride)
        # After a restart under other options, the plan covers only the steps from `first_step` on.
        lists = epoch_plan.plan.lists(epoch_plan.epoch, self.rank(), step - epoch_plan.first_step)
        rest = itertools.islice(lists, batches_into_step, None)
        return map(self.arrange, rest) if self.arrange else rest

    def loss_weights(
        self, position: Position, unit: str, over: str, across_ranks: bool
    ) -> NDArray[np.float64]:
        """Return the weights of this rank's batches of a pass."""
        self.knows_of_fillers = True  # the weights cancel them
        epoch_plan = position.epoch_plan
        weights = loss_weights(
            epoch_plan.plan, epoch_plan.epoch, self.rank(), unit, over, across_ranks
        )
        step, batches_into_step = divmod(position.start, position.stride)
        # The weights are for the whole plan, so drop those of the batches before the pass's start.
        # `turns` gives a rank's number of batches in each step of a range.
        batches_by_step = epoch_plan.plan.turns(epoch_plan.epoch, 0, step - epoch_plan.first_step)
        batches_done = int(batches_by_step.sum()) + batches_into_step
        return weights[batches_done:]

    def serve(self) -> Iterator[list[int]]:
        """Yield the next pass, and move the position as it goes.

        It first warns of a likely mistake, and lets a framework refuse the pass. A pass with
        fillers raises `PlanError` if it is trained on without loss weights.
        """
        rank = self.rank()
        self._warn_of_doubtful_pass()
        find_host().check_pass(self)
        self.position = position = self.next_pass()
        end = position.end(rank)
        if position.start and position.start >= end:
            _count_empty_pass(position)
        serving, just_set = Phase.SERVING, EpochUse.JUST_SET  # looked up once, for a fast loop
        batches = self.batches(position)
        if position.epoch_plan.plan.fillers and not self.knows_of_fillers:
            batches = refused_in_training(
                batches, position.epoch_plan.plan, lambda: self.knows_of_fillers
            )
        for drawn, batch in zip(position.after_each_batch(), batches, strict=False):
            position.drawn = drawn
            position.phase = serving
            position.renewed = False
            # If `set_epoch` has moved the cursor in mid-pass, this batch is not of its choice.
            if self.epoch_use is just_set and position is self.position:
                self.epoch_use = EpochUse.USED
            elif drawn == end and self.epoch_use is EpochUse.NEVER_SET:
                self.epoch_use = EpochUse.NEVER_SET_AND_SERVED
            yield batch
        if position.phase is Phase.SERVING:
            position.phase = Phase.EXHAUSTED
            position.renewed = False

    def skip(self, batches: int) -> None:
        """Let the next pass begin after so many of this rank's batches of the epoch."""
        self.settled()
        whole_epoch = Position.at(self._whole_epoch_plan(self.epoch))
        # Positions rise, so the largest of these is the one after the last skipped batch.
        after_skipped = itertools.islice(whole_epoch.after_each_batch(), batches)
        start = min(max(after_skipped, default=0), whole_epoch.finish)
        self.position = Position.at(whole_epoch.epoch_plan, start)

    def facts(self) -> dict[str, Any]:
        """Return all that must be the same on every rank, by the names that a user knows."""
        plan = self.settled().plan
        place = {"epoch": self.epoch, "position": self.position.start}
        return {**described_problem(plan.problem), **plan.options.as_data(), **place}

    def state_at(self, position: Position, done: int, finished: bool = False) -> dict[str, Any]:
        """Return the state of a pass that has been trained on up to the position `done`.

        `finished` stores the epoch as finished, whatever `done` is.
        """
        # Under remainder="uneven" ranks end at different batches, but must save the same state.
        # Rank 0 is among the last to end.
        if finished or done >= position.end(0):
            done = position.finish
        return dump_state(self._plan, position.epoch_plan, done)

    def loaded(self, state: Mapping[str, Any]) -> tuple[PlanView, Position]:
        """Return the plan and position that a state stands for, for `go_to`. Change nothing."""
        plan, epoch_plan, start = load_state(self.plan, state)
        return plan, Position.at(epoch_plan, start)

    def go_to(self, plan: PlanView, position: Position) -> None:
        """Take a loaded plan and position, and report what the rest of the epoch leaves out."""
        epoch_plan = position.epoch_plan
        if self._announced is self._plan and plan.num_steps == self._plan.num_steps:
            self._announced = plan  # the line in the log still holds
        # Warn only if the fillers may be others than those of the plan so far.
        if epoch_plan.plan is not plan or plan.fillers != self._plan.fillers:
            epoch_plan.plan.warn_of_fillers()
        self._plan, self.position = plan, position
        if epoch_plan.unplanned is None:  # the restart has set no unseen samples aside
            return
        left_out = epoch_plan.left_out()
        if len(left_out) and self.rank() == 0:
            _log.warning(
                f"evenbatch: after this restart, epoch {epoch_plan.epoch} leaves out "
                f"{len(left_out):,} of {len(plan.samples):,} samples; sampler.left_out() lists them"
            )

    def as_data(self) -> dict[str, Any]:
        """Return what `pickle` stores beside the plan: chiefly where the next pass begins."""
        position = self.next_pass()
        return {
            "ranks": self.ranks.as_data(),
            "state": dump_state(self._plan, position.epoch_plan, position.start),
            "epoch_use": self.epoch_use.name,
            "restart_at": self.restart_at,
            "knows_of_fillers": self.knows_of_fillers,
            "provenance": vars(self.provenance),
        }

    @classmethod
    def from_data(cls, plan: PlanView, data: Mapping[str, Any]) -> "Cursor":
        """Make a cursor from what `as_data` gave. Older pickles lack the entries with defaults."""
        provenance = Provenance(**data.get("provenance", {}))
        cursor = cls(plan, Ranks.from_data(data["ranks"]), provenance)
        cursor.position = Position.at(*position_in(plan, data["state"]))
        cursor.epoch_use = EpochUse[data.get("epoch_use", "USED")]
        cursor.restart_at = data.get("restart_at", 0)
        cursor.knows_of_fillers = data.get("knows_of_fillers", True)
        return cursor

    def _whole_epoch_plan(self, epoch: int) -> EpochPlan:
        """Return a whole epoch's plan. The current one is reused, since it caches its batches."""
        epoch_plan = self.position.epoch_plan
        same = (
            epoch_plan.epoch == epoch
            and epoch_plan.plan is self._plan
            and epoch_plan.unplanned is None
        )
        return epoch_plan if same else EpochPlan.ordinary(self._plan, epoch)

    def _plan_for_ranks(self, size: int) -> None:
        """Plan anew for `size` ranks, if the plan was made for another number.

        A sampler is often made before the process group, and then plans for one rank at first. The
        epoch and a loaded position are kept. If `len()` has given a wrong length by now, it warns.
        """
        old_plan, old_position = self._plan, self.position
        assumed = old_plan.options.num_replicas
        if size == assumed:
            return
        plan = old_plan.with_options(self._options_for_ranks(size))
        plan.warn_of_fillers()
        if self._length_given_for == assumed and plan.num_steps != old_plan.num_steps:
            self._warn_once(
                f"len() was {old_plan.length(0):,} when this process did not know of the other "
                f"ranks yet, and is {plan.length(0):,} on {size} ranks. A schedule that was sized "
                f"from it is wrong. Pass num_replicas={size}, or ask once training has begun."
            )
        position = Position.at(EpochPlan.ordinary(plan, self.epoch))
        if old_position.start and old_position.phase is Phase.WAITING:
            # A state was loaded before the ranks were known, so load it again for them.
            state = dump_state(old_plan, old_position.epoch_plan, old_position.start)
            plan, epoch_plan, start = load_state(plan, state)
            position = Position.at(epoch_plan, start)
        self._plan, self.position = plan, position

    def _options_for_ranks(self, size: int) -> Options:
        """Return the plan's options for `size` ranks. A calibrated cap changes with the ranks."""
        options = self._plan.options.with_ranks(size)
        calibration = self.provenance.calibration
        if calibration is None:
            return options
        calibrated_before = calibration.max_total_for(
            self._plan.options.num_replicas, options.stride
        )
        calibrated_now = calibration.max_total_for(size, options.stride)
        caps = options.max_total or {}
        if caps.get(MEMORY) != calibrated_before[MEMORY]:  # the cap is not the calibration's
            return options
        return dataclasses.replace(options, max_total={**caps, **calibrated_now})

    def _warn_of_doubtful_pass(self) -> None:
        """Warn if a pass repeats the one before, or may be taken for all of the data."""
        if self.epoch_use is EpochUse.NEVER_SET_AND_SERVED and self._plan.options.shuffle:
            self.epoch_use = EpochUse.USED
            self._warn_once(
                "This pass repeats the previous one's batches. Call set_epoch(epoch) on the "
                "sampler before each epoch, or pass shuffle=False if that is meant."
            )
        if self.ranks.rests_on_launcher:
            self._warn_once(
                "This pass holds only this rank's share of the data, one of "
                f"{self.ranks.likely_size}, going by the launcher's variables: there is no process "
                "group yet. Statistics from it would differ between ranks. For all of the data, "
                "pass num_replicas=1; for the share, pass num_replicas and rank, or call "
                "init_process_group first."
            )

    def _warn_once(self, message: str) -> None:
        """Give a warning, unless this cursor has given it before."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)


def _count_empty_pass(position: Position) -> None:
    """Count a pass that begins at the end of its epoch, and raise `PlanError` after several.

    One such pass cannot use the position up: torchdata and Lightning make spare iterators, which
    workers drain, and the real pass would then repeat the epoch. But a loop that never calls
    `set_epoch` would get no batch for ever.
    """
    position.empty_passes += 1
    if position.empty_passes > _MOST_EMPTY_PASSES:
        epoch = position.epoch_plan.epoch
        raise PlanError(
            f"The loaded state is from the end of epoch {epoch}, so every pass is empty. Call "
            f"set_epoch({epoch + 1}) on the sampler, or loop over evenbatch.WeightedLoader(loader)."
        )


def _announce(plan: PlanView, source: str | None) -> None:
    """Log the one line that describes a run."""
    left_out, samples = len(plan.left_out(0)), len(plan.samples)
    level = logging.WARNING if left_out else logging.INFO
    if not _log.isEnabledFor(level):
        return
    stats = plan.glance()
    # To be quick, `glance` measures only the first steps of a large plan.
    about = "" if stats.steps == plan.num_steps else "about "
    fill = "" if stats.fill is None else f"fill {about}{stats.fill:.3f}, "
    line = (
        f"evenbatch {VERSION}, algorithm {plan.options.algorithm}: "
        f"{count_of(plan.num_steps, 'step')} an epoch for {plan.options.rank_words()}, "
        f"{fill}balance {about}{stats.balance:.3f}, {left_out:,} of {samples:,} samples left out "
        f"({100 * left_out / samples:.3g}%)"
    )
    if plan.fillers:
        line += f", {count_of(plan.fillers, 'filler')}"
    if source:
        line += f"; sizes from {source}"
    _log.log(level, line)
