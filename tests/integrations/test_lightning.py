"""Lightning in one process, under both of its names."""

import importlib

import launch
import numpy as np
import pytest
import torch
from oracle import heavy_tailed
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, PlanError, Predictions, WeightedLoader
from evenbatch.integrations.graphnet import LenMatchBatchSampler, RandomChunkSampler
from evenbatch.integrations.lightning import ElasticResume

pytestmark = pytest.mark.frameworks

SIZES = heavy_tailed(100, top=60) + 1
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
}


def parts(name="lightning.pytorch"):
    package = importlib.import_module(name)

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen, self.predictions = (
                torch.nn.Parameter(torch.ones(())),
                [],
                Predictions(),
            )

        def training_step(self, weighted):
            batch, info = weighted
            self.seen.append(batch.tolist())
            self.predictions.add(info, batch.repeat_interleave(torch.tensor(SIZES)[batch]))
            return self.weight.square()

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # this sets the loader up early
            return torch.optim.SGD(self.parameters(), 0.01)

    return package, Module()


def new_loader(**options):
    return WeightedLoader(
        DataLoader(range(100), batch_sampler=DistributedBatchSampler(SIZES, **options))
    )


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_a_subclass_of_elastic_resume_under_either_name(name, tmp_path):
    class Mine(ElasticResume):
        pass

    (package, first), (_, second), path = parts(name), parts(name), tmp_path / "a.ckpt"
    saving = package.callbacks.LambdaCallback(
        on_train_batch_end=lambda t, *_: t.global_step == 4 and t.save_checkpoint(path)
    )
    package.Trainer(max_epochs=1, callbacks=[saving], **QUIET).fit(first, new_loader(max_total=100))
    trainer = package.Trainer(max_epochs=1, callbacks=[Mine()], **QUIET)
    trainer.fit(second, new_loader(max_total=90), ckpt_path=path)
    assert sorted(i for batch in first.seen[:4] + second.seen for i in batch) == list(range(100))
    assert [len(output) for output in first.predictions.gather()] == SIZES.tolist()


def test_overfitting_one_batch_names_the_option():
    package, module = parts()
    with pytest.raises(PlanError, match="Pass shuffle=False"):
        package.Trainer(max_epochs=2, overfit_batches=1, **QUIET).fit(
            module, new_loader(max_total=100)
        )
    package, module = parts()
    trainer = package.Trainer(max_epochs=2, overfit_batches=1, **QUIET)
    trainer.fit(module, new_loader(max_total=100, shuffle=False))
    assert module.seen == [module.seen[0]] * 2


class Events(torch.utils.data.Dataset):
    chunk_sizes = [25] * 4

    def __init__(self, pulses=SIZES):
        self.pulses = pulses

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index

    def data_sizes(self, indices):
        return self.pulses[indices]


@pytest.mark.filterwarnings("error:This pass repeats")
@pytest.mark.parametrize("epoch", [0, 3])
def test_graphnets_two_passes_of_a_prediction_agree(epoch):
    inner = RandomChunkSampler(Events(), generator=torch.Generator().manual_seed(5))
    inner.set_epoch(epoch)
    loader = DataLoader(Events(), batch_sampler=LenMatchBatchSampler(inner, 8, loader_workers=4))
    package, module = parts()
    predicted = package.Trainer(**QUIET).predict(module, loader)
    assert torch.equal(torch.cat(predicted), torch.cat(list(loader)))


@pytest.mark.parametrize("batch_size", [2, 4])
def test_no_batch_holds_only_events_that_graphnet_drops(batch_size):
    pulses = np.where(np.arange(100) % 4, SIZES, 1)
    sampler = LenMatchBatchSampler(RandomChunkSampler(Events(pulses)), batch_size)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert sorted(i for batch in batches for i in batch) == list(range(100))
        assert min(pulses[batch].max() for batch in batches) > 1
        resumed = LenMatchBatchSampler(RandomChunkSampler(Events(pulses)), batch_size)
        resumed.load_state_dict(sampler.state_dict(5))
        assert list(resumed) == batches[5:]


def test_integrations_are_there_after_a_plain_import():
    launch.python(
        "-c",
        "import evenbatch as e; e.integrations.accelerate.prepare; e.integrations.metatrain",
    )


def test_graphnet_gives_the_longest_events_short_batches_under_algorithm_2():
    def padded(**options):
        batches = list(LenMatchBatchSampler(RandomChunkSampler(Events()), 8, **options))
        assert sorted(index for batch in batches for index in batch) == list(range(100))
        return sum(len(batch) * SIZES[batch].max() for batch in batches)

    assert padded() < 0.95 * padded(algorithm=1)


def test_a_loader_of_cut_steps_evaluates_batch_by_batch_after_it_has_trained():
    package, module = parts()
    module.test_step = lambda pair, *_: module.seen.append(pair[0].tolist())
    loader = new_loader(global_batch_size=25, max_total=100, shuffle=False)
    trainer = package.Trainer(max_epochs=1, **QUIET)
    trainer.fit(module, loader)
    trained, module.seen = module.seen, []
    trainer.test(module, loader)
    assert module.seen == trained and len(trained) > 4


def test_another_accumulation_than_the_weights_are_for_is_refused():
    def fit(over):
        package, module = parts()
        trainer = package.Trainer(max_epochs=1, accumulate_grad_batches=2, **QUIET)
        trainer.fit(module, WeightedLoader(new_loader(max_total=100).loader, over))
        return sorted(index for batch in module.seen for index in batch)

    with pytest.raises(PlanError, match=r"accumulation_steps=2, or .* over='epoch'"):
        fit("step")
    assert fit("epoch") == list(range(100))
