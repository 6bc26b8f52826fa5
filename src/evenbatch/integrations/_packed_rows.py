"""`PackedCollator`, which lays samples end to end in rows, in place of padding each.

It makes the batches of a plan without `padded`. `_packing_check` tests that a model keeps the
samples of such a row apart.

- sequence: a stretch of a row that attends only to itself: a sample, or the padding at its end.
- offsets: where each sequence starts, counted through all rows, and where the last one ends.
"""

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
        first_position: the position of each sample's first token.
    """

    pad_to: int | None = None
    _: dataclasses.KW_ONLY
    rows: int | None = None
    max_samples: int | None = None
    pad_token_id: int = 0
    first_position: int = 0

    def __post_init__(self) -> None:
        """Raise `PlanError` unless the arguments are whole numbers in their range."""
        for name, least in {"pad_to": 1, "rows": 1, "max_samples": 1, "first_position": 0}.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name), least))

    @staticmethod
    def measure(sample: Mapping[str, Any]) -> dict[str, int]:
        """Return a sample's sizes: "input_ids" for the cap, and "labels" for the weights."""
        ids, labels = _ids_and_labels(sample)
        return {"input_ids": len(ids), "labels": int((labels[1:] != IGNORED).sum())}

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the samples as one batch, or raise `PlanError` if they do not fit its rows.

        Samples keep their order, and none is split between rows. Those without tokens are left out.
        """
        ids_and_labels = [pair for pair in map(_ids_and_labels, samples) if len(pair[0])]
        lengths = [len(ids) for ids, _ in ids_and_labels]
        width = self.pad_to or self._least_width(lengths)
        starts = _starts_in_rows(lengths, width)  # as indices into all rows, laid end to end
        needed_rows = (starts[-1] // width + 1) if starts else 1
        rows = self.rows or needed_rows
        if max(lengths, default=0) > width or needed_rows > rows:
            raise PlanError(
                f"{len(lengths)} samples of {sum(lengths):,} tokens, the longest of "
                f"{max(lengths):,}, do not fit {self.rows or 'any'} row(s) of {width:,}. Give the "
                f"plan max_total={width}, the collator's rows, and sizes that count every token."
            )

        # All rows are filled as one flat array.
        ids = torch.full((rows * width,), self.pad_token_id)
        labels = torch.full_like(ids, IGNORED)
        positions = torch.zeros_like(ids)
        is_start = torch.arange(rows * width) % width == 0  # each row begins a sequence
        for start, (sample_ids, sample_labels) in zip(starts, ids_and_labels, strict=True):
            stop = start + len(sample_ids)
            ids[start:stop] = sample_ids
            # The first label stays ignored, or the sample before would have to predict it.
            labels[start + 1 : stop] = sample_labels[1:]
            positions[start:stop] = torch.arange(len(sample_ids))
            is_start[start] = True
            # What follows the sample starts a sequence too, even if it is padding. Unlike an index,
            # the slice does nothing where the sample ends the last row.
            is_start[stop : stop + 1] = True
        offsets = self._offsets(is_start, rows, len(lengths))
        # The kernels need only an upper bound on a sequence's length. With `pad_to` it is the same
        # in all batches, so that a compiled model need not be compiled again.
        longest = width if self.pad_to else int(offsets.diff().max())
        return {
            "input_ids": ids.view(rows, width),
            "labels": labels.view(rows, width),
            "position_ids": positions.view(rows, width) + self.first_position,
            # The number of each token's sequence, for layers such as Mamba's.
            "seq_idx": (is_start.cumsum(0) - 1).int().view(rows, width),
            # For flash attention, whose queries (q) and keys (k) are the same tokens here.
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # with a cache, transformers lets the samples see each other
        }

    def _least_width(self, lengths: list[int]) -> int:
        """Return the narrowest width at which the samples fit into the rows."""

        def suffices(width: int) -> bool:
            """Return whether the last sample starts within the rows, and so all fit."""
            return _starts_in_rows(lengths, width)[-1] < width * (self.rows or 1)

        if not lengths:
            return 1
        # The first width that suffices, from the longest sample up to the sum of all.
        return bisect.bisect(range(sum(lengths)), False, lo=max(lengths), key=suffices)

    def _offsets(self, is_start: torch.Tensor, rows: int, samples: int) -> torch.Tensor:
        """Return where each sequence starts, and where the last one ends.

        With `pad_to`, empty sequences follow, so that the result has one of only a few lengths.
        This raises `PlanError` if there are more `samples` than `max_samples`.
        """
        starts = is_start.nonzero().flatten()
        if self.max_samples and samples > self.max_samples:
            raise PlanError(
                f"A batch has {samples} samples, above the collator's max_samples="
                f"{self.max_samples}. Give the plan the same max_samples."
            )
        if not self.pad_to:
            sequences = len(starts)
        elif self.max_samples:
            sequences = self.max_samples + rows  # each row's padding is a sequence too
        else:
            # Only the next power of two: flash-attention's backward pass allocates 128 tokens for
            # each sequence, even an empty one.
            sequences = 1 << (len(starts) - 1).bit_length()
        offsets = torch.full((sequences + 1,), len(is_start), dtype=torch.int32)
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
    labels = ids
    if sample.get("labels") is not None:
        labels = torch.as_tensor(sample["labels"], dtype=torch.int64)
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
    starts = []
    end = 0
    for length in lengths:
        if end % width + length > width:
            end += -end % width  # on to the start of the next row
        starts.append(end)
        end += length
    return starts
