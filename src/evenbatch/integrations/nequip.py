"""NequIP's and Allegro's own training, with planned batches.

    train_dataloader:
      _target_: evenbatch.integrations.nequip.dataloader
      max_atoms: 512

NequIP builds three kinds of loader from such an entry: for its statistics, for training and for
evaluation. Which one is wanted shows in what Lightning is doing at the time.
"""

import importlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..calibration import Calibration, calibration_data, calibration_from, with_limit
from ..loader import BatchInfo, WeightedLoader, source_of
from ..serving import Step
from ..sizes import sizes_of
from ..support import PlanError
from . import _limits, lightning
from ._accumulation import refuse_accumulation
from ._fillers import without_filler_warnings
from ._patching import Hook, check_trainer, nothing, replaced
from ._potentials import with_gradient_scaled
from ._watching import atoms_and_edges_in, usage_of_keys
from .lightning import ElasticResume
from .lightning._host import running_trainer

__all__ = ["Watching", "dataloader"]

_HOOKS = [
    Hook("nequip.train:MetricsManager.forward", ("preds", "target")),
    Hook("nequip.train:NequIPLightningModule.process_target", ("batch",)),
    Hook("nequip.data._key_registry:get_field_type", ("error_on_unregistered",)),
]
_WEIGHTS = "evenbatch_weights"  # the entry of a batch that holds them
_UNITS = {"graph": "samples", "node": "atoms", "edge": "edges"}  # by the kind of a field
_CALIBRATION = "calibration"  # the entry of a state
_STATISTICS_BATCH = 32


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
    """The `_target_` of `train_dataloader`, `val_dataloader` and `test_dataloader`.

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
    if not limits:
        raise PlanError("Give the dataloader one of max_atoms, max_edges and memory_limit.")
    if keep_batch_size and not batch_size:
        raise PlanError("keep_batch_size needs a batch_size. Give the dataloader one.")
    for name in options.keys() & {"sampler", "batch_sampler"}:
        raise PlanError(f"evenbatch makes the batches. Remove the dataloader's {name}.")
    options |= {"collate_fn": collate_fn, "generator": generator}
    trainer = running_trainer()
    if trainer is None:  # statistics: each rank needs all of the data, or their models differ
        return DataLoader(dataset, batch_size or _STATISTICS_BATCH, **options)

    sizes: Any = sizes_of(dataset, _atoms_and_edges)
    calibration = _calibration(trainer, dataset, collate_fn, sizes, limits.memory_limit)
    if not trainer.training:
        batches = _evaluation_batches(trainer, limits, sizes, calibration)
        return _Batches(DataLoader(dataset, batch_sampler=batches, **options))

    steps: dict[str, Any] = {"accumulation_steps": trainer.accumulate_grad_batches}
    if keep_batch_size:
        refuse_accumulation("accumulate_grad_batches", trainer.accumulate_grad_batches)
        if _is_a(trainer.lightning_module, "ConFIGLightningModule"):
            raise PlanError(
                "ConFIG combines the gradients of one batch and then steps, so it cannot add up a "
                "step of several. Remove keep_batch_size."
            )
        steps = {"global_batch_size": batch_size * trainer.world_size}
    seed = getattr(trainer.datamodule, "seed", 0)
    sampler = limits.sampler(sizes, calibration, seed=seed, shuffle=shuffle, **steps)
    _prepare(trainer, keep_batch_size)
    loader = DataLoader(dataset, batch_sampler=sampler, **options)
    return _TrainingBatches(loader, "step" if keep_batch_size else "epoch", calibration)


class Watching(lightning.Watching):
    """The `_target_` of a callback that logs where the time goes, with any training loader."""

    _usage = staticmethod(usage_of_keys)

    def __init__(self) -> None:
        super().__init__(_sizes_in_batch)

    def _timed_part(self, module: Any) -> Any:
        """Leave out the loss, whose figures may wait for other ranks."""
        networks = list(module.model.values())
        return networks[0] if len(networks) == 1 else module


def _sizes_in_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    if "batch" not in batch:  # a single frame
        return {name: [size] for name, size in _atoms_and_edges(batch).items()}
    return atoms_and_edges_in(batch["batch"], batch["edge_index"][0], len(batch["num_atoms"]))


def _evaluation_batches(
    trainer: Any, limits: _limits.Limits, sizes: Any, calibration: Calibration | None
) -> Any:
    """Return the batches of an evaluation: in the dataset's order, wherever that could show."""
    writers = [callback for callback in trainer.callbacks if _is_a(callback, "XYZFileWriter")]
    stage = "test" if trainer.testing else "val"
    writers = [writer for writer in writers if getattr(writer, "prefix", stage) == stage]
    if trainer.world_size > 1 and not writers:
        return limits.sampler_without_fillers(sizes, calibration)
    # Each rank's writer appends to the same file. So all ranks take all frames, and one writes.
    if not trainer.is_global_zero:
        for writer in writers:
            replaced(writer, _batch_end=nothing)
    return limits.in_order(range(len(sizes["atoms"])), sizes, calibration)


def _is_a(value: Any, class_name: str) -> bool:
    """Return whether `value` is of NequIP's class of that name."""
    kinds = type(value).__mro__
    return any(k.__name__ == class_name and k.__module__.startswith("nequip.") for k in kinds)


class _Batches:
    """A loader that Lightning does not take apart to add a sampler of its own."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.dataset = loader, loader.dataset

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


class _TrainingBatches(WeightedLoader):
    """NequIP wants bare dicts, so each batch carries its weights as one more entry."""

    def __init__(self, loader: Any, over: Any, calibration: Calibration | None) -> None:
        super().__init__(loader, over, across_ranks=True, spot_check=False)
        self._calibration = calibration

    def __iter__(self) -> Iterator[Any]:
        for item in super().__iter__():
            if isinstance(item, Step):
                yield Step(self._with_weights(*pair) for pair in item)
            else:
                yield self._with_weights(*item)

    def _with_weights(self, batch: dict[str, Any], info: BatchInfo) -> dict[str, Any]:
        """Return the batch with one more entry: its weight for each kind of field."""
        # Lightning divides the loss by the batches that it accumulates.
        accumulated = source_of(self).options.accumulation_steps
        weights = [accumulated * info.weights[unit] for unit in _UNITS.values()]
        return batch | {_WEIGHTS: torch.tensor(weights, dtype=torch.float64)}

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and the calibration that the plan was made with."""
        stored = {_CALIBRATION: calibration_data(self._calibration)} if self._calibration else {}
        return super().state_dict() | stored

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:  # it is empty in a checkpoint from NequIP's own loader
            with without_filler_warnings():
                super().load_state_dict({k: v for k, v in state.items() if k != _CALIBRATION})


def _atoms_and_edges(frame: Mapping[str, Any]) -> dict[str, int]:
    """Measure a frame after the dataset's transforms, so at the model's own cutoffs."""
    return {"atoms": len(frame["pos"]), "edges": frame["edge_index"].shape[1]}


def _calibration(
    trainer: Any, dataset: Any, collate: Any, sizes: Any, memory_limit: int | None
) -> Calibration | None:
    """Measure the model if there is a memory limit, unless a checkpoint has the result."""
    if memory_limit is None:
        return None
    state = getattr(trainer.datamodule, "_train_dataloader_state_dict_0", {})
    if trainer.training and _CALIBRATION in state:
        stored = calibration_from(state[_CALIBRATION], "The checkpoint's calibration")
        return with_limit(stored, memory_limit)
    module, trains = trainer.lightning_module, trainer.training

    def forward(batch: dict[str, Any]) -> list[Any]:
        module.model.train(trains)
        outputs = module({name: value.to(module.device) for name, value in batch.items()})
        return [outputs[name] for name in outputs if name in batch]

    return _limits.calibrated(module.model, forward, dataset, collate, sizes, memory_limit, trains)


def _prepare(trainer: Any, keeps_batch_size: bool) -> None:
    """Let the weights reach the loss, and let an epoch go on under other ranks or limits."""
    loss = trainer.lightning_module.loss
    if not vars(loss).get(_WEIGHTS):
        vars(loss)[_WEIGHTS] = True
        loss.register_forward_pre_hook(_weighted)
        if keeps_batch_size:
            _warn_of_other_means(loss)
    if not any(isinstance(callback, ElasticResume) for callback in trainer.callbacks):
        trainer.callbacks.append(ElasticResume())


def _warn_of_other_means(loss: Any) -> None:
    """Warn of each term that is no mean over all values, and so depends on how a step is cut."""
    for name, entry in loss.entries.items():
        causes = [option for option in ("ignore_nan", "per_type") if getattr(entry, option, False)]
        if _is_a(loss[name], "RootMeanSquaredError"):
            causes.append("RootMeanSquaredError")
        if causes and entry.coeff:
            warnings.warn(
                f"With {' and '.join(causes)}, the loss term {name!r} is no mean over all of a "
                "batch's values. Where a step is cut into several batches, its gradient is only "
                "near that of one batch. Raise the limits until a step fits, to have it exact.",
                stacklevel=2,
            )


def _weighted(loss: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Weight each term of the loss, by scaling the gradient of the field that it is a mean over."""
    predictions, target, *others = arguments
    if _WEIGHTS not in target:
        raise PlanError(
            f"The loss weights are lost. Let your process_target keep the entry {_WEIGHTS!r}."
        )
    kind_of = importlib.import_module("nequip.data._key_registry").get_field_type
    weights, scaled = dict(zip(_UNITS, target[_WEIGHTS], strict=True)), {}
    for name, value in predictions.items():
        kind = kind_of(name, error_on_unregistered=False) or "graph"
        scaled[name] = with_gradient_scaled(value, weights[kind])
    return scaled, target, *others
