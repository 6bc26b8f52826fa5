"""How a cap is lowered after running out of memory.

Training cannot try caps out, so `lowered_caps` takes one careful step. `predict` can run a batch
again, so its `FallingCap` searches, from the batches that ran and that failed:

1. Until a batch has run, each failure cuts the cap to a third of the batch that failed.
2. Then the cap is bisected between the largest batch that ran and the smallest that failed, until
   those two are close. It stays at the one that ran.
3. A failure may have been chance. So after many good batches one larger batch is tried, and if that
   runs, the cap rises again. Each failure on the way up makes the next wait five times as long.

The drawback is that the cap settles up to 13% below the best.

A *cap* is the most that a batch's sizes may add up to: the option `max_total`.
"""

import math
from collections.abc import Mapping

LOWERED = 0.8
"""The share of a cap that is kept, where a failure does not show how much would fit."""

_SEARCH_FACTOR = 3  # by which the cap moves while only one bound on it is known
_CLOSE_RATIO = 1.15  # of the load that failed to the load that ran, at which bisection ends
_FIRST_PATIENCE = 16  # good batches before a higher cap is tried
_PATIENCE_GROWTH = 5


def lowered_caps(
    failed: Mapping[str, int], fitted: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Return the caps to try after a batch with the totals `failed` has run out of memory.

    Args:
        fitted: the largest totals of batches that have run, if those are known. They become the
            caps if the failed batch was larger.
    """
    if fitted and any(total > fitted[name] for name, total in failed.items()):
        return dict(fitted)
    return {name: max(int(LOWERED * total), 1) for name, total in failed.items()}


class FallingCap:
    """Searches for the highest cap that does not run out of memory, by the steps listed above.

    A batch's **load** is its total as a share of the user's cap. The cap is given as such a share
    too, so it starts at 1.
    """

    def __init__(self) -> None:
        self._fits = 0.0  # the highest load that has run, or 0. It is always below `_fails`.
        self.forget_failures()

    def forget_failures(self) -> None:
        """Let the cap rise again, when one sample turns out to have caused the failures."""
        self._fails = math.inf  # the lowest load that has failed
        self._good_batches = 0  # since the last failure
        self._patience = _FIRST_PATIENCE

    @property
    def share(self) -> float:
        """The cap for the next batch, as a share of the user's cap."""
        if not self._fits:  # no batch has run yet
            return min(self._fails / _SEARCH_FACTOR, 1)
        if self._good_batches >= self._patience:  # try whether the failure was chance
            return min(self._fails * _CLOSE_RATIO, 1)
        if self._fails > self._fits * _CLOSE_RATIO:  # bisect
            return min(math.sqrt(self._fits * self._fails), 1)
        return self._fits

    @property
    def safe_share(self) -> float:
        """The share that is trusted to fit, without any trial of a higher one."""
        return min(self._fits or self.share, self.share)

    def note_success(self, load: float) -> None:
        """Note that a batch of this load has run."""
        # A sample above the cap runs alone, which does not show that a batch of its load fits.
        load = min(load, self.share)
        self._good_batches += 1
        self._fits = max(self._fits, load)
        if load >= self._fails:  # that failure was chance, so search further up
            self._fails = load * _SEARCH_FACTOR

    def note_failure(self, load: float) -> bool:
        """Note a batch that failed, and return whether the cap fell.

        It does not if a batch of that load has run before: then the load is not all that matters.
        """
        if load <= self._fits:
            return False
        before = self.share
        self._fails = min(self._fails, load)
        self._good_batches = 0
        if self._fits:
            self._patience *= _PATIENCE_GROWTH
        return self.share < before

    def lower(self, factor: float) -> None:
        """Multiply the load that is trusted to fit by `factor`.

        It is for a failure at a load that has run before. Until a batch has run, it does nothing.
        """
        if self._fits:
            self._fits *= factor
            self._fails = self._fits * _CLOSE_RATIO
            self._good_batches = 0
