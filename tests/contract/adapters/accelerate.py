"""A loop with Accelerate, as the manual teaches it."""

import dataclasses
import inspect

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import GradientAccumulationPlugin

from contract.adapters import families, text
from contract.adapters.loop import PRELOAD, RESUMES  # noqa: F401
from contract.adapters.text import SAMPLES, caps, is_model, read  # noqa: F401

LOADING = [field.name for field in dataclasses.fields(DataLoaderConfiguration)]


def settings():
    return [*inspect.signature(Accelerator).parameters, *LOADING]


def tolerance(row):
    return 0.05 if "mixed_precision" in row.settings else None


def run(job):
    model = families.model_for(job.row.model)
    if job.is_stock:
        return text.replayed(job, model)
    from evenbatch.integrations.accelerate import prepare

    options = {name: value for name, value in job.row.settings.items() if name not in LOADING}
    loading = {name: value for name, value in job.row.settings.items() if name in LOADING}
    if plugin := options.get("gradient_accumulation_plugin"):
        options["gradient_accumulation_plugin"] = GradientAccumulationPlugin(**plugin)
    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(**loading), **options
    )
    accumulation = accelerator.gradient_accumulation_steps
    planned = job.row.ours.get("accumulation_steps", accumulation)
    loader = prepare(accelerator, text.training_loader(job, planned), over="step")
    model, optimiser = accelerator.prepare(model, torch.optim.SGD(model.parameters(), text.RATE))
    if job.resumes:
        accelerator.load_state("checkpoint")
    for epoch in range(loader.epoch, text.EPOCHS):
        loader.set_epoch(epoch + text.own_rank() * (job.row.twist == "rank_1_runs_ahead"))
        for batch, info in loader:
            with accelerator.accumulate(model):
                weight = info.weights["labels"] * accumulation
                accelerator.backward(weight * text.mean_loss(model, batch))
                optimiser.step()
                optimiser.zero_grad()
            if accelerator.sync_gradients:
                accelerator.save_state("checkpoint")
    return text.evaluated(model, prepare(accelerator, text.validation_loader(job)))
