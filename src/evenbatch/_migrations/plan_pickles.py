"""Turn evenbatch 0.1's pickles of plans and samplers into the plain data that is pickled today.

Those pickles hold all that had been planned, in private objects that now arrive as `StandIn`s.
Only the inputs and the position are taken from them. The rest is planned again.
"""

import sys
from pathlib import Path
from typing import Any

from ._stand_ins import StandIn

_PICKLE_FORMAT = 1  # of `planning/_pickling.py`, which reads what is returned here
# A sampler's attributes in evenbatch 0.1, for which its `_cursor` now stands.
_OLD_SAMPLER_ATTRIBUTES = (
    "_ranks",
    "_announced",
    "_course",
    "_start",
    "_position",
    "_begun",
    "_epoch_unused",
    "_replays",
)


def plan_data(old: dict[str, Any]) -> dict[str, Any] | None:
    """Return the inputs of a plan that had these attributes.

    For the plan of the rest of an epoch, return None: its sampler plans that anew.
    """
    if old["_is_part"]:
        return None
    problem = old["_problem"]
    samples = vars(problem.samples)
    # Sizes and costs were kept once for each class of equal samples. Expand them by sample.
    class_of_sample = samples["_present"].searchsorted(samples["_codes"])
    sizes_by_class = zip(samples["names"], samples["sizes"], strict=True)
    grouping = zip(("chunks", "sources", "weights"), problem.grouping.entries, strict=True)
    return {
        "version": _PICKLE_FORMAT,
        "options": vars(problem.options),
        "origin": "stored",
        "sizes": {name: sizes[class_of_sample] for name, sizes in sizes_by_class},
        # 0.1 stored one cost for each class of equal samples, and none unless it was by sample.
        "cost_by_sample": None if samples["cost"] is None else samples["cost"][class_of_sample],
        # The second entry is `Cost.wrapped`, which evenbatch 0.1 did not have.
        "cost_by_size": None if problem.default_cost else [problem.cost, None],
        "grouping": dict(grouping),
    }


def reopen_saved_plan(path: Path, options: StandIn, fingerprint: str) -> Any:
    """Return the `Plan` in a file. A loaded plan was pickled as a call with these arguments."""
    plan = object.__new__(sys.modules["evenbatch"].Plan)  # the planner imports this module
    plan.__setstate__(
        {
            "version": _PICKLE_FORMAT,
            "options": vars(options),
            "origin": "stored",
            "file": str(path),
            "fingerprint": fingerprint,
        }
    )
    return plan


def upgraded_sampler(old: dict[str, Any], accumulation_steps: int) -> dict[str, Any]:
    """Return a sampler's attributes as they are pickled today. Those of a subclass are kept."""
    kept = {name: value for name, value in old.items() if name not in _OLD_SAMPLER_ATTRIBUTES}
    return {**kept, "_cursor": _position_data(old, accumulation_steps)}


def _position_data(old: dict[str, Any], accumulation_steps: int) -> dict[str, Any]:
    """Return the ranks of a sampler that had these attributes, and where its next pass begins.

    That position has the form of a state of format 1. Its "legs" are the epoch's segments: the
    stretches between restarts, each with its options and the steps finished under them.
    """
    epoch_plan = old["_course"]
    if old["_begun"]:  # the start was used up, so the next pass takes the whole epoch
        earlier, batches_done = [], 0
    else:
        earlier = [segment.entries for segment in epoch_plan.earlier]  # (options, steps)
        batches_done = old["_start"]
    steps_done, into_step = divmod(batches_done, accumulation_steps)
    earlier_steps = sum(steps for _, steps in earlier)
    segments = [*earlier, (epoch_plan.options, steps_done - earlier_steps)]
    state = {
        "version": 1,
        "epoch": epoch_plan.epoch,
        "legs": [{"options": vars(options), "steps": steps} for options, steps in segments],
        "batches_into_step": into_step,
    }
    ranks = {name.lstrip("_"): value for name, value in vars(old["_ranks"]).items()}
    return {"ranks": ranks, "state": state}
