"""One rank of a DDP job. It records what it trained on, and each step's gradient."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from oracle import heavy_tailed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler

SIZES = heavy_tailed(61, top=60)
MODES = {
    "cap": (SIZES, {"max_total": 100}),
    "filler": (SIZES + 60, {"max_total": 120}),
    "accumulation": (SIZES, {"global_batch_size": 13, "accumulation_steps": 2}),
}


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(1, 1, bias=False).double()


def mean_loss(model, indices):
    return (model(indices.double()[:, None]) - 3).square().mean()


def train(sizes, options):
    sampler = DistributedBatchSampler(sizes, **options)
    loader = DataLoader(range(len(sizes)), batch_sampler=sampler, num_workers=2)
    model = DistributedDataParallel(new_model())
    micro, epochs = options.get("accumulation_steps", 1), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        steps, seen = [], []
        weights = sampler.loss_weights(over="step")
        for number, (batch, weight) in enumerate(zip(loader, weights, strict=True), 1):
            (weight * mean_loss(model, batch)).backward()
            seen += batch.tolist() if weight else []
            if number % micro == 0:
                steps.append({"seen": seen, "gradient": model.module.weight.grad.item()})
                model.zero_grad()
                seen = []
        epochs.append(steps)
    return epochs


if __name__ == "__main__":
    early = DistributedBatchSampler([5, 5, 5, 5], max_total=10)
    record = {"from launcher": list(early)}
    if os.environ["RANK"] == "0":
        record["len"] = len(early)
    dist.init_process_group("gloo")
    record |= {name: train(*mode) for name, mode in MODES.items()}
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    record["own group"] = list(DistributedBatchSampler([5] * 4, max_total=10, process_group=alone))
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(record))
    dist.destroy_process_group()
