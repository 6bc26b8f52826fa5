"""Turn the option `cost` into an integer for each class of samples, whose sums cannot overflow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...support import PlanError
from ..base import Ints
from ._columns import as_numbers
from ._learnt_cost import LearntCost
from ._options import PLAIN, Options

_CUBE_OVERFLOWS = 1 << 21  # from this size on, algorithm 1 notices an overflow too
_EXACT_ENOUGH = 1e-6  # integers that differ from floats by more than this share have overflowed


class Cost(NamedTuple):
    """What ranks are balanced on, for each class.

    Attributes:
        default: the user named no cost, so other caps give other values.
        wrapped: where a cost function overflowed int64, the values that algorithm 1 goes by.
        digest: of the values, if a saved plan has it.
        unit: what a value of 1 stands for. The buffers of a stream may differ in that.
    """

    values: Ints
    default: bool = False
    wrapped: Ints | None = None
    digest: str | None = None
    unit: float = 1.0


def check_cost(cost: Any, names: tuple[str, ...], options: Options) -> None:
    """Raise `PlanError` if `cost` does not go with these sizes and options, or must be named."""
    if isinstance(cost, str) and cost not in names:
        raise PlanError(f"cost={cost!r} is not among the sizes {list(names)}. Name one.")
    if isinstance(cost, LearntCost) and cost.padded_per != options.padded_per:
        fix = f"Pass padded_per={cost.padded_per!r}" if cost.padded_per else "Remove padded_per"
        raise PlanError(
            f"The cost was learnt with padded_per={cost.padded_per!r}, and means something else "
            f"under padded_per={options.padded_per!r}. {fix}, or watch the run again."
        )
    if isinstance(cost, str) and cost == options.padded_per:
        raise PlanError(
            f"With padded_per={cost!r}, the cost is that of one entry, and is multiplied by the "
            f"{cost}. Name another size, or remove cost."
        )
    names, caps = _sizes_with_a_cost(names, options)
    if cost is None and len(names) > 1 and not caps:
        raise PlanError(
            f"With several sizes ({', '.join(names)}) and no max_total, say what to balance: "
            f"pass cost={names[0]!r}, an array or a function."
        )


def _sizes_with_a_cost(
    names: tuple[str, ...], options: Options
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the sizes that the default cost may go by, and their caps: all but `padded_per`."""
    others = tuple(name for name in names if name != options.padded_per)
    return others, {name: cap for name, cap in (options.max_total or {}).items() if name in others}


def class_costs(
    cost: Any, names: tuple[str, ...], lengths: Ints, options: Options, samples: int
) -> Cost:
    """Return the cost of each column of `lengths`, where `cost` is None, a name or a function.

    `samples` is the most costs that will be added up.
    """
    if options.padded_per:  # a cost is added up over all entries
        samples *= max(int(lengths[names.index(options.padded_per)].max()), 1)
    if callable(cost):
        return _of_function(cost, names, lengths, samples)
    others, caps = _sizes_with_a_cost(names, options)
    if cost is not None or len(others) == 1:
        values = lengths[names.index(cost or others[0])]
        if values.max() < 1 << _cost_bits(samples):  # no copy, since classes may be millions
            return Cost(values, default=cost is None)
    else:
        check_cost(cost, names, options)
        values = sum(lengths[names.index(name)] / cap for name, cap in caps.items())
    table = quantised(values, "cost", len(values), samples)
    return Cost(table, default=cost is None, unit=_unit_of(table, values))


def _unit_of(table: Ints, values: Any) -> float:
    """Return what 1 in `table` stands for, where `table` was quantised from `values`."""
    return float(np.max(values)) / max(int(table.max()), 1)


def quantised(values: Any, label: str, expected: int, samples: int) -> Ints:
    """Return integers in proportion to `values`, so small that `samples` of them can be summed.

    Args:
        label: names the values in an error.
        expected: how many values there must be.
    """
    array = as_numbers(values, label)
    if len(array) != expected:
        raise PlanError(
            f"{label} has {len(array):,} entries where {expected:,} are needed. A cost array has "
            "one entry a sample; a cost function returns one for each size that it is given."
        )
    top = float(array.max())
    if not (array.min() >= 0 and math.isfinite(top)):
        index = np.flatnonzero(~(np.isfinite(array) & (array >= 0)))[0]
        raise PlanError(
            f"{label}[{index}] is {array[index]}, but each must be finite and not negative."
        )
    bits = _cost_bits(samples)
    if top < 1 << bits and (array.dtype.kind != "f" or (array == np.floor(array)).all()):
        return array.astype(np.int64)
    # Scaling by a power of two is exact, so every machine rounds alike.
    scaled: Ints = np.ldexp(array.astype(np.float64), min(bits, 30) - math.frexp(top)[1])
    return np.rint(scaled).astype(np.int64)


def _cost_bits(samples: int) -> int:
    """Return the binary digits that a cost may have, if this many are to be added up."""
    return max(min(36, 60 - samples.bit_length()), 1)


def _of_function(
    cost: Callable[[Any], Any], names: tuple[str, ...], lengths: Ints, samples: int
) -> Cost:
    """Call the user's cost function on `lengths`, and correct any overflow in its result."""

    def table_of(result: Any) -> Ints:
        return quantised(result, "cost(sizes)", lengths.shape[1], samples)

    def cost_of(result: Any) -> Cost:
        table = table_of(result)
        return Cost(table, unit=_unit_of(table, as_numbers(result, "cost(sizes)")))

    def call_with(dtype: type) -> Any:
        table: Ints = lengths.astype(dtype)
        return cost(table[0] if names == (PLAIN,) else dict(zip(names, table, strict=True)))

    try:
        result = call_with(np.int64)
    except Exception as error:
        given = "an int64 array" if names == (PLAIN,) else f"a dict of int64 arrays {list(names)}"
        raise PlanError(
            f"The cost function failed with {type(error).__name__}: {error}. It is given {given} "
            "of the distinct sizes, and must work element by element."
        ) from error
    # NumPy's integers wrap around in silence. Floats show whether that happened.
    try:
        with np.errstate(all="ignore"):
            unwrapped = as_numbers(call_with(np.float64), "cost(sizes)")
            gap = abs(unwrapped - as_numbers(result, "cost(sizes)"))
            overflowed = (gap > 1 + _EXACT_ENOUGH * abs(unwrapped)) | np.isinf(unwrapped)
    except Exception:  # the function needs integers, or its result is refused
        return cost_of(result)
    if not overflowed.any():
        return cost_of(result)
    exact = cost_of(unwrapped)
    # Algorithm 1 goes by the wrapped values, unless it could tell that they were wrong.
    noticed = lengths.max() >= _CUBE_OVERFLOWS and np.asarray(result).dtype.kind == "i"
    if (noticed and unwrapped.max() >= 2.0**62) or not np.min(result) >= 0:
        return exact
    return exact._replace(wrapped=table_of(result))
