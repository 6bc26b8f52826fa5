"""Planned loaders for metatrain's trainers, and capped ones wherever else it runs a model."""

import dataclasses
import importlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...calibration import Calibration
from ...serving import loader_like
from ...support import PlanError
from .. import _limits, _patching
from .._drop_ins import MaxAtoms
from .._fillers import without_filler_warnings
from .._patching import Hook, replaced
from .._watching import EpochWatch, usage_of_flags
from . import _training
from ._samplers import MaxAtomDistributedBatchSampler, sizes_in

_LOADERS = "metatrain.utils.data.dataloaders"


def install(limits: _limits.Limits, edges: bool, keeps_batch_size: bool, watches: bool) -> None:
    """Step into metatrain. If it lacks a function that this needs, only the sampler is replaced."""
    loaders = importlib.import_module(_LOADERS)
    replaced(loaders, MaxAtomDistributedBatchSampler=MaxAtomDistributedBatchSampler)
    counts_edges = edges or bool(limits.max_edges or limits.memory_limit)
    counts_edges |= bool(limits.cost and "edges" in limits.cost.names)
    builder = _Builder(limits, counts_edges, keeps_batch_size, watches)
    try:
        _patching.install("metatrain", [*builder.hooks(), *_training.HOOKS])
    except PlanError as error:
        if edges or limits or keeps_batch_size or watches or limits.cost:
            raise
        warnings.warn(f"{error} Until then, losses are not weighted.", stacklevel=3)


class _Builder:
    """Stands in for the functions that build loaders. Each gets the stock one first."""

    def __init__(
        self, limits: _limits.Limits, counts_edges: bool, keeps_batch_size: bool, watches: bool
    ) -> None:
        self._given, self._counts_edges = limits, counts_edges
        self._keeps_batch_size, self._watches = keeps_batch_size, watches
        self._limits = limits  # with the option `max_atoms_per_batch`, once that has been seen
        self._cutoff: float | None = None
        self._calibration: Calibration | None = None
        self._follows_training = False  # the next loaders validate, and fit no statistics

    def hooks(self) -> list[Hook]:
        """Return the functions of metatrain that build loaders, each with its stand-in."""
        cap = "max_atoms_per_batch"
        return [
            Hook(
                f"{_LOADERS}:build_train_dataloaders", ("collate_fn_train", cap), self.for_training
            ),
            Hook(f"{_LOADERS}:build_val_dataloaders", ("collate_fn_val", cap), self.for_validation),
            Hook("metatrain.cli.eval:_eval_targets", ("model", "dataset"), self.evaluate),
            Hook("metatrain.llpr.model:LLPRUncertaintyModel._get_dataloader", (), self.for_llpr),
        ]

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
        """Return a loader for each training set, and the samplers that are told the epoch."""
        data = train_datasets, train_distributed_samplers, collate_fn_train
        self._calibration = None
        if not self._take_cap(max_atoms_per_batch):
            if self._counts_edges or self._keeps_batch_size or self._watches or self._given.cost:
                raise PlanError("These flags need a cap. Set max_atoms_per_batch, or --max-atoms.")
            return stock(*data, batch_size, None, min_atoms_per_batch, num_workers)
        self._follows_training = True
        options: dict[str, Any] = {"min_atoms": min_atoms_per_batch, "drop_last": True}
        if self._keeps_batch_size:
            options |= {"batch_size": batch_size, "drop_last": False}
        loaders = self._loaders(*data, num_workers, trains=True, **options)
        if self._watches:
            loaders[0].watch = EpochWatch(".", usage_of_flags, loaders[0].source.options)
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
        """Return a loader for each validation set. metatrain also fits its baselines through it."""
        data = val_datasets, val_distributed_samplers, collate_fn_val
        validates, self._follows_training = self._follows_training, False
        if not (max_atoms_per_batch or validates):
            return stock(*data, batch_size, None, num_workers)
        self._take_cap(max_atoms_per_batch)
        return self._loaders(*data, num_workers, trains=False, min_atoms=0, drop_last=False)

    def _take_cap(self, max_atoms_per_batch: int | None) -> bool:
        """Add metatrain's own cap to the limits, and return whether there are any."""
        max_atoms = self._given.max_atoms or max_atoms_per_batch
        self._limits = dataclasses.replace(self._given, max_atoms=max_atoms)
        return bool(self._limits)

    def _loaders(
        self, datasets: Any, ranks: Any, collate: Any, workers: int, trains: bool, **options: Any
    ) -> list[_training.Loader]:
        """Return a planned loader for each dataset. `ranks` has metatrain's sampler of each."""
        options |= {
            "max_atoms": self._limits.max_atoms,
            "shuffle": trains,
            "cost": self._limits.cost,
        }
        # metatrain's checkpoints name no algorithm, so the options of its own keep the first.
        options["algorithm"] = None if self._counts_edges or self._keeps_batch_size else 1
        if self._counts_edges:
            self._measure(datasets)
            options |= {"max_edges": self._limits.max_edges, "calibration": self._calibration}
            options["drop_last"] = False
        loading: Any = {"num_workers": workers, "collate_fn": collate}
        loading["multiprocessing_context"] = "fork" if workers else None
        loaders = []
        for dataset, place in zip(datasets, ranks, strict=True):
            size, rank = (place.num_replicas, place.rank) if place else (1, 0)
            sizes = sizes_in(dataset, self._cutoff)
            with without_filler_warnings():
                sampler = MaxAtoms(dataset, sizes, num_replicas=size, rank=rank, **options)
            loader = DataLoader(dataset, batch_sampler=sampler, **loading)
            loaders.append(_training.Loader(loader, trains))
        return loaders

    def _measure(self, datasets: Any) -> None:
        """Find the cutoff of the model that is being trained, and measure it if that is asked."""
        variables = _training.variables_of_train()
        lists = _neighbour_lists(variables["model"]) if "model" in variables else []
        if not lists:
            raise PlanError(
                "This model asks for no neighbour list, so it has no edges to count. Keep only "
                "max_atoms_per_batch."
            )
        self._cutoff = max(options.cutoff for options in lists)
        if (limit := self._limits.memory_limit) and self._calibration is None:
            dataset = max(datasets, key=len)
            sizes = sizes_in(dataset, self._cutoff)
            self._calibration = _calibrated(variables, lists, dataset, sizes, limit)

    def evaluate(self, stock: Any, model: Any, dataset: Any, *others: Any, **options: Any) -> Any:
        """Evaluate the finished model within the limits. It builds a DataLoader of its own."""
        if not self._limits:
            return stock(model, dataset, *others, **options)

        def capped(*arguments: Any, **loading: Any) -> Any:
            undo.close()
            return self._in_order(DataLoader(*arguments, **loading), model)

        with replaced(torch.utils.data, DataLoader=capped) as undo:
            return stock(model, dataset, *others, **options)

    def for_llpr(self, stock: Any, model: Any, *others: Any, **options: Any) -> Any:
        """Return the loader on which a model of uncertainties is fitted, within the limits."""
        combined = stock(model, *others, **options)
        hypers = getattr(_training.variables_of_train().get("self"), "hypers", {})
        if not self._take_cap(hypers.get("max_atoms_per_batch") or self._limits.max_atoms):
            return combined
        return type(combined)([self._in_order(each, model) for each in combined.dataloaders], False)

    def _in_order(self, stock_loader: Any, model: Any) -> Any:
        """Return a loader of the same structures in the same order, within the limits."""
        dataset = stock_loader.dataset
        if self._limits.memory_limit and self._calibration is None:  # nothing was trained
            return loader_like(stock_loader, dataset, sampler=stock_loader.sampler)
        if self._counts_edges:
            cutoff = self._cutoff or max((o.cutoff for o in _neighbour_lists(model)), default=0.0)
            sizes = sizes_in(dataset, cutoff)
        else:
            sizes = {"atoms": sizes_in(dataset, None)}
        batches = self._limits.in_order(stock_loader.sampler, sizes, self._calibration)
        return loader_like(stock_loader, dataset, batch_sampler=batches)


def _neighbour_lists(model: Any) -> Any:
    return importlib.import_module("metatrain.utils.neighbor_lists").get_requested_neighbor_lists(
        model
    )


def _calibrated(
    variables: Mapping[str, Any], lists: Any, dataset: Any, sizes: Any, limit: int
) -> Calibration:
    """Measure the model of the running trainer."""
    model, device = variables["model"], next(variables["model"].parameters()).device
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):  # dpa3 has wrapped it by now
        model = model.module
    neighbours = importlib.import_module("metatrain.utils.neighbor_lists")
    evaluate = importlib.import_module("metatrain.utils.evaluate_model").evaluate_model

    def collate(samples: list[Any]) -> list[Any]:
        return [neighbours.get_system_with_neighbor_lists(s.system, lists) for s in samples]

    def forward(systems: list[Any]) -> Iterator[Any]:
        systems = [system.to(dtype=variables["dtype"], device=device) for system in systems]
        for output in evaluate(model, systems, model.dataset_info.targets, True).values():
            for block in output.blocks():
                yield block.values
                yield from (gradient.values for _, gradient in block.gradients())

    return _limits.calibrated(model, forward, dataset, collate, sizes, limit)
