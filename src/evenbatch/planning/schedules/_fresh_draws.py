"""Draws that follow the seed and are fresh in every lap: those of algorithm 2."""

import copy
import functools

import numpy as np

from ...support import PlanError
from ..base import Ints, derive, hashed, narrow, offsets_of, owners_of, permuted, pinned, ranges
from ..inputs import Problem
from ._drawing import LAP_BITS, Draws

_DEVIATIONS = 4


def draws_for(problem: Problem) -> Draws:
    """Return the way of drawing that the problem's algorithm and groups call for."""
    if problem.options.features.draws_afresh or problem.labels is not None:
        return FreshDraws(problem)
    return Draws(problem)


class FreshDraws(Draws):
    """Draws whose order is new in every lap. They differ from `Draws` in two ways.

    Each lap shuffles bands of samples of like size, and not only equal ones. A band is twice as
    long as a lap has epochs, so a sample can come in any epoch, and an epoch still has every size.

    A block of epochs gets its draws by `_drawn_before`. Each source's are then halved again and
    again, down to single epochs. Sources with an odd number are paired with their neighbours in
    size, and a coin decides which of a pair gives its odd draw to the earlier half. So every epoch
    has the exact total, and another seed or epoch has independent luck.
    """

    def at_most(self) -> "FreshDraws":
        """Return draws that give each part, in every epoch, as many as it can get in any."""
        draws = copy.copy(self)
        exact = self._edges[self._parts]
        draws.set_edges(self._with_parts(self._edges, offsets_of(self.part_counts[1]), exact))
        draws.count, draws.parts_are_fixed = int(self.part_counts[1].sum()), True
        return draws

    @property
    def part_counts(self) -> tuple[Ints, Ints]:
        """The fewest and the most draws that each part gets in an epoch."""
        whole, fraction = np.diff(self._whole[self._parts]), np.diff(self._fraction[self._parts])
        return whole - (fraction < 0), whole + (fraction > 0)

    def classes(self, epochs: int) -> list[Ints]:
        """Return, for each part of `of`, the classes that the first epochs draw: a row each."""
        counts = self._first_counts(epochs)
        source = owners_of(counts.ravel()) % len(self.sources)
        nth = ranges((np.cumsum(counts, axis=0) - counts).ravel(), counts.ravel())
        lap, nth = np.divmod(nth, self._sizes[source])
        table = self._classes_at(source, lap, self._place(source, nth)).reshape(epochs, self.count)
        parts = np.split(table, offsets_of(counts[0])[self._parts[1:-1]], axis=1)
        return [part for part in parts if part.size]

    def spread(self, values: Ints) -> Ints:
        """Return, for each part of `of`, about how far two epochs' sums of `values` can differ.

        A source's bands are sorted, so together they add about one draw's worth of chance.
        """
        ends = [
            values[self._classes[self._run_at(at)]]
            for at in (self._starts, self._starts + self._sizes - 1)
        ]
        squares = np.add.reduceat((ends[1] - ends[0]) ** 2, self._parts[:-1])
        highest = np.maximum.reduceat(ends[1], self._parts[:-1]) * bool(self._fraction.any())
        spread: Ints = (_DEVIATIONS * np.sqrt(squares + highest**2)).astype(np.int64)
        return spread[self.part_counts[1] > 0]

    def _rounded(self, edges: Ints) -> Ints:
        """Round each part's draws to a whole number, unless that changes its share too much."""
        options, exact = self._problem.options, edges[self._parts]
        shares, rounded = np.diff(exact), np.diff(np.rint(exact))
        self._edges = edges
        if (abs(rounded - shares) > pinned.ROUNDED_SHARE * shares).any():
            if options.remainder == "fill" and not options.has_floor:
                self.parts_are_fixed = False
                return edges
            if not rounded.all():
                raise PlanError(
                    f"A source or group has only {shares.min():.2g} of each epoch's {self.count:,} "
                    "draws, which is no step of its own, so it would never be drawn. Raise its "
                    "weight or num_samples, or pass remainder='fill' and no floor."
                )
        return self._with_parts(edges, np.rint(exact), exact)

    def _with_parts(self, edges: Ints, wanted: Ints, exact: Ints) -> Ints:
        """Return `edges`, stretched so that the parts' `exact` edges become the `wanted`."""
        lengths = np.diff(self._parts)
        scale = np.diff(wanted) / np.where(np.diff(exact), np.diff(exact), 1)
        inner = (edges[:-1] - np.repeat(exact[:-1], lengths)) * np.repeat(scale, lengths)
        return np.append(inner + np.repeat(wanted[:-1], lengths), wanted[-1])

    def _shuffled(self, source: Ints, lap: Ints, place: Ints) -> Ints:
        start, size, band = self._starts[source], self._sizes[source], self._bands[source]
        first: Ints = place - (place - start) % band
        keys = hashed(self._key, first << LAP_BITS ^ lap)
        first += permuted(place - first, np.minimum(band, start + size - first), keys)
        return first

    def _classes_at(self, source: Ints, lap: Ints, place: Ints) -> Ints:
        result: Ints = self._class_by_place.take(self._shuffled(source, lap, place))
        return result

    def _counts(self, epoch: int) -> tuple[Ints, Ints]:
        if not self._fraction.any():
            return super()._counts(epoch)
        block = epoch >> pinned.FRESH_LEVELS
        before, counts = self._of_block(block)
        for level in reversed(range(pinned.FRESH_LEVELS)):
            early = self._halved(counts, level, [epoch >> level + 1])
            if epoch >> level & 1:
                before, counts = before + early[0], counts - early
            else:
                counts = early
        return before, counts[0]

    def _first_counts(self, epochs: int) -> Ints:
        """Return each source's draws in the first epochs, with a row for each epoch."""
        blocks = range(-(-epochs >> pinned.FRESH_LEVELS))
        counts = np.concatenate([self._of_block(block)[1] for block in blocks])
        for level in reversed(range(pinned.FRESH_LEVELS)):
            early = self._halved(counts, level, [*range(len(counts))])
            halves = np.stack([early, counts - early], axis=1).reshape(-1, counts.shape[1])
            counts = halves[: -(-epochs >> level)]
        return counts

    def _of_block(self, block: int) -> tuple[Ints, Ints]:
        """Return each source's draws before a block of epochs, and in it as a one-row table."""
        # Each seed begins elsewhere in the sequence that rounds the blocks.
        first = self._key % (1 << pinned.FRESH_LEVELS)
        zero, before, after = (
            self._drawn_before(first + n << pinned.FRESH_LEVELS) for n in (0, block, block + 1)
        )
        return before - zero, (after - before).astype(np.int64)[None]

    def _halved(self, counts: Ints, level: int, spans: list[int]) -> Ints:
        """Return the earlier half of each row's draws. Row `i` is for the epochs `spans[i]`."""
        keys = np.array([derive(self._key, level, span) for span in spans], np.int64)
        early, odd = counts >> 1, np.flatnonzero(counts & 1)
        if len(self._parts) > 2:
            # Sources pair up inside their part. Where one is left over, it pairs with another such.
            row, source = np.divmod(odd, counts.shape[1])
            part = row * len(self._parts) + np.searchsorted(self._parts, source, side="right")
            lasts = np.flatnonzero(np.diff(part, append=-1))
            left_over = lasts[np.diff(lasts, prepend=-1) % 2 == 1]
            odd = np.concatenate([np.delete(odd, left_over), odd[left_over]])
        row, source = np.divmod(odd[::2], counts.shape[1])
        coins = hashed(0, keys[row] ^ source) >> 32 & 1
        early.ravel()[np.where(coins, odd[::2], odd[1::2])] += 1
        return early

    @functools.cached_property
    def _bands(self) -> Ints:
        """The length of each source's bands. Its last is about as long as its others."""
        draws = np.maximum(np.diff(self._edges).astype(np.int64), 1)
        bands = np.maximum(self._sizes // np.maximum(2 * self._sizes // draws, pinned.DRAW_BAND), 1)
        result: Ints = -(-self._sizes // bands)
        return result

    @functools.cached_property
    def _class_by_place(self) -> Ints:
        """The class of each of the sorted samples."""
        classes = self._classes.astype(narrow(len(self._problem.counts)))
        return np.repeat(classes, np.diff(self._runs))
