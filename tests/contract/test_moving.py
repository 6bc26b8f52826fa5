"""A stock run moves to us at an epoch's end, with its optimiser and the share of its schedule.

Hugging Face's Trainer and Lightning have such tests in `tests/integrations`.
"""

import dataclasses

import numpy as np
import pytest

from contract import runs
from contract.promises import Trial
from contract.row import Row
from contract.rows import HERE, TRAINERS

SAMPLES = 24
# The stock trainer takes one structure a step, and so far more steps than we do.
ONE_BY_ONE = [[[i] for i in range(SAMPLES)]] * 2
COSINE = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 2 * SAMPLES}
SETTINGS = {
    "mace": {"scheduler": "ExponentialLR", "lr_scheduler_gamma": 0.5},
    "metatrain": {"warmup_fraction": 0.3},
    "fairchem": {},
    "nequip": {"training_module": {"lr_scheduler": {"scheduler": COSINE, "interval": "step"}}},
}


def rates_in(record):
    return [event["rate"] for event in record.of_kind("step")]


@pytest.mark.parametrize("trainer", [name for name in TRAINERS if name in SETTINGS])
def test_a_stock_run_goes_on_with_our_batches(trainer, tmp_path):
    row = Row(trainer, "moved", SETTINGS[trainer], ranks=1, elastic=True)
    trial, stock = Trial(row, tmp_path, runs.preload_for(HERE)), {"replay": ONE_BY_ONE}
    if trainer == "nequip":  # its replay has no epochs
        stock = {"row": dataclasses.replace(row, twist="own_loader")}
    unbroken = rates_in(trial.run("whole", **stock).require_success())
    stop = SAMPLES + (trial.adapter.RESUMES == "epoch")  # by then that epoch's checkpoint exists
    assert len(trial.run("moved", kill_after=stop, **stock).steps) == stop

    ours = trial.run("moved", resumes=True).require_success()
    steps = ours.steps
    if trainer == "mace":  # it repeats the epoch of its checkpoint, with or without us
        steps = trial.epochs_in(steps)[-1]
    assert sorted(i for step in steps for i in step) == [*range(SAMPLES)] and len(steps) < 10
    at_same_share = unbroken[SAMPLES:][:: SAMPLES // len(steps)][: len(steps)]
    np.testing.assert_allclose(
        rates_in(ours)[-len(steps) :], at_same_share, atol=0.1 * max(unbroken)
    )
