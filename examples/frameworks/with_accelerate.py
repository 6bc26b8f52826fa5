"""Accelerate, with accumulation."""

import torch
import toy
from accelerate import Accelerator
from torch.utils.data import DataLoader

import evenbatch
from evenbatch.integrations.accelerate import prepare

ACCUMULATION = 2
run = toy.Run()
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
dataset, model = toy.Sequences(), toy.Model()
model, optimiser = accelerator.prepare(model, torch.optim.SGD(model.parameters(), toy.RATE))
sampler = evenbatch.DistributedBatchSampler(
    dataset, max_total=toy.CAP, accumulation_steps=ACCUMULATION
)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=toy.collate, num_workers=2)
loader = prepare(accelerator, loader, over="step")
if (run.folder / "state").exists():
    accelerator.load_state(run.folder / "state")

for epoch in range(loader.epoch, toy.EPOCHS):
    loader.set_epoch(epoch)
    for batch, info in loader:
        step = epoch * sampler.plan.num_steps + info.step
        run.note(step, epoch, batch["index"])
        with accelerator.accumulate(model):
            # Accelerate divides by the accumulation count, which the weights have allowed for.
            accelerator.backward(info.weight * ACCUMULATION * model(**batch)["loss"])
            optimiser.step()
            optimiser.zero_grad()
        if info.ends_step and (step + 1) % toy.SAVE_EVERY == 0:
            accelerator.save_state(run.folder / "state")
run.finish(accelerator.get_state_dict(model))
accelerator.end_training()
