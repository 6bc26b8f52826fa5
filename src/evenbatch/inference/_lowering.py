"""How a cap is lowered after running out of memory.

Training cannot try caps out, so `lowered_caps` takes one careful step. `predict` can run a batch
again, so its `FallingCap` searches, from the batches that ran and that failed:

1. Until a batch has run, each failure cuts the cap to a third of the batch that failed.
2. Then the cap is bisected between the largest batch that ran and the smallest that failed, until
   those two are close. It stays at the one that ran.
3. A failure may have been chance. So after many good batches one larger batch is tried, and if that
   runs, the cap rises again. Each failure on the way up makes the next wait five times as long.

The drawback is that the cap settles up to 13% below the best.
"""

import math
from collections.abc import Mapping

LOWERED = 0.8
"""The share of a cap that is kept, where a failure does not show how much would fit."""

_STEP = 3
_CLOSE = 1.15
_FIRST_PATIENCE, _PATIENCE_GROWTH = 16, 5  # in batches


def lowered_caps(
    failed: Mapping[str, int], fitted: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Return the caps to try after a batch with the totals `failed`.

    Args:
        fitted: the largest totals of batches that have run, if those are known.
    """
    if fitted and any(total > fitted[name] for name, total in failed.items()):
        return dict(fitted)
    return {name: max(int(LOWERED * total), 1) for name, total in failed.items()}


class FallingCap:
    """A batch's load, like the cap itself, is a share of the user's cap."""

    def __init__(self) -> None:
        self._fits = 0.0  # a load that has run. It is always below `_fails`.
        self.forget_failures()

    def forget_failures(self) -> None:
        """Let the cap rise again, since the failures were not for their loads."""
        self._fails, self._good_batches, self._patience = math.inf, 0, _FIRST_PATIENCE

    @property
    def share(self) -> float:
        """The cap for the next batch."""
        if not self._fits:
            return min(self._fails / _STEP, 1)
        if self._good_batches >= self._patience:
            return min(self._fails * _CLOSE, 1)
        if self._fails > self._fits * _CLOSE:
            return min(math.sqrt(self._fits * self._fails), 1)
        return self._fits

    @property
    def safe_share(self) -> float:
        """The cap without any trial of a higher one."""
        return min(self._fits or self.share, self.share)

    def note_success(self, load: float) -> None:
        """Note a batch that ran."""
        load = min(load, self.share)  # a sample above the cap runs alone
        self._good_batches += 1
        self._fits = max(self._fits, load)
        if load >= self._fails:
            self._fails = load * _STEP

    def note_failure(self, load: float) -> bool:
        """Note a batch that failed, and return whether the cap fell.

        It does not if a batch of that load has run before: then the load is not all that matters.
        """
        if load <= self._fits:
            return False
        before = self.share
        self._fails, self._good_batches = min(self._fails, load), 0
        if self._fits:
            self._patience *= _PATIENCE_GROWTH
        return self.share < before

    def lower(self, factor: float) -> None:
        """Multiply the load that is trusted to fit by `factor`."""
        if self._fits:
            self._fits *= factor
            self._fails, self._good_batches = self._fits * _CLOSE, 0
