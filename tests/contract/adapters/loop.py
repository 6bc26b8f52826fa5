"""A plain loop with DDP, as the manual teaches it."""

import contextlib
import inspect

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from contract import hardware
from contract.adapters import families, sharding, text
from contract.adapters.text import SAMPLES, caps, is_model, read  # noqa: F401

PRELOAD = ["transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto"]
RESUMES = "step"


def settings():
    return [*inspect.signature(DataLoader).parameters]


def run(job):
    model = families.model_for(job.row.model)
    if job.is_stock:
        return text.replayed(job, model)
    import evenbatch

    hardware.start_group(job)
    wrapped, ranks = _on_ranks(model.to(hardware.device), job)
    if job.row.twist == "compiled":
        wrapped = torch.compile(wrapped, backend="aot_eager")
    kind = subclass() if job.row.twist == "subclass" else evenbatch.WeightedLoader
    accumulation = job.row.ours.get("accumulation_steps", 1)
    loader = kind(text.training_loader(job, accumulation, ranks, **job.row.settings), over="step")
    optimiser = torch.optim.SGD(model.parameters(), text.RATE)
    scaler = hardware.scalers[0] if hardware.scalers else None
    parts = {"model": model, "loader": loader, "optimiser": optimiser}
    if scaler:
        parts["scaler"] = scaler
    if job.resumes:
        load(job, parts)
    for epoch in range(loader.epoch, text.EPOCHS):
        loader.set_epoch(epoch)
        for batch, info in loader:
            syncs = info.ends_step or not hasattr(wrapped, "no_sync")
            with contextlib.nullcontext() if syncs else wrapped.no_sync():
                loss = text.weighted_loss(job, wrapped, hardware.moved(batch), info)
                (scaler.scale(loss) if scaler else loss).backward()
            if not info.ends_step:
                continue
            if scaler:
                scaler.step(optimiser)
                scaler.update()
            else:
                optimiser.step()
            optimiser.zero_grad()
            if job.row.restarts:
                save(job, parts)
    return text.evaluated(model, evenbatch.WeightedLoader(text.validation_loader(job, ranks)))


def save(job, parts):
    if job.row.split or text.own_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, _checkpoint(job))


def load(job, parts):
    for name, state in torch.load(_checkpoint(job), weights_only=False).items():
        parts[name].load_state_dict(state)


def _checkpoint(job):
    """Each rank keeps its own part of a sharded model."""
    return f"checkpoint-{text.own_rank()}.pt" if job.row.split else "checkpoint.pt"


def _on_ranks(model, job):
    """Return what to call, and the options that tell a sampler its ranks."""
    if not job.row.split:
        return DistributedDataParallel(model) if job.ranks > 1 else model, {}
    mesh = sharding.mesh_for(job)
    sharding.by_tensor(model, mesh["tp"])
    sharding.fully(model, mesh["dp"])
    return model, {"process_group": mesh["dp"].get_group()}


def subclass():
    import evenbatch

    class Counting(evenbatch.WeightedLoader):
        def __iter__(self):
            yield from super().__iter__()

    return Counting
