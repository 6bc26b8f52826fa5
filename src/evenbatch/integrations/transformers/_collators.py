"""Find out whether a trainer's collator pads samples, or packs several into a row.

`_batching` needs that to count padding, `_steps` to check packed rows, and `_evaluating` to tell
outputs apart by sample.

- cap: the limit on a batch's total size, such as `max_total` tokens.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...planning import ceil_div
from ...sizes import random_state_kept
from ...support import is_a
from .._packed_rows import PackedCollator
from ._units import Batch

Collate = Callable[[list[Any]], Any]

_NO_LENGTH = 10**9  # a tokenizer without a longest length gives a far larger number


def is_known_to_pack(collator: Any) -> bool:
    """Return whether a library's collator lays samples end to end."""
    if is_a(collator, "trl.trainer.sft_trainer", "DataCollatorForLanguageModeling"):
        return bool(collator.padding_free)
    flattens = is_a(collator, "transformers.data.data_collator", "DataCollatorWithFlattening")
    return flattens or isinstance(collator, PackedCollator)


def padding_of(collator: Any) -> dict[str, Any]:
    """Return the options under which this collator's batches keep a cap.

    Any collator is taken to pad unless it is known not to: a padded cap also holds if it packs.
    """
    if is_known_to_pack(collator):
        return {}
    multiple = getattr(collator, "pad_to_multiple_of", None)
    # transformers' collators then give every row one width, which is like rounding up to it.
    if getattr(collator, "padding", None) == "max_length":
        tokenizer = getattr(collator, "tokenizer", None)
        width = getattr(collator, "max_length", None) or getattr(tokenizer, "model_max_length", 0)
        # If the width is known, round it up to the collator's own multiple, as the collator does.
        if 0 < width < _NO_LENGTH:
            multiple = multiple or 1
            multiple = ceil_div(width, multiple) * multiple
    return {"padded": True, "pad_to_multiple_of": multiple}


def is_packed(batch: Any, samples: int) -> bool | None:
    """Return whether a batch has several samples in a row, or None if one sample cannot show it."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get("input_ids"), torch.Tensor):
        return False
    if "cu_seq_lens_q" in batch:  # where each packed sample begins, for flash attention
        return True
    if samples == 1:
        return None
    tokens = batch["input_ids"]
    return tokens.ndim == 2 and len(tokens) < samples  # fewer rows than samples


def collated_without_side_effects(collate: Collate, samples: list[Any], seed: int = 0) -> Batch:
    """Collate the samples under a seed, and leave them and all random states as they were."""
    with random_state_kept(collate):
        torch.default_generator.manual_seed(seed)
        # Some collators edit the samples that they are given.
        return dict(collate([dict(each) if isinstance(each, dict) else each for each in samples]))


def makes_rows(collate: Collate, samples: list[Any]) -> bool:
    """Return whether the collated samples each have a row of their own."""
    return has_rows(collated_without_side_effects(collate, samples), len(samples))


def has_rows(batch: Batch, samples: int) -> bool:
    """Return whether every array in a batch has one row for each of its samples."""
    # Tensors without a dimension and strings have `__len__` too, but no rows.
    arrays = [entry for entry in batch.values() if hasattr(entry, "__len__")]
    arrays = [
        entry for entry in arrays if getattr(entry, "ndim", 1) > 0 and not isinstance(entry, str)
    ]
    return bool(arrays) and all(
        isinstance(entry, (torch.Tensor, list)) and len(entry) == samples for entry in arrays
    )
