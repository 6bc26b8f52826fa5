"""The loaders that take the place of NequIP's.

NequIP builds three kinds of loader from one entry of its config: for its statistics, for training
and for evaluation. Which one is wanted shows in what Lightning is doing at the time.

A sample is one structure, such as a molecule or a crystal. NequIP calls it a frame.

Other words used here:
- A step is the batches of one update of the model. A rank may run several, one after another.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
- To watch is to time the training batches, log where the time went, and fit a cost to that.
- `sizes` is a dict of each structure's "atoms" and "edges". A cap is a limit on a batch's total.
"""

import importlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from ...calibration import Calibration, calibration_data, calibration_from, with_limit
from ...loader import WeightedLoader, source_of
from ...planning import Plan
from ...serving import Step, in_steps
from ...sizes import sizes_of
from ...support import PlanError, is_a
from .. import _limits, lightning
from .._accumulation import refuse_accumulation
from .._cache_names import cache_name_for
from .._fillers import without_filler_warnings
from .._patching import Hook, check_trainer, nothing, replaced, unweighted
from .._watching import atoms_and_edges_in, usage_of_keys
from ..lightning import ElasticResume
from ..lightning._host import running_trainer
from ._loss import WeightedTerms, widen_sums

_HOOKS = [
    Hook("nequip.train:MetricsManager.forward", ("preds", "target")),
    Hook("nequip.train:NequIPLightningModule.process_target", ("batch",)),
    Hook("nequip.data._key_registry:get_field_type", ("error_on_unregistered",)),
]
_CALIBRATION = "calibration"  # the key under which the training loader's state holds it


def dataloader(
    dataset: Any,
    *,
    collate_fn: Any,
    generator: Any = None,
    max_atoms: int | None = None,
    max_edges: int | None = None,
    memory_limit: int | str | None = None,
    cost: str | None = None,
    keep_batch_size: bool = False,
    batch_size: int | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    **options: Any,
) -> Any:
    """Build one of NequIP's loaders, with planned batches.

    Name it as the `_target_` of `train_dataloader`, `val_dataloader` and `test_dataloader`.

    Args:
        dataset: given by NequIP, as are `collate_fn` and `generator`.
        max_atoms: in a batch. A larger structure gets a batch to itself, with a warning.
        max_edges: likewise.
        memory_limit: measure the model, and fill this many bytes, such as "20GB".
        cost: the path of one that `Watching` has saved, to balance the ranks on in place of edges.
        keep_batch_size: a training step has `batch_size` structures for each rank, and is cut
            into as few batches as fit the limits. Otherwise batches are as full as those allow.
        shuffle: if False, every epoch has the same batches.
        drop_last: has no effect, since no structure is left out.
        **options: torch's `DataLoader`'s, such as `num_workers`.
    """
    check_trainer("nequip", _HOOKS)
    limits = _limits.Limits.checked(max_atoms, max_edges, memory_limit, cost)
    if not limits:  # a cost alone is no limit
        raise PlanError("Give the dataloader one of max_atoms, max_edges and memory_limit.")
    if keep_batch_size and not batch_size:
        raise PlanError("keep_batch_size needs a batch_size. Give the dataloader one.")
    for name in ("sampler", "batch_sampler"):
        if name in options:
            raise PlanError(f"evenbatch makes the batches. Remove the dataloader's {name}.")
    options |= {"collate_fn": collate_fn, "generator": generator}
    trainer = running_trainer()
    sizes: Any = sizes_of(dataset, _atoms_and_edges, cache=cache_name_for(dataset, "edges"))
    if trainer is None:
        # NequIP computes statistics. Each rank needs all of the data, or their models would differ.
        batches = _batches_without_trainer(limits, sizes, batch_size, shuffle, generator)
        return DataLoader(dataset, batch_sampler=batches, **options)

    widen_sums(trainer.lightning_module)
    _refuse_compiling_in_turns(trainer)
    calibration = _calibration(trainer, dataset, collate_fn, sizes, limits.memory_limit)
    if not trainer.training:
        batches = _evaluation_batches(trainer, limits, sizes, calibration)
        return _Batches(DataLoader(dataset, batch_sampler=batches, **options))

    # What is left is the training loader, the only one whose batches need loss weights.
    if keep_batch_size:
        _check_can_keep_batch_size(trainer)
        step_options: dict[str, Any] = {"global_batch_size": batch_size * trainer.world_size}
    else:
        step_options = {"accumulation_steps": trainer.accumulate_grad_batches}
    seed = getattr(trainer.datamodule, "seed", 0)
    sampler = limits.sampler(
        sizes, calibration, "the training set", seed=seed, shuffle=shuffle, **step_options
    )
    terms = WeightedTerms.of(trainer.lightning_module)
    if keep_batch_size:
        terms.refuse_other_than_means()
    _add_callback(trainer, ElasticResume)  # so that an epoch can go on under other ranks or limits
    _add_callback(trainer, _RefusingUnweighted)
    loader = DataLoader(dataset, batch_sampler=sampler, **options)
    # Steps of a fixed count weigh the same. Otherwise a fuller step weighs more.
    return _TrainingBatches(loader, "step" if keep_batch_size else "epoch", calibration, terms)


def _add_callback(trainer: Any, kind: type[Callback]) -> None:
    """Give Lightning's trainer a callback of this class, unless it has one."""
    if not any(isinstance(callback, kind) for callback in trainer.callbacks):
        trainer.callbacks.append(kind())


class _RefusingUnweighted(Callback):
    """Stops a run whose training step has not called the metrics that carry our loss weights."""

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if not WeightedTerms.of(module).has_weighted:
            cause = f"{type(module).__name__}.training_step does not call its loss's metrics"
            raise unweighted("nequip", cause, "Use torch.utils.data.DataLoader as the _target_.")


def _check_can_keep_batch_size(trainer: Any) -> None:
    """Raise `PlanError` unless the trainer can add up a step that is cut into several batches."""
    refuse_accumulation("accumulate_grad_batches", trainer.accumulate_grad_batches)
    if is_a(trainer.lightning_module, "nequip.train", "ConFIGLightningModule"):
        raise PlanError(
            "ConFIG combines the gradients of one batch and then steps, so it cannot add up a "
            "step of several. Remove keep_batch_size."
        )


def _refuse_compiling_in_turns(trainer: Any) -> None:
    """Refuse NEQUIP_NODE_PARALLEL_COMPILE where several ranks run a compiled model.

    The ranks then take turns to compile, so they could wait for ever for one that does not.
    """
    compiling = importlib.import_module("nequip.nn.compile")
    in_turns = getattr(compiling, "_NEQUIP_NODE_PARALLEL_COMPILE", False)
    networks = trainer.lightning_module.model.values()
    is_compiled = any(isinstance(network, compiling.CompileGraphModel) for network in networks)
    if in_turns and is_compiled and trainer.world_size > 1:
        raise PlanError(
            "With NEQUIP_NODE_PARALLEL_COMPILE, all ranks must compile at the same batch. But "
            "NequIP runs a batch of one structure without compiling, and under a cap a rank may "
            "get one. Unset NEQUIP_NODE_PARALLEL_COMPILE."
        )


def _batches_without_trainer(
    limits: _limits.Limits, sizes: Any, batch_size: int | None, shuffle: bool, generator: Any
) -> "_Reshuffled":
    """Return a batch sampler over all of the data, for a loop outside Lightning's trainer."""
    if not (limits.max_atoms or limits.max_edges):
        # There is no model to measure for `memory_limit`, so take the atoms of a usual batch.
        usual_atoms = int(sizes["atoms"].mean() * (batch_size or 1))
        limits = _limits.Limits(max_atoms=max(usual_atoms, int(sizes["atoms"].max())))
    seed = generator.initial_seed() if generator else 0
    # Only the caps hold here: there is no model to measure, and there are no ranks to balance.
    options = _limits.Limits(limits.max_atoms, limits.max_edges).options(sizes, calibration=None)
    return _Reshuffled(Plan(sizes, oversize="alone", seed=seed, shuffle=shuffle, **options))


class _Reshuffled:
    """A batch sampler for a loop that sets no epoch: each pass takes the plan's next epoch."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._epochs = itertools.count()

    def __len__(self) -> int:
        return self._plan.num_steps

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self._plan.batches(next(self._epochs)):
            yield batch.tolist()


class Watching(lightning.Watching):
    """The `_target_` of a callback that logs where the time goes, with any training loader."""

    _usage = staticmethod(usage_of_keys)

    def __init__(self) -> None:
        super().__init__(_sizes_in_batch)

    def _timed_part(self, module: Any) -> Any:
        """Return the network to time. The loss is left out: it may wait for other ranks."""
        networks = list(module.model.values())
        return networks[0] if len(networks) == 1 else module


def _sizes_in_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the atoms and the edges of each frame in one of NequIP's collated batches."""
    if "batch" not in batch:  # a single frame
        return {name: [size] for name, size in _atoms_and_edges(batch).items()}
    return atoms_and_edges_in(batch["batch"], batch["edge_index"][0], len(batch["num_atoms"]))


def _evaluation_batches(
    trainer: Any, limits: _limits.Limits, sizes: Any, calibration: Calibration | None
) -> Any:
    """Return the batch sampler of a validation or test set.

    The ranks share the set, unless a callback writes the predictions to a file. Then, as on a
    single rank, the frames keep the dataset's order.
    """
    stage = "test" if trainer.testing else "val"
    writer_class = importlib.import_module("nequip.train.callbacks.write_xyz").XYZFileWriter
    # A writer's `prefix`, if it has one, names the stage that it writes for.
    writers = [
        callback
        for callback in trainer.callbacks
        if isinstance(callback, writer_class) and getattr(callback, "prefix", stage) == stage
    ]
    if trainer.world_size > 1 and not writers:
        return limits.sampler_without_fillers(sizes, calibration, f"the {stage} set")
    # Each rank's writer appends to the same file. So all ranks take all frames, and one writes.
    if not trainer.is_global_zero:
        for writer in writers:
            replaced(writer, _batch_end=nothing)
    return limits.in_order(range(len(sizes["atoms"])), sizes, calibration)


class _Batches:
    """A loader that Lightning does not take apart to add a sampler of its own."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.dataset = loader.dataset

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


class _TrainingBatches(WeightedLoader):
    """The training loader, whose batches carry what their loss weights need as further entries.

    NequIP takes each batch as a dict of tensors, so a `BatchInfo` cannot go beside it.
    """

    def __init__(
        self, loader: Any, over: Any, calibration: Calibration | None, terms: WeightedTerms
    ) -> None:
        super().__init__(loader, over, spot_check=False)
        self._calibration = calibration
        self._terms = terms

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches, each with the counts of its whole step, from which weights follow."""
        options = source_of(self).options
        items: Any = super().__iter__()
        # Under `keep_batch_size`, a step is cut into as many batches as the limits need. Lightning
        # can accumulate only a fixed number, so it then takes each step as one item.
        if options.cuts_steps:
            for step in items:
                yield Step(self._terms.with_counts(step, accumulated=1))
        else:
            for step in in_steps(items):
                yield from self._terms.with_counts(step, options.accumulation_steps)

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the epoch, and the calibration that the plan was made with."""
        state = dict(super().state_dict())
        if self._calibration:
            state[_CALIBRATION] = calibration_data(self._calibration)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a stored position. Its calibration was read when the loader was built."""
        if not state:  # the checkpoint is from NequIP's own loader
            return
        position = {key: value for key, value in state.items() if key != _CALIBRATION}
        with without_filler_warnings():
            super().load_state_dict(position)


def _atoms_and_edges(frame: Mapping[str, Any]) -> dict[str, int]:
    """Measure a frame after the dataset's transforms, so at the model's own cutoffs."""
    return {"atoms": len(frame["pos"]), "edges": frame["edge_index"].shape[1]}


def _calibration(
    trainer: Any, dataset: Any, collate: Any, sizes: Any, memory_limit: int | None
) -> Calibration | None:
    """Return the model's calibration, or None without a memory limit.

    Training goes on with its checkpoint's, since a new one would give slightly other batches.
    """
    if memory_limit is None:
        return None
    # NequIP's data module keeps a checkpoint's state here, until the loader has been built.
    state = getattr(trainer.datamodule, "_train_dataloader_state_dict_0", {})
    # The stored one includes the backward pass, so an evaluation measures its own.
    if trainer.training and _CALIBRATION in state:
        stored = calibration_from(state[_CALIBRATION], "The checkpoint's calibration")
        return with_limit(stored, memory_limit)
    module = trainer.lightning_module
    trains = trainer.training

    def forward(batch: dict[str, Any]) -> list[Any]:
        """Return those of the model's outputs that the batch has labels for."""
        module.model.train(trains)
        outputs = module({name: value.to(module.device) for name, value in batch.items()})
        return [outputs[name] for name in outputs if name in batch]

    return _limits.calibrated(module.model, forward, dataset, collate, sizes, memory_limit, trains)
