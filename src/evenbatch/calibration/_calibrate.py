"""`calibrate`: choose probe batches, fit them, and check the fit on real ones."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..planning import Ints, Plan, as_columns, bytes_in, derive, hashed, permuted, terms_of
from ..sizes import refuse_stream, sizes_of
from ..support import PlanError, own_rank, progress_bar, world_size
from ._fit import fit
from ._meter import (
    Meter,
    Reading,
    allocator_of,
    gradient_bytes,
    made_current,
    parameters_of,
    preserved,
)
from ._result import MEMORY, Calibration, calibrated_arguments, warn_of_bad_time_fit

_POOL = 20_000  # samples that probes are made of, beside the largest
_MAX_COUNT = 1 << 14
_SHARES = (0.4, 0.65, 0.9)
_CHECKS = 8


def calibrate(
    step: Callable[[Any], Any],
    dataset: Any,
    collate_fn: Callable[[list[Any]], Any],
    memory_limit: int | str,
    *,
    state: Any,
    sizes: Any = None,
    padded: bool = False,
    headroom: float = 0.05,
    process_group: Any = None,
) -> Calibration:
    """Run a few dozen batches, and fit peak memory and step time to their sizes.

    Args:
        step: trains on one collated batch: moves it to the device, then forward, backward and
            optimiser step.
        dataset: map-style.
        collate_fn: makes a batch of a list of samples.
        memory_limit: the bytes that torch may allocate, model and optimiser included: a number,
            or a text such as "20GB" or "16GiB".
        state: the model, the optimiser, and anything else with a `state_dict` that `step`
            changes. They are put back as they were, as is the random state. The model's device is
            the one that is measured.
        sizes: by default, `sizes_of(dataset)`.
        padded: `collate_fn` pads to the longest sample.
        headroom: the share of the limit to leave free.
        process_group: all of whose ranks must call this, and get the same result. By default, all
            ranks of the job.

    Raises:
        PlanError: if not even the smallest sample fits.
    """
    refuse_stream(dataset)
    state = list(state) if isinstance(state, (list, tuple)) else [state]
    if not all(hasattr(item, "state_dict") for item in state) or not parameters_of(state):
        raise PlanError("state must list the model and optimiser: state=[model, optimiser].")
    device = parameters_of(state)[0].device
    allocator_of(device)  # which refuses a device that has no meter, before sizes are scanned
    if not isinstance(headroom, numbers.Real) or not 0 <= headroom < 1:
        raise PlanError(f"headroom must be a share from 0 to below 1, not {headroom!r}.")
    limit = bytes_in(memory_limit)
    columns = as_columns(sizes_of(dataset) if sizes is None else sizes)
    if len(next(iter(columns.values()))) != len(dataset) or not len(dataset):
        raise PlanError(f"sizes must have one entry for each of the {len(dataset):,} samples.")
    if {MEMORY, "batch"} & set(columns) or (padded and len(columns) > 1):
        raise PlanError("Name no size 'memory' or 'batch', and with padded give only one size.")

    def load(indices: Sequence[int]) -> Callable[[], Any]:
        samples = [dataset[int(index)] for index in indices]
        return lambda: collate_fn(list(samples))

    with (
        made_current(device),
        preserved(state, device),
        progress_bar("calibrating", "probe", quiet=own_rank(process_group) > 0) as advance,
    ):
        meter = Meter(step, load, state, device, process_group, advance)
        found = _Prober(meter, columns, padded, limit, headroom).run()
    if over := int((found.sizes(columns)[MEMORY] > found.cap).sum()):
        warnings.warn(
            f"{over:,} samples are predicted not to fit even alone. Raise memory_limit, or pass "
            "oversize='skip' to the sampler.",
            stacklevel=2,
        )
    facts: Any = {"probes": meter.probes, "out_of_memory": meter.out_of_memory}
    facts |= {"gradients": gradient_bytes(state), "ranks": world_size(process_group)}
    warn_of_bad_time_fit(found)
    return dataclasses.replace(found, device=str(device), **facts)


class _Prober:
    """Samples are named by their positions in `_pool`."""

    def __init__(
        self, meter: Meter, columns: dict[str, Ints], padded: bool, limit: int, headroom: float
    ) -> None:
        self._meter, self._padded, self._limit, self._headroom = meter, padded, limit, headroom
        count = len(next(iter(columns.values())))
        random = permuted(np.arange(min(count, _POOL)), count, derive("pool"))
        ends = [pick(sizes) for sizes in columns.values() for pick in (np.argmin, np.argmax)]
        self._pool = np.union1d(random, ends)
        self._columns = {name: sizes[self._pool] for name, sizes in columns.items()}
        self._terms = terms_of(self._columns)
        self._readings: list[tuple[Ints, Reading]] = []
        self._failed: list[Ints] = []

    def run(self) -> Calibration:
        kinds = self._kinds()
        smallest = kinds[0][:1]
        self._read(smallest, timed=False)  # optimisers allocate their state in the first step
        first = self._read(smallest)
        if first is None or first.memory >= self._limit * (1 - self._headroom):
            needs = "runs out of memory" if first is None else f"needs {first.memory:,} bytes"
            raise PlanError(
                f"A batch of one small sample {needs}, and memory_limit is {self._limit:,}. "
                "Raise the limit, or make the model smaller."
            )
        for queue in kinds[:3]:
            self._grow(queue, first.memory)
        for share in _SHARES:
            found = self._fitted()
            for number, queue in enumerate(kinds):
                queue = np.roll(
                    queue,
                    -int(hashed(derive("turn", str(share)), np.array([number]))[0] % len(queue)),
                )
                self._read(self._filled(queue, found, share))
        return self._checked(self._fitted())

    def _kinds(self) -> list[Ints]:
        """Queues of small, mixed and large samples; then of those richest in each size."""
        shares = {name: sizes / max(sizes.mean(), 1e-9) for name, sizes in self._columns.items()}
        total = np.sum([*shares.values()], axis=0)
        order, tenth = np.argsort(total, kind="stable"), len(self._pool) // 10 + 1
        order = order[np.argmax(total[order] > 0) :]  # a model may not take an empty sample
        kinds = [
            order[:tenth],
            order,
            order[-tenth:],
            order[-(tenth // 10 + 1) :],
            order[tenth // 2 : 6 * tenth],
        ]
        if len(shares) > 1:
            kinds += [
                order[np.argsort((s / np.maximum(total, 1e-9))[order], kind="stable")[-tenth:]]
                for s in shares.values()
            ]
        return [
            kind[permuted(np.arange(len(kind)), len(kind), derive("kind", number))]
            for number, kind in enumerate(kinds)
            if len(kind)
        ]

    def _grow(self, queue: Ints, base: int) -> None:
        """Approach half of the limit from below: on the CPU, going over may kill the process."""
        count, room = 1, self._limit - base
        while reading := self._read(np.resize(queue, count), timed=False):
            used = max(reading.memory - base, 1) / room
            if used > 0.25 or count >= _MAX_COUNT:
                break
            count = min(max(int(count * min(6, 0.4 / used)), count + 1), _MAX_COUNT)

    def _filled(self, queue: Ints, found: Calibration, share: float) -> Ints:
        queue = np.resize(queue, _MAX_COUNT)
        added = found.sizes(self._of(queue))[MEMORY]
        counts = np.arange(1, len(queue) + 1)
        totals = np.maximum.accumulate(added) * counts if self._padded else added.cumsum()
        fitting = int(np.searchsorted(totals, share * found.cap, side="right"))
        return queue[: max(fitting, int(added[0] <= found.cap))]

    def _read(self, batch: Ints, timed: bool = True) -> Reading | None:
        if not len(batch):
            return None
        reading = self._meter.read(self._pool[batch].tolist(), timed)
        if reading is None:
            self._failed.append(batch)
        elif self._meter.probes > 1:
            self._readings.append((batch, reading))
        return reading

    def _fitted(self) -> Calibration:
        table = np.array(
            [[1, *(self._total(t[b]) for t in self._terms.values())] for b, _ in self._readings]
        )
        memory, seconds = np.array([reading for _, reading in self._readings], np.float64).T
        # A small batch's peak may come from another phase, such as the optimiser's step.
        large = memory - memory.min() >= 0.2 * np.ptp(memory)
        large |= large.sum() < 2 * table.shape[1]
        names, timed = ["batch", *self._terms], seconds > 0
        coefficients = [fit(table[large], memory[large]), fit(table[timed], seconds[timed])]
        bytes_, times = (dict(zip(names, c.tolist(), strict=True)) for c in coefficients)
        found = Calibration(
            tuple(self._columns), self._padded, bytes_, times, self._limit, self._headroom, cap=1
        )
        return self._capped(
            found, [pair for pair, use in zip(self._readings, large, strict=True) if use]
        )

    def _capped(self, found: Calibration, evidence: list[tuple[Ints, Reading]]) -> Calibration:
        """With a cap that allows for the worst miss, and stays under what has failed."""
        base = found.memory["batch"]
        miss = max(
            reading.memory - found.predict(self._of(batch))[0] for batch, reading in evidence
        )
        cap = self._limit * (1 - self._headroom) - base - max(miss, 0)
        for batch in self._failed:
            cap = min(cap, (found.predict(self._of(batch))[0] - base) * 0.9 * (1 - self._headroom))
        cap = max(int(cap), 1)
        return dataclasses.replace(found, cap=cap, headroom=1 - (base + cap) / self._limit)

    def _checked(self, found: Calibration) -> Calibration:
        """Run batches of a real plan, the heaviest among them, until none of them fails."""
        for _ in range(12):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                sizes, options = calibrated_arguments(found, self._columns, {"oversize": "skip"})
                plan = Plan(sizes, **options)
            usual = [batch for batch, _ in zip(plan.batches(), range(_CHECKS), strict=False)]
            batches = {b.tobytes(): b for b in (*plan.heaviest_batches().values(), *usual)}
            checks = []
            for batch in batches.values():
                if (reading := self._read(batch)) is None:
                    break
                checks.append((batch, reading))
            else:
                predicted = np.array([found.predict(self._of(batch)) for batch, _ in checks])
                errors = abs(predicted / np.array([reading for _, reading in checks]) - 1)
                median, worst = np.median(errors, axis=0).tolist(), errors.max(axis=0).tolist()
                capped = min(found, self._capped(found, checks), key=lambda c: c.cap)
                return dataclasses.replace(
                    capped,
                    memory_error=median[0],
                    time_error=median[1],
                    worst_memory_error=worst[0],
                    worst_time_error=worst[1],
                )
            found = self._fitted()
        raise PlanError(
            "Batches keep running out of memory far below memory_limit. Lower the limit to what is "
            "really free, or give the size that memory depends on, such as edges."
        )

    def _of(self, batch: Ints) -> dict[str, Ints]:
        return {name: sizes[batch] for name, sizes in self._columns.items()}

    def _total(self, values: Any) -> float:
        return float(values.max() * len(values) if self._padded else values.sum())
