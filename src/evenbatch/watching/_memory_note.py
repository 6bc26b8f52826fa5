"""The note on an error of running out of memory: what the batch held, and what cap to try."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..calibration import MEMORY
from ..inference import lowered_caps
from ..planning import PLAIN, Form
from ..support import count_of
from ._batches import Batch

_on_death: list[Callable[[BaseException], None]] = []


def call_if_the_run_dies(explain: Callable[[BaseException], None] | None) -> None:
    """Hand the error that ends the process to `explain`, in place of the one that was set before.

    An error in the body of a loop never passes through the loader. The hook on the model sees those
    of the forward pass, and this sees all others.
    """
    _wrap_excepthook()
    _on_death[:] = [explain] if explain else []


@functools.cache
def _wrap_excepthook() -> None:
    stock = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
        try:
            for explain in _on_death:
                explain(error)
        finally:
            stock(kind, error, traceback)

    sys.excepthook = excepthook


def totals_of(batch: Batch, form: Form) -> dict[str, int]:
    """Return what a cap counts of each size."""
    return form.size_totals({n: sizes for n, sizes in batch.columns().items() if n != MEMORY})


def note_for(failed: Batch, fitted: Iterable[Batch], form: Form) -> str:
    """Return the note for a batch that ran out of memory after others had fitted."""
    if not failed.sizes:
        return "evenbatch: give the Watch sizes=, and it says here which batch did not fit."
    totals, columns = totals_of(failed, form), failed.columns()
    count = count_of(len(next(iter(columns.values()))), "sample")
    longest = {name: int(columns[name].max()) for name in totals}
    note = f"evenbatch: the latest batch had {count}, of {_listed(totals)} in all"
    note += f"{', padded' if form.padded else ''}; its largest sample had {_listed(longest)}. "
    earlier = [totals_of(batch, form) for batch in fitted]
    most = {name: max((each[name] for each in earlier), default=0) for name in totals}
    if earlier:
        note += f"Of the batches that had fitted, the largest had {_listed(most)}. "
    else:
        note += "No batch had fitted before it. "
    caps = lowered_caps(totals, most if earlier else None)
    note += f"Try max_total={caps.get(PLAIN, caps)}"
    note += "".join(f", {name}={value!r}" for name, value in form.options().items())
    if any(longest[name] > caps[name] for name in caps):
        note += ", with oversize='skip' for the samples above that"
    return note + "."


def _listed(values: dict[str, int]) -> str:
    return " and ".join(
        f"size {value:,}" if name == PLAIN else f"{value:,} {name}"
        for name, value in values.items()
    )
