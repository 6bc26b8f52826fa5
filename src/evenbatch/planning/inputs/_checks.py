"""Checks of single values that the user gave. Each takes the option's name, for its message."""

import numbers
from typing import Any

import numpy as np

from ...support import PlanError


def whole(option: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """`value` as an int. Whole floats such as `1e5` pass; truth values and fractions do not."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise PlanError(f"{option} must be a whole number, not {value!r}.")
    number = int(value)
    if least is not None and (number < least or (most is not None and number > most)):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise PlanError(f"{option} must be {allowed}, not {number}.")
    return number


def positive(option: str, value: Any) -> int:
    return whole(option, value, 1)


def positive_or_none(option: str, value: Any) -> int | None:
    return None if value is None else positive(option, value)


def truth(option: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise PlanError(f"{option} must be True or False, not {value!r}.")
    return bool(value)


def choice(option: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise PlanError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def share_or_none(option: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise PlanError(f"{option} must be a share from 0 to below 1, such as 0.03, not {value!r}.")
    return float(value)
