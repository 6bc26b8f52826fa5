"""Log one figure for a step, where `training_step` has logged one for each of its batches.

Lightning takes the whole step for one batch, and would keep only the last value of each name.
`_whole_steps` makes a `StepLogs` for each step, which combines those values.

A *figure* is the one value that is logged for the step. A *unit* is what a loss may be a mean over,
such as samples or tokens, and each batch has a loss weight for each unit. A *filler* is a batch of
loss weight 0 that only keeps the ranks in step. `sync_dist`, `batch_size` and `reduce_fx` are
arguments of Lightning's `self.log`.
"""

import collections
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...serving import BatchInfo
from ...support import is_a
from .._patching import Stock, replaced, wrapped

# For each `reduce_fx` of `self.log` that picks one value, the function that does so.
_EXTREMES = {"max": torch.max, "min": torch.min, torch.max: torch.max, torch.min: torch.min}


class _Logged(NamedTuple):
    """One call of `self.log`: the batch's number in its step, the value, and other arguments."""

    batch: int
    value: Any
    options: dict[str, Any]


class StepLogs:
    """Collects what a module logs for the batches of one step.

    Args:
        module: the one whose `training_step` logs.
        infos: the `BatchInfo` of each of the step's batches.
        has_weights: `training_step` gets each `BatchInfo`, and so returns a weighted loss.
    """

    def __init__(self, module: Any, infos: list[BatchInfo], has_weights: bool) -> None:
        self._module = module
        self._infos = infos
        self._has_weights = has_weights
        self._logged: dict[str, list[_Logged]] = collections.defaultdict(list)
        self._metrics: dict[str, Any] = {}  # those of torchmetrics, by the name in the log
        self._losses: list[Any] = []  # that `training_step` has returned so far

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Hold back what `training_step` logs, and on leaving log each name once."""
        with wrapped(self._module, "log", self._note):
            yield
        # `LightningModule.log` takes its defaults from the hook named in `_current_fx_name`.
        with replaced(self._module, _current_fx_name="training_step"):
            for name, calls in self._logged.items():
                self._log_once(name, calls)

    def _log_once(self, name: str, calls: list[_Logged]) -> None:
        """Log the step's figure in place of all these calls."""
        options = {**calls[-1].options, "batch_size": self._batch_size_of(calls)}
        figure = self._figure_of(calls)
        metric = self._metrics.get(name)
        if metric is None:
            self._module.log(name, figure, **options)
        else:
            metric._forward_cache = figure  # Lightning logs that as the step's value
            self._module.log(name, metric, **options)

    def end_batch(self, loss: Any) -> None:
        """Note what `training_step` has returned for the batch in hand."""
        self._losses.append(loss)

    def _note(self, log: Stock, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Stand in for `self.log`: keep a number from `training_step`, and pass all else on."""
        # A metric adds up its epoch by itself. `_forward_cache` is its value on the latest batch.
        is_metric = is_a(value, "torchmetrics", "Metric")
        number = value._forward_cache if is_metric else value
        is_number = isinstance(number, (int, float)) or (
            isinstance(number, torch.Tensor) and number.numel() == 1
        )
        if not is_number or self._module._current_fx_name != "training_step":
            log(name, value, *args, **kwargs)
            return
        # These are the parameters of `log` that follow the name and the value.
        positional = list(inspect.signature(log).parameters)[2:] if args else []
        options = dict(zip(positional, args, strict=False)) | kwargs
        # Each finished batch has left one loss, so their count is the number of the batch in hand.
        self._logged[name].append(_Logged(len(self._losses), self._as_tensor(number), options))
        if is_metric:
            self._metrics[name] = value

    def _as_tensor(self, value: Any) -> torch.Tensor:
        """Return a number as a tensor of floats without axes, on the module's device."""
        if isinstance(value, torch.Tensor):
            dtype = torch.promote_types(value.dtype, torch.float32)
            return value.detach().reshape(()).to(self._module.device, dtype)
        return torch.full((), float(value), device=self._module.device)

    def _count_of(self, call: _Logged) -> int:
        """Return how many things a logged value is a mean over."""
        info = self._infos[call.batch]
        if info.filler:
            return 0
        return call.options.get("batch_size") or len(info.indices)

    def _is_by_sample(self, calls: list[_Logged]) -> bool:
        """Return whether each value is a mean over its batch's samples, as far as the call says."""
        return all(
            call.options.get("batch_size") in (None, len(self._infos[call.batch].indices))
            for call in calls
        )

    def _batch_size_of(self, calls: list[_Logged]) -> int:
        """Return what the step's figure weighs on this rank, in Lightning's mean over an epoch.

        The result is passed to `self.log` as `batch_size`.
        """
        count = float(sum(self._count_of(call) for call in calls))
        weight = sum(self._infos[call.batch].weight for call in calls)
        if calls[-1].options.get("sync_dist") and self._is_by_sample(calls) and weight:
            # The figure holds this rank's share already, so all ranks must now weigh the same.
            # `weight` is that share times the ranks, so this gives the samples of all ranks.
            count *= self._module.trainer.world_size / weight
        # Lightning divides by the sum of these, and a rank with only fillers has counted 0.
        return max(round(count), 1)

    def _figure_of(self, calls: list[_Logged]) -> torch.Tensor:
        """Return the step's figure, from the values that were logged under one name.

        They are combined as the call's `reduce_fx` says. The values of fillers are left out.
        """
        options = calls[-1].options
        real = [call for call in calls if not self._infos[call.batch].filler]
        # A rank with only fillers still logs a 0, since under `sync_dist` the others wait for it.
        if not real:
            return torch.zeros_like(calls[-1].value)
        values = torch.stack([call.value for call in real])
        reduce = options.get("reduce_fx", "mean")
        if reduce in _EXTREMES:
            return _EXTREMES[reduce](values)
        if reduce in ("sum", torch.sum):
            return values.sum()
        return self._mean_of(real, values, options)

    def _mean_of(
        self, calls: list[_Logged], values: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """Return the step's mean of the `values` of these calls, none of which is a filler's.

        By default each value counts by its batch's samples, or by the `batch_size` it was logged
        with. But a value that is the loss is combined as the loss is, which shows on comparing it
        with what `training_step` returned. `torch.where` chooses, since an `if` would wait for the
        device.
        """

        def weights_for(unit: str) -> list[float]:
            return [self._infos[call.batch].weights[unit] for call in calls]

        def mean_over(unit: str) -> torch.Tensor:
            # Lightning averages the ranks' values. The weights allow for that, as they do for DDP.
            if options.get("sync_dist"):
                return _weighted(values, weights_for(unit)).sum()
            return _weighted_mean(values, weights_for(unit))

        if self._is_by_sample(calls):
            figure = mean_over("samples")
        else:
            figure = _weighted_mean(values, [self._count_of(call) for call in calls])
        losses = [self._losses[call.batch] for call in calls]
        if not self._has_weights or any(loss is None for loss in losses):
            return figure

        returned = torch.stack([self._as_tensor(loss) for loss in losses]).to(values.dtype)
        if not options.get("batch_size"):
            # If a unit's weights turn the values into the losses, they are means over that unit.
            for unit in self._infos[0].weights:
                is_its_mean = torch.isclose(_weighted(values, weights_for(unit)), returned).all()
                figure = torch.where(is_its_mean, mean_over(unit), figure)
        # Losses that were logged with their weights only need adding up.
        is_weighted_loss = torch.isclose(values, returned).all()
        return torch.where(is_weighted_loss, values.sum(), figure)


def _weighted(values: torch.Tensor, weights: Sequence[float]) -> torch.Tensor:
    """Return each value times its weight, without copying the weights to the device."""
    return torch.stack([value * weight for value, weight in zip(values, weights, strict=True)])


def _weighted_mean(values: torch.Tensor, weights: Sequence[float]) -> torch.Tensor:
    """Return the mean of the values under these weights, or 0 if all weights are 0."""
    return _weighted(values, weights).sum() / float(sum(weights) or 1)
