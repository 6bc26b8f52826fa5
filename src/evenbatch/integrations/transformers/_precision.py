"""Let a model in 16 bits give its loss in 32, so that trials of it can be told apart."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LOW = (torch.bfloat16, torch.float16)
_LOSSES = {
    function
    for name, function in vars(functional).items()
    if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
}
_TOTALS = {torch.sum, torch.mean, torch.Tensor.sum, torch.Tensor.mean}


class ExactTotals(TorchFunctionMode):
    """Runs torch's losses, and its sums and means of whole tensors, in float32 at least.

    In bfloat16 a loss of 4 moves in steps of 0.03, which is about what two samples differ by.

    Attributes:
        rounding: the relative error of the coarsest numbers that the model has computed with.
    """

    rounding = torch.finfo(torch.float32).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and _is_low(args[0]):
            self.rounding = max(self.rounding, torch.finfo(args[0].dtype).eps)
        if func in _LOSSES or (func in _TOTALS and len(args) == 1 and not kwargs):
            args = [at_least_float32(value) for value in args]
            kwargs = {name: at_least_float32(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _is_low(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _LOW


def at_least_float32(value: Any) -> Any:
    """Return a tensor of 16 bits in 32, and anything else as it is."""
    return value.float() if _is_low(value) else value
