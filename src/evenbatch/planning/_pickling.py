"""A plan as plain data for `pickle`: its inputs, and no object of a private class.

A plan keeps sizes and costs by **class**: a set of samples that are alike in both. Its **origin**
says who chose its algorithm.
"""

import warnings
from pathlib import Path
from typing import Any

from ..support import PlanError
from . import _saving
from ._view import PlanView
from .base import Ints, in_blocks
from .inputs import Cost, Grouping, Options, Problem, Samples

VERSION = 1


def as_data(plan: PlanView) -> dict[str, Any]:
    """Return a plan's inputs, or only its file's path if it was loaded from one."""
    data = {"version": VERSION, "options": plan.options.as_data(), "origin": plan.origin}
    if plan.file is not None:
        return {**data, "file": str(plan.file), "fingerprint": plan.fingerprint}
    samples, cost = plan.samples, plan.problem.given_cost

    def by_sample(by_class: Ints) -> Ints:
        """Expand a value for each class into a value for each sample, in a narrow type."""
        largest = int(by_class.max())
        return in_blocks(len(samples), largest, lambda at: by_class[samples.classes_of(at)])

    return {
        **data,
        "sizes": dict(zip(samples.names, map(by_sample, samples.sizes), strict=True)),
        "cost_by_sample": None if samples.cost is None else by_sample(samples.cost),
        # A cost function may not pickle, so store its values for the distinct sizes, ascending.
        # `wrapped` has the values that algorithm 1 uses, if the function overflowed int64.
        "cost_by_size": None if cost.default else [cost.values, cost.wrapped],
        "grouping": plan.problem.grouping._asdict(),
    }


def from_data(data: dict[str, Any]) -> PlanView:
    """Plan again from what `as_data` returned. Refuse a newer format, or a replaced file."""
    if data["version"] > VERSION:
        raise PlanError(f"The pickle has the newer format {data['version']}. Upgrade evenbatch.")
    options = Options.from_data(data["options"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user was told when the plan was made
        if "file" in data:
            path = Path(data["file"])
            problem = _saving.load(path).with_options(options)
            plan = PlanView(problem, origin=data["origin"], file=path)
            if plan.fingerprint != data["fingerprint"]:
                raise PlanError(
                    f"{path} holds another plan than when this was pickled. Save that again."
                )
            return plan
        samples = Samples.of(data["sizes"], data["cost_by_sample"])
        cost = None
        if data["cost_by_size"]:
            values, wrapped = data["cost_by_size"]
            cost = Cost(values, wrapped=wrapped)
        problem = Problem(samples, options, cost, Grouping(**data["grouping"]))
        return PlanView(problem, origin=data["origin"])
