"""Make a DataLoader that loads as another one does."""

from typing import Any

_LOADING_SETTINGS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def loader_like(loader: Any, dataset: Any, **changes: Any) -> Any:
    """Return a DataLoader of `dataset` with the workers and collate function of `loader`."""
    from torch.utils.data import DataLoader  # a sampler works without torch

    settings = {name: getattr(loader, name) for name in _LOADING_SETTINGS}
    settings.update(changes)
    return DataLoader(dataset, **settings)


def loader_for_a_look(loader: Any, dataset: Any, **changes: Any) -> Any:
    """Return a DataLoader like `loader` for one pass, with a random generator of its own.

    A *look* only inspects data. With its own generator, starting it leaves the seeds of training's
    workers as they would have been.
    """
    import torch

    return loader_like(
        loader, dataset, persistent_workers=False, generator=torch.Generator(), **changes
    )
