"""Exhaustive search, which settles inputs of a few samples and proves when they are impossible."""

from ..base import below, draw
from ..inputs import Bounds


class Undecided(Exception):
    """The search ran out of its budget."""


def search(bounds: Bounds, load: list[list[int]], batches: int, key: int) -> list[int] | None:
    """A batch number for each row of `load`, with exactly `batches` batches; None if impossible."""
    caps, floors = bounds.caps.tolist(), bounds.floors.tolist()
    items = sorted(range(len(load)), key=load.__getitem__, reverse=True)
    # A batch is its count, then its total in each dimension.
    state = [(0,) * (len(caps) + 1)] * batches
    owner = [0] * len(load)
    dead_ends: set[tuple[tuple[int, ...], ...]] = set()

    def wanting(batch: tuple[int, ...]) -> bool:
        return not batch[0] or any(map(int.__lt__, batch[1:], floors))

    def place(depth: int) -> bool:
        if sum(map(wanting, state)) > len(items) - depth:
            return False
        if depth == len(items):
            return True
        position = tuple(sorted(state))
        if position in dead_ends:
            return False
        if len(dead_ends) > bounds.nodes // batches:
            raise Undecided
        turn = below(draw(key, depth), batches)
        for batch in (*range(turn, batches), *range(turn)):
            before = state[batch]
            sizes = zip(before[1:], load[items[depth]], strict=True)
            values = (bounds.total.joined(total, before[0], size) for total, size in sizes)
            state[batch] = (before[0] + 1, *values)
            owner[items[depth]] = batch
            if all(map(int.__le__, state[batch][1:], caps)) and place(depth + 1):
                return True
            state[batch] = before
        dead_ends.add(position)
        return False

    return owner if place(0) else None
