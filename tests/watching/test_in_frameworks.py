"""Loaders that are not ours, watched inside the Trainer and Lightning."""

import re

import launch
import numpy as np
import pytest
import tiny_models
import torch
import transformers

from evenbatch import LearntCost
from evenbatch.integrations.transformers import EvenBatchTrainer, watch
from evenbatch.watching._clock import Clock

pytestmark = pytest.mark.frameworks


def padded(samples):
    width = max(len(sample["input_ids"]) for sample in samples)
    ids = torch.tensor([s["input_ids"] + [0] * (width - len(s["input_ids"])) for s in samples])
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def test_the_stock_trainer_is_unchanged_and_its_advice_works(tmp_path, monkeypatch, caplog):
    seconds, lengths = [0.0], np.random.default_rng(0).lognormal(2, 0.7, 96).clip(2, 40).astype(int)
    monkeypatch.setattr(Clock, "mark", staticmethod(lambda: seconds[0]))

    def spend(_, arguments):
        seconds[0] += 0.001 + arguments[0].numel() / 1000

    def trained(kind=transformers.Trainer, before=lambda _: None, **options):
        torch.manual_seed(0)
        model = tiny_models.causal("llama")
        model.get_input_embeddings().register_forward_pre_hook(spend)
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        settings |= {"num_train_epochs": 1, "use_cpu": True, "report_to": [], "save_strategy": "no"}
        arguments = transformers.TrainingArguments(str(tmp_path), **settings)
        dataset = [{"input_ids": [1 + n % 9] * length} for n, length in enumerate(lengths)]
        before(trainer := kind(model, arguments, padded, dataset, **options))
        trainer.train()
        return model.state_dict()

    torch.testing.assert_close(trained(before=watch), trained(), rtol=0, atol=0)
    cost = LearntCost.load(tmp_path / "evenbatch-cost.json")
    assert cost([10]) == pytest.approx([0.01]) and "other batches would be" in caplog.text
    batching = eval(re.search("batching=(.*)", caplog.text)[1])
    assert batching == {
        "batch_size": 4,
        "padded": True,
        "cost": str(tmp_path / "evenbatch-cost.json"),
    }

    caplog.clear()
    trained(EvenBatchTrainer, batching=batching | {"sizes": lengths}, watch=True)
    assert "There is little to win on one rank" in caplog.text
    assert (tmp_path / "evenbatch-cost-2.json").exists()  # the first is in use, and is kept


IN_LIGHTNING = """
import lightning, torch, evenbatch
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def train_dataloader(self):
        return evenbatch.Watch(self, torch.utils.data.DataLoader(torch.ones(8, 1)))
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
quiet = {"logger": False, "enable_checkpointing": False}
lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, **quiet).fit(Module())
"""


@pytest.mark.slow
def test_a_watch_does_not_hide_a_loader_that_lightning_would_share_out(tmp_path):
    (script := tmp_path / "train.py").write_text(IN_LIGHTNING)
    done = launch.torchrun(script, check=False)
    assert done.returncode and "every rank would train on all data" in done.stderr
