"""Real gloo ranks with real DataLoader workers."""

import launch
import pytest
import torch
import torch.distributed as dist
from ranks import ddp

from evenbatch import DistributedBatchSampler

pytestmark = pytest.mark.xdist_group("ddp")


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    launch.torchrun("tests/ranks/ddp.py", folder)
    return launch.by_rank(folder)


@pytest.mark.parametrize("mode", ddp.MODES)
def test_each_sample_once_and_the_gradient_of_one_process(records, mode):
    orders = []
    for ours, theirs in zip(records[0][mode], records[1][mode], strict=True):
        orders.append([])
        for one, other in zip(ours, theirs, strict=True):
            model, step = ddp.new_model(), one["seen"] + other["seen"]
            ddp.mean_loss(model, torch.tensor(step)).backward()
            assert one["gradient"] == pytest.approx(model.weight.grad.item(), rel=1e-12)
            orders[-1] += step
        assert sorted(orders[-1]) == list(range(61))
    assert orders[0] != orders[1]


def test_ranks_come_from_the_launcher_without_a_collective(records):
    (first,), (second,) = (record["from launcher"] for record in records)
    assert sorted(first + second) == [0, 1, 2, 3]
    assert records[0]["len"] == 1


def test_a_process_group_decides_the_ranks(records):
    assert len(records[0]["own group"]) == 2
    assert records[0]["own group"] == records[1]["own group"]


def join_late(rank, sampler, store, results):
    assert len(sampler) == 2
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    results.put(list(sampler))
    dist.barrier()
    dist.destroy_process_group()


def test_a_group_that_starts_after_first_use_is_noticed(tmp_path):
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    arguments = DistributedBatchSampler([5] * 4, max_total=10), tmp_path / "store", results
    torch.multiprocessing.start_processes(join_late, arguments, nprocs=2, start_method="fork")
    (first,), (second,) = results.get(), results.get()
    assert sorted(first + second) == [0, 1, 2, 3]


def test_model_parallel_ranks_predictions_and_the_check(tmp_path):
    launch.torchrun("tests/ranks/mesh.py", tmp_path, ranks=4)
    records = launch.by_rank(tmp_path)
    batches = [record["batches"] for record in records]
    assert (batches[0], batches[2]) == (batches[1], batches[3])
    assert sorted(i for batch in batches[0] + batches[2] for i in batch) == list(range(21))
    for record in records:
        assert record["predictions"] == [i**2 for i in range(21)]
        assert "seed is 0 on rank 0, 1 on rank 1" in record["seed"]
        assert "on ranks 0, 1, 3" in record["stale"] and "stale index" in record["stale"]
        assert "Nobody takes the batches of ranks 1, 2, 3" in record["rank"]
