"""`python -m evenbatch.compat.metatrain` on CPU ranks. metatrain itself only starts NCCL."""

import os
import runpy

import torch
from metatrain.utils.distributed import distributed_data_parallel, slurm

DDP = distributed_data_parallel.DistributedDataParallel


def start(port):
    torch.distributed.init_process_group("gloo")
    return torch.device("cpu"), torch.distributed.get_world_size(), torch.distributed.get_rank()


def without_devices(self, model, device_ids=None, **options):
    torch.nn.parallel.DistributedDataParallel.__init__(self, model, **options)


os.environ |= {"SLURM_JOB_ID": "1", "SLURM_PROCID": os.environ["RANK"], "SLURM_NTASKS": "2"}
slurm.initialize_slurm_nccl_process_group = start
DDP.__init__ = without_devices
runpy.run_module("evenbatch.compat.metatrain", run_name="__main__")
