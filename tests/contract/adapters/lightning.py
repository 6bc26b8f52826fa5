"""Lightning's Trainer, as the manual teaches it."""

import inspect
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from contract import hardware
from contract.adapters import families, loop, sharding, text
from contract.adapters.text import SAMPLES, caps, is_model, read  # noqa: F401

PRELOAD, RESUMES = [*loop.PRELOAD, "lightning", "pytorch_lightning"], "step"
CHECKPOINT = Path("latest.ckpt")
# With each step as one batch in one epoch, the stock trainer needs no others.
FOR_THE_REPLAY = ("gradient_clip_val", "gradient_clip_algorithm", "precision")


def settings():
    return [*inspect.signature(lightning.Trainer).parameters]


def tolerance(row):
    return 0.05 if "16" in row.settings.get("precision", "") else None


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model = job, families.model_for(job.row.model)
        self.automatic_optimization = job.row.twist != "manual" or job.is_stock

    def weighted(self, loader, **options):
        if self.job.is_stock:
            return loader
        import evenbatch

        return evenbatch.WeightedLoader(loader, **options)

    def train_dataloader(self):
        planned = self.job.row.ours.get("accumulation_steps", self.trainer.accumulate_grad_batches)
        loader = self.weighted(text.training_loader(self.job, planned), over="step")
        is_wrapped = self.job.row.twist == "wrapper" and not self.job.is_stock
        return Forwarding(loader) if is_wrapped else loader

    def val_dataloader(self):
        return self.weighted(text.validation_loader(self.job))

    test_dataloader = predict_dataloader = val_dataloader

    def on_train_epoch_start(self):
        if self.job.row.twist == "rank_1_runs_ahead":
            self.trainer.train_dataloader.set_epoch(self.current_epoch + self.global_rank)

    def training_step(self, weighted):
        if self.job.is_stock:
            return text.mean_loss(self.model, weighted)
        batch, info = weighted
        accumulated = self.trainer.accumulate_grad_batches
        loss = accumulated * text.weighted_loss(self.job, self.model, batch, info)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            if info.ends_step:
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def predict_step(self, weighted):
        if self.job.is_stock:
            return text.summed_losses(self.model, weighted)
        return text.summed_losses(self.model, weighted[0])[: 0 if weighted[1].filler else None]

    validation_step = test_step = predict_step

    def configure_optimizers(self):
        if self.job.row.twist == "estimated_steps":
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), text.RATE)


class Sharded(Module):
    is_sharded = False

    def configure_model(self):
        if not self.is_sharded:
            sharding.by_tensor(self.model, self.device_mesh["tensor_parallel"])
            sharding.fully(self.model, self.device_mesh["data_parallel"])
        self.is_sharded = True

    def on_test_end(self):
        """Only while the Trainer runs does a sampler find the mesh."""
        self.figures = text.evaluated(self.model, self.val_dataloader())


class Forwarding:
    """A user's thin wrapper, such as one that times the loader."""

    def __init__(self, loader):
        self.inner = loader

    def __iter__(self):
        yield from self.inner

    def __len__(self):
        return len(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch")
        self.losses = {}

    def write_on_batch_end(self, trainer, module, losses, indices, *_):
        self.losses |= dict(zip(indices, losses.tolist(), strict=False))


def run(job):
    options = {"max_epochs": text.EPOCHS, "logger": False, "enable_progress_bar": False}
    options |= {"enable_model_summary": False} | hardware.lightning_options(job) | job.row.settings
    callbacks = [writer := Writer()] if job.row.twist == "writer" else []
    if job.is_stock:
        kept = {name: options.pop(name) for name in job.row.settings}
        options |= {name: value for name, value in kept.items() if name in FOR_THE_REPLAY}
        options |= {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    else:
        from evenbatch.integrations.lightning import ElasticResume, Watching

        callbacks.append(ElasticResume())
        if job.row.twist == "watched":
            callbacks.append(Watching())
        options.setdefault("enable_checkpointing", job.row.restarts or not job.row.split)
        if options["enable_checkpointing"]:
            saving = {"every_n_train_steps": 1, "enable_version_counter": False}
            callbacks.append(ModelCheckpoint(".", CHECKPOINT.stem, **saving))
    if split := sharding.split_of(job):
        options["strategy"] = sharding.lightning_strategy(job)
    if hardware.scalers:
        options["plugins"] = MixedPrecision(
            options.pop("precision"), hardware.device.type, hardware.scalers[0]
        )
    trainer = lightning.Trainer(callbacks=callbacks, **options)
    module = Sharded(job) if split and "zero" not in split else Module(job)
    trainer.fit(module, ckpt_path=CHECKPOINT if job.resumes else None)
    if "zero" in split:  # for a test, Lightning would make a second engine
        return text.evaluated(module.model, module.val_dataloader())
    trainer.test(module, verbose=False)
    if split:
        return module.figures
    if job.row.twist == "writer":
        trainer.predict(module, return_predictions=False)
        everyone = [writer.losses] * job.ranks
        if job.ranks > 1:
            torch.distributed.all_gather_object(everyone, writer.losses)
        by_index = {i: loss for own in everyone for i, loss in own.items()}
        return {"losses": [by_index[i] for i in range(len(text.VALID))]}
    if job.is_stock:
        return {"losses": module.predict_step(*module.val_dataloader()).tolist()}
    return text.evaluated(module.model.to(hardware.device), module.val_dataloader())
