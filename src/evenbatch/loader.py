"""A DataLoader whose batches come with their weights, and which knows how far training is.

`WeightedLoader` is the public face of two things from `serving`. Its *source* gives the batches,
from a plan or a stream. The *host* is the framework that drives the loop, if any does.

A *pass* is one iteration over the loader. A sampler's *cursor* holds its plan and position.
"""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ._migrations import finder_of_old_names, with_added_attributes
from .sampler import DistributedBatchSampler, cursor_of
from .serving import BatchInfo, Host, IfHostExpects, OpenPasses, PlannedSource, Source, find_host
from .serving import spot_check as _spot_check
from .sizes import refuse_stream
from .streaming import StreamedSource, stream_in
from .support import PlanError

__all__ = ["BatchInfo", "WeightedLoader"]

# The attributes of a DataLoader, but for its dataset and its samplers.
_SETTINGS = {
    "batch_size",
    "collate_fn",
    "drop_last",
    "generator",
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
}
_NOT_PICKLED = ("_source", "_open_passes")


class WeightedLoader:
    """Yields `(batch, BatchInfo)` from a loader whose `batch_sampler` is ours, or of a `Stream`.

    It works with any collate function. Its `state_dict` counts the batches that it has handed out,
    so it is exact however far the DataLoader's workers have fetched ahead.

    >>> import torch
    >>> sampler = DistributedBatchSampler([9, 3, 3, 3], max_total=9)
    >>> loader = WeightedLoader(torch.utils.data.DataLoader(range(4), batch_sampler=sampler))
    >>> sorted((len(batch), info.weight) for batch, info in loader)
    [(1, 0.5), (3, 1.5)]

    Args:
        loader: torch's DataLoader or one of its kin, with `in_order=True`. With `batch_size=None`,
            its `sampler` is ours, and the dataset gets each whole batch; or its dataset is a
            `Stream`. A `Stream` may also be given as it is.
        over: as for `Plan.loss_weights`. By default "epoch"; for a `Stream` always "step".
        across_ranks: likewise.
        spot_check: load 8 samples before the first batch to compare them with their sizes,
            compare the first batches with the cap, and compare this rank with its neighbours.
    """

    batch_sampler: Any = IfHostExpects(None)  # a stream has none
    _host: Host | None = None  # by default, it is looked for at each use

    def __init__(
        self,
        loader: Any,
        over: Literal["epoch", "step"] | None = None,
        *,
        across_ranks: bool = False,
        spot_check: bool = True,
    ) -> None:
        if over not in (None, "epoch", "step"):
            raise PlanError(f"over must be 'epoch' or 'step', not {over!r}.")
        self.loader = loader
        self._over = over
        self._across_ranks = across_ranks
        self._spot_check = spot_check
        self._source = self._new_source()
        self._open_passes = OpenPasses(self._source)

    def _new_source(self) -> Source:
        """Make the source for the loader's stream or sampler, and set a DataLoader's attributes."""
        # Ray Train wraps a DataLoader. The import is late, as `integrations` builds on us.
        ray = importlib.import_module("evenbatch.integrations._ray")
        inner = ray.loader_inside(self.loader)
        stream = stream_in(inner)
        if stream is None:
            return self._planned_source(inner)
        if self._over == "epoch":
            raise PlanError("A stream's epoch is not known beforehand. Pass over='step'.")
        self.dataset: Any = stream
        self.sampler = self  # frameworks call `set_epoch` on a loader's `sampler`
        move = ray.batch_mover(self.loader)  # None unless Ray is to put batches on the device
        return StreamedSource(stream, inner, self._across_ranks, move, self._spot_check)

    def _planned_source(self, inner: Any) -> PlannedSource:
        """Make the source for a DataLoader that draws from our sampler.

        It also sets `batch_sampler` and `dataset`, and checks that there is a size for each sample.
        """
        sampler = self.batch_sampler = _sampler_of(inner)
        self.dataset = inner.dataset
        cursor = cursor_of(sampler)
        # With batch_size=None the dataset gets each whole batch, so it has no samples to check.
        has_samples = sampler is getattr(inner, "batch_sampler", None)
        if has_samples:
            _spot_check.check_length(cursor.plan_so_far.samples, inner.dataset)
        return PlannedSource(
            self.loader,
            inner,
            sampler,
            cursor,
            over=self._over or "epoch",
            across_ranks=self._across_ranks,
            spot_check=self._spot_check and has_samples,
            compares_ranks=self._spot_check,
        )

    def _current_host(self) -> Host:
        """Return the framework that this loader is tied to, or else the one that is calling."""
        return self._host or find_host()

    def __getattr__(self, name: str) -> Any:
        """Return a setting of the DataLoader, such as `collate_fn`."""
        if name not in _SETTINGS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.loader, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("WeightedLoader", state))
        self._source = self._new_source()
        self._open_passes = OpenPasses(self._source)

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self._source.epoch

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass and, unless this is a stream, its first step."""
        self._source.set_epoch(epoch, start_step)
        if start_step is not None:
            self._open_passes.forget_positions()

    def __len__(self) -> int:
        """Return this rank's batches in the whole epoch. A stream raises `TypeError`."""
        source = self._source
        host = self._current_host()
        host.note_length(self)
        # Where steps differ in their number of batches, a framework may take each as one item.
        if source.steps is not None and source.options.cuts_steps and host.takes_whole_steps(self):
            return source.steps
        return source.length()

    def __bool__(self) -> bool:
        """Return True. Python would otherwise ask for the length, which a stream does not have."""
        return True

    def __iter__(self) -> Iterator[tuple[Any, BatchInfo]]:
        """Return the next pass: each of this rank's batches with its `BatchInfo`."""
        host = self._current_host()
        items = host.iterate(self, self._source)
        return self._open_passes.followed(items, notes_batches=not host.owns_the_loop)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out so far. Save it after a whole step.

        Raises `PlanError` if that may not be the position of training: while another thread
        iterates over this loader, or right after a second pass inside the first.
        """
        return self._open_passes.state_dict(self._current_host().batches_ahead(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass. A refused state changes nothing."""
        self._current_host().load_state(self, self._source, state)
        self._open_passes.forget_positions()


# Lets older pickles find this module's classes under their earlier names.
__getattr__ = finder_of_old_names(__name__)


def _sampler_of(loader: Any) -> DistributedBatchSampler:
    """Return our sampler in a DataLoader, or raise `PlanError` if it has none.

    It is the `batch_sampler`, or with `batch_size=None` the `sampler`. A loader that yields its
    batches out of order is refused, since they could not be matched with their weights.
    """
    refuse_stream(getattr(loader, "dataset", None))
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedBatchSampler):
        raise PlanError(
            f"The loader's batch_sampler is a {type(sampler).__name__}. Pass "
            "DataLoader(dataset, batch_sampler=DistributedBatchSampler(...)); under "
            "Accelerate, use evenbatch.integrations.accelerate.prepare."
        )
    if not getattr(loader, "in_order", True):
        raise PlanError("in_order=False mixes up the ranks' steps. Leave it at True.")
    return sampler


def source_of(loader: WeightedLoader) -> Source:
    """Return what a loader draws from. This is for the rest of the package, and is not public."""
    return loader._source  # noqa: SLF001


def set_host(loader: WeightedLoader, host: Host) -> None:
    """Tie a loader to a framework that is not on the stack when it is used. It is not public."""
    loader._host = host  # noqa: SLF001
