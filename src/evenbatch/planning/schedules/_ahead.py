"""Make the blocks of a large epoch a few at a time, on several cores. It changes no batch."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ..base import AHEAD_SAMPLES, on_threads, threads_for

_T = TypeVar("_T")


class Blocks(Generic[_T]):
    """Gives `make(number)`, and keeps the latest. `make` must change nothing that it reads.

    Args:
        count: of the blocks.
        samples: in all of them.
    """

    def __init__(self, make: Callable[[int], _T], count: int, samples: int) -> None:
        self._make, self._count = make, count
        self._threads = threads_for(samples)
        self._at_once = max(AHEAD_SAMPLES * count // max(samples, 1), self._threads)
        self._made: dict[int, _T] = {}

    def __getitem__(self, number: int) -> _T:
        made = self._made
        if number in made:
            return made[number]
        # A first block is made alone, so that starting and seeking stay quick.
        if self._threads == 1 or number - 1 not in made:
            made = {number: self._make(number)}
        else:
            numbers = range(number, min(number + self._at_once, self._count))
            made = dict(zip(numbers, on_threads(self._make, numbers, self._threads), strict=True))
        self._made = made
        return made[number]
