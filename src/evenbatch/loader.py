"""A DataLoader whose batches come with their weights, and which knows how far training is."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from .sampler import DistributedBatchSampler, cursor_of
from .serving import (
    BatchInfo,
    PaddingWatch,
    Phase,
    Position,
    Predictions,
    infos_of_pass,
    lightning,
    lightning_trainer,
)
from .serving import spot_check as _spot_check
from .sizes import refuse_stream
from .streaming import progress_of, stream_in, weighted_batches, workers_of
from .support import PlanError

__all__ = ["BatchInfo", "Predictions", "WeightedLoader"]


class _HandedOut(NamedTuple):
    """How far a pass has got to the training loop, and whether its last step is done."""

    position: Position
    batches: int
    finished: bool


class WeightedLoader:
    """Yields `(batch, BatchInfo)` from a loader whose `batch_sampler` is ours, or of a `Stream`.

    It works with workers, prefetching and any collate function. Its `state_dict` counts the
    batches that it has handed out, so it is exact with no argument.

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
        spot_check: load 8 samples before the first batch to compare them with their sizes, and
            compare the first batches with the cap.
    """

    def __new__(cls, loader: Any = None, *_: Any, **__: Any) -> "WeightedLoader":
        streams = cls is WeightedLoader and stream_in(_unwrapped(loader)) is not None
        return super().__new__(StreamLoader if streams else cls)

    def __init__(
        self,
        loader: Any,
        over: Literal["epoch", "step"] | None = None,
        *,
        across_ranks: bool = False,
        spot_check: bool = True,
    ) -> None:
        inner = _unwrapped(loader)
        refuse_stream(getattr(inner, "dataset", None))
        sampler = getattr(inner, "batch_sampler", None)
        # With batch_size=None the dataset gets each whole batch, so it has no samples to check.
        by_sample = sampler is not None
        sampler = sampler if by_sample else getattr(inner, "sampler", None)
        if not isinstance(sampler, DistributedBatchSampler):
            raise PlanError(
                f"The loader's batch_sampler is a {type(sampler).__name__}. Pass "
                "DataLoader(dataset, batch_sampler=DistributedBatchSampler(...)); under "
                "Accelerate, use evenbatch.integrations.accelerate.prepare."
            )
        if not getattr(inner, "in_order", True):
            raise PlanError("in_order=False mixes up the ranks' steps. Leave it at True.")
        over = "epoch" if over is None else over
        if over not in ("epoch", "step"):
            raise PlanError(f"over must be 'epoch' or 'step', not {over!r}.")
        self.loader, self.dataset, self.batch_sampler = loader, inner.dataset, sampler
        if by_sample:
            _spot_check.check_length(cursor_of(sampler).plan_so_far.samples, inner.dataset)
        self._over, self._across_ranks = over, across_ranks
        self._spot_check = spot_check and by_sample
        self._start_checks()

    def _start_checks(self) -> None:
        measured = cursor_of(self.batch_sampler).provenance.measured
        self._samples_checked = measured or not self._spot_check
        self._padding_watch = PaddingWatch() if self._spot_check else None
        self._handed_out: _HandedOut | None = None

    def __getstate__(self) -> dict[str, Any]:
        passing = ("_samples_checked", "_padding_watch", "_handed_out")
        return {name: value for name, value in vars(self).items() if name not in passing}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_across_ranks": False, "_spot_check": True} | state)
        self._start_checks()

    @property
    def epoch(self) -> int:
        """The sampler's."""
        return self.batch_sampler.epoch

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """As for the sampler."""
        self.batch_sampler.set_epoch(epoch, start_step)

    def __len__(self) -> int:
        sampler = self.batch_sampler
        return sampler.plan.num_steps if self._trainer_of_whole_steps() else len(sampler)

    def __iter__(self) -> Iterator[tuple[Any, BatchInfo]]:
        if trainer := self._trainer_of_whole_steps():
            return lightning.in_whole_steps(trainer, self._pairs())  # type: ignore[return-value]
        return self._pairs()

    def _trainer_of_whole_steps(self) -> Any:
        """Lightning's trainer, if it trains on this loader and steps differ in their batches."""
        if not cursor_of(self.batch_sampler).plan_so_far.options.cuts_steps:
            return None
        trainer = lightning_trainer()
        return trainer if lightning.trains_on(trainer, self) else None

    def _pairs(self) -> Iterator[tuple[Any, BatchInfo]]:
        # Being a generator, this starts the workers only once frameworks have set the epoch.
        sampler, infos, self._handed_out = self.batch_sampler, None, None
        cursor = cursor_of(sampler)
        if trainer := lightning_trainer():
            lightning.load_forgotten_state(trainer, self)
            if lightning.trains_on(trainer, self):
                lightning.count_epoch_as_started(trainer, has_length=True)
                lightning.warn_of_lost_batch(trainer)
                self._warn_of_unused(lightning.held_states(trainer))
        if not self._samples_checked:
            _spot_check.spot_check(cursor.plan.samples, _unwrapped(self.loader))
            self._samples_checked = True
        if hasattr(self.loader, "set_epoch"):  # Accelerate's loader would impose its own count
            self.loader.set_epoch(sampler.epoch)
        for batch in self.loader:
            # Only now is it certain where the pass began: torchdata loads its state this late.
            infos = infos or self._infos()
            info = next(infos)
            if self._padding_watch:
                self._padding_watch.check(cursor.plan_so_far.problem, info.indices, batch)
            yield batch, info
        if self._handed_out:
            self._handed_out = self._handed_out._replace(finished=True)

    def _warn_of_unused(self, states: list[Any]) -> None:
        """Lightning drops the states of a checkpoint that it takes for the end of an epoch."""
        for state in states:
            with contextlib.suppress(PlanError):  # it is another loader's
                _, position = cursor_of(self.batch_sampler).loaded(state)
                if position.start and position.epoch_plan.epoch == self.epoch:
                    warnings.warn(
                        f"Lightning starts epoch {self.epoch} again, though the checkpoint is from "
                        f"its step {position.start_step:,}, so those steps come twice. The "
                        "checkpoints of this run will resume exactly.",
                        stacklevel=2,
                    )

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state after the batches handed out so far. Save it after a whole step."""
        cursor, handed_out = cursor_of(self.batch_sampler).settled(), self._handed_out
        position = cursor.position
        if handed_out and handed_out.position is position:
            return cursor.state_at(*handed_out)
        if position.phase is Phase.EXHAUSTED:
            position = cursor.next_pass()
        return cursor.state_at(position, position.start)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass. A refused state changes nothing."""
        cursor = cursor_of(self.batch_sampler)
        plan, position = cursor.loaded(state)
        trainer = lightning_trainer()
        fit = lightning.trains_on(trainer, self)
        # Lightning's count of batches holds where the steps and the accumulation are the same.
        epoch_plan, stored = position.epoch_plan, state["legs"]
        changed = state["fingerprint"] != plan.fingerprint
        if changed and not epoch_plan.earlier and epoch_plan.unplanned is None and len(stored) == 1:
            changed = stored[0]["options"]["accumulation_steps"] != plan.options.accumulation_steps
        elif changed and plan.options.cuts_steps:  # Lightning counts steps then
            accumulated = stored[-1]["options"]["accumulation_steps"] > 1
            changed = accumulated or epoch_plan.last_step != plan.num_steps
        if fit and changed and not lightning.moves_batch_count(trainer):
            raise PlanError(
                "The checkpoint is from other ranks or options, so Lightning would end the epoch "
                "at the wrong batch. Add evenbatch.integrations.lightning.ElasticResume() to the "
                "Trainer's callbacks."
            )
        length = len(self)
        cursor.go_to(plan, position)
        if fit and len(self) != length:  # the state brought its algorithm
            lightning.renew_length(trainer, self)

    def _infos(self) -> Iterator[BatchInfo]:
        cursor = cursor_of(self.batch_sampler)
        position = cursor.position
        for after, info in infos_of_pass(cursor, self._over, self._across_ranks):
            finished = info.ends_step and info.step == position.epoch_plan.last_step - 1
            self._handed_out = _HandedOut(position, after, finished)
            yield info


class StreamLoader(WeightedLoader):
    """What `WeightedLoader` is for a `Stream`. It is not public.

    Attributes:
        on_device: moves a batch, for a framework whose own loader would have.
    """

    def __init__(
        self,
        loader: Any,
        over: str | None = None,
        *,
        across_ranks: bool = False,
        spot_check: bool = True,
    ) -> None:
        if over not in (None, "step"):
            raise PlanError("A stream's epoch is not known beforehand. Pass over='step'.")
        self.loader, self._across_ranks = _unwrapped(loader), across_ranks
        self.dataset: Any = stream_in(self.loader)
        self.on_device: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def epoch(self) -> int:
        return progress_of(self.dataset).epoch

    @property
    def sampler(self) -> "StreamLoader":
        """Itself. Frameworks call `set_epoch` on a loader's `sampler`."""
        return self

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        if start_step:
            raise PlanError("A stream cannot seek. Go on from a state_dict() instead.")
        self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        raise TypeError("A stream has no length.")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[tuple[Any, BatchInfo]]:
        trainer = lightning_trainer()
        if trains := lightning.trains_on(trainer, self):
            stored = self.epoch if progress_of(self.dataset).is_loaded else None
            self.set_epoch(lightning.epoch_to_read(trainer, stored))
            lightning.warn_of_lost_batch(trainer)
        may_be_early = trains and not lightning.held_states(trainer)
        for batch, info in weighted_batches(self.dataset, self.loader, self._across_ranks):
            yield self.on_device(batch) if self.on_device else batch, info
            if trains:  # only now has Lightning, which fetches one ahead, settled its restart
                lightning.count_epoch_as_started(trainer, has_length=False)
            if may_be_early:
                lightning.refuse_late_state(trainer)

    def state_dict(self) -> dict[str, Any]:
        trainer = lightning_trainer()
        ahead = lightning.trains_on(trainer, self) and lightning.is_ahead(trainer)
        return progress_of(self.dataset).state_dict(ahead)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        progress_of(self.dataset).load_state_dict(state, str(workers_of(self.loader) or 1))


def _unwrapped(loader: Any) -> Any:
    """The DataLoader inside Ray's wrapper."""
    return getattr(loader, "_dataloader", loader)
