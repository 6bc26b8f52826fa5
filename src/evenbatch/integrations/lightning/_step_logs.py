"""Log one figure for a step, where `training_step` has logged one for each of its batches.

Lightning takes the whole step for one batch, and would keep only the last value of each name.
"""

import collections
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...serving import BatchInfo
from ...support import is_a
from .._patching import replaced, wrapped

_EXTREMES = {"max": torch.max, "min": torch.min, torch.max: torch.max, torch.min: torch.min}


class _Logged(NamedTuple):
    """One call of `self.log`, with its other arguments by name."""

    batch: int
    value: Any
    options: dict[str, Any]


class StepLogs:
    """Collects what a module logs for the batches of one step.

    Args:
        infos: those of the step's batches.
        has_weights: `training_step` gets each `BatchInfo`, and so returns a weighted loss.
    """

    def __init__(self, module: Any, infos: list[BatchInfo], has_weights: bool) -> None:
        self._module, self._infos, self._has_weights = module, infos, has_weights
        self._logged: dict[str, list[_Logged]] = collections.defaultdict(list)
        self._metrics: dict[str, Any] = {}  # those of torchmetrics, by the name in the log
        self._losses: list[Any] = []  # that `training_step` has returned so far

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Hold back what `training_step` logs, and on leaving log each name once."""
        with wrapped(self._module, "log", self._note):
            yield
        # `LightningModule.log` takes its defaults from the hook that is running.
        with replaced(self._module, _current_fx_name="training_step"):
            for name, calls in self._logged.items():
                options = calls[-1].options | {"batch_size": self._batch_size_of(calls)}
                figure = self._figure_of(calls)
                if (metric := self._metrics.get(name)) is not None:
                    metric._forward_cache = figure  # Lightning logs that as the step's value
                self._module.log(name, figure if metric is None else metric, **options)

    def end_batch(self, loss: Any) -> None:
        """Note what `training_step` has returned for the batch in hand."""
        self._losses.append(loss)

    def _note(self, log: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        # A metric adds up its epoch by itself, and keeps its value on the latest batch.
        is_metric = is_a(value, "torchmetrics", "Metric")
        number = value._forward_cache if is_metric else value
        is_number = isinstance(number, (int, float)) or (
            isinstance(number, torch.Tensor) and number.numel() == 1
        )
        if not is_number or self._module._current_fx_name != "training_step":
            log(name, value, *args, **kwargs)
            return
        positional = list(inspect.signature(log).parameters)[2:] if args else []
        options = dict(zip(positional, args, strict=False)) | kwargs
        self._logged[name].append(_Logged(len(self._losses), self._as_tensor(number), options))
        if is_metric:
            self._metrics[name] = value

    def _as_tensor(self, value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            dtype = torch.promote_types(value.dtype, torch.float32)
            return value.detach().reshape(()).to(self._module.device, dtype)
        return torch.full((), float(value), device=self._module.device)

    def _count_of(self, call: _Logged) -> int:
        """Return how many things a logged value is a mean over."""
        info = self._infos[call.batch]
        return 0 if info.filler else call.options.get("batch_size") or len(info.indices)

    def _is_by_sample(self, calls: list[_Logged]) -> bool:
        """Return whether each value is a mean over its batch's samples, as far as the call says."""
        return all(
            call.options.get("batch_size") in (None, len(self._infos[call.batch].indices))
            for call in calls
        )

    def _batch_size_of(self, calls: list[_Logged]) -> int:
        """Return what the step's figure weighs on this rank, in Lightning's mean over an epoch."""
        count = float(sum(self._count_of(call) for call in calls))
        weight = sum(self._infos[call.batch].weight for call in calls)
        if calls[-1].options.get("sync_dist") and self._is_by_sample(calls) and weight:
            # The figure holds this rank's share already, so all ranks must now weigh the same.
            count *= self._module.trainer.world_size / weight
        return max(round(count), 1)

    def _figure_of(self, calls: list[_Logged]) -> torch.Tensor:
        """Return the step's figure, from the values that were logged under one name."""
        options = calls[-1].options
        real = [call for call in calls if not self._infos[call.batch].filler]
        if not real:  # the other ranks may wait for this one's part
            return torch.zeros_like(calls[-1].value)
        values, reduce = (
            torch.stack([call.value for call in real]),
            options.get("reduce_fx", "mean"),
        )
        if reduce in _EXTREMES:
            return _EXTREMES[reduce](values)
        if reduce in ("sum", torch.sum):
            return values.sum()

        def mean_over(unit: str) -> torch.Tensor:
            weights = [self._infos[call.batch].weights[unit] for call in real]
            # Lightning averages the ranks' values. The weights allow for that, as they do for DDP.
            return _total(values, weights) if options.get("sync_dist") else _mean(values, weights)

        figure, losses = mean_over("samples"), [self._losses[call.batch] for call in real]
        if not self._is_by_sample(real):
            figure = _mean(values, [self._count_of(call) for call in real])
        if not self._has_weights or any(loss is None for loss in losses):
            return figure
        # The loss itself shows in being what `training_step` returned, with or without a weight.
        returned = torch.stack([self._as_tensor(loss) for loss in losses]).to(values.dtype)
        for unit in () if options.get("batch_size") else self._infos[0].weights:
            weights = [self._infos[call.batch].weights[unit] for call in real]
            is_its_mean = torch.isclose(_each(values, weights), returned).all()
            figure = torch.where(is_its_mean, mean_over(unit), figure)
        return torch.where(torch.isclose(values, returned).all(), values.sum(), figure)


def _each(values: torch.Tensor, weights: list[Any]) -> torch.Tensor:
    return torch.stack([value * weight for value, weight in zip(values, weights, strict=True)])


def _total(values: torch.Tensor, weights: list[Any]) -> torch.Tensor:
    return _each(values, weights).sum()


def _mean(values: torch.Tensor, weights: list[Any]) -> torch.Tensor:
    return _total(values, weights) / float(sum(weights) or 1)
