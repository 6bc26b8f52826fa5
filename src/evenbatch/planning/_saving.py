"""A plan's samples, sorted, in a file that many processes can map."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..support import PlanError, verify, writing
from ..support import stored as _stored
from .base import Ints
from .inputs import ALGORITHM, Cost, Grouping, Options, Problem, Samples

KIND, VERSION = "plan", 2
_REMEDY = "Save it again."
_CHECKED_OLD_SAMPLES = 1 << 24  # checking more in format 1 would hold up the start


def save(problem: Problem, path: Path) -> None:
    writing.check_replaceable(path, "saved plan", lambda other: _stored.holds(other, KIND))
    samples = problem.samples
    arrays: dict[str, Ints] = {**samples.as_arrays(), "cost": problem.cost}
    arrays |= {name: a for name, a in problem.grouping._asdict().items() if a is not None}
    content = {
        "algorithm": problem.options.algorithm,
        "names": samples.names,
        "digest": samples.digest,
        "cost": "default" if problem.default_cost else "sizes" if samples.cost is None else "given",
        "cost_digest": problem.cost_digest,
        "options": problem.options.as_data(),
    }
    _stored.write(path, KIND, VERSION, content, {n: (a.dtype, [a]) for n, a in arrays.items()})


def load(path: Path) -> Problem:
    content, stored, version = _stored.read(path, KIND, VERSION, _REMEDY)
    if content["algorithm"] > ALGORITHM:
        raise PlanError(f"{path} has algorithm {content['algorithm']}. Upgrade evenbatch.")
    for name in stored.keys() - {"codes", "order"}:  # kernels trust the tables
        verify(stored[name])
    if version == 1 and not _format_1_is_whole(content, stored):
        raise PlanError(f"{path} is damaged: its checksum does not match. {_REMEDY}")
    given = stored["cost"] if content["cost"] == "given" else None
    samples = Samples.from_arrays(tuple(content["names"]), stored, given, content["digest"])
    grouping = Grouping(*map(stored.get, Grouping._fields))
    cost = Cost(stored["cost"], content["cost"] == "default", digest=content["cost_digest"])
    return Problem(samples, Options.from_data(content["options"]), cost, grouping)


def _format_1_is_whole(content: dict[str, Any], stored: dict[str, Ints]) -> bool:
    """Format 1 has no checksum of its long arrays, but they must agree with each other."""
    codes, order = stored["codes"], stored["order"]
    if content["checksum"] != _checksum(stored):
        return False
    if len(codes) > _CHECKED_OLD_SAMPLES:
        return True
    if order.max() >= len(codes) or order.min() < 0:
        return False
    expected = np.repeat(stored["present"].astype(codes.dtype), stored["counts"])
    ascending = (order[1:] > order[:-1]) | (expected[1:] > expected[:-1])
    return bool(ascending.all()) and np.array_equal(codes[order], expected)


def _checksum(arrays: dict[str, Any]) -> int:
    """Format 1's: of the tables, and of 64 entries of each array of samples."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        some = array[:: len(array) // 64 + 1] if name in ("codes", "order") else array
        checksum = zlib.crc32(np.ascontiguousarray(some, "<i8").data, checksum)
    return checksum
