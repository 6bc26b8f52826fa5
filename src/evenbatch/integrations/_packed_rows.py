"""A collator that lays samples end to end in rows."""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..padding import IGNORED
from ..planning import whole
from ..support import PlanError


@dataclasses.dataclass(frozen=True)
class PackedCollator:
    """Lays samples with `input_ids`, and `labels` if they differ, end to end in rows.

    The result goes into `model(**batch)`. It has positions that restart with each sample, no
    attention mask and `use_cache=False`, from which transformers keeps the samples apart, and the
    offsets that variable-length kernels need. No sample is asked to predict the next one's start.

    >>> batch = PackedCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist()
    ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]])

    Args:
        pad_to: the width of a row: the plan's `max_total`. By default, as little as will do.
        rows: the plan's `rows`. By default as few as `pad_to` needs, or else one.
        max_samples: with `pad_to`, the most samples in a batch. The offsets then have one length
            in all batches, as a compiled model prefers. Otherwise it is one of a few.
        pad_token_id: what padding holds. It never affects a sample.
        first_position: of each sample.
    """

    pad_to: int | None = None
    _: dataclasses.KW_ONLY
    rows: int | None = None
    max_samples: int | None = None
    pad_token_id: int = 0
    first_position: int = 0

    def __post_init__(self) -> None:
        for name, least in {"pad_to": 1, "rows": 1, "max_samples": 1, "first_position": 0}.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name), least))

    @staticmethod
    def measure(sample: Mapping[str, Any]) -> dict[str, int]:
        """Return a sample's sizes: "input_ids" for the cap, and "labels" for the weights."""
        ids, labels = _ids_and_labels(sample)
        return {"input_ids": len(ids), "labels": int((labels[1:] != IGNORED).sum())}

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        pairs = [pair for pair in map(_ids_and_labels, samples) if len(pair[0])]
        lengths = [len(ids) for ids, _ in pairs]
        width = self.pad_to or self._least_width(lengths)
        starts = _starts_in_rows(lengths, width)
        rows = (starts[-1] // width + 1) if starts else 1
        if max(lengths, default=0) > width or rows > (self.rows or rows):
            raise PlanError(
                f"{len(lengths)} samples of {sum(lengths):,} tokens, the longest of "
                f"{max(lengths):,}, do not fit {self.rows or 'any'} row(s) of {width:,}. Give the "
                f"plan max_total={width}, the collator's rows, and sizes that count every token."
            )
        rows = self.rows or rows
        ids = torch.full((rows * width,), self.pad_token_id)
        labels, positions = torch.full_like(ids, IGNORED), torch.zeros_like(ids)
        opens = torch.arange(rows * width) % width == 0
        for start, (own_ids, own_labels) in zip(starts, pairs, strict=True):
            stop = start + len(own_ids)
            ids[start:stop], labels[start + 1 : stop] = own_ids, own_labels[1:]
            positions[start:stop] = torch.arange(len(own_ids))
            opens[start] = True
            opens[stop : stop + 1] = True  # a row's padding is one more sequence
        offsets = self._offsets(opens, rows, len(lengths))
        longest = width if self.pad_to else int(offsets.diff().max())
        return {
            "input_ids": ids.view(rows, width),
            "labels": labels.view(rows, width),
            "position_ids": positions.view(rows, width) + self.first_position,
            "seq_idx": (opens.cumsum(0) - 1).int().view(rows, width),
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # with a cache, transformers lets the samples see each other
        }

    def _least_width(self, lengths: list[int]) -> int:
        """Return the narrowest width at which the samples fit into the rows."""

        def suffices(width: int) -> bool:
            return _starts_in_rows(lengths, width)[-1] < width * (self.rows or 1)

        if not lengths:
            return 1
        return bisect.bisect(range(sum(lengths)), False, max(lengths), key=suffices)

    def _offsets(self, opens: torch.Tensor, rows: int, samples: int) -> torch.Tensor:
        """Return where each sequence starts and the last ends. With `pad_to`, empty ones follow."""
        starts = opens.nonzero().flatten()
        if samples > (self.max_samples or samples):
            raise PlanError(
                f"A batch has {samples} samples, above the collator's max_samples="
                f"{self.max_samples}. Give the plan the same max_samples."
            )
        # flash-attention's backward pass allocates 128 tokens for each sequence, even an empty one.
        next_power_of_two = 1 << (len(starts) - 1).bit_length()
        room = self.max_samples + rows if self.max_samples else next_power_of_two
        offsets = torch.full(
            ((room if self.pad_to else len(starts)) + 1,), len(opens), dtype=torch.int32
        )
        offsets[: len(starts)] = starts
        return offsets


def unpadded(collator: PackedCollator) -> PackedCollator:
    """Return the collator without its fixed shape, which trials and evaluation do not need."""
    return dataclasses.replace(collator, pad_to=None, rows=None, max_samples=None)


def _ids_and_labels(sample: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sample's tokens and labels as flat tensors, without any padding."""
    if "input_ids" not in sample:
        raise PlanError(f"A sample needs input_ids, and has {list(sample)}. Tokenize it first.")
    ids = torch.as_tensor(sample["input_ids"], dtype=torch.int64)
    labels = (
        ids
        if sample.get("labels") is None
        else torch.as_tensor(sample["labels"], dtype=torch.int64)
    )
    if ids.ndim != 1 or labels.shape != ids.shape:
        raise PlanError(
            f"A sample has input_ids of shape {tuple(ids.shape)} and labels of "
            f"{tuple(labels.shape)}. Give one flat sequence, with a label for each token."
        )
    if sample.get("attention_mask") is not None:  # it was padded when it was tokenized
        real = torch.as_tensor(sample["attention_mask"]) != 0
        return ids[real], labels[real]
    return ids, labels


def _starts_in_rows(lengths: list[int], width: int) -> list[int]:
    """Return where each sample starts, counted through all rows.

    Each row takes the next samples for as long as they fit.
    """
    starts, end = [], 0
    for length in lengths:
        if end % width + length > width:
            end += -end % width
        starts.append(end)
        end += length
    return starts
