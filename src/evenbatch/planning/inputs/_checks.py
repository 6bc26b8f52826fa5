"""Checks of single values that the user gave. Each takes the option's name, for its message."""

import numbers
import re
from typing import Any

import numpy as np

from ...support import PlanError

_BYTES_IN = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES_IN |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def whole(option: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """Return `value` as an int. Whole floats such as `1e5` pass; bools and fractions do not."""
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


def whole_in(text: str) -> int:
    """Return the whole number that a flag's text spells, in any way that `whole` takes.

    >>> whole_in("8_192"), whole_in("1e5")
    (8192, 100000)
    """
    try:
        return int(text)
    except ValueError:
        return whole(text, float(text))


def bytes_in(limit: Any) -> int:
    """Return the bytes in a memory limit, which is a number or a text with a unit.

    >>> bytes_in("1.5 GB"), bytes_in("2MiB"), bytes_in(3e9)
    (1500000000, 2097152, 3000000000)
    """
    text = str(limit.item() if hasattr(limit, "item") else limit).strip().lower()
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?) ?([a-z]*)", text)
    if match and match[2] in _BYTES_IN and (count := int(float(match[1]) * _BYTES_IN[match[2]])):
        return count
    raise PlanError(f"memory_limit is in bytes, or like 20GB or 16GiB, not {limit!r}.")


def positive(option: str, value: Any) -> int:
    """Return `value` as an int of at least 1."""
    return whole(option, value, 1)


def positive_or_none(option: str, value: Any) -> int | None:
    return None if value is None else positive(option, value)


def truth(option: str, value: Any) -> bool:
    """Return `value` as a bool. Numbers and texts are refused."""
    if not isinstance(value, (bool, np.bool_)):
        raise PlanError(f"{option} must be True or False, not {value!r}.")
    return bool(value)


def choice(option: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return `value`, if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise PlanError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def share_or_none(option: str, value: Any) -> float | None:
    """Return `value` as a float from 0 to below 1, or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise PlanError(f"{option} must be a share from 0 to below 1, such as 0.03, not {value!r}.")
    return float(value)
