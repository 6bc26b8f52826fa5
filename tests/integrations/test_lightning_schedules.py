"""Under Lightning: a schedule through a change of cap, a look at the loader, a step's figures."""

import contextlib

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, PlanError, Stream, WeightedLoader
from evenbatch.integrations.lightning import ElasticResume

pytestmark = pytest.mark.frameworks
SIZES, EPOCHS = [5 + 7 * n % 11 for n in range(120)], 3
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"accelerator": "cpu", "enable_checkpointing": False, "max_epochs": EPOCHS}


def planned(**options):
    sampler = DistributedBatchSampler(SIZES, **options)
    return WeightedLoader(DataLoader(range(len(SIZES)), batch_sampler=sampler), over="step")


def streamed(**options):
    stream = Stream(range(len(SIZES)), measure=SIZES.__getitem__, buffer=30, **options)
    return WeightedLoader(DataLoader(stream, batch_size=None, collate_fn=torch.tensor))


class Stopped(Exception):
    pass


class Module(lightning.LightningModule):
    frequency = 1

    def __init__(self, scheduler=None, path=None, stop=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.scheduler, self.path, self.stop, self.batches, self.rates = (
            scheduler,
            path,
            stop,
            [],
            [],
        )

    def configure_optimizers(self):
        optimiser = torch.optim.SGD(self.parameters(), 1.0, momentum=0.5)
        if self.scheduler is None:
            return optimiser
        return [optimiser], [
            {
                "scheduler": self.scheduler(optimiser, self.trainer),
                "interval": "step",
                "frequency": self.frequency,
            }
        ]

    def training_step(self, item):
        self.batches.append((item if torch.is_tensor(item) else item[0]).tolist())
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        return self.weight.square() / 100

    def on_train_batch_end(self, *_):
        if self.stop and len(self.batches) >= self.stop:
            self.trainer.save_checkpoint(self.path)
            raise Stopped


def fit(module, loader, checkpoint=None, **options):
    options = QUIET | {"callbacks": [ElasticResume()]} | options
    with contextlib.suppress(Stopped):
        lightning.Trainer(**options).fit(module, loader, ckpt_path=checkpoint)
    return module


def steady_then_falling(steps):
    return lambda n: min(1, 2 * (1 - n / steps))


STEPS = EPOCHS * len(planned(max_total=120))
SCHEDULERS = {
    "sized by Lightning": lambda optimiser, trainer: lr_scheduler.LambdaLR(
        optimiser, steady_then_falling(trainer.estimated_stepping_batches)
    ),
    "a constant length": lambda optimiser, _: lr_scheduler.LambdaLR(
        optimiser, steady_then_falling(STEPS)
    ),
    "one cycle": lambda optimiser, trainer: lr_scheduler.OneCycleLR(
        optimiser, 1.0, trainer.estimated_stepping_batches
    ),
    "cosine": lambda optimiser, _: lr_scheduler.CosineAnnealingLR(optimiser, STEPS),
}


def assert_follows(runs, unbroken):
    def shares(batches):
        return np.cumsum([0, *map(len, batches)])[:-1]

    batches = [batch for run in runs for batch in run.batches]
    assert sum(map(len, batches)) == EPOCHS * len(SIZES)
    expected = np.interp(shares(batches), shares(unbroken.batches), unbroken.rates)
    steepest = np.abs(np.diff(unbroken.rates)).max()
    np.testing.assert_allclose([r for run in runs for r in run.rates], expected, atol=2 * steepest)


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("stop", "cap"), [(4, 40), (14, 40), (14, 240)])
def test_a_schedule_goes_on_from_the_same_share(name, stop, cap, tmp_path):
    scheduler, path = SCHEDULERS[name], tmp_path / "last.ckpt"
    runs = [fit(Module(scheduler, path, stop), planned(max_total=120))]
    runs.append(fit(Module(scheduler, path, 4), planned(max_total=cap), path))
    runs.append(fit(Module(scheduler), planned(max_total=cap), path))
    assert_follows(runs, fit(Module(scheduler), planned(max_total=120)))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_stock_run_moves_to_us_at_an_epochs_end(name, tmp_path):
    scheduler, stock = (
        SCHEDULERS[name],
        DataLoader(range(len(SIZES)), len(SIZES) * EPOCHS // STEPS + 1),
    )
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = fit(Module(scheduler), stock, callbacks=[saver], enable_checkpointing=True)
    first = Module()
    first.batches, first.rates = unbroken.batches[: len(stock)], unbroken.rates[: len(stock)]
    rest = fit(Module(scheduler), planned(max_total=40), tmp_path / "epoch=0.ckpt", callbacks=[])
    assert_follows([first, rest], unbroken)


@pytest.mark.parametrize("cap", [40, 240])
@pytest.mark.parametrize("case", ["an unused length", "max_steps out of reach", "every other step"])
def test_so_does_one_in_other_settings(case, cap, tmp_path, monkeypatch):
    scheduler, options, path = SCHEDULERS["sized by Lightning"], {}, tmp_path / "last.ckpt"

    def with_unused_length(optimiser, trainer):
        assert trainer.estimated_stepping_batches
        return SCHEDULERS["a constant length"](optimiser, trainer)

    if case == "an unused length":
        scheduler = with_unused_length
    elif case == "max_steps out of reach":
        options = {"max_steps": 1000}
    else:
        monkeypatch.setattr(Module, "frequency", 2)
        scheduler = lambda o, _: lr_scheduler.LinearLR(o, 1, 0, STEPS // 2)  # noqa: E731
    runs = [fit(Module(scheduler, path, 14), planned(max_total=120), **options)]
    runs.append(fit(Module(scheduler), planned(max_total=cap), path, **options))
    assert_follows(runs, fit(Module(scheduler), planned(max_total=120), **options))


def test_a_stock_checkpoint_in_mid_epoch_is_refused(tmp_path):
    path = tmp_path / "last.ckpt"
    fit(Module(None, path, 15), DataLoader(range(len(SIZES)), 10), callbacks=[])
    with pytest.raises(PlanError, match="end of an epoch"):
        fit(Module(), planned(max_total=120), path)


@pytest.mark.filterwarnings("error:::evenbatch")
@pytest.mark.parametrize("options", [{}, {"global_batch_size": 20}])
def test_weight_averaging_gets_its_last_pass_for_statistics(options):
    module = Module()
    module.norm = torch.nn.BatchNorm1d(1)
    fit(module, planned(max_total=120, **options), callbacks=[StochasticWeightAveraging(0.1, 1)])
    assert sum(map(len, module.batches)) == (EPOCHS + 1) * len(SIZES)


class Looking(lightning.Callback):
    def look(self, trainer, *_):
        batch, info = next(iter(trainer.train_dataloader))
        assert batch.tolist() == info.indices and trainer.train_dataloader.collate_fn

    on_train_start = on_train_epoch_start = on_train_batch_start = on_train_batch_end = look


@pytest.mark.parametrize("loader", [planned, streamed])
@pytest.mark.parametrize("options", [{}, {"global_batch_size": 20}])
def test_a_look_at_the_loader_moves_nothing(loader, options, tmp_path):
    path, options = tmp_path / "last.ckpt", {"max_total": 120, **options}
    whole = fit(Module(), loader(**options)).batches
    first = fit(Module(None, path, 8), loader(**options), callbacks=[Looking()]).batches
    assert first == whole[: len(first)] != whole
    assert first + fit(Module(), loader(**options), path, callbacks=[Looking()]).batches == whole


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_step_that_is_cut_logs_the_steps_figures(is_manual):
    sizes, logged = torch.tensor(SIZES, dtype=torch.float64), []

    class Logging(Module):
        def training_step(self, pair):
            indices, info = pair
            by_size = self.weight * (sizes[indices] * indices).sum() / sizes[indices].sum()
            loss = info.weights["size"] * by_size
            self.log("loss", loss)
            self.log("with a count", loss, batch_size=len(indices))
            self.metric(indices.float())
            self.log("metric", self.metric, on_step=True)
            self.log("as a number", loss.item(), True)
            self.log_dict({"mean by size": by_size, "mean": indices.double().mean()})
            self.log(
                "stated",
                sizes[indices].square().sum() / sizes[indices].sum(),
                batch_size=int(sizes[indices].sum()),
            )
            self.log("count", float(len(indices)), reduce_fx="sum")
            self.log("largest", indices.max().float(), reduce_fx=torch.max)
            self.batches += indices.tolist()
            return loss

        def on_train_batch_end(self, *_):
            logged.append((torch.tensor(self.batches), dict(self.trainer.callback_metrics)))
            self.batches = []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    module = Logging()
    module.metric = torchmetrics.MeanMetric()
    module.automatic_optimization = not is_manual
    fit(module, planned(max_total=70, global_batch_size=30), max_epochs=1)
    assert len(logged) == 4
    for step, metrics in logged:
        own = sizes[step]
        loss = (own * step).sum() / own.sum()
        expected = dict.fromkeys(("loss", "with a count", "as a number", "mean by size"), loss)
        expected |= {"mean": step.double().mean(), "stated": own.square().sum() / own.sum()}
        expected |= {"metric": step.double().mean(), "count": 30, "largest": step.max()}
        assert {n: float(v) for n, v in metrics.items()} == pytest.approx(
            {n: float(v) for n, v in expected.items()}, 1e-5
        )


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_checkpoint_of_an_epochs_last_step_loses_nothing_under_a_lower_cap(is_stock, tmp_path):
    scheduler, path = SCHEDULERS["sized by Lightning"], tmp_path / "last.ckpt"
    loader = DataLoader(range(len(SIZES)), 12) if is_stock else planned(max_total=120)
    first = fit(Module(scheduler, path, len(loader)), loader, callbacks=[])
    rest = fit(Module(scheduler), planned(max_total=40), path)
    seen = [index for batch in first.batches + rest.batches for index in batch]
    assert np.bincount(seen).tolist() == [EPOCHS] * len(SIZES)
