import gc
import json
import logging
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from oracle import heavy_tailed
from torch.utils.data import BatchSampler, DataLoader, Sampler

import evenbatch
from evenbatch import DistributedBatchSampler, PlanError

SIZES = heavy_tailed(200, top=90)


def make(**options):
    return DistributedBatchSampler(SIZES, **{"max_total": 200, **options})


def epoch_of(sampler, epoch):
    return [batch.tolist() for batch in sampler.plan.batches(epoch, sampler.rank)]


def test_what_frameworks_look_for():
    sampler = make()
    assert isinstance(sampler, Sampler) and not isinstance(sampler, BatchSampler)
    assert not hasattr(sampler, "batch_size")
    sampler.sampler.set_epoch(4)
    assert list(pickle.loads(pickle.dumps(sampler))) == epoch_of(sampler, 4)
    assert {type(index) for batch in sampler for index in batch} == {int}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_loader_starts_at_the_step_once(workers):
    sampler = make(accumulation_steps=2)
    loader = DataLoader(range(200), batch_sampler=sampler, collate_fn=list, **workers)
    sampler.set_epoch(2, start_step=3)
    iter(sampler)
    sampler.set_epoch(2)
    assert len(loader) == len(epoch_of(sampler, 2)) == len(sampler.loss_weights()) + 6
    assert list(loader) == epoch_of(sampler, 2)[6:]
    assert list(loader) == epoch_of(sampler, 2)
    sampler.set_epoch(3)
    assert list(loader) == epoch_of(sampler, 3)


def test_the_epoch_is_read_at_the_first_batch():
    sampler = make()
    iterator = iter(sampler)
    sampler.set_epoch(1)
    assert list(iterator) == epoch_of(sampler, 1)


def test_a_loaded_position_survives_its_own_epoch_being_set():
    saved, sampler = make(), make()
    saved.set_epoch(2)
    iterator = iter(saved)
    next(iterator), next(iterator)
    sampler.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    sampler.set_epoch(2)
    assert list(sampler) == list(iterator)
    iter(sampler)
    assert sampler.state_dict() == sampler.state_dict(steps_done=0)


@pytest.mark.parametrize("epoch", [2, 3])
def test_a_finished_state_does_not_undo_a_later_epoch(epoch):
    saved, sampler = make(), make()
    saved.set_epoch(2)
    list(saved)
    sampler.set_epoch(epoch)
    sampler.load_state_dict(saved.state_dict())
    assert list(sampler) == ([] if epoch == 2 else epoch_of(sampler, 3))


@pytest.mark.parametrize("name", ["state_v1.json", "state_v2.json"])
def test_a_golden_state_loads(name):
    state = json.loads((Path(__file__).parent / "golden" / name).read_text())
    sampler = DistributedBatchSampler(range(1, 30), max_total=40, num_replicas=2, rank=1)
    sampler.load_state_dict(state)
    assert list(sampler) == epoch_of(sampler, 3)[2:]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"WORLD_SIZE": "4", "RANK": "3"}, (4, 3)),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}, (2, 1)),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5"}, (8, 5)),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, (1, 0)),  # a batch script, without srun
    ],
)
def test_ranks_are_read_from_the_launcher_at_first_use(monkeypatch, variables, expected):
    sampler = make()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (sampler.num_replicas, sampler.rank) == expected
    assert list(sampler) == list(make(num_replicas=expected[0], rank=expected[1]))


def test_a_rank_is_never_guessed(monkeypatch):
    with pytest.raises(PlanError, match="Pass rank"):
        list(make(num_replicas=2))
    with pytest.raises(PlanError, match="rank=2 needs num_replicas above"):
        make(num_replicas=2, rank=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(PlanError, match="init_process_group"):
        list(make())
    assert make(num_replicas=1).rank == 0


def test_rank_0_logs_one_line(caplog):
    caplog.set_level(logging.INFO, "evenbatch")
    for rank in range(2):
        options = {"max_total": 10, "oversize": "skip", "num_replicas": 2, "rank": rank}
        sampler = DistributedBatchSampler([20, 5, 5, 10], **options)
        list(sampler), len(sampler)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert record.message == (
        f"evenbatch {evenbatch.__version__}, algorithm 2: "
        "1 step an epoch for num_replicas=2, fill 1.000, balance 1.000, "
        "1 of 4 samples left out (25%)"
    )


def test_a_million_samples_are_held_in_flat_arrays():
    sizes = np.ones(1_000_000, np.uint8)
    next(iter(DistributedBatchSampler(sizes, max_total=10)))  # loads the kernels
    gc.collect()
    tracemalloc.start()
    sampler = DistributedBatchSampler(sizes, max_total=10)
    loader = DataLoader(range(len(sizes)), batch_sampler=sampler, num_workers=8)
    assert len(next(iter(loader))) == 10
    objects = sum(entry.count for entry in tracemalloc.take_snapshot().statistics("filename"))
    tracemalloc.stop()
    assert objects < 20_000


class WithOwnStart(DistributedBatchSampler):
    """A user's subclass, with an attribute whose name evenbatch 0.1 used too."""


def test_a_pickle_keeps_every_attribute_of_a_subclass():
    sampler = WithOwnStart(SIZES, max_total=200)
    sampler._start = 7
    assert pickle.loads(pickle.dumps(sampler))._start == 7
