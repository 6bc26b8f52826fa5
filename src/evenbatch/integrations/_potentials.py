"""How the trainers of interatomic potentials take our weights and our steps.

Their loops want bare batches, and clear, step and clip after each. Their losses are sums of terms,
each a mean over the atoms or the structures of one output.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..loader import WeightedLoader, source_of
from ..planning import PLAIN
from ..serving import BatchInfo, Step, in_steps
from ._patching import nothing, replaced


class BareLoader:
    """Yields a loader's batches without their `BatchInfo`, or else each `Step` as one item.

    It is no DataLoader, so Lightning does not take it apart to add a sampler of its own.

    Attributes:
        in_hand: the `BatchInfo` of the bare batch that was handed out last.
        around: is put around each pass's batches with their `BatchInfo`, to watch them.
    """

    def __init__(self, loader: WeightedLoader, whole_steps: bool = False) -> None:
        self.weighted, self.source, self.whole_steps = loader, source_of(loader), whole_steps
        self.dataset, self.batch_sampler = loader.dataset, loader.batch_sampler
        self.collate_fn = loader.loader.collate_fn
        self.in_hand: BatchInfo | None = None
        self.around: Callable[[Iterator[Any]], Iterator[Any]] = iter

    def __len__(self) -> int:
        return (self.source.steps or 0) if self.whole_steps else self.source.length()

    def __iter__(self) -> Iterator[Any]:
        pairs = self.around(self.source.pairs())
        if self.whole_steps:
            yield from in_steps(pairs)
            return
        for batch, info in pairs:
            self.in_hand = info
            yield batch


def weight_of(info: BatchInfo, by_atom: bool, is_sum: bool = False) -> float:
    """Return the weight of one term of a batch's loss."""
    if is_sum:  # it counts every atom or structure equally already
        return 0.0 if info.filler else 1.0
    if by_atom:
        return info.weights["atoms" if "atoms" in info.weights else PLAIN]
    return info.weight


def with_gradient_scaled(value: Any, weight: float) -> Any:
    """Return the same value, but so that a term of the loss over it counts `weight` times.

    This reaches the terms of a loss that returns only their sum.
    """
    if not getattr(value, "requires_grad", False):
        return value
    # Unlike a product with 0, `where` also stops the NaN of a filler that has no targets.
    counts = torch.zeros_like(value, dtype=torch.bool) | (weight != 0)
    return value.detach() + weight * torch.where(counts, value - value.detach(), 0)


def as_one_update(
    step: Step, model: Any, optimiser: Any, *paused: tuple[Any, Mapping[str, Any]]
) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield a step's batches to a loop that updates after each, so that it updates only once.

    Until the last batch, gradients only add up. Each of `paused` is an object, such as a scheduler,
    with the attributes that keep it from acting until then.
    """
    if len(step) == 1:
        yield step[0]
        return

    @contextlib.contextmanager
    def hold_back() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if isinstance(model, DistributedDataParallel):
                stack.enter_context(model.no_sync())
            stack.enter_context(replaced(optimiser, step=nothing))
            stack.enter_context(replaced(torch.nn.utils, clip_grad_norm_=nothing))
            for owner, attributes in paused:
                stack.enter_context(replaced(owner, **attributes))
            yield

    # Some loops clear the gradients before each batch, and others after it.
    optimiser.zero_grad()
    with replaced(optimiser, zero_grad=nothing):
        yield from step.in_turn(hold_back)
    optimiser.zero_grad()
