"""Planned batches, and their weights, inside metatrain's trainers.

Its trainers all get their loaders from two functions, their loss from `LossAggregator` and their
figures from two accumulators. Each loop takes a batch and is done with it before the next, so the
loader can leave a note of the batch in hand for the others.
"""

import functools
import importlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from .. import _atomistic
from ..loader import WeightedLoader
from ..serving import locals_of_method
from ..support import PlanError, check_trainer

_LOADERS = "metatrain.utils.data.dataloaders"
_HOOKS = {
    f"{_LOADERS}:build_train_dataloaders": ("collate_fn_train", "max_atoms_per_batch"),
    f"{_LOADERS}:build_val_dataloaders": ("collate_fn_val", "max_atoms_per_batch"),
    "metatrain.utils.loss:LossAggregator.compute": ("predictions", "targets"),
    "metatrain.utils.metrics:RMSEAccumulator.update": (),
    "metatrain.utils.metrics:MAEAccumulator.update": (),
    "metatrain.utils.abc:TrainerInterface.train": ("model", "dtype"),
}


def install(sampler_class: Any, sizes_at: Any, limits: _atomistic.Limits, edges: bool) -> None:
    loaders = importlib.import_module(_LOADERS)
    loaders.MaxAtomDistributedBatchSampler = sampler_class  # type: ignore[attr-defined]
    try:
        check_trainer("metatrain", _HOOKS)
    except PlanError as error:
        if edges or limits:
            raise
        warnings.warn(f"{error} Until then, losses are not weighted.", stacklevel=3)
        return
    edges = edges or bool(limits.max_edges or limits.memory_limit)
    builder = _Builder(sampler_class, sizes_at, limits, edges)
    _wrap(loaders, "build_train_dataloaders", builder.for_training)
    _wrap(loaders, "build_val_dataloaders", builder.for_validation)
    _wrap(importlib.import_module("metatrain.utils.loss").LossAggregator, "compute", _weighted_loss)
    metrics = importlib.import_module("metatrain.utils.metrics")
    for accumulator in (metrics.RMSEAccumulator, metrics.MAEAccumulator):
        _wrap(accumulator, "update", _unless_filler)


def _wrap(owner: Any, name: str, function: Any) -> None:
    """`function` gets the original first. Modules that imported that by name get ours too."""
    current = getattr(owner, name)
    stock = getattr(current, "__wrapped__", current)

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return function(stock, *arguments, **options)

    modules = [module for path, module in sys.modules.items() if path.startswith("metatrain.")]
    for holder in (owner, *modules):
        if vars(holder).get(name) is current:
            setattr(holder, name, wrapper)


class _Builder:
    """Stands in for the two functions that build loaders, with their arguments."""

    def __init__(
        self, sampler_class: Any, sizes_at: Any, limits: _atomistic.Limits, edges: bool
    ) -> None:
        self._sampler_class, self._limits, self._edges = sampler_class, limits, edges
        self._sizes_at = sizes_at
        self._calibration: Any = None
        self._follows_training = False  # the next loaders validate, and fit no statistics

    def for_training(
        self,
        stock: Any,
        train_datasets: Any,
        train_distributed_samplers: Any,
        collate_fn_train: Any,
        batch_size: int,
        max_atoms_per_batch: int | None,
        min_atoms_per_batch: int,
        num_workers: int,
    ) -> Any:
        given = train_datasets, train_distributed_samplers, collate_fn_train
        if not (max_atoms_per_batch or self._limits):
            if self._edges:
                raise PlanError("Balancing edges needs a cap. Set max_atoms_per_batch.")
            return stock(*given, batch_size, None, min_atoms_per_batch, num_workers)
        self._calibration, self._follows_training = None, True
        options = {"min_atoms": min_atoms_per_batch, "drop_last": True}
        loaders = self._loaders(*given, max_atoms_per_batch, num_workers, True, **options)
        return loaders, [loader.batch_sampler for loader in loaders]

    def for_validation(
        self,
        stock: Any,
        val_datasets: Any,
        val_distributed_samplers: Any,
        collate_fn_val: Any,
        batch_size: int,
        max_atoms_per_batch: int | None,
        num_workers: int,
    ) -> Any:
        given = val_datasets, val_distributed_samplers, collate_fn_val
        validates, self._follows_training = self._follows_training, False
        if not (max_atoms_per_batch or validates):
            return stock(*given, batch_size, None, num_workers)
        return self._loaders(*given, max_atoms_per_batch, num_workers, False)

    def _loaders(
        self,
        datasets: Any,
        ranks: Any,
        collate: Any,
        max_atoms: int | None,
        workers: int,
        trains: bool,
        **options: Any,
    ) -> list["_Loader"]:
        options |= {"max_atoms": self._limits.max_atoms or max_atoms, "shuffle": trains}
        if self._edges:
            options |= self._edge_options(datasets) | {"drop_last": False}
        how: Any = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
        loaders = []
        for dataset, place in zip(datasets, ranks, strict=True):
            own = {"num_replicas": place.num_replicas, "rank": place.rank} if place else {}
            sampler = self._sampler_class(dataset, **own, **options)
            loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **how)
            loaders.append(_Loader(loader, trains))
        return loaders

    def _edge_options(self, datasets: Any) -> dict[str, Any]:
        run = locals_of_method(importlib.import_module("metatrain.utils.abc").TrainerInterface)
        neighbours = importlib.import_module("metatrain.utils.neighbor_lists")
        lists = neighbours.get_requested_neighbor_lists(run["model"]) if "model" in run else []
        if not lists:
            raise PlanError(
                "This model asks for no neighbour list, so it has no edges to count. Keep only "
                "max_atoms_per_batch."
            )
        cutoff = max(options.cutoff for options in lists)
        if self._limits.memory_limit and self._calibration is None:
            dataset = max(datasets, key=len)
            sizes = self._sizes_at(dataset, cutoff)
            self._calibration = _calibrated(run, lists, dataset, sizes, self._limits.memory_limit)
        options = {"cutoff": cutoff, "max_edges": self._limits.max_edges, "algorithm": None}
        return options | {"calibration": self._calibration}


def _calibrated(run: Mapping[str, Any], lists: Any, dataset: Any, sizes: Any, limit: int) -> Any:
    model, device = run["model"], next(run["model"].parameters()).device
    neighbours = importlib.import_module("metatrain.utils.neighbor_lists")
    evaluate = importlib.import_module("metatrain.utils.evaluate_model").evaluate_model

    def collate(samples: list[Any]) -> list[Any]:
        return [neighbours.get_system_with_neighbor_lists(s.system, lists) for s in samples]

    def forward(systems: list[Any]) -> Iterator[Any]:
        systems = [system.to(dtype=run["dtype"], device=device) for system in systems]
        for output in evaluate(model, systems, model.dataset_info.targets, True).values():
            for block in output.blocks():
                yield block.values
                yield from (gradient.values for _, gradient in block.gradients())

    return _atomistic.calibrated(model, forward, dataset, collate, sizes, limit)


class _Loader(WeightedLoader):
    """Yields bare batches. Its workers start with the first batch, so once the epoch is set."""

    in_hand: ClassVar[dict[str, float] | None] = None
    """The weights of the batch that the trainer is working on."""

    def __init__(self, loader: Any, trains: bool) -> None:
        super().__init__(loader, spot_check=False)
        # metatrain adds a validation loss up over batches and ranks, and weights average 1.
        self._scale = 1.0 if trains else 1 / (len(self) * self.batch_sampler.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        weights = None
        try:
            for batch, info in super().__iter__():
                weights = {unit: self._scale * weight for unit, weight in info.weights.items()}
                _Loader.in_hand = weights
                yield batch
        finally:
            if _Loader.in_hand is weights:
                _Loader.in_hand = None


def _weighted_loss(stock: Any, loss: Any, predictions: Any, *others: Any, **options: Any) -> Any:
    if (weights := _Loader.in_hand) is None:
        return stock(loss, predictions, *others, **options)
    terms = {term: term.weight for term in loss.losses.values() if term.target in predictions}
    try:
        for term in terms:
            by_atom = (
                term.gradient == "positions" or "atom" in predictions[term.target].sample_names
            )
            weight = weights.get("atoms", weights.get("size")) if by_atom else weights["samples"]
            term.weight *= bool(weight) if term.reduction == "sum" else weight
        return stock(loss, predictions, *others, **options)
    finally:
        for term, before in terms.items():
            term.weight = before


def _unless_filler(stock: Any, *arguments: Any, **options: Any) -> None:
    if _Loader.in_hand is None or _Loader.in_hand["samples"]:
        stock(*arguments, **options)
