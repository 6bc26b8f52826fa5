"""Keep fillers out of training.

A filler is a batch that a rank runs only so that all ranks run equally many backward passes. Its
loss has the weight 0. The integrations multiply their losses through this module, so that a filler
adds nothing to the gradient even if its loss is NaN.
"""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def without_filler_warnings() -> Iterator[None]:
    """Silence the warnings that advise multiplying the loss by the weights, where we do that."""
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
    last_node = loss.grad_fn
    if last_node is None:  # no backward pass goes through this loss
        return loss
    guarded = loss.clone()
    # Some nodes serve later batches too, so none is touched until this backward pass begins.
    guarded.register_hook(lambda _: _guard_graph(last_node))
    return guarded


def _guard_graph(last_node: Any) -> None:
    """Make the gradients finite at this node of autograd's graph, and at all that lead to it."""
    seen, waiting = {last_node}, [last_node]
    while waiting:
        node = waiting.pop()
        _guard_once(node)
        earlier = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= earlier
        waiting += earlier


def _guard_once(node: Any) -> None:
    """Make the next gradients that reach this node finite, and leave any later ones alone."""

    def finite(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        handle.remove()
        return tuple(None if each is None else _made_finite(each) for each in gradients)

    handle = node.register_prehook(finite)


def _made_finite(gradient: Any) -> Any:
    """Return a gradient with 0 for all that is not finite.

    That is done in place where it can be, since a copy needs memory that a real batch does not.
    """
    torch = sys.modules["torch"]
    is_plain = type(gradient) is torch.Tensor and not gradient.requires_grad
    # A stride of 0 marks an expanded tensor, which cannot be written to.
    if is_plain and gradient.layout == torch.strided and all(gradient.stride()):
        return gradient.nan_to_num_(0, 0, 0)
    return gradient.nan_to_num(0, 0, 0)
