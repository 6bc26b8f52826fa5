"""The loaders that Accelerate and Ray prepare, in one process."""

from unittest import mock

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from oracle import heavy_tailed
from torch.utils.data import DataLoader, DistributedSampler

from evenbatch import DistributedBatchSampler, PlanError, Stream
from evenbatch.integrations.accelerate import prepare

pytestmark = pytest.mark.frameworks

SIZES = heavy_tailed(40, top=60) + 1


def planned(collate=torch.tensor, **options):
    sampler = DistributedBatchSampler(SIZES, max_total=100, **options)
    return DataLoader(range(40), batch_sampler=sampler, collate_fn=collate)


def cut(collate=torch.tensor):
    return planned(collate, global_batch_size=20)


def streamed(collate=torch.tensor):
    stream = Stream(range(40), measure=SIZES.__getitem__, buffer=12, max_total=100)
    return DataLoader(stream, batch_size=None, collate_fn=collate)


def infos_of(loader):
    return [(batch.tolist(), info) for batch, info in loader]


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("make", [planned, streamed])
def test_copies_block_as_the_accelerator_says(make, non_blocking):
    copies = set()

    class Batch:
        def __init__(self, _):
            pass

        def to(self, _, non_blocking=False):
            copies.add(non_blocking)
            return self

    config = DataLoaderConfiguration(non_blocking=non_blocking)
    list(prepare(Accelerator(cpu=True, dataloader_config=config), make(Batch)))
    assert copies == {non_blocking}


@pytest.mark.parametrize("make", [planned, streamed])
def test_random_states_are_shared_as_the_accelerator_says(make):
    with mock.patch("accelerate.utils.random.synchronize_rng_state") as share:
        list(prepare(Accelerator(cpu=True), make()))
        list(prepare(Accelerator(cpu=True, rng_types=["torch", "generator"]), make()))
    assert [call.args[0] for call in share.call_args_list] == ["torch"]


@pytest.mark.parametrize("make", [planned, cut, streamed])
def test_first_batches_are_skipped_unless_a_state_was_loaded(make, tmp_path):
    whole = infos_of(prepare(Accelerator(cpu=True), make()))
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, make())
    rest, seen = accelerator.skip_first_batches(loader, 3), []
    for batch, info in rest:
        seen.append((batch.tolist(), info))
        if len(seen) == 1:
            accelerator.save_state(tmp_path)
    assert seen == whole[3:]
    assert make is streamed or len(rest) == len(seen)
    loader.set_epoch(1)
    assert sorted(index for batch, _ in loader for index in batch) == list(range(40))

    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, make())
    made_before = accelerate.skip_first_batches(loader, 4)
    accelerator.load_state(tmp_path)
    for skip in (lambda: accelerator.skip_first_batches(loader, 4), lambda: list(made_before)):
        with pytest.raises(PlanError, match="Remove skip_first_batches"):
            skip()
    assert infos_of(accelerator.skip_first_batches(loader, 0)) == whole[4:]
    assert list(accelerator.skip_first_batches(DataLoader(range(3)), 2)) == [2]


def test_accelerate_refuses_another_accumulation_than_the_weights_are_for():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    with pytest.raises(PlanError, match="accumulation_steps=2"):
        for _ in prepare(accelerator, planned(), over="step"):
            accelerator.backward(torch.ones((), requires_grad=True))


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_ray_keeps_our_sampler(version):
    """Ray is told that it has two workers, and is not started."""
    from ray.train.torch import train_loop_utils as first
    from ray.train.v2.torch import train_loop_utils as second

    context = mock.Mock(get_world_size=lambda: 2, get_world_rank=lambda: 0)
    loader = planned(num_replicas=2, rank=0)
    whole_batches = DataLoader(range(40), sampler=loader.batch_sampler, batch_size=None)
    module = first._TorchAccelerator() if version == 1 else second
    with (
        mock.patch.object(first, "session", context),
        mock.patch("ray.train.get_context", lambda: context),
        mock.patch.object(second, "record_extra_usage_tag"),
        mock.patch.multiple("torch.distributed", get_world_size=lambda: 2, get_rank=lambda: 0),
    ):
        for ours in (loader, whole_batches):
            assert module.prepare_data_loader(ours, move_to_device=False) is ours
        other = module.prepare_data_loader(DataLoader(range(4)), move_to_device=False)
    assert isinstance(other.sampler, DistributedSampler)
