"""A callback for NequIP's config that writes down what a run did."""

import json
from pathlib import Path

import torch
from lightning import Callback
from nequip.train import EMALightningModule


class Watch(Callback):
    def note(self, trainer, **facts):
        with Path(f"{trainer.global_rank}.jsonl").open("a") as file:
            file.write(json.dumps(facts) + "\n")

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        for part in batch if isinstance(batch, list) else [batch]:
            weights = part.get("evenbatch_weights", torch.ones(3)).tolist()
            energies = part["total_energy"].flatten().tolist()
            sizes = [len(part["pos"]), part["edge_index"].shape[1]]
            self.note(
                trainer,
                epoch=trainer.current_epoch,
                energies=energies,
                sizes=sizes,
                weights=weights,
            )

    def on_validation_end(self, trainer, module):
        self.note(trainer, figure=float(trainer.callback_metrics["val0_epoch/weighted_sum"]))

    def on_train_end(self, trainer, module):
        torch.save(dict(module.model.named_parameters()), f"{trainer.global_rank}.pt")


class OwnLoss(EMALightningModule):
    def training_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch)["total_energy"].square().mean()
