"""Planned loaders for metatrain's trainers, and capped ones wherever else it runs a model.

A trainer calls `build_train_dataloaders` and then `build_val_dataloaders`, which `_Builder` stands
in for. `_training` then serves their batches. A sample is one structure, such as a molecule.

A run is "unrecorded" if its checkpoint has no `RunRecord`, as under evenbatch 0.3. It goes on with
the batches of that release.

Other words used here:
- `stock` is the library's own function, which a stand-in gets as its first argument.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A cap is the most, and a floor the least, that a batch may hold of a size such as atoms.
- The size "neighbors" is the most neighbours that any one atom of a structure has.
- A cost is a formula for a sample's time. The ranks get batches of like cost.
- `Limits` is true if it caps atoms, edges or memory. It also holds the cost, which does not count.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
- An algorithm is a numbered version of the planner. A stored run goes on with its own.
- A baseline is a simple model, such as an energy for each element, that is fitted before training.
"""

import dataclasses
import importlib
import logging
from typing import Any, NamedTuple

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
from .._patching import Hook, Stock, replaced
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
    def need_edges(self) -> bool:
        """Whether the flags need each structure's edges or neighbours, and not only its atoms."""
        limits = self.limits
        cost_has_edges = bool(limits.cost and "edges" in limits.cost.names)
        return bool(self.edges or limits.max_edges or limits.memory_limit or cost_has_edges)


class _Data(NamedTuple):
    """The first three arguments of metatrain's functions that build loaders.

    Attributes:
        distributed_samplers: metatrain's own for each dataset, or None for each on a single rank.
    """

    datasets: list[Any]
    distributed_samplers: list[Any]
    collate: Any


def install(flags: Flags) -> None:
    """Wrap metatrain's functions, or raise `PlanError` if it lacks one that this needs."""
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
        self._model: Any = None  # of that same run
        # `build_val_dataloaders` builds validation loaders right after `build_train_dataloaders`.
        # At any other time it builds those on which a baseline is fitted.
        self._validation_is_next = False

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

    def load_trainer(self, stock: Stock, checkpoint: Any, context: str, hypers: Any) -> Any:
        """Load a trainer, and note the plan of its checkpoint if the run goes on from there."""
        if context == "restart" and not self._flags.new_plan:
            self._restarted = RunRecord.in_checkpoint(checkpoint) or self._unrecorded_run()
        return stock(checkpoint=checkpoint, context=context, hypers=hypers)

    def _unrecorded_run(self) -> RunRecord:
        """Return the choices that evenbatch 0.3 made from the flags alone. It stored none."""
        if own_rank() == 0:
            logging.getLogger("evenbatch").info(
                "evenbatch: this checkpoint names no plan, so it goes on with the batches of "
                "evenbatch 0.3. Add --new-plan for those that suit the model best."
            )
        flags = self._flags
        # That release kept the first algorithm where only metatrain's own options were used.
        algorithm = 2 if flags.need_edges or flags.keep_batch_size else 1
        return RunRecord("edges" if flags.need_edges else "atoms", algorithm, is_unrecorded=True)

    def for_training(
        self,
        stock: Stock,
        train_datasets: Any,
        train_distributed_samplers: Any,
        collate_fn_train: Any,
        batch_size: int,
        max_atoms_per_batch: int | None,
        min_atoms_per_batch: int,
        num_workers: int,
    ) -> Any:
        """Stand in for `build_train_dataloaders`, which begins a run.

        This settles what the run is planned on, measures the model under a memory limit, and has
        the trainer keep both in its checkpoints.

        Returns:
            A loader for each training set, and the samplers whose `set_epoch` the trainer calls.
        """
        data = _Data(train_datasets, train_distributed_samplers, collate_fn_train)
        flags = self._flags
        variables = _training.variables_of_train()
        self._take_cap(max_atoms_per_batch)
        has_limits = bool(self._limits)  # a cost alone is no limit
        self._model = variables.get("model")
        self._run = self._record_of_run()
        self._restarted = None
        needs_plan = flags.need_edges or flags.keep_batch_size or flags.watch or flags.limits.cost
        if self._run.is_unrecorded and not (has_limits or needs_plan):
            # Such a run began on metatrain's own batches, and so goes on with them.
            # The None is its `max_atoms_per_batch`.
            loaders, samplers = stock(*data, batch_size, None, min_atoms_per_batch, num_workers)
            _training.left_to_metatrain.update(loaders)
            return loaders, samplers

        all_sizes = [self._sizes(dataset) for dataset in train_datasets]
        self._measure_model(train_datasets, all_sizes)
        if "self" in variables:  # a trainer is running, and these are the locals of its `train`
            self._run.store_in(variables["self"])
        self._validation_is_next = True
        # As in metatrain, the floor holds only beside a cap.
        options: dict[str, Any] = {"min_atoms": min_atoms_per_batch if has_limits else 0}
        if flags.keep_batch_size or not has_limits:  # without a limit, only a count ends a batch
            options["batch_size"] = batch_size
        elif self._run.is_unrecorded and self._run.size == "atoms":
            options["drop_last"] = True  # evenbatch 0.3 did so, unless it counted edges
        loaders = self._loaders(data, all_sizes, num_workers, trains=True, **options)
        if flags.watch:
            loaders[0].epoch_watch = EpochWatch(".", usage_of_flags, loaders[0].source.options)
        return loaders, [loader.batch_sampler for loader in loaders]

    def for_validation(
        self,
        stock: Stock,
        val_datasets: Any,
        val_distributed_samplers: Any,
        collate_fn_val: Any,
        batch_size: int,
        max_atoms_per_batch: int | None,
        num_workers: int,
    ) -> Any:
        """Stand in for `build_val_dataloaders`, and return a loader for each dataset.

        metatrain calls it for the validation sets, and also for the sets that baselines are fitted
        on. Without a cap, the latter keep its own loaders.
        """
        data = _Data(val_datasets, val_distributed_samplers, collate_fn_val)
        is_validation = self._validation_is_next
        self._validation_is_next = False
        is_uncapped_baseline = not (is_validation or max_atoms_per_batch)
        if is_uncapped_baseline:
            return stock(*data, batch_size, None, num_workers)  # None: no `max_atoms_per_batch`
        self._take_cap(max_atoms_per_batch)
        # Batches are as full as the limits allow. Without any, they keep metatrain's count.
        options = {} if self._limits else {"batch_size": batch_size}
        if is_validation:
            all_sizes = [self._sizes(dataset) for dataset in val_datasets]
        else:  # a baseline uses no neighbours, so only its atoms count
            all_sizes = [sizes_in(dataset, cutoff=None) for dataset in val_datasets]
        return self._loaders(data, all_sizes, num_workers, trains=False, **options)

    def _take_cap(self, max_atoms_per_batch: int | None) -> None:
        """Set the limits in force: the flags', with metatrain's cap unless they cap the atoms."""
        of_flags = self._flags.limits
        max_atoms = of_flags.max_atoms or max_atoms_per_batch
        self._limits = dataclasses.replace(of_flags, max_atoms=max_atoms)

    def _record_of_run(self) -> RunRecord:
        """Return the restarted run's choices if they can meet the flags, and else make new ones."""
        size = self._size_to_plan_on()
        restarted = self._restarted
        if restarted is not None:
            # Keeping the stored choices keeps the run's batches. Only these two rule that out.
            lacks_edges = restarted.size == "atoms" and self._flags.need_edges
            cost_needs_other_size = self._flags.limits.cost and restarted.size != size
            if not (lacks_edges or cost_needs_other_size):
                return restarted
        device = torch.device("cpu")
        if self._model is not None:
            device = next(self._model.parameters()).device
        return RunRecord(size, NEWEST_ALGORITHM, batch_cost_on(device))

    def _size_to_plan_on(self) -> str:
        """Return what a new run would balance its ranks on: "atoms", "edges" or "neighbors"."""
        size = size_paid_for(self._model)
        cost = self._flags.limits.cost
        if cost:  # it is a formula in the sizes that were watched
            size = next((name for name in ("neighbors", "edges") if name in cost.names), "atoms")
        if size == "atoms" and self._flags.need_edges:  # atoms would do, but a flag asks for edges
            if self._model is None or not neighbour_lists_of(self._model):
                raise PlanError(
                    "This model asks for no neighbour list, so it has no edges to count. Keep only "
                    "max_atoms_per_batch."
                )
            return "edges"
        return size

    def _sizes(self, dataset: Any, together: bool = True) -> Any:
        """Return each structure's atoms, or a dict of those and the size that the run plans on.

        Args:
            together: all ranks make this call, so each can count a part.
        """
        assert self._run is not None
        if self._run.size == "atoms":
            return sizes_in(dataset, cutoff=None)
        return sizes_for(self._model, dataset, ("atoms", self._run.size), together)

    def _measure_model(self, datasets: Any, all_sizes: list[Any]) -> None:
        """Under a memory limit, give the run its calibration: the stored one, or a new one."""
        assert self._run is not None
        limit = self._limits.memory_limit
        if not limit:
            return
        if self._run.calibration:  # a restart: measuring again would give slightly other batches
            calibration = with_limit(self._run.calibration, limit)
        else:
            largest = max(range(len(datasets)), key=lambda number: len(datasets[number]))
            outside_ddp = getattr(self._model, "module", self._model)
            targets = outside_ddp.dataset_info.targets
            calibration = calibrated(
                self._model, targets, datasets[largest], all_sizes[largest], limit, trains=True
            )
        self._run = dataclasses.replace(self._run, calibration=calibration)

    @property
    def _calibration(self) -> Calibration | None:
        """The run's calibration, if a memory limit is in force."""
        return self._run.calibration if self._run and self._limits.memory_limit else None

    def _loaders(
        self, data: _Data, all_sizes: list[Any], workers: int, trains: bool, **options: Any
    ) -> list[_training.Loader]:
        """Return a planned loader for each dataset. `options` are those of `MaxAtoms`."""
        run = self._run
        # Under metatrain's own cap a larger structure is skipped, and under ours it runs alone.
        # A run that began under evenbatch 0.3 skips it under either.
        skips_larger = not self._flags.limits.max_atoms or bool(run and run.is_unrecorded)
        common_options = {
            "min_atoms": 0,
            "drop_last": False,
            "shuffle": trains,
            "max_atoms": self._limits.max_atoms,
            "algorithm": run.algorithm if run else None,
            "skips_above_max_atoms": skips_larger,
            **options,
        }
        purpose = "training" if trains else "validation"
        loaders = []
        sets = zip(data.datasets, data.distributed_samplers, all_sizes, strict=True)
        for number, (dataset, stock_sampler, sizes) in enumerate(sets):
            set_options = common_options | self._options_for(sizes, trains, "batch_size" in options)
            if stock_sampler:  # metatrain makes one only for a distributed run
                set_options.update(num_replicas=stock_sampler.num_replicas, rank=stock_sampler.rank)
            else:
                set_options.update(num_replicas=1, rank=0)
            with without_filler_warnings():
                sampler = MaxAtoms(dataset, sizes, name=f"{purpose} set {number}", **set_options)
            loader = DataLoader(
                dataset,
                batch_sampler=sampler,
                num_workers=workers,
                collate_fn=data.collate,
                multiprocessing_context="fork" if workers else None,
            )
            loaders.append(_training.Loader(loader, trains))
        return loaders

    def _options_for(self, sizes: Any, trains: bool, has_batch_size: bool) -> dict[str, Any]:
        """Return those options of `MaxAtoms` that depend on which sizes were counted.

        There are three cases: atoms alone, atoms and edges, or atoms and neighbours for a model
        that pads those.

        Args:
            sizes: of one dataset. An array of the atoms, or a dict of those and one more size.
            trains: it is a training set, and not one for validation or for a baseline.
            has_batch_size: each step has a fixed number of structures.
        """
        limits = self._limits
        if not isinstance(sizes, dict):  # it has only the atoms
            # A baseline's sets have only atoms in any run, so they may lack a size that the cost
            # needs. `trains` does not tell them from validation sets, which thus lose it too.
            return {"cost": limits.cost if trains else None}
        # These are the run's own sizes, which were chosen to suit the cost. So validation keeps it.
        options: dict[str, Any] = {"max_edges": limits.max_edges, "cost": limits.cost}
        options["calibration"] = self._calibration
        if "neighbors" not in sizes:
            return options
        options["cost"] = limits.cost or PADDED_COST
        # A random step ends at a count of structures or of atoms; other limits can only cut it.
        # Validation makes no updates, so it needs no random steps and is sorted as a whole.
        step_has_size = has_batch_size or limits.max_atoms
        if trains and step_has_size:
            assert self._run is not None
            options |= random_steps_in_pieces(sizes, self._run.batch_cost)
            has_cap = bool(limits)  # on atoms, edges or memory. A cost is no cap.
            if not has_cap:
                # The planner cuts only steps under a cap, so give it one that no step can reach.
                options["max_atoms"] = int(sizes["atoms"].sum())
        return options

    def evaluate(
        self, stock: Stock, model: Any, dataset: Any, options: Any, *others: Any, **settings: Any
    ) -> Any:
        """Stand in for metatrain's `_eval_targets`, so that its batches keep within the limits.

        That function builds a DataLoader of its own, so torch's class is replaced for that call.
        Its `options` are the targets to predict.
        """
        if not self._limits:
            return stock(model, dataset, options, *others, **settings)

        def capped(*arguments: Any, **loading: Any) -> Any:
            undo.close()  # any later DataLoader is an ordinary one
            return self._in_order(DataLoader(*arguments, **loading), model, options)

        with replaced(torch.utils.data, DataLoader=capped) as undo:
            return stock(model, dataset, options, *others, **settings)

    def for_llpr(self, stock: Stock, model: Any, *others: Any, **options: Any) -> Any:
        """Return the loader that an LLPR uncertainty model is fitted on, within the limits."""
        combined = stock(model, *others, **options)
        trainer = _training.variables_of_train().get("self")
        hypers = getattr(trainer, "hypers", {})
        self._take_cap(hypers.get("max_atoms_per_batch") or self._limits.max_atoms)
        if not self._limits:
            return combined
        targets = model.dataset_info.targets
        loaders = [self._in_order(each, model, targets) for each in combined.dataloaders]
        return type(combined)(loaders, shuffle=False)

    def _in_order(self, stock_loader: Any, model: Any, targets: Any) -> Any:
        """Return a loader of the same structures in the same order, within the limits.

        If none of the limits applies to this model, that is `stock_loader` itself.

        Args:
            targets: what the model is to predict, should its memory have to be measured.
        """
        dataset = stock_loader.dataset
        limits = self._limits
        calibration = self._calibration
        limits_need_edges = limits.max_edges or limits.memory_limit
        needs_no_measuring = calibration or not limits.memory_limit
        if not limits_need_edges or not neighbour_lists_of(model):
            # Only atoms are capped, or the model has no edges.
            sizes = {"atoms": sizes_in(dataset, cutoff=None)}
            limits = Limits(limits.max_atoms)
        elif self._run is not None and needs_no_measuring:
            # The run that has trained here has chosen the sizes, and measured what is needed.
            sizes = self._sizes(dataset, together=False)
        elif limits.memory_limit:
            # Nothing was trained, so nothing has been measured.
            sizes = sizes_for(model, dataset, STRUCTURE_SIZES, together=False)
            calibration = calibrated(
                model, targets, dataset, sizes, limits.memory_limit, trains=False
            )
        else:  # nothing was trained, and edges are capped
            sizes = sizes_for(model, dataset, ("atoms", "edges"), together=False)
        if not limits:  # only edges or memory were limited, and this model has no edges
            return stock_loader
        batches = limits.in_order(stock_loader.sampler, sizes, calibration)
        return loader_like(stock_loader, dataset, batch_sampler=batches)
