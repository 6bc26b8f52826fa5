"""The loader of a Trainer's planned or streamed batches, which checks each against the cap.

`_batching` makes it. In training a `Feed` reads it, and otherwise an `Evaluation`.

- cap: the limit on a batch's total size, such as `max_total` tokens.
- `PLAIN`: the name of a size, or of a cap, that the user has given without a name.
- source: gives this rank's batches, from a plan or a stream, and keeps the position in them.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...loader import WeightedLoader, source_of
from ...planning import PLAIN, ceil_div
from ...serving import BatchInfo, PaddingWatch, padding_advice
from ...support import PlanError
from ._collators import Collate, is_packed
from ._units import Sizes


@dataclasses.dataclass(frozen=True)
class VirtualTokens:
    """The tokens that PEFT puts before each row. The plan counts them, and no batch shows them.

    Attributes:
        count: the number of such tokens in each row.
        added: what has been added to each sample's sizes for them, by the size's name.
    """

    count: int = 0
    added: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def under(cls, count: int, options: Mapping[str, Any]) -> "VirtualTokens":
        """Return `count` tokens a row, which count towards each cap among the options."""
        cap = options.get("max_total")
        multiple = options.get("pad_to_multiple_of") or 1
        if not (count and cap):  # no tokens, or no cap for them to count towards
            return cls()
        # The collator rounds a row up before they are added. Whole multiples leave room for that.
        added = ceil_div(count, multiple) * multiple
        capped_names = list(cap) if isinstance(cap, Mapping) else [PLAIN]
        return cls(count, dict.fromkeys(capped_names, added))

    def added_to(self, sizes: Any) -> Any:
        """Return a size or an array of sizes, or a dict of either, with these tokens counted."""
        if isinstance(sizes, Mapping):
            return {name: size + self._amount_for(name, sizes) for name, size in sizes.items()}
        return sizes + self.added.get(PLAIN, 0)

    def taken_from(self, sizes: Sizes) -> Sizes:
        """Return the samples' own sizes, from those that were planned."""
        if not self.count:
            return sizes
        return {name: [n - self._amount_for(name, sizes) for n in sizes[name]] for name in sizes}

    def _amount_for(self, name: str, sizes: Mapping[str, Any]) -> int:
        """Return what is added to the size `name`, which is one of `sizes`."""
        if name in self.added:
            return self.added[name]
        if len(sizes) == 1:  # a plain cap is for the only size, whatever that is called
            return self.added.get(PLAIN, 0)
        return 0


class TrainerLoader:
    """Yields batches with their `BatchInfo`, and has the attributes of the DataLoader inside.

    Attributes:
        collate_fn: the trainer's collator, as that DataLoader calls it.
        check: what to do about a batch above the cap: "error", "warn", or None for nothing.
        column: the dataset's column that the user has named as the size, if any.
        has_sizes: the samples' sizes are known. Otherwise each is planned as 1.
    """

    has_sizes = True

    def __init__(
        self, loader: DataLoader[Any], virtual: VirtualTokens, check: str | None, column: Any = None
    ) -> None:
        self.loader = loader
        self.virtual = virtual
        self.check = check
        self.column = column
        self.source = source_of(WeightedLoader(loader, "step", spot_check=False))
        self.collate_fn: Collate = loader.collate_fn
        self._padding_watch = PaddingWatch()

    def __getattr__(self, name: str) -> Any:
        """Give the DataLoader's attributes, such as `dataset`."""
        if name == "loader":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[tuple[Any, BatchInfo]]:
        options = self.source.options  # a stream works these out at each call
        for batch, info in self.source.pairs():
            if self.check and options.max_total:
                self._check_against_cap(batch, info, options)
            yield batch, info

    def sizes_in(self, info: BatchInfo) -> Sizes:
        """Return the sizes of a batch's samples, without virtual tokens."""
        return self.virtual.taken_from(info.sizes)

    def _check_against_cap(self, batch: Any, info: BatchInfo, options: Any) -> None:
        """Raise `PlanError` if a batch's `input_ids` have more tokens than the cap allows.

        Where the cap may be in another unit, or leaves padding out, `PaddingWatch` only warns.
        """
        name = "input_ids" if "input_ids" in options.max_total else PLAIN
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        cap_is_on_tokens = isinstance(tokens, torch.Tensor) and name in options.max_total
        if cap_is_on_tokens and isinstance(self.column, str) and self.column != "input_ids":
            # If the batch has the column that the user named, the cap is on that entry instead.
            cap_is_on_tokens = self.column not in batch
        # With padded=False and a collator that pads, the user has chosen not to count the padding.
        cap_counts_every_token = options.padded or is_packed(batch, len(info.indices))
        may_refuse = cap_is_on_tokens and cap_counts_every_token and self.check == "error"
        if tokens is None or not may_refuse:
            self._padding_watch.check(options, info.sizes, batch)
            return

        cap = options.max_total[name] * (options.rows or 1)  # with `rows`, the cap is for each row
        rows = math.prod(tokens.shape[:-1])  # multiple choice has several rows for each sample
        width = tokens.shape[-1]
        total = rows * (width + self.virtual.count)
        if name not in info.sizes:  # a plain cap is for the only size
            name = next(iter(info.sizes))
        is_oversize_sample = max(info.sizes[name]) > cap  # which was allowed a batch to itself
        if total <= cap or is_oversize_sample:
            return
        sizes = self.sizes_in(info)[name]
        advice = padding_advice(len(sizes), max(sizes), rows, width, options.padded)
        if not options.padded:
            advice = f"Its samples' sizes add up to {sum(sizes):,}."
        raise PlanError(
            f"A batch has {rows:,} × {width + self.virtual.count:,} = {total:,} tokens, above the "
            f"cap of {cap:,}. {advice} The sizes must count each sample's tokens: batching takes "
            "'column': 'input_ids', or a 'measure'. If they are in another unit, or that much fits "
            "in memory, pass spot_check=False."
        )
