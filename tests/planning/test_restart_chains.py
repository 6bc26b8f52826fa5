"""What is served and what is left out, through restarts on other ranks and in mixtures."""

import json
import logging

import numpy as np
import pytest
from cases import job
from corpus import GOLDEN
from oracle import all_batches

import evenbatch
from evenbatch import DistributedBatchSampler, Plan

GROUPED = {"groups": [0] * 10 + [1] * 10, "global_batch_size": 4, "remainder": "drop"}


def steps_of(samplers):
    """The samples of each step that is left, where every rank has one batch in each."""
    return [sorted(np.concatenate(step).tolist()) for step in zip(*samplers, strict=True)]


@pytest.mark.parametrize("cap", [{}, {"max_total": 4}])
def test_groups_with_dropped_tails_keep_their_steps_on_other_ranks(cap):
    (alone,) = job([1] * 20, GROUPED | cap)
    state, whole = alone.state_dict(1), steps_of([alone])
    pair = job([1] * 20, GROUPED | cap | {"num_replicas": 2}, state)
    later = job([1] * 20, GROUPED | cap | {"num_replicas": 4}, pair[0].state_dict(2))
    assert steps_of(pair) == whole[1:]
    assert steps_of(later) == whole[2:]


def test_a_golden_state_of_format_3_goes_on_as_it_did():
    golden = json.loads((GOLDEN / "state_v3.json").read_text())
    assert golden["state"]["version"] == 3
    assert (
        steps_of(job([1] * 20, GROUPED | {"num_replicas": 2}, golden["state"])) == golden["steps"]
    )


def test_a_restart_that_leaves_no_step_still_knows_what_was_never_served():
    options = {"batch_size": 2, "remainder": "drop"}
    (alone,) = job([1] * 12, options)
    state, unseen = alone.state_dict(4), sorted(np.concatenate(list(alone)[4:]))
    for ranks in (3, 4, 4, 3):
        sampler = job([1] * 12, options | {"num_replicas": ranks}, state)[0]
        state = sampler.state_dict()
        assert (list(sampler), sampler.left_out().tolist()) == ([], unseen)
    (alone,) = job([1] * 12, options, state)
    assert (sorted(np.concatenate(list(alone))), len(alone.left_out())) == (unseen, 0)


@pytest.mark.parametrize("mode", [{"batch_size": 1}, {"max_total": 2}, {"global_batch_size": 8}])
@pytest.mark.parametrize(
    "parts",
    [{"groups": [0] * 100 + [1] * 3}, {"sources": [100, 3], "one_source_per_batch": True}],
)
def test_the_draws_of_a_part_that_makes_no_step_are_left_out(mode, parts):
    plan = Plan([1] * 103, remainder="drop", num_samples=50, num_replicas=4, **mode, **parts)
    for epoch in range(4):
        served, left_out = np.concatenate(all_batches(plan, 4, epoch)), plan.left_out(epoch)
        assert len(served) >= 48 and served.max() < 100 <= left_out.max()
        assert len(served) + len(left_out) == 50


def test_the_first_log_line_names_what_a_restart_from_a_step_number_needs(caplog):
    caplog.set_level(logging.INFO, "evenbatch")
    sizes = [1 + n * 7 % 40 for n in range(2000)]
    list(DistributedBatchSampler(sizes, max_total=100, algorithm=1))
    assert caplog.messages[0].startswith(f"evenbatch {evenbatch.__version__}, algorithm 1: ")
    with pytest.warns(UserWarning, match="Pass the algorithm that evenbatch's first log line"):
        DistributedBatchSampler(sizes, max_total=100, num_samples=900).set_epoch(0, 3)
