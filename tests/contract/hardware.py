"""The device that a job runs on, and stand-ins for what the CPU lacks.

EVENBATCH_DEVICE moves every row to "cuda", or to "second". The oracle always runs on the CPU.
"""

import contextlib
import os
import sys

import torch

CHOSEN = os.environ.get("EVENBATCH_DEVICE", "cpu")
device = torch.device("cpu")  # of this process
scalers = []


def can_run(row):
    """Return whether the chosen device can run this row."""
    is_potential = row.trainer in ("mace", "nequip", "metatrain", "fairchem")
    if CHOSEN == "second":
        return not (row.split or is_potential or "overflow" in row.stand_ins)
    # fairchem's launcher gives each rank a GPU of its own.
    return CHOSEN != "cuda" or row.trainer != "fairchem" or row.ranks <= torch.cuda.device_count()


def choose_gpu():
    """Return this rank's GPU. If there are too few, all ranks share the first.

    NCCL refuses two ranks of one machine on one GPU. So each rank then poses as a machine of its
    own, and they talk over loopback.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > torch.cuda.device_count():
        rank = os.environ["RANK"]
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=rank, NCCL_HOSTID=rank)
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def lightning_devices(job):
    """Return the options that tell Lightning's Trainer where the job's ranks are."""
    on_each_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    machines = job.ranks // on_each_machine
    return {"accelerator": device.type, "devices": on_each_machine, "num_nodes": machines}


@contextlib.contextmanager
def set_up(job):
    """Choose this process's device, and put the row's stand-ins in place."""
    global device
    if job.is_stock:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif CHOSEN == "cuda":
        if job.ranks == 1:  # or the Trainer would take all GPUs
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[0]
        device = choose_gpu()
        torch.backends.cudnn.allow_tf32 = False
    elif CHOSEN == "second" or job.row.on_second_device:
        import second_device

        device = second_device.install()
    with contextlib.ExitStack() as stack:
        for name in () if job.is_stock else job.row.stand_ins:
            stack.enter_context(globals()[name](job))
        yield


def start_group(job):
    if job.ranks == 1 or torch.distributed.is_initialized():
        return
    if device.type == "second":
        sys.modules["second_device"].start_group()
    else:
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")


def moved(batch):
    return {name: part.to(device) for name, part in batch.items()}


def accelerate_uses_cpu(job):
    """Return Accelerate's `cpu`. Where a row needs a GPU and has none, it is told that it has."""
    if device.type == "cuda":
        return False
    if job.is_stock or (device.type == "cpu" and not job.row.split):
        return True
    from accelerate import DistributedType, PartialState

    start_group(job)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # so that DDP gets no device_ids
    if job.ranks > 1:
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
        PartialState.wait_for_everyone = lambda _: torch.distributed.all_reduce(
            torch.zeros(1, device=device)
        )
    return False


def lightning_options(job):
    """Return the options that put Lightning's Trainer on the device."""
    if device.type != "second":
        return lightning_devices(job)
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

    class Second(CPUAccelerator):
        def setup_device(self, _):
            start_group(job)

        @staticmethod
        def get_parallel_devices(count):
            return [device] * count

    class WithoutStreams(DDPStrategy):
        def determine_ddp_device_ids(self):
            return None

        def barrier(self, *_, **__):
            torch.distributed.all_reduce(torch.zeros(1, device=device))

    strategy = WithoutStreams() if job.ranks > 1 else SingleDeviceStrategy(device)
    return {"accelerator": Second(), "devices": job.ranks, "strategy": strategy}


# The stand-ins.


def flash_attention(job):
    import flash_kernels

    return flash_kernels.installed()


@contextlib.contextmanager
def moved_inputs(job):
    """DDP rebuilds its inputs to move them, as it does on a GPU, where it has `device_ids`."""
    kind = torch.nn.parallel.DistributedDataParallel
    stock = kind.forward

    def forward(model, *arguments, **options):
        moved_parts = torch.distributed.utils._to_kwargs(arguments, options, device, False)
        return stock(model, *moved_parts[0][0], **moved_parts[1][0])

    kind.forward = forward
    yield


@contextlib.contextmanager
def overflow(job):
    """The second loss of the last rank overflows, so that a `GradScaler` skips that step."""

    class Overflowing(torch.amp.GradScaler):
        losses = 2 if job.resumes else 0  # a restart comes after the overflow

        def scale(self, loss):
            self.losses += 1
            is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
            return super().scale(loss * torch.inf if self.losses == 2 and is_last else loss)

    scalers.append(Overflowing(device.type, init_scale=4.0))
    yield
    assert scalers[0].get_scale() == 2, "no step was skipped, or several were"
