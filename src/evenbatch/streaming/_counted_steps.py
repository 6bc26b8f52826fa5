"""Steps of a fixed count of samples over all ranks.

Loader workers hand on lots of samples that are not collated yet. A window of steps is made of them:

1. Where each rank reads its own part, the ranks say how many samples they hold. All give the same
   number, and those that have more make up for those that run dry.
2. Each rank arranges its samples into its shares of the steps, and cuts each share into batches.
3. The ranks say how many batches each share needs. All cut theirs into as many as the most.
4. They say what their batches hold, for the loss weights.

Where all ranks read one stream, each makes the whole steps, and keeps its own batches.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..planning import CountPlanner, Ints, ceil_div, shuffled
from ._exchange import Exchange, refuse_equal_parts
from ._packing import NO_SAMPLES, BufferedSamples, BufferStart, PackedBatch, Turns
from ._position import StreamPosition, WorkerPositions
from ._recipe import Recipe
from ._shard_ledger import ShardUpdates, UsedSamples
from ._steps import StreamStep, WorkerMerger

Share = list[Ints]
"""The batches that one reading of the source gives a step. An empty one needs a filler."""


class _Offer(NamedTuple):
    """What one reading of the source has for a window. `marks` are from before its samples."""

    marks: WorkerPositions
    samples: int
    names: tuple[str, ...]
    opening: int | None


class _Lots:
    """A rank's samples in the order in which they are used.

    Attributes:
        first: what is known of the first lot in hand, or else of the latest.
    """

    def __init__(self, merger: WorkerMerger, taken: int) -> None:
        self._merger, self._taken = merger, taken
        self._lots: collections.deque[tuple[WorkerPositions, PackedBatch]] = collections.deque()
        self._count = -taken
        self.first: Turns | None = None
        self.error: Exception | None = None  # it is kept until the ranks next meet

    def offer(self, wanted: int) -> _Offer:
        """Read until so many samples are in hand, or the source ends."""
        try:
            while self._count < wanted and not self.error:
                marks = self._merger.marks
                if not (item := self._merger.take()):
                    break
                self._lots.append((marks, item))
                self._count += len(item[0])
        except Exception as error:
            self.error = error
        marks = self._merger.marks
        if self._lots:
            marks, (_, self.first, _) = self._lots[0]
        names, opening = (self.first.names, self.first.opening) if self.first else ((), None)
        count = max(min(self._count, wanted), 0)
        return _Offer(marks._replace(taken=self._taken), count, names, opening)

    def take(self, count: int) -> tuple[BufferedSamples, ShardUpdates]:
        """Return the next samples, and what goes into the ledger with them."""
        samples: list[Any] = []
        sizes, indices, news = [], [], ShardUpdates()
        while len(samples) < count:
            lot, turns, number = self._lots[0][1]
            part = slice(self._taken, self._taken + count - len(samples))
            samples += lot[part]
            sizes.append(turns.sizes[:, turns.span_of(number)][:, part])
            indices.append(turns.indices[turns.span_of(number)][part])
            news = news if self._taken else news.joined(turns.use_of(number).news)
            self._taken = part.stop if part.stop < len(lot) else 0
            if not self._taken:
                self._lots.popleft()
        self._count -= count
        if not samples:
            return NO_SAMPLES, news
        return BufferedSamples(
            samples, np.hstack(sizes), np.arange(count), np.hstack(indices)
        ), news


def counted_steps(
    recipe: Recipe,
    merger: WorkerMerger,
    position: StreamPosition,
    taken: int,
    exchange: Exchange | None,
) -> Iterator[StreamStep]:
    """Yield a pass's steps, whose batches list samples. For `taken`, see `WorkerPositions`."""
    lots, each = _Lots(merger, taken), recipe.step_samples
    parts = recipe.ranks if exchange else 1
    most_steps = max(recipe.buffer * parts // each, 1)
    most_steps = min(most_steps, recipe.lookahead) if exchange else most_steps
    planner = None
    while True:
        offers = _offers(lots, ceil_div(most_steps * each, parts), each, exchange)
        if not position.step and not recipe.has_shards:
            refuse_equal_parts([offer.opening for offer in offers])
        total = sum(offer.samples for offer in offers)
        if not total or (total < each and recipe.packing["remainder"] == "drop"):
            return
        steps = min(total // each, most_steps) or 1
        counts = _counts([offer.samples for offer in offers], min(steps * each, total), steps)
        planner = planner or recipe.planner(next(offer.names for offer in offers if offer.names))
        assert isinstance(planner, CountPlanner)
        position = position._replace(parts=tuple(offer.marks for offer in offers))
        for step in _Window(recipe, planner, lots, counts, position, exchange).steps():
            yield step
            position = step.after
        position = position._replace(step=position.step + steps, steps_served=0)


def _offers(lots: _Lots, wanted: int, each: int, exchange: Exchange | None) -> list[_Offer]:
    """Return each part's offer. If they are too few for a step, all parts have ended."""
    offer = lots.offer(wanted)
    if exchange is None:
        if lots.error:
            raise lots.error
        return [offer]
    witness = offer.samples, lots.first and lots.first.start.digest
    offers = exchange.open_window(offer, witness, lots.error)
    if wanted < each and sum(offer.samples for offer in offers) < each:
        offers = exchange.gather(lots.offer(each), lots.error)
    return offers


def _counts(held: list[int], total: int, steps: int) -> Ints:
    """Return each part's samples in each step. They are as equal as what the parts hold allows."""
    given = np.zeros(len(held), np.int64)
    for done, part in enumerate(np.argsort(held, kind="stable")):
        given[part] = min(held[part], ceil_div(total, len(held) - done))
        total -= int(given[part])
    # The parts' samples stand in one line, and are dealt to the steps in turn.
    turn = (np.arange(steps) - (np.cumsum(given) - given)[:, None]) % steps
    counts: Ints = given[:, None] // steps + (turn < given[:, None] % steps)
    return counts


class _Window:
    """Some steps, from this rank's samples to its batches."""

    def __init__(
        self,
        recipe: Recipe,
        planner: CountPlanner,
        lots: _Lots,
        counts: Ints,
        position: StreamPosition,
        exchange: Exchange | None,
    ) -> None:
        self._recipe, self._planner, self._position = recipe, planner, position
        self._exchange, self._part = exchange, recipe.rank if exchange else 0
        self._held, self._news = lots.take(int(counts[self._part].sum()))
        self._start = lots.first.start if lots.first else BufferStart(0, None, b"", None, 0)
        shares = self._shares(counts[self._part])
        self._spare = self._held.take(self._held.smallest) if self._held.samples else NO_SAMPLES
        if exchange:
            shares = self._matched(shares, exchange)
            if not counts.any(axis=1).all():
                self._borrow_spare(int(counts.any(axis=1).argmax()), exchange)
        # All ranks have their costliest share first. They shuffle the steps alike.
        order = shuffled(len(shares), recipe.key("window", position.step)).tolist()
        self._shares_in_order = [shares[step] for step in order]

    def _shares(self, counts: Ints) -> list[Share]:
        recipe, held = self._recipe, self._held
        shares: list[Share] = [[] for _ in counts]
        if not held.samples:
            return shares
        key = recipe.key("steps", self._part, self._position.step)
        measured = len(held.sizes) - bool(recipe.calibration)
        steps = self._planner.steps(held.sizes, measured, counts[counts > 0], key)
        (members, offsets), turns = self._planner.cut(held.sizes, steps, key)
        batches = iter(np.split(members, offsets[1:-1]))
        for step, count in zip(np.flatnonzero(counts), turns * recipe.sharing, strict=True):
            shares[step] = [next(batches) for _ in range(count)]
        return shares

    def _matched(self, shares: list[Share], exchange: Exchange) -> list[Share]:
        """Cut each share into as many batches as any rank's share of that step has."""
        most = np.max(exchange.gather([len(share) for share in shares]), axis=0)
        for share, count in zip(shares, most.tolist(), strict=True):
            while len(share) < count:
                share.sort(key=len)
                share += np.array_split(share.pop(), 2) if share else [np.empty(0, np.int64)]
        return shares

    def _borrow_spare(self, lender: int, exchange: Exchange) -> None:
        """Give the ranks that have run dry a sample to make fillers of."""
        lent = exchange.gather(self._spare if self._part == lender else None)[lender]
        assert lent is not None
        self._spare = self._spare if self._spare.samples else lent

    def steps(self) -> Iterator[StreamStep]:
        """Yield those of the window's steps that are still to be served."""
        recipe, position = self._recipe, self._position
        batches = [batch for share in self._shares_in_order for batch in share]
        turns, samples, uses = self._turns_of(batches)
        seat, first = recipe.rank, 0
        for done, share in enumerate(self._shares_in_order):
            span = range(first, first := first + len(share) // recipe.sharing)
            if done < position.steps_served:
                continue
            real = turns.real[span.start : span.stop]
            after = position._replace(
                steps_served=done + 1,
                served=0,
                batches=position.batches + real.size,
                fillers=position.fillers + int((~real).sum()),
            )
            items = [(samples[turns.span_of(number)], turns, number) for number in span]
            before, own_uses = position._replace(served=0), uses[span.start : span.stop]
            number = position.step + done
            yield StreamStep(items, number, position.served, before, after, None, seat, own_uses)
            position = after

    def _turns_of(self, batches: list[Ints]) -> tuple[Turns, list[Any], list[list[UsedSamples]]]:
        """Return what is known of all ranks' batches, this rank's samples, and their uses."""
        recipe, pool = self._recipe, self._held.joined(self._spare)
        real = np.array([len(batch) > 0 for batch in batches])
        filler = np.array([len(pool.samples) - 1])
        batches = [batch if len(batch) else filler for batch in batches]
        counts = np.array([len(batch) for batch in batches])
        totals = np.add.reduceat(pool.sizes[:, np.hstack(batches)], counts.cumsum() - counts, 1)
        units = np.vstack([counts, totals]).T.reshape(-1, recipe.sharing, 1 + len(totals))
        own = batches[recipe.seat :: recipe.sharing]
        uses = self._uses_of(pool, own, real) if recipe.has_shards else []
        tables = [(units, real.reshape(-1, recipe.sharing), uses)]
        all_units, all_real, all_uses = zip(
            *(self._exchange.gather(tables[0]) if self._exchange else tables), strict=True
        )
        held, real = pool.take(np.hstack(own)), np.hstack(all_real)
        offsets = np.cumsum([0, *map(len, own)]).tolist()
        of_batches = offsets, held.indices, held.sizes, np.hstack(all_units), real, 0 * real
        turns = Turns(0, self._start, 0, self._planner.names, *of_batches, None, None)
        by_turn = [[use for use in turn if use] for turn in zip(*all_uses, strict=True)]
        return turns, held.samples, by_turn

    def _uses_of(
        self, pool: BufferedSamples, batches: list[Ints], real: Ints
    ) -> list[UsedSamples | None]:
        """Return each batch's entry for the ledger. The first real one brings the news."""
        uses: list[UsedSamples | None] = [None] * len(batches)
        news = self._news
        for number in np.flatnonzero(real):
            batch = batches[number]
            uses[number], news = (
                UsedSamples(pool.indices[batch], pool.sizes[0, batch], news),
                ShardUpdates(),
            )
        return uses
