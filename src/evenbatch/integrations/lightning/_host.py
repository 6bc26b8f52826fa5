"""What a sampler and a loader do while Lightning's `Trainer` drives them.

`serving.find_host` calls `host_of` for each running method of the modules in `CALLERS`. A *pass* is
one iteration over a loader, and a *plain* loader is a DataLoader that is no `WeightedLoader`.

A *source* is what a `WeightedLoader` draws its batches from: a plan or a stream. Only a plan has a
length. A *cursor* holds a sampler's plan and position. A *look* is a pass that only inspects data,
and moves no position. A `Watch` is our wrapper that times a loader. `options.cuts_steps` means that
steps differ in their number of batches: each is cut into as many as the cap needs.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ...sampler import DistributedBatchSampler
from ...serving import Cursor, Host, PlannedSource, Source, find_host
from ...support import PlanError
from .._accumulation import refuse_other_steps
from .._patching import Stock, wrapped
from . import _counters, _interruptions, _pacing, _plain_loaders, _strategies, _whole_steps

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")  # the same code, under two names
CALLERS = tuple(f"{package}.trainer.trainer" for package in _PACKAGES)
_INDICES = "_evenbatch_indices"  # the prediction loop's attribute that undoes our wrapper


def host_of(caller: Any) -> Host | None:
    """Return the host for `caller`, if that is a `Trainer`."""
    for package in _PACKAGES:
        trainer_class: Any = getattr(sys.modules.get(package), "Trainer", None)
        if trainer_class is not None and isinstance(caller, trainer_class):
            return LightningHost(caller)
    return None


def running_trainer() -> Any:
    """Return the `Trainer` that has a method on the stack, or None."""
    return getattr(find_host(), "trainer", None)


class LightningHost(Host):
    """Keeps Lightning's counts of epochs and batches in step with the loader's position."""

    owns_the_loop = True

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer

    def replicas(self) -> tuple[int, int] | None:
        """Return the number of model replicas and this one's, as Lightning gives its samplers."""
        try:
            ranks = self.trainer.distributed_sampler_kwargs
        except (AssertionError, RuntimeError):  # the device mesh is not made yet
            return None
        return (ranks["num_replicas"], ranks["rank"]) if ranks else None

    def check_pass(self, cursor: Cursor) -> None:
        """Refuse options that Lightning would not honour, and a plain loader's lost position."""
        options = cursor.plan_so_far.options
        if not self.trainer.training:  # these checks do not concern an evaluation
            return
        if options.cuts_steps and not _whole_steps.is_enabled(self.trainer):
            raise PlanError(
                "With global_batch_size and max_total together, Lightning would step after every "
                "batch. Return evenbatch.WeightedLoader(loader) from train_dataloader."
            )
        if self.trainer.overfit_batches and options.shuffle:  # type: ignore[attr-defined]
            raise PlanError(
                "overfit_batches needs the same batches in every epoch. Pass shuffle=False to the "
                "sampler."
            )
        if self.trainer.ckpt_path:  # `fit` is resuming from a checkpoint
            _plain_loaders.check_resumed_pass(self.trainer, cursor)

    def check_wrapped(self, loader: Any) -> None:
        """Raise `PlanError` if a `Watch` hides a loader that Lightning would have shared out."""
        adds_sampler = _counters.adds_distributed_sampler(self.trainer)
        if not adds_sampler or not isinstance(loader, DataLoader):
            return
        is_shared = isinstance(loader.sampler, DistributedSampler) or isinstance(
            loader.batch_sampler, DistributedBatchSampler
        )
        # Lightning adds no sampler for an `IterableDataset` anyway, so a `Watch` hides nothing.
        if not (is_shared or isinstance(loader.dataset, IterableDataset)):
            raise PlanError(
                "Lightning adds no DistributedSampler to a loader inside a Watch, so every rank "
                "would train on all data. Return the loader itself, and add "
                "evenbatch.integrations.lightning.Watching() to the Trainer's callbacks."
            )

    def expected_attributes(self) -> Mapping[str, Any]:
        """Return the attributes that the strategy looks for on a loader or a sampler."""
        return _strategies.expected_attributes(self.trainer.strategy)

    def note_length(self, loader_or_cursor: Any) -> None:
        """Prepare a resume when Lightning asks for a length, which it does before it trains.

        A sampler passes its `Cursor`, which matters only if it feeds a plain training loader. A
        `WeightedLoader` passes itself.
        """
        trainer = self.trainer
        if isinstance(loader_or_cursor, Cursor):
            cursor = loader_or_cursor
            if trainer.ckpt_path and _plain_loaders.number_of_loader(trainer, cursor) is not None:
                _interruptions.correct_loaded_counts(trainer, is_plain=True)
            return
        _pacing.note_length(trainer)
        if _counters.trains_on(trainer, loader_or_cursor):
            _interruptions.correct_loaded_counts(trainer, is_plain=False)

    def takes_whole_steps(self, loader: Any) -> bool:
        """Return whether to hand out each step as one item. Only training does that."""
        return self._is_training_on(loader)

    def _is_training_on(self, loader: Any) -> bool:
        """Return whether `loader` is being used to train. It may serve an evaluation too."""
        is_evaluating = self.trainer.evaluating or self.trainer.sanity_checking
        is_busy = is_evaluating or self.trainer.predicting
        return not is_busy and _counters.trains_on(self.trainer, loader)

    def iterate(self, loader: Any, source: Source) -> Iterator[Any]:
        """Yield the next pass in the way that Lightning's present stage needs."""
        # Being a generator, this raises in `next`. Lightning's clean-up hides an error in `iter`.
        if _counters.trains_on(self.trainer, loader) and _counters.is_a_look(self.trainer):
            yield from source.look()
        elif self.trainer.predicting:
            yield from self._with_indices_noted(loader, source)
        elif not self._is_training_on(loader):
            yield from source.pairs()
        elif not isinstance(source, PlannedSource):
            yield from self._training_without_length(loader, source)
        elif source.options.cuts_steps:
            pairs = self._training_with_length(loader, source)
            yield from _whole_steps.whole_steps(self.trainer, pairs)
        else:
            yield from self._training_with_length(loader, source)

    def _training_with_length(self, loader: Any, source: PlannedSource) -> Iterator[Any]:
        """Bring Lightning's counts and schedulers into line, check the run, and return a pass.

        It raises `PlanError` if Lightning resumes in mid-epoch, and the checkpoint had no position
        for this loader. Lightning has set the epoch before it asks for a batch.
        """
        _counters.load_forgotten_state(self.trainer, loader)
        _counters.count_epoch_as_started(self.trainer, has_length=True)
        done = _counters.batches_before_restart(self.trainer)
        # Beside a longer loader, a pass that has run out is followed by another in the same epoch.
        has_lost_position = done and not source.is_resumed and not source.has_run_out
        if has_lost_position:
            raise PlanError(
                f"This checkpoint was saved after {done:,} batches of an epoch, by another loader, "
                "and does not say which samples those held. Resume from a checkpoint at the end of "
                "an epoch. If there is none, finish this epoch with the loader that began it."
            )
        # Lightning is resuming, but this pass begins at an epoch's start, and so must its count.
        if not source.is_resumed and self.trainer.fit_loop.epoch_loop.restarting:
            _counters.count_from_zero(self.trainer)
        self._check_training(source)
        _pacing.keep_schedules_in_place(self.trainer, source)
        return source.pairs()

    def _training_without_length(self, loader: Any, source: Source) -> Iterator[Any]:
        """Yield a stream's pass, for the epoch that Lightning will use it in.

        Lightning asks for a batch as soon as it has set the loader up, before it sets the epoch.
        """
        trainer = self.trainer
        stored_epoch = source.epoch if source.is_resumed else None
        loader.set_epoch(_counters.epoch_to_read(trainer, stored_epoch))
        self._check_training(source)
        # If Lightning holds no loader's state now and does later, it read its checkpoint only after
        # this pass had begun.
        may_precede_checkpoint = not _counters.held_states(trainer)
        items: Iterator[Any] = source.pairs()
        if source.options.cuts_steps:
            items = _whole_steps.whole_steps(trainer, items)
        for item in items:
            yield item
            # Only now has Lightning, which fetches one batch ahead, settled its restart.
            _counters.count_epoch_as_started(trainer, has_length=False)
            if may_precede_checkpoint and _counters.held_states(trainer):
                raise PlanError(
                    "Lightning began to read the stream before it loaded the checkpoint, so the "
                    "position would be lost. In configure_optimizers, use trainer.max_steps in "
                    "place of trainer.estimated_stepping_batches."
                )

    def _check_training(self, source: Source) -> None:
        """Check the strategy, the accumulation and the ranks, at the start of a training pass."""
        _strategies.prepare(self.trainer.strategy, source.options)
        _interruptions.keep_states_after_fit(self.trainer)
        # Under manual optimisation the user decides where steps end.
        is_automatic = self.trainer.lightning_module.automatic_optimization
        if is_automatic and not _counters.only_updates_statistics(self.trainer):
            accumulated = self.trainer.accumulate_grad_batches
            refuse_other_steps(source, "accumulate_grad_batches", accumulated)
        source.compare_ranks()

    def _with_indices_noted(self, loader: Any, source: Source) -> Iterator[Any]:
        """Yield a pass of `predict`, and keep each batch's indices for a `BasePredictionWriter`.

        The private `_PredictionLoop._get_batch_indices` finds them only in a DataLoader that
        Lightning has rebuilt, so it is wrapped to find ours.
        """
        loop = self.trainer.predict_loop
        if _INDICES in vars(loop):
            vars(loop)[_INDICES].close()  # take off the wrapper of the pass before
        indices = _NotedIndices(loader)
        vars(loop)[_INDICES] = wrapped(loop, "_get_batch_indices", indices.get_batch_indices)
        for batch, info in source.pairs():
            indices.batches.append(info.indices)
            yield batch, info

    def batches_ahead(self, loader: Any) -> int:
        """Return how many batches of the training loader are fetched and not yet trained on."""
        is_training = _counters.trains_on(self.trainer, loader)
        return _counters.batches_ahead(self.trainer) if is_training else 0

    def load_state(self, loader: Any, source: Source, state: Mapping[str, Any]) -> None:
        """Load a state, unless Lightning would then end the epoch at the wrong batch."""
        if not isinstance(source, PlannedSource) or not _counters.trains_on(self.trainer, loader):
            source.load_state_dict(state)
            return
        if not (_counters.has_elastic_resume(self.trainer) or source.keeps_batch_count(state)):
            raise PlanError(
                "The checkpoint is from other ranks or options, so Lightning would end the epoch "
                "at the wrong batch. Add evenbatch.integrations.lightning.ElasticResume() to the "
                "Trainer's callbacks."
            )
        length = len(loader)
        source.load_state_dict(state)
        # The loader takes the state's version of the algorithm, which may make other batches.
        if len(loader) != length:
            _counters.renew_length(self.trainer, loader)


class _NotedIndices:
    """The indices of each batch that one loader has handed out for prediction."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.batches: list[list[int]] = []

    def get_batch_indices(self, stock: Stock, dataloader: Any) -> Any:
        """Return the noted indices for our loader, and ask Lightning's `stock` for any other."""
        if self._loader in _counters.loaders_in(dataloader):
            return self.batches
        return stock(dataloader)
