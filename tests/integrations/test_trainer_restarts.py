"""A stock run moves to our Trainer, and a schedule stays at the run's share under a new cap."""

import collections
import dataclasses
import json
import os
import random

import datasets
import launch
import numpy as np
import pytest
import torch
import transformers
from contract.adapters import families, text
from one_step import trainer_for
from torch.optim import lr_scheduler

from evenbatch import PlanError

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(not hasattr(transformers.Trainer, "_run_epoch"), reason="it is refused"),
]
SAMPLES, EPOCHS, RATE = 96, 3, 0.01
DATA = datasets.Dataset.from_list([text.causal_sample(i % 24) | {"id": i} for i in range(SAMPLES)])


class Run(transformers.TrainerCallback):
    """Notes each step's samples and rate, and stops after some."""

    def __init__(self, folder, cap, stop=None, data=DATA, scheduler=None, **settings):
        self.steps, self.rates, self.stop, self._seen = [], [], stop, []
        usual = {"max_steps": -1, "num_train_epochs": EPOCHS, "learning_rate": RATE}
        usual |= {"optim": "adamw_torch", "warmup_steps": 0.25, "save_strategy": "epoch"}
        model, options = families.model_for("llama"), {}
        model.register_forward_pre_hook(self._note, with_kwargs=True)
        if scheduler:
            optimiser = torch.optim.AdamW(model.parameters(), RATE)
            options["optimizers"] = optimiser, scheduler(optimiser)
        options |= {"settings": usual | settings, "samples": data, "callbacks": [self]}
        self.trainer = trainer_for(
            folder, model, is_stock=cap is None, batching={"max_total": cap}, **options
        )
        if cap is None:
            self.trainer._train_batch_size = self.trainer.args.per_device_train_batch_size = 4

    def _note(self, model, _, batch):
        self._seen += batch["id"].tolist()

    def on_pre_optimizer_step(self, *_, optimizer, **__):
        self.steps.append(self._seen)
        self.rates.append(optimizer.param_groups[0]["lr"] / RATE)
        self._seen = []

    def on_step_end(self, args, state, control, **_):
        if len(self.steps) == self.stop:
            control.should_save = control.should_training_stop = True

    def train(self, resumes=True):
        self.trainer.train(resumes or None)
        return self

    @property
    def samples(self):
        return [i for step in self.steps for i in step]

    @property
    def optimiser_steps(self):
        return {int(state["step"]) for state in self.trainer.optimizer.state.values()}


def test_a_stock_checkpoint_goes_on_at_an_epochs_end_with_its_optimiser(tmp_path):
    stock = Run(tmp_path, None, stop=SAMPLES // 4).train(False)
    ours = Run(tmp_path, 160).train()
    assert collections.Counter(ours.samples) == dict.fromkeys(range(SAMPLES), EPOCHS - 1)
    assert ours.optimiser_steps == {len(stock.steps) + len(ours.steps)}
    assert_follows([stock, ours], Run(tmp_path / "whole", None).train(False))


def test_a_stock_checkpoint_in_mid_epoch_goes_on_only_as_advised(tmp_path):
    stock = Run(tmp_path, None, stop=SAMPLES // 4 + 12).train(False)
    with pytest.raises(PlanError, match="ignore_data_skip=True"):
        Run(tmp_path, 160).train()
    ours = Run(tmp_path, 160, ignore_data_skip=True).train()
    assert sorted(ours.samples[:SAMPLES]) == [*range(SAMPLES)]
    assert len(ours.steps) == pytest.approx(1.5 * len(ours.trainer.batch_sampler), abs=1)
    assert ours.optimiser_steps == {len(stock.steps) + len(ours.steps)}


@pytest.mark.parametrize("is_stream", [False, True])
def test_our_checkpoint_goes_on_with_new_data_if_its_position_is_ignored(is_stream, tmp_path):
    def source(data):
        return data.to_iterable_dataset() if is_stream else data

    settings, new = {"max_steps": 20} if is_stream else {}, DATA.select(range(50, 90))
    first = Run(tmp_path, 160, stop=4, data=source(DATA), **settings).train(False)
    with pytest.raises(PlanError, match=None if is_stream else "ignore_data_skip=True"):
        Run(tmp_path, 160, data=source(new), **settings).train()
    second = Run(tmp_path, 160, data=source(new), ignore_data_skip=True, **settings).train()
    assert sorted(second.samples[:40]) == [*range(50, 90)]
    assert second.optimiser_steps == {len(first.steps) + len(second.steps)}


@pytest.mark.parametrize("cap", [150, 60])
@pytest.mark.parametrize("length", [{"num_train_epochs": 1}, {"max_steps": 2}])
def test_a_checkpoint_past_the_end_of_a_shortened_run_takes_no_step(cap, length, tmp_path):
    epoch_steps = len(Run(tmp_path, 150).trainer.batch_sampler)
    Run(tmp_path, 150, stop=epoch_steps + 2).train(False)
    assert Run(tmp_path, cap, **length).train().steps == []


def assert_follows(runs, unbroken):
    """At each share of the samples, the rate is about that of the unbroken run."""

    def shares(steps):
        return np.cumsum([0, *map(len, steps)])[:-1] / (EPOCHS * SAMPLES)

    steps = [step for run in runs for step in run.steps]
    assert sum(map(len, steps)) == EPOCHS * SAMPLES
    expected = np.interp(shares(steps), shares(unbroken.steps), unbroken.rates)
    rates = [rate for run in runs for rate in run.rates]
    steepest = np.abs(np.diff(unbroken.rates)).max()
    # Steps under a cap differ in their samples, so a share of the steps is only near that share.
    np.testing.assert_allclose(rates, expected, atol=max(2 * steepest, 0.12))
    assert rates[-1] < 0.08


@pytest.mark.parametrize("caps", [(150, 50, 50), (50, 150, 80), (150, 50, 150)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"warmup_steps": 12, "lr_scheduler_type": "cosine"}, {"gradient_accumulation_steps": 2}],
)
def test_a_schedule_goes_on_from_the_same_share_through_restarts(caps, settings, tmp_path):
    unbroken = Run(tmp_path / "whole", caps[0], **settings).train(False)
    runs = [Run(tmp_path, caps[0], stop=len(unbroken.steps) * 2 // 5, **settings).train(False)]
    runs.append(Run(tmp_path, caps[1], stop=3, **settings).train())
    runs.append(Run(tmp_path, caps[2], **settings).train())
    assert_follows(runs, unbroken)


def test_a_restart_of_a_paced_run_has_the_rates_of_the_unbroken_one(tmp_path):
    Run(tmp_path, 150, stop=7).train(False)
    checkpoint = str(tmp_path / "checkpoint-7")
    whole = Run(tmp_path / "whole", 50).train(checkpoint)
    parts = Run(tmp_path, 50, stop=30).train(), Run(tmp_path, 50).train()
    assert parts[0].rates + parts[1].rates == pytest.approx(whole.rates)


def steps_under(cap, folder):
    return EPOCHS * len(Run(folder, cap).trainer.batch_sampler)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimiser, steps: lr_scheduler.OneCycleLR(optimiser, RATE, steps),
        lambda optimiser, steps: lr_scheduler.CosineAnnealingLR(optimiser, steps),
        lambda optimiser, steps: lr_scheduler.LambdaLR(optimiser, lambda n: 1 - n / steps),
    ],
)
@pytest.mark.parametrize("is_sized_anew", [False, True])
def test_so_does_a_scheduler_of_the_users(scheduler, is_sized_anew, tmp_path):
    def run(folder, cap, **options):
        steps = steps_under(cap if is_sized_anew else 150, folder)
        return Run(folder, cap, scheduler=lambda optimiser: scheduler(optimiser, steps), **options)

    runs = [run(tmp_path, 150, stop=13).train(False), run(tmp_path, 50, stop=9).train()]
    assert_follows([*runs, run(tmp_path, 50).train()], run(tmp_path / "whole", 150).train(False))


def test_under_max_steps_a_schedule_counts_steps_as_before(tmp_path):
    runs = (
        Run(tmp_path, 150, stop=7, max_steps=20).train(False),
        Run(tmp_path, 50, max_steps=20).train(),
    )
    assert (
        runs[0].rates + runs[1].rates == Run(tmp_path / "a", 150, max_steps=20).train(False).rates
    )


def test_an_interval_that_is_a_share_of_the_run_follows_its_steps(tmp_path):
    Run(tmp_path, 150, stop=3, logging_steps=0.25).train(False)
    trainer = Run(tmp_path, 50, stop=1, logging_steps=0.25).train().trainer
    assert trainer.state.logging_steps == np.ceil(EPOCHS * len(trainer.batch_sampler) / 4)


def test_the_golden_record_of_a_run(tmp_path):
    """It was written after one epoch under a cap of 150, and another under a cap of 50."""
    Run(tmp_path, 150, stop=len(Run(tmp_path, 150).trainer.batch_sampler)).train(False)
    steps = len(Run(tmp_path, 50).trainer.batch_sampler)
    run = Run(tmp_path, 50, stop=steps).train()
    path = tmp_path / f"checkpoint-{run.trainer.state.global_step}" / "evenbatch-run.json"
    path.write_bytes((launch.ROOT / "tests/golden/trainer_run_v1.json").read_bytes())
    assert Run(tmp_path, 50).train().rates[0] == pytest.approx((1 / 3) / 0.75, abs=0.02)


def test_a_record_that_is_damaged_or_newer_is_refused(tmp_path):
    Run(tmp_path, 150, stop=2).train(False)
    path = tmp_path / "checkpoint-2" / "evenbatch-run.json"
    record = json.loads(path.read_text())
    for content, message in [(json.dumps(record | {"version": 2}), "Upgrade"), ("{", "damaged")]:
        path.write_text(content)
        with pytest.raises(PlanError, match=message):
            Run(tmp_path, 150).train()


@dataclasses.dataclass
class Place:
    row: int


class Opaque:
    pass


class Stateful:
    def __init__(self, extra):
        self.extra, self.row = extra, np.int64(0)

    def __iter__(self):
        while self.row < SAMPLES:
            self.row += 1
            yield DATA[int(self.row) - 1]

    def state_dict(self):
        return {"row": self.row, "extra": self.extra}

    def load_state_dict(self, state):
        assert type(state["row"]) is np.int64 and type(state["extra"]) is type(self.extra)
        self.row = state["row"]


def with_state(folder, extra, **options):
    run = Run(folder, 60, data=Stateful(extra), max_steps=12, **options)
    run.trainer._batching["buffer"] = 8
    return run


@pytest.mark.parametrize(
    "extra",
    [
        np.arange(3.0),
        np.random.default_rng(0),
        np.random.RandomState(0),
        random.Random(0),
        collections.deque([{1}, frozenset(), b"\xff", range(3)]),
        collections.defaultdict(list, a=[np.str_("b")]),
        Place(3),
        torch.Generator().get_state(),
    ],
    ids=lambda extra: type(extra).__name__,
)
def test_a_stream_resumes_whatever_data_its_sources_state_holds(extra, tmp_path):
    whole = with_state(tmp_path / "whole", extra).train(False)
    first = with_state(tmp_path, extra, stop=7).train(False)
    assert first.steps + with_state(tmp_path, extra).train().steps == whole.steps


def test_a_state_that_could_run_code_is_loaded_only_if_it_is_trusted(tmp_path):
    for extra in (os.getcwd, Opaque()):
        with_state(tmp_path, extra, stop=7).train(False)
        with pytest.raises(PlanError, match="add_safe_globals"):
            with_state(tmp_path, extra).train()
    with torch.serialization.safe_globals([Opaque]):
        assert len(with_state(tmp_path, Opaque()).train().steps) == 5


@pytest.mark.parametrize("is_read_late", [False, True])
def test_a_schedule_that_reads_the_states_total_keeps_its_share(is_read_late, tmp_path):
    def run(folder, cap, **options):
        made = Run(folder, cap, **options)
        trainer = made.trainer

        def create_scheduler(num_training_steps, optimizer=None):
            total = trainer.state.max_steps
            trainer.lr_scheduler = lr_scheduler.LambdaLR(
                trainer.optimizer,
                lambda step: 1 - step / (trainer.state.max_steps if is_read_late else total),
            )
            return trainer.lr_scheduler

        trainer.create_scheduler = create_scheduler
        return made

    runs = [run(tmp_path, 150, stop=13).train(False), run(tmp_path, 50).train()]
    assert_follows(runs, run(tmp_path / "whole", 150).train(False))
