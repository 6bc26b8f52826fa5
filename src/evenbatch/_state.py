"""The stored form of a sampler's position."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from ._course import Course, Leg, continued
from ._errors import PlanError
from .planning._options import Options
from .planning._plan import ALGORITHM, Plan

VERSION = 1
# With another value of these, the stored legs would not describe what was trained on, or the
# change is most likely a mistake.
_FIXED = ("seed", "shuffle", "pad_to_multiple_of", "num_samples", "one_source_per_batch")
_DATA = {
    "sizes": "The samples' sizes are not the same, or not in the same order",
    "cost": "The cost is not the same",
    "grouping": "The chunks, sources or weights are not the same",
}


def described(plan: Plan) -> dict[str, Any]:
    """What a plan depends on beside its options."""
    problem = plan._problem
    return {
        "algorithm": ALGORITHM,
        "samples": len(problem.samples),
        "sizes": problem.samples.digest,
        "cost": "default" if problem.default_cost else problem.cost_digest,
        "grouping": problem.grouping_digest,
    }


def dump(plan: Plan, course: Course, batches: int) -> dict[str, Any]:
    """`batches` counts those of one rank from the start of the epoch, at `plan`'s accumulation."""
    steps, into_step = divmod(batches, plan._problem.options.accumulation_steps)
    legs = [*course.earlier, Leg(course.options, steps - course.first_step)]
    state = {
        "version": VERSION,
        "fingerprint": plan.fingerprint,
        **described(plan),
        "epoch": course.epoch,
        "legs": [{"options": leg.options.as_data(), "steps": leg.steps} for leg in legs],
        "batches_into_step": into_step,
    }
    return {**state, "checksum": _checksum(state)}


def load(plan: Plan, state: Mapping[str, Any]) -> tuple[Course, int]:
    """The course to go on with, and the batches done as `dump` counts them."""
    _check_whole(state)
    ours = described(plan)
    if state["algorithm"] != ALGORITHM:
        raise PlanError(
            f"The state was planned by algorithm {state['algorithm']}, and this release has "
            f"{ALGORITHM}. Upgrade evenbatch."
        )
    anew = "or begin an epoch with set_epoch instead of loading"
    for key, fact in _DATA.items():
        if state[key] != ours[key]:
            raise PlanError(
                f"The state is from other data. {fact} ({state['samples']:,} samples then, "
                f"{ours['samples']:,} now). Use the data that it was saved with, {anew}."
            )
    legs = [Leg(Options.from_data(leg["options"]), leg["steps"]) for leg in state["legs"]]
    options = plan._problem.options
    for name in _FIXED:
        if (then := getattr(legs[0].options, name)) != (now := getattr(options, name)):
            raise PlanError(f"The state has {name}={then}, not {now}. Pass {name}={then}, {anew}.")
    course, steps = continued(plan, state["epoch"], legs)
    # Under other options, a step that was begun is taken again: its gradient was never applied.
    into_step = state["batches_into_step"] * (state["fingerprint"] == plan.fingerprint)
    return course, steps * options.accumulation_steps + into_step


def _check_whole(state: Any) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise PlanError("This is not a sampler's state: it has no version. Pass a state_dict().")
    if state["version"] > VERSION:
        raise PlanError(
            f"The state has format {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade evenbatch."
        )
    try:
        whole = state.get("checksum") == _checksum({k: state[k] for k in state if k != "checksum"})
    except (TypeError, ValueError):
        whole = False
    if not whole:
        raise PlanError(
            "The state is damaged: its checksum does not match. Use an earlier checkpoint, and "
            "store states unchanged. To choose a position, use set_epoch(epoch, start_step)."
        )


def _checksum(state: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(state, sort_keys=True).encode()):08x}"
