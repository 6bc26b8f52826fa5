"""Predict with a planned Trainer and with a stock one."""

import heads
import torch
import transformers

from evenbatch.integrations.transformers import EvenBatchTrainer

HEADS = ["causal", "masked", "t5", "token classes", "bert classes", "regression"]
LENGTHS = [3 + 7 * n % 19 for n in range(13)]
CAP = 30


def accuracy(results):
    logits = (
        results.predictions[0] if isinstance(results.predictions, tuple) else results.predictions
    )
    real = results.label_ids != -100
    return {"accuracy": (logits.argmax(-1) == results.label_ids)[real].mean()}


def predicted(head, folder, planned, **given):
    """The output of `predict`, and the most tokens in a batch of more than two samples."""
    torch.manual_seed(0)
    make_model, make_sample, _ = heads.HEADS[head]
    model, samples, tokens = make_model(), [make_sample(n) for n in LENGTHS], [0]
    model.config.use_cache = False

    def collate(some):
        batch = heads.collate(some)
        tokens.append(batch["input_ids"].numel() * (len(some) > 2))
        return batch

    arguments = heads.arguments(folder, per_device_eval_batch_size=len(samples))
    if planned:
        given = {"batching": {"max_total": CAP, "padded": True, "column": "input_ids"}} | given
    kind = EvenBatchTrainer if planned else transformers.Trainer
    trainer = kind(model, arguments, collate, compute_metrics=accuracy, **given)
    return trainer.predict(samples), max(tokens)
