"""Make a DataLoader that loads as another one does."""

from typing import Any

_HOW_IT_LOADS = (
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

    options = {name: getattr(loader, name) for name in _HOW_IT_LOADS}
    return DataLoader(dataset, **options | changes)


def loader_for_a_look(loader: Any, dataset: Any, **changes: Any) -> Any:
    """Return such a DataLoader for a single pass, which leaves all random generators alone."""
    import torch

    return loader_like(
        loader, dataset, persistent_workers=False, generator=torch.Generator(), **changes
    )
