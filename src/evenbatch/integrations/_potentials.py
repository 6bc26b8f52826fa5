"""How the trainers of interatomic potentials take our weights and our steps.

Their loops take batches without a `BatchInfo`, which `BareLoader` gives them. They update the model
after every batch, which `as_one_update` turns into once for each step.

Their losses are sums of terms, each a mean over the labelled values of one output. Each integration
multiplies every term by a weight. `planned_weight` gives it where all values are labelled, and
`step_weights` where some may not be.

Words used here:
- A step is the batches of one update of the model. A rank may run several, one after another.
- A `BatchInfo` comes beside each of our batches, and has its loss weights.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- A loader's `source` serves its pairs of a batch and a `BatchInfo`, and knows its position.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from ..loader import WeightedLoader, source_of
from ..planning import PLAIN
from ..serving import BatchInfo, Step, in_steps, shares_of_step
from ..support import world_size
from ._patching import nothing, replaced


class BareLoader:
    """Yields a loader's batches without their `BatchInfo`, or else each `Step` as one item.

    It is no DataLoader, so Lightning does not take it apart to add a sampler of its own.

    Attributes:
        in_hand: the `BatchInfo` of the bare batch that was handed out last.
        around: wraps each epoch's iterator of (batch, `BatchInfo`) pairs. It does nothing, unless
            an integration sets it to time the batches.
    """

    def __init__(self, loader: WeightedLoader, whole_steps: bool = False) -> None:
        self.weighted = loader
        self.source = source_of(loader)
        self.whole_steps = whole_steps
        # The trainers read these three of a DataLoader.
        self.dataset = loader.dataset
        self.batch_sampler = loader.batch_sampler
        self.collate_fn = loader.loader.collate_fn
        self.in_hand: BatchInfo | None = None
        self.around: Callable[[Iterator[Any]], Iterator[Any]] = iter

    def __len__(self) -> int:
        """The items of an epoch, by which trainers size schedules: steps, or else batches."""
        if self.whole_steps:
            assert self.source.steps is not None  # only a stream has none, and these use plans
            return self.source.steps
        return self.source.length()

    def __iter__(self) -> Iterator[Any]:
        pairs = self.around(self.source.pairs())
        if self.whole_steps:
            yield from in_steps(pairs)
            return
        for batch, info in pairs:
            self.in_hand = info
            yield batch


def planned_weight(info: BatchInfo, unit: str) -> float:
    """Return the loss weight of a mean over all of a batch's `unit`.

    That is "samples", "atoms" or "edges". The weight is the plan's, and 0 for a filler.
    """
    if unit == "atoms" and unit not in info.weights:
        return info.weights[PLAIN]  # the plan has one size, without a name, and that is the atoms
    return info.weights[unit]


def step_weights(
    counts: Sequence[Sequence[Any]], planned: Sequence[Sequence[Any]], device: torch.device
) -> torch.Tensor:
    """Return each term's weight in each batch of a step. All ranks must call this.

    The step as a whole weighs what the plan says. Its batches share that by the values that they
    count, so the gradient is that of the step as one batch.

    Args:
        counts: a row for each of this rank's batches, with the values that each term is a mean
            over. A filler has none.
        planned: likewise, each term's `planned_weight`.
    """
    # Both tables go side by side into one, so that the ranks need only one collective.
    rows = [[*row, *weights] for row, weights in zip(counts, planned, strict=True)]
    # For each column: each batch's share of the step on all ranks, and the total of that step.
    shares, totals = shares_of_step(rows, device, summed_over_ranks)
    num_terms = len(counts[0])
    share_of_values = shares[:, :num_terms]
    weight_of_step = totals[num_terms:]
    return share_of_values * weight_of_step


def summed_over_ranks(values: torch.Tensor) -> torch.Tensor:
    """Return the sum of a tensor over all ranks."""
    if world_size() > 1:
        values = values.clone()
        torch.distributed.all_reduce(values)
    return values


class Paused(NamedTuple):
    """An object that must act only once in a step, such as a scheduler.

    Attributes:
        attributes: replace its own until the step's last batch, such as `{"step": nothing}`.
    """

    owner: Any
    attributes: Mapping[str, Any]


def as_one_update(
    step: Step, model: Any, optimiser: Any, *paused: Paused
) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield a step's batches to a loop that updates after each, so that it updates only once.

    Until the last batch, gradients only add up: they are not synchronised, clipped or cleared, and
    neither the optimiser nor any of `paused` acts.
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
