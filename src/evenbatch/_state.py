"""The stored form of a sampler's position."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from ._course import Course, Leg, continued, goes_by_own_means
from ._errors import PlanError
from .planning._options import ALGORITHM, Options
from .planning._plan import Plan
from .planning._problem import Problem

VERSION = 2
# With another value of these, the stored legs would not describe what was trained on, or the
# change is most likely a mistake.
_FIXED = ("seed", "shuffle", "pad_to_multiple_of", "num_samples", "one_source_per_batch")
_DATA = {
    "sizes": "The samples' sizes are not the same, or not in the same order",
    "cost": "The cost is not the same",
    "grouping": "The chunks, sources or weights are not the same",
}
# What gives the sizes or cost of evenbatch 0.1, which saved format 1, where they were corrected.
_EARLIER = {
    "sizes": (
        " If the data is the same, evenbatch 0.1 read it otherwise. Name the column that it used "
        "with column=, or give a list of the files that it read with order='given'."
    ),
    "cost": " evenbatch 0.1 believed any time fit: for that, pass cost=calibration.seconds_of.",
}


def described(problem: Problem) -> dict[str, Any]:
    """What a plan depends on beside its options."""
    return {
        "algorithm": problem.options.algorithm,
        "samples": len(problem.samples),
        "sizes": problem.samples.digest,
        "cost": "default" if problem.default_cost else problem.cost_digest,
        "grouping": problem.grouping_digest,
    }


def dump(plan: Plan, course: Course, batches: int) -> dict[str, Any]:
    """`batches` counts those of one rank from the start of the epoch, at `plan`'s accumulation."""
    steps, into_step = divmod(batches, plan._problem.options.accumulation_steps)
    legs = [*course.earlier, course.leg(steps - course.first_step)]
    state = {
        "version": VERSION,
        "fingerprint": plan.fingerprint,
        **described(plan._problem),
        "epoch": course.epoch,
        "legs": [_leg_as_data(leg) for leg in legs],
        "batches_into_step": into_step,
    }
    return {**state, "checksum": _checksum(state)}


def load(plan: Plan, state: Mapping[str, Any]) -> tuple[Plan, Course, int]:
    """The plan and course to go on with, and the batches done as `dump` counts them.

    The plan takes the state's algorithm, unless the user named one.
    """
    _check_whole(state)
    legs = _legs_in(state, plan)
    if (newest := max(state["algorithm"], *(leg.options.algorithm for leg in legs))) > ALGORITHM:
        raise PlanError(
            f"The state was planned by algorithm {newest}, and this release has up to "
            f"{ALGORITHM}. Upgrade evenbatch."
        )
    problem = plan._problem
    ours = described(problem.with_options(problem.options.with_algorithm(state["algorithm"])))
    anew = "or begin an epoch with set_epoch instead of loading"
    for key, fact in _DATA.items():
        if state[key] != ours[key]:
            raise PlanError(
                f"The state is from other data. {fact} ({state['samples']:,} samples then, "
                f"{ours['samples']:,} now). Use the data that it was saved with, {anew}."
                + _EARLIER.get(key, "")
                * (state["version"] == 1)
            )
    options = plan._problem.options
    for name in _FIXED:
        if (then := getattr(legs[0].options, name)) != (now := getattr(options, name)):
            raise PlanError(f"The state has {name}={then}, not {now}. Pass {name}={then}, {anew}.")
    if plan._origin != "named":
        plan = plan._with_algorithm(state["algorithm"], "stored")
    course, steps = continued(plan, state["epoch"], legs)
    # Under other options, a step that was begun is taken again: its gradient was never applied.
    into_step = state["batches_into_step"] * (state["fingerprint"] == plan.fingerprint)
    return plan, course, steps * options.accumulation_steps + into_step


def from_old_pickle(plan: Plan, course: Any, batches: int, anew: bool) -> tuple[Course, int]:
    """The position of a sampler that evenbatch 0.1 pickled, or if `anew` its epoch's start."""
    old = vars(course)
    if anew:
        return Course.ordinary(plan, old["epoch"]), 0
    micro = plan._problem.options.accumulation_steps
    steps, into_step = divmod(batches, micro)
    legs = [*old["earlier"], Leg(old["options"], steps - sum(leg.steps for leg in old["earlier"]))]
    state = {"version": 1, "legs": [_leg_as_data(leg) for leg in legs]}
    course, steps = continued(plan, old["epoch"], _legs_in(state, plan))
    return course, steps * micro + into_step


def _leg_as_data(leg: Leg) -> dict[str, Any]:
    optional = {"own_means": leg.own_means, "witness": leg.witness}
    given = {name: value for name, value in optional.items() if value}
    return {"options": leg.options.as_data(), "steps": leg.steps, **given}


def _legs_in(state: Mapping[str, Any], plan: Plan) -> list[Leg]:
    legs: list[Leg] = []
    for stored in state["legs"]:
        options, own_means = Options.from_data(stored["options"]), stored.get("own_means", False)
        if legs and state["version"] == 1:
            own_means = goes_by_own_means(plan._problem, legs[0].options, options)
        legs.append(Leg(options, stored["steps"], own_means, stored.get("witness")))
    return legs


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
