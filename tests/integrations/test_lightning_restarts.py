"""A run that is stopped again and again, each time from the checkpoint of the run before."""

import contextlib
import re

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from oracle import heavy_tailed
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, PlanError, Stream, WeightedLoader
from evenbatch.integrations.lightning import ElasticResume

pytestmark = pytest.mark.frameworks

SIZES, EPOCHS, ACCUMULATED = heavy_tailed(40, top=60) + 1, 3, 2
OPTIONS = {"max_total": int(SIZES.sum()) // 6 + 60, "accumulation_steps": ACCUMULATED}


def planned(workers=0):
    sampler = DistributedBatchSampler(SIZES, algorithm=2, **OPTIONS)
    return DataLoader(range(len(SIZES)), batch_sampler=sampler, num_workers=workers)


def streamed():
    stream = Stream(range(len(SIZES)), measure=SIZES.__getitem__, buffer=12, **OPTIONS)
    return DataLoader(stream, batch_size=None, collate_fn=torch.tensor)


class Stopped(Exception):
    pass


class Module(lightning.LightningModule):
    def __init__(self, seen, path=None, every=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.path, self.left = seen, path, every and every * ACCUMULATED

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def training_step(self, pair, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, pair[0].tolist()))
        return self.weight.square()

    def on_train_batch_end(self, *_):
        if self.left:
            self.left -= 1
            if not self.left:
                self.trainer.save_checkpoint(self.path)
                raise Stopped


class Plain(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch, None), batch_idx)


class Estimating:
    """Sets the loader up before the checkpoint's counts are loaded."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class Validating:
    def val_dataloader(self):
        return [0]

    def validation_step(self, _):
        pass

    test_dataloader, test_step = val_dataloader, validation_step


def having(mixin, base=Module):
    return type("Module", (mixin, base), {}) if mixin else base


def fit(module, loader, callbacks=(), checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"accelerator": "cpu", "enable_checkpointing": False, "callbacks": [*callbacks]}
    options = {"max_epochs": EPOCHS, "accumulate_grad_batches": ACCUMULATED} | options
    trainer = lightning.Trainer(**quiet, **options)
    given = loader() if isinstance(module, Plain) else WeightedLoader(loader())
    trainer.fit(module, given, ckpt_path=checkpoint)
    return trainer


def unbroken(loader, **options):
    fit(module := Module([]), loader, **options)
    return module.seen


def stop_after(steps):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == steps

    return LambdaCallback(on_train_batch_end=stop)


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize(
    ("loader", "callbacks"), [(planned, []), (planned, [ElasticResume()]), (streamed, [])]
)
def test_restarts_in_a_row_also_from_an_epochs_last_batch(loader, callbacks, every, tmp_path):
    whole, seen, path = [], [], tmp_path / "last.ckpt"
    fit(Module(whole), loader)
    for _ in whole:
        with contextlib.suppress(Stopped):
            fit(Module(seen, path, every), loader, callbacks, path if seen else None)
            break
    assert seen == whole


def test_a_checkpoint_that_passes_for_the_end_of_an_epoch_goes_on(tmp_path):
    """Such are those of a run that evenbatch 0.1 resumed from an epoch's last batch."""
    path, seen = tmp_path / "last.ckpt", []
    with pytest.raises(Stopped):
        fit(Module(seen, path, every=4), planned)
    checkpoint = torch.load(path, weights_only=False)
    for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counts["ready"] = counts["started"] = counts["processed"]
    torch.save(checkpoint, path)
    fit(Module(seen), planned, checkpoint=path)
    assert seen == unbroken(planned)


@pytest.mark.parametrize("saved", ["at the epoch's end", "after fit", "after test"])
@pytest.mark.parametrize("by", ["max_steps", "request"])
@pytest.mark.parametrize(
    ("loader", "mixin"),
    [(planned, None), (planned, Estimating), (planned, Validating), (streamed, None)],
)
def test_an_interrupted_epoch_goes_on(loader, mixin, by, saved, tmp_path):
    """It is interrupted after each step in turn, the last epoch's too."""
    path, seen, whole = tmp_path / "last.ckpt", [], unbroken(loader, max_epochs=2)
    saving = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(path))
    for steps in range(1, len(whole) // ACCUMULATED + 1):
        options = {"max_steps": steps} if by == "max_steps" else {}
        callbacks = [saving] if by == "max_steps" else [saving, stop_after(steps)]
        callbacks += [ElasticResume()] if mixin else []
        module = having(mixin)(seen)
        trainer = fit(module, loader, callbacks, path if seen else None, max_epochs=2, **options)
        if saved == "after test":
            module.test_step = lambda *_: None
            trainer.test(module, [0], verbose=False)
        if saved != "at the epoch's end":
            trainer.save_checkpoint(path)
        assert seen == whole[: steps * ACCUMULATED]


@pytest.mark.parametrize("limit", [{}, {"max_steps": 100}])
@pytest.mark.parametrize(("workers", "mixin"), [(0, Validating), (1, None), (1, Estimating)])
def test_a_plain_loader_goes_on_from_an_epochs_end(workers, mixin, limit, tmp_path):
    path, seen = tmp_path / "last.ckpt", []
    saving = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(path))
    fit(Plain(seen), planned, [saving], max_epochs=1)
    fit(having(mixin, Plain)(seen), lambda: planned(workers), checkpoint=path, **limit)
    assert seen == unbroken(planned)


@pytest.mark.parametrize("stop", ["kill", "max_steps"])
@pytest.mark.parametrize(
    ("workers", "mixin"), [(0, None), (0, Validating), (1, None), (1, Estimating)]
)
def test_a_plain_loader_in_mid_epoch_is_refused_with_advice_that_works(
    workers, mixin, stop, tmp_path
):
    path, seen, kind = tmp_path / "last.ckpt", [], having(mixin, Plain)
    options = {"val_check_interval": ACCUMULATED} if mixin is Validating else {}
    if stop == "kill":
        with pytest.raises(Stopped):
            fit(kind(seen, path, every=4), planned, **options)
    else:
        fit(kind(seen), planned, max_steps=4, **options).save_checkpoint(path)
    with pytest.raises(PlanError, match="WeightedLoader") as refusal:
        fit(kind(seen), lambda: planned(workers), checkpoint=path, **options)
    loader = planned(workers)
    advice = re.search(r"set_epoch\((\d+), start_step=(\d+)\)", str(refusal.value))
    loader.batch_sampler.set_epoch(*map(int, advice.groups()))
    fit(kind(seen), lambda: loader, checkpoint=path, **options)
    assert seen == unbroken(planned)
