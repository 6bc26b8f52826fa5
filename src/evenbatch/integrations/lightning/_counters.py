"""Read and correct the private state of Lightning's fit loop, as of versions 2.2 to 2.6.

Lightning ends an epoch by its own count of batches, and has no public way to read or move that.
It counts epochs and batches at four stages each: `ready`, `started`, `processed` and `completed`.
A loop's `_data_fetcher` is the iterator through which it reads its loaders, sometimes ahead.

A *pass* is one iteration over a loader. A *look* is a pass that the user's code makes only to
inspect data. A *state* is a loader's position as a checkpoint holds it. A `Watch` is our wrapper
that times a loader, and a `Step` is the batches of one optimiser step, handed out as one item.
"""

from typing import TYPE_CHECKING, Any

from ...loader import WeightedLoader
from ...serving import Step
from ...support import held_by, running_methods
from ...watching import Watch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_WRAPPER_DEPTH = 3  # how far down a user's wrapper may hold its loader


def loaders_in(candidate: Any) -> list[WeightedLoader]:
    """Return our loaders in what a user gave Lightning: one of them, or a wrapper around some."""
    if isinstance(candidate, WeightedLoader):
        return [candidate]
    if isinstance(candidate, Watch):  # its model may hold other loaders
        return loaders_in(candidate.loader)
    # A stream's loader is its own `sampler`, and so is found more than once.
    parts = held_by(candidate, _WRAPPER_DEPTH)
    return list(dict.fromkeys(part for part in parts if isinstance(part, WeightedLoader)))


def training_loaders(trainer: "Trainer") -> list[Any]:
    """Return what `fit` trains on, once it has set that up."""
    combined = trainer.fit_loop._combined_loader  # it lists them flat, however they were nested
    return [] if combined is None else list(combined.flattened)


def trains_on(trainer: "Trainer", loader: Any) -> bool:
    """Return whether `fit` trains on `loader`, or on a wrapper around it."""
    return any(loader in loaders_in(candidate) for candidate in training_loaders(trainer))


def is_a_look(trainer: "Trainer") -> bool:
    """Return whether a hook of the user's, and not one of Lightning's loops, asks for a batch."""
    # Lightning keeps the name of the hook that is running in `_current_fx_name`.
    if trainer.lightning_module._current_fx_name is None:
        return False
    # A `training_step` may draw its own batches, but does so through the loop's fetcher.
    loops = (
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
        trainer.predict_loop,
    )
    fetchers = [loop._data_fetcher for loop in loops]
    modules = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")
    callers = (variables.get("self") for variables in running_methods(*modules))
    return not any(caller is fetcher for caller in callers for fetcher in fetchers if fetcher)


def held_states(trainer: "Trainer") -> list[Any]:
    """Return the states in a checkpoint that Lightning has not handed to its loaders."""
    # `_FitLoop.on_load_checkpoint` fills this list, and `_load_combined_loader_states` empties it.
    return getattr(trainer.fit_loop, "_combined_loader_states_to_load", None) or []


def epoch_to_run(trainer: "Trainer") -> int:
    """Return the epoch that Lightning passes to `set_epoch`: the count of those processed."""
    epochs: Any = trainer.fit_loop.epoch_progress  # Lightning's own type lacks `processed`
    return int(epochs.current.processed)


def load_forgotten_state(trainer: "Trainer", loader: Any) -> None:
    """Hand the loaders their states, if Lightning has not.

    `_FitLoop.setup_data` does that only the first time that it runs. That is before the checkpoint
    is read if `configure_optimizers` asks for `estimated_stepping_batches`.
    """
    if held_states(trainer):
        trainer.fit_loop._load_combined_loader_states()
        loader.set_epoch(epoch_to_run(trainer))


def batches_before_restart(trainer: "Trainer") -> int:
    """Return the batches that Lightning counts as done, if it is just resuming in mid-epoch."""
    # The epoch loop's own `restarting` is over before the first batch, if a validation is due.
    loop = trainer.fit_loop
    batches: Any = loop.epoch_loop.batch_progress
    # `ckpt_path` is set if `fit` resumes, and `is_last_batch` if the stored epoch was finished.
    is_mid_epoch = trainer.ckpt_path and loop.restarting and not batches.is_last_batch
    return int(batches.current.processed) if is_mid_epoch else 0


def only_updates_statistics(trainer: "Trainer") -> bool:
    """Return whether this epoch takes no step, as the last of `StochasticWeightAveraging`."""
    return bool(trainer.fit_loop._skip_backward)  # that callback sets this for its last epoch


def count_epoch_as_started(trainer: "Trainer", has_length: bool) -> None:
    """Count the current epoch as started, if Lightning has not.

    From a checkpoint of an epoch's last batch, it runs the next epoch without starting it. All
    later checkpoints would then pass for ends of epochs, and lose the loader's position.
    """
    loop = trainer.fit_loop
    epochs: Any = loop.epoch_progress
    # While an epoch is properly under way, `ready` is one ahead of `processed`.
    is_unstarted = epochs.total.ready == epochs.total.processed
    if getattr(loop, "restarted_mid_epoch", False) and is_unstarted:
        epochs.increment_ready()
        epochs.increment_started()
        # For a loader without a length, it would go on counting from the last epoch's batches.
        if not has_length:
            loop.epoch_loop.batch_progress.reset_on_run()


def epoch_to_read(trainer: "Trainer", stored_epoch: int | None) -> int:
    """Return the epoch that Lightning will use a stream's next pass for.

    Of a loader without a length, it fetches a batch before it sets the epoch. From a checkpoint of
    an epoch's last batch, it uses that pass for the next epoch. `stored_epoch` is that of the
    stream's loaded state, or None if it is not resuming.
    """
    was_last = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
    epoch = epoch_to_run(trainer)
    # The stream has finished this epoch, though Lightning has not yet counted it as processed.
    is_finished_but_uncounted = was_last and stored_epoch == epoch
    if is_finished_but_uncounted and tells_restarts(trainer):
        return epoch + 1
    return epoch


def tells_restarts(trainer: "Trainer") -> bool:
    """Return whether this Lightning knows a checkpoint that was saved at a batch's end.

    Later versions note where in an epoch a checkpoint was saved, as in `restarted_mid_epoch`.
    """
    return hasattr(trainer.fit_loop, "restarted_mid_epoch")


def batches_ahead(trainer: "Trainer") -> int:
    """Return how many batches Lightning has fetched, and not yet trained on."""
    # The fetcher queues them in `batches`, each with its own number and that of its loader.
    items = [item for item, *_ in getattr(trainer.fit_loop._data_fetcher, "batches", ())]
    return sum(len(item) if isinstance(item, Step) else 1 for item in items)


def renew_length(trainer: "Trainer", loader: Any) -> None:
    """Let epochs end at the loader's present length. Lightning reads it before it loads a state."""
    limit = trainer.limit_train_batches  # a count, or a share of the epoch
    batches = min(limit, len(loader)) if isinstance(limit, int) else int(limit * len(loader))
    combined: Any = trainer.fit_loop._combined_loader  # its `limits` are where epochs end
    limits = list(combined.limits)
    for number, candidate in enumerate(combined.flattened):
        if loader in loaders_in(candidate):
            limits[number] = batches
    combined.limits = limits


def move_batch_count(trainer: "Trainer", batches: int) -> None:
    """Make Lightning count so many batches of the current epoch as done."""
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    # Shift all four stages alike, so that the differences between them stay.
    shift = batches - counts.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + shift)


def count_from_zero(trainer: "Trainer") -> None:
    """Reset Lightning's count of batches, for a pass that begins at the start of its epoch.

    From a checkpoint of an epoch's last batch, Lightning does that only if its count has reached
    the loader's length. If epochs are longer now, it would cut the next one short.
    """
    loop = trainer.fit_loop
    counted = loop.epoch_loop.batch_progress.current.ready
    if counted:
        fetcher: Any = loop._data_fetcher
        fetcher.fetched -= counted  # the epoch loop has added its count there too
        loop.epoch_loop.batch_progress.reset_on_run()


def has_elastic_resume(trainer: "Trainer") -> bool:
    """Return whether an `ElasticResume`, or a subclass of it, is among the callbacks."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return any(getattr(callback, "_moves_batch_count", False) for callback in callbacks)


def adds_distributed_sampler(trainer: "Trainer") -> bool:
    """Return whether Lightning shares a plain DataLoader out among the ranks."""
    # The Trainer keeps its argument `use_distributed_sampler` only in this private connector.
    return bool(trainer.world_size > 1 and trainer._accelerator_connector.use_distributed_sampler)
