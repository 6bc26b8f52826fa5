"""One rank of a job on GPUs, which calls everything that communicates."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from contract import hardware
from oracle import heavy_tailed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, Predictions, WeightedLoader, calibrate

torch.cuda.set_device(hardware.choose_gpu())
dist.init_process_group("nccl")
torch.manual_seed(0)
sizes, model = heavy_tailed(61, top=60), torch.nn.Linear(1, 1).double().cuda()


def mean_loss(network, values):
    return network(values.double().cuda()[:, None]).square().mean()


rows = [torch.ones(1000 * n) for n in sizes]
found = calibrate(
    lambda batch: mean_loss(model, batch).backward(),
    rows,
    torch.cat,
    1 << 28,
    state=model,
    sizes=sizes,
)
sampler = DistributedBatchSampler(sizes, global_batch_size=61, max_total=100)
sampler.check_ranks()
wrapped, predictions = DistributedDataParallel(model), Predictions()
for batch, info in WeightedLoader(DataLoader(range(61), batch_sampler=sampler), over="step"):
    (info.weight * mean_loss(wrapped, batch)).backward()
    predictions.add(info, batch.cuda())
record = {"gradient": model.weight.grad.item(), "cap": found.cap}
record["predictions"] = [int(index) for index in predictions.gather()]
alone = torch.autograd.grad(mean_loss(model, torch.arange(61)), model.weight)
record["gradient of one process"] = alone[0].item()
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(record))
dist.destroy_process_group()
