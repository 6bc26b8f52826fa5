"""A streamed training set, as the Hugging Face Trainer's loop gets it."""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..loader import BatchInfo, WeightedLoader
from ..sizes import fields_sizes
from ..streaming import progress_of
from ..support import PlanError, gathered

STATE_FILE = "evenbatch-stream.pt"  # a source's state need not be JSON
_TRIED_SAMPLES = 5


class StreamFeed:
    """One epoch after another, since the Trainer counts only steps where there is no length.

    Attributes:
        in_hand: the batch that was handed out last.
    """

    def __init__(self, stream: Any, collate: Any, args: Any) -> None:
        workers = args.dataloader_num_workers
        options = {"num_workers": workers, "prefetch_factor": args.dataloader_prefetch_factor}
        options["pin_memory"] = args.dataloader_pin_memory and args.device.type == "cuda"
        # With a generator of its own, starting an epoch leaves the dropout's random numbers alone.
        options["generator"] = torch.Generator().manual_seed(args.seed + args.process_index)
        # Any batch of the lookahead may be served first.
        early = progress_of(stream).recipe.lookahead + args.gradient_accumulation_steps
        options["collate_fn"] = _WithFirstSamples(collate, early)
        self.dataset, self.collate_fn = stream, collate
        self._loader = WeightedLoader(DataLoader(stream, batch_size=None, **options))
        self._pairs = self._endless()
        self._peeked: list[Any] = []
        self.in_hand: BatchInfo | None = None

    def __iter__(self) -> Iterator[Any]:
        while True:
            (batch, _), self.in_hand = self._peeked.pop() if self._peeked else next(self._pairs)
            yield batch

    def _endless(self) -> Iterator[Any]:
        empty_passes = 0  # the rest of a resumed epoch may be one
        while empty_passes < 2:
            empty_passes += 1
            for pair in self._loader:
                empty_passes = 0
                yield pair
            self._loader.set_epoch(self._loader.epoch + 1)
        raise PlanError("The training stream gives no whole step. Check that it has samples.")

    def some_samples(self) -> tuple[list[Any], dict[str, list[int]]]:
        """Of the first batches, and their sizes: small to large, and the same on all ranks."""
        self._peeked.append(next(self._pairs))
        (_, samples), info = self._peeked[0]
        sizes = zip(*info.sizes.values(), strict=True)
        everyone = gathered(list(zip(sizes, samples, strict=False)), None)
        some = sorted(
            [pair for own in everyone for pair in own][:_TRIED_SAMPLES], key=lambda p: p[0]
        )
        by_name = {name: [own[n] for own, _ in some] for n, name in enumerate(info.sizes)}
        return [sample for _, sample in some], by_name

    def save(self, folder: Path) -> None:
        torch.save(self._loader.state_dict(), folder / STATE_FILE)

    def load(self, folder: Path) -> None:
        self._loader.load_state_dict(torch.load(folder / STATE_FILE, weights_only=True))


class _WithFirstSamples:
    """A collate function that also gives a few samples of its first batches, to try the loss on."""

    def __init__(self, collate: Any, batches: int) -> None:
        self._collate, self._left = collate, batches

    def __call__(self, samples: list[Any]) -> tuple[Any, list[Any]]:
        kept = [*map(copy.copy, samples[:_TRIED_SAMPLES])] if self._left > 0 else []
        self._left -= 1
        return self._collate(samples), kept


def measure_of(column: Any) -> Any:
    return functools.partial(fields_sizes, column)
