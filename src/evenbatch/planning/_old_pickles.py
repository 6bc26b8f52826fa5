"""Open pickles of evenbatch 0.1, which name its private modules and hold all that it had planned.

Those modules are gone. In their place, `pickle` finds stand-ins whose every class only keeps what
it is given. The inputs are then taken from those, and planned again.
"""

import importlib.machinery
import sys
import types
from pathlib import Path
from typing import Any

from ..support import PlanError
from ._pickling import VERSION
from ._stats import Stats
from .inputs import Chunks, Options

_PLANNING = (
    "arrays bounds bulk capped chunk_capped chunk_counted composed counted dealing drawing "
    "grouping listed merging options problem resuming samples streams"
)
_GONE = {f"evenbatch.planning._{name}" for name in _PLANNING.split()}
_GONE |= {"evenbatch._course", "evenbatch._errors", "evenbatch._ranks"}
_PUBLIC = {"Chunks": Chunks, "PlanError": PlanError, "Stats": Stats}


class _Kept:
    """An object's attributes, or as `entries` a named tuple's."""

    entries: tuple[Any, ...]

    def __new__(cls, *entries: Any) -> "_Kept":
        kept = super().__new__(cls)
        kept.entries = entries
        return kept

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None  # such as a method, which a pickle of a bound method looks up


class _StandIns:
    """Finds and loads the modules that are gone."""

    def find_spec(self, name: str, *_: Any) -> Any:
        return importlib.machinery.ModuleSpec(name, self) if name in _GONE else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        def find_class(name: str) -> Any:
            if name.islower() or name.isupper():  # no class has such a name
                raise AttributeError(name)
            return _PUBLIC.get(name, _Kept)

        vars(module)["__getattr__"] = find_class


sys.meta_path.append(_StandIns())


def plan_data(old: dict[str, Any]) -> dict[str, Any] | None:
    """What `_pickling.as_data` gives today. None for the rest of an epoch: it is planned anew."""
    if old["_is_part"]:
        return None
    problem, samples = old["_problem"], vars(old["_problem"].samples)
    classes = samples["_present"].searchsorted(samples["_codes"])
    return {
        "version": VERSION,
        "options": _options(problem.options),
        "origin": "stored",
        "sizes": {
            name: row[classes] for name, row in zip(samples["names"], samples["sizes"], strict=True)
        },
        "cost_by_sample": None if samples["cost"] is None else samples["cost"][classes],
        "cost_by_size": None if problem.default_cost else [problem.cost, None],
        "grouping": dict(
            zip(("chunks", "sources", "weights"), problem.grouping.entries, strict=True)
        ),
    }


def saved_plan_data(path: Path, options: Any, fingerprint: str) -> dict[str, Any]:
    """The same for a plan that was loaded from a file."""
    place = {"file": str(path), "fingerprint": fingerprint}
    return {"version": VERSION, "options": _options(options), "origin": "stored", **place}


def position_data(old: dict[str, Any], accumulation_steps: int) -> dict[str, Any]:
    """A sampler's ranks, and where its next pass begins in the form of a state of format 1."""
    course, ranks = old["_course"], vars(old["_ranks"])
    earlier = [] if old["_begun"] else [segment.entries for segment in course.earlier]
    steps, into_step = divmod(0 if old["_begun"] else old["_start"], accumulation_steps)
    segments = [*earlier, (course.options, steps - sum(done for _, done in earlier))]
    state = {
        "version": 1,
        "epoch": course.epoch,
        "legs": [{"options": _options(options), "steps": done} for options, done in segments],
        "batches_into_step": into_step,
    }
    return {"ranks": {name.lstrip("_"): value for name, value in ranks.items()}, "state": state}


def _options(old: Any) -> dict[str, Any]:
    return Options.from_data(vars(old)).as_data()
