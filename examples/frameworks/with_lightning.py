"""Lightning, with accumulation. It can resume on another number of ranks."""

import os

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import evenbatch
from evenbatch.integrations.lightning import ElasticResume

ACCUMULATION = 2
run = toy.Run()


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = toy.Model()

    def train_dataloader(self) -> evenbatch.WeightedLoader:
        dataset = toy.Sequences()
        sampler = evenbatch.DistributedBatchSampler(
            dataset, max_total=toy.CAP, accumulation_steps=ACCUMULATION
        )
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=toy.collate, num_workers=2)
        return evenbatch.WeightedLoader(loader, over="step")

    def training_step(self, weighted: tuple[dict, evenbatch.BatchInfo]) -> torch.Tensor:
        batch, info = weighted
        run.note(self.global_step, self.current_epoch, batch["index"][: 0 if info.filler else None])
        # Lightning divides by the accumulation count, which the weights have allowed for.
        return info.weight * ACCUMULATION * self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), toy.RATE)


saving = ModelCheckpoint(
    run.folder, "latest", every_n_train_steps=toy.SAVE_EVERY, enable_version_counter=False
)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    precision="64-true",
    max_epochs=toy.EPOCHS,
    accumulate_grad_batches=ACCUMULATION,
    callbacks=[saving, ElasticResume()],
    logger=False,
    enable_progress_bar=False,
)
module, latest = Module(), run.folder / "latest.ckpt"
trainer.fit(module, ckpt_path=latest if latest.exists() else None)
run.finish(module.state_dict())
