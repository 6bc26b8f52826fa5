"""Look at the last operations of a loss, in the graph that autograd has built for it anyway.

`_backward` and `_shared_counts` learn from this what a user's loss divides by, without running it
again. A node is one operation of that graph, such as `loss.grad_fn`. It keeps the arguments that
its backward pass needs, in attributes named `_saved_...`.
"""

from collections.abc import Iterator
from typing import Any

import torch

# The kinds of node that only add up, scale or reshape. A loss ends in a few of these.
_ARITHMETIC = {
    *("Sum", "Mean", "Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Where", "MaskedFill"),
    *("View", "Squeeze", "Unsqueeze", "Stack", "Select", "ToCopy", "Clone", "Alias"),
}
# torch's numbers for reduction="mean" and reduction="sum".
_MEAN = 1
_SUM = 2

CLASS_WEIGHTS_UNIT = (
    'lambda batch: (weight[batch["labels"].clamp(min=0)] * (batch["labels"] >= 0)).sum()'
)
"""The `loss_unit` of a cross-entropy with the class weights `weight`, as a user would type it."""


def has_class_weights(loss: torch.Tensor) -> bool:
    """Return whether a loss holds a cross-entropy that torch divides by its labels' weights."""
    for node in _last_nodes(loss):
        if _kind_of(node) in ("NllLoss", "NllLoss2D") and node._saved_reduction == _MEAN:
            weights = node._saved_weight
            if weights is not None and bool(weights.min() != weights.max()):
                return True
    return False


def divisors_of_sums(loss: torch.Tensor) -> set[float]:
    """Return the numbers by which a loss divides a sum. Reading them waits for the device."""
    divisors = set()
    for node in _last_nodes(loss):
        if _kind_of(node) != "Div":
            continue
        divisor = torch.as_tensor(node._saved_other)
        earlier = list(_nodes_from(node))
        # Dividing what is a mean already only scales it, and says nothing of its unit.
        divides_sum = any(map(_is_sum, earlier)) and not any(map(_is_mean, earlier))
        # A divisor with a dimension holds a count for each row, even if there is only one row.
        if divisor.ndim == 0 and divides_sum:
            divisors.add(float(divisor.detach()))
    return divisors


def _is_sum(node: Any) -> bool:
    """Return whether a node is `sum`, or one of torch's losses with reduction="sum"."""
    return _kind_of(node) == "Sum" or getattr(node, "_saved_reduction", None) == _SUM


def _is_mean(node: Any) -> bool:
    """Return whether a node is `mean`, or one of torch's losses with reduction="mean"."""
    return _kind_of(node) == "Mean" or getattr(node, "_saved_reduction", None) == _MEAN


def keep_gradient_finite(loss: torch.Tensor, weight: torch.Tensor) -> None:
    """Keep NaN out of a loss's gradient, in case its batch has none of the loss's unit.

    Such a loss divides by zero, and 0 × NaN is NaN, so a weight of 0 is not enough. The step as
    one batch would have been fine. `weight` is on the device, so the choice is made there.
    """
    has_units = weight != 0

    def finite(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        """Put 0 for NaN and infinity in a node's gradients, if the batch has no units."""
        return tuple(
            None if each is None else each.where(has_units, each.nan_to_num(0, 0, 0))
            for each in gradients
        )

    for node in _last_nodes(loss):
        if _kind_of(node) in ("Div", "Mul"):
            node.register_hook(finite)


def _last_nodes(loss: torch.Tensor) -> Iterator[Any]:
    """Yield the nodes that only arithmetic separates from the loss."""
    return iter(()) if loss.grad_fn is None else _nodes_from(loss.grad_fn)


def _nodes_from(last: Any) -> Iterator[Any]:
    """Yield this node, and the earlier ones that only arithmetic separates from it."""
    waiting = [last]
    seen = {last}
    while waiting:
        node = waiting.pop()
        yield node
        if _kind_of(node) in _ARITHMETIC:
            earlier = {other for other, _ in node.next_functions if other is not None} - seen
            seen |= earlier
            waiting += earlier


def _kind_of(node: Any) -> str:
    """Return a node's operation: "Div" for `DivBackward0`."""
    return str(node.name()).partition("Backward")[0]
