"""Token data in which each sample shows its id, and how the plain loops train a Llama on it."""

import functools
import os

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from contract import hardware
from contract.row import COUNT

SAMPLES, SHARDS, CAP, EPOCHS, RATE = 24, 6, 64, 2, 0.2
TRAIN, VALID = range(SAMPLES), range(SAMPLES, SAMPLES + 7)
# A sample's first token is its id plus FIRST_ID. Its other tokens are words.
FIRST_ID, FIRST_WORD, VOCABULARY = 8, 40, 64
IGNORED = -100


def words(count, seed):
    return np.random.RandomState(seed).randint(FIRST_WORD, VOCABULARY, count).tolist()


def length(i):
    return 4 + i * 8 % 21


def tokens(i):
    return [FIRST_ID + i, *words(length(i) - 1, i)]


def causal_sample(i):
    """The first third is a prompt, so labels are in proportion to neither samples nor tokens."""
    ids = tokens(i)
    prompt = 1 + len(ids) // 3 * (i % 2)
    return {"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]}


def collate(samples):
    batch = {}
    for name in samples[0]:
        parts = [torch.as_tensor(sample[name]) for sample in samples]
        fill = IGNORED if name == "labels" else 0
        batch[name] = pad_sequence(parts, True, fill) if parts[0].ndim == 1 else torch.stack(parts)
    if "input_ids" in batch:
        batch["attention_mask"] = (batch["input_ids"] != 0).long()
    return batch


def is_model(module):
    names = {kind.__name__ for kind in type(module).__mro__}
    return bool(names & {"PreTrainedModel", "PeftModel", "SentenceTransformer"})


def read(arguments, options):
    given = options
    if arguments:
        given = {"input_ids": arguments[0]} if torch.is_tensor(arguments[0]) else arguments[0]
    sized = {
        name: given[name]
        for name in ("input_ids", "labels", "input_values")
        if torch.is_tensor(given.get(name))
    }
    marked = sized.get("input_ids", sized.get("labels", torch.zeros(0))).cpu()
    ids = marked[(marked >= FIRST_ID) & (marked < FIRST_WORD)] - FIRST_ID
    return ids.tolist(), {name: tensor.numel() for name, tensor in sized.items()}


def caps(job):
    return {"input_ids": int(job.row.ours.get("max_total", CAP) * job.share)}


def own_rank():
    return int(os.environ.get("RANK", 0))


def measure(sample):
    labels = sum(label != IGNORED for label in sample["labels"][1:])
    return {"input_ids": len(sample["input_ids"]), "labels": labels}


def shard_of(samples, number):
    return [samples[i] for i in range(number, len(samples), SHARDS)]


def training_loader(job, accumulation=1, ranks=None, **options):
    """A DataLoader of our batches, or of the steps that are replayed."""
    samples = [causal_sample(i) for i in TRAIN]
    if job.is_stock:
        return DataLoader(samples, batch_sampler=job.steps, collate_fn=collate)
    import evenbatch

    ours = {"padded": True, "accumulation_steps": accumulation, **job.row.ours}
    ours |= {"max_total": caps(job), "measure": measure}
    ours |= ranks or {}
    if job.row.mode == "count":
        ours["global_batch_size"] = COUNT
    if job.row.source == "plan":
        sampler = evenbatch.DistributedBatchSampler(samples, workers=1, **ours)
        return DataLoader(samples, batch_sampler=sampler, collate_fn=collate, **options)
    if job.row.source == "shards":
        ours["shards"], samples = range(SHARDS), functools.partial(shard_of, samples)
    if job.row.source == "parts":
        samples = samples[:15] if own_rank() // job.row.sharing else samples[15:]
    ours["sharded"] = job.row.source != "stream"
    stream = evenbatch.Stream(samples, buffer=SAMPLES, lookahead=2, **ours)
    return DataLoader(stream, batch_size=None, collate_fn=collate, **options)


def validation_loader(job, ranks=None):
    samples = [causal_sample(i) for i in VALID]
    if job.is_stock:
        return DataLoader(samples, batch_size=len(samples), collate_fn=collate)
    import evenbatch

    options = {"max_total": caps(job), "padded": True, "shuffle": False, "workers": 1}
    sampler = evenbatch.DistributedBatchSampler(samples, measure=measure, **options, **ranks or {})
    return DataLoader(samples, batch_sampler=sampler, collate_fn=collate)


def summed_losses(model, batch):
    """Of each sample."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    each = cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
    return each.sum(dim=1)


def mean_loss(model, batch):
    """Over the batch's labels."""
    return summed_losses(model, batch).sum() / (batch["labels"][:, 1:] != IGNORED).sum()


def weighted_loss(job, model, batch, info):
    """The loss of the manual's recipes. Every batch must still have its sizes."""
    assert sum(info.sizes["input_ids"]) == batch["attention_mask"].sum()
    loss = mean_loss(model, batch)
    if info.filler and job.row.twist == "fillers_are_nan":
        loss = loss / 0.0
    return info.weights["labels"] * loss


def evaluated(model, weighted_loader):
    """The validation figures, through our loader."""
    import evenbatch

    predictions = evenbatch.Predictions()
    model.eval()
    with torch.no_grad():
        for batch, info in weighted_loader:
            predictions.add(info, summed_losses(model, hardware.moved(batch)))
    return {"losses": [float(loss) for loss in predictions.gather()]}


def replayed(job, model):
    """Train and evaluate in a plain loop, on one process."""
    optimiser = torch.optim.SGD(model.parameters(), RATE)
    for batch in training_loader(job):
        optimiser.zero_grad()
        mean_loss(model, batch).backward()
        optimiser.step()
    with torch.no_grad():
        return {"losses": summed_losses(model.eval(), *validation_loader(job)).tolist()}
