"""Which column of a table holds the sizes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._errors import PlanError
from ._format import only_one

_NO_SIZE = re.compile(
    r"(|.*[_ ])(id|idx|index|no|label|class|target)|unnamed: \d+|__index.*|#?", re.I
)


def columns_to_read(
    path: object, names: Sequence[str], fit: Sequence[str], asked: str | None
) -> list[str]:
    """The column that was `asked` for, or those that `fit` and do not number or label the rows."""
    if asked is not None:
        loose = [name for name in names if name.strip().lower() == str(asked).strip().lower()]
        if asked not in names and len(loose) != 1:
            raise PlanError(f"{path} has no column {asked!r}. Choose one of {list(names)}.")
        return [asked] if asked in names else loose
    unnamed = list(names) == [""]  # a plain list; beside other columns, it numbers the rows
    candidates = [name for name in fit if unnamed or not _NO_SIZE.fullmatch(name)]
    if not candidates:
        raise PlanError(
            f"{path} has no column of sizes among {list(names)}: lists, or whole numbers "
            "without thousands separators. Choose one with column=NAME (--column), or add one."
        )
    return candidates


def agreed(path: object, candidates: list[str], read: Callable[[str], Any]) -> Any:
    """The sizes, if all candidates give the same, as token ids and their mask do."""
    first = read(candidates[0])
    if not all(np.array_equal(first, read(other)) for other in candidates[1:]):
        only_one(path, candidates, "column", "column of sizes")
    return first


def pick(
    path: object,
    names: Sequence[str],
    fit: Sequence[str],
    asked: str | None,
    read: Callable[[str], Any],
) -> Any:
    return agreed(path, columns_to_read(path, names, fit, asked), read)
