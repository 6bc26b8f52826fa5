"""A loop with Accelerate, as the manual teaches it."""

import dataclasses
import functools
import inspect

import accelerate
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import GradientAccumulationPlugin

from contract import hardware
from contract.adapters import families, loop, sharding, text
from contract.adapters.loop import PRELOAD, RESUMES  # noqa: F401
from contract.adapters.text import SAMPLES, caps, is_model, read  # noqa: F401

LOADING = [field.name for field in dataclasses.fields(DataLoaderConfiguration)]


def settings():
    return [*inspect.signature(Accelerator).parameters, *LOADING]


def tolerance(row):
    return 0.05 if "mixed_precision" in row.settings else None


def plugins_for(job):
    """Return the Accelerator's arguments for the row's split."""
    split, plugins = job.row.split, {}
    if "zero" in split:
        config = sharding.deepspeed_config(job) | {"train_micro_batch_size_per_gpu": "auto"}
        config["gradient_accumulation_steps"] = "auto"
        plugins["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    if split.keys() & {"fsdp", "cp"}:
        plugins["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
    if split.keys() & {"tp", "cp", "sp"}:
        sizes = {f"{way}_size": split.get(way, 1) for way in ("tp", "cp", "sp")}
        plugins["parallelism_config"] = accelerate.ParallelismConfig(
            dp_shard_size=split.get("fsdp", 1), **sizes
        )
    return plugins


def _is_sharded_by_hand(job):
    return "tp" in job.row.split and "zero" not in job.row.split


def _prepared(accelerator, model, job):
    if not _is_sharded_by_hand(job):
        return accelerator.prepare(model, torch.optim.SGD(model.parameters(), text.RATE))
    # To do both of these, `prepare` imports a name that transformers no longer has.
    sharding.by_tensor(model, accelerator.torch_device_mesh["tp"])
    if "fsdp" in job.row.split:
        sharding.fully(model, accelerator.torch_device_mesh["dp_shard"])
    return model, accelerator.prepare_optimizer(torch.optim.SGD(model.parameters(), text.RATE))


def run(job):
    model = families.model_for(job.row.model)
    if job.is_stock:
        return text.replayed(job, model)
    from evenbatch.integrations.accelerate import prepare

    options = {name: value for name, value in job.row.settings.items() if name not in LOADING}
    loading = {name: value for name, value in job.row.settings.items() if name in LOADING}
    if plugin := options.get("gradient_accumulation_plugin"):
        options["gradient_accumulation_plugin"] = GradientAccumulationPlugin(**plugin)
    options["cpu"] = hardware.accelerate_uses_cpu(job)
    accelerator = Accelerator(
        dataloader_config=DataLoaderConfiguration(**loading), **options, **plugins_for(job)
    )
    if job.row.twist == "megatron":  # it does not run on the CPU
        accelerator.state.distributed_type = accelerate.DistributedType.MEGATRON_LM
    if hardware.scalers:
        accelerator.scaler = hardware.scalers[0]
    accumulation = accelerator.gradient_accumulation_steps
    planned = job.row.ours.get("accumulation_steps", accumulation)
    loader = prepare(accelerator, text.training_loader(job, planned), over="step")
    model, optimiser = _prepared(accelerator, model.to(hardware.device), job)
    if _is_sharded_by_hand(job):  # Accelerate saves only a model that it has prepared
        parts = {"model": model, "optimiser": optimiser, "loader": loader}
        save, load = (functools.partial(way, job, parts) for way in (loop.save, loop.load))
    else:
        ways = accelerator.save_state, accelerator.load_state
        save, load = (functools.partial(way, "checkpoint") for way in ways)
    if job.resumes:
        load()
    for epoch in range(loader.epoch, text.EPOCHS):
        loader.set_epoch(epoch + text.own_rank() * (job.row.twist == "rank_1_runs_ahead"))
        for batch, info in loader:
            with accelerator.accumulate(model):
                batch = batch if accelerator.device_placement else hardware.moved(batch)
                accelerator.backward(accumulation * text.weighted_loss(job, model, batch, info))
                optimiser.step()
                optimiser.zero_grad()
            if accelerator.sync_gradients and job.row.restarts:
                save()
    return text.evaluated(model, prepare(accelerator, text.validation_loader(job)))
