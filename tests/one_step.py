"""One step on 24 samples: cut under a cap by our trainer, and as one batch by the stock one."""

import heads
import torch
import transformers
from contract.adapters import families, text

from evenbatch.integrations.transformers import EvenBatchTrainer

TOLERANCE = 1e-4
BATCHING = {"global_batch_size": text.SAMPLES, "max_total": text.CAP, "column": "input_ids"}


def samples_for(model):
    return [families.sample_for(model, i) for i in text.TRAIN]


def trainer_for(folder, model, *mixins, is_stock=False, settings=None, samples=None, **options):
    """`model` is one, or a name for `families`. Our own options are left out for the stock one."""
    samples = samples_for(model) if samples is None else samples
    model = families.model_for(model) if isinstance(model, str) else model
    settings = {"label_names": ["labels"], **(settings or {})}
    options = {"batching": BATCHING, "data_collator": families.collate} | options
    if is_stock:
        ours = ("batching", "eval_batching", "loss_unit", "spot_check")
        options = {name: value for name, value in options.items() if name not in ours}
        counts = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 99)
        settings |= counts | {"gradient_accumulation_steps": 1}
    kind = type("Users", (*mixins, transformers.Trainer if is_stock else EvenBatchTrainer), {})
    arguments = heads.arguments(folder, **settings)
    return kind(model, arguments, train_dataset=samples, eval_dataset=samples, **options)


def update_of(trainer):
    before = heads.flat(trainer.model.parameters())
    trainer.train()
    return heads.flat(trainer.model.parameters()) - before


def error_of(make):
    """Return the relative error of our update. `make(is_stock)` gives each trainer."""
    ours, stock = (update_of(make(is_stock)) for is_stock in (False, True))
    assert stock.norm() > 0 and torch.isfinite(stock).all()
    return float((ours - stock).norm() / stock.norm())
