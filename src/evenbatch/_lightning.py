"""What a loader must tell Lightning's loop while that loads its state."""

from typing import Any


def renew_length(fit_loop: Any, loader: Any) -> None:
    """Lightning has read the length just before, and would end every epoch there."""
    combined, limit = fit_loop._combined_loader, fit_loop.trainer.limit_train_batches
    batches = min(limit, len(loader)) if isinstance(limit, int) else int(limit * len(loader))
    pairs = zip(combined.flattened, combined.limits, strict=True)
    combined.limits = [batches if other is loader else old for other, old in pairs]
