"""`PlanView`, the read-only view through which the rest of the package sees a plan.

A schedule lays out epochs, in which a batch that a rank lacks is empty. The view serves their
batches rank by rank, with fillers. A *turn* is one batch on each rank; a *run* is some consecutive
steps that are made together. Wherever `rank` may be None, that means all ranks.

- A **problem** is a plan's inputs: samples, cost, grouping and options.
- A **filler** is a batch of repeated samples and of loss weight 0, for a rank that has no real one.
- `options.cuts_steps` means that steps are drawn first, and each is cut into as many turns as the
  cap needs. Otherwise every step has `accumulation_steps` turns.
- The **algorithm** is the version of the planner.
"""

import functools
import hashlib
import itertools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..support import PlanError
from ._stats import Stats, StepTotals, summarise
from .base import (
    Batches,
    Ints,
    arange,
    expect_work,
    in_turns,
    offsets_of,
    owners_of,
    ranges,
    threads_for,
    union,
)
from .inputs import ALGORITHM, BatchTotals, Options, Problem, Samples, refuse_senseless, whole
from .schedules import (
    CutEpoch,
    Epoch,
    Schedule,
    algorithms_may_differ,
    is_slow_in_algorithm_1,
    runs_are_independent,
    schedule_for,
)

Origin = Literal["default", "stored", "named"]
"""Who chose a plan's algorithm: nobody, a saved plan or state, or the user."""

# The runs that `warn_if_algorithm_matters` compares. A whole large epoch would take too long.
_COMPARED_RUNS = 32
_GLANCED_RUNS = 16  # runs of steps that a log line is estimated from


class _CachedEpoch(NamedTuple):
    """The epoch that was laid out last."""

    number: int
    epoch: Epoch


class PlanView:
    """A problem and its schedule. Nothing that it offers changes a batch.

    Args:
        schedule: by default, the ordinary one. A restart gives that of the rest of an epoch.
        origin: who chose the algorithm. A loaded state overrides any choice but the user's.
        file: the saved plan that the samples are mapped from.
    """

    def __init__(
        self,
        problem: Problem,
        schedule: Schedule | None = None,
        origin: Origin = "stored",
        file: Path | None = None,
    ) -> None:
        self._problem, self._origin, self._file = problem, origin, file
        self._schedule = schedule or schedule_for(problem)
        self._latest: _CachedEpoch | None = None

    @property
    def problem(self) -> Problem:
        return self._problem

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def options(self) -> Options:
        return self._problem.options

    @property
    def samples(self) -> Samples:
        return self._problem.samples

    @property
    def num_steps(self) -> int:
        return self._schedule.steps

    @property
    def fillers(self) -> int:
        """How many of an epoch's batches are fillers."""
        return self._schedule.missing if self.options.remainder == "fill" else 0

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the sizes, cost, grouping, options and algorithm."""
        problem = self._problem
        digests = [self.samples.digest, problem.cost_digest, problem.grouping_digest]
        text = json.dumps(
            [self.options.algorithm, *digests, self.options.as_data()], sort_keys=True
        )
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def checked_rank(self, rank: int) -> int:
        """Return `rank` as an int, or raise `PlanError` if the plan has no such rank."""
        return whole("rank", rank, 0, self.options.num_replicas - 1)

    def turns(self, epoch: int, start: int, stop: int) -> Ints:
        """Return how many batches each rank has in each of these steps."""
        if self.options.cuts_steps and isinstance(laid_out := self.epoch(epoch), CutEpoch):
            return laid_out.turns(start, stop)
        return np.broadcast_to(np.int64(self.options.accumulation_steps), stop - start)

    def positions(self, epoch: int, start_step: int) -> Iterator[int]:
        """Yield the position after each of a rank's batches, for a sampler's state.

        A position is `finished steps × stride`, plus the batches that the rank has had of the next
        step. Where steps differ in their turns, it jumps at the end of a step.
        """
        stride = self.options.stride
        if not self.options.cuts_steps:
            return itertools.count(start_step * stride + 1)

        def of_run(start: int, stop: int) -> list[int]:
            turns = self.turns(epoch, start, stop)
            step_starts = arange(start, stop) * stride
            after = ranges(step_starts + 1, turns)  # counts up within each step
            after[np.cumsum(turns) - 1] = step_starts + stride  # a step's last batch ends it
            listed: list[int] = after.tolist()
            return listed

        runs = self.step_runs(self.epoch(epoch), rank=None, start=start_step)
        return itertools.chain.from_iterable(itertools.starmap(of_run, runs))

    def length(self, rank: int, epoch: int = 0) -> int:
        """Return the number of batches that `rank` gets in an epoch."""
        if self.options.cuts_steps:
            return int(self.turns(epoch, 0, self.num_steps).sum())
        # Empty batches that get no filler are not served. The others go to the ranks in turn.
        unfilled = self._schedule.missing - self.fillers
        served = self.num_steps * self.options.step_batches - unfilled
        return len(range(rank, served, self.options.num_replicas))

    def epoch(self, epoch: int) -> Epoch:
        """Return an epoch's layout. Only the latest is cached."""
        number = self._number(epoch)
        latest = self._latest
        if latest is None or latest.number != number:
            # Tell the compiler of kernels this plan's size. Another may have been made since.
            expect_work(len(self.samples), is_new=False)
            self._latest = latest = _CachedEpoch(number, self._schedule.epoch(number))
        return latest.epoch

    def step_runs(
        self, epoch: Epoch, rank: int | None, start: int = 0
    ) -> Iterator[tuple[int, int]]:
        """Yield the first step and the end of each run of steps from `start` on."""
        while start < self.num_steps:
            expect_work(len(self.samples), is_new=False)
            stop = min(epoch.run_end(start, rank), self.num_steps)
            yield start, stop
            start = stop

    def batches(self, epoch: int, rank: int, start_step: int = 0) -> Iterator[Ints]:
        """Yield one rank's batches as arrays, fillers included."""
        runs = self._served(epoch, self.epoch(epoch), self.checked_rank(rank), start_step)
        return itertools.chain.from_iterable(itertools.starmap(_cut_up, runs))

    def lists(self, epoch: int, rank: int, start_step: int = 0) -> Iterator[list[int]]:
        """Yield one rank's batches as lists. That is quicker than converting each array."""
        runs = self._served(epoch, self.epoch(epoch), self.checked_rank(rank), start_step)
        cut = (_cut_up(members.tolist(), offsets) for members, offsets in runs)
        return itertools.chain.from_iterable(cut)

    def _served(self, epoch: int, laid_out: Epoch, rank: int, first: int) -> Iterator[Batches]:
        """Yield a rank's batches from step `first` on, a run of steps at a time, with fillers.

        For a large plan, several threads may make runs at once. They are still yielded in order.
        """

        def make_run(run: tuple[int, int]) -> tuple[int, int, Batches]:
            return *run, laid_out.batches(*run, rank)

        rank_samples = len(self.samples) // self.options.num_replicas
        threads = threads_for(rank_samples) if runs_are_independent(self.options) else 1
        runs = self.step_runs(laid_out, rank, first)
        for start, stop, batches in in_turns(make_run, runs, threads):
            if batches.counts.all():  # none is empty
                yield batches
            else:
                yield self._without_empty_batches(batches, epoch, start, stop)

    def _without_empty_batches(
        self, batches: Batches, epoch: int, start: int, stop: int
    ) -> Batches:
        """Put fillers in place of a rank's empty batches, or leave those out if "uneven"."""
        steps = start + owners_of(self.turns(epoch, start, stop))  # the step of each batch
        served = []
        for step, batch in zip(steps.tolist(), _cut_up(*batches), strict=True):
            if len(batch):
                served.append(batch)
            elif self.options.remainder != "uneven":
                served.append(self.filler(epoch, step))
        counts = np.array([len(batch) for batch in served], np.int64)
        no_members = batches.members[:0]  # gives the type if nothing is served
        return Batches(np.concatenate([no_members, *served]), offsets_of(counts))

    def filler(self, epoch: int, step: int) -> Ints:
        """Return the samples that a rank repeats if it has no real batch in this step."""
        if self.options.cuts_steps and isinstance(laid_out := self.epoch(epoch), CutEpoch):
            return laid_out.filler(step)
        return self._schedule.filler(self._number(epoch), step).copy()

    def batch_totals(self, epoch: int, rank: int | None = None) -> Iterator[BatchTotals]:
        """Yield the totals of one rank's batches, or of all ranks', run by run."""
        laid_out = self.epoch(epoch)
        return (laid_out.totals_of(*run, rank) for run in self.step_runs(laid_out, rank))

    def step_totals(self, epoch: int) -> Iterator[StepTotals]:
        """Yield the totals of all ranks' batches and each step's turns, run by run."""
        laid_out = self.epoch(epoch)
        for run in self.step_runs(laid_out, None):
            yield StepTotals(laid_out.totals_of(*run, None), self.turns(epoch, *run))

    def left_out(self, epoch: int) -> Ints:
        """Return the ascending indices of the samples that are in no batch of this epoch."""
        return np.sort(self.epoch(epoch).left_out())

    def stats(self, epoch: int) -> Stats:
        """Return the stats of a whole epoch."""
        return summarise(self._problem, self.step_totals(epoch), len(self.left_out(epoch)))

    def glance(self) -> Stats:
        """Return the stats of the first steps of epoch 0, which for a small plan are all."""
        return summarise(self._problem, itertools.islice(self.step_totals(0), _GLANCED_RUNS))

    def with_options(self, options: Options) -> "PlanView":
        """Check these new options, and return a plan of the same samples under them."""
        refuse_senseless(options)
        return self.with_checked_options(options)

    def with_checked_options(self, options: Options, origin: Origin | None = None) -> "PlanView":
        """Return a plan of the same samples under options that were checked before.

        The samples are not sorted again. Stored options come this way, since what an earlier
        release allowed must go on.
        """
        origin = origin or self._origin
        problem = self._problem.with_options(options)
        if problem is not self._problem:  # the options differ, so a new schedule is needed
            return PlanView(problem, origin=origin, file=self._file)
        if origin == self._origin:
            return self
        return PlanView(problem, self._schedule, origin, self._file)

    def with_algorithm(self, algorithm: int, origin: Origin) -> "PlanView":
        """Return the plan under another algorithm. `origin` says who chose that."""
        return self.with_checked_options(self.options.with_algorithm(algorithm), origin)

    def warn_of_fillers(self) -> None:
        """Warn if the epochs have filler batches, and say how to avoid them."""
        if self.fillers:
            # Dropping needs one whole step to keep.
            ways = ("drop", "uneven") if self.num_steps > self.fillers else ("uneven",)
            advice = self._problem.request.advice("remainder", *ways)
            warnings.warn(
                f"The samples cannot be shared equally for {self.options.rank_words()}, so "
                f"{self.fillers:,} of each epoch's {self.length(0) * self.options.num_replicas:,} "
                "batches are fillers, which repeat real data. Multiply the loss by "
                f"loss_weights(), where they weigh 0{f', or pass {advice}' if advice else ''}.",
                stacklevel=3,
            )

    def warn_if_algorithm_matters(self, epoch: int) -> None:
        """Warn if going on from a step number could lose samples.

        A step number, unlike a state, does not say which algorithm planned the earlier steps.
        """
        if self._has_options_newer_than_algorithm_1():
            return  # the run cannot have begun under the older default
        # An algorithm that was named or stored is taken to be the run's. The default is a guess.
        if self._origin == "default" and self.depends_on_algorithm(epoch, _COMPARED_RUNS):
            newest = self.options.algorithm
            warnings.warn(
                f"start_step goes on in the batches of algorithm {newest}, and with these "
                "options another algorithm has others, so samples would be lost if the run began "
                "under that. Pass the algorithm that evenbatch's first log line of that run names. "
                "If it names none, run `evenbatch plan --help` where the run began: pass "
                "algorithm=2 if that lists --algorithm, and else algorithm=1.",
                stacklevel=3,
            )

    def _has_options_newer_than_algorithm_1(self) -> bool:
        """Return whether it uses an option that no release with algorithm 1 as its default had."""
        options = self.options
        return bool(
            options.min_samples
            or options.shapes
            or options.rows
            or options.short_batches
            or options.padded_per
            or options.cuts_steps
            or options.extra_padding
            or self._problem.grouping.groups is not None
        )

    def depends_on_algorithm(self, epoch: int, runs: int | None = None) -> bool:
        """Return whether this epoch, or its first `runs`, differs under another algorithm.

        It plans under each other one, and compares. Where that would be very slow, or where another
        finds no plan, the answer is True.
        """
        if not algorithms_may_differ(self._problem):
            return False
        if is_slow_in_algorithm_1(self._problem, self._schedule):
            return True
        others = set(range(1, ALGORITHM + 1)) - {self.options.algorithm}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return not all(
                    self._equals(self.with_algorithm(n, "named"), epoch, runs) for n in others
                )
        except PlanError:
            return True

    def _equals(self, other: "PlanView", epoch: int, runs: int | None) -> bool:
        """Return whether both have the same batches and fillers in an epoch or its first `runs`."""
        if other.num_steps != self.num_steps:
            return False
        laid_out, other_laid_out = self.epoch(epoch), other.epoch(epoch)
        for start, stop in itertools.islice(self.step_runs(laid_out, None), runs):
            batches = laid_out.batches(start, stop, None)
            if not all(map(np.array_equal, batches, other_laid_out.batches(start, stop, None))):
                return False
            # Fillers are empty in the layout, so compare them apart, in the steps that have any.
            steps = owners_of(self.turns(epoch, start, stop) * self.options.num_replicas)
            with_fillers = start + union(steps[batches.counts == 0])
            for step in with_fillers.tolist():
                if not np.array_equal(self.filler(epoch, step), other.filler(epoch, step)):
                    return False
        return True

    def _number(self, epoch: int) -> int:
        """Return the epoch whose batches `epoch` has: itself, or 0 without shuffling."""
        number = whole("epoch", epoch, 0)
        return number if self.options.shuffle else 0


def _cut_up(members: Any, offsets: Ints) -> Iterator[Any]:
    """Yield the slices of an array or a list that lie between consecutive `offsets`."""
    edges = offsets.tolist()
    return map(members.__getitem__, map(slice, edges, edges[1:]))
