"""Notice that `accelerator.prepare` has put its own sharing around our sampler or stream.

`serving.find_host` calls `host_of` for each running method of the modules in `CALLERS`. Loaders
from our own `prepare` have another host, in `_prepare`.
"""

from typing import Any

from ...serving import Host
from ...support import PlanError, attributes_of

CALLERS = ("accelerate.data_loader",)


def host_of(caller: Any) -> Host | None:
    """Return a host if `caller` deals out what it reads to several processes."""
    # Accelerate's classes are told by their attributes, so that this need not import them.
    attributes = attributes_of(caller)
    processes = 1
    if {"slice_fn", "state"} <= attributes.keys():  # `DataLoaderDispatcher`: one process reads
        processes = attributes["state"].num_processes
    # `BatchSamplerShard` and `IterableDatasetShard` keep every n-th batch.
    elif "process_index" in attributes and attributes.keys() & {"batch_sampler", "split_batches"}:
        processes = attributes.get("num_processes", 1)
    return _SecondSharing(processes) if processes > 1 else None


class _SecondSharing(Host):
    """Stands for a loader of Accelerate's that deals its batches out to so many processes."""

    def __init__(self, processes: int) -> None:
        self._processes = processes

    def check_sharing(self, ranks: int) -> None:
        """Raise `PlanError` if we have shared the batches out among several ranks already."""
        if ranks > 1:
            raise PlanError(
                "Accelerate is sharing out batches that are already this rank's, which would lose "
                f"{1 - 1 / self._processes:.0%} of the data. Instead of accelerator.prepare("
                "loader), use evenbatch.integrations.accelerate.prepare(accelerator, loader); with "
                "transformers, use evenbatch.integrations.transformers.EvenBatchTrainer."
            )
