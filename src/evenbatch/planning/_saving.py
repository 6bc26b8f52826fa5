"""A plan's samples, sorted, in a file that many processes can map."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .. import _stored
from .._errors import PlanError
from ._arrays import Ints
from ._grouping import Grouping
from ._options import Options
from ._problem import Problem
from ._samples import Samples

KIND, VERSION = "plan", 1


def save(problem: Problem, algorithm: int, path: Path) -> None:
    _stored.check_replaceable(path, "saved plan", _stored.is_stored)
    samples = problem.samples
    arrays: dict[str, Ints] = {**samples.as_arrays(), "cost": problem.cost}
    arrays |= {name: a for name, a in problem.grouping._asdict().items() if a is not None}
    content = {
        "algorithm": algorithm,
        "names": samples.names,
        "digest": samples.digest,
        "cost": "default" if problem.default_cost else "sizes" if samples.cost is None else "given",
        "cost_digest": problem.cost_digest,
        "options": problem.options.as_data(),
        "checksum": _checksum(arrays),
    }
    _stored.write(path, KIND, VERSION, content, {n: (a.dtype, [a]) for n, a in arrays.items()})


def load(algorithm: int, path: Path) -> Problem:
    content, stored = _stored.read(path, KIND, VERSION)
    if content["algorithm"] != algorithm:
        raise PlanError(f"{path} has algorithm {content['algorithm']}. Upgrade evenbatch.")
    if content["checksum"] != _checksum(stored):
        raise PlanError(f"{path} is damaged: its checksum does not match. Save it again.")
    given = stored["cost"] if content["cost"] == "given" else None
    samples = Samples.from_arrays(tuple(content["names"]), stored, given, content["digest"])
    grouping = Grouping(*map(stored.get, Grouping._fields))
    cost = None if content["cost"] == "default" else stored["cost"]
    problem = Problem(samples, Options.from_data(content["options"]), cost, grouping)
    problem.cost_digest = content["cost_digest"]
    return problem


def _checksum(arrays: dict[str, Any]) -> int:
    """Of the tables, which kernels trust, and of 64 entries of each array of samples."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        some = array[:: len(array) // 64 + 1] if name in ("codes", "order") else array
        checksum = zlib.crc32(np.ascontiguousarray(some, "<i8").data, checksum)
    return checksum
