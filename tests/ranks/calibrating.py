"""One of two ranks that calibrate, where only the second runs out of memory."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from evenbatch import calibrate

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 64)
dataset = [torch.randn(n, 4) for n in range(1, 60)]


def step(batch):
    if dist.get_rank() == 1 and len(batch) > 400:
        raise torch.cuda.OutOfMemoryError
    model(batch).square().mean().backward()


found = calibrate(step, dataset, torch.cat, 10**7, state=model, sizes=[*map(len, dataset)])
found.save(Path(sys.argv[1], f"{dist.get_rank()}.json"))
dist.destroy_process_group()
