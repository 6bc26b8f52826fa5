"""Two processes that form one model replica, in each framework that has a device mesh."""

import json
import sys
import warnings
from pathlib import Path

import heads
import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import evenbatch
from evenbatch.integrations.accelerate import prepare
from evenbatch.integrations.transformers import EvenBatchTrainer

warnings.filterwarnings("error", module="evenbatch")
SIZES, record = [3 + 7 * n % 40 for n in range(60)], {}


def new_loader():
    return DataLoader(
        range(60), batch_sampler=evenbatch.DistributedBatchSampler(SIZES, max_total=90)
    )


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def configure_model(self):
        pass

    def training_step(self, weighted):
        record.setdefault("lightning", []).append(weighted[0].tolist())
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
trainer.fit(Module(), evenbatch.WeightedLoader(new_loader()))

# Accelerate makes no mesh for the CPU, so it is handed the one that it would make for GPUs.
AcceleratorState._shared_state.clear()
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
Accelerator.torch_device_mesh = property(lambda _: mesh)
record["accelerate"] = [info.indices for _, info in prepare(Accelerator(cpu=True), new_loader())]
ours = EvenBatchTrainer(
    heads.llama(),
    heads.arguments(sys.argv[1]),
    batching={"sizes": SIZES, "max_total": 90, "padded": False},
)
record["trainer"] = list(ours.batch_sampler)
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(record))
