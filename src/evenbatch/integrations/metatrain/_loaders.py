"""Planned loaders for metatrain's trainers, and capped ones wherever else it runs a model."""

import dataclasses
import importlib
import logging
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...calibration import Calibration, with_limit
from ...planning import NEWEST_ALGORITHM
from ...serving import loader_like
from ...sizes import STRUCTURE_SIZES
from ...support import PlanError, own_rank
from .. import _patching
from .._drop_ins import MaxAtoms
from .._fillers import without_filler_warnings
from .._limits import Limits
from .._patching import Hook, replaced
from .._watching import EpochWatch, usage_of_flags
from . import _training
from ._architectures import (
    PADDED_COST,
    batch_cost_on,
    neighbour_lists_of,
    random_steps_in_pieces,
    size_paid_for,
    sizes_for,
)
from ._measuring import calibrated
from ._record import RunRecord
from ._samplers import MaxAtomDistributedBatchSampler, sizes_in

_LOADERS = "metatrain.utils.data.dataloaders"


@dataclasses.dataclass(frozen=True)
class Flags:
    """What the user has asked for. `install` describes each."""

    limits: Limits
    edges: bool
    keep_batch_size: bool
    watch: bool
    new_plan: bool

    @property
    def need_pairs(self) -> bool:
        """Whether they cannot be met on the atoms alone."""
        has_edges_cost = bool(self.limits.cost and "edges" in self.limits.cost.names)
        return self.edges or bool(
            self.limits.max_edges or self.limits.memory_limit or has_edges_cost
        )


def install(flags: Flags) -> None:
    """Step into metatrain, or raise `PlanError` if it lacks a function that this needs."""
    loaders = importlib.import_module(_LOADERS)
    replaced(loaders, MaxAtomDistributedBatchSampler=MaxAtomDistributedBatchSampler)
    _patching.install_hooks("metatrain", [*_Builder(flags).hooks(), *_training.HOOKS])


class _Builder:
    """Stands in for the functions that build loaders. Each gets the stock one first."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._limits = flags.limits  # with the option `max_atoms_per_batch`, once that is seen
        self._restarted: RunRecord | None = None  # of the checkpoint that the next run goes on from
        self._run: RunRecord | None = None  # of the run that is training, or has trained last
        self._model: Any = None  # likewise
        self._follows_training = False  # the next loaders validate, and fit no statistics

    def hooks(self) -> list[Hook]:
        """Return the functions of metatrain that build loaders, each with its stand-in."""
        cap = "max_atoms_per_batch"
        return [
            Hook("metatrain.utils.io:trainer_from_checkpoint", ("context",), self.load_trainer),
            Hook(
                f"{_LOADERS}:build_train_dataloaders", ("collate_fn_train", cap), self.for_training
            ),
            Hook(f"{_LOADERS}:build_val_dataloaders", ("collate_fn_val", cap), self.for_validation),
            Hook("metatrain.cli.eval:_eval_targets", ("model", "dataset"), self.evaluate),
            Hook("metatrain.llpr.model:LLPRUncertaintyModel._get_dataloader", (), self.for_llpr),
        ]

    def load_trainer(self, stock: Any, checkpoint: Any, context: str, hypers: Any) -> Any:
        """Load a trainer, and note the plan of its checkpoint if the run goes on from there."""
        if context == "restart" and not self._flags.new_plan:
            self._restarted = RunRecord.in_checkpoint(checkpoint) or self._unrecorded_run()
        return stock(checkpoint=checkpoint, context=context, hypers=hypers)

    def _unrecorded_run(self) -> RunRecord:
        """Return the choices that evenbatch 0.3 made from the flags alone. It stored none."""
        if own_rank(None) == 0:
            logging.getLogger("evenbatch").info(
                "evenbatch: this checkpoint names no plan, so it goes on with the batches of "
                "evenbatch 0.3. Add --new-plan for those that suit the model best."
            )
        flags = self._flags
        algorithm = 2 if flags.need_pairs or flags.keep_batch_size else 1
        return RunRecord("edges" if flags.need_pairs else "atoms", algorithm, is_unrecorded=True)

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
        variables, flags = _training.variables_of_train(), self._flags
        has_limits = self._take_cap(max_atoms_per_batch)
        self._model = variables.get("model")
        self._run, self._restarted = self._record_of_run(), None
        is_asked_for = flags.need_pairs or flags.keep_batch_size or flags.watch or flags.limits.cost
        if self._run.is_unrecorded and not (has_limits or is_asked_for):
            loaders, samplers = stock(*data, batch_size, None, min_atoms_per_batch, num_workers)
            _training.left_to_metatrain.update(loaders)
            return loaders, samplers

        all_sizes = [self._sizes(dataset) for dataset in train_datasets]
        self._measure_model(train_datasets, all_sizes)
        if "self" in variables:
            self._run.store_in(variables["self"])
        self._follows_training = True
        # As in metatrain, the floor holds only beside a cap.
        options: dict[str, Any] = {"min_atoms": min_atoms_per_batch if has_limits else 0}
        if flags.keep_batch_size or not has_limits:
            options["batch_size"] = batch_size
        elif self._run.is_unrecorded and self._run.size == "atoms":
            options["drop_last"] = True
        loaders = self._loaders(*data, all_sizes, num_workers, trains=True, **options)
        if flags.watch:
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
        if not (validates or max_atoms_per_batch):
            return stock(*data, batch_size, None, num_workers)
        options = {} if self._take_cap(max_atoms_per_batch) else {"batch_size": batch_size}
        if validates:
            all_sizes = [self._sizes(dataset) for dataset in val_datasets]
        else:  # a baseline has no neighbours
            all_sizes = [sizes_in(dataset, None) for dataset in val_datasets]
        return self._loaders(*data, all_sizes, num_workers, trains=False, **options)

    def _take_cap(self, max_atoms_per_batch: int | None) -> bool:
        """Add metatrain's own cap to the limits, and return whether there are any."""
        given = self._flags.limits
        self._limits = dataclasses.replace(given, max_atoms=given.max_atoms or max_atoms_per_batch)
        return bool(self._limits)

    def _record_of_run(self) -> RunRecord:
        """Return the restarted run's choices if they can meet the flags, and else make new ones."""
        flags, cost = self._flags, self._flags.limits.cost
        size = size_paid_for(self._model)
        if cost:  # it is a formula in the sizes that were watched
            size = next((name for name in ("neighbors", "edges") if name in cost.names), "atoms")
        if size == "atoms" and flags.need_pairs:
            if self._model is None or not neighbour_lists_of(self._model):
                raise PlanError(
                    "This model asks for no neighbour list, so it has no edges to count. Keep only "
                    "max_atoms_per_batch."
                )
            size = "edges"
        if (before := self._restarted) is not None:
            lacks_size = (before.size == "atoms" and flags.need_pairs) or (
                cost and before.size != size
            )
            if not lacks_size:
                return before
        device = (
            torch.device("cpu") if self._model is None else next(self._model.parameters()).device
        )
        return RunRecord(size, NEWEST_ALGORITHM, batch_cost_on(device))

    def _sizes(self, dataset: Any, together: bool = True) -> Any:
        """Return each structure's atoms, or a dict of those and the size that the run pays for."""
        assert self._run is not None
        if self._run.size == "atoms":
            return sizes_in(dataset, None)
        return sizes_for(self._model, dataset, ("atoms", self._run.size), together)

    def _measure_model(self, datasets: Any, all_sizes: list[Any]) -> None:
        """Under a memory limit, give the run its calibration: the stored one, or a new one."""
        assert self._run is not None
        if not (limit := self._limits.memory_limit):
            return
        if self._run.calibration:
            found = with_limit(self._run.calibration, limit)
        else:
            dataset, sizes = max(
                zip(datasets, all_sizes, strict=True), key=lambda pair: len(pair[0])
            )
            targets = getattr(self._model, "module", self._model).dataset_info.targets
            found = calibrated(self._model, targets, dataset, sizes, limit, trains=True)
        self._run = dataclasses.replace(self._run, calibration=found)

    @property
    def _calibration(self) -> Calibration | None:
        """The run's calibration, if a memory limit is in force."""
        return self._run.calibration if self._run and self._limits.memory_limit else None

    def _loaders(
        self,
        datasets: Any,
        ranks: Any,
        collate: Any,
        all_sizes: list[Any],
        workers: int,
        trains: bool,
        **options: Any,
    ) -> list[_training.Loader]:
        """Return a planned loader for each dataset. `ranks` has metatrain's sampler of each."""
        run, limits = self._run, self._limits
        options = {"min_atoms": 0, "drop_last": False, "shuffle": trains} | options
        options |= {"max_atoms": limits.max_atoms, "algorithm": run.algorithm if run else None}
        # metatrain's own cap skips larger structures. A limit of ours never does.
        is_own_cap = not self._flags.limits.max_atoms or bool(run and run.is_unrecorded)
        options["skips_above_max_atoms"] = is_own_cap
        loading: Any = {"num_workers": workers, "collate_fn": collate}
        loading["multiprocessing_context"] = "fork" if workers else None
        loaders = []
        for number, (dataset, place, sizes) in enumerate(
            zip(datasets, ranks, all_sizes, strict=True)
        ):
            own = options | self._options_for(sizes, trains, "batch_size" in options)
            own["num_replicas"], own["rank"] = (place.num_replicas, place.rank) if place else (1, 0)
            own["name"] = f"{'training' if trains else 'validation'} set {number}"
            with without_filler_warnings():
                sampler = MaxAtoms(dataset, sizes, **own)
            loader = DataLoader(dataset, batch_sampler=sampler, **loading)
            loaders.append(_training.Loader(loader, trains))
        return loaders

    def _options_for(self, sizes: Any, trains: bool, has_count: bool) -> dict[str, Any]:
        """Return the options that depend on which sizes a dataset's plan has."""
        limits = self._limits
        if not isinstance(sizes, dict):
            return {"cost": limits.cost if trains else None}
        options: dict[str, Any] = {"max_edges": limits.max_edges, "cost": limits.cost}
        options["calibration"] = self._calibration
        if "neighbors" not in sizes:
            return options
        options["cost"] = limits.cost or PADDED_COST
        if trains and (has_count or limits.max_atoms):
            assert self._run is not None
            options |= random_steps_in_pieces(sizes, self._run.batch_cost)
            if not limits:  # only steps under a cap are cut, so this is one that holds any
                options["max_atoms"] = int(sizes["atoms"].sum())
        return options

    def evaluate(
        self, stock: Any, model: Any, dataset: Any, options: Any, *others: Any, **settings: Any
    ) -> Any:
        """Evaluate the finished model within the limits. It builds a DataLoader of its own."""
        if not self._limits:
            return stock(model, dataset, options, *others, **settings)

        def capped(*arguments: Any, **loading: Any) -> Any:
            undo.close()
            return self._in_order(DataLoader(*arguments, **loading), model, options)

        with replaced(torch.utils.data, DataLoader=capped) as undo:
            return stock(model, dataset, options, *others, **settings)

    def for_llpr(self, stock: Any, model: Any, *others: Any, **options: Any) -> Any:
        """Return the loader on which a model of uncertainties is fitted, within the limits."""
        combined = stock(model, *others, **options)
        hypers = getattr(_training.variables_of_train().get("self"), "hypers", {})
        if not self._take_cap(hypers.get("max_atoms_per_batch") or self._limits.max_atoms):
            return combined
        targets = model.dataset_info.targets
        loaders = [self._in_order(each, model, targets) for each in combined.dataloaders]
        return type(combined)(loaders, False)

    def _in_order(self, stock_loader: Any, model: Any, targets: Any) -> Any:
        """Return a loader of the same structures in the same order, within the limits."""
        dataset, limits, calibration = stock_loader.dataset, self._limits, self._calibration
        if not (limits.max_edges or limits.memory_limit) or not neighbour_lists_of(model):
            sizes, limits = {"atoms": sizes_in(dataset, None)}, Limits(limits.max_atoms)
        elif self._run is not None and (calibration or not limits.memory_limit):
            sizes = self._sizes(dataset, together=False)
        elif limits.memory_limit:  # nothing was trained, so nothing has been measured
            sizes = sizes_for(model, dataset, STRUCTURE_SIZES, together=False)
            calibration = calibrated(model, targets, dataset, sizes, limits.memory_limit, False)
        else:
            sizes = sizes_for(model, dataset, ("atoms", "edges"), together=False)
        if not limits:
            return stock_loader
        batches = limits.in_order(stock_loader.sampler, sizes, calibration)
        return loader_like(stock_loader, dataset, batch_sampler=batches)
