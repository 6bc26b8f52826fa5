"""`Plan`: the public face of planning."""

import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import PlanError
from . import _saving
from ._arrays import Ints, union
from ._columns import names_of
from ._composed import algorithms_may_differ, is_slow_in_algorithm_1, schedule_for
from ._cost import Cost, check_cost
from ._grouping import Chunks, check_grouping
from ._options import ALGORITHM, PLAIN, Options, check_options, whole
from ._problem import Measures, Problem
from ._samples import Samples
from ._schedule import Epoch, Schedule
from ._stats import Stats, summarise

Origin = Literal["default", "stored", "named"]
"""Who chose a plan's algorithm: nobody, a saved plan or state, or the user."""


class Plan:
    """Which samples go into which batch, on which rank, in every epoch.

    A plan is a pure function of its arguments, so every rank can make its own, and all agree.
    Making one costs about one counting sort of the sizes.

    >>> plan = Plan([9, 1, 9, 1, 9, 1], max_total=10, num_replicas=2)
    >>> plan.num_steps
    2
    >>> sorted(int(i) for rank in (0, 1) for batch in plan.batches(rank=rank) for i in batch)
    [0, 1, 2, 3, 4, 5]

    Give exactly one of `max_total`, `batch_size` and `global_batch_size`.

    Args:
        sizes: a non-negative whole number for each sample, or a mapping of such arrays by name.
        max_total: batches are as full as can be under this total; a mapping caps several sizes.
        batch_size: batches have this many samples, chosen so that a step's ranks cost the same.
        global_batch_size: steps have this many samples, split between the batches by cost.
        min_total: a floor on a batch's total, beside `max_total`.
        max_samples: a cap on a batch's count, beside `max_total`.
        padded: a batch's total is `count × longest`, so samples of like length go together.
        pad_to_multiple_of: with `padded`, lengths count as rounded up to this.
        cost: what ranks are balanced on: an array, the name of a size, or an element-wise
            function of int64 sizes (of a dict of them, if `sizes` is a mapping). By default the
            size; with several, the sum of their shares of their caps.
        window: with a fixed count, how many steps' samples may be regrouped together. By
            default 1, so that each step is a uniformly random draw; with `padded`, very many.
        accumulation_steps: batches for each rank in one optimiser step.
        chunks: samples lie in files, and batches keep to those that a loader worker holds.
        weights: draw samples in proportion to these: one for each sample, or each of `sources`.
        sources: the number of samples in each of the consecutive datasets of a mixture.
        num_samples: draws in an epoch, which walk through the samples from epoch to epoch. By
            default, as many as there are samples of positive weight.
        one_source_per_batch: each step, and so each batch, comes from a single source.
        oversize: a sample above a cap is an "error", goes "alone", or is left out ("skip").
        remainder: if the ranks cannot get equal shares: "fill" (the default) adds filler
            batches of loss weight 0, "drop" leaves samples out, "uneven" lets ranks differ in
            length, and "error" refuses.
        drop_last: torch's spelling of `remainder="drop"`.
        num_replicas: the number of data-parallel ranks.
        seed: the same on every rank.
        shuffle: if False, every epoch has the batches of epoch 0. They are not in dataset order.
        algorithm: the version of the planner. By default the newest, and a loaded state brings
            its own. A released version never changes a batch.

    Raises:
        PlanError: if the sizes or options are invalid, or no plan meets them.
    """

    def __init__(
        self,
        sizes: ArrayLike | Mapping[str, ArrayLike],
        *,
        max_total: int | Mapping[str, int] | None = None,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        min_total: int | Mapping[str, int] | None = None,
        max_samples: int | None = None,
        padded: bool = False,
        pad_to_multiple_of: int | None = None,
        cost: ArrayLike | str | Callable[[Any], ArrayLike] | None = None,
        window: int | None = None,
        accumulation_steps: int = 1,
        chunks: Chunks | None = None,
        weights: ArrayLike | None = None,
        sources: ArrayLike | None = None,
        num_samples: int | None = None,
        one_source_per_batch: bool = False,
        oversize: Literal["error", "alone", "skip"] = "error",
        remainder: Literal["fill", "drop", "uneven", "error"] | None = None,
        drop_last: bool = False,
        num_replicas: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        algorithm: int | None = None,
    ) -> None:
        given = dict(locals())
        names = names_of(sizes)
        if not (chunks is None or isinstance(chunks, Chunks)):
            raise PlanError(f"chunks must be an evenbatch.Chunks, not {chunks!r:.60}.")
        options = check_options(names, given)
        check_cost(cost, names, options)
        per_sample = not (cost is None or isinstance(cost, str) or callable(cost))
        samples = Samples.of(sizes, cost if per_sample else None)
        grouping = check_grouping(len(samples), options, chunks, sources, weights)
        table = cost if samples.cost is None else Cost(samples.cost)
        origin: Origin = "default" if algorithm is None else "named"
        self._start(Problem(samples, options, table, grouping), None, origin, None)
        self._warn_of_fillers()

    def _start(
        self, problem: Problem, schedule: Schedule | None, origin: Origin, file: Path | None
    ) -> None:
        self._problem, self._origin, self._file = problem, origin, file
        self._schedule = schedule or schedule_for(problem)
        self._latest: tuple[int, Epoch] | None = None
        self._fingerprint: str | None = None

    def _warn_of_fillers(self) -> None:
        options = self._problem.options
        if self._fillers:
            warnings.warn(
                f"The samples cannot be shared equally for {options.lane_words()}, so "
                f"{self._fillers:,} of each epoch's {self.num_steps * options.lanes:,} "
                "batches are fillers, which repeat real data. Multiply the loss by "
                "loss_weights(), where they weigh 0, or pass remainder='drop' or 'uneven'.",
                stacklevel=3,
            )

    @property
    def algorithm(self) -> int:
        """The version of the planner that makes these batches."""
        return self._problem.options.algorithm

    @property
    def num_steps(self) -> int:
        """Optimiser steps in an epoch: the same in every epoch and on every rank."""
        return self._schedule.steps

    @property
    def fingerprint(self) -> str:
        """A digest of the sizes, cost, options and algorithm. Equal digests mean equal plans."""
        if self._fingerprint is None:
            problem = self._problem
            parts = [
                self.algorithm,
                problem.samples.digest,
                problem.cost_digest,
                problem.grouping_digest,
                problem.options.as_data(),
            ]
            text = json.dumps(parts, sort_keys=True)
            self._fingerprint = hashlib.sha256(text.encode()).hexdigest()[:32]
        return self._fingerprint

    def batches(
        self, epoch: int = 0, rank: int = 0, start_step: int = 0
    ) -> Iterator[NDArray[np.int64]]:
        """One rank's batches, as arrays of indices. Starting at any step costs the same."""
        start = whole("start_step", start_step, 0, self.num_steps)
        if start:
            self._warn_if_algorithm_matters(epoch)
        return self._batches(epoch, rank, start)

    def loss_weights(
        self,
        epoch: int = 0,
        rank: int = 0,
        unit: str = "samples",
        over: Literal["epoch", "step"] = "epoch",
        *,
        across_ranks: bool = False,
    ) -> NDArray[np.float64]:
        """What to multiply each batch's mean loss by: `ranks × n / N`, and 0 for a filler.

        `n` is the batch's count of `unit`: "samples", "size" or the name of a size. With
        `over="epoch"`, `N` is the mean step's count, so that every sample weighs the same. With
        `over="step"` it is this step's, which gives the gradient of one process on the whole
        step. Under accumulation, sum the weighted losses and do not divide them again.

        Pass `across_ranks=True` if the loss is already a mean over all ranks' batches, as MACE's
        and NequIP's are. `ranks × n` is then replaced by the count in all of those batches.

        >>> plan = Plan([9, 3, 3, 3], max_total=9, num_replicas=2)
        >>> sorted(float(plan.loss_weights(rank=rank)[0]) for rank in (0, 1))
        [0.5, 1.5]
        """
        options, samples = self._problem.options, self._problem.samples
        rank, row = self._rank(rank), self._unit_row(unit)

        def units(of: int | None) -> Ints:
            blocks = self._measures(epoch, of)
            return np.concatenate([m.counts if row is None else m.totals[row] for m in blocks])

        if over == "step":
            table = units(None).reshape(self.num_steps, -1, options.num_replicas)
            mine = table[:, :, rank].ravel()
            whole_step = np.repeat(table.sum(axis=(1, 2)), options.accumulation_steps)
        elif over == "epoch":
            mine = units(rank)
            each = np.ones_like(samples.counts) if row is None else samples.sizes[row]
            whole_step = each @ self._epoch(epoch).scheduled() / self.num_steps
        else:
            raise PlanError(f"over must be 'epoch' or 'step', not {over!r}.")
        if across_ranks:
            everyone = units(None).reshape(-1, options.num_replicas)
            real = (
                np.concatenate([m.counts for m in self._measures(epoch, None)]).reshape(
                    everyone.shape
                )
                > 0
            )
            for turn in np.flatnonzero(~real.all(axis=1) & (options.remainder == "fill")).tolist():
                # Such a loss divides by the fillers' count too.
                filler = samples.classes_of(self._filler(epoch, turn // options.accumulation_steps))
                everyone[turn, ~real[turn]] = (
                    len(filler) if row is None else samples.sizes[row, filler].sum()
                )
            mine = everyone.mean(axis=1) * real[:, rank]
        weights: NDArray[np.float64] = mine / np.where(whole_step, whole_step, 1)
        return weights[: self._length(rank)] * options.num_replicas

    def left_out(self, epoch: int = 0) -> NDArray[np.int64]:
        """The indices, ascending, of the samples that `oversize` or `remainder` leaves out."""
        return np.sort(self._epoch(epoch).left_out())

    def stats(self, epoch: int = 0) -> Stats:
        """Fill, balance, padding and more, for this epoch over all ranks."""
        return summarise(self._problem, self._measures(epoch, None), len(self.left_out(epoch)))

    def heaviest_batches(self, epoch: int = 0) -> dict[str, NDArray[np.int64]]:
        """The epoch's heaviest batch on any rank: by each size's name, and by count as "samples".

        Run these before the first step, to meet an out-of-memory error then and not hours later.
        """
        problem, laid_out = self._problem, self._epoch(epoch)
        names = (*problem.samples.names, "samples")
        best = dict.fromkeys(names, (-1, 0))
        for start, stop in self._blocks(laid_out, None, 0):
            found = laid_out.measure(start, stop, None)
            totals = found.padded if problem.options.padded else found.totals
            for name, row in zip(names, (*totals, found.counts), strict=True):
                lane = int(np.where(found.counts, row, -1).argmax())
                if row[lane] > best[name][0]:
                    best[name] = int(row[lane]), start * problem.options.lanes + lane
        places = {name: divmod(place, problem.options.lanes) for name, (_, place) in best.items()}
        return {
            name: laid_out.batches(step, step + 1, None).take(np.array([lane])).members
            for name, (step, lane) in places.items()
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store the plan for `Plan.load`, at about 6 bytes a sample."""
        _saving.save(self._problem, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Open a saved plan. Its arrays are mapped, so the processes of a machine share them.

        A pickle of it, or of a sampler made from it, holds only the file's path.
        """
        return cls._of(_saving.load(Path(path)), None, "stored", Path(path).absolute())

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_origin" in state:
            vars(self).update(state)
        elif not state["_is_part"]:  # the rest of an epoch is planned again by its sampler
            self._start(_saving.from_old_pickle(state["_problem"]), None, "stored", None)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._file is None:
            return super().__reduce_ex__(protocol)
        return _reopened, (self._file, self._problem.options, self.fingerprint, self._origin)

    def __repr__(self) -> str:
        options = self._problem.options
        return (
            f"<Plan of {len(self._problem.samples):,} samples in {self.num_steps:,} steps, "
            f"{options.lane_words()}>"
        )

    @classmethod
    def _of(
        cls,
        problem: Problem,
        schedule: Schedule | None = None,
        origin: Origin = "stored",
        file: Path | None = None,
    ) -> "Plan":
        plan = object.__new__(cls)
        plan._start(problem, schedule, origin, file)
        plan._warn_of_fillers()
        return plan

    def _with_options(self, options: Options, origin: Origin | None = None) -> "Plan":
        """A plan of the same samples, which are not sorted again."""
        origin, problem = origin or self._origin, self._problem.with_options(options)
        if problem is not self._problem:
            return self._of(problem, None, origin, self._file)
        if origin == self._origin:
            return self
        plan = object.__new__(Plan)
        plan._start(problem, self._schedule, origin, self._file)
        return plan

    def _with_algorithm(self, algorithm: int, origin: Origin) -> "Plan":
        with warnings.catch_warnings():
            if not algorithms_may_differ(self._problem):  # the user has heard it all already
                warnings.simplefilter("ignore")
            return self._with_options(self._problem.options.with_algorithm(algorithm), origin)

    def _depends_on_algorithm(self, epoch: int) -> bool:
        """Whether this epoch has other batches under another algorithm."""
        problem, mine = self._problem, self._epoch(epoch)
        if not algorithms_may_differ(problem):
            return False
        if is_slow_in_algorithm_1(problem, self._schedule):
            return True
        for algorithm in set(range(1, ALGORITHM + 1)) - {self.algorithm}:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    other = self._with_algorithm(algorithm, "named")
                    theirs = other._epoch(epoch)
            except PlanError:
                return True
            if other.num_steps != self.num_steps:
                return True
            for start, stop in self._blocks(mine, None, 0):
                first, second = mine.batches(start, stop, None), theirs.batches(start, stop, None)
                if not all(map(np.array_equal, first, second)):
                    return True
                empty = union(np.flatnonzero(first.counts == 0) // problem.options.lanes) + start
                for step in empty.tolist():
                    if not np.array_equal(self._filler(epoch, step), other._filler(epoch, step)):
                        return True
        return False

    def _warn_if_algorithm_matters(self, epoch: int) -> None:
        """A step number, unlike a state, does not say which algorithm planned the earlier steps."""
        if self._origin == "default" and self._depends_on_algorithm(epoch):
            warnings.warn(
                f"start_step goes on in the batches of algorithm {self.algorithm}, and with these "
                "options another algorithm has others, so samples would be lost if the run began "
                f"under that. Pass algorithm={self.algorithm} if it began with this release, or "
                "algorithm=1 if it began with evenbatch 0.1.",
                stacklevel=3,
            )

    @property
    def _fillers(self) -> int:
        return self._schedule.holes if self._problem.options.remainder == "fill" else 0

    def _filler(self, epoch: int, step: int) -> Ints:
        return self._schedule.filler(self._number(epoch), step).copy()

    def _number(self, epoch: int) -> int:
        """The epoch whose batches `epoch` has."""
        number = whole("epoch", epoch, 0)
        return number if self._problem.options.shuffle else 0

    def _glance(self) -> tuple[Stats, bool]:
        """The stats of epoch 0's first few blocks, and whether those are all of it."""
        stats = summarise(self._problem, itertools.islice(self._measures(0, None), 16))
        return stats, stats.steps == self.num_steps

    def _length(self, rank: int) -> int:
        """The number of batches that `rank` gets."""
        options = self._problem.options
        holes = self._schedule.holes - self._fillers
        return len(range(rank, self.num_steps * options.lanes - holes, options.num_replicas))

    def _rank(self, rank: int) -> int:
        return whole("rank", rank, 0, self._problem.options.num_replicas - 1)

    def _unit_row(self, unit: str) -> int | None:
        names = self._problem.samples.names
        if unit in names or (unit == PLAIN and len(names) == 1):
            return names.index(unit) if unit in names else 0
        if unit != "samples":
            raise PlanError(f"unit must be 'samples' or one of {list(names)}, not {unit!r}.")
        return None

    def _epoch(self, epoch: int) -> Epoch:
        number, latest = self._number(epoch), self._latest
        if latest is None or latest[0] != number:
            self._latest = latest = number, self._schedule.epoch(number)
        return latest[1]

    def _blocks(self, epoch: Epoch, rank: int | None, start: int) -> Iterator[tuple[int, int]]:
        while start < self.num_steps:
            stop = min(epoch.block_end(start, rank), self.num_steps)
            yield start, stop
            start = stop

    def _batches(self, epoch: int, rank: int, start: int) -> Iterator[NDArray[np.int64]]:
        laid_out, rank, options = self._epoch(epoch), self._rank(rank), self._problem.options

        def served() -> Iterator[NDArray[np.int64]]:
            for block in self._blocks(laid_out, rank, start):
                members, offsets = laid_out.batches(*block, rank)
                for number, (first, last) in enumerate(itertools.pairwise(offsets.tolist())):
                    if first < last:
                        yield members[first:last]
                    elif options.remainder == "fill":
                        yield self._filler(epoch, block[0] + number // options.accumulation_steps)

        return served()

    def _measures(self, number: int, rank: int | None) -> Iterator[Measures]:
        epoch = self._epoch(number)
        return (epoch.measure(*block, rank) for block in self._blocks(epoch, rank, 0))


def _reopened(path: Path, options: Options, fingerprint: str, origin: Origin = "stored") -> Plan:
    plan = Plan.load(path)._with_options(Options.from_data(options.as_data()), origin)
    if plan.fingerprint != fingerprint:
        raise PlanError(f"{path} holds another plan than when this was pickled. Save that again.")
    return plan
