"""Twenty steps of a fixed count under a cap, with a scheduler."""

import torch
import toy
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler

COUNT, STEPS, EPOCHS = 10, 20, 4
BATCHING = {"global_batch_size": COUNT, "max_total": toy.CAP, "seed": 42}


def new_loader(**changes):
    sampler = DistributedBatchSampler(toy.Sequences(), **BATCHING | changes)
    return DataLoader(toy.Sequences(), batch_sampler=sampler, collate_fn=toy.collate)


def optimised(model):
    """The rate falls in a line to 0 at the last step."""
    optimiser = torch.optim.SGD(model.parameters(), toy.RATE)
    return optimiser, torch.optim.lr_scheduler.LambdaLR(optimiser, lambda n: 1 - n / STEPS)


def new_trainer(folder, batching=BATCHING, **arguments):
    from transformers import TrainingArguments

    from evenbatch.integrations.transformers import EvenBatchTrainer

    usual = {"optim": "sgd", "learning_rate": toy.RATE, "max_grad_norm": 0, "logging_steps": 5}
    usual |= {"num_train_epochs": EPOCHS, "save_steps": 7, "remove_unused_columns": False}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    return EvenBatchTrainer(
        toy.Model(),
        TrainingArguments(str(folder), **usual | quiet | arguments),
        data_collator=toy.collate,
        train_dataset=toy.Sequences(),
        batching={"padded": False, **batching},
        loss_unit="samples",
    )
