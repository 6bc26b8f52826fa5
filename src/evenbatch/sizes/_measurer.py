"""Apply the user's `measure` to samples, and check what it gives. Scans and streams both do."""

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
        self._measure, self._describe = measure, describe
        self.names: tuple[str, ...] = ()

    def table_of(self, samples: Iterable[Any], indices: Any) -> Ints:
        """Return the sizes of one or more samples. They may be loaded only now."""
        results: list[Any] = []
        try:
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
        self.names = self.names or names_of(results[0])
        with contextlib.suppress(Exception):  # the slow way names what is wrong
            if (table := self._at_once(results)) is not None:
                return table
        return np.transpose([self._checked(*pair) for pair in zip(results, indices, strict=False)])

    def _at_once(self, results: list[Any]) -> Ints | None:
        """Return the table if NumPy takes all results for valid sizes as they stand."""
        rows = [results]
        if self.names != (PLAIN,):
            if set(map(len, results)) != {len(self.names)}:
                return None
            rows = [[result[name] for result in results] for name in self.names]
        table = np.array(rows)
        is_whole = table.ndim == 2 and table.dtype.kind in "iu"
        return (
            table.astype(np.int64)
            if is_whole and 0 <= table.min() <= table.max() < MAX_SIZE
            else None
        )

    def _checked(self, result: Any, index: int) -> Ints:
        """Return one sample's sizes, or raise `PlanError` that names the sample."""
        named = result if isinstance(result, Mapping) else {PLAIN: result}
        where = self._describe(index)
        if names_of(named) != self.names:
            raise PlanError(
                f"{where} has the sizes {list(named)}, but earlier ones had {list(self.names)}. "
                "Let measure return the same names for every sample."
            )
        plain = {name: [_as_number(size)] for name, size in named.items()}
        try:
            return np.concatenate([*as_columns(plain, "measure(sample)").values()]).astype(np.int64)
        except PlanError as error:
            raise PlanError(f"{where} has a bad size, {result!r:.80}: {error}") from None


def _as_number(size: Any) -> Any:
    """From an array or tensor of one entry."""
    return size.item() if hasattr(size, "shape") and math.prod(size.shape) == 1 else size
