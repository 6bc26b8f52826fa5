"""What a sampler or loader must ask of Lightning's `Trainer`, or tell it."""

from typing import Any


def data_parallel_ranks(trainer: Any) -> tuple[int, int] | None:
    """The number of model replicas and this one's, which under tensor parallelism are not ranks."""
    try:
        given = trainer.distributed_sampler_kwargs
    except (AssertionError, RuntimeError):  # the device mesh is not made yet
        return None
    return (given["num_replicas"], given["rank"]) if given else None


def is_loading_fit_state(trainer: Any, loader: Any) -> bool:
    """Whether `fit` is restoring its training `loader`, just after it has read its length."""
    combined = trainer and trainer.fit_loop._combined_loader
    return combined is not None and any(other is loader for other in combined.flattened)


def moves_batch_count(trainer: Any) -> bool:
    """Whether an `ElasticResume`, or a subclass of it, is among the callbacks."""
    return any(getattr(callback, "_moves_batch_count", False) for callback in trainer.callbacks)


def renew_length(trainer: Any, loader: Any) -> None:
    """Lightning would end every epoch at the length that it read before the state was loaded."""
    combined, limit = trainer.fit_loop._combined_loader, trainer.limit_train_batches
    batches = min(limit, len(loader)) if isinstance(limit, int) else int(limit * len(loader))
    pairs = zip(combined.flattened, combined.limits, strict=True)
    combined.limits = [batches if other is loader else old for other, old in pairs]
