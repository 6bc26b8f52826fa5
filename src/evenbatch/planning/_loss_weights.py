"""What to multiply each batch's mean loss by, so that every sample counts as it should.

- A **unit** is what the loss is a mean over: samples, or a size such as tokens. `row` is that
  size's row in the table of sizes, or None for samples.
- A **turn** is one batch on each rank. A step has one turn or several.
- A **filler** is a batch of repeated samples, for a rank that has no real one. It weighs 0.
- A **class** is a set of samples with the same sizes and cost.
"""

import numpy as np
from numpy.typing import NDArray

from ..support import PlanError
from ._view import PlanView
from .base import Ints, offsets_of, owners_of
from .inputs import PLAIN


def loss_weights(
    plan: PlanView, epoch: int, rank: int, unit: str, over: str, across_ranks: bool = False
) -> NDArray[np.float64]:
    """Return `ranks × batch's units / step's units` for each of a rank's batches.

    With `over="step"` a batch's own step counts, and with "epoch" the mean step. The factor `ranks`
    undoes DDP's averaging of gradients. `Plan.loss_weights` explains the arguments.
    """
    options, samples = plan.options, plan.samples
    rank = plan.checked_rank(rank)
    row = _row_of(unit, samples.names)
    if over == "step":
        # A row for each turn, and a column for each rank.
        table = _units(plan, epoch, rank=None, row=row).reshape(-1, options.num_replicas)
        units = table[:, rank]
        turns = plan.turns(epoch, 0, plan.num_steps)
        # Add up each step's turns, and repeat that sum for each of them.
        step_units = np.repeat(np.add.reduceat(table.sum(axis=1), offsets_of(turns)[:-1]), turns)
    elif over == "epoch":
        units = _units(plan, epoch, rank, row)
        by_class = np.ones_like(samples.counts) if row is None else samples.sizes[row]
        # `scheduled` counts the epoch's samples in each class.
        step_units = by_class @ plan.epoch(epoch).scheduled() / plan.num_steps
    else:
        raise PlanError(f"over must be 'epoch' or 'step', not {over!r}.")
    if across_ranks:
        units = _mean_over_ranks(plan, epoch, rank, row)
    weights: NDArray[np.float64] = units / np.where(step_units, step_units, 1)
    # Under remainder="uneven", a rank does not get the empty batches at the end.
    return weights[: plan.length(rank, epoch)] * options.num_replicas


def _row_of(unit: str, names: tuple[str, ...]) -> int | None:
    """Return the row of the size that `unit` names, or None for the count of samples."""
    if unit in names:
        return names.index(unit)
    if unit == PLAIN and len(names) == 1:  # "size" stands for the only size, whatever its name
        return 0
    if unit != "samples":
        raise PlanError(f"unit must be 'samples' or one of {list(names)}, not {unit!r}.")
    return None


def _units(plan: PlanView, epoch: int, rank: int | None, row: int | None) -> Ints:
    """Return each batch's total of size `row`, or its count if that is None. A filler has 0.

    With `rank=None`, return those of all ranks, turn by turn.
    """
    runs = plan.batch_totals(epoch, rank)
    return np.concatenate([run.counts if row is None else run.totals[row] for run in runs])


def _mean_over_ranks(plan: PlanView, epoch: int, rank: int, row: int | None) -> Ints:
    """Return, for each batch of `rank`, the mean units of its turn's batches; 0 for a filler.

    This is for a loss that is already a mean over the batches of all ranks.
    """
    options, samples = plan.options, plan.samples
    units = _units(plan, epoch, rank=None, row=row).reshape(-1, options.num_replicas)
    real = _units(plan, epoch, rank=None, row=None).reshape(units.shape) > 0
    steps = owners_of(plan.turns(epoch, 0, plan.num_steps))  # the step of each turn
    # An empty batch becomes a filler, except under "uneven", where it is not served.
    has_fillers = ~real.all(axis=1) & (options.remainder != "uneven")
    for turn in np.flatnonzero(has_fillers).tolist():
        # The loss cannot tell fillers apart, so it divides by their units too.
        filler = samples.classes_of(plan.filler(epoch, int(steps[turn])))
        units[turn, ~real[turn]] = len(filler) if row is None else samples.sizes[row, filler].sum()
    means: Ints = units.mean(axis=1) * real[:, rank]
    return means
