"""Exhaustive search, which settles inputs of a few samples and proves when they are impossible."""

from ._bounds import Bounds
from ._random_kernels import below, draw


class Undecided(Exception):
    """The search ran out of its budget."""


def search(bounds: Bounds, load: list[list[int]], batches: int, key: int) -> list[int] | None:
    """A batch number for each row of `load`, with exactly `batches` batches; None if impossible."""
    caps, floors = bounds.caps.tolist(), bounds.floors.tolist()
    items = sorted(range(len(load)), key=load.__getitem__, reverse=True)
    # A batch is its count, then its sum (or, if padded, its maximum) in each dimension.
    state = [(0,) * (len(caps) + 1)] * batches
    owner = [0] * len(load)
    dead_ends: set[tuple[tuple[int, ...], ...]] = set()

    def totals(batch: tuple[int, ...]) -> list[int]:
        return [value * (batch[0] if bounds.padded else 1) for value in batch[1:]]

    def wanting(batch: tuple[int, ...]) -> bool:
        return not batch[0] or any(map(int.__lt__, totals(batch), floors))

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
            values = map(max if bounds.padded else int.__add__, before[1:], load[items[depth]])
            state[batch] = (before[0] + 1, *values)
            owner[items[depth]] = batch
            if all(map(int.__le__, totals(state[batch]), caps)) and place(depth + 1):
                return True
            state[batch] = before
        dead_ends.add(position)
        return False

    return owner if place(0) else None
