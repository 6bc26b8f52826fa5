"""Refuse a trainer whose other parents, or whose settings, need batches that ours are not.

A user may combine `EvenBatchTrainer` with a trainer of TRL or sentence-transformers, or with a
class of their own. `_batching`, `_loss` and `_evaluating` ask here what those parents do. The
argument `known` lists the parents that one of our own classes has been written for.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from ...support import PlanError, is_a, is_exactly, package_of
from ._authors import users_override
from ._parallelism import EQUAL_COUNTS_HINT, REPLACE_BATCHES_HINT

# The methods by which a trainer can choose its own batches.
_BATCHING_METHODS = (
    "_get_train_sampler",
    "get_batch_sampler",
    "_get_dataloader",
    "get_train_dataloader",
)
# The training arguments that planned batches do not heed.
_IGNORED_SETTINGS = (
    "per_device_train_batch_size",
    "group_by_length",
    "train_sampling_strategy",
    "dataloader_drop_last",
)

# Samplers and batch samplers that give each sample once, in no order that matters.
_PLAIN_SAMPLERS = (
    ("torch.utils.data", "BatchSampler"),
    ("torch.utils.data", "RandomSampler"),
    ("torch.utils.data", "DistributedSampler"),
    ("accelerate.data_loader", "SeedableRandomSampler"),
    ("transformers.trainer_pt_utils", "LengthGroupedSampler"),
    ("transformers.trainer_pt_utils", "BatchRebalanceSampler"),
    ("sentence_transformers.base.sampler", "DefaultBatchSampler"),
    ("sentence_transformers.sampler", "DefaultBatchSampler"),  # its place before version 6
)
SEQUENTIAL_SAMPLER = ("torch.utils.data", "SequentialSampler")

# TRL's trainers that train on the batches that they are given. All others generate their own.
_TRL_OFFLINE = {"_BaseTrainer", "BaseTrainer", "SFTTrainer", "KTOTrainer"}
_TRL_ON_PAIRS = {"DPOTrainer", "RewardTrainer", "CPOTrainer", "ORPOTrainer"}
# Losses of sentence-transformers that compare a batch's samples with each other.
_IN_BATCH_LOSSES = {
    *("MultipleNegativesRankingLoss", "MultipleNegativesSymmetricRankingLoss", "GISTEmbedLoss"),
    *("CachedMultipleNegativesRankingLoss", "CachedMultipleNegativesSymmetricRankingLoss"),
    *("MultiVectorMultipleNegativesRankingLoss", "CachedMultiVectorMultipleNegativesRankingLoss"),
    *("CachedGISTEmbedLoss", "CoSENTLoss", "MegaBatchMarginLoss", "OnlineContrastiveLoss"),
    *("BatchAllTripletLoss", "BatchHardTripletLoss", "BatchSemiHardTripletLoss", "FlopsLoss"),
    *("ContrastiveTensionLossInBatchNegatives", "GlobalOrthogonalRegularizationLoss"),
}


def _classes_from(package: str, value: Any, known: Collection[type] = ()) -> list[type]:
    """Return the classes and bases of `value` that a package defines, except the `known` ones."""
    return [cls for cls in type(value).__mro__ if cls not in known and package_of(cls) == package]


def refuse_generating_parent(trainer: Trainer, replace_batches: bool) -> None:
    """Raise `PlanError` for a parent of TRL whose batches no plan can make.

    Those are the ones that generate what they train on, and `KTOTrainer`.
    """
    for cls in _classes_from("trl", trainer):
        name = cls.__name__
        if name == "KTOTrainer" and not replace_batches:
            raise PlanError(
                "KTOTrainer cannot take planned batches: its loss compares each sample with its "
                "neighbours in a batch of fixed size. Use it without evenbatch. "
                f"{REPLACE_BATCHES_HINT}"
            )
        generates = name not in _TRL_OFFLINE | _TRL_ON_PAIRS
        # One with a sampler of its own fails on any other batches, even with replace_batches.
        has_own_sampler = bool(vars(cls).keys() & _BATCHING_METHODS)
        if generates and (not replace_batches or has_own_sampler):
            raise PlanError(
                f"{name} cannot take planned batches: it generates what it trains on, whose sizes "
                "are not known before. Use it without evenbatch."
            )


def parent_that_gathers(trainer: Trainer, known: Collection[type]) -> str | None:
    """Return the name of a parent of TRL that gathers a value for each pair from several ranks."""
    if trainer.args.world_size == 1:
        return None
    names = [cls.__name__ for cls in _classes_from("trl", trainer, known)]
    return next((name for name in names if name in _TRL_ON_PAIRS), None)


def refuse_gathering_parent(
    trainer: Trainer, known: Collection[type], batching: Mapping[str, Any]
) -> None:
    """Raise `PlanError` if a parent of TRL gathers a value for each pair, under unequal counts.

    Its gathering needs equally many pairs on all ranks.
    """
    drops_last = batching.get("drop_last") or batching.get("remainder") == "drop"
    name = parent_that_gathers(trainer, known)
    # With `batch_size` and no short last batch, all ranks always have equally many pairs.
    if name is None or (batching.get("batch_size") and drops_last):
        return
    fix = f"To use it, {EQUAL_COUNTS_HINT}."
    if name in ("DPOTrainer", "RewardTrainer"):
        fix = f"Use evenbatch.integrations.trl.EvenBatch{name}. Or {EQUAL_COUNTS_HINT}."
    raise PlanError(
        f"{name} gathers a reward for each pair from all ranks, which fails where their counts "
        f"differ. {fix}"
    )


def ready_class_for(trainer: Trainer, known: Collection[type]) -> str | None:
    """Return the path of our class for a parent of TRL, if the trainer does without that class."""
    for cls in _classes_from("trl", trainer, known):
        if cls.__name__ in ("SFTTrainer", "DPOTrainer", "RewardTrainer"):
            return f"evenbatch.integrations.trl.EvenBatch{cls.__name__}"
    return None


def parent_with_mixed_terms(trainer: Any, known: Collection[type]) -> str | None:
    """Return the name of a parent of TRL whose loss adds a mean over tokens to one over pairs."""
    for cls in _classes_from("trl", trainer, known):
        name = cls.__name__
        # `cpo_alpha` is the weight of CPO's mean over tokens. At 0 it has none.
        if name == "ORPOTrainer" or (name == "CPOTrainer" and trainer.cpo_alpha):
            return name
        if name == "DPOTrainer" and "sft" in getattr(trainer, "loss_types", ()):
            return f"{name} with 'sft'"
    return None


def loss_that_compares_samples(trainer: Any) -> str | None:
    """Return the name of a library's loss that compares a batch's samples, or None."""
    if is_a(trainer, "trl.trainer.dpo_trainer", "DPOTrainer"):
        sorting = {"aot", "aot_unpaired"} & set(getattr(trainer, "loss_types", ()))
        return f"DPO's loss {min(sorting)!r}" if sorting else None
    if _classes_from("sentence_transformers", trainer):
        losses = trainer.loss.values() if isinstance(trainer.loss, Mapping) else [trainer.loss]
        # A loss may wrap another, as `MatryoshkaLoss` does.
        modules = [module for loss in losses for module in loss.modules()]
        for module in modules:
            classes = _classes_from("sentence_transformers", module)
            if any(cls.__name__ in _IN_BATCH_LOSSES for cls in classes):
                return type(module).__name__
    return None


def overridden_settings(args: TrainingArguments) -> list[str]:
    """Return the training arguments that the user has set, and that planned batches do not heed."""
    fields = [field for field in dataclasses.fields(args) if field.name in _IGNORED_SETTINGS]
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


def refuse_special_sampler(trainer: Trainer, stock_loader: DataLoader[Any]) -> None:
    """Raise `PlanError` unless the trainer's own training batches are a plain shuffle."""
    name = special_sampler(stock_loader)
    if not name:
        return
    # sentence-transformers overrides these methods too, and its overrides are not the user's.
    library_classes = _classes_from("sentence_transformers", trainer)
    overrides = (users_override(trainer, method, library_classes) for method in _BATCHING_METHODS)
    if override := next(filter(None, overrides), None):  # it may ignore the settings below
        cause = override
    elif chosen := getattr(trainer.args, "batch_sampler", None):  # in sentence-transformers
        cause = f"batch_sampler={getattr(chosen, 'value', chosen)!r}"
    else:
        strategy = getattr(trainer.args, "train_sampling_strategy", "random")
        cause = f"train_sampling_strategy={strategy!r}"
    raise PlanError(
        f"Through {cause}, this trainer chooses its batches with a {name}, and planned batches "
        "would take their place. Remove that. To draw some samples more often, give batching the "
        f"option 'weights'; to keep kinds of samples apart, 'groups'. {REPLACE_BATCHES_HINT}"
    )


def special_sampler(loader: Any, *also_plain: tuple[str, str]) -> str | None:
    """Return the name of a loader's sampler, or None if it merely visits each sample once.

    `also_plain` has the module and name of more samplers that do only that.
    """
    batch_sampler = loader.batch_sampler
    if is_exactly(batch_sampler, "accelerate.data_loader", "BatchSamplerShard"):
        batch_sampler = batch_sampler.batch_sampler  # the one that Accelerate has wrapped
    for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
        if sampler is None:
            continue
        is_plain = any(is_exactly(sampler, *path) for path in (*_PLAIN_SAMPLERS, *also_plain))
        # `RandomSampler` keeps its argument `num_samples` there.
        drawn = getattr(sampler, "_num_samples", None)
        draws_other_count = drawn not in (None, len(loader.dataset))
        may_repeat_samples = getattr(sampler, "replacement", False)
        if not is_plain or draws_other_count or may_repeat_samples:
            return type(sampler).__name__
    return None
