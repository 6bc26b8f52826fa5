"""Run a user's model to learn something about it, without training it.

`check_packing` and the Trainer's `check_loss` run their trials in these contexts.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ..sizes import random_state_kept
from ..support import modes_kept


@contextlib.contextmanager
def trying(model: torch.nn.Module) -> Iterator[None]:
    """Return a context that runs the model without dropout or gradients, and leaves no trace."""
    with modes_kept([model]), torch.no_grad(), random_state_kept(), uncompiled():
        model.eval()
        yield


def uncompiled() -> Any:
    """Return a context without `torch.compile`, which would compile anew for each trial's shape."""
    # Without that module nothing has been compiled, and `set_stance` would be slow to import it.
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):  # from torch 2.6
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
