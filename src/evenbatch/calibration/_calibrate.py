"""`calibrate`: choose probe batches, fit them, and check the fit on real ones."""

import contextlib
import dataclasses
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..planning import Form, Ints, Plan, as_columns, bytes_in, derive, hashed, permuted, terms_of
from ..sizes import refuse_stream, sizes_of
from ..support import PlanError, own_rank, progress_bar, world_size
from ._fit import fit
from ._meter import Meter, Reading, allocator_of, gradient_bytes, made_current, parameters_of
from ._preserving import preserved
from ._result import MEMORY, Calibration, bytes_alone, calibrated_arguments, warn_of_bad_time_fit

_POOL = 20_000  # samples that probes are made of, beside the largest
_MAX_COUNT = 1 << 14
_SHARES = (0.4, 0.65, 0.9)
_CHECKS = 8
_NO_ERROR = 0.002  # a relative error of memory that tells no form from another
_WORST_MISS = 0.4  # of the room for a batch. A fit that misses by more does not hold.


def calibrate(
    step: Callable[[Any], Any],
    dataset: Any,
    collate_fn: Callable[[list[Any]], Any],
    memory_limit: int | str,
    *,
    state: Any,
    sizes: Any = None,
    padded: bool | None = None,
    padded_per: str | None = None,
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
            changes. They are put back as they were, as is the random state. If `step` changes a
            frozen part of the model, list that part too. The model's device is the one that is
            measured.
        sizes: by default, `sizes_of(dataset)`.
        padded: whether `collate_fn` pads to the longest sample.
        padded_per: as for `Plan`. If neither is given, each way of counting is tried, and the one
            that fits the memory is kept.
        headroom: the share of the limit to leave free.
        process_group: all of whose ranks must call this, and get the same result. By default, all
            ranks of the job.

    Raises:
        PlanError: if not even the smallest sample fits, or the memory does not follow the sizes.
    """
    refuse_stream(dataset)
    columns = as_columns(sizes_of(dataset) if sizes is None else sizes)
    found = calibrate_within(
        step,
        dataset,
        collate_fn,
        bytes_in(memory_limit),
        state=state,
        sizes=columns,
        padded=padded,
        padded_per=padded_per,
        headroom=headroom,
        process_group=process_group,
    )
    if over := int((bytes_alone(found, columns) > found.cap).sum()):
        warnings.warn(
            f"{over:,} samples are predicted not to fit even alone. Raise memory_limit, or pass "
            "oversize='skip' to the sampler.",
            stacklevel=2,
        )
    warn_of_bad_time_fit(found)
    return found


def calibrate_within(
    step: Callable[[Any], Any],
    dataset: Any,
    collate_fn: Callable[[list[Any]], Any],
    memory_limit: int,
    *,
    state: Any,
    sizes: Any,
    padded: bool | None = None,
    padded_per: str | None = None,
    headroom: float = 0.05,
    process_group: Any = None,
    reserved: int = 0,
    most_samples: int = _MAX_COUNT,
) -> Calibration:
    """Do the work of `calibrate`.

    Args:
        reserved: bytes of the limit that are kept for what `step` omits.
        most_samples: in a probe.
    """
    state = list(state) if isinstance(state, (list, tuple)) else [state]
    if not all(hasattr(item, "state_dict") for item in state) or not parameters_of(state):
        raise PlanError("state must list the model and optimiser: state=[model, optimiser].")
    device = parameters_of(state)[0].device
    allocator_of(device)  # which refuses a device that has no meter, before sizes are scanned
    if not isinstance(headroom, numbers.Real) or not 0 <= headroom < 1:
        raise PlanError(f"headroom must be a share from 0 to below 1, not {headroom!r}.")
    columns = as_columns(sizes)
    if len(next(iter(columns.values()))) != len(dataset) or not len(dataset):
        raise PlanError(f"sizes must have one entry for each of the {len(dataset):,} samples.")
    if {MEMORY, "batch"} & set(columns):
        raise PlanError("A calibration uses the names 'memory' and 'batch'. Rename that size.")
    forms = _forms_to_try(tuple(columns), padded, padded_per)

    def load(indices: Sequence[int]) -> Callable[[], Any]:
        samples = [dataset[int(index)] for index in indices]
        return lambda: collate_fn(list(samples))

    with (
        made_current(device),
        progress_bar("calibrating", "probe", quiet=own_rank(process_group) > 0) as advance,
        contextlib.ExitStack() as at_end,
    ):
        meter = Meter(step, load, state, device, process_group, advance)
        at_end.callback(meter.free_memory)  # last, when the probes' gradients have gone too
        at_end.enter_context(preserved(state, device))
        found = _Prober(meter, columns, forms, memory_limit, reserved, headroom, most_samples).run()
    facts: Any = {"probes": meter.probes, "out_of_memory": meter.out_of_memory}
    facts |= {"gradients": gradient_bytes(state), "ranks": world_size(process_group)}
    return dataclasses.replace(found, device=str(device), memory_limit=memory_limit, **facts)


def _forms_to_try(
    names: tuple[str, ...], padded: bool | None, padded_per: str | None
) -> list[Form]:
    """Return the form that the user has stated, or else all that these sizes can have."""
    # With several padded sizes, the largest of each may belong to another sample.
    possible = [f for f in Form.all_for(names) if f.padded_per or not f.padded or len(names) == 1]
    if padded is None and padded_per is None:
        return possible
    if (stated := Form(bool(padded or padded_per), padded_per)) not in possible:
        raise PlanError(
            f"The sizes are {list(names)}. With padded, give only one size. With padded_per, give "
            "two or more, and name the one that counts a sample's entries."
        )
    return [stated]


class _Prober:
    """Samples are named by their positions in `_pool`."""

    def __init__(
        self,
        meter: Meter,
        columns: dict[str, Ints],
        forms: list[Form],
        limit: int,
        reserved: int,
        headroom: float,
        most_samples: int,
    ) -> None:
        self._most_samples = min(most_samples, _MAX_COUNT)
        self._meter, self._forms, self._headroom = meter, forms, headroom
        self._limit, self._reserved = max(limit - reserved, 1), reserved
        count = len(next(iter(columns.values())))
        random = permuted(np.arange(min(count, _POOL)), count, derive("pool"))
        ends = [pick(sizes) for sizes in columns.values() for pick in (np.argmin, np.argmax)]
        for form in forms:
            if form.padded_per:  # the samples that are heaviest alone
                entries = columns[form.padded_per].astype(np.float64)
                ends += [np.argmax(entries * sizes) for sizes in columns.values()]
        self._pool = np.union1d(random, ends)
        self._columns = {name: sizes[self._pool] for name, sizes in columns.items()}
        self._readings: list[tuple[Ints, Reading]] = []
        self._failed: list[Ints] = []

    def run(self) -> Calibration:
        kinds = self._kinds()
        smallest = kinds[0][:1]
        self._read(smallest, timed=False)  # optimisers allocate their state in the first step
        first = self._read(smallest)
        if first is None or first.memory >= self._limit * (1 - self._headroom):
            needs = "runs out of memory"
            if first is not None:
                needs = f"needs {first.memory + self._reserved:,} bytes"
            raise PlanError(
                f"A batch of one small sample {needs}, and the memory limit is "
                f"{self._limit + self._reserved:,}. Raise the limit, or make the model smaller."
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
            if used > 0.25 or count >= self._most_samples:
                break
            count = min(max(int(count * min(6, 0.4 / used)), count + 1), self._most_samples)

    def _filled(self, queue: Ints, found: Calibration, share: float) -> Ints:
        queue = np.resize(queue, int(share * self._most_samples) + 1)
        added = found.sizes(self._of(queue))[MEMORY]
        totals = added.cumsum()
        if found.padded:  # every row of a batch is as large as the largest so far
            rows = np.arange(1, len(queue) + 1)
            if found.padded_per:
                rows = self._columns[found.padded_per][queue].cumsum()
            totals = np.maximum.accumulate(added) * rows
        fitting = int(np.searchsorted(totals, share * found.cap, side="right"))
        return queue[: max(fitting, int(totals[0] <= found.cap))]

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
        """Fit each form. A later one must halve the error of a plainer one, to take its place."""
        best, least = self._fitted_as(self._forms[0])
        for form in self._forms[1:]:
            found, error = self._fitted_as(form)
            if error < least / 2 - _NO_ERROR:
                best, least = found, error
        return best

    def _fitted_as(self, form: Form) -> tuple[Calibration, float]:
        """Return the fit in one form, and the root mean square of its errors in memory."""
        table = np.array([[1, *form.term_totals(self._of(b))] for b, _ in self._readings])
        memory, seconds = np.array([reading for _, reading in self._readings], np.float64).T
        # A small batch's peak may come from another phase, such as the optimiser's step.
        large = memory - memory.min() >= 0.2 * np.ptp(memory)
        large |= large.sum() < 2 * table.shape[1]
        names, timed = ["batch", *terms_of(self._of(self._pool[:0]))], seconds > 0
        coefficients = [fit(table[large], memory[large]), fit(table[timed], seconds[timed])]
        bytes_, times = (dict(zip(names, c.tolist(), strict=True)) for c in coefficients)
        found = Calibration(
            tuple(self._columns),
            form.padded,
            bytes_,
            times,
            self._limit,
            self._headroom,
            cap=1,
            padded_per=form.padded_per,
        )
        evidence = [pair for pair, use in zip(self._readings, large, strict=True) if use]
        errors = [found.predict(self._of(batch))[0] / r.memory - 1 for batch, r in evidence]
        return self._capped(found, evidence), float(np.sqrt(np.mean(np.square(errors))))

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
            if not (bytes_alone(found, self._columns) <= found.cap).any():
                raise self._bad_fit()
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
                self._require_sound(capped, checks)
                return dataclasses.replace(
                    capped,
                    memory_error=median[0],
                    time_error=median[1],
                    worst_memory_error=worst[0],
                    worst_time_error=worst[1],
                )
            found = self._fitted()
        raise PlanError(
            "Batches keep running out of memory far below the memory limit. Lower the limit to "
            "what is really free, or give the size that memory depends on, such as edges."
        )

    def _of(self, batch: Ints) -> dict[str, Ints]:
        return {name: sizes[batch] for name, sizes in self._columns.items()}

    def _require_sound(self, found: Calibration, checks: list[tuple[Ints, Reading]]) -> None:
        """Raise `PlanError` if the fit misses real batches by much of the room that they have."""
        room = self._limit - found.memory["batch"]
        misses = [abs(found.predict(self._of(b))[0] - reading.memory) for b, reading in checks]
        # Batches that ran out of memory lower the cap for a reason of their own.
        is_starved = (
            found.cap < (1 - _WORST_MISS) * (1 - self._headroom) * room and not self._failed
        )
        if is_starved or max(misses) > _WORST_MISS * room:
            raise self._bad_fit()

    def _bad_fit(self) -> PlanError:
        return PlanError(
            f"The model's memory does not follow the sizes {list(self._columns)} closely enough "
            "for a cap. Give the size that it depends on too, such as edges or the most neighbours "
            "of an atom. Or give a cap in place of the memory limit."
        )
