"""Refuse a trainer whose other parents, or whose settings, need batches that ours are not."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ...support import PlanError, is_a, is_exactly, package_of
from ._authors import users_override
from ._parallelism import EQUAL_COUNTS, INSIST

_MAKERS = ("_get_train_sampler", "get_batch_sampler", "_get_dataloader", "get_train_dataloader")
_OVERRIDDEN = (
    "per_device_train_batch_size",
    "group_by_length",
    "train_sampling_strategy",
    "dataloader_drop_last",
)

# Samplers and batch samplers that give each sample once, in no order that matters.
_PLAIN = (
    ("torch.utils.data", "BatchSampler"),
    ("torch.utils.data", "RandomSampler"),
    ("torch.utils.data", "DistributedSampler"),
    ("accelerate.data_loader", "SeedableRandomSampler"),
    ("transformers.trainer_pt_utils", "LengthGroupedSampler"),
    ("transformers.trainer_pt_utils", "BatchRebalanceSampler"),
    ("sentence_transformers.base.sampler", "DefaultBatchSampler"),
    ("sentence_transformers.sampler", "DefaultBatchSampler"),  # its place before version 6
)
IN_SEQUENCE = ("torch.utils.data", "SequentialSampler")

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
    """Return those classes of `value` that a package defines, but for the `known` ones."""
    return [
        kind for kind in type(value).__mro__ if kind not in known and package_of(kind) == package
    ]


def refuse_generating_parent(trainer: Any, insists: bool) -> None:
    """Raise `PlanError` for one of TRL's trainers whose batches no plan can make."""
    for kind in _classes_from("trl", trainer):
        name = kind.__name__
        if name == "KTOTrainer" and not insists:
            raise PlanError(
                "KTOTrainer cannot take planned batches: its loss compares each sample with its "
                f"neighbours in a batch of fixed size. Use it without evenbatch. {INSIST}"
            )
        generates = name not in _TRL_OFFLINE | _TRL_ON_PAIRS
        # One with a sampler of its own fails on any other batches, so it is no use to insist.
        if generates and (not insists or vars(kind).keys() & _MAKERS):
            raise PlanError(
                f"{name} cannot take planned batches: it generates what it trains on, whose sizes "
                "are not known before. Use it without evenbatch."
            )


def parent_that_gathers(trainer: Any, known: Collection[type]) -> str | None:
    """Return the name of a parent of TRL that gathers a value for each pair from several ranks."""
    if trainer.args.world_size == 1:
        return None
    names = [kind.__name__ for kind in _classes_from("trl", trainer, known)]
    return next((name for name in names if name in _TRL_ON_PAIRS), None)


def refuse_gathering_parent(
    trainer: Any, known: Collection[type], batching: Mapping[str, Any]
) -> None:
    """Raise `PlanError` if such a parent would meet ranks whose batches differ in count."""
    drops_last = batching.get("drop_last") or batching.get("remainder") == "drop"
    name = parent_that_gathers(trainer, known)
    if name is None or (batching.get("batch_size") and drops_last):
        return
    fix = f"To use it, {EQUAL_COUNTS}."
    if name in ("DPOTrainer", "RewardTrainer"):
        fix = f"Use evenbatch.integrations.trl.EvenBatch{name}. Or {EQUAL_COUNTS}."
    raise PlanError(
        f"{name} gathers a reward for each pair from all ranks, which fails where their counts "
        f"differ. {fix}"
    )


def ready_class_for(trainer: Any, known: Collection[type]) -> str | None:
    """Return the path of our class for a parent of TRL, if the trainer does without that class."""
    for kind in _classes_from("trl", trainer, known):
        if kind.__name__ in ("SFTTrainer", "DPOTrainer", "RewardTrainer"):
            return f"evenbatch.integrations.trl.EvenBatch{kind.__name__}"
    return None


def parent_with_mixed_terms(trainer: Any, known: Collection[type]) -> str | None:
    """Return the name of a parent of TRL whose loss adds a mean over tokens to one over pairs."""
    for kind in _classes_from("trl", trainer, known):
        name = kind.__name__
        if name == "ORPOTrainer" or (name == "CPOTrainer" and trainer.cpo_alpha):
            return name
        if name == "DPOTrainer" and "sft" in getattr(trainer, "loss_types", ()):
            return f"{name} with 'sft'"
    return None


def loss_that_compares_samples(trainer: Any) -> str | None:
    """Return the name of a library's loss that compares a batch's samples with each other."""
    if is_a(trainer, "trl.trainer.dpo_trainer", "DPOTrainer"):
        sorting = {"aot", "aot_unpaired"} & set(getattr(trainer, "loss_types", ()))
        return f"DPO's loss {min(sorting)!r}" if sorting else None
    if _classes_from("sentence_transformers", trainer):
        losses = trainer.loss.values() if isinstance(trainer.loss, Mapping) else [trainer.loss]
        for part in (part for loss in losses for part in loss.modules()):
            for kind in _classes_from("sentence_transformers", part):
                if kind.__name__ in _IN_BATCH_LOSSES:
                    return type(part).__name__
    return None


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


def refuse_special_sampler(trainer: Any, stock_loader: Any) -> None:
    """Raise `PlanError` unless the trainer's own training batches are a plain shuffle."""
    if not (name := special_sampler(stock_loader)):
        return
    overrides = filter(None, (users_override(trainer, method) for method in _MAKERS))
    strategy = getattr(trainer.args, "train_sampling_strategy", "random")
    cause = next(overrides, f"train_sampling_strategy={strategy!r}")
    if chosen := getattr(trainer.args, "batch_sampler", None):  # in sentence-transformers
        cause = f"batch_sampler={getattr(chosen, 'value', chosen)!r}"
    raise PlanError(
        f"Through {cause}, this trainer chooses its batches with a {name}, and planned batches "
        "would take their place. Remove that. To draw some samples more often, give batching the "
        f"option 'weights'; to keep kinds of samples apart, 'groups'. {INSIST}"
    )


def special_sampler(loader: Any, *also_plain: tuple[str, str]) -> str | None:
    """Return the name of a loader's sampler, unless it merely visits each sample once."""
    batch_sampler = loader.batch_sampler
    if is_exactly(batch_sampler, "accelerate.data_loader", "BatchSamplerShard"):
        batch_sampler = batch_sampler.batch_sampler
    for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
        if sampler is None:
            continue
        is_plain = any(is_exactly(sampler, *path) for path in (*_PLAIN, *also_plain))
        draws_other_count = getattr(sampler, "_num_samples", None) not in (
            None,
            len(loader.dataset),
        )
        if not is_plain or draws_other_count or getattr(sampler, "replacement", False):
            return type(sampler).__name__
    return None
