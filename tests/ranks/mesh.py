"""One of four ranks: two model replicas of two ranks each."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, PlanError, Predictions, WeightedLoader

dist.init_process_group("gloo")
rank, sizes = dist.get_rank(), list(range(1, 22))
data = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))["data"].get_group()
sampler = DistributedBatchSampler(sizes, max_total=30, process_group=data)
sampler.check_ranks()
record = {"batches": list(sampler)}

predictions, single = Predictions(), DistributedBatchSampler(sizes, batch_size=1)
for batch, info in WeightedLoader(DataLoader(torch.arange(21), batch_sampler=single)):
    predictions.add(info, batch**2)
record["predictions"] = torch.stack(predictions.gather()).tolist()

for name, options in {
    "seed": {"seed": rank},
    "stale": {"dataset_or_sizes": sizes[:: -1 if rank == 2 else 1]},
    "rank": {"rank": 0, "num_replicas": 4},
}.items():
    try:
        DistributedBatchSampler(
            **{"dataset_or_sizes": sizes, "max_total": 30, **options}
        ).check_ranks()
    except PlanError as error:
        record[name] = str(error)
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(record))
dist.destroy_process_group()
