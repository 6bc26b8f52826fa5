"""NequIP's and Allegro's own training, with planned batches.

    train_dataloader:
      _target_: evenbatch.integrations.nequip.dataloader
      max_atoms: 512

NequIP builds three kinds of loader from such an entry: for its statistics, for training and for
evaluation. Which one is wanted shows in what Lightning is doing at the time.
"""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import _atomistic
from ..calibration import Calibration, calibration_data, calibration_from
from ..loader import BatchInfo, WeightedLoader
from ..sampler import cursor_of
from ..serving import lightning, lightning_trainer
from ..sizes import sizes_of
from ..support import PlanError, check_trainer, is_started
from .lightning import ElasticResume

__all__ = ["dataloader"]

_HOOKS = {
    "nequip.train:MetricsManager.forward": ("preds", "target"),
    "nequip.train:NequIPLightningModule.process_target": ("batch",),
    "nequip.data._key_registry:get_field_type": ("error_on_unregistered",),
}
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
        keep_batch_size: a training step has `batch_size` structures for each rank, and is cut
            into as few batches as fit the limits. Otherwise batches are as full as those allow.
        shuffle: if False, every epoch has the same batches.
        drop_last: has no effect, since no structure is left out.
        **options: torch's `DataLoader`'s, such as `num_workers`.
    """
    check_trainer("nequip", _HOOKS)
    limits = _atomistic.Limits.checked(max_atoms, max_edges, memory_limit)
    if not limits:
        raise PlanError("Give the dataloader one of max_atoms, max_edges and memory_limit.")
    if keep_batch_size and not batch_size:
        raise PlanError("keep_batch_size needs a batch_size. Give the dataloader one.")
    for name in options.keys() & {"sampler", "batch_sampler"}:
        raise PlanError(f"evenbatch makes the batches. Remove the dataloader's {name}.")
    options |= {"collate_fn": collate_fn, "generator": generator}
    trainer = lightning_trainer()
    if trainer is None:  # statistics: each rank needs all of the data, or their models differ
        return DataLoader(dataset, batch_size or _STATISTICS_BATCH, **options)

    sizes: Any = sizes_of(dataset, _atoms_and_edges)
    calibration = _calibration(trainer, dataset, collate_fn, sizes, limits.memory_limit)
    if not trainer.training:
        sampler = _atomistic.sampler_without_fillers(limits, sizes, calibration)
        return _Batches(DataLoader(dataset, batch_sampler=sampler, **options))

    steps: dict[str, Any] = {"accumulation_steps": trainer.accumulate_grad_batches}
    if keep_batch_size:
        lightning.refuse_accumulation(trainer)
        steps = {"global_batch_size": batch_size * trainer.world_size}
    seed = getattr(trainer.datamodule, "seed", 0)
    sampler = _atomistic.sampler_within(
        limits, sizes, calibration, seed=seed, shuffle=shuffle, **steps
    )
    if is_started():
        sampler.check_ranks()
    _prepare(trainer)
    loader = DataLoader(dataset, batch_sampler=sampler, **options)
    return _TrainingBatches(loader, "step" if keep_batch_size else "epoch", calibration)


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
            if isinstance(item, lightning.WholeStep):
                yield lightning.WholeStep(self._with_weights(*pair) for pair in item)
            else:
                yield self._with_weights(*item)

    def _with_weights(self, batch: dict[str, Any], info: BatchInfo) -> dict[str, Any]:
        # Lightning divides the loss by the batches that it accumulates.
        accumulated = cursor_of(self.batch_sampler).plan.options.accumulation_steps
        weights = [accumulated * info.weights[unit] for unit in _UNITS.values()]
        return batch | {_WEIGHTS: torch.tensor(weights, dtype=torch.float64)}

    def state_dict(self) -> dict[str, Any]:
        """A second calibration would differ a little, and then so would the plan."""
        stored = {_CALIBRATION: calibration_data(self._calibration)} if self._calibration else {}
        return super().state_dict() | stored

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:  # it is empty in a checkpoint from NequIP's own loader
            super().load_state_dict({k: v for k, v in state.items() if k != _CALIBRATION})


def _atoms_and_edges(frame: Mapping[str, Any]) -> dict[str, int]:
    """After the dataset's transforms, so at the model's own cutoffs."""
    return {"atoms": len(frame["pos"]), "edges": frame["edge_index"].shape[1]}


def _calibration(
    trainer: Any, dataset: Any, collate: Any, sizes: Any, memory_limit: int | None
) -> Calibration | None:
    if memory_limit is None:
        return None
    state = getattr(trainer.datamodule, "_train_dataloader_state_dict_0", {})
    if trainer.training and _CALIBRATION in state:
        stored = calibration_from(state[_CALIBRATION], "The checkpoint's calibration")
        return _atomistic.with_limit(stored, memory_limit)
    module, trains = trainer.lightning_module, trainer.training

    def forward(batch: dict[str, Any]) -> list[Any]:
        module.model.train(trains)
        outputs = module({name: value.to(module.device) for name, value in batch.items()})
        return [outputs[name] for name in outputs if name in batch]

    return _atomistic.calibrated(
        module.model, forward, dataset, collate, sizes, memory_limit, trains
    )


def _prepare(trainer: Any) -> None:
    """Let the weights reach the loss, and let an epoch go on under other ranks or limits."""
    loss = trainer.lightning_module.loss
    if not vars(loss).get(_WEIGHTS):
        vars(loss)[_WEIGHTS] = True
        loss.register_forward_pre_hook(_weighted)
    if not lightning.moves_batch_count(trainer):
        trainer.callbacks.append(ElasticResume())


def _weighted(loss: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each term of the loss is a mean over one field, so weighting its gradient weights it."""
    predictions, target, *others = arguments
    if _WEIGHTS not in target:
        raise PlanError(
            f"The loss weights are lost. Let your process_target keep the entry {_WEIGHTS!r}."
        )
    kind_of = importlib.import_module("nequip.data._key_registry").get_field_type
    weights, scaled = dict(zip(_UNITS, target[_WEIGHTS], strict=True)), {}
    for name, value in predictions.items():
        kind = kind_of(name, error_on_unregistered=False) or "graph"
        scaled[name] = _atomistic.with_gradient_scaled(value, weights[kind])
    return scaled, target, *others
