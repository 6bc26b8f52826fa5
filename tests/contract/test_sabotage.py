"""The suite can fail: a run is broken on purpose, and the suite names what was broken."""

import dataclasses

import pytest

from contract import runs
from contract.promises import PROMISES, Broken, Trial
from contract.rows import HERE


def rows_named(*ids):
    return [pytest.param(row, id=row.id) for row in HERE if row.id in ids]


def check(row, sabotage, folder):
    Trial(row, folder, runs.preload_for(HERE), sabotage=sabotage).check()


PLAIN_LOOP = rows_named("loop: plan, cap, 2 ranks")
# One for each adapter, and one for each framework under DeepSpeed.
TRAINERS = ("lightning", "accelerate", "trainer", "sft", "mace", "nequip", "metatrain", "fairchem")
OTHERS = rows_named(
    *(f"{trainer}: plan, cap, 2 ranks" for trainer in TRAINERS),
    *(f"{trainer}: ZeRO 1, restarted" for trainer in TRAINERS),
)


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize("row", PLAIN_LOOP)
def test_a_broken_promise_is_noticed(row, promise, tmp_path):
    with pytest.raises(Broken, match=f"^{promise}: "):
        check(quick(row), promise, tmp_path)


@pytest.mark.parametrize("row", OTHERS)
def test_wrong_weights_are_noticed_in_each_trainer(row, tmp_path):
    with pytest.raises(Broken, match=r"^gradient: the weights are off"):
        check(quick(row), "equal_weights", tmp_path)


# MACE's weights are not compared after a restart, so there only this check sees it.
@pytest.mark.parametrize("row", PLAIN_LOOP + rows_named("mace: plan, cap, 2 ranks"))
def test_a_lost_state_of_the_optimiser_is_noticed(row, tmp_path):
    with pytest.raises(Broken, match=r"^restart: the optimiser has no state"):
        check(quick(row), "optimiser_state", tmp_path)


@pytest.mark.parametrize("row", PLAIN_LOOP)
def test_a_failure_at_shutdown_is_noticed(row, tmp_path):
    with pytest.raises(AssertionError, match=r"^exit codes \[0, 7\]"):
        check(row, "shutdown", tmp_path)


def quick(row):
    """The same settings, without the real kill, the shutdown and the second restart."""
    return dataclasses.replace(row, name="sabotaged", elastic=False)
