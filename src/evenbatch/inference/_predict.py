"""`predict`: run a model on packed batches, and yield its outputs in the samples' order.

This file reads and measures the samples a buffer at a time, and puts the outputs in order. The
`Runner` of `_running` packs each buffer into batches and runs them.

A *buffer* is the samples that are read and packed together. A sample's *position*, or index, is its
number in the input. A `Recipe` holds the checked options. A `Stop` is an error that is put off
until the outputs before its sample have been yielded.
"""

import contextlib
import itertools
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..calibration import Calibration
from ..planning import Ints
from ..streaming import NO_SAMPLES, BufferedSamples, BufferMeasurer, Recipe, Stream, progress_of
from ..support import PlanError, count_of, each_sample, holds_samples, progress_bar
from ._running import Runner, Stop

_BAR_DELAY = 2  # in seconds. Shorter work shows no bar.
_log = logging.getLogger("evenbatch")


def predict(
    run: Callable[[list[Any]], Any],
    samples: Iterable[Any],
    *,
    measure: Callable[[Any], Any] | str | Sequence[str],
    cutoff: float | None = None,
    max_neighbors: int | None = None,
    max_total: int | Mapping[str, int] | None = None,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    max_samples: int | None = None,
    padded: bool = False,
    padded_per: str | None = None,
    pad_to_multiple_of: int | None = None,
    shapes: Sequence[int] | None = None,
    rows: int | None = None,
    oversize: Literal["error", "alone", "skip"] = "error",
    buffer: int = 1000,
    by: Any = None,
) -> Iterator[Any]:
    """Call `run` on full batches, and yield one output for each sample, in their order.

    >>> shout = lambda texts: [text.upper() for text in texts]
    >>> list(predict(shout, ["a", "longer", "text"], measure=len, max_total=6))
    ['A', 'LONGER', 'TEXT']

    It reads at most two buffers ahead of what it has yielded. If `run` runs out of memory, the cap
    is lowered, and no sample is lost.

    Args:
        run: takes a list of samples, and returns what `Predictions.add` takes as `outputs`.
        samples: any iterable. It may be endless.
        measure: gives a sample's size, or a dict of sizes. For ASE's `Atoms`, it may be what
            `read_sizes` takes, with its `cutoff` and `max_neighbors`.
        max_total: as for `Stream`, as are `calibration`, `max_samples`, `padded`, `padded_per`,
            `pad_to_multiple_of`, `shapes`, `rows` and `buffer`.
        oversize: a sample above the cap is an "error", runs "alone", or is skipped. With "skip" it
            yields None, and so does one that runs out of memory alone.
        by: as for `Predictions.add`.

    Raises:
        PlanError: for a sample that is too large, after all earlier outputs were yielded.
    """
    if not callable(run):
        raise PlanError("run must be a function from a list of samples to their outputs.")
    if max_total is None and calibration is None:
        raise PlanError("predict needs max_total or calibration. A cap that is too high is safe.")
    # The stream checks the options and the source. It is never iterated.
    stream = Stream(
        samples,
        measure=measure,
        cutoff=cutoff,
        max_neighbors=max_neighbors,
        max_total=max_total,
        calibration=calibration,
        max_samples=max_samples,
        padded=padded,
        padded_per=padded_per,
        pad_to_multiple_of=pad_to_multiple_of,
        shapes=shapes,
        rows=rows,
        oversize=oversize,
        buffer=buffer,
        shuffle=False,
        num_replicas=1,
        rank=0,
    )
    if callable(samples) and not holds_samples(samples):
        raise PlanError("samples is a function. Pass the iterable that it returns.")
    return _outputs(run, samples, progress_of(stream).recipe, by)


def _outputs(
    run: Callable[[list[Any]], Any], samples: Iterable[Any], recipe: Recipe, by: Any
) -> Iterator[Any]:
    """Yield the outputs of `predict`, with a progress bar, and log how many samples were skipped.

    It is a generator apart from `predict`, so that bad arguments are refused at the call.
    """
    total = operator.length_hint(samples) or None
    source = each_sample(samples)
    measurer = BufferMeasurer(
        recipe.measure, recipe.calibration, lambda index: f"position {index:,}"
    )
    with progress_bar("predicting", "sample", total, delay=_BAR_DELAY) as advance:
        runner = Runner(run, recipe, measurer, by, advance)
        try:
            yield from _in_order(runner, source, measurer, recipe.buffer)
        finally:
            if runner.skipped:
                skipped = count_of(runner.skipped, "sample")
                _log.warning(f"evenbatch: None was yielded for {skipped} that did not fit")


def _in_order(
    runner: Runner, source: Iterator[Any], measurer: BufferMeasurer, buffer: int
) -> Iterator[Any]:
    """Run one buffer after another, and yield the outputs in the samples' order.

    Some samples of a buffer wait for the next buffer's batches. The outputs of all samples after
    the first of those are held back until then.
    """
    num_read = num_yielded = 0
    while True:
        new, stop = _read_buffer(source, measurer, num_read, buffer)
        num_read += len(new.samples)
        is_last = len(new.samples) < buffer
        stop = runner.run_buffer(new, is_last) or stop  # the runner's is at an earlier sample
        del new  # or its samples would be held while the next buffer is read
        # Outputs are ready up to the stop, or else up to the first sample that still waits.
        if stop:
            end = stop.position
        else:
            waiting = runner.waiting.indices
            end = int(waiting.min(initial=num_read))  # all that were read, if none waits
        # A skipped sample has no output, and gets None.
        yield from map(runner.outputs.pop, range(num_yielded, end), itertools.repeat(None))
        if stop:
            raise stop.error
        if is_last:
            return
        num_yielded = end


def _read_buffer(
    source: Iterator[Any], measurer: BufferMeasurer, start: int, count: int
) -> tuple[BufferedSamples, Stop | None]:
    """Read and measure the next `count` samples, the first of which has the position `start`.

    If a sample cannot be read or measured, return those before it, and a `Stop` with the error.
    """
    samples: list[Any] = []
    stop = None
    try:
        samples.extend(itertools.islice(source, count))
    except Exception as error:
        stop = Stop(start + len(samples), error)
    if not samples:
        return NO_SAMPLES, stop
    indices = np.arange(start, start + len(samples), dtype=np.int64)
    # A stream numbers its samples in two ways. Here both are the position, so it is given twice.
    with contextlib.suppress(PlanError):
        return BufferedSamples(samples, measurer.sizes_of(samples, indices), indices, indices), stop
    # Measuring them together has failed. Measure one by one, to find the first bad sample.
    columns: list[Ints] = []
    for index, sample in enumerate(samples, start):
        try:
            columns.append(measurer.sizes_of([sample], [index]))
        except PlanError as error:
            stop = Stop(index, error)
            break
    if not columns:
        return NO_SAMPLES, stop
    indices = indices[: len(columns)]
    return BufferedSamples(samples[: len(columns)], np.hstack(columns), indices, indices), stop


predict.__module__ = "evenbatch"  # its public path
