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
_ATTENTION = "scaled_dot_product_attention"  # by name, since libraries put their own in its place
_SEVERAL_KERNELS = ("cpu", "cuda")  # the devices on which torch chooses among kernels of attention


class ExactTotals(TorchFunctionMode):
    """Runs torch's losses and attention, and sums and means of whole tensors, in float32 at least.

    In bfloat16 a loss of 4 moves in steps of 0.03, which is about what two samples differ by. And
    a batch without padding gets another kernel of attention, which in 16 bits rounds otherwise.

    Attributes:
        rounding: the relative error of the coarsest numbers that the model has computed with.
    """

    rounding = torch.finfo(torch.float32).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and _is_low(args[0]):
            self.rounding = max(self.rounding, torch.finfo(args[0].dtype).eps)
        is_attention = getattr(func, "__name__", None) == _ATTENTION and len(args) >= 3
        if is_attention and _is_low(args[2]) and args[2].device.type in _SEVERAL_KERNELS:
            return _attention_in_float32(func, *args, **kwargs)
        if func in _LOSSES or (func in _TOTALS and len(args) == 1 and not kwargs):
            args = [at_least_float32(value) for value in args]
            kwargs = {name: at_least_float32(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _attention_in_float32(
    attention: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Compute attention in float32, and return it in the type of `value`."""
    # With shared heads, a GPU's only kernel for float32 would hold every score in memory.
    if kwargs.pop("enable_gqa", False):
        key, value = (
            part.repeat_interleave(query.shape[-3] // part.shape[-3], dim=-3)
            for part in (key, value)
        )
    with torch.autocast(value.device.type, enabled=False):
        result = attention(
            *map(at_least_float32, (query, key, value, *args)),
            **{name: at_least_float32(option) for name, option in kwargs.items()},
        )
    return result.to(value.dtype)


def _is_low(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _LOW


def at_least_float32(value: Any) -> Any:
    """Return a tensor of 16 bits in 32, and anything else as it is."""
    return value.float() if _is_low(value) else value
