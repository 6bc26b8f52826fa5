"""Apply the user's `measure` to samples, and check what it gives. Scans and streams both do.

Words used here:
- measure: a function from a sample to its size, or to a dict of sizes.
- `PLAIN`: the name given to a size that comes as a bare number.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..planning import MAX_SIZE, PLAIN, Ints, as_columns, names_of
from ..support import PlanError

_GPU_AFTER_FORK = ("in forked subprocess", "initialization error")  # as torch and CUDA put it


class Measurer:
    """Makes a table of samples' sizes, with a row for each name.

    Args:
        describe: names the sample of an index in a message, as in "Sample 3".

    Attributes:
        names: of the measured sizes, once a sample has been measured.
    """

    def __init__(self, measure: Callable[[Any], Any], describe: Callable[[int], str]) -> None:
        self._measure = measure
        self._describe = describe
        self.names: tuple[str, ...] = ()

    def table_of(self, samples: Iterable[Any], indices: Any) -> Ints:
        """Measure one or more samples. Return a row for each name, and a column for each sample.

        `samples` may load each one on demand; an error in that is reported like one in `measure`.
        `indices` are the samples' numbers, for messages.
        """
        results: list[Any] = []
        try:
            # `extend` keeps the results before a failure, so their count tells which sample failed.
            results.extend(map(self._measure, samples))
        except Exception as error:
            fix = "Correct or filter out the sample, or pass a measure that returns its size."
            if any(words in str(error) for words in _GPU_AFTER_FORK):
                fix = "The scan's processes are forked, and so cannot use a GPU. Pass workers=1."
            raise PlanError(
                f"{self._describe(indices[len(results)])} could not be measured: "
                f"{type(error).__name__}: {error}. {fix}"
            ) from error
        if len(results) < len(indices):  # `map` takes a StopIteration for the end of its input
            where = self._describe(indices[len(results)])
            raise PlanError(f"{where} could not be measured: measure raised StopIteration.")
        if not self.names:
            self.names = names_of(results[0])
        with contextlib.suppress(Exception):  # the check of each result below names what is wrong
            table = self._at_once(results)
            if table is not None:
                return table
        pairs = zip(results, indices, strict=False)
        return np.transpose([self._checked(result, index) for result, index in pairs])

    def _at_once(self, results: list[Any]) -> Ints | None:
        """Convert all results to a table in one quick step. None if any needs a closer look."""
        rows = [results]
        if self.names != (PLAIN,):
            # Each result is a dict, which must have no more and no fewer sizes than the first.
            if set(map(len, results)) != {len(self.names)}:
                return None
            rows = [[result[name] for result in results] for name in self.names]
        table = np.array(rows)
        is_whole = table.ndim == 2 and table.dtype.kind in "iu"
        if is_whole and 0 <= table.min() <= table.max() < MAX_SIZE:
            return table.astype(np.int64)
        return None

    def _checked(self, result: Any, index: int) -> Ints:
        """Return one sample's sizes, or raise `PlanError` that names the sample."""
        named = result if isinstance(result, Mapping) else {PLAIN: result}
        where = self._describe(index)
        if names_of(named) != self.names:
            raise PlanError(
                f"{where} has the sizes {list(named)}, but earlier ones had {list(self.names)}. "
                "Let measure return the same names for every sample."
            )
        one_entry_columns = {name: [_as_number(size)] for name, size in named.items()}
        try:
            columns = as_columns(one_entry_columns, "measure(sample)")
            return np.concatenate(list(columns.values())).astype(np.int64)
        except PlanError as error:
            raise PlanError(f"{where} has a bad size, {result!r:.80}: {error}") from None


def _as_number(size: Any) -> Any:
    """Return the number in an array or tensor of one entry, and anything else as it is."""
    return size.item() if hasattr(size, "shape") and math.prod(size.shape) == 1 else size
