"""Exhaustive search, which settles inputs of a few samples and proves when they are impossible."""

import functools

from ..base import Ints, below, draw
from ..inputs import Bounds


class Undecided(Exception):
    """The search ran out of its budget."""


def search(bounds: Bounds, classes: Ints, batches: int, key: int) -> list[int] | None:
    """Return a batch number for each item, with exactly `batches` batches; None if impossible."""
    load = bounds.load[classes].tolist()
    lengths, entries = bounds.tables_of(classes)
    caps, floors = bounds.caps.tolist(), bounds.floors.tolist()
    items = sorted(range(len(load)), key=load.__getitem__, reverse=True)
    # A batch is its count, then its total in each dimension. Where items differ in their entries,
    # its longest length and its entries in each dimension follow.
    dims = len(caps)
    state = [(0,) * (1 + dims * (1 if entries is None else 3))] * batches
    owner = [0] * len(load)
    dead_ends: set[tuple[tuple[int, ...], ...]] = set()
    firsts = [below(draw(key, depth), batches) for depth in range(len(items))]
    turns = [(*range(first, batches), *range(first)) for first in firsts]

    def is_wanting(batch: tuple[int, ...]) -> bool:
        """Return whether a batch is empty or below a floor."""
        return not batch[0] or any(map(int.__lt__, batch[1:], floors))

    @functools.cache
    def joined(batch: tuple[int, ...], depth: int) -> tuple[tuple[int, ...], int] | None:
        """Add item `depth` to a batch, or return None if it does not fit.

        Return the new batch, and 1 if it has just stopped wanting, or else 0.
        """
        item = items[depth]
        if entries is None:
            sizes = zip(batch[1:], load[item], strict=True)
            after = (batch[0] + 1, *(bounds.total.joined(n, batch[0], size) for n, size in sizes))
        else:
            longest = [*map(max, batch[1 + dims : -dims], lengths[item].tolist())]
            held = [*map(int.__add__, batch[-dims:], entries[item].tolist())]
            after = (batch[0] + 1, *map(int.__mul__, longest, held), *longest, *held)
        fits = all(map(int.__le__, after[1:], caps))
        return (after, is_wanting(batch) - is_wanting(after)) if fits else None

    def place(depth: int, wanting: int) -> bool:
        """Place the items from `depth` on, while `wanting` batches need more; say if it worked."""
        if wanting > len(items) - depth:
            return False
        if depth == len(items):
            return True
        position = tuple(sorted(state))
        if position in dead_ends:
            return False
        if len(dead_ends) > bounds.nodes // batches:
            raise Undecided
        for batch in turns[depth]:
            before = state[batch]
            if found := joined(before, depth):
                state[batch], owner[items[depth]] = found[0], batch
                if place(depth + 1, wanting - found[1]):
                    return True
                state[batch] = before
        dead_ends.add(position)
        return False

    return owner if place(0, batches) else None
