"""Join the recorded rows of all ranks into `Timings`, on which the report is based.

Only the steps that all ranks have finished are kept, and none of the warm-up.

- A **row** is what a rank's `Recorder` keeps of one batch.
- A batch's **own** time is that of its forward and backward pass, without waiting for other ranks.
- A **form** is a way to count a batch's total of a size: summed, or padded to the largest.
- An **obstacle** is a reason, in words, why own times cannot be measured.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..calibration import MEMORY
from ..planning import Form, Ints
from ..support import PlanError, gathered, world_size
from ._recorder import Recorder, Row, StepKey

Floats = NDArray[np.float64]

_POOL = 400_000  # samples of all ranks, on which a plan is tried
_WARM_UP_STEPS = 2  # always left out, unless there are very few
_WARM_UP_FACTOR = 1.5  # an early step that is so much slower than most later ones is warming up
_LATE_QUANTILE = 0.9  # what "most" means there


def waiting_of(seconds: Floats) -> float:
    """Return the share of time that ranks wait for the slowest. Rows are steps, columns ranks."""
    return max(1 - float(seconds.mean(axis=1).sum() / seconds.max(axis=1).sum()), 0.0)


class _Summary(NamedTuple):
    """What one rank tells the others. The arrays have an entry for each of its rows."""

    obstacle: str | None
    steps: list[StepKey]
    times: Floats  # own, loading and wall
    names: tuple[str, ...]
    totals: Floats
    pool: dict[str, Ints]


@dataclasses.dataclass(frozen=True)
class Timings:
    """The batches of all ranks. The arrays have an entry for each batch.

    Attributes:
        obstacle: why own times are not known, if they are not.
        warm_up: the steps that were left out at the start.
        step, rank: where each batch was. Steps count from 0.
        own: the seconds of its forward and backward pass, without waiting for other ranks.
        loading: the seconds that fetching it took.
        wall: the seconds from the end of the batch before to its own.
        names: of the sizes, if any are known.
        totals: for each batch and each of `forms`, its total of each term. The terms are the count
            of samples, and then each size followed by its square.
        pool: the sizes of the latest samples.
    """

    obstacle: str | None
    ranks: int
    warm_up: int
    step: Ints
    rank: Ints
    own: Floats
    loading: Floats
    wall: Floats
    names: tuple[str, ...]
    totals: Floats
    pool: dict[str, Ints]

    @property
    def forms(self) -> list[Form]:
        """The ways in which the batches' sizes could add up: summed first, then the padded ones."""
        return Form.all_for(self.names)

    def totals_in(self, form: Form) -> Floats:
        """Return a row for each batch, with its total of each term in this form."""
        return self.totals[:, self.forms.index(form)]

    def size_totals_in(self, form: Form) -> Floats:
        """Return a row for each batch, with what a cap on each size would count."""
        totals = self.totals_in(form)[:, 1::2].copy()  # without the count and the squares
        # Under `padded_per`, that size's total is in column 0, in place of the count of samples.
        if form.padded_per:
            totals[:, self.names.index(form.padded_per)] = self.totals_in(form)[:, 0]
        return totals

    @property
    def steps(self) -> int:
        """The number of steps."""
        return int(self.step.max(initial=-1)) + 1

    def table(self, values: Floats) -> Floats:
        """Add up a value of each batch, into a row for each step and a column for each rank."""
        cells = np.bincount(self.step * self.ranks + self.rank, values, self.steps * self.ranks)
        return cells.reshape(self.steps, self.ranks).astype(np.float64)

    def from_step(self, first: int) -> "Timings":
        """Return these timings without the steps before `first`, and with steps counted anew."""
        kept = self.step >= first
        arrays: Any = {n: v[kept] for n, v in vars(self).items() if isinstance(v, np.ndarray)}
        arrays["step"] -= first
        return dataclasses.replace(self, warm_up=first, **arrays)


def timings_of(recorder: Recorder, group: Any) -> Timings:
    """Join the rows of all ranks, without those of the warm-up. All ranks must call this."""
    ranks = gathered(_summary_of(recorder, _POOL // world_size(group)), group)
    names = {rank.names for rank in ranks if rank.steps}
    if len(names) > 1:
        raise PlanError(f"The ranks watch different sizes: {sorted(names)}. Give all the same.")
    shared_steps = sorted(set.intersection(*(set(rank.steps) for rank in ranks)))
    # A step that some rank lacks gets the number -1, and `from_step(0)` drops it.
    numbers = {step: number for number, step in enumerate(shared_steps)}
    step = np.array([numbers.get(key, -1) for rank in ranks for key in rank.steps], np.int64)
    # A rank without rows knows no names of sizes, so its arrays have another shape.
    with_rows = [rank for rank in ranks if rank.steps] or ranks
    own, loading, wall = np.concatenate([rank.times for rank in with_rows]).T
    timings = Timings(
        obstacle=next((rank.obstacle for rank in ranks if rank.obstacle), None),
        ranks=len(ranks),
        warm_up=0,
        step=step,
        rank=np.repeat(np.arange(len(ranks)), [len(rank.steps) for rank in ranks]),
        own=own,
        loading=loading,
        wall=wall,
        names=with_rows[0].names,
        totals=np.concatenate([rank.totals for rank in with_rows]),
        pool={
            name: np.concatenate([rank.pool[name] for rank in with_rows])
            for name in with_rows[0].pool
        },
    ).from_step(0)
    return timings.from_step(_warm_up_of(timings))


def _warm_up_of(timings: Timings) -> int:
    """Return how many early steps are slow from compiling, allocating or starting workers."""
    early = timings.steps // 3  # only the first third can be warm-up
    least = min(_WARM_UP_STEPS, timings.steps // 4)
    if not early:
        return 0
    slowest = timings.table(timings.wall).max(axis=1)
    is_slow = slowest > _WARM_UP_FACTOR * np.quantile(slowest[early:], _LATE_QUANTILE)
    # Extend the warm-up to each slow step that follows it closely. One that comes after more than
    # `_WARM_UP_STEPS` usual steps is a part of the run.
    last_slow = least - 1
    for number in np.flatnonzero(is_slow[:early]).tolist():
        if last_slow < number <= last_slow + _WARM_UP_STEPS + 1:
            last_slow = number
    return last_slow + 1


def _summary_of(recorder: Recorder, pool_size: int) -> _Summary:
    """Return this rank's rows as arrays, with the sizes of its latest `pool_size` samples."""
    rows, obstacle = recorder.rows(), recorder.obstacle
    # A blurred row's own time includes waiting. If most do, nothing can be concluded.
    if sum(row.is_blurred for row in rows) > len(rows) / 2:
        obstacle = (
            "ranks communicate inside the forward pass, as in a synchronised batch norm; or inside "
            "the backward pass, as with several DDP wrappers"
        )
    columns = [row.batch.columns() for row in rows]
    # Predicted bytes are made of the other sizes, so they would only confuse a fit.
    names = tuple(sorted(columns[0].keys() - {MEMORY})) if rows else ()
    forms = Form.all_for(names)
    totals = np.zeros((len(rows), len(forms), 1 + 2 * len(names)))
    if names:
        for number, sizes in enumerate(columns):
            totals[number] = [form.term_totals({n: sizes[n] for n in names}) for form in forms]
    times = np.array([(row.own, row.loading, row.wall) for row in rows]).reshape(-1, 3)
    pool = _latest_samples(rows, columns, pool_size) if names else {}
    return _Summary(obstacle, [row.step for row in rows], times, names, totals, pool)


def _latest_samples(rows: list[Row], columns: list[dict[str, Ints]], most: int) -> dict[str, Ints]:
    """Return the sizes of the last `most` samples in these rows, without those of fillers."""
    real = [sizes for row, sizes in zip(rows, columns, strict=True) if not row.batch.is_filler]
    empty = np.empty(0, np.int64)
    return {name: np.concatenate([empty, *(s[name] for s in real)])[-most:] for name in columns[0]}
