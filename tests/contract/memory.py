"""The promise of memory: our trainer beside the stock one, whose batches are all at the cap.

Run on two ranks, as `-m contract.memory FOLDER WAY...`. Each rank writes the peaks of all runs.
"""

import contextlib
import dataclasses
import functools
import gc
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

WAYS = {
    "main": ("DDP", "FSDP2", "FSDP2 by Accelerate"),
    "deepspeed": ("ZeRO 2", "ZeRO 3"),
}
CAP, LONGEST, CHUNK = 32, 16, 16  # in tokens
LENGTHS = [4, 9, 14, 6] + [LONGEST] * 8
SLACK = 1.02  # for a step's other batches, which are fetched together, and for their weights
TRIES = 3


@dataclasses.dataclass(frozen=True)
class Case:
    """One job.

    Attributes:
        count: the samples of a step. The cap then cuts it, and the stock trainer accumulates.
        lean: LoRA, a large vocabulary, and a loss that never builds all of its logits.
        sabotage: the name of a function here that breaks the product.
    """

    count: int | None = None
    lean: bool = False
    packed: bool = False
    lengths: tuple = tuple(LENGTHS)
    sabotage: str | None = None


CASES = {
    "a cap": Case(),
    "cut steps": Case(count=len(LENGTHS)),
    # Three samples that each fill a batch leave one of two ranks with a filler.
    "fillers": Case(count=3, lengths=(CAP,) * 6),
    "LoRA without logits, on packed rows": Case(lean=True, packed=True),
    "LoRA without logits, in cut steps": Case(lean=True, count=len(LENGTHS)),
}
SABOTAGED = {
    ("FSDP2 by Accelerate", "cut steps"): "whole_gradients",
    ("DDP", "LoRA without logits, on packed rows"): "whole_logits",
}


def whole_gradients():
    """A cut step keeps its gradients unsharded until its last batch."""
    from evenbatch.integrations.transformers import _steps

    return mock.patch.object(
        _steps, "holding_back", lambda trainer, model: trainer.accelerator.no_sync(model)
    )


def whole_logits():
    """The check for leaks keeps all logits of all its trials."""
    from evenbatch.integrations import _packing_check

    return mock.patch.object(_packing_check, "_ENTRIES", sys.maxsize)


def model_for(way, case):
    import peft
    import tiny_models
    import torch
    from transformers.distributed import DistributedConfig

    # Gradients are most of the first one's memory, and logits would be most of the second's.
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
    if case.lean:
        sizes = {"vocab_size": 16_384, "num_hidden_layers": 1}
    model = tiny_models.causal("llama", use_cache=False, **sizes).train()
    if way == "FSDP2":
        model.save_pretrained("model")  # on rank 0
        torch.distributed.barrier()
        model = type(model).from_pretrained(
            "model", distributed_config=DistributedConfig(fsdp_size=2)
        )
    if not case.lean:
        return model
    _without_logits(model)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def _without_logits(model):
    """Compute the loss a few tokens at a time, as fused kernels do. Only labels turn that on."""
    import torch
    from torch.utils.checkpoint import checkpoint

    head, with_logits = model.lm_head, model.lm_head.forward
    given = {}

    def of_chunk(hidden, labels):
        return torch.nn.functional.cross_entropy(with_logits(hidden), labels, reduction="sum")

    def forward(hidden):
        if (labels := given["labels"]) is None:
            return with_logits(hidden)
        hidden, labels = hidden[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        chunks = zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True)
        total = sum(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks)
        return total / (labels != -100).sum()

    @functools.wraps(stock := model.forward)
    def noting_labels(*arguments, **options):
        given["labels"] = options.get("labels")
        return stock(*arguments, **options)

    head.forward, model.forward = forward, noting_labels
    model.loss_function = lambda logits, **_: logits


def padded(samples):
    import torch

    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def arguments_for(way):
    arguments = {"optim": "sgd", "max_steps": 2, "report_to": [], "save_strategy": "no"}
    arguments |= {"disable_tqdm": True, "dataloader_pin_memory": False, "label_names": ["labels"]}
    arguments |= {"remove_unused_columns": False, "ddp_find_unused_parameters": False}
    if way == "FSDP2 by Accelerate":
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2}}
    if way.startswith("ZeRO"):
        zero = {"stage": int(way[-1]), "reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 10**4}
        automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
        arguments["deepspeed"] = dict.fromkeys([*automatic, "gradient_clipping"], "auto") | {
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
        }
    return arguments


def trainer_for(way, case, is_stock):
    import tiny_models
    import transformers

    from evenbatch.integrations.transformers import EvenBatchTrainer, PackedCollator

    arguments, lengths = arguments_for(way), case.lengths
    options = {"data_collator": PackedCollator() if case.packed else padded}
    if is_stock:
        rows = CAP // max(lengths)
        lengths = [max(lengths)] * 8 * rows
        arguments |= {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
        if case.count:  # in the way that takes least memory: FSDP shards each batch's gradient
            arguments["gradient_accumulation_steps"] = 2
            syncing = {"sync_each_batch": way != "DDP"}
            arguments["accelerator_config"] = {"gradient_accumulation_kwargs": syncing}
    else:
        # Sizes that are given are spot-checked. A stated unit is checked in the first step.
        options["batching"] = {"max_total": CAP, "sizes": lengths, "global_batch_size": case.count}
        options["eval_batching"] = {"column": "input_ids"}
        options["loss_unit"] = "shifted_labels" if case.lean else None
    samples = tiny_models.samples(lengths)
    return (transformers.Trainer if is_stock else EvenBatchTrainer)(
        args=transformers.TrainingArguments("out", **arguments),
        model=model_for(way, case),
        train_dataset=samples,
        eval_dataset=samples[:8],
        **options,
    )


def peaks_of(way, case, is_stock=False):
    """Return the peak bytes of this rank in training, with all before it, and in evaluation."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from contract.meter import Meter

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    sabotage = globals()[case.sabotage]() if case.sabotage else contextlib.nullcontext()
    with mock.patch.dict(os.environ), sabotage, Meter() as meter:
        trainer = trainer_for(way, case, is_stock)
        gc.collect()
        peaks = {"training": meter.peak_of(trainer.train)}
        gc.collect()
        return peaks | {"evaluation": meter.peak_of(trainer.evaluate)}


def broken(ours, stock):
    """Return the phases in which our peak breaks the promise."""
    return [phase for phase in stock if ours[phase] > SLACK * stock[phase]]


def least_peaks_of(way, case, stock):
    """Return our peaks, and measure again if they are too high on any rank.

    gloo's threads sometimes let go of a buffer late. That can only add to a reading.
    """
    import torch

    least = peaks_of(way, case)
    for _ in range(TRIES - 1):
        torch.distributed.all_reduce(too_high := torch.tensor(len(broken(least, stock))))
        if not too_high:
            break
        least = {phase: min(peak, least[phase]) for phase, peak in peaks_of(way, case).items()}
    return least


def main(folder, *ways):
    import peft  # noqa: F401
    import transformers.trainer  # noqa: F401

    from contract import hardware

    os.chdir(folder)
    if any(way.startswith("ZeRO") for way in ways):
        import deepspeed  # noqa: F401

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it compiles for minutes
    row = types.SimpleNamespace(split={"fsdp": 2})
    hardware.accelerate_uses_cpu(types.SimpleNamespace(is_stock=False, ranks=2, row=row))
    gc.freeze()  # so that collecting need not look at all that was imported
    found = {}
    for way in ways:
        for name, case in CASES.items():
            stock = peaks_of(way, case, is_stock=True)
            runs = {"stock": stock, "ours": least_peaks_of(way, case, stock)}
            if sabotage := SABOTAGED.get((way, name)):
                runs["sabotaged"] = peaks_of(way, dataclasses.replace(case, sabotage=sabotage))
            found[f"{way}, {name}"] = runs
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
