"""TRL's trainers, with planned batches. Their arguments are TRL's and `EvenBatchTrainer`'s.

Each class tells `EvenBatchTrainer` what TRL's loss is a mean over, and how large a sample is in a
batch. It also combines TRL's logged figures, such as its accuracy, over batches of unequal size.

- figure: a number that is logged beside the loss, such as an accuracy.
- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- pair: a chosen and a rejected text, which are one sample and take two rows of a batch.
- cap: the limit on a batch's total size, such as `max_total` tokens.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
- replica: one copy of the model. Under tensor parallelism, several processes share one.
- virtual tokens: those that PEFT learns and puts before each row.
"""

import collections
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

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
if TYPE_CHECKING:  # TRL need not be installed where the types are checked
    from transformers import Trainer as DPOTrainer
    from transformers import Trainer as RewardTrainer
    from transformers import Trainer as SFTTrainer
else:
    from trl import DPOTrainer, RewardTrainer, SFTTrainer

__all__ = ["EvenBatchDPOTrainer", "EvenBatchRewardTrainer", "EvenBatchSFTTrainer"]

_TOKENS = "num_tokens"  # TRL's one figure that is a total
_EXTREMES = {"min_reward": min, "max_reward": max}  # all its other figures are means
_SORTING_LOSSES = {"aot", "aot_unpaired"}  # those of DPO that compare a batch's pairs


class _Figure(NamedTuple):
    """One of TRL's figures in one batch: its value, and how many things that is a mean over."""

    value: float
    units: Any  # a number, or a tensor on the device


class _WithExactFigures(EvenBatchTrainer):
    """Logs TRL's figures as one process would, with each step as one batch.

    TRL gathers them in every batch, and logs the mean of the batches' means. That fails where the
    ranks' counts differ, and depends on the batching. Here each rank keeps its own until a log.
    """

    # These are TRL's. For "train" and "eval", `_metrics` has a list of values for each figure.
    _metrics: Any
    _total_train_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # For each mode and figure's name: that figure in each batch since the last log.
        self._figures: dict[str, dict[str, list[_Figure]]] = {"train": {}, "eval": {}}
        self._new_tokens = 0
        super().__init__(*args, **kwargs)

    def _units_of(self, figure: str, inputs: Any) -> Any:
        """Return how many things of a batch this figure is a mean over. It may be a tensor."""
        raise NotImplementedError

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute TRL's loss with nothing gathered, and keep the figures that it notes."""
        batch = dict(inputs)  # TRL may take entries out
        mode = self._mode
        # TRL writes this batch's figures and tokens into empty stand-ins for its own records.
        noted: Any = {name: collections.defaultdict(list) for name in self._figures}
        with (
            replaced(self.accelerator, gather=_unchanged, gather_for_metrics=_unchanged),
            replaced(self, _metrics=noted, _total_train_tokens=0),
        ):
            result = super().compute_loss(model, inputs, *args, **kwargs)
            tokens = self._total_train_tokens
        if not self._is_on_filler:
            self._new_tokens += tokens
            for name in noted[mode].keys() - {_TOKENS}:  # each has a list: take its latest value
                figure = _Figure(noted[mode][name][-1], self._units_of(name, batch))
                self._figures[mode].setdefault(name, []).append(figure)
        return result

    def _combine_figures(self, mode: str) -> None:
        """Combine all ranks' figures since the last log, for TRL to add to the next one."""
        by_process = gathered((_on_host(self._figures[mode]), self._new_tokens))
        # The processes of one replica hold the same batches.
        processes_per_replica = len(by_process) // data_parallel_ranks(self.accelerator)[0]
        self._total_train_tokens += sum(tokens for _, tokens in by_process) // processes_per_replica
        self._figures[mode] = {}
        self._new_tokens = 0
        # TRL logs the mean of each list, so each gets the combined value as its only entry.
        for name in sorted({name for figures, _ in by_process for name in figures}):
            batches = [batch for figures, _ in by_process for batch in figures.get(name, ())]
            self._metrics[mode][name] = [_combined(name, batches)]
            self._metrics[mode][_TOKENS] = [self._total_train_tokens]

    @property
    def _mode(self) -> str:
        """The key under which TRL keeps its figures just now: "train" or "eval", by the model."""
        return "train" if getattr(self.model, "training", False) else "eval"


def _unchanged(value: Any) -> Any:
    """Return the value as it is, in place of gathering it from all ranks."""
    return value


def _on_host(figures: dict[str, list[_Figure]]) -> dict[str, list[_Figure]]:
    """Read the batches' units from their device. That waits for it, so it is left for a log."""
    return {
        name: [_Figure(value, int(units)) for value, units in batches]
        for name, batches in figures.items()
    }


def _combined(figure: str, batches: list[_Figure]) -> float:
    """Return a figure of all the batches together, from each one's value and units."""
    values, units = np.transpose(batches)
    if figure in _EXTREMES:
        return float(_EXTREMES[figure](values))
    counted = units > 0  # a mean of nothing is NaN
    return float(values[counted] @ units[counted] / max(units.sum(), 1))  # 0 if none has any


class EvenBatchSFTTrainer(_WithExactFigures, SFTTrainer):
    """TRL's `SFTTrainer`. `batching={"max_total": N}` caps a batch's tokens, padding included."""

    _known_parents = (SFTTrainer,)

    def _known_loss(self) -> Loss:
        """Return TRL's loss: a mean over the labels that are predicted."""
        # After virtual tokens, a row's first label is predicted too.
        return Loss.of(LABELS if has_prompt_in_rows(self) else SHIFTED_LABELS)

    def _known_padding(self) -> dict[str, Any]:
        """Return the options for padded batches, if the collator is one of TRL's that pads."""
        # TRL's collator for text is known by its attribute `padding_free`.
        is_trls = self._has_images or hasattr(self.data_collator, "padding_free")
        if not is_trls or is_known_to_pack(self.data_collator):
            return {}
        return {"padded": True, "pad_to_multiple_of": self._pad_to_multiple_of}

    def _default_measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the option that gives the sizes. Samples with images go through the collator."""
        if self._has_images:  # only the collator turns an image into tokens
            measuring: dict[str, Any] = {
                "measure": functools.partial(_tokens_after, self.data_collator)
            }
            if "cache" not in options and not self._is_streamed(dataset):
                measuring["cache"] = self._cache_name_for(dataset)
            return measuring
        return super()._default_measuring(dataset, options)

    def _with_defaults(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return a dataset's options, with a cap that leaves room for the collator's rounding."""
        options = super()._with_defaults(dataset, options)
        cap = options.get("max_total")
        multiple = self._pad_to_multiple_of
        # Without padding, the collator rounds the batch's one row up to the multiple.
        if getattr(self.data_collator, "padding_free", False) and multiple and isinstance(cap, int):
            rounded_down = cap // multiple * multiple
            if rounded_down:  # a cap below the multiple would become 0, and so is left as it is
                options["max_total"] = rounded_down
        return options

    def _check_packing(self, model: Any, collate: Any) -> None:
        """Check the rows that TRL's collator makes, as its loss hands them to the model."""

        def packed(samples: list[Any]) -> Any:
            # Under TRL's own `packing`, a sample is a pack already, and says where its parts end.
            # With `padding_free` off, the collator would give each a row, so join them into one.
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
        """Return the batch's predicted labels, which each of SFT's figures is a mean over."""
        return self._known_loss().counts_in(inputs, {})[WHOLE]

    @property
    def _has_images(self) -> bool:
        """Whether the collator is TRL's for models of vision and language."""
        return is_a(
            self.data_collator, "trl.trainer.sft_trainer", "DataCollatorForVisionLanguageModeling"
        )

    def _cache_name_for(self, dataset: Any) -> str | bool:
        """Return the option `cache` for sizes that are measured through the collator.

        That is a name made from the dataset and the collator. If the collator runs the user's code,
        which such a name would not follow, it is the default, True.
        """
        from datasets.fingerprint import Hasher  # by which `Dataset.map` knows a processor again

        collator: Any = self.data_collator
        parts = collator, collator.processor, *attributes_of(collator.processor).values()
        packages = {package_of(type(part)) for part in parts if part is not None}
        if not packages <= {"trl", "transformers", "builtins"}:
            return True
        return cache_name_for(dataset, "tokens", Hasher.hash(collator))

    @property
    def _pad_to_multiple_of(self) -> int | None:
        return getattr(self.data_collator, "pad_to_multiple_of", None)


def _tokens_after(collator: Any, sample: Any) -> int:
    """Return the number of tokens that the collator makes of one sample."""
    return int(collator([dict(sample)])["input_ids"].shape[1])


class _OnPairs(_WithExactFigures):
    """A trainer whose sample is a chosen and a rejected text, each in a row of its own."""

    # The columns of tokens: first any that both rows begin with, then the chosen and the rejected.
    _columns: list[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("batching", {}).get("shapes"):
            raise PlanError(
                f"{type(self).__name__} cannot take fixed shapes, since its loss would count the "
                "empty rows. Remove shapes. For fewer widths, set pad_to_multiple_of in its config."
            )
        super().__init__(*args, **kwargs)

    def _known_loss(self) -> Loss:
        """Return TRL's loss: a mean over the pairs."""
        return Loss.of(SAMPLES)

    def _known_padding(self) -> dict[str, Any]:
        """Return the options for padded batches. The sizes are rounded to the multiple already."""
        return {"padded": True}

    def _default_measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the option that gives each pair's size: the tokens in both of its rows."""
        if self._is_streamed(dataset):
            return {
                "measure": functools.partial(_tokens_in_pair, self.data_collator, self._columns)
            }
        if not set(self._columns) <= set(columns_of(dataset)):
            return super()._default_measuring(dataset, options)
        lengths: Any = sizes_of(dataset, column=self._columns)
        return {"sizes": _tokens_in_rows(self.data_collator, [lengths[n] for n in self._columns])}


def _tokens_in_rows(collator: Any, lengths: list[Any]) -> Any:
    """Return the tokens in a pair's two rows, each as wide as the collator makes the longer one.

    `lengths` has a length, or an array of them, for each of `_OnPairs._columns`.
    """
    *shared, chosen, rejected = lengths
    width = sum(shared) + np.maximum(chosen, rejected)
    if longest := getattr(collator, "max_length", None):  # it cuts longer rows off
        width = np.minimum(width, longest)
    multiple = getattr(collator, "pad_to_multiple_of", None) or 1
    return 2 * multiple * ceil_div(width, multiple)  # two rows, each rounded up to the multiple


def _tokens_in_pair(collator: Any, columns: list[str], sample: Any) -> Any:
    """Return the tokens in the two rows of one streamed pair."""
    return _tokens_in_rows(collator, [len(sample[name]) for name in columns])


class EvenBatchDPOTrainer(_OnPairs, DPOTrainer):
    """TRL's `DPOTrainer`. `batching={"max_total": N}` caps the tokens in both rows of all pairs."""

    _columns = ["prompt_ids", "chosen_ids", "rejected_ids"]  # noqa: RUF012

    _known_parents = (DPOTrainer,)
    _LOSS_METHODS = ("compute_loss", "_compute_loss")
    loss_types: list[str]
    loss_weights: list[Any]

    def _known_loss(self) -> Loss:
        """Return DPO's loss: a mean over the pairs, but for "sft" over the chosen tokens."""
        kinds = set(self.loss_types)
        if kinds & _SORTING_LOSSES:
            return Loss.of(BATCH)
        if self._has_two_terms:
            return Loss({"preference": SAMPLES, "sft": _chosen_tokens})
        return Loss.of(_chosen_tokens if "sft" in kinds else SAMPLES)

    def _mixed_loss_name(self) -> str | None:
        """Return the name of this loss if it has an "sft" part that cannot be weighted apart."""
        # With use_weighting, TRL multiplies a mean over tokens by a mean over pairs.
        if "sft" in self.loss_types and self.args.use_weighting:  # type: ignore[attr-defined]
            return "DPOTrainer with 'sft' and use_weighting"
        from_argument = self._loss_from_argument
        has_unit_for_each_term = from_argument is not None and from_argument.has_terms
        # The user's code stands between our terms and the weights, so the user must name the units.
        if self._has_two_terms and self._users_loss_code() and not has_unit_for_each_term:
            return "DPOTrainer with 'sft'"
        return None

    @property
    def _has_two_terms(self) -> bool:
        """Whether `compute_loss` returns a mean over pairs and one over tokens, as a dict."""
        kinds = set(self.loss_types)
        from_argument = self._loss_from_argument
        has_unit_batch = from_argument is not None and from_argument.units == {WHOLE: BATCH}
        # Under the unit "batch" all batches count equally, so the terms need not be told apart.
        is_by_batch = has_unit_batch or bool(kinds & _SORTING_LOSSES)
        return "sft" in kinds and len(kinds) > 1 and not is_by_batch

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute TRL's loss. With "sft" among others, return the terms "preference" and "sft"."""
        if not self._has_two_terms:
            return super().compute_loss(model, inputs, *args, **kwargs)
        # `DPOTrainer._compute_loss` (1.20) adds up each loss times its weight. With vectors as
        # weights, the sum is a vector too: all losses but "sft", "sft" alone, and no loss. TRL then
        # adds a router's loss to all three, so the third entry is that loss by itself.
        to_preference, to_sft, _ = torch.eye(3, device=self.args.device)
        weights = [
            weight * (to_sft if kind == "sft" else to_preference)
            for kind, weight in zip(self.loss_types, self.loss_weights, strict=True)
        ]
        with replaced(self, loss_weights=weights):
            result = super().compute_loss(model, inputs, *args, **kwargs)
        sums, *outputs = result if isinstance(result, tuple) else (result,)
        preference, sft, router = sums[0], sums[1], sums[2]
        terms = {"preference": preference, "sft": sft - router}  # the router's counts once
        return (terms, *outputs) if outputs else terms

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Let TRL run its reference model, in batches that are small enough to keep the cap.

        TRL gathers the values in the dataset's order, for which it needs one count on all ranks. So
        the count is the one that would fit if all pairs were the largest.
        """
        cap = self._batching.get("max_total")
        sizes = self._default_measuring(dataset, {}).get("sizes")
        if isinstance(cap, int) and sizes is not None:
            pairs_in_cap = max(cap // int(sizes.max()), 1)  # a pair above the cap still has to run
            batch_size = min(batch_size, pairs_in_cap)
        elif has_cap(self._batching):  # without sizes or a plain number, only one pair is safe
            batch_size = 1
        return super()._precompute_ref_logps(dataset, name, batch_size)  # type: ignore[misc]

    def _units_of(self, figure: str, inputs: Any) -> Any:
        """Return what a figure of DPO is a mean over in a batch: some tokens, or else the pairs."""
        # The chosen rows come first, then the rejected. No row's first token is predicted.
        chosen, rejected = (rows.sum() for rows in inputs["completion_mask"][:, 1:].chunk(2))
        tokens_by_figure = {
            "entropy": chosen + rejected,
            "mean_token_accuracy": chosen,
            "logits/chosen": chosen,
            "logits/rejected": rejected,
        }
        pairs = len(inputs["completion_mask"]) // 2
        return tokens_by_figure.get(figure, pairs)


def _chosen_tokens(batch: Any) -> Any:
    """Count the tokens of the chosen completions, which are the first half of a batch's rows."""
    # No row's first token is predicted.
    return batch["completion_mask"].chunk(2)[0][:, 1:].sum()


class EvenBatchRewardTrainer(_OnPairs, RewardTrainer):
    """TRL's `RewardTrainer`. `max_total` caps the tokens in both rows of all pairs."""

    _columns = ["chosen_ids", "rejected_ids"]  # noqa: RUF012
    _known_parents = (RewardTrainer,)

    def _units_of(self, figure: str, inputs: Any) -> Any:
        """Return the batch's pairs, which each figure is a mean over."""
        return len(inputs["input_ids"]) // 2
