"""Streams in Lightning, Accelerate and the Trainer, and from real streamed datasets."""

import copy
import itertools

import accelerate
import datasets.distributed
import heads
import lightning
import pytest
import real_streams
import streams
import torch
from streams import numbers, size
from torch.utils.data import DataLoader

from evenbatch import Calibration, PlanError, Stream, WeightedLoader
from evenbatch.integrations.accelerate import prepare
from evenbatch.integrations.transformers import EvenBatchTrainer

pytestmark = pytest.mark.frameworks
ITEMS, OPTIONS = streams.samples(40), {"measure": size, "max_total": 99, "buffer": 12}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "loop"), [("parquet", "plain"), ("tar", "lightning")])
def test_a_kill_and_a_restart_on_two_ranks(kind, loop, tmp_path):
    real_streams.check_kill_and_restart(kind, loop, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "loop"), [("parquet", "trainer"), ("tar", "lightning")])
def test_shards_go_on_with_one_rank_and_with_three(kind, loop, tmp_path):
    real_streams.check_restarts_on_other_ranks(kind, loop, tmp_path)


def rows():
    given = [{"number": n, "size": length} for n, length in streams.samples(300)]
    return datasets.Dataset.from_list(given).to_iterable_dataset(6)


@pytest.mark.parametrize("shuffles", [False, True])
def test_hugging_faces_state_is_used_only_where_it_is_exact(shuffles, caplog):
    def fresh():
        source = rows().shuffle(0, buffer_size=30) if shuffles else rows()
        stream = Stream(source, measure=lambda row: row["size"], max_total=99, buffer=20)
        stream.set_epoch(1)
        return stream

    first, second = fresh(), fresh()
    batches = iter(first)
    some = list(itertools.islice(batches, 20))
    second.load_state_dict(first.state_dict())
    assert list(second) == (rest := list(batches))
    assert ("shuffle buffer" in caplog.text) == shuffles
    second.set_epoch(1)
    assert list(second) == some + rest


def test_a_source_that_is_split_by_rank_is_not_split_again():
    part = datasets.distributed.split_dataset_by_node(rows(), 0, 2)
    with pytest.raises(PlanError, match="Pass sharded=True"):
        Stream(part, measure=len, max_total=9, sharded=False, num_replicas=2, rank=0)


class Module(lightning.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        self.weight, self.seen, self.estimates = torch.nn.Parameter(torch.ones(1)), [], estimates

    def train_dataloader(self):
        return WeightedLoader(DataLoader(Stream(ITEMS, **OPTIONS), None, collate_fn=numbers))

    def val_dataloader(self):
        return [[0]]

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, pair, _):
        self.seen.append((self.current_epoch, pair[1].epoch, pair[0]))
        return self.weight.sum()

    def validation_step(self, *_):
        pass


def fit(module, checkpoint=None, **saving):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(filename="{step}", save_top_k=-1, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"callbacks": [saver]} if saving else {"enable_checkpointing": False}
    lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(module, ckpt_path=checkpoint)
    return module.seen


@pytest.mark.parametrize(
    "when",
    [
        {"every_n_train_steps": 1},
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},
    ],
)
def test_lightning_goes_on_from_every_checkpoint(when, tmp_path):
    whole = fit(Module(), dirpath=tmp_path, **when)
    assert all(theirs == ours for theirs, ours, _ in whole)
    assert sorted(n for *_, batch in whole for n in batch) == sorted(3 * numbers(ITEMS))
    checkpoints = list(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) >= 3
    for path in checkpoints:
        rest = whole[int(path.stem.removeprefix("step=")) :]
        assert fit(Module(), path) == rest, path.name
        try:  # this makes Lightning read before it has loaded the checkpoint
            assert fit(Module(estimates=True), path) == rest, path.name
        except PlanError as error:
            assert "max_steps" in str(error)


def test_accelerate_stores_the_position(tmp_path):
    def prepared():
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, prepare(
            accelerator, DataLoader(Stream(ITEMS, **OPTIONS), None, collate_fn=numbers)
        )

    (first, loader), (second, again) = prepared(), prepared()
    batches = iter(loader)
    next(batches)
    first.save_state(tmp_path)
    second.load_state(tmp_path)
    assert list(again) == list(batches) != []


@pytest.mark.parametrize("head", ["causal", "t5", "bert classes"])
def test_the_trainers_gradient_is_that_of_one_batch(head, tmp_path):
    torch.manual_seed(0)
    make_model, make_sample, _ = heads.HEADS[head]
    model, samples = make_model().double(), [*map(make_sample, heads.LENGTHS["accumulation"])]
    expected = heads.whole_gradient(copy.deepcopy(model), samples, {}, True)
    before = heads.flat(model.parameters())

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples)

    arguments = heads.arguments(tmp_path, gradient_accumulation_steps=4)
    batching = {"max_total": 36, "padded": True}
    EvenBatchTrainer(model, arguments, heads.collate, Samples(), batching=batching).train()
    torch.testing.assert_close(
        before - heads.flat(model.parameters()), expected, atol=1e-6, rtol=1e-5
    )


@pytest.mark.parametrize("limit", ["max_total", "calibration"])
def test_the_trainer_takes_shards_under_a_count_with_workers(limit, tmp_path):
    torch.manual_seed(0)
    make_model, make_sample, _ = heads.HEADS["t5"]
    model, samples = make_model().double(), [*map(make_sample, heads.LENGTHS["accumulation"])]
    expected = heads.whole_gradient(copy.deepcopy(model), samples, {}, True)
    before, rows = heads.flat(model.parameters()), []
    model.register_forward_pre_hook(
        lambda _, __, batch: rows.append(batch["input_ids"].numel()), with_kwargs=True
    )
    fit = {"batch": 0.0, "samples": 0.0, "size": 10.0, "size^2": 0.0}
    limits = {"max_total": 24, "calibration": Calibration(("size",), True, fit, fit, 240, 0, 240)}
    batching = {"shards": range(3), "global_batch_size": 9, "padded": True, limit: limits[limit]}
    arguments = heads.arguments(tmp_path, dataloader_num_workers=1)
    EvenBatchTrainer(
        model, arguments, heads.collate, lambda n: samples[n::3], batching=batching
    ).train()
    torch.testing.assert_close(
        before - heads.flat(model.parameters()), expected, atol=1e-6, rtol=1e-5
    )
    assert max(rows) == 24
