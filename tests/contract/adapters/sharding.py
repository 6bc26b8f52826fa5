"""Split a Llama over the ranks, as a row's `split` says."""

import os
import sys

import torch

from contract import hardware, recorder
from contract.adapters import text

_BY_COLUMN = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_BY_COLUMN += ("mlp.gate_proj", "mlp.up_proj")
_BY_ROW = ("self_attn.o_proj", "mlp.down_proj")


def split_of(job):
    """Return the row's split, or none for the oracle."""
    return {} if job.is_stock else job.row.split


def replica_of(job):
    """Return the number of replicas, and this process's."""
    sharing = job.row.sharing
    return job.ranks // sharing, text.own_rank() // sharing


def mesh_for(job):
    from torch.distributed.device_mesh import init_device_mesh

    shape = replica_of(job)[0], job.row.sharing
    return init_device_mesh(hardware.device.type, shape, mesh_dim_names=("dp", "tp"))


def by_tensor(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {name: parallel.ColwiseParallel() for name in _BY_COLUMN}
    plan |= {name: parallel.RowwiseParallel() for name in _BY_ROW}
    for layer in model.model.layers if mesh.size() > 1 else ():
        parallel.parallelize_module(layer, mesh, plan)


def fully(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.model.layers, model) if mesh.size() > 1 else ():
        fully_shard(part, mesh=mesh)


def loaded_in_parts(model, job):
    """Have transformers shard the model as it loads it."""
    from transformers.distributed import DistributedConfig

    folder = f"model-{text.own_rank()}"
    model.save_pretrained(folder, is_main_process=True)
    hardware.start_group(job)
    sizes = {f"{way}_size": size for way, size in job.row.split.items()}
    return type(model).from_pretrained(folder, distributed_config=DistributedConfig(**sizes))


def deepspeed_config(job):
    """Prepare DeepSpeed for this process, and return the row's configuration of it."""
    import deepspeed

    if hardware.device.type == "cpu":
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it compiles for minutes
    recorder.follow_deepspeed(deepspeed)
    split = job.row.split
    zero = {"stage": split["zero"], "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if split["zero"] == 3:  # or it would keep such small parameters whole
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 1000}
    for part in ("optimizer", "param")[: 1 + (split["zero"] == 3)] if "offload" in split else ():
        zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": False}
    config = {"zero_optimization": zero, "gradient_clipping": 0.0}
    if "tp" in split:
        config["tensor_parallel"] = {"autotp_size": split["tp"]}
    return config | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}


def lightning_strategy(job):
    from lightning.pytorch import strategies

    if "zero" not in job.row.split:
        return strategies.ModelParallelStrategy(
            replica_of(job)[0], job.row.sharing, save_distributed_checkpoint=False
        )
    if hardware.device.type == "cuda":
        return strategies.DeepSpeedStrategy(config=deepspeed_config(job))

    class OnCpus(strategies.DeepSpeedStrategy):
        setup_environment = strategies.DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            sys.modules["deepspeed"].init_distributed("gloo", auto_mpi_discovery=False)

        @property
        def root_device(self):
            return torch.device("cpu", int(os.environ["LOCAL_RANK"]))

    return OnCpus(config=deepspeed_config(job), process_group_backend="gloo")
