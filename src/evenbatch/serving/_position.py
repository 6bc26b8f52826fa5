"""Where a sampler is in its epoch. Its `Cursor` holds one `Position`, and moves it.

A *pass* is one iteration over the sampler. A *look* is a pass that only inspects the first batches,
such as `next(iter(loader))`: the pass after it begins at the same place.

An `EpochPlan` has the batches of one epoch. After a restart under other options it plans only the
epoch's rest, from its `first_step` on.
"""

import dataclasses
import enum
import itertools
from collections.abc import Iterator

from ..planning import EpochPlan


class Phase(enum.Enum):
    """How far a pass has got."""

    WAITING = "no batch has been drawn, so the next pass begins at `start`"
    SERVING = "a pass is under way"
    EXHAUSTED = "the pass has run out"


class EpochUse(enum.Enum):
    """What has happened since the user last called `set_epoch`."""

    NEVER_SET = "it has never been called"
    NEVER_SET_AND_SERVED = "it has never been called, and the next pass would be a repeat"
    JUST_SET = "no batch has been drawn since"
    USED = "batches have been drawn since, or the user has been told to call it"


@dataclasses.dataclass(eq=False)
class Position:
    """One pass over an epoch.

    Its numbers count from the epoch's start: `stride` for each finished optimiser step, plus the
    batches that this rank has had of the next step.

    Attributes:
        start: where the pass begins.
        drawn: how far the loader has drawn, which may be ahead of training.
        renewed: an iterator was made since the last batch. It may never be advanced.
        handed_out: how far a `WeightedLoader` has passed the batches on, if one draws them.
        was_left: that loader's iterator has been dropped, as by a `break`.
        empty_passes: how many have begun here, if this is the end of the epoch.
    """

    epoch_plan: EpochPlan
    start: int = 0
    drawn: int = 0
    phase: Phase = Phase.WAITING
    renewed: bool = False
    handed_out: int | None = None
    was_left: bool = False
    empty_passes: int = 0

    @classmethod
    def at(cls, epoch_plan: EpochPlan, start: int = 0) -> "Position":
        """Return a pass that will begin at `start`, and of which nothing has been drawn."""
        return cls(epoch_plan, start, start)

    @property
    def stride(self) -> int:
        """How far one optimiser step moves the position."""
        return self.epoch_plan.plan.options.stride

    @property
    def start_step(self) -> int:
        """The optimiser step in which the pass begins."""
        return self.start // self.stride

    @property
    def finish(self) -> int:
        """The number that stands for a finished epoch on every rank."""
        return self.epoch_plan.last_step * self.stride

    @property
    def is_a_look(self) -> bool:
        """Whether this pass may have served only to look at the data.

        Under a `WeightedLoader`, that is a pass that has got no further than its first step. Under
        a sampler alone, it is any pass that has begun and not drawn the epoch's last batch, or has
        drawn no more than one step.
        """
        end_of_first_step = (self.start_step + 1) * self.stride
        if self.handed_out is not None:  # a `WeightedLoader` is drawing this pass
            return self.handed_out <= end_of_first_step
        # Workers draw ahead, so a sampler alone cannot tell how far a pass has really got.
        is_unfinished = self.drawn < self.finish or self.drawn <= end_of_first_step
        return self.phase is Phase.SERVING and is_unfinished

    @property
    def keeps_its_start(self) -> bool:
        """Whether the next pass of this epoch begins where this one did, such as at a resume."""
        is_unfinished = self.handed_out is not None and self.handed_out < self.finish
        return self.is_a_look or (self.was_left and is_unfinished)

    def end(self, rank: int) -> int:
        """Return the position at which `rank` runs out of batches.

        Only under `remainder="uneven"` do ranks differ in that. Rank 0 is then among the last.
        """
        plan = self.epoch_plan.plan
        if plan.options.remainder != "uneven":
            return self.finish
        return self.epoch_plan.first_step * self.stride + plan.length(rank)

    def after_each_batch(self) -> Iterator[int]:
        """Return an iterator of the position after each batch. It may outlast the batches."""
        epoch_plan = self.epoch_plan
        step, batches_into_step = divmod(self.start, self.stride)
        # After a restart under other options, the plan covers only the steps from `first_step` on.
        positions = epoch_plan.plan.positions(epoch_plan.epoch, step - epoch_plan.first_step)
        offset = epoch_plan.first_step * self.stride
        if offset:
            positions = (offset + position for position in positions)
        return itertools.islice(positions, batches_into_step, None)
