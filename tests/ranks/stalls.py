"""One of two ranks on the second device. It counts what a step reads back, and its collectives."""

import itertools
import json
import sys
from pathlib import Path

import accelerate
import datasets
import lightning
import own_losses
import second_device
import torch
import torch.distributed as dist
import transformers
from contract import hardware
from contract.adapters import families, text
from contract.row import Job, Row
from torch.utils.data import DataLoader

import evenbatch
from evenbatch.integrations.accelerate import prepare
from evenbatch.integrations.transformers import EvenBatchTrainer
from evenbatch.support._gathering import Channel

FOLDER = Path(sys.argv[1])
JOB = Job(Row("any", "stalls", on_second_device=True), FOLDER, ranks=2)
STEPS, ACCUMULATION = 4, 2
LIMITS = {"max_total": text.CAP, "padded": True}
WAYS = {
    "cap": LIMITS,
    "count": LIMITS | {"global_batch_size": 8},
    "stream": LIMITS | {"sharded": False},
    "parts": LIMITS | {"sharded": True, "lookahead": 1},
}
exchanges = []  # through the store
stock_exchange, stock_call = Channel.exchange, torch.nn.Module.__call__


def counted_exchange(*arguments):
    exchanges.append(None)
    return stock_exchange(*arguments)


def call_uncounted(module, *arguments, **options):
    """What a model reads depends on its batch's padding, and is no doing of the trainer's."""
    reads = second_device.counts.reads
    outputs = stock_call(module, *arguments, **options)
    if text.is_model(module):
        second_device.counts.reads = reads
    return outputs


class Tally(transformers.TrainerCallback):
    """Notes the counts at the end of each step."""

    def __init__(self):
        self.totals = []

    def on_step_end(self, *_, **__):
        counts = second_device.counts
        self.totals.append((counts.reads, counts.collectives, len(exchanges)))

    def of_last_step(self):
        """DDP rebuilds its buckets in the first steps."""
        before, after = self.totals[STEPS - 2 : STEPS]
        names = "reads", "collectives", "exchanges"
        return {name: b - a for name, a, b in zip(names, before, after, strict=True)}


def samples(model="llama", way=None):
    first = dist.get_rank() if way == "parts" else 0  # equal parts would be refused
    ids = itertools.islice(itertools.cycle(range(24)), first, first + 96)
    return [families.sample_for(model, i) for i in ids]


def loader_for(way):
    if way is None:
        return DataLoader(samples(), batch_size=2, collate_fn=text.collate)
    options = WAYS[way] | {"measure": text.measure, "max_total": {"input_ids": text.CAP}}
    options["accumulation_steps"] = ACCUMULATION
    if "sharded" in options:
        stream = evenbatch.Stream(samples(way=way), **options)
        return DataLoader(stream, batch_size=None, collate_fn=text.collate)
    sampler = evenbatch.DistributedBatchSampler(samples(), workers=1, **options)
    return DataLoader(samples(), batch_sampler=sampler, collate_fn=text.collate)


def loss_of(model, item):
    if isinstance(item, dict):
        return text.mean_loss(model, item)
    return item[1].weights["labels"] * text.mean_loss(model, item[0])


def in_trainer(way, tally, model="llama", loss=None):
    arguments = transformers.TrainingArguments(
        FOLDER,
        **{"max_steps": STEPS, "optim": "sgd", "per_device_train_batch_size": 2},
        **{"gradient_accumulation_steps": 1 if way == "count" else ACCUMULATION},
        **{"report_to": [], "disable_tqdm": True, "save_strategy": "no"},
        **{"dataloader_pin_memory": False, "ddp_find_unused_parameters": False},
    )
    data = datasets.Dataset.from_list(samples(model, way))
    data = data.to_iterable_dataset() if way and "sharded" in WAYS[way] else data
    kind, ours = (EvenBatchTrainer, {"batching": WAYS[way]}) if way else (transformers.Trainer, {})
    network = families.model_for(model)
    network.accepts_loss_kwargs = model == "llama"
    if loss:
        mixins, _ = loss.set_up(network, is_stock=not way)
        kind, ours = (
            type("Own", (*mixins, kind), {}),
            ours | ({"loss_unit": loss.unit} if way else {}),
        )
    kind(network, arguments, text.collate, data, callbacks=[tally], **ours).train()


def in_accelerate(way, tally):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=ACCUMULATION)
    loader = loader_for(way)
    loader = prepare(accelerator, loader, over="step") if way else accelerator.prepare(loader)
    model = accelerator.prepare(families.model_for("llama"))
    for item in itertools.islice(loader, STEPS * ACCUMULATION):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, item))
        if accelerator.sync_gradients:
            tally.on_step_end()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = families.model_for("llama")

    def training_step(self, item):
        return loss_of(self.model, item)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def in_lightning(way, tally):
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    options |= {"max_steps": STEPS, "accumulate_grad_batches": ACCUMULATION}
    options["callbacks"] = lightning.pytorch.callbacks.LambdaCallback(
        on_before_optimizer_step=tally.on_step_end
    )
    loader = evenbatch.WeightedLoader(loader_for(way), over="step") if way else loader_for(None)
    lightning.Trainer(**options, **hardware.lightning_options(JOB)).fit(Module(), loader)


def largest_tensor_in_prediction():
    """Return its bytes, and those of all the predictions."""
    arguments = transformers.TrainingArguments(
        FOLDER, eval_accumulation_steps=1, report_to=[], dataloader_pin_memory=False
    )
    trainer = EvenBatchTrainer(
        families.model_for("llama"), arguments, text.collate, batching=LIMITS
    )
    second_device.counts.largest = 0
    found = trainer.predict(datasets.Dataset.from_list(samples()))
    return second_device.counts.largest, found.predictions.nbytes


def counted(run, *arguments, **options):
    run(*arguments, tally := Tally(), **options)
    return tally.of_last_step()


Channel.exchange, torch.nn.Module.__call__ = counted_exchange, call_uncounted
with hardware.set_up(JOB):
    hardware.accelerate_uses_cpu(JOB)
    record = {
        f"{run.__name__[3:]}, {way or 'stock'}": counted(run, way)
        for run in (in_trainer, in_accelerate, in_lightning)
        for way in (None, *WAYS)
        if way != "count" or run is in_trainer
    }
    for way in (None, "cap"):
        record[f"encoder, {way or 'stock'}"] = counted(in_trainer, way, model="bert tags")
    for way in (None, "cap", "count"):
        loss = own_losses.LOSSES["two tokens ahead"]
        record[f"terms, {way or 'stock'}"] = counted(in_trainer, way, loss=loss)
    record["largest"] = largest_tensor_in_prediction()
(FOLDER / f"{dist.get_rank()}.json").write_text(json.dumps(record))
