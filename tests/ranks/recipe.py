"""Twenty steps of a fixed count under a cap, in each framework, with a scheduler."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
import toy
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, WeightedLoader

COUNT, STEPS, EPOCHS = 10, 20, 4
BATCHING = {"global_batch_size": COUNT, "max_total": toy.CAP, "seed": 42}


def new_loader(**changes):
    sampler = DistributedBatchSampler(toy.Sequences(), **BATCHING | changes)
    return DataLoader(toy.Sequences(), batch_sampler=sampler, collate_fn=toy.collate)


def optimised(model, ticks=1):
    """The rate falls in a line to 0 at the last step."""
    optimiser = torch.optim.SGD(model.parameters(), toy.RATE)
    return optimiser, torch.optim.lr_scheduler.LambdaLR(optimiser, lambda n: 1 - n / ticks / STEPS)


def weights_of(model):
    return torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()


def one_process():
    """Without a cap, a weight or a second rank."""
    model, loader = toy.Model(), new_loader(max_total=None, num_replicas=1, rank=0)
    optimiser, scheduler = optimised(model)
    for epoch in range(EPOCHS):
        loader.batch_sampler.set_epoch(epoch)
        for batch in loader:
            optimiser.zero_grad()
            model(**batch)["loss"].backward()
            optimiser.step()
            scheduler.step()
    assert scheduler.last_epoch == STEPS
    return weights_of(model)


def with_ddp():
    model = torch.nn.parallel.DistributedDataParallel(toy.Model())
    (optimiser, scheduler), loader = optimised(model), WeightedLoader(new_loader(), over="step")
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        for batch, info in loader:
            with contextlib.nullcontext() if info.ends_step else model.no_sync():
                (info.weight * model(**batch)["loss"]).backward()
            if info.ends_step:
                optimiser.step()
                optimiser.zero_grad()
                scheduler.step()
    return weights_of(model)


def with_accelerate():
    from accelerate import Accelerator

    from evenbatch.integrations.accelerate import prepare

    accelerator, model = Accelerator(cpu=True), toy.Model()
    parts = optimised(model, accelerator.num_processes)
    model, optimiser, scheduler = accelerator.prepare(model, *parts)
    loader = prepare(accelerator, new_loader(), over="step")
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        for batch, info in loader:
            with accelerator.accumulate(model):
                accelerator.backward(info.weight * model(**batch)["loss"])
                optimiser.step()
                scheduler.step()
                optimiser.zero_grad()
    return weights_of(model)


def new_trainer(folder, batching=BATCHING, **arguments):
    from transformers import TrainingArguments

    from evenbatch.integrations.transformers import EvenBatchTrainer

    usual = {"optim": "sgd", "learning_rate": toy.RATE, "max_grad_norm": 0, "logging_steps": 5}
    usual |= {"num_train_epochs": EPOCHS, "save_steps": 7, "remove_unused_columns": False}
    usual |= {"ddp_backend": "gloo"} if "RANK" in os.environ else {}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    return EvenBatchTrainer(
        toy.Model(),
        TrainingArguments(str(folder), **usual | quiet | arguments),
        data_collator=toy.collate,
        train_dataset=toy.Sequences(),
        batching=batching,
    )


def with_the_trainer(folder):
    trainer = new_trainer(folder)
    trainer.train()
    assert [e["step"] for e in trainer.state.log_history if "loss" in e] == [5, 10, 15, 20]
    return weights_of(trainer.model)


def with_lightning(folder, resume=None, manual=False, **changes):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = toy.Model(), not manual

        def train_dataloader(self):
            return WeightedLoader(new_loader(**changes), over="step")

        def training_step(self, weighted):
            batch, info = weighted
            loss = info.weight * self.model(**batch)["loss"]
            self.log("loss", loss, on_epoch=True, batch_size=len(info.indices))
            if manual:
                self.manual_backward(loss)
                if info.ends_step:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
                    self.lr_schedulers().step()
            return loss

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == STEPS
            optimiser, scheduler = optimised(self)
            return [optimiser], [{"scheduler": scheduler, "interval": "step"}]

    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        precision="64-true",
        max_epochs=EPOCHS,
        callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=7, save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Module(), ckpt_path=resume)
    assert trainer.global_step == STEPS
    return weights_of(module)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.distributed.init_process_group("gloo")
    record = {"ddp": with_ddp(), "accelerate": with_accelerate()}
    record["trainer"] = with_the_trainer(folder / "trainer")
    record["lightning"] = with_lightning(folder / "lightning")
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(record))
