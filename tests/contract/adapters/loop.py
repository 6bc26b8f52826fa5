"""A plain loop with DDP, as the manual teaches it."""

import contextlib
import inspect
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from contract.adapters import families, text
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

    wrapped = model
    if job.ranks > 1:
        torch.distributed.init_process_group("gloo")
        wrapped = DistributedDataParallel(model)
    kind = globals()[job.row.twist]() if job.row.twist else evenbatch.WeightedLoader
    accumulation = job.row.ours.get("accumulation_steps", 1)
    loader = kind(text.training_loader(job, accumulation, **job.row.settings), over="step")
    optimiser = torch.optim.SGD(model.parameters(), text.RATE)
    if job.resumes:
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    for epoch in range(loader.epoch, text.EPOCHS):
        loader.set_epoch(epoch)
        for batch, info in loader:
            syncs = info.ends_step or job.ranks == 1
            with contextlib.nullcontext() if syncs else wrapped.no_sync():
                (info.weights["labels"] * text.mean_loss(wrapped, batch)).backward()
            if info.ends_step:
                optimiser.step()
                optimiser.zero_grad()
                if text.own_rank() == 0:
                    torch.save(
                        {"model": model.state_dict(), "loader": loader.state_dict()}, CHECKPOINT
                    )
    return text.evaluated(model, evenbatch.WeightedLoader(text.validation_loader(job)))


def subclass():
    import evenbatch

    class Counting(evenbatch.WeightedLoader):
        def __iter__(self):
            yield from super().__iter__()

    return Counting
