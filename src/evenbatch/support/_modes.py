"""Put a model back into the mode that it was in: training or evaluation."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def modes_kept(models: Iterable[Any]) -> Iterator[None]:
    """On leaving, give every module of these models the mode that it had on entering."""
    models = list(models)
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        yield
    finally:
        # Setting the flag is not enough, since `train` may do more: transformers swaps kernels
        # there. `train` also sets all submodules, but each of those comes later in `modes`, and
        # so gets its own mode back afterwards.
        for module, was_training in modes:
            if module in models or module.training != was_training:
                module.train(was_training)
