"""`calibrate`: run trial batches, called probes, and fit their memory and time to their sizes.

This file checks the arguments and chooses the probes. The `Meter` runs them.
"""

import contextlib
import dataclasses
import itertools
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..planning import Form, Ints, Plan, as_columns, bytes_in, derive, hashed, permuted, terms_of
from ..sizes import refuse_stream, sizes_of
from ..support import PlanError, own_rank, progress_bar, world_size
from ._fit import fit
from ._meter import Meter, Reading, allocator_of, gradient_bytes, made_current, parameters_of
from ._preserving import preserved
from ._result import MEMORY, Calibration, bytes_alone, calibrated_arguments, warn_of_bad_time_fit

_POOL = 20_000  # samples that probes are made of, beside the largest
_MAX_COUNT = 1 << 14  # samples in a probe
_GROWN_QUEUES = 3  # the first queues: of small, of all and of large samples
# Growing probes aim at the second share of the free memory, and stop once they pass the first.
_GROWN_ENOUGH, _GROWTH_TARGET = 0.25, 0.4
_FASTEST_GROWTH = 6  # times the samples of the probe before
_SHARES = (0.4, 0.65, 0.9)  # of the cap, to which later probes are filled
_LARGE_PROBE = 0.2  # of the way from the lowest peak to the highest. Smaller ones are not fitted.
_BELOW_FAILED = 0.9  # the cap's highest share of a batch that ran out of memory
_CHECKS = 8  # ordinary batches of a real plan that are run, beside its heaviest
_MOST_CHECK_ROUNDS = 12
_NO_ERROR = 0.002  # relative errors of memory that differ by less count as equal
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
    calibration = calibrate_within(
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
    if over := int((bytes_alone(calibration, columns) > calibration.cap).sum()):
        warnings.warn(
            f"{over:,} samples are predicted not to fit even alone. Raise memory_limit, or pass "
            "oversize='skip' to the sampler.",
            stacklevel=2,
        )
    warn_of_bad_time_fit(calibration)
    return calibration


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
    """Check the arguments, run the probes and return the calibration, but warn of nothing.

    `calibrate` and `calibrate_model` share this. The other arguments are those of `calibrate`.

    Args:
        reserved: bytes of the limit that are kept for what `step` omits, such as an optimiser.
        most_samples: the most samples in one probe.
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
        """Read samples once, and return a function that collates them for each run."""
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
        prober = _Prober(meter, columns, forms, memory_limit, reserved, headroom, most_samples)
        calibration = prober.run()
    return dataclasses.replace(
        calibration,
        device=str(device),
        memory_limit=memory_limit,
        probes=meter.probes,
        out_of_memory=meter.out_of_memory,
        gradients=gradient_bytes(state),
        ranks=world_size(process_group),
    )


def _forms_to_try(
    names: tuple[str, ...], padded: bool | None, padded_per: str | None
) -> list[Form]:
    """Return the form that the user has stated, or else all that these sizes can have."""
    # Plain padding needs a single size: with several, each may have its largest in another sample.
    possible = [f for f in Form.all_for(names) if f.padded_per or not f.padded or len(names) == 1]
    if padded is None and padded_per is None:
        return possible
    if (stated := Form(bool(padded or padded_per), padded_per)) not in possible:
        raise PlanError(
            f"The sizes are {list(names)}. With padded, give only one size. With padded_per, give "
            "two or more, and name the one that counts a sample's entries."
        )
    return [stated]


class _Probe(NamedTuple):
    """A batch that has run, as positions in the pool, and what was measured."""

    batch: Ints
    reading: Reading


class _Prober:
    """Chooses the probes of one calibration, and fits their readings.

    Probes are made from a **pool**: a random part of the dataset, with its smallest and largest
    samples. A batch is an array of positions in that pool.

    Args:
        columns: the sizes of all samples, by name.
        forms: the ways in which a batch's sizes may add up. The one that fits best is kept.
        limit, reserved, headroom, most_samples: as for `calibrate_within`.
    """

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
        self._meter = meter
        self._forms = forms
        self._headroom = headroom
        self._limit = max(limit - reserved, 1)  # the bytes that a probe may take
        self._reserved = reserved
        count = len(next(iter(columns.values())))
        random = permuted(np.arange(min(count, _POOL)), count, derive("pool"))
        extremes = [pick(sizes) for sizes in columns.values() for pick in (np.argmin, np.argmax)]
        for form in forms:
            if form.padded_per:  # the samples that are heaviest alone
                entries = columns[form.padded_per].astype(np.float64)
                extremes += [np.argmax(entries * sizes) for sizes in columns.values()]
        self._pool = np.union1d(random, extremes)
        self._columns = {name: sizes[self._pool] for name, sizes in columns.items()}
        self._readings: list[_Probe] = []
        self._failed: list[Ints] = []  # batches that ran out of memory

    def run(self) -> Calibration:
        """Run all probes, and return the calibration.

        1. One small sample shows what the model takes by itself.
        2. Batches grow from one sample to a safe part of the limit, for a first fit.
        3. Batches of each kind of sample are filled ever nearer to the cap, as the fit improves.
        4. Batches of a real plan check the result.
        """
        queues = self._queues()
        smallest = queues[0][:1]
        self._probe(smallest, timed=False)  # optimisers allocate their state in the first step
        first = self._probe(smallest)
        if first is None or first.memory >= self._limit * (1 - self._headroom):
            needs = "runs out of memory"
            if first is not None:
                needs = f"needs {first.memory + self._reserved:,} bytes"
            raise PlanError(
                f"A batch of one small sample {needs}, and the memory limit is "
                f"{self._limit + self._reserved:,}. Raise the limit, or make the model smaller."
            )
        for queue in queues[:_GROWN_QUEUES]:
            self._grow(queue, first.memory)
        for share in _SHARES:
            calibration = self._best_fit()
            for number, queue in enumerate(queues):
                # Begin at a random place, so that each round has other samples.
                start = int(hashed(derive("turn", str(share)), np.array([number]))[0] % len(queue))
                self._probe(self._filled_batch(np.roll(queue, -start), calibration, share))
        return self._checked(self._best_fit())

    def _queues(self) -> list[Ints]:
        """Return shuffled lists of samples of different kinds, each of which makes its own probes.

        Batches of many small and of few large samples let the fit tell its terms apart.
        """
        relative_sizes = [sizes / max(sizes.mean(), 1e-9) for sizes in self._columns.values()]
        overall_size = np.sum(relative_sizes, axis=0)
        by_size = np.argsort(overall_size, kind="stable")
        # A model may not take an empty sample.
        by_size = by_size[np.argmax(overall_size[by_size] > 0) :]
        tenth = len(self._pool) // 10 + 1
        queues = [
            by_size[:tenth],  # small
            by_size,  # all
            by_size[-tenth:],  # large
            by_size[-(tenth // 10 + 1) :],  # the very largest
            by_size[tenth // 2 : 6 * tenth],  # small to middling
        ]
        if len(relative_sizes) > 1:
            # For each size, the samples with most of it in proportion, such as dense graphs.
            for sizes in relative_sizes:
                proportion = sizes / np.maximum(overall_size, 1e-9)
                queues.append(by_size[np.argsort(proportion[by_size], kind="stable")[-tenth:]])
        return [
            queue[permuted(np.arange(len(queue)), len(queue), derive("kind", number))]
            for number, queue in enumerate(queues)
            if len(queue)
        ]

    def _grow(self, queue: Ints, base: int) -> None:
        """Probe ever more of a queue's samples, until they take a good part of the free memory.

        It stays well below the limit, since on the CPU going over it may kill the process.

        Args:
            base: the peak bytes of a step on one small sample.
        """
        room = self._limit - base
        count = 1
        while reading := self._probe(np.resize(queue, count), timed=False):
            used = max(reading.memory - base, 1) / room
            if used > _GROWN_ENOUGH or count >= self._most_samples:
                break
            growth = min(_FASTEST_GROWTH, _GROWTH_TARGET / used)
            count = min(max(int(count * growth), count + 1), self._most_samples)

    def _filled_batch(self, queue: Ints, calibration: Calibration, share: float) -> Ints:
        """Return as many of a queue's first samples as are predicted to fill `share` of the cap.

        A short queue is repeated. The batch is empty if the first sample exceeds the whole cap.
        """
        queue = np.resize(queue, int(share * self._most_samples) + 1)
        added = calibration.sizes(self._sizes_of(queue))[MEMORY]
        totals = added.cumsum()
        if calibration.padded:  # every row of a batch is as large as the largest so far
            rows = np.arange(1, len(queue) + 1)
            if calibration.padded_per:
                rows = self._columns[calibration.padded_per][queue].cumsum()
            totals = np.maximum.accumulate(added) * rows
        fitting = int(np.searchsorted(totals, share * calibration.cap, side="right"))
        if not fitting and totals[0] <= calibration.cap:
            return queue[:1]
        return queue[:fitting]

    def _probe(self, batch: Ints, timed: bool = True) -> Reading | None:
        """Run a batch and keep its reading. Return None if it is empty or runs out of memory."""
        if not len(batch):
            return None
        reading = self._meter.read(self._pool[batch].tolist(), timed)
        if reading is None:
            self._failed.append(batch)
        elif self._meter.probes > 1:  # the first also sets the optimiser up, so it is not fitted
            self._readings.append(_Probe(batch, reading))
        return reading

    def _best_fit(self) -> Calibration:
        """Fit the readings so far in each form, and return the best calibration.

        A later form must halve the error of a plainer one to take its place.
        """
        best, least_error = self._fit_in_form(self._forms[0])
        for form in self._forms[1:]:
            calibration, error = self._fit_in_form(form)
            if error < least_error / 2 - _NO_ERROR:
                best, least_error = calibration, error
        return best

    def _fit_in_form(self, form: Form) -> tuple[Calibration, float]:
        """Fit in one form, and return the calibration with its RMS relative error in memory."""
        # A row for each probe: 1 for the constant, and then its total of each term.
        table = np.array([[1, *form.term_totals(self._sizes_of(b))] for b, _ in self._readings])
        terms = ["batch", *terms_of(self._sizes_of(self._pool[:0]))]
        memory, seconds = np.array([reading for _, reading in self._readings], np.float64).T
        # A small batch's peak may come from another phase, such as the optimiser's step. So memory
        # is fitted to the large ones only, if there are two of those for each term.
        is_fitted = memory - memory.min() >= _LARGE_PROBE * np.ptp(memory)
        if is_fitted.sum() < 2 * len(terms):
            is_fitted[:] = True
        is_timed = seconds > 0
        memory_fit = fit(table[is_fitted], memory[is_fitted])
        time_fit = fit(table[is_timed], seconds[is_timed])
        calibration = Calibration(
            names=tuple(self._columns),
            padded=form.padded,
            memory=dict(zip(terms, memory_fit.tolist(), strict=True)),
            seconds=dict(zip(terms, time_fit.tolist(), strict=True)),
            memory_limit=self._limit,
            headroom=self._headroom,
            cap=1,  # until `_with_cap` sets it
            padded_per=form.padded_per,
        )
        fitted = list(itertools.compress(self._readings, is_fitted))
        errors = [
            self._predicted_bytes(calibration, batch) / reading.memory - 1
            for batch, reading in fitted
        ]
        return self._with_cap(calibration, fitted), float(np.sqrt(np.mean(np.square(errors))))

    def _with_cap(self, calibration: Calibration, probes: list[_Probe]) -> Calibration:
        """Return the calibration with the highest safe cap, and the headroom that it leaves.

        The cap leaves room for the fit's worst underestimate of these probes, and stays below every
        batch that ran out of memory.
        """
        base = calibration.memory["batch"]  # what a step takes without any sample
        underestimate = max(
            reading.memory - self._predicted_bytes(calibration, batch) for batch, reading in probes
        )
        cap = self._limit * (1 - self._headroom) - base - max(underestimate, 0)
        for batch in self._failed:
            failed_bytes = self._predicted_bytes(calibration, batch) - base
            cap = min(cap, failed_bytes * _BELOW_FAILED * (1 - self._headroom))
        cap = max(int(cap), 1)
        return dataclasses.replace(calibration, cap=cap, headroom=1 - (base + cap) / self._limit)

    def _checked(self, calibration: Calibration) -> Calibration:
        """Try a calibration on batches of a real plan, and return it with its errors on them.

        If one of them runs out of memory, fit again, which lowers the cap, and try again.
        """
        for _ in range(_MOST_CHECK_ROUNDS):
            if not (bytes_alone(calibration, self._columns) <= calibration.cap).any():
                raise self._bad_fit_error()
            checks = self._probe_real_batches(calibration)
            if checks is not None:
                return self._with_errors(calibration, checks)
            calibration = self._best_fit()
        raise PlanError(
            "Batches keep running out of memory far below the memory limit. Lower the limit to "
            "what is really free, or give the size that memory depends on, such as edges."
        )

    def _probe_real_batches(self, calibration: Calibration) -> list[_Probe] | None:
        """Plan the pool, and run its heaviest and first batches. Return None once one fails."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sizes, options = calibrated_arguments(calibration, self._columns, {"oversize": "skip"})
            plan = Plan(sizes, **options)
        first_batches = list(itertools.islice(plan.batches(), _CHECKS))
        batches = [*plan.heaviest_batches().values(), *first_batches]
        distinct = {batch.tobytes(): batch for batch in batches}
        checks = []
        for batch in distinct.values():
            reading = self._probe(batch)
            if reading is None:
                return None
            checks.append(_Probe(batch, reading))
        return checks

    def _with_errors(self, calibration: Calibration, checks: list[_Probe]) -> Calibration:
        """Return the calibration with its errors on these batches, and a lower cap if need be."""
        # Both have a row for each batch, with its bytes and its seconds.
        predicted = np.array([calibration.predict(self._sizes_of(batch)) for batch, _ in checks])
        measured = np.array([reading for _, reading in checks])
        errors = abs(predicted / measured - 1)
        memory_error, time_error = np.median(errors, axis=0).tolist()
        worst_memory_error, worst_time_error = errors.max(axis=0).tolist()
        recapped = self._with_cap(calibration, checks)
        if recapped.cap < calibration.cap:
            calibration = recapped
        self._require_sound(calibration, checks)
        return dataclasses.replace(
            calibration,
            memory_error=memory_error,
            time_error=time_error,
            worst_memory_error=worst_memory_error,
            worst_time_error=worst_time_error,
        )

    def _predicted_bytes(self, calibration: Calibration, batch: Ints) -> int:
        """Return the peak memory that a calibration predicts for a batch."""
        peak, _ = calibration.predict(self._sizes_of(batch))
        return peak

    def _sizes_of(self, batch: Ints) -> dict[str, Ints]:
        """Return the sizes of a batch's samples, by name."""
        return {name: sizes[batch] for name, sizes in self._columns.items()}

    def _require_sound(self, calibration: Calibration, checks: list[_Probe]) -> None:
        """Raise `PlanError` if the fit of memory is too bad to give a useful cap.

        That is so if it misses one of the `checks` by much of the room for a batch, or if allowing
        for its misses has taken that much off the cap.
        """
        room = self._limit - calibration.memory["batch"]
        misses = [
            abs(self._predicted_bytes(calibration, batch) - reading.memory)
            for batch, reading in checks
        ]
        # If batches ran out of memory, a low cap is due to those, and not to the fit.
        is_cap_too_low = (
            calibration.cap < (1 - _WORST_MISS) * (1 - self._headroom) * room and not self._failed
        )
        if is_cap_too_low or max(misses) > _WORST_MISS * room:
            raise self._bad_fit_error()

    def _bad_fit_error(self) -> PlanError:
        """Return the error for a model whose memory cannot be predicted from the sizes."""
        return PlanError(
            f"The model's memory does not follow the sizes {list(self._columns)} closely enough "
            "for a cap. Give the size that it depends on too, such as edges or the most neighbours "
            "of an atom. Or give a cap in place of the memory limit."
        )
