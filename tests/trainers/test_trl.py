"""Under a cap, against TRL's own trainers on one batch. `scripts/test-trainers` runs these."""

import launch
import pytest
import torch
import transformers
from trainers import trl_runs
from trainers.trl_runs import COUNT, KINDS

CAP = 110


def assert_like_stock(found, kind, folder):
    stock = trl_runs.results(kind, folder)
    assert found["tokens"] <= CAP < stock["tokens"]
    torch.testing.assert_close(found["weights"], stock["weights"], rtol=1e-4, atol=1e-6)
    assert found["figures"] == pytest.approx(stock["figures"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_one_rank(kind, tmp_path):
    found = trl_runs.results(kind, tmp_path, {"max_total": CAP, "global_batch_size": COUNT})
    assert_like_stock(found, kind, tmp_path)


def test_two_ranks(tmp_path):
    launch.torchrun("tests/trainers/trl_runs.py", tmp_path)
    for kind in KINDS:
        for rank in (0, 1):
            assert_like_stock(torch.load(tmp_path / f"{kind} {rank}.pt"), kind, tmp_path)


class Killed(Exception):
    pass


class Kill(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            raise Killed


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_stopped_run_goes_on(kind, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    whole = trl_runs.trainer(kind, tmp_path / "whole", {"max_total": CAP})
    whole.train()
    with pytest.raises(Killed):
        trl_runs.trainer(kind, tmp_path, {"max_total": CAP}, [Kill()], **saving).train()
    again = trl_runs.trainer(kind, tmp_path, {"max_total": CAP}, **saving)
    again.train(resume_from_checkpoint=True)
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict())


def test_a_loss_over_a_whole_batch_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="no mean over pairs"):
        trl_runs.trainer("dpo", tmp_path, {"max_total": CAP}, loss_type=["aot"])


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_streamed_dataset(kind, tmp_path, monkeypatch):
    """With so much accumulation, each step is a whole epoch."""
    stock, indexed = trl_runs.results(kind, tmp_path), trl_runs.dataset
    monkeypatch.setattr(trl_runs, "dataset", lambda *given: indexed(*given).to_iterable_dataset())
    run = trl_runs.trainer(
        kind, tmp_path, {"max_total": CAP}, max_steps=2, gradient_accumulation_steps=COUNT
    )
    run.train()
    torch.testing.assert_close(run.model.state_dict(), stock["weights"], rtol=1e-4, atol=1e-6)
