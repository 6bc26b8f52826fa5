"""What a sampler or loader must ask of Lightning's `Trainer`, or tell it."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from ..support import CAP_DECIDES, PlanError


class WholeStep(list[Any]):
    """The pairs of batch and `BatchInfo` of one step, which Lightning takes as one batch."""


def data_parallel_ranks(trainer: Any) -> tuple[int, int] | None:
    """The number of model replicas and this one's, which under tensor parallelism are not ranks."""
    try:
        given = trainer.distributed_sampler_kwargs
    except (AssertionError, RuntimeError):  # the device mesh is not made yet
        return None
    return (given["num_replicas"], given["rank"]) if given else None


def trains_on(trainer: Any, loader: Any) -> bool:
    """Whether `loader` is a training loader of `fit`."""
    combined = trainer and trainer.fit_loop._combined_loader
    return combined is not None and any(other is loader for other in combined.flattened)


def load_forgotten_state(trainer: Any, loader: Any) -> None:
    """Lightning never hands a loader its state if it set the loader up before the restore.

    That happens where `configure_optimizers` asks for `estimated_stepping_batches`.
    """
    loop = trainer.fit_loop
    if trains_on(trainer, loader) and held_states(trainer):
        loop._load_combined_loader_states()
        loader.set_epoch(loop.epoch_progress.current.processed)


def held_states(trainer: Any) -> list[Any]:
    """A checkpoint's states that Lightning has not handed to its loaders."""
    return getattr(trainer.fit_loop, "_combined_loader_states_to_load", None) or []


def count_epoch_as_started(trainer: Any, has_length: bool) -> None:
    """From a checkpoint of an epoch's last batch, Lightning runs the next without starting it.

    All later checkpoints would then pass for ends of epochs, and lose the loader's position.
    """
    loop = trainer.fit_loop
    epochs = loop.epoch_progress
    if getattr(loop, "restarted_mid_epoch", False) and epochs.total.ready == epochs.total.processed:
        epochs.increment_ready()
        epochs.increment_started()
        if not has_length:  # it would go on counting the batches of the epoch before
            loop.epoch_loop.batch_progress.reset_on_run()


def refuse_late_state(trainer: Any) -> None:
    """Of a loader without a length, Lightning fetches a batch as soon as it has set it up."""
    if held_states(trainer):
        raise PlanError(
            "Lightning began to read the stream before it loaded the checkpoint, so the position "
            "would be lost. In configure_optimizers, use trainer.max_steps in place of "
            "trainer.estimated_stepping_batches."
        )


def epoch_to_read(trainer: Any, stored_epoch: int | None) -> int:
    """Lightning fetches a batch before it sets the epoch, and before it has settled a restart.

    From a checkpoint of an epoch's last batch, it uses that pass for the next epoch.
    """
    was_last = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
    epoch: int = trainer.fit_loop.epoch_progress.current.processed
    return epoch + 1 if was_last and stored_epoch == epoch and _tells_restarts(trainer) else epoch


def _tells_restarts(trainer: Any) -> bool:
    """Whether this Lightning can tell a checkpoint of a batch's end from others. 2.2 cannot."""
    return hasattr(trainer.fit_loop, "restarted_mid_epoch")


def warn_of_lost_batch(trainer: Any) -> None:
    """From such a checkpoint, an old Lightning counts one batch too few."""
    loop = trainer.fit_loop
    batches = loop.epoch_loop.batch_progress.total
    is_short = loop.epoch_loop.restarting and batches.completed < batches.processed
    if is_short and trainer.accumulate_grad_batches > 1 and not _tells_restarts(trainer):
        warnings.warn(
            "This Lightning resumes with a count that is one batch short, so until the epoch ends "
            "it accumulates other batches than the loss weights are for. Upgrade Lightning.",
            stacklevel=2,
        )


def is_ahead(trainer: Any) -> bool:
    """Whether Lightning has fetched a batch that it has not yet trained on."""
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))


def moves_batch_count(trainer: Any) -> bool:
    """Whether an `ElasticResume`, or a subclass of it, is among the callbacks."""
    return any(getattr(callback, "_moves_batch_count", False) for callback in trainer.callbacks)


def renew_length(trainer: Any, loader: Any) -> None:
    """Lightning would end every epoch at the length that it read before the state was loaded."""
    combined, limit = trainer.fit_loop._combined_loader, trainer.limit_train_batches
    batches = min(limit, len(loader)) if isinstance(limit, int) else int(limit * len(loader))
    pairs = zip(combined.flattened, combined.limits, strict=True)
    combined.limits = [batches if other is loader else old for other, old in pairs]


def in_whole_steps(trainer: Any, pairs: Iterable[tuple[Any, Any]]) -> Iterator[WholeStep]:
    """Hand Lightning each step as one batch, and have it run `training_step` on every part.

    Lightning can only accumulate a fixed number of batches. This way all that it counts, from
    schedulers to `val_check_interval`, is in steps.
    """
    loop = trainer.fit_loop.epoch_loop
    refuse_accumulation(trainer)
    if len(trainer.fit_loop._combined_loader.flattened) > 1:
        raise PlanError(f"{CAP_DECIDES} Train on this loader alone.")
    if not _takes_whole_steps(trainer):
        automatic, manual = loop.automatic_optimization, loop.manual_optimization
        automatic._make_closure = functools.partial(_closure, trainer, automatic._make_closure)
        manual.run = functools.partial(_run_each, manual.run)

    def steps() -> Iterator[WholeStep]:
        step = WholeStep()
        for batch, info in pairs:
            step.append((batch, info))
            if info.ends_step:
                yield step
                step = WholeStep()

    return steps()


def refuse_accumulation(trainer: Any) -> None:
    if trainer.accumulate_grad_batches != 1:
        raise PlanError(f"{CAP_DECIDES} Leave accumulate_grad_batches at 1.")


def check_takes_whole_steps(trainer: Any) -> None:
    if not _takes_whole_steps(trainer):
        raise PlanError(
            "With global_batch_size and max_total together, Lightning would step after every "
            "batch. Return evenbatch.WeightedLoader(loader) from train_dataloader."
        )


def _takes_whole_steps(trainer: Any) -> bool:
    return "_make_closure" in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


def _parts(kwargs: Any) -> list[Any]:
    """The arguments of `training_step`, for each batch of a step."""
    step = kwargs["batch"]
    return [{**kwargs, "batch": pair} for pair in step] if isinstance(step, WholeStep) else [kwargs]


def _closure(trainer: Any, make: Any, kwargs: Any, *arguments: Any) -> Any:
    """One closure that runs forward and backward for all batches, and synchronises in the last."""
    *earlier, last = parts = [make(part, *arguments) for part in _parts(kwargs)]
    for later in parts[1:]:
        later._zero_grad_fn = None
    run_last = last.closure

    def run_all(*args: Any, **options: Any) -> Any:
        losses = []
        for closure in earlier:
            with getattr(trainer.strategy, "block_backward_sync", contextlib.nullcontext)():
                losses.append(closure(*args, **options))
        result = run_last(*args, **options)
        if result.loss is not None:
            result.loss = sum((loss for loss in losses if loss is not None), result.loss)
        return result

    last.closure = run_all
    return last


def _run_each(run: Any, kwargs: Any) -> Any:
    return [run(part) for part in _parts(kwargs)][-1]
