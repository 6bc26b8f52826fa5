"""Have each of Lightning's strategies take a weighted loss as it is meant.

A filler's gradient must stay finite, DeepSpeed must not scale the loss a second time, and only a
step's last batch may reduce the gradients over the ranks.

A *filler* is a batch of loss weight 0 that only keeps the ranks in step. A *pair* is a batch with
its `BatchInfo`, as a `WeightedLoader` yields it. An argument of type `Stock` is the original
function that one of ours has wrapped.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from ...planning import Options
from ...serving import BatchInfo
from .._deepspeed import check_deepspeed
from .._fillers import with_finite_gradient
from .._patching import Stock, wrapped

_BACKWARD = "_evenbatch_backward"  # the attribute of a strategy that holds its `_Backward`


def prepare(strategy: Any, options: Options) -> None:
    """Check a strategy and wrap its backward pass, unless that was done before."""
    if _BACKWARD in vars(strategy):
        return
    if _is_deepspeed(strategy):
        check_deepspeed(strategy.config, options)
    backward = vars(strategy)[_BACKWARD] = _Backward(_is_deepspeed(strategy))
    wrapped(strategy, "training_step", backward.note_batch)
    wrapped(strategy, "backward", backward.run)


class _Backward:
    """Runs the backward pass of the batch that `training_step` got last."""

    def __init__(self, is_deepspeed: bool) -> None:
        self._is_deepspeed = is_deepspeed
        self._infos: list[BatchInfo] = []

    def note_batch(self, training_step: Stock, batch: Any, *others: Any, **options: Any) -> Any:
        """Run the strategy's `training_step`, and keep the batch's infos for the backward pass."""
        self._infos = list(infos_in(batch))
        return training_step(batch, *others, **options)

    def run(self, backward: Stock, loss: Any, *others: Any, **options: Any) -> Any:
        """Run the strategy's `backward`, adjusted for a filler and for DeepSpeed."""
        # `_infos` is empty for a batch without weights. With several loaders it has one for each.
        if self._infos and all(info.filler for info in self._infos):
            loss = with_finite_gradient(loss)
        # Lightning 2.6 has divided the loss by accumulate_grad_batches, and DeepSpeed would again.
        if self._infos and self._is_deepspeed:
            options.setdefault("scale_wrt_gas", False)  # "gas": gradient accumulation steps
        return backward(loss, *others, **options)


def infos_in(batch: Any) -> Iterator[BatchInfo]:
    """Yield the `BatchInfo` of a pair, or those in a list or dict of several loaders' pairs."""
    if isinstance(batch, BatchInfo):
        yield batch
    elif isinstance(batch, (list, tuple, dict)):
        parts = list(batch.values() if isinstance(batch, dict) else batch)
        if parts and isinstance(parts[-1], BatchInfo):  # a pair, whose batch need not be searched
            yield parts[-1]
            return
        for part in parts:
            yield from infos_in(part)


@contextlib.contextmanager
def holding_back(strategy: Any) -> Iterator[None]:
    """Let gradients only add up, as for all but the last batch of a step."""
    if not _is_deepspeed(strategy):
        # A strategy for one device has no such method.
        with getattr(strategy, "block_backward_sync", contextlib.nullcontext)():
            yield
        return
    # ZeRO refuses no_sync, and is told where steps end instead.
    strategy.model.set_gradient_accumulation_boundary(False)
    yield
    strategy.model.set_gradient_accumulation_boundary(True)


def expected_attributes(strategy: Any) -> dict[str, Any]:
    """Return the attributes in which `DeepSpeedStrategy` looks for a loader's batch size.

    It does so only if its configuration has none, and the number serves only its logs.
    """
    if not _is_deepspeed(strategy) or "train_micro_batch_size_per_gpu" in (strategy.config or {}):
        return {}
    return {"batch_size": 1, "batch_sampler": types.SimpleNamespace(batch_size=1)}


def _is_deepspeed(strategy: Any) -> bool:
    return getattr(strategy, "strategy_name", None) == "deepspeed"
