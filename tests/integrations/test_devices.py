"""What changes on a device that is not the CPU. The contract's rows train on one."""

import copy
import pickle
import sys
from unittest import mock

import launch
import pytest
import torch
from accelerate.utils import send_to_device
from contract.adapters import text
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
from torch.distributed.utils import _to_kwargs
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import evenbatch
from evenbatch import DistributedBatchSampler, PlanError, Stream, WeightedLoader
from evenbatch.integrations._deepspeed import check_deepspeed
from evenbatch.loader import source_of

META = torch.device("meta")
SAMPLES = [torch.ones(3 + 7 * n % 20) for n in range(40)]
OPTIONS = {"measure": len, "max_total": 64, "padded": True, "shapes": [16, 32]}


def loader_of(source, **options):
    if source == "stream":
        return DataLoader(Stream(SAMPLES, **OPTIONS), None, collate_fn=torch.cat, **options)
    sampler = DistributedBatchSampler(SAMPLES, **OPTIONS)
    return DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=torch.cat, **options)


def pinned(pair):
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone()):
        return pin_memory(pair)


REBUILDERS = {
    "DDP": lambda pair: _to_kwargs((pair,), None, META, False)[0][0][0],
    "Accelerate": lambda pair: send_to_device(pair, META),
    "Lightning": lambda pair: move_data_to_device(pair, META),
    "64-true": DoublePrecision().convert_input,
    "bf16-true": HalfPrecision().convert_input,
    "FSDP2": lambda pair: tree_map(lambda leaf: leaf, pair),
    "pinning": pinned,
    "copying": copy.deepcopy,
    "pickling": lambda pair: pickle.loads(pickle.dumps(pair)),
}


@pytest.mark.parametrize("source", ["plan", "stream"])
@pytest.mark.parametrize("rebuilder", REBUILDERS)
def test_a_batchs_info_survives_moving_casting_and_pinning(rebuilder, source):
    pair = next(iter(WeightedLoader(loader_of(source))))
    (_, info), (_, rebuilt) = pair, REBUILDERS[rebuilder](pair)
    assert rebuilt.sizes == {"size": [len(SAMPLES[i]) for i in info.indices]}
    assert rebuilt.shape == info.shape != None  # noqa: E711
    indices, weights, filler, epoch, step, ends_step = rebuilt
    assert (indices, weights, filler, epoch, step, ends_step) == tuple(info)
    assert type(rebuilt.step) is int


@pytest.mark.parametrize("source", ["plan", "stream"])
def test_rays_wrapper_moves_the_batches(source):
    from ray.train.torch.train_loop_utils import _WrappedDataLoader

    wrapper = _WrappedDataLoader(loader_of(source), torch.device("cpu"), auto_transfer=False)
    wrapper.device = META
    assert {batch.device for batch, _ in WeightedLoader(wrapper)} == {META}


@pytest.mark.parametrize("source", ["plan", "stream"])
def test_loading_starts_no_gpu(source, monkeypatch):
    """Neither here nor in a worker. On another rank, that would be the first GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", mock.Mock(side_effect=AssertionError))
    with pytest.raises(AssertionError):
        torch.cuda.current_device()
    predictions = evenbatch.Predictions()
    for _, info in WeightedLoader(loader_of(source, num_workers=1)):
        predictions.add(info, info.indices)
    assert predictions.gather() == [*range(len(SAMPLES))]


def test_a_scan_of_a_dataset_that_uses_a_gpu_says_to_use_one_process():
    def measure(_):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with ...")

    with pytest.raises(PlanError, match="workers=1"):
        evenbatch.sizes_of(SAMPLES, measure, workers=2)


def test_calibration_names_a_device_that_has_no_meter():
    with pytest.raises(PlanError, match=r"no count of peak memory on meta.*max_total"):
        model = torch.nn.Linear(1, 1, device=META)
        evenbatch.calibrate(print, SAMPLES, torch.cat, "1GB", state=model, sizes=[3] * 40)


def test_an_old_deepspeed_is_refused_where_it_loses_batches(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", mock.Mock(__version__="0.18.9"))
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}

    def check(**options):
        stream = Stream([], measure=len, max_total=9, **options)
        check_deepspeed({"zero_optimization": zero}, source_of(WeightedLoader(stream)).options)

    with pytest.raises(PlanError, match=r"deepspeed>=0\.19"):
        check(global_batch_size=4)
    with pytest.warns(UserWarning, match="not tested with DeepSpeed 0.18.9"):
        check()


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    launch.torchrun("tests/ranks/stalls.py", folder := tmp_path_factory.mktemp("stalls"))
    return launch.by_rank(folder)


# What a step may add to the stock trainer's counts. docs/devices.md gives the reason for each.
LISTED = {"encoder, cap": {"collectives": 1}}
LISTED |= {f"{name}, parts": {"exchanges": 1} for name in ("trainer", "accelerate", "lightning")}


@pytest.mark.slow
@pytest.mark.xdist_group("stalls")
def test_a_step_reads_and_communicates_no_more_than_the_stock_trainers(counted):
    for record in counted:
        assert record["trainer, stock"]["reads"] and record["trainer, stock"]["collectives"]
        for name in record.keys() - {"largest"}:
            stock = record[f"{name.partition(',')[0]}, stock"]
            more = {kind: n - stock[kind] for kind, n in record[name].items() if n > stock[kind]}
            assert more == LISTED.get(name, {}), name


@pytest.mark.slow
@pytest.mark.xdist_group("stalls")
def test_device_memory_does_not_grow_with_the_set_that_is_predicted(counted):
    for record in counted:
        on_device, of_all_predictions = record["largest"]
        logits_of_a_full_batch = text.CAP * text.VOCABULARY * torch.float32.itemsize
        assert 0 < on_device <= logits_of_a_full_batch < of_all_predictions / 10
