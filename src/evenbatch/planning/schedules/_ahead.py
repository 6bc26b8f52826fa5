"""Make the blocks of a large epoch a few at a time, on several cores. It changes no batch."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ..base import AHEAD_SAMPLES, on_threads, threads_for

_T = TypeVar("_T")


class Blocks(Generic[_T]):
    """Makes numbered blocks, and keeps the latest.

    Args:
        count: of the blocks.
        samples: in all of them.
    """

    def __init__(self, count: int, samples: int) -> None:
        self._count = count
        self._threads = threads_for(samples)
        self._at_once = max(AHEAD_SAMPLES * count // max(samples, 1), self._threads)
        self._made: dict[int, _T] = {}

    def get(self, number: int, make: Callable[[int], _T]) -> _T:
        """Return `make(number)`. `make` must change nothing that it reads."""
        # Kept here, an epoch's method would hold that epoch until a full garbage collection.
        made = self._made
        if number in made:
            return made[number]
        # A first block is made alone, so that starting and seeking stay quick.
        if self._threads == 1 or number - 1 not in made:
            made = {number: make(number)}
        else:
            numbers = range(number, min(number + self._at_once, self._count))
            made = dict(zip(numbers, on_threads(make, numbers, self._threads), strict=True))
        self._made = made
        return made[number]
