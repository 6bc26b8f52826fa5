"""A DataLoader whose batches come with their weights, and which knows how far training is."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch

from . import _lightning
from ._callers import calling
from ._distributed import gathered
from ._errors import PlanError
from ._position import Phase, Position
from .sampler import DistributedBatchSampler

__all__ = ["BatchInfo", "Predictions", "WeightedLoader"]


class BatchInfo(NamedTuple):
    """What a batch is.

    Attributes:
        indices: of its samples, in their order.
        weights: its loss weight for each unit: "samples", and each size by name ("size" if plain).
        filler: it only keeps the ranks in step, and weighs 0.
        epoch, step: where it is. Steps are optimiser steps, from 0 in each epoch.
        ends_step: it is the last of its step's accumulation.
    """

    indices: list[int]
    weights: dict[str, float]
    filler: bool
    epoch: int
    step: int
    ends_step: bool

    @property
    def weight(self) -> float:
        """For a loss that is a mean over samples."""
        return self.weights["samples"]


class _HandedOut(NamedTuple):
    """How far a pass has got to the training loop, and whether its last step is done."""

    position: Position
    batches: int
    finished: bool


class WeightedLoader:
    """Yields `(batch, BatchInfo)` from a loader whose `batch_sampler` is ours.

    It works with workers, prefetching and any collate function. Its `state_dict` counts the
    batches that it has handed out, so it is exact with no argument.

    >>> sampler = DistributedBatchSampler([9, 3, 3, 3], max_total=9)
    >>> loader = WeightedLoader(torch.utils.data.DataLoader(range(4), batch_sampler=sampler))
    >>> sorted((len(batch), info.weight) for batch, info in loader)
    [(1, 0.5), (3, 1.5)]

    Args:
        loader: torch's DataLoader or one of its kin, with `in_order=True`.
        over: as for `Plan.loss_weights`.
    """

    def __init__(self, loader: Any, over: Literal["epoch", "step"] = "epoch") -> None:
        inner = getattr(loader, "_dataloader", loader)  # Ray's wrapper
        sampler = getattr(inner, "batch_sampler", None)
        if not isinstance(sampler, DistributedBatchSampler):
            raise PlanError(
                f"The loader's batch_sampler is a {type(sampler).__name__}. Pass "
                "DataLoader(dataset, batch_sampler=DistributedBatchSampler(...)); under "
                "Accelerate, use evenbatch.integrations.accelerate.prepare."
            )
        if not getattr(inner, "in_order", True):
            raise PlanError("in_order=False mixes up the ranks' steps. Leave it at True.")
        if over not in ("epoch", "step"):
            raise PlanError(f"over must be 'epoch' or 'step', not {over!r}.")
        self.loader, self.dataset, self.batch_sampler = loader, inner.dataset, sampler
        self._over = over
        self._handed_out: _HandedOut | None = None

    @property
    def epoch(self) -> int:
        return self.batch_sampler.epoch

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        self.batch_sampler.set_epoch(epoch, start_step)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[tuple[Any, BatchInfo]]:
        # Being a generator, this starts the workers only once frameworks have set the epoch.
        sampler, infos, self._handed_out = self.batch_sampler, None, None
        if hasattr(self.loader, "set_epoch"):  # Accelerate's loader would impose its own count
            self.loader.set_epoch(sampler.epoch)
        for batch in self.loader:
            # Only now is it certain where the pass began: torchdata loads its state this late.
            infos = infos or self._infos()
            yield batch, next(infos)
        if self._handed_out:
            self._handed_out = self._handed_out._replace(finished=True)

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state after the batches handed out so far. Save it after a whole step."""
        sampler, handed_out = self.batch_sampler, self._handed_out
        sampler._current()
        if handed_out and handed_out[0] is sampler._position:
            return sampler._state_at(*handed_out)
        position = (
            sampler._next_pass()
            if sampler._position.phase is Phase.EXHAUSTED
            else sampler._position
        )
        return sampler._state_at(position, position.start)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sampler = self.batch_sampler
        plan, position = sampler._loaded(state)
        fit = calling("_FitLoop")
        # Lightning's count of batches holds where the steps and the accumulation are the same.
        course, stored = position.course, state["legs"]
        changed = state["fingerprint"] != plan.fingerprint
        if changed and not course.earlier and course.unplanned is None and len(stored) == 1:
            changed = stored[0]["options"]["accumulation_steps"] != position.accumulation_steps
        callbacks = [type(callback).__name__ for callback in fit.trainer.callbacks] if fit else []
        if fit and changed and "ElasticResume" not in callbacks:
            raise PlanError(
                "The checkpoint is from other ranks or options, so Lightning would end the epoch "
                "at the wrong batch. Add evenbatch.integrations.lightning.ElasticResume() to the "
                "Trainer's callbacks."
            )
        length = len(self)
        sampler._go_to(plan, position)
        if fit and len(self) != length:  # the state brought its algorithm
            _lightning.renew_length(fit, self)

    def _infos(self) -> Iterator[BatchInfo]:
        sampler = self.batch_sampler
        position, problem = sampler._position, sampler.plan._problem
        course, start = position.course, position.start
        micro = problem.options.accumulation_steps
        units = ("samples", *problem.samples.names)
        weights = {unit: sampler.loss_weights(unit, self._over) for unit in units}
        for number, indices in enumerate(sampler._batches(position)):
            own = {unit: float(values[number]) for unit, values in weights.items()}
            step, into_step = divmod(start + number, micro)
            last = into_step == micro - 1 or number == len(weights["samples"]) - 1
            finished = last and step == course.last_step - 1
            self._handed_out = _HandedOut(position, start + number + 1, finished)
            yield BatchInfo(indices.tolist(), own, not own["samples"], course.epoch, step, last)


class Predictions:
    """Collects one output a sample on each rank, and gives all of them back in dataset order.

    A metric of the result is the same on any number of ranks.
    """

    def __init__(self) -> None:
        self._outputs: dict[int, Any] = {}

    def add(self, info: BatchInfo, outputs: Iterable[Any]) -> None:
        """`outputs` has one entry for each sample of the batch. Those of a filler are ignored."""
        if isinstance(outputs, torch.Tensor):
            outputs = outputs.detach().cpu()
        # A row of a tensor would be pickled with all of its storage.
        entries = [o.detach().cpu().clone() if isinstance(o, torch.Tensor) else o for o in outputs]
        if len(entries) != len(info.indices):
            raise PlanError(
                f"There are {len(entries):,} outputs for {len(info.indices):,} samples. Split "
                "outputs for each atom or token by sample first, as with outputs.split(sizes)."
            )
        if not info.filler:
            self._outputs.update(zip(info.indices, entries, strict=True))

    def gather(self, process_group: Any = None) -> list[Any]:
        """Entry `i` is sample `i`'s output, or None if it was left out. Call it on every rank."""
        everyone = gathered(self._outputs, process_group)
        merged = {index: output for outputs in everyone for index, output in outputs.items()}
        return [merged.get(index) for index in range(max(merged, default=-1) + 1)]
