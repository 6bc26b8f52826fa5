"""One rank of a job that uses each framework as its own manual would suggest."""

import copy
import json
import sys
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import evenbatch
from evenbatch.integrations.transformers import EvenBatchTrainer

sys.path.append(str(Path(__file__).parents[2] / "examples" / "frameworks"))
import toy

folder, record = Path(sys.argv[1]), {}


def new_loader(cap=toy.CAP):
    sampler = evenbatch.DistributedBatchSampler(toy.Sequences(), max_total=cap)
    return DataLoader(toy.Sequences(), batch_sampler=sampler, collate_fn=toy.collate)


def complaint(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        except (evenbatch.PlanError, TypeError) as error:
            return str(error)
    return " ".join(str(warning.message) for warning in caught)


def arguments(name, **others):
    plain = {"use_cpu": True, "ddp_backend": "gloo", "remove_unused_columns": False}
    plain |= {"optim": "sgd", "max_grad_norm": 0, "report_to": [], "disable_tqdm": True}
    return TrainingArguments(str(folder / name), **plain, **others)


def own_trainer(prepared):
    class Own(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(new_loader()) if prepared else new_loader()

    return Own(toy.Model(), arguments("own", save_strategy="no"), train_dataset=toy.Sequences())


def language_model():
    """One step on a single text, which leaves the second rank a filler."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    alone, ids = copy.deepcopy(model), torch.tensor([1, 5, 2, 8])
    labels = torch.tensor([-100, 5, 2, 8])
    EvenBatchTrainer(
        model,
        arguments("lm", max_steps=1, learning_rate=1.0, save_strategy="no"),
        train_dataset=[{"input_ids": ids, "labels": labels}],
        batching={"max_total": 8, "sizes": [4]},
    ).train()
    alone(ids[None], labels=labels[None]).loss.backward()
    expected = alone.lm_head.weight - alone.lm_head.weight.grad
    return model.lm_head.weight.ravel().tolist(), expected.ravel().tolist()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.epochs = toy.Model(), [[], [], []]

    def training_step(self, batch):
        batch = batch if isinstance(batch, dict) else batch[0]
        self.epochs[self.current_epoch].append(batch["index"].tolist())
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(loader, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet, **options
    )
    trainer.fit(Module(), loader, ckpt_path=resume)
    return trainer


record["accelerate"] = complaint(lambda: list(Accelerator(cpu=True).prepare(new_loader())))
record["trainer, prepared"] = complaint(own_trainer(True).train)
record["trainer, unprepared"] = complaint(own_trainer(False).train)
record["language model"] = language_model()
record["lightning"] = complaint(lambda: fit(new_loader()))
record["lightning epochs"] = fit(
    new_loader(), use_distributed_sampler=False
).lightning_module.epochs
saving = LambdaCallback(
    on_train_batch_end=lambda t, *_: t.global_step == 2 and t.save_checkpoint(folder / "two.ckpt")
)
fit(evenbatch.WeightedLoader(new_loader()), max_steps=3, callbacks=[saving])
record["lightning, other cap"] = complaint(
    lambda: fit(evenbatch.WeightedLoader(new_loader(50)), folder / "two.ckpt")
)
(folder / f"{dist.get_rank()}.json").write_text(json.dumps(record))
