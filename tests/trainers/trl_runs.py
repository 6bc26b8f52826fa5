"""Train and evaluate with TRL, with our classes or its own. Under torchrun it saves the results."""

import sys
from pathlib import Path

import datasets
import numpy as np
import tiny_models
import tokenizers
import torch
import transformers
import trl

from evenbatch.integrations.trl import EvenBatchDPOTrainer, EvenBatchSFTTrainer

COUNT, VALID = 12, 7
KINDS = ["sft", "sft without padding", "dpo"]


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, tiny_models.VOCABULARY))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>"
    )


def dataset(kind, count):
    random = np.random.RandomState(count)
    names = ("prompt", "chosen", "rejected") if kind == "dpo" else ("prompt", "completion")

    def text():
        return "".join(f" w{n}" for n in random.randint(3, 60, 1 + int(random.rand() ** 3 * 25)))

    return datasets.Dataset.from_list([{name: text() for name in names} for _ in range(count)])


def trainer(kind, folder, batching=None, callbacks=None, **arguments):
    usual = {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
        "logging_steps": 1,
    }
    usual |= {
        "optim": "sgd",
        "learning_rate": 0.5,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
    }
    usual |= {"gradient_checkpointing": False, "num_train_epochs": 2, "save_strategy": "no"}
    given = {"train_dataset": dataset(kind, COUNT), "eval_dataset": dataset(kind, VALID)}
    given |= {"processing_class": tokenizer(), "callbacks": callbacks}
    if batching:
        given["batching"] = batching
    else:
        usual |= {"per_device_train_batch_size": COUNT, "per_device_eval_batch_size": VALID}
    if kind == "dpo":
        make, config = EvenBatchDPOTrainer if batching else trl.DPOTrainer, trl.DPOConfig
        given["ref_model"] = tiny_models.causal("llama")
    else:
        make, config = EvenBatchSFTTrainer if batching else trl.SFTTrainer, trl.SFTConfig
        if batching and kind == "sft without padding":
            usual |= {"padding_free": True, "max_length": None}
    return make(tiny_models.causal("llama"), args=config(str(folder), **usual | arguments), **given)


def results(kind, folder, batching=None):
    """The weights, and every figure that does not depend on time."""
    run, shapes = trainer(kind, folder, batching), []
    run.model.register_forward_pre_hook(
        lambda model, _, given: shapes.append(given["input_ids"].numel() * model.training),
        with_kwargs=True,
    )
    run.train()
    figures = run.state.log_history[1] | run.evaluate()
    kept = {k: v for k, v in figures.items() if not k.endswith(("second", "runtime", "time"))}
    return {"weights": run.model.state_dict(), "figures": kept, "tokens": max(shapes)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for kind in KINDS:
        found = results(kind, folder, {"max_total": 110, "global_batch_size": COUNT})
        torch.save(found, folder / f"{kind} {torch.distributed.get_rank()}.pt")
