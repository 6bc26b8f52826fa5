"""TRL's trainers, with planned batches. Their arguments are TRL's and `EvenBatchTrainer`'s."""

import collections
import functools
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from ..planning import ceil_div
from ..sizes import sizes_of
from ..support import check_trainer, gathered, replaced
from ._reduction import SAMPLES, SHIFTED_LABELS, count_in
from .transformers import EvenBatchTrainer

check_trainer("trl", {f"trl:{name}Trainer.compute_loss": ("inputs",) for name in ("SFT", "DPO")})
if TYPE_CHECKING:
    from transformers import Trainer as DPOTrainer
    from transformers import Trainer as SFTTrainer
else:
    from trl import DPOTrainer, SFTTrainer

__all__ = ["EvenBatchDPOTrainer", "EvenBatchSFTTrainer"]

_TOKENS = "num_tokens"  # TRL's one figure that is a total, and no mean
_PAIR = ["prompt_ids", "chosen_ids", "rejected_ids"]
_LOSSES_OF_A_BATCH = {"aot", "aot_unpaired", "sft"}  # they are no mean over pairs


class _WithExactFigures(EvenBatchTrainer):
    """TRL gathers its figures in every batch, and logs the mean of the batches' means.

    That fails where the ranks' counts differ, and depends on the batching. Here each rank keeps
    sums and counts, which are added up when they are logged.
    """

    _metrics: Any
    _total_train_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._sums: dict[str, dict[str, Any]] = {"train": {}, "eval": {}}
        self._new_tokens = 0
        super().__init__(*args, **kwargs)

    def _units_of(self, figure: str, inputs: Any) -> int:
        """How many things this figure is a mean over."""
        raise NotImplementedError

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        batch, mode = dict(inputs), self._mode
        figures: Any = {name: collections.defaultdict(list) for name in self._sums}
        with (
            replaced(self.accelerator, gather=_unchanged, gather_for_metrics=_unchanged),
            replaced(self, _metrics=figures, _total_train_tokens=0),
        ):
            result = super().compute_loss(model, inputs, *args, **kwargs)
            tokens = self._total_train_tokens
        if self._batch_counts():
            self._new_tokens += tokens
            sums = self._sums[mode]
            for name in figures[mode].keys() - {_TOKENS}:
                mean, units = figures[mode][name][-1], self._units_of(name, batch)
                sums[name] = sums.get(name, 0) + np.array([mean * units, units])
        return result

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if any(name.endswith(("loss", "runtime")) for name in logs):  # all ranks log those
            mode = self._mode
            ranks = gathered((self._sums[mode], self._new_tokens), None)
            self._total_train_tokens += sum(tokens for _, tokens in ranks)
            self._sums[mode], self._new_tokens = {}, 0
            for name in sorted({name for sums, _ in ranks for name in sums}):
                total, units = np.sum([sums[name] for sums, _ in ranks if name in sums], axis=0)
                self._metrics[mode][name] = [float(total / max(units, 1))]
                self._metrics[mode][_TOKENS] = [self._total_train_tokens]
        super().log(logs, *args, **kwargs)

    @property
    def _mode(self) -> str:
        return "train" if getattr(self.model, "training", False) else "eval"


def _unchanged(value: Any) -> Any:
    return value


class EvenBatchSFTTrainer(_WithExactFigures, SFTTrainer):
    """TRL's `SFTTrainer`. `batching={"max_total": N}` caps a batch's tokens, padding included."""

    def _default_batching(self) -> dict[str, Any]:
        if getattr(self.data_collator, "padding_free", True):
            return {}
        multiple = getattr(self.data_collator, "pad_to_multiple_of", None)
        return {"padded": True, "pad_to_multiple_of": multiple}

    def _units_of(self, figure: str, inputs: Any) -> int:
        return count_in(inputs, SHIFTED_LABELS)


class EvenBatchDPOTrainer(_WithExactFigures, DPOTrainer):
    """TRL's `DPOTrainer`. `batching={"max_total": N}` caps the tokens in both rows of all pairs."""

    def __init__(self, *args: Any, loss_unit: str = SAMPLES, **kwargs: Any) -> None:
        super().__init__(*args, loss_unit=loss_unit, **kwargs)
        if odd := sorted(_LOSSES_OF_A_BATCH & set(getattr(self, "loss_types", ()))):
            warnings.warn(
                f"The loss {odd} is no mean over pairs, so it depends on which pairs share a "
                "batch. Each batch is weighted by its pairs.",
                stacklevel=2,
            )

    def _default_batching(self) -> dict[str, Any]:
        return {"padded": True}

    def _sizes_in(self, dataset: Any) -> Any:
        if not set(_PAIR) <= set(getattr(dataset, "column_names", None) or ()):
            return None
        return _pair_tokens(self.data_collator, sizes_of(dataset, column=_PAIR))

    def _measure(self) -> Any:
        return functools.partial(_tokens_in_pair, self.data_collator)

    def _units_of(self, figure: str, inputs: Any) -> int:
        chosen, rejected = (int(rows.sum()) for rows in inputs["completion_mask"][:, 1:].chunk(2))
        tokens = {"entropy": chosen + rejected, "mean_token_accuracy": chosen}
        tokens |= {"logits/chosen": chosen, "logits/rejected": rejected}
        return tokens.get(figure, len(inputs["completion_mask"]) // 2)


def _pair_tokens(collator: Any, lengths: Any) -> Any:
    """Two rows, each as wide as the collator makes the longer one."""
    prompt, chosen, rejected = (lengths[name] for name in _PAIR)
    width = prompt + np.maximum(chosen, rejected)
    if longest := getattr(collator, "max_length", None):
        width = np.minimum(width, longest)
    multiple = getattr(collator, "pad_to_multiple_of", None) or 1
    return 2 * multiple * ceil_div(width, multiple)


def _tokens_in_pair(collator: Any, sample: Any) -> Any:
    return _pair_tokens(collator, {name: len(sample[name]) for name in _PAIR})
