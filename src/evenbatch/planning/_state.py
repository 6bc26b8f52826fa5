"""A sampler's position as plain data, for `state_dict` and `load_state_dict`.

A state names the data by digests, and says what has been trained on as a list of segments.
`_restarts` plans how to go on from those.

- A **segment** is a stretch of an epoch: its options, and the steps finished under them. An epoch
  has one, until a restart changes the options. The stored key for the segments is "legs".
- A **position** is one number for a place in the epoch: finished steps × `Options.stride`, plus
  the batches that a rank has had of the next step.
- The **algorithm** is the version of the planner. The **fingerprint** is a digest of a whole plan.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from .._migrations import sampler_states
from ..support import PlanError
from ._restarts import EpochPlan, Segment, continued, goes_by_own_means
from ._view import PlanView
from .inputs import ALGORITHM, Options, Problem

VERSION = 3
# With another value of these, the stored segments would not describe what was trained on, or the
# change is most likely a mistake.
_FIXED_OPTIONS = ("seed", "shuffle", "pad_to_multiple_of", "num_samples", "one_source_per_batch")
_DATA_DIFFERENCES = {
    "sizes": "The samples' sizes are not the same, or not in the same order",
    "cost": "The cost is not the same",
    "grouping": "The chunks, sources or weights are not the same",
}
_START_ANEW = "or begin an epoch with set_epoch instead of loading"
_as_sorted_json = json.JSONEncoder(sort_keys=True).encode


def described_problem(problem: Problem) -> dict[str, Any]:
    """Return the algorithm, and digests of all else but options that a plan depends on."""
    return {
        "algorithm": problem.options.algorithm,
        "samples": len(problem.samples),
        "sizes": problem.samples.digest,
        "cost": "default" if problem.default_cost else problem.cost_digest,
        "grouping": problem.grouping_digest,
    }


def dump_state(plan: PlanView, epoch_plan: EpochPlan, batches: int) -> dict[str, Any]:
    """Return the state at the position `batches` of an epoch, with a checksum of itself."""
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
    """Check a state, and return the plan, the epoch's plan and the position to go on from.

    The plan takes the state's algorithm, unless the user named one.
    """
    _check_whole(state)
    segments = _segments_in(state, plan)
    newest = max(state["algorithm"], *(segment.options.algorithm for segment in segments))
    if newest > ALGORITHM:
        raise PlanError(
            f"The state was planned by algorithm {newest}, and this release has up to "
            f"{ALGORITHM}. Upgrade evenbatch."
        )
    _check_same_data(plan.problem, state)
    _check_fixed_options(segments[0].options, plan.options)
    # Unless the user passed `algorithm=`, go on with the one that the run has used so far.
    if plan.origin != "named":
        plan = plan.with_algorithm(state["algorithm"], "stored")
    epoch_plan, batches = position_in(plan, state)
    if state["fingerprint"] != plan.fingerprint:
        # Under other options, a step that was begun is taken again: its gradient was never applied.
        batches -= state["batches_into_step"]
    return plan, epoch_plan, batches


def position_in(plan: PlanView, state: Mapping[str, Any]) -> tuple[EpochPlan, int]:
    """Return the plan for the rest of a state's epoch, and the position to go on from.

    Unlike `load_state`, this trusts that the state is undamaged and of the same samples.
    """
    segments = _segments_in(state, plan)
    # One rule for restarts changed with format 3. An older state goes on by the old rule.
    tails_by_group = sampler_states.judges_tails_by_group(state)
    epoch_plan, steps = continued(plan, state["epoch"], segments, tails_by_group)
    return epoch_plan, steps * plan.options.stride + state["batches_into_step"]


def _segment_as_data(segment: Segment) -> dict[str, Any]:
    """Return a segment as plain data, without the fields that have their default."""
    data = {"options": segment.options.as_data(), "steps": segment.steps}
    for name in ("own_means", "witness", "tails_by_group"):
        if value := getattr(segment, name):
            data[name] = value
    return data


def _segments_in(state: Mapping[str, Any], plan: PlanView) -> list[Segment]:
    """Return a state's "legs" as `Segment`s, oldest first. This undoes `_segment_as_data`.

    `Segment` explains the fields. One that was not stored has its default, with one exception:
    format 1 never stored `own_means`, so that is worked out again from `plan`'s samples.
    """

    def own_means_of(first_options: Mapping[str, Any], later_options: Mapping[str, Any]) -> bool:
        """Return the `own_means` that a later segment had. Only called for format 1."""
        return goes_by_own_means(
            plan.problem, Options.from_data(first_options), Options.from_data(later_options)
        )

    stored_segments = sampler_states.upgraded_segments(state, own_means_of)
    return [
        Segment(
            options=Options.from_data(stored["options"]),
            steps=stored["steps"],
            own_means=stored.get("own_means", False),
            witness=stored.get("witness"),
            tails_by_group=stored.get("tails_by_group", False),
        )
        for stored in stored_segments
    ]


def _check_same_data(problem: Problem, state: Mapping[str, Any]) -> None:
    """Raise `PlanError` if the state was saved with other sizes, costs or groupings."""
    # The digest of the cost can depend on the algorithm.
    options = problem.options.with_algorithm(state["algorithm"])
    now = described_problem(problem.with_options(options))
    for key, difference in _DATA_DIFFERENCES.items():
        if state[key] != now[key]:
            raise PlanError(
                f"The state is from other data. {difference} ({state['samples']:,} samples then, "
                f"{now['samples']:,} now). Use the data that it was saved with, {_START_ANEW}."
                + sampler_states.advice_on_changed_data(state, key)
            )


def _check_fixed_options(stored: Options, options: Options) -> None:
    """Raise `PlanError` if an option differs that must not change during an epoch."""
    for name in _FIXED_OPTIONS:
        then, now = getattr(stored, name), getattr(options, name)
        if then != now:
            raise PlanError(
                f"The state has {name}={then}, not {now}. Pass {name}={then}, {_START_ANEW}."
            )


def _check_whole(state: Any) -> None:
    """Raise `PlanError` unless this is an unchanged state, of a format that can be read."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise PlanError("This is not a sampler's state: it has no version. Pass a state_dict().")
    if state["version"] > VERSION:
        raise PlanError(
            f"The state has format {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade evenbatch."
        )
    try:
        content = {key: state[key] for key in state if key != "checksum"}
        is_whole = state.get("checksum") == _checksum(content)
    except (TypeError, ValueError):  # it is no longer JSON data, so it was changed
        is_whole = False
    if not is_whole:
        raise PlanError(
            "The state is damaged: its checksum does not match. Use an earlier checkpoint, and "
            "store states unchanged. To choose a position, use set_epoch(epoch, start_step)."
        )


def _checksum(state: dict[str, Any]) -> str:
    return f"{zlib.crc32(_as_sorted_json(state).encode()):08x}"
