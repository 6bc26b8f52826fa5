"""A run of algorithm 1 goes on with its own batches in each framework, whatever the default is."""

import itertools

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import LambdaCallback
from oracle import heavy_tailed
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from evenbatch import Chunks, DistributedBatchSampler, Plan, WeightedLoader
from evenbatch.integrations.accelerate import prepare
from evenbatch.integrations.lightning import ElasticResume
from evenbatch.integrations.transformers import EvenBatchTrainer

pytestmark = pytest.mark.frameworks

SIZES, STOP = heavy_tailed(300, top=60), 7


@pytest.fixture(scope="module")
def options():
    """Under which the first algorithm has the longer epochs, which a framework could cut short."""
    for cap in range(100, 400, 7):
        found = {"max_total": cap, "chunks": Chunks(4), "seed": 0}
        if Plan(SIZES, algorithm=1, **found).num_steps > Plan(SIZES, **found).num_steps:
            return found
    pytest.fail("the algorithms have epochs of the same length under every cap")


def two_epochs(options):
    plan = Plan(SIZES, algorithm=1, **options)
    return [batch.tolist() for epoch in (0, 1) for batch in plan.batches(epoch)]


def new_loader(**options):
    return DataLoader(range(300), batch_sampler=DistributedBatchSampler(SIZES, **options))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, weighted):
        self.seen.append(weighted[0].tolist())
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_lightning(options, tmp_path):
    def fit(callbacks, resume=None, **named):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=callbacks, **quiet)
        trainer.fit(Module(), WeightedLoader(new_loader(**options, **named)), ckpt_path=resume)
        return trainer.lightning_module.seen

    path, whole = tmp_path / "a.ckpt", two_epochs(options)
    saving = LambdaCallback(
        on_train_batch_end=lambda t, *_: t.global_step == STOP and t.save_checkpoint(path)
    )
    assert fit([saving], algorithm=1) == whole
    assert fit([], path) == whole[STOP:]
    newer = whole[:STOP] + fit([ElasticResume()], path, algorithm=2)
    assert sorted(itertools.chain(*newer)) == sorted(2 * [*range(300)])


def test_accelerate(options, tmp_path):
    def make(**named):
        accelerator = Accelerator(cpu=True)
        return accelerator, prepare(accelerator, new_loader(**options, **named))

    accelerator, loader = make(algorithm=1)
    seen = [info.indices for _, info in itertools.islice(loader, STOP)]
    accelerator.save_state(tmp_path)
    accelerator, loader = make()
    accelerator.load_state(tmp_path)
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        seen += [batch.tolist() for batch, _ in loader]
    assert seen == two_epochs(options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, index):
        if self.training and torch.is_grad_enabled():
            self.seen.append(index.tolist())
        return {"loss": (self.weight * index).mean()}


def test_the_trainer(options, tmp_path):
    def train(resume=None, **named):
        arguments = TrainingArguments(
            str(tmp_path),
            use_cpu=True,
            num_train_epochs=2,
            save_steps=STOP,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"index": index} for index in range(300)]
        batching = {"sizes": SIZES, "padded": False, **options, **named}
        trainer = EvenBatchTrainer(
            Model(), arguments, train_dataset=data, batching=batching, loss_unit="samples"
        )
        trainer.train(resume)
        return trainer.model.seen

    whole, checkpoint = two_epochs(options), str(tmp_path / f"checkpoint-{STOP}")
    assert train(algorithm=1) == whole
    assert train(checkpoint) == whole[STOP:]
    if hasattr(Trainer, "_run_epoch"):
        newer = whole[:STOP] + train(checkpoint, algorithm=2)
        assert sorted(itertools.chain(*newer)) == sorted(2 * [*range(300)])
