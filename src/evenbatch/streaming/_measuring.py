"""The sizes of a buffer's samples, as a table with a row for each name."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..calibration import MEMORY, Calibration
from ..planning import MAX_SIZE, PLAIN, Ints, as_columns, names_of
from ..support import PlanError


class Measurer:
    """It names a bad sample by `place_of` its index.

    Attributes:
        names: of the measured sizes, once a sample has been measured.
    """

    def __init__(
        self,
        measure: Callable[[Any], Any],
        calibration: Calibration | None,
        place_of: Callable[[int], str],
    ) -> None:
        self._measure, self._calibration, self._place_of = measure, calibration, place_of
        self.names: tuple[str, ...] = ()

    @property
    def all_names(self) -> tuple[str, ...]:
        """Those of the table's rows. With a calibration, the last is the predicted memory."""
        return (*self.names, MEMORY) if self._calibration and self.names else self.names

    def sizes_of(self, samples: list[Any], indices: Any) -> Ints:
        """Return the table of these samples' sizes."""
        if not samples:
            return np.empty((len(self.all_names), 0), np.int64)
        table = self._measured(samples, indices)
        if self._calibration is None:
            return table
        memory = self._calibration.sizes(dict(zip(self.names, table, strict=True)))[MEMORY]
        return np.vstack([table, memory])

    def _measured(self, samples: list[Any], indices: Any) -> Ints:
        results: list[Any] = []
        try:
            results.extend(map(self._measure, samples))
        except Exception as error:
            raise PlanError(
                f"The sample at {self._place_of(indices[len(results)])} could not be "
                f"measured: {type(error).__name__}: {error}. Correct or filter out the sample, or "
                "pass a measure that returns its size."
            ) from error
        if len(results) < len(samples):  # `map` takes a StopIteration for the end of its input
            place = self._place_of(indices[len(results)])
            raise PlanError(f"measure raised StopIteration at {place}.")
        self.names = self.names or names_of(results[0])
        with contextlib.suppress(Exception):  # the slow way names what is wrong
            if (table := self._at_once(results)) is not None:
                return table
        return np.transpose([self._checked(*pair) for pair in zip(results, indices, strict=False)])

    def _at_once(self, results: list[Any]) -> Ints | None:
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
        named = result if isinstance(result, Mapping) else {PLAIN: result}
        where = f"The sample at {self._place_of(index)}"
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
