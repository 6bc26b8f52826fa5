"""Keep fillers out of training. They run only so that all ranks take the same passes."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def without_filler_warnings() -> Iterator[None]:
    """Leave out the warnings whose advice is to multiply the loss by the weights, as we do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fillers.*Multiply the loss by")
        yield


def weighted_loss(loss: Any, weight: float) -> Any:
    """Return `loss × weight`. For a weight of 0, that and its gradient are 0 whatever `loss` is."""
    if weight:
        return loss * weight
    return with_finite_gradient(loss.nan_to_num() * 0)


def with_finite_gradient(loss: Any) -> Any:
    """Return a filler's weighted loss, in whose backward pass all that is not finite becomes 0.

    A filler is a single sample, so its loss may be a mean of no labels, and 0 × NaN is NaN. The
    pass must still reach every parameter, since the other ranks wait for their gradients.
    """
    if (last_node := loss.grad_fn) is None:
        return loss
    guarded = loss.clone()
    # Some nodes serve later batches too, so none is touched until this backward pass begins.
    guarded.register_hook(lambda _: _guard_graph(last_node))
    return guarded


def _guard_graph(last_node: Any) -> None:
    """Guard every node of autograd's graph that leads to this one."""
    seen, waiting = {last_node}, [last_node]
    while waiting:
        node = waiting.pop()
        _guard_once(node)
        earlier = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= earlier
        waiting += earlier


def _guard_once(node: Any) -> None:
    """Make the next gradients that reach this node finite."""

    def finite(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        handle.remove()
        return tuple(None if each is None else _made_finite(each) for each in gradients)

    handle = node.register_prehook(finite)


def _made_finite(gradient: Any) -> Any:
    """Put 0 for all that is not finite. A copy would need memory that a real batch does not."""
    torch = sys.modules["torch"]
    is_plain = type(gradient) is torch.Tensor and not gradient.requires_grad
    # A stride of 0 marks an expanded tensor, which cannot be written to.
    if is_plain and gradient.layout == torch.strided and all(gradient.stride()):
        return gradient.nan_to_num_(0, 0, 0)
    return gradient.nan_to_num(0, 0, 0)
