"""Refuse draws that this process has no memory for."""

import contextlib
import os
import sys
from collections.abc import Iterator

from ...support import PlanError

_LEAST_BYTES_A_DRAW = 16  # its index as drawn, sorted, and widened to 64 bits


@contextlib.contextmanager
def memory_for_draws(count: int) -> Iterator[None]:
    """Raise `PlanError` if `count` draws cannot fit in memory, or the body runs out of it."""
    needed, limit = count * _LEAST_BYTES_A_DRAW, _memory_limit()
    refusal = PlanError(
        f"An epoch's {count:,} draws are held in memory, where they take {needed / 1e9:.3g} GB or "
        "more, and this process reaches its limit"
        + (f" of {limit / 1e9:.3g} GB" if limit else "")
        + ". Lower num_samples and train for more epochs."
    )
    # Linux hands out more memory than it has, and kills the process once that is used.
    if limit and needed > limit:
        raise refusal
    try:
        yield
    except MemoryError:
        raise refusal from None


def _memory_limit() -> int | None:
    """Return the machine's memory in bytes, or a lower limit on this process; None if unknown."""
    if sys.platform == "win32":
        return None
    import resource  # Windows has no such module

    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return installed if allowed == resource.RLIM_INFINITY else min(installed, allowed)
