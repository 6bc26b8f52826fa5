"""Run a user's model to learn something about it, without training it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ..sizes import random_state_kept
from ..support import modes_kept


@contextlib.contextmanager
def trying(model: Any) -> Iterator[None]:
    """Run the model without dropout or gradients, and leave no trace in it."""
    with modes_kept([model]), torch.no_grad(), random_state_kept(), uncompiled():
        model.eval()
        yield


def uncompiled() -> Any:
    """Return a context without `torch.compile`, which would compile anew for each trial's shape."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):  # from torch 2.6
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
