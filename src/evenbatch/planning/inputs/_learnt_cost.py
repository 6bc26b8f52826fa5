"""`LearntCost`: a formula for a sample's time, which goes into `cost=` and into a file."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...support import PlanError, writing
from ._options import PLAIN

_KIND, _VERSION = "cost", 2
_HEAD_BYTES = 1 << 16  # more than a saved cost has


def terms_of(columns: Mapping[str, Any]) -> dict[str, NDArray[np.float64]]:
    """Return what each sample adds to a batch: 1 to its count, each size, and its square."""
    floats = {name: np.asarray(sizes, np.float64) for name, sizes in columns.items()}
    terms = {"samples": np.ones(len(next(iter(floats.values()))))}
    for name, sizes in floats.items():
        terms[name] = sizes
        terms[f"{name}^2"] = sizes * sizes
    return terms


def formula_of(coefficients: Mapping[str, float]) -> str:
    """Return a fit as text, such as "0.02 + 1e-05 × edges". The term "batch" is the constant."""
    return " + ".join(
        f"{value:.3g}" if term == "batch" else f"{value:.3g} × {term}"
        for term, value in coefficients.items()
        if value
    )


@dataclasses.dataclass(frozen=True)
class LearntCost:
    """The seconds that a sample adds to its batch, as a `Watch` has measured them.

    Pass it as `cost=`, or the path of a saved one.

    >>> cost = LearntCost(("size",), {"batch": 0.01, "size^2": 0.5})
    >>> cost([2, 4]).tolist()
    [2.0, 8.0]

    Attributes:
        names: of the sizes that were watched.
        seconds: coefficients: of "batch" (the constant), "samples", each size and its square,
            such as "atoms^2".
        padded_per: if it was learnt under that option. The seconds are then those of one entry.
    """

    names: tuple[str, ...]
    seconds: dict[str, float]
    padded_per: str | None = None

    def __call__(self, sizes: Any) -> NDArray[np.float64]:
        """Return each sample's seconds, for an array of sizes or a dict of arrays."""
        columns = dict(sizes) if isinstance(sizes, Mapping) else {PLAIN: sizes}
        if len(columns) == len(self.names) == 1 and PLAIN in (*columns, *self.names):
            columns = dict(zip(self.names, columns.values(), strict=True))
        terms = terms_of(columns)
        total = np.zeros(len(terms["samples"]))
        for term, seconds in self.seconds.items():
            if term == "batch" or not seconds:
                continue
            if term not in terms:
                raise PlanError(
                    f"This cost was learnt on the sizes {list(self.names)}, and is given "
                    f"{list(columns)}. Plan with the sizes that were watched, under the same names"
                )
            total += seconds * terms[term]
        return total

    def __str__(self) -> str:
        return f"seconds = {formula_of(self.seconds)}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store it as JSON, for `LearntCost.load`."""
        writing.check_replaceable(Path(path), "saved cost", _is_saved_cost)
        data = {"kind": _KIND, "version": _VERSION, **dataclasses.asdict(self)}
        if self.padded_per is None:  # then earlier releases can read it too
            del data["padded_per"]
            data["version"] = 1
        with writing.replacing(Path(path)) as file:
            file.write(json.dumps(data, indent=1).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "LearntCost":
        """Open what `save` stored."""
        try:
            data = json.loads(Path(path).read_bytes())
            if data["kind"] != _KIND:
                raise ValueError(f"it holds a {data['kind']}")
            if is_known := data["version"] <= _VERSION:
                seconds = {term: float(value) for term, value in data["seconds"].items()}
                cost = cls(tuple(data["names"]), seconds, data.get("padded_per"))
                cost({name: [1] for name in cost.names})
        except (OSError, ValueError, KeyError, TypeError, AttributeError, StopIteration) as error:
            raise PlanError(
                f"{path} is no whole saved cost ({error!r}). Name a file that a watched run has "
                "saved, or watch a run again."
            ) from error
        if not is_known:
            raise PlanError(f"{path} has the newer format {data['version']}. Upgrade evenbatch.")
        return cost


def as_cost(given: Any) -> Any:
    """Return what the option `cost` stands for: it may be the path of a saved one."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.endswith(".json")):
        return LearntCost.load(given)
    return given


def _is_saved_cost(path: Path) -> bool:
    """Return whether a file holds a saved cost, and so may be overwritten by one."""
    with path.open("rb") as file:
        return re.search(rb'"kind":\s*"cost"', file.read(_HEAD_BYTES)) is not None
