"""The stored form of a sampler's position."""

from collections.abc import Mapping
from typing import Any

from ._errors import PlanError
from .planning._options import whole
from .planning._plan import ALGORITHM, Plan

VERSION = 1


def dump(plan: Plan, epoch: int, batches: int) -> dict[str, Any]:
    return {
        "version": VERSION,
        "algorithm": ALGORITHM,
        "fingerprint": plan.fingerprint,
        "sizes": plan._problem.samples.digest,
        "options": plan._problem.options.as_data(),
        "epoch": epoch,
        "batches": batches,
    }


def load(plan: Plan, state: Mapping[str, Any]) -> tuple[int, int]:
    """The epoch and the batches done on each rank."""
    ours = dump(plan, 0, 0)
    if not isinstance(state, Mapping) or "version" not in state:
        raise PlanError("This is not a sampler's state. Pass what state_dict() returned.")
    if whole("The state's version", state["version"], 1) > VERSION:
        raise PlanError(f"The state has the newer format {state['version']}. Upgrade evenbatch.")
    if missing := [key for key in ours if key not in state]:
        raise PlanError(f"The state is damaged: it lacks {missing}. Use an earlier checkpoint.")
    for key in ("algorithm", "sizes", "options", "fingerprint"):
        if state[key] != ours[key]:
            raise PlanError(
                f"The state is of another plan: its {key} is {state[key]}, not {ours[key]}. "
                "Use the same sizes and options, or start an epoch with set_epoch."
            )
    most = plan.num_steps * plan._problem.options.accumulation_steps
    return whole("The state's epoch", state["epoch"], 0), whole(
        "batches", state["batches"], 0, most
    )
