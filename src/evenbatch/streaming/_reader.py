"""One loader worker's batches: read a buffer, plan it with what waited, and serve this rank's."""

import itertools
import logging
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..planning import BufferPlan, BufferPlanner, Ints, ceil_div
from ..support import PlanError
from ._ledger import News
from ._libraries import Luck
from ._measuring import Measurer
from ._recipe import Recipe
from ._shards import Mixing, Shards
from ._source import Reading, Seeds, worker_info
from ._turns import NOTHING, End, Held, Item, Mark, Start, TurnMaker, bits_of, numbers_in

_WITNESSES = 32  # samples at the start that workers compare, where all read the same source
_TELLING_SIZES = 16  # with so many distinct sizes, two sources do not agree by chance
_LEAST_TURNS = 2  # that a buffer must hold, for batches to be full
_log = logging.getLogger("evenbatch")


class Reader:
    """One pass of one of `workers`. Without loader workers there is one."""

    def __init__(self, recipe: Recipe, worker: int, workers: int) -> None:
        self._recipe, self._worker, self._workers = recipe, worker, workers
        self._measurer = Measurer(recipe.measure, recipe.calibration, self._place_of)
        self._planner: BufferPlanner | None = None
        # Under a fixed count, the samples are shared out among the ranks only later.
        ranks, seat = (1, 0) if recipe.step_samples else (recipe.sharing, recipe.seat)
        self._maker = TurnMaker(worker, ranks, seat)
        self._reading: Reading | Mixing
        self._spare: Item | None = None
        self._length = self._skipped = 0
        # Of a source that gives all to every worker, each keeps every n-th sample.
        self._first, self._stride = (0, 1) if recipe.source.splits_workers else (worker, workers)

    def items(self, mark: Mark) -> Iterator[Item | End]:
        start, served = mark or (None, 0)
        number = start.buffer if start else 0
        held, source_before = self._opened(start)
        while True:
            source_now = self._reading.state() if number else None
            new = self._read(number)
            is_last = len(new.samples) < self._recipe.buffer
            held = held.joined(new if start else self._without_oversize(new))
            del new
            if start:
                held, served = self._rest(held, start, served, is_last)
            if held.samples:
                assert self._planner is not None
                plan = self._planned(self._planner, held, number, is_last)
                which = bits_of(held.numbers - max(number - 1, 0) * self._recipe.buffer)
                # Only a stream that all ranks read under a cap is ever planned under two sets.
                may_change = not (self._recipe.sharded or self._recipe.step_samples)
                options = self._planner.options if may_change else None
                now = Start(number, source_before, which, options, _digest(held, plan))
                self._spare = self._maker.spare(held, now)
                yield from itertools.islice(self._maker.items(held, plan, now), served, None)
                held = held.take(plan.waiting)
            if is_last:
                break
            number, source_before, start, served = number + 1, source_now, None, 0
        if self._skipped and self._recipe.seat == 0:
            _log.warning(f"evenbatch: {self._skipped:,} samples exceeded a cap and were left out")
        yield End(self._worker, self._spare, self._length, self._skipped)

    def _opened(self, start: Start | None) -> tuple[Held, Any]:
        """Bring the source to the start of a buffer. Returns the one before, and its state."""
        recipe, before = self._recipe, start.buffer - 1 if start else -1
        state = start.source if start and not recipe.source.why_no_state else None
        if isinstance(recipe.source, Shards):
            self._reading = Mixing(recipe, self._worker, self._workers, state, self._measurer)
        else:
            rank, part = recipe.rank - recipe.seat, self._worker - self._first
            luck = Luck(recipe.epoch, recipe.source_key("libraries", recipe.pass_seed), rank, part)
            self._reading = recipe.source.open(luck, state, self._seeds("open"))
        if before < 0:
            return NOTHING, None
        if state is None:
            count = recipe.buffer * self._stride
            for number in range(before):
                self._reading.take(count, self._seeds(number), count)
            state = self._reading.state() if before else None
        return self._read(before), state

    def _read(self, number: int) -> Held:
        recipe, stride = self._recipe, self._stride
        how = recipe.buffer * stride, self._seeds(number), self._first, stride
        if number or stride == 1 or isinstance(self._reading, Mixing):
            samples = self._reading.take(*how)
        else:
            noted = stride * min(ceil_div(_WITNESSES, stride), recipe.buffer)
            samples, head = self._reading.take_noting(*how, noted)
            self._maker.witness = _crc(
                self._measurer.sizes_of(head, self._among_ranks(np.arange(noted)))
            )
        numbers = np.arange(len(samples), dtype=np.int64) + number * recipe.buffer
        if isinstance(self._reading, Mixing):
            indices = self._reading.indices
            self._maker.news = self._maker.news.joined(self._reading.news())
        else:  # the positions of several sources are dealt in turn, to stay distinct
            indices = self._among_ranks(numbers * self._workers + self._worker)
        self._length = max(self._length, int(indices.max(initial=-1)) + 1)
        sizes = self._measurer.sizes_of(samples, indices)
        if not number and len(np.unique(sizes[:1])) >= _TELLING_SIZES:
            self._maker.opening = _crc(sizes)
        if samples and self._planner is None:
            self._maker.names = self._measurer.all_names
            self._planner = recipe.planner(self._measurer.all_names)
        return Held(samples, sizes, numbers, indices)

    def _among_ranks(self, indices: Ints) -> Ints:
        recipe = self._recipe
        return indices * recipe.ranks + recipe.rank if recipe.sharded else indices

    def _place_of(self, index: int) -> str:
        """Say where the source has the sample of this index."""
        recipe = self._recipe
        if isinstance(recipe.source, Shards):
            return recipe.source.place_of(index)
        parts = (recipe.ranks if recipe.sharded else 1) * self._workers // self._stride
        return f"position {index // parts:,} of the stream"

    def _without_oversize(self, held: Held) -> Held:
        if not held.samples or self._planner is None or self._planner.options.oversize == "alone":
            return held
        if not (over := self._planner.over(held.sizes)).any():
            return held
        if self._planner.options.oversize == "error":
            first = int(over.argmax())
            place = self._place_of(held.indices[first])
            raise self._recipe.oversize_error(self._planner.names, held.sizes[:, first], place)
        self._skipped += int(over.sum())
        if self._recipe.has_shards:
            skipped = News(skipped=tuple(held.indices[over].tolist()))
            self._maker.news = self._maker.news.joined(skipped)
        return held.take(np.flatnonzero(~over))

    def _rest(self, both: Held, start: Start, served: int, is_last: bool) -> tuple[Held, int]:
        """What to plan after a restart, and its turns that are served already."""
        recipe, wanted = self._recipe, numbers_in(start.held)
        # In a state of format 1, those of the first buffer count from a buffer before it too.
        wanted = (
            wanted + (start.buffer - 1) * recipe.buffer if start.buffer else wanted % recipe.buffer
        )
        held = both.take(np.flatnonzero(np.isin(both.numbers, wanted)))
        planner = self._planner_of(start) if len(held.samples) == len(wanted) else None
        plan = None
        if planner and (recipe.step_samples or _takes(planner, held)):
            plan = self._planned(planner, held, start.buffer, is_last)
        if plan is None or _digest(held, plan) != start.digest:
            raise PlanError(
                "The stream cannot be resumed exactly: its source does not give the samples that "
                "it gave before, or measure or cost has changed. Use the same data, with a seed "
                "for any shuffle of its own. If its state_dict is not exact, pass "
                "`lambda: source` as the source, which is then read from its start."
            )
        if planner is self._planner:
            return self._without_oversize(held), served
        assert start.options is not None
        self._spare = self._maker.spare(held, start)
        members, offsets = plan.batches
        unseen = np.append(members[offsets[served * start.options.num_replicas] :], plan.waiting)
        return self._without_oversize(held.take(np.sort(unseen))), 0

    def _planner_of(self, start: Start) -> BufferPlanner | None:
        """Return the planner that a buffer had before a restart."""
        options, names = start.options, self._measurer.all_names
        if self._planner is None or options in (None, self._planner.options):
            return self._planner
        if options is None or not set(options.max_total or ()) <= set(names):
            return None
        return BufferPlanner(options, names, self._recipe.cost, self._recipe.communicates)

    def _planned(
        self, planner: BufferPlanner, held: Held, number: int, is_last: bool
    ) -> BufferPlan:
        waited = int(np.searchsorted(held.numbers, number * self._recipe.buffer))
        part = self._recipe.rank if self._recipe.sharded else 0
        key = self._recipe.key("plan", part, self._worker, number)
        plan = planner.plan(held.sizes, waited, key, is_last)
        each = 1 if self._recipe.step_samples else planner.options.num_replicas
        if not number and not is_last and each > 1 and len(plan.cost) < _LEAST_TURNS * each:
            warnings.warn(
                f"buffer={self._recipe.buffer:,} holds fewer than {_LEAST_TURNS} batches for each "
                f"of {each} ranks, so batches will not be full or even. Raise it tenfold.",
                stacklevel=2,
            )
        return plan

    def _seeds(self, purpose: int | str) -> Seeds:
        """The same in all workers that must see the same samples."""
        salt = self._recipe.salt
        if worker_info():  # there torch has seeded all three from its own
            salt = salt[-1:] * len(salt)
        part = self._worker - self._first
        return tuple(self._recipe.source_key(part, purpose, own) for own in salt)


def _takes(planner: BufferPlanner, held: Held) -> bool:
    return planner.options.oversize == "alone" or not planner.over(held.sizes).any()


def _digest(held: Held, plan: BufferPlan) -> int:
    return _crc(held.sizes, *plan.batches)


def _crc(*arrays: Ints) -> int:
    return zlib.crc32(b"".join(array.astype("<i8").tobytes() for array in arrays))
