"""A plain loop with DDP, as the manual teaches it."""

import contextlib
import inspect
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from contract import hardware
from contract.adapters import families, sharding, text
from contract.adapters.text import SAMPLES, caps, is_model, read  # noqa: F401

PRELOAD = ["transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto"]
RESUMES = "step"
CHECKPOINT = Path("checkpoint.pt")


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
    if job.resumes:
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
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
            if text.own_rank() == 0 and job.row.restarts:
                torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, CHECKPOINT)
    return text.evaluated(model, evenbatch.WeightedLoader(text.validation_loader(job, ranks)))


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
