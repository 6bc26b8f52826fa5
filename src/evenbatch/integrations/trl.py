"""TRL's trainers, with planned batches. Their arguments are TRL's and `EvenBatchTrainer`'s."""

import collections
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..planning import ceil_div
from ..sizes import sizes_of
from ..support import PlanError, attributes_of, gathered, is_a, package_of
from ._cache_names import cache_name_for
from ._patching import Hook, check_trainer, replaced
from .accelerate._prepare import data_parallel_ranks
from .transformers import EvenBatchTrainer
from .transformers._authors import has_prompt_in_rows
from .transformers._batching import columns_of, has_cap
from .transformers._collators import is_known_to_pack
from .transformers._units import BATCH, LABELS, SAMPLES, SHIFTED_LABELS, WHOLE, Loss

check_trainer("trl", [Hook(f"trl:{n}Trainer.compute_loss", ["inputs"]) for n in ("SFT", "DPO")])
if TYPE_CHECKING:
    from transformers import Trainer as DPOTrainer
    from transformers import Trainer as RewardTrainer
    from transformers import Trainer as SFTTrainer
else:
    from trl import DPOTrainer, RewardTrainer, SFTTrainer

__all__ = ["EvenBatchDPOTrainer", "EvenBatchRewardTrainer", "EvenBatchSFTTrainer"]

_TOKENS = "num_tokens"  # TRL's one figure that is a total
_EXTREMES = {"min_reward": min, "max_reward": max}  # all its other figures are means
_SORTING_LOSSES = {"aot", "aot_unpaired"}  # those of DPO that compare a batch's pairs


class _WithExactFigures(EvenBatchTrainer):
    """Logs TRL's figures as one process would, with each step as one batch.

    TRL gathers them in every batch, and logs the mean of the batches' means. That fails where the
    ranks' counts differ, and depends on the batching. Here each rank keeps its own until a log.
    """

    _metrics: Any
    _total_train_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # For each mode and figure: its value and its units in each batch since the last log.
        self._figures: dict[str, dict[str, list[tuple[float, Any]]]] = {"train": {}, "eval": {}}
        self._new_tokens = 0
        super().__init__(*args, **kwargs)

    def _units_of(self, figure: str, inputs: Any) -> Any:
        """Return how many things of a batch this figure is a mean over. It may be a tensor."""
        raise NotImplementedError

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute TRL's loss with nothing gathered, and keep the figures that it notes."""
        batch, mode = dict(inputs), self._mode
        noted: Any = {name: collections.defaultdict(list) for name in self._figures}
        with (
            replaced(self.accelerator, gather=_unchanged, gather_for_metrics=_unchanged),
            replaced(self, _metrics=noted, _total_train_tokens=0),
        ):
            result = super().compute_loss(model, inputs, *args, **kwargs)
            tokens = self._total_train_tokens
        if not self._is_on_filler:
            self._new_tokens += tokens
            for name in noted[mode].keys() - {_TOKENS}:
                value, units = noted[mode][name][-1], self._units_of(name, batch)
                self._figures[mode].setdefault(name, []).append((value, units))
        return result

    def _combine_figures(self, mode: str) -> None:
        """Combine all ranks' figures since the last log, for TRL to add to the next one."""
        ranks = gathered((_on_host(self._figures[mode]), self._new_tokens), None)
        # The processes of one replica hold the same batches.
        sharing = len(ranks) // data_parallel_ranks(self.accelerator)[0]
        self._total_train_tokens += sum(tokens for _, tokens in ranks) // sharing
        self._figures[mode], self._new_tokens = {}, 0
        for name in sorted({name for figures, _ in ranks for name in figures}):
            batches = [batch for figures, _ in ranks for batch in figures.get(name, ())]
            self._metrics[mode][name] = [_combined(name, batches)]
            self._metrics[mode][_TOKENS] = [self._total_train_tokens]

    @property
    def _mode(self) -> str:
        return "train" if getattr(self.model, "training", False) else "eval"


def _unchanged(value: Any) -> Any:
    return value


def _on_host(figures: dict[str, list[tuple[float, Any]]]) -> dict[str, list[tuple[float, int]]]:
    """Read the batches' units from their device. That waits for it, so it is left for a log."""
    return {name: [(value, int(n)) for value, n in batches] for name, batches in figures.items()}


def _combined(figure: str, batches: list[tuple[float, int]]) -> float:
    """Return a figure of all the batches together, from each one's value and units."""
    values, units = np.transpose(batches)
    if figure in _EXTREMES:
        return float(_EXTREMES[figure](values))
    counted = units > 0  # a mean of nothing is NaN
    return float(values[counted] @ units[counted] / max(units.sum(), 1))


class EvenBatchSFTTrainer(_WithExactFigures, SFTTrainer):
    """TRL's `SFTTrainer`. `batching={"max_total": N}` caps a batch's tokens, padding included."""

    _known_parents = (SFTTrainer,)

    def _known_loss(self) -> Loss:
        # After virtual tokens, a row's first label is predicted too.
        return Loss.of(LABELS if has_prompt_in_rows(self) else SHIFTED_LABELS)

    def _padding(self) -> dict[str, Any]:
        is_trls = self._has_images or hasattr(self.data_collator, "padding_free")
        if not is_trls or is_known_to_pack(self.data_collator):
            return {}
        return {"padded": True, "pad_to_multiple_of": self._multiple}

    def _measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        if self._has_images:  # only the collator turns an image into tokens
            measuring: dict[str, Any] = {
                "measure": functools.partial(_tokens_after, self.data_collator)
            }
            if "cache" not in options and not self._is_streamed(dataset):
                measuring["cache"] = self._cache_name_for(dataset)
            return measuring
        return super()._measuring(dataset, options)

    def _completed(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        options = super()._completed(dataset, options)
        cap, multiple = options.get("max_total"), self._multiple
        # Without padding, the collator rounds the batch's one row up to the multiple.
        if getattr(self.data_collator, "padding_free", False) and multiple and isinstance(cap, int):
            options["max_total"] = cap // multiple * multiple or cap
        return options

    def _check_packing(self, model: Any, collate: Any) -> None:
        """Check the rows that TRL's collator makes, as its loss hands them to the model."""

        def packed(samples: list[Any]) -> Any:
            # Under TRL's own `packing`, a sample is a pack already, and says where its parts end.
            if self.args.packing and not getattr(self.data_collator, "padding_free", True):  # type: ignore[attr-defined]
                tokens = [token for sample in samples for token in sample["input_ids"]]
                lengths = [len(sample["input_ids"]) for sample in samples]
                samples = [{"input_ids": tokens, "seq_lengths": lengths}]
            return {**collate(samples), "use_cache": False}  # as TRL's loss adds

        try:
            super()._check_packing(model, packed)
        except PlanError as error:
            raise PlanError(
                f"{error} With TRL, turn padding_free and packing off for that. To train all the "
                "same, pass spot_check=False."
            ) from error

    def _units_of(self, figure: str, inputs: Any) -> Any:
        return self._known_loss().counts_in(inputs, {})[WHOLE]

    @property
    def _has_images(self) -> bool:
        return is_a(
            self.data_collator, "trl.trainer.sft_trainer", "DataCollatorForVisionLanguageModeling"
        )

    def _cache_name_for(self, dataset: Any) -> str | bool:
        """Return the name for a scan through the collator, unless that runs the user's code."""
        from datasets.fingerprint import Hasher  # by which `Dataset.map` knows a processor again

        collator: Any = self.data_collator
        parts = collator, collator.processor, *attributes_of(collator.processor).values()
        packages = {package_of(type(part)) for part in parts if part is not None}
        if not packages <= {"trl", "transformers", "builtins"}:
            return True
        return cache_name_for(dataset, "tokens", Hasher.hash(collator))

    @property
    def _multiple(self) -> int | None:
        return getattr(self.data_collator, "pad_to_multiple_of", None)


def _tokens_after(collator: Any, sample: Any) -> int:
    return int(collator([dict(sample)])["input_ids"].shape[1])


class _OnPairs(_WithExactFigures):
    """A trainer whose sample is a chosen and a rejected text, each in a row of its own."""

    _columns: list[str]  # of tokens: any that both rows begin with, the chosen and the rejected

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("batching", {}).get("shapes"):
            raise PlanError(
                f"{type(self).__name__} cannot take fixed shapes, since its loss would count the "
                "empty rows. Remove shapes. For fewer widths, set pad_to_multiple_of in its config."
            )
        super().__init__(*args, **kwargs)

    def _known_loss(self) -> Loss:
        return Loss.of(SAMPLES)

    def _padding(self) -> dict[str, Any]:
        return {"padded": True}

    def _measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        if self._is_streamed(dataset):
            return {
                "measure": functools.partial(_tokens_in_pair, self.data_collator, self._columns)
            }
        if not set(self._columns) <= set(columns_of(dataset)):
            return super()._measuring(dataset, options)
        lengths: Any = sizes_of(dataset, column=self._columns)
        return {"sizes": _tokens_in_rows(self.data_collator, [lengths[n] for n in self._columns])}


def _tokens_in_rows(collator: Any, lengths: list[Any]) -> Any:
    """Return the tokens in a pair's two rows, each as wide as the collator makes the longer one."""
    *shared, chosen, rejected = lengths
    width = sum(shared) + np.maximum(chosen, rejected)
    if longest := getattr(collator, "max_length", None):
        width = np.minimum(width, longest)
    multiple = getattr(collator, "pad_to_multiple_of", None) or 1
    return 2 * multiple * ceil_div(width, multiple)


def _tokens_in_pair(collator: Any, columns: list[str], sample: Any) -> Any:
    return _tokens_in_rows(collator, [len(sample[name]) for name in columns])


class EvenBatchDPOTrainer(_OnPairs, DPOTrainer):
    """TRL's `DPOTrainer`. `batching={"max_total": N}` caps the tokens in both rows of all pairs."""

    _columns = ["prompt_ids", "chosen_ids", "rejected_ids"]  # noqa: RUF012

    _known_parents = (DPOTrainer,)
    _LOSS_METHODS = ("compute_loss", "_compute_loss")
    loss_types: list[str]
    loss_weights: list[Any]

    def _known_loss(self) -> Loss:
        kinds = set(self.loss_types)
        if kinds & _SORTING_LOSSES:
            return Loss.of(BATCH)
        if self._has_two_terms:
            return Loss({"preference": SAMPLES, "sft": _chosen_tokens})
        return Loss.of(_chosen_tokens if "sft" in kinds else SAMPLES)

    def _mixed_loss_name(self) -> str | None:
        # It then multiplies a mean over tokens by a mean over pairs.
        if "sft" in self.loss_types and self.args.use_weighting:  # type: ignore[attr-defined]
            return "DPOTrainer with 'sft' and use_weighting"
        stated = self._stated_loss
        if self._has_two_terms and self._users_loss_code() and not (stated and stated.has_terms):
            return "DPOTrainer with 'sft'"
        return None

    @property
    def _has_two_terms(self) -> bool:
        """Whether `compute_loss` returns a mean over pairs and one over tokens, as a dict."""
        kinds, stated = set(self.loss_types), self._stated_loss
        is_by_batch = kinds & _SORTING_LOSSES or (stated and stated.units == Loss.of(BATCH).units)
        return "sft" in kinds and len(kinds) > 1 and not is_by_batch

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute TRL's loss. With "sft" among others, return the terms "preference" and "sft"."""
        if not self._has_two_terms:
            return super().compute_loss(model, inputs, *args, **kwargs)
        # `DPOTrainer._compute_loss` (1.20) adds up each loss times its weight. With vectors as
        # weights, the sum is a vector too: all but "sft", "sft" alone, and nothing. A router's loss
        # is then added to all three.
        places = torch.eye(3, device=self.args.device)
        weights = [
            weight * places[1 if kind == "sft" else 0]
            for kind, weight in zip(self.loss_types, self.loss_weights, strict=True)
        ]
        with replaced(self, loss_weights=weights):
            result = super().compute_loss(model, inputs, *args, **kwargs)
        sums, *outputs = result if isinstance(result, tuple) else (result,)
        terms = {"preference": sums[0], "sft": sums[1] - sums[2]}
        return (terms, *outputs) if outputs else terms

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Run the reference model on as many pairs at a time as keep the cap, were all the largest.

        TRL gathers the values in the dataset's order, for which it needs one count on all ranks.
        """
        cap, sizes = self._batching.get("max_total"), self._measuring(dataset, {}).get("sizes")
        if isinstance(cap, int) and sizes is not None:
            batch_size = min(batch_size, max(cap // int(sizes.max()), 1))
        elif has_cap(self._batching):
            batch_size = 1
        return super()._precompute_ref_logps(dataset, name, batch_size)  # type: ignore[misc]

    def _units_of(self, figure: str, inputs: Any) -> Any:
        chosen, rejected = (rows.sum() for rows in inputs["completion_mask"][:, 1:].chunk(2))
        tokens = {"entropy": chosen + rejected, "mean_token_accuracy": chosen}
        tokens |= {"logits/chosen": chosen, "logits/rejected": rejected}
        return tokens.get(figure, len(inputs["completion_mask"]) // 2)


def _chosen_tokens(batch: Any) -> Any:
    """Count the tokens of the chosen completions, which are the first half of a batch's rows."""
    return batch["completion_mask"].chunk(2)[0][:, 1:].sum()


class EvenBatchRewardTrainer(_OnPairs, RewardTrainer):
    """TRL's `RewardTrainer`. `max_total` caps the tokens in both rows of all pairs."""

    _columns = ["chosen_ids", "rejected_ids"]  # noqa: RUF012
    _known_parents = (RewardTrainer,)

    def _units_of(self, figure: str, inputs: Any) -> Any:
        return len(inputs["input_ids"]) // 2
