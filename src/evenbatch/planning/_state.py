"""The stored form of a sampler's position."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from ..support import PlanError
from ._restarts import EpochPlan, Segment, continued, goes_by_own_means
from ._view import PlanView
from .inputs import ALGORITHM, Options, Problem

VERSION = 3
# With another value of these, the stored segments would not describe what was trained on, or the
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
_as_sorted_json = json.JSONEncoder(sort_keys=True).encode


def described_problem(problem: Problem) -> dict[str, Any]:
    """What a plan depends on beside its options."""
    return {
        "algorithm": problem.options.algorithm,
        "samples": len(problem.samples),
        "sizes": problem.samples.digest,
        "cost": "default" if problem.default_cost else problem.cost_digest,
        "grouping": problem.grouping_digest,
    }


def dump_state(plan: PlanView, epoch_plan: EpochPlan, batches: int) -> dict[str, Any]:
    """`batches` is a position in the epoch, at `plan`'s `Options.stride`."""
    steps, into_step = divmod(batches, plan.options.stride)
    state = {
        "version": VERSION,
        "fingerprint": plan.fingerprint,
        **described_problem(plan.problem),
        "epoch": epoch_plan.epoch,
        "legs": [_segment_as_data(segment) for segment in epoch_plan.segments(steps)],
        "batches_into_step": into_step,
    }
    state["checksum"] = _checksum(state)
    return state


def load_state(plan: PlanView, state: Mapping[str, Any]) -> tuple[PlanView, EpochPlan, int]:
    """The plan and the epoch's plan to go on with, and the batches done as in `dump_state`.

    The plan takes the state's algorithm, unless the user named one.
    """
    _check_whole(state)
    segments = _segments_in(state, plan)
    if (
        newest := max(state["algorithm"], *(segment.options.algorithm for segment in segments))
    ) > ALGORITHM:
        raise PlanError(
            f"The state was planned by algorithm {newest}, and this release has up to "
            f"{ALGORITHM}. Upgrade evenbatch."
        )
    problem = plan.problem
    ours = described_problem(
        problem.with_options(problem.options.with_algorithm(state["algorithm"]))
    )
    anew = "or begin an epoch with set_epoch instead of loading"
    for key, fact in _DATA.items():
        if state[key] != ours[key]:
            raise PlanError(
                f"The state is from other data. {fact} ({state['samples']:,} samples then, "
                f"{ours['samples']:,} now). Use the data that it was saved with, {anew}."
                + (_EARLIER.get(key, "") if state["version"] == 1 else "")
            )
    options = plan.options
    for name in _FIXED:
        if (then := getattr(segments[0].options, name)) != (now := getattr(options, name)):
            raise PlanError(f"The state has {name}={then}, not {now}. Pass {name}={then}, {anew}.")
    if plan.origin != "named":
        plan = plan.with_algorithm(state["algorithm"], "stored")
    epoch_plan, batches = position_in(plan, state)
    if state["fingerprint"] != plan.fingerprint:
        # Under other options, a step that was begun is taken again: its gradient was never applied.
        batches -= state["batches_into_step"]
    return plan, epoch_plan, batches


def position_in(plan: PlanView, state: Mapping[str, Any]) -> tuple[EpochPlan, int]:
    """The same for a state that is known to be of these samples."""
    epoch_plan, steps = continued(
        plan, state["epoch"], _segments_in(state, plan), tails_by_group=state["version"] >= 3
    )
    return epoch_plan, steps * plan.options.stride + state["batches_into_step"]


def _segment_as_data(segment: Segment) -> dict[str, Any]:
    optional = ("own_means", "witness", "tails_by_group")
    given = {name: value for name in optional if (value := getattr(segment, name))}
    return {"options": segment.options.as_data(), "steps": segment.steps, **given}


def _segments_in(state: Mapping[str, Any], plan: PlanView) -> list[Segment]:
    segments: list[Segment] = []
    for stored in state["legs"]:
        options, own_means = Options.from_data(stored["options"]), stored.get("own_means", False)
        if segments and state["version"] == 1:
            own_means = goes_by_own_means(plan.problem, segments[0].options, options)
        witness, tails_by_group = stored.get("witness"), stored.get("tails_by_group", False)
        segments.append(Segment(options, stored["steps"], own_means, witness, tails_by_group))
    return segments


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
    return f"{zlib.crc32(_as_sorted_json(state).encode()):08x}"
