"""`Plan.save` and `Plan.load`: a plan's sorted samples, in a file that many processes can map.

A **problem** is all of a plan's inputs. Samples of the same sizes and cost form a class. The **long
arrays**, "codes" and "order", have an entry for each sample. The **tables** have one for each
class.
"""

from pathlib import Path

from .._migrations.plan_files import format_1_is_whole
from ..support import PlanError, verify, writing
from ..support import stored as _stored
from .base import Ints
from .inputs import ALGORITHM, Cost, Grouping, Options, Problem, Samples

KIND, VERSION = "plan", 2
_REMEDY = "Save it again."


def save(problem: Problem, path: Path) -> None:
    """Write a problem's sorted samples, cost, grouping and options to a file."""
    writing.check_replaceable(path, "saved plan", lambda other: _stored.holds(other, KIND))
    samples = problem.samples
    arrays: dict[str, Ints] = {**samples.as_arrays(), "cost": problem.cost}
    for name, array in problem.grouping._asdict().items():
        if array is not None:
            arrays[name] = array
    content = {
        "algorithm": problem.options.algorithm,
        "names": samples.names,
        "digest": samples.digest,
        "cost": _kind_of_cost(problem),
        "cost_digest": problem.cost_digest,
        "options": problem.options.as_data(),
    }
    blocks = {name: (array.dtype, [array]) for name, array in arrays.items()}
    _stored.write(path, KIND, VERSION, content, blocks)


def _kind_of_cost(problem: Problem) -> str:
    """Return where the cost came from: the "default", the "sizes", or an array that was "given"."""
    if problem.default_cost:
        return "default"
    return "sizes" if problem.samples.cost is None else "given"


def load(path: Path) -> Problem:
    """Return the problem in a file. Its long arrays are mapped, and verified as they are read."""
    content, stored, version = _stored.read(path, KIND, VERSION, _REMEDY)
    if content["algorithm"] > ALGORITHM:
        raise PlanError(f"{path} has algorithm {content['algorithm']}. Upgrade evenbatch.")
    # Verify all other arrays now, since the compiled kernels use them without any check.
    for name in stored.keys() - {"codes", "order"}:
        verify(stored[name])
    if version == 1 and not format_1_is_whole(content, stored):
        raise PlanError(f"{path} is damaged: its checksum does not match. {_REMEDY}")
    cost_array = stored["cost"] if content["cost"] == "given" else None
    samples = Samples.from_arrays(tuple(content["names"]), stored, cost_array, content["digest"])
    grouping = Grouping(*map(stored.get, Grouping._fields))  # None for any not stored
    cost = Cost(stored["cost"], default=content["cost"] == "default", digest=content["cost_digest"])
    return Problem(samples, Options.from_data(content["options"]), cost, grouping)
