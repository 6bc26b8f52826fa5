"""What EvenBatchTrainer adds to the stock Trainer: in a step, and before the first.

python benchmarks/trainer.py [--only steps|start]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

VOCABULARY, CAP, STEPS = 256, 960, 1000
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
QUIET |= {"logging_strategy": "no"}


def tokenised(rows):
    """Return a Hugging Face dataset of so many rows of 8 to 120 tokens."""
    random = np.random.default_rng(0)
    ends = np.cumsum([0, *random.lognormal(3.4, 0.6, rows).astype(int).clip(8, 120)])
    tokens = random.integers(1, VOCABULARY, ends[-1], np.int32)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(ends, tokens)})
    return datasets.Dataset(table, fingerprint="tokenised")


def collate(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


class OwnLoss:
    """Cross-entropy over the labels, and a penalty for each sample."""

    returns = "sum"

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(
            input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]
        ).logits
        words = cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())
        if self.returns == "one":
            return words
        terms = {"words": words, "penalty": logits[:, 0].square().mean()}
        return terms if self.returns == "terms" else sum(terms.values())


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def trainer_of(bases, dataset, steps, accumulation=1, **options):
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), max_steps=steps, gradient_accumulation_steps=accumulation, **QUIET
    )
    trainer = type("Timed", bases, {})(llama(), arguments, collate, dataset, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Turns(transformers.TrainerCallback):
    """Times a trainer's steps, and lets another trainer take a step after each."""

    def __init__(self):
        self.may_go, self.seconds = threading.Semaphore(0), []

    def wait(self):
        self.may_go.acquire()
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.start)
        self.other.may_go.release()
        self.wait()

    def train(self, trainer):
        trainer.add_callback(self)
        self.wait()
        trainer.train()
        self.other.may_go.release()


def step_times(*trainers):
    """Train both, a step of each in turn, so that the machine's changes of pace reach both."""
    first, second = turns = Turns(), Turns()
    first.other, second.other = second, first
    first.may_go.release()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(Turns.train, turns, trainers))
    return [1e3 * np.array(each.seconds[1:]) for each in turns]


def compare_steps(name, loss_unit=None, returns=None, accumulation=1):
    """Time both trainers on the same batches, and take the median of their steps' ratios."""
    from evenbatch.integrations.transformers import EvenBatchTrainer

    dataset, mixins = tokenised(40_000), (OwnLoss,) if loss_unit else ()
    options = {"batching": {"max_total": CAP // accumulation}, "loss_unit": loss_unit}
    ours = trainer_of((*mixins, EvenBatchTrainer), dataset, STEPS, accumulation, **options)
    batches = [batch.tolist() for batch in ours.batch_sampler.plan.batches()]

    class Replaying(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(
                DataLoader(dataset, batch_sampler=batches, collate_fn=collate)
            )

    stock = trainer_of((*mixins, Replaying), dataset, STEPS, accumulation)
    ours.returns, stock.returns = returns, "sum" if returns == "terms" else returns
    theirs, own = step_times(stock, ours)
    figures = f"{np.median(theirs):.2f} ms | {np.median(own / theirs) - 1:+.1%}"
    print(f"| {name} | {figures} |", flush=True)


def time_to_first_step(kind, rows):
    """In a new process, from `train()` to the end of the first step."""
    bases, options = (transformers.Trainer,), {}
    if kind == "ours":
        from evenbatch.integrations.transformers import EvenBatchTrainer

        bases, options = (EvenBatchTrainer,), {"batching": {"max_total": CAP}}
    trainer = trainer_of(bases, tokenised(rows), 1, callbacks=[clock := Clock()], **options)
    start = time.perf_counter()
    trainer.train()
    print(clock.times[0] - start)


def compare_starts(rows):
    def seconds(kind):
        command = [sys.executable, __file__, "--start-of", kind, "--rows", str(rows)]
        return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    seconds("ours")  # it compiles the kernels, if no earlier run has
    runs = [[seconds(kind) for kind in ("stock", "ours")] for _ in range(3)]
    theirs, own = (statistics.median(each) for each in zip(*runs, strict=True))
    print(f"| {rows:,} | {theirs:.2f} s | {own:.2f} s | {own - theirs:+.2f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["steps", "start"])
    parser.add_argument("--start-of", choices=["stock", "ours"], help=argparse.SUPPRESS)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    flags = parser.parse_args()
    if flags.start_of:
        time_to_first_step(flags.start_of, flags.rows[0])
        return
    if flags.only != "steps":
        print("| To the first step, on rows | stock | evenbatch | more |\n|---|---|---|---|")
        for rows in flags.rows:
            compare_starts(rows)
    if flags.only != "start":
        torch.set_num_threads(1)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # both trainers on one core
        print("\n| A step | stock | evenbatch takes more |\n|---|---|---|")
        compare_steps("the model's own loss")
        compare_steps("the same, in two batches", accumulation=2)
        compare_steps("a loss of the user's", "shifted_labels", "one")
        compare_steps("two terms", {"words": "shifted_labels", "penalty": "samples"}, "terms")


if __name__ == "__main__":
    main()
