"""The note for an error of running out of memory: what the batch held, what cap to try.

The `Recorder` adds it to an error from the model's forward pass, or to one that ends the process.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..calibration import MEMORY
from ..inference import lowered_caps
from ..planning import PLAIN, Form
from ..support import count_of
from ._batches import Batch

_explainers: list[Callable[[BaseException], None]] = []  # at most one


def call_if_the_run_dies(explain: Callable[[BaseException], None] | None) -> None:
    """Have `explain` called with the error that ends the process, before that is printed.

    It replaces the function that was set before, and None only removes that. This is needed since
    an error in the body of a loop never passes through the loader, and the hook on the model sees
    only those of the forward pass.
    """
    _wrap_excepthook()
    _explainers[:] = [explain] if explain else []


@functools.cache
def _wrap_excepthook() -> None:
    """Make `sys.excepthook` call the explainers first. The cache lets this happen only once."""
    previous_hook = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
        try:
            for explain in _explainers:
                explain(error)
        finally:
            previous_hook(kind, error, traceback)

    sys.excepthook = excepthook


def totals_of(batch: Batch, form: Form) -> dict[str, int]:
    """Return a batch's total of each size as a cap counts it, without predicted bytes."""
    return form.size_totals({n: sizes for n, sizes in batch.columns().items() if n != MEMORY})


def note_for(failed: Batch, fitted: Iterable[Batch], form: Form) -> str:
    """Return the note for a batch that ran out of memory, with a lower cap to try.

    Args:
        fitted: the earlier batches, which did fit into memory.
        form: how a cap counts a batch's total: summed, or padded to the largest.
    """
    if not failed.sizes:
        return "evenbatch: give the Watch sizes=, and it says here which batch did not fit."
    totals, columns = totals_of(failed, form), failed.columns()
    count = count_of(len(next(iter(columns.values()))), "sample")
    longest = {name: int(columns[name].max()) for name in totals}
    note = f"evenbatch: the latest batch had {count}, of {_listed(totals)} in all"
    if form.padded:
        note += ", padded"
    note += f"; its largest sample had {_listed(longest)}. "
    earlier = [totals_of(batch, form) for batch in fitted]
    largest_fitted = {
        name: max((of_batch[name] for of_batch in earlier), default=0) for name in totals
    }
    if earlier:
        note += f"Of the batches that had fitted, the largest had {_listed(largest_fitted)}. "
    else:
        note += "No batch had fitted before it. "
    caps = lowered_caps(totals, largest_fitted if earlier else None)
    note += f"Try max_total={caps.get(PLAIN, caps)}"
    note += "".join(f", {name}={value!r}" for name, value in form.options().items())
    if any(longest[name] > caps[name] for name in caps):
        note += ", with oversize='skip' for the samples above that"
    return note + "."


def _listed(values: dict[str, int]) -> str:
    """Return sizes in words, such as "size 1,200" or "40 atoms and 998 edges"."""
    return " and ".join(
        f"size {value:,}" if name == PLAIN else f"{value:,} {name}"
        for name, value in values.items()
    )
