"""Steps of a fixed count of samples over all ranks.

Loader workers hand on lots of samples that are not collated yet. A window of steps is made of them:

1. Where each rank reads its own part, the ranks say how many samples they hold. All give the same
   number, and those that have more make up for those that run dry.
2. Each rank arranges its samples into its shares of the steps, and cuts each share into batches.
3. The ranks say how many batches each share needs. All cut theirs into as many as the most.
4. They say what their batches hold, for the loss weights.

Where all ranks read one stream, each makes the whole steps, and keeps its own batches.

Words used here:

- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- A part's *ranks* are those that read it: one if the stream is sharded, or else all.
- A *lot* is a few samples in random order, which travel from a worker in place of a batch.
- A *window* is several steps that are arranged at once.
- A *share* is what one part gives one step.
- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- A *filler* is a batch of loss weight 0, for a rank that has no *real* one. It repeats the *spare*,
  a small sample that is kept for this.
- A batch's *units* are what a loss may be divided by: its count of samples, and each size's total.
- The *ledger* records which samples of the shards are used. A *use* is one batch's entry in it.
- *News* are what else the ledger must hear of: the shards that ended, and the samples skipped.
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

_NO_BUFFER = BufferStart(buffer=0, source=None, held=b"", options=None, digest=0)


class _Offer(NamedTuple):
    """What one part of the stream has for a window.

    Attributes:
        positions: of its workers, before these samples.
        samples: how many it offers.
        names: of the sizes, or empty if it has measured no sample.
        opening: a digest of the sizes in its first buffer, to notice ranks that read the same.
    """

    positions: WorkerPositions
    samples: int
    names: tuple[str, ...]
    opening: int | None


class _PartTables(NamedTuple):
    """One part's batches of a window: `units` and `real` as in `Turns`, and ledger entries."""

    units: Ints
    real: Ints
    uses: list[UsedSamples | None]


class _Lots:
    """A rank's samples in the order in which they are used. They arrive in lots.

    Args:
        taken: how many samples of the first lot are used already.

    Attributes:
        first: what is known of the first lot in hand, or else of the latest.
    """

    def __init__(self, merger: WorkerMerger, taken: int) -> None:
        self._merger, self._taken = merger, taken
        self._lots: collections.deque[tuple[WorkerPositions, PackedBatch]] = collections.deque()
        self._count = -taken  # the unused samples in hand
        self.first: Turns | None = None
        self.error: Exception | None = None  # it is kept until the ranks next meet

    def offer(self, wanted: int) -> _Offer:
        """Read until `wanted` samples are in hand or the source ends, and say what there is.

        The offer has the workers' positions before the first lot in hand, so a restart reads that
        lot again. An error in reading is not raised, but kept in `error`.
        """
        # Read more lots, and keep with each the workers' positions before it.
        try:
            while self._count < wanted and not self.error:
                positions = self._merger.positions
                item = self._merger.take()
                if item is None:
                    break
                lot, _, _ = item
                self._lots.append((positions, item))
                self._count += len(lot)
        except Exception as error:
            self.error = error
        # Describe the first lot in hand. Without one, the offer has the workers' latest positions.
        positions = self._merger.positions
        if self._lots:
            positions, (_, self.first, _) = self._lots[0]
        names, opening = (self.first.names, self.first.opening) if self.first else ((), None)
        count = max(min(self._count, wanted), 0)
        return _Offer(positions._replace(taken=self._taken), count, names, opening)

    def take(self, count: int) -> tuple[BufferedSamples, ShardUpdates]:
        """Return the next samples, and what goes into the ledger with them.

        They must be in hand, as `offer` has said. They may span several lots, and end within one.
        """
        samples: list[Any] = []
        sizes, indices = [], []
        news = ShardUpdates()
        while len(samples) < count:
            _, (lot, turns, number) = self._lots[0]
            # The lot's unused samples, up to as many as are still wanted.
            piece = slice(self._taken, self._taken + count - len(samples))
            samples += lot[piece]
            lot_span = turns.span_of(number)  # `turns` may describe other lots too
            sizes.append(turns.sizes[:, lot_span][:, piece])  # by size and sample
            indices.append(turns.indices[lot_span][piece])
            if not self._taken:  # a lot's news go with its first sample
                news = news.joined(turns.use_of(number).news)
            if piece.stop < len(lot):  # the rest of this lot stays for the next call
                self._taken = piece.stop
            else:
                self._taken = 0
                self._lots.popleft()
        self._count -= count
        if not samples:
            return NO_SAMPLES, news
        taken = BufferedSamples(samples, np.hstack(sizes), np.arange(count), np.hstack(indices))
        return taken, news


def counted_steps(
    recipe: Recipe,
    merger: WorkerMerger,
    position: StreamPosition,
    taken: int,
    exchange: Exchange | None,
) -> Iterator[StreamStep]:
    """Yield a pass's steps of a fixed count. Their batches are lists of samples, not collated yet.

    Args:
        taken: how many samples of the first lot were used before `position`.
        exchange: None if all ranks read the same stream.
    """
    lots = _Lots(merger, taken)
    step_samples = recipe.step_samples
    parts = recipe.ranks if exchange else 1
    # A window holds about one buffer of each part, and at least one step.
    most_steps = max(recipe.buffer * parts // step_samples, 1)
    if exchange:
        most_steps = min(most_steps, recipe.lookahead)
    planner = None
    while True:
        # Find out how many samples each part has for the next window.
        wanted_of_each = ceil_div(most_steps * step_samples, parts)
        offers = _offers(lots, wanted_of_each, step_samples, exchange)
        # At the epoch's start, notice ranks that read the same. Shards are dealt out, so none do.
        if not position.step and not recipe.has_shards:
            refuse_equal_parts([offer.opening for offer in offers])
        # Decide how many steps those make, and how many samples each part gives each step.
        total = sum(offer.samples for offer in offers)
        if not total or (total < step_samples and recipe.packing["remainder"] == "drop"):
            return
        steps = min(total // step_samples, most_steps) or 1  # the last step may be short
        counts = _samples_by_part_and_step(
            [offer.samples for offer in offers], min(steps * step_samples, total), steps
        )
        # Only measured samples tell the names of the sizes, so the planner is made this late.
        if planner is None:
            planner = recipe.planner(next(offer.names for offer in offers if offer.names))
        assert isinstance(planner, CountPlanner)
        # Serve the window. Its positions all name its start, from which a restart makes it again.
        position = position._replace(parts=tuple(offer.positions for offer in offers))
        for step in _SampleWindow(recipe, planner, lots, counts, position, exchange).steps():
            yield step
            position = step.after
        position = position._replace(step=position.step + steps, steps_served=0)


def _offers(lots: _Lots, wanted: int, step_samples: int, exchange: Exchange | None) -> list[_Offer]:
    """Return each part's offer for the next window, or raise if reading has failed on any rank.

    Each part is asked for `wanted` samples. If the offers returned hold fewer than `step_samples`
    together, all parts have ended.
    """
    offer = lots.offer(wanted)
    if exchange is None:
        if lots.error:
            raise lots.error
        return [offer]
    digest = lots.first.start.digest if lots.first else None
    fingerprint = offer.samples, digest  # shows whether an earlier pass began with these samples
    offers = exchange.open_window(offer, fingerprint, lots.error)
    if wanted < step_samples and sum(offer.samples for offer in offers) < step_samples:
        # Some parts have run dry, so the others must offer more than their share.
        offers = exchange.gather(lots.offer(step_samples), lots.error)
    return offers


def _samples_by_part_and_step(offered: list[int], total: int, steps: int) -> Ints:
    """Return how many samples each part gives each step, as equal as the offers allow.

    Args:
        offered: the samples that each part has.
        total: the samples of all these steps together.
    """
    # From the smallest offer up, each part gives an equal share of what is still needed, or all
    # that it has. So larger parts make up for smaller ones.
    by_part = np.zeros(len(offered), np.int64)
    for done, part in enumerate(np.argsort(offered, kind="stable")):
        by_part[part] = min(offered[part], ceil_div(total, len(offered) - done))
        total -= int(by_part[part])
    # The parts' samples stand in one line, and are dealt to the steps like cards. So a part gives
    # each step the same number, and one more to the first `left_over` steps that its deal reaches.
    starts_in_line = np.cumsum(by_part) - by_part
    place_in_deal = (np.arange(steps) - starts_in_line[:, None]) % steps  # by part and step
    to_every_step, left_over = np.divmod(by_part[:, None], steps)
    counts: Ints = to_every_step + np.where(place_in_deal < left_over, 1, 0)
    return counts


class _SampleWindow:
    """Arranges this rank's samples for a window into steps, and cuts those into batches.

    With an `exchange`, making one waits for the other ranks, and so does `steps`.

    Args:
        counts: how many samples each part gives each step.
        position: at the window's start.
    """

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
        self._exchange = exchange
        self._part = recipe.rank if exchange else 0
        # Take this part's samples for the window, and make its batches of each step.
        self._held, self._news = lots.take(int(counts[self._part].sum()))
        self._start = lots.first.start if lots.first else _NO_BUFFER
        shares = self._shares(counts[self._part])
        # Fillers repeat the smallest sample, since all work on them is wasted.
        self._spare = self._held.take(self._held.smallest) if self._held.samples else NO_SAMPLES
        # Give all ranks equally many batches in each step, and a sample to make fillers of.
        if exchange:
            shares = self._matched(shares, exchange)
            has_samples = counts.any(axis=1)  # for each part
            if not has_samples.all():
                self._borrow_spare(lender=int(has_samples.argmax()), exchange=exchange)
        # All ranks have their costliest share first. They shuffle the steps alike.
        order = shuffled(len(shares), recipe.key("window", position.step)).tolist()
        self._shares_in_order = [shares[step] for step in order]

    def _shares(self, counts: Ints) -> list[Share]:
        """Return this part's batches for each step, given how many samples it gives each.

        A batch is an array of positions in `_held`. A step that gets no sample has no batch.
        """
        recipe, held = self._recipe, self._held
        shares: list[Share] = [[] for _ in counts]
        if not held.samples:
            return shares
        key = recipe.key("steps", self._part, self._position.step)
        measured = len(held.sizes)  # how many of its rows are sizes that the user measures
        if recipe.calibration:  # its last row is the predicted memory
            measured -= 1
        # Choose each step's samples, and cut the steps into batches.
        steps = self._planner.steps(held.sizes, measured, counts[counts > 0], key)
        (members, offsets), turns_by_step = self._planner.cut(held.sizes, steps, key)
        # The batches come as one list, step after step. Hand each step its own.
        batches = iter(np.split(members, offsets[1:-1]))
        batches_by_step = turns_by_step * recipe.ranks_per_part
        for step, count in zip(np.flatnonzero(counts), batches_by_step, strict=True):
            shares[step] = [next(batches) for _ in range(count)]
        return shares

    def _matched(self, shares: list[Share], exchange: Exchange) -> list[Share]:
        """Cut each share into as many batches as any rank's share of that step has.

        Ranks must run equally many batches in a step. A batch that comes out empty becomes a
        filler.
        """
        batches_by_rank_and_step = exchange.gather([len(share) for share in shares])
        most = np.max(batches_by_rank_and_step, axis=0)  # for each step
        for share, count in zip(shares, most.tolist(), strict=True):
            while len(share) < count:
                if share:  # halve the batch that has the most samples
                    share.sort(key=len)
                    share += np.array_split(share.pop(), 2)
                else:
                    share.append(np.empty(0, np.int64))
        return shares

    def _borrow_spare(self, lender: int, exchange: Exchange) -> None:
        """Give the ranks that have run dry a sample to make fillers of."""
        lent = exchange.gather(self._spare if self._part == lender else None)[lender]
        assert lent is not None
        if not self._spare.samples:
            self._spare = lent

    def steps(self) -> Iterator[StreamStep]:
        """Yield those of the window's steps that are still to be served.

        After a restart, `position` says how many whole steps to pass over, and how many batches of
        the next.
        """
        recipe, position = self._recipe, self._position
        batches = [batch for share in self._shares_in_order for batch in share]
        turns, samples, uses = self._turns_of(batches)
        stop = 0
        for done, share in enumerate(self._shares_in_order):
            start = stop  # the step's turns are those from `start` to before `stop`
            stop = start + len(share) // recipe.ranks_per_part
            if done < position.steps_served:
                continue
            # The position after this step counts the batches and fillers of all ranks.
            real = turns.real[start:stop]  # by turn and rank
            after = position._replace(
                steps_served=done + 1,
                served=0,
                batches=position.batches + real.size,
                fillers=position.fillers + int((~real).sum()),
            )
            yield StreamStep(
                items=[(samples[turns.span_of(turn)], turns, turn) for turn in range(start, stop)],
                number=position.step + done,
                first=position.served,
                before=position._replace(served=0),
                after=after,
                tables=None,
                own_column=recipe.rank,
                uses=uses[start:stop],
            )
            position = after

    def _turns_of(self, batches: list[Ints]) -> tuple[Turns, list[Any], list[list[UsedSamples]]]:
        """Describe the window's turns, given this part's batches in order.

        Where ranks read their own parts, they exchange their tables here. So all must call this,
        and each waits for the others.

        Args:
            batches: turn by turn, and in each turn one for each rank of the part.

        Returns:
            The `Turns` of all ranks, this rank's samples in the order of its batches, and for each
            turn the ledger's entries.
        """
        recipe = self._recipe
        ranks_per_part = recipe.ranks_per_part
        # The batches are positions in this pool. An empty one gets the spare, and is a filler.
        pool = self._held.joined(self._spare)
        is_real = np.array([len(batch) > 0 for batch in batches])
        filler = np.array([len(pool.samples) - 1])  # the spare is the pool's last sample
        batches = [batch if len(batch) else filler for batch in batches]
        # Work out each batch's units: its count of samples, then its total of each size.
        counts = np.array([len(batch) for batch in batches])
        sizes = pool.sizes[:, np.hstack(batches)]  # by size and sample, batch after batch
        batch_starts = counts.cumsum() - counts
        totals = np.add.reduceat(sizes, batch_starts, axis=1)  # by size and batch
        units = np.vstack([counts, totals]).T  # by batch and unit
        # Make this part's tables, with a row for each turn and a column for each of its ranks.
        own_batches = batches[recipe.rank_in_part :: ranks_per_part]
        own_part = _PartTables(
            units=units.reshape(-1, ranks_per_part, 1 + len(totals)),  # by turn, rank and unit
            real=is_real.reshape(-1, ranks_per_part),
            # With shards a part has one rank. So `own_batches` is all batches, and `is_real` fits.
            uses=self._uses_of(pool, own_batches, is_real) if recipe.has_shards else [],
        )
        # Get all parts' tables. Side by side, they have a column for each rank of the job.
        parts = self._exchange.gather(own_part) if self._exchange else [own_part]
        of_rank = pool.take(np.hstack(own_batches))
        real = np.hstack([part.real for part in parts])
        turns = Turns(
            worker=0,
            start=self._start,
            first=0,
            names=self._planner.names,
            offsets=np.cumsum([0, *map(len, own_batches)]).tolist(),
            indices=of_rank.indices,
            sizes=of_rank.sizes,
            units=np.hstack([part.units for part in parts]),
            real=real,
            cost=np.zeros(real.shape, np.int64),  # nothing reads it under a fixed count
            witness=None,
            opening=None,
        )
        # Regroup the ledger's entries from parts to turns, without the fillers' None.
        uses_by_turn = zip(*(part.uses for part in parts), strict=True)
        return turns, of_rank.samples, [[use for use in uses if use] for uses in uses_by_turn]

    def _uses_of(
        self, pool: BufferedSamples, batches: list[Ints], real: Ints
    ) -> list[UsedSamples | None]:
        """Return each batch's entry for the ledger, or None for a filler.

        The window's news must be entered once, so they go with the first real batch.
        """
        uses: list[UsedSamples | None] = [None] * len(batches)
        news = self._news
        for number in np.flatnonzero(real):
            batch = batches[number]
            uses[number] = UsedSamples(pool.indices[batch], pool.sizes[0, batch], news)
            news = ShardUpdates()
        return uses
