"""Measure where the time of a training run goes, and learn what a batch costs.

A rank's **own time** for a batch is that of the forward and backward pass, without the time in
which it waits for other ranks.

While the run goes on, `_recorder` keeps a row for each batch. `_stopwatch` gives it the own time,
read from a `_clock`, and `_batches` the sizes. `_memory_note` explains running out of memory.

For a report, `_timings` joins the rows of all ranks. `_fitting` fits time to sizes, `_causes` says
why ranks wait, and `_forecast` what a plan would gain. `_report` puts that into words and charts.
"""

from ._batches import Batch, Describe, batches_in, options_of
from ._recorder import Recorder
from ._report import WatchReport, report_of
from ._watch import Watch

__all__ = [
    "Batch",
    "Describe",
    "Recorder",
    "Watch",
    "WatchReport",
    "batches_in",
    "options_of",
    "report_of",
]

for _public in (Watch, WatchReport):
    _public.__module__ = "evenbatch"
