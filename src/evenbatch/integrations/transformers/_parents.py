"""Refuse a trainer whose own batches have a meaning that ours would lose."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from ...support import PlanError
from ..accelerate._prepare import unsupported_splitting

_INSIST = "To train on planned batches all the same, pass replace_batches=True."
_MAKERS = ("_get_train_sampler", "get_batch_sampler", "_get_dataloader", "get_train_dataloader")
_OVERRIDDEN = (
    "per_device_train_batch_size",
    "group_by_length",
    "train_sampling_strategy",
    "dataloader_drop_last",
)

# Samplers and batch samplers, by name, that give each sample once and in no order that matters.
_PLAIN = {
    *("BatchSampler", "RandomSampler", "DistributedSampler"),  # torch's
    "SeedableRandomSampler",  # Accelerate's
    *("LengthGroupedSampler", "BatchRebalanceSampler"),  # the Trainer's, which only save time
    "DefaultBatchSampler",  # that of sentence-transformers
}
_GENERATES = "it generates its batches from groups of prompts, whose sizes are not known before"
# Trainers of TRL that no plan can serve, with the reason.
_NOT_FOR_PLANS = {
    "KTOTrainer": "its loss compares each sample with its neighbours in a batch of fixed size",
    "GRPOTrainer": _GENERATES,
    "AsyncGRPOTrainer": _GENERATES,
    "RLOOTrainer": _GENERATES,
    "OnlineDPOTrainer": _GENERATES,
}


def check_kind(trainer: Any, batching: Mapping[str, Any]) -> None:
    """Raise `PlanError` if planned batches are known not to work for this trainer or its data."""
    parents = type(trainer).__mro__
    of_trl = {kind.__name__ for kind in parents if kind.__module__.startswith("trl.")}
    for name in of_trl & _NOT_FOR_PLANS.keys():
        raise PlanError(
            f"{name} cannot take planned batches: {_NOT_FOR_PLANS[name]}. Use it without "
            f"evenbatch. {_INSIST}"
        )
    is_ready = any(kind.__name__ == "EvenBatchRewardTrainer" for kind in parents)
    has_equal_counts = "batch_size" in batching or trainer.args.world_size == 1
    if "RewardTrainer" in of_trl and not (is_ready or has_equal_counts):
        raise PlanError(
            "RewardTrainer gathers a reward for each sample from all ranks, which fails where "
            "their counts differ. Use evenbatch.integrations.trl.EvenBatchRewardTrainer."
        )


def refuse_data_parallel(trainer: Any) -> None:
    """Raise `PlanError` if the Trainer would split each batch over the GPUs of one process."""
    gpus = trainer.args.n_gpu
    # The Trainer leaves a quantised model on the GPU that it is on.
    is_quantised = any(getattr(trainer.model, f"is_loaded_in_{n}bit", False) for n in (4, 8))
    if gpus > 1 and not is_quantised:
        raise PlanError(
            f"This process sees {gpus} GPUs, so the Trainer would use nn.DataParallel, which cuts "
            "each batch by its rows and averages their losses. Start one process for each GPU, "
            f"with torchrun --nproc-per-node={gpus}, or choose one with CUDA_VISIBLE_DEVICES=0."
        )


def check_parallelism(trainer: Any) -> None:
    """Raise `PlanError` if the ranks of one replica would each get only a part of a batch."""
    way = unsupported_splitting(trainer.accelerator)
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "cp_size", 1) > 1:
        way = "context parallelism (cp_size)"
    loaded_with = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(loaded_with, "pp_size", None) or 1) > 1:
        way = "pipeline parallelism (pp_size)"
    if way:
        raise PlanError(
            f"evenbatch does not support {way} in the Trainer: its loss weights are for ranks that "
            f"each run a whole batch. Use FSDP, ZeRO or tensor parallelism. {_INSIST}"
        )


def overridden_settings(args: Any) -> list[str]:
    """Return the training arguments that the user has set, and that planned batches do not heed."""
    fields = [field for field in dataclasses.fields(args) if field.name in _OVERRIDDEN]
    names = [field.name for field in fields if getattr(args, field.name) != field.default]
    if hasattr(args, "batch_sampler") and args.world_size > 1:
        # On several ranks, sentence-transformers turns this on by itself.
        return [name for name in names if name != "dataloader_drop_last"]
    return names


def refuse_named_sets(dataset: Any) -> None:
    """Raise `PlanError` for a dict of training sets, which sentence-transformers takes."""
    if isinstance(dataset, Mapping) and any(isinstance(name, str) for name in dataset):
        raise PlanError(
            f"train_dataset holds several training sets, {list(dataset)}, and a plan is for one. "
            "Choose one, or join them with datasets.concatenate_datasets and give batching the "
            "option 'groups' if a batch must not mix them."
        )


def check_sampler(trainer: Any, stock_loader: Any) -> None:
    """Raise `PlanError` unless the trainer's own training batches are a plain shuffle."""
    if not (name := special_sampler(stock_loader)):
        return
    overridden = [
        f"{kind.__name__}.{method}"
        for kind in type(trainer).__mro__
        for method in _MAKERS
        if method in vars(kind) and kind is not Trainer and "evenbatch." not in kind.__module__
    ]
    strategy = getattr(trainer.args, "train_sampling_strategy", "random")
    cause = overridden[0] if overridden else f"train_sampling_strategy={strategy!r}"
    if chosen := getattr(trainer.args, "batch_sampler", None):  # in sentence-transformers
        cause = f"batch_sampler={getattr(chosen, 'value', chosen)!r}"
    raise PlanError(
        f"Through {cause}, this trainer chooses its batches with a {name}, and planned batches "
        "would take their place. Remove that. To draw some samples more often, give batching the "
        f"option 'weights'; to keep kinds of samples apart, 'groups'. {_INSIST}"
    )


def special_sampler(loader: Any, *also_plain: str) -> str | None:
    """Return the name of a loader's sampler, unless it merely visits each sample once."""
    batch_sampler = loader.batch_sampler
    # Accelerate's `BatchSamplerShard` holds the real one.
    batch_sampler = getattr(batch_sampler, "batch_sampler", batch_sampler)
    for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
        name = type(sampler).__name__
        if sampler is not None and name not in (*_PLAIN, *also_plain):
            return name
        draws = getattr(sampler, "_num_samples", None) not in (None, len(loader.dataset))
        if draws or getattr(sampler, "replacement", False):
            return name
    return None
