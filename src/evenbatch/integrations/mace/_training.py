"""MACE's own training, with planned batches.

MACE has no option for a sampler. This replaces its loop over an epoch and the loaders of all that
runs the model, and leaves the rest to `mace_run_train`.
"""

import argparse
import contextlib
import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...calibration import Calibration, with_limit
from ...loader import BatchInfo, WeightedLoader
from ...planning import view_of
from ...sampler import DistributedBatchSampler
from ...serving import loader_like
from ...sizes import NoSizes, graph_sizes, sizes_of
from ...support import PlanError, gathered, own_rank, world_size
from ...watching import batches_in
from .. import _limits
from .._fillers import weighted_loss
from .._patching import Hook, install_hooks, nothing, replaced, unweighted, wrapped
from .._potentials import BareLoader, as_one_update, planned_weight
from .._watching import EpochWatch, atoms_and_edges_in, usage_of_flags

_BY_ATOM = ("forces", "magforces")  # every other output in a loss has an entry for each structure
_TRAINING = "mace.tools.train"
_EPOCH = f"{_TRAINING}:train_one_epoch"
_LOADER = "mace.tools.torch_geometric.dataloader:DataLoader.__init__"
# How MACE's log lines about its own batches begin.
_OF_STOCK_BATCHES = ("Batch size", "Validation batch size", "Number of gradient updates")
_OF_EPOCH = ("model", "loss_fn", "data_loader", "epoch", "logger", "distributed_model")


def train(arguments: list[str]) -> None:
    """Run `mace_run_train` with evenbatch's flags among its own."""
    parser = argparse.ArgumentParser(
        "python -m evenbatch.integrations.mace",
        description="Train with MACE on full, even batches. Other arguments are mace_run_train's.",
        epilog="To label structures, begin the arguments with eval.",
        allow_abbrev=False,
    )
    _limits.add_flags(parser)
    parser.parse_known_args(arguments)  # for --help, and to name a bad value before MACE loads
    batching = _Batching()
    install_hooks("mace-torch", batching.hooks())
    tools = importlib.import_module("mace.tools")
    # MACE's own parser reads our flags too, so that they may stand in its YAML file.
    with wrapped(tools, "build_default_arg_parser", _with_our_flags):
        flags = tools.build_default_arg_parser().parse_args(arguments)
        batching.limits = _limits.limits_from(parser, flags)
        batching.keeps_batch_size, batching.is_restart = flags.keep_batch_size, flags.restart_latest
        if flags.watch:
            folder = flags.results_dir or Path(flags.work_dir, "results")
            batching.watch = EpochWatch(folder, usage_of_flags)
        only_watches = flags.watch and not (flags.keep_batch_size or flags.cost)
        if batching.limits:
            logging.getLogger().addFilter(_is_not_of_stock_batches)
        elif only_watches:
            # MACE keeps its own batches, so this one hook takes the place of all those above.
            install_hooks("mace-torch", [Hook(_EPOCH, _OF_EPOCH, batching.watch_one_epoch)])
        else:
            parser.error("give --max-atoms, --max-edges or --memory-limit; or only --watch")
        sys.argv[1:] = arguments  # MACE reads them from there more than once
        with register_optimizer_step_pre_hook(batching.refuse_unweighted):
            importlib.import_module("mace.cli.run_train").main()


def _is_not_of_stock_batches(record: logging.LogRecord) -> bool:
    """Return whether to log a line. Our samplers log the steps that are really taken."""
    return not str(record.msg).startswith(_OF_STOCK_BATCHES)


def _keeping_a_small_set(
    stock: Any, loader: Any, dataset: Any, *others: Any, **options: Any
) -> None:
    """Build one of MACE's loaders, which would drop all of a set below `--batch_size`."""
    if options.get("drop_last") and len(dataset) < options.get("batch_size", 1):
        options["drop_last"] = False
    stock(loader, dataset, *others, **options)


def _with_our_flags(build_parser: Any) -> Any:
    parser = build_parser()
    _limits.add_flags(parser)
    return parser


class _Batching:
    """Stands in for those functions of MACE that take batches. Each gets the stock one first."""

    def __init__(self) -> None:
        self.limits, self.keeps_batch_size = _limits.Limits(), False
        self.is_restart = False
        self.watch: EpochWatch | None = None
        self._has_weighted = False  # whether MACE has ever called a loss of ours
        self._calibration: Calibration | None = None
        self._names: dict[Any, str] = {}  # of the datasets behind MACE's loaders
        self._loaders: dict[tuple[Any, bool], BareLoader] = {}

    def hooks(self) -> list[Hook]:
        """Return the functions of MACE that we need, each with what runs in its place."""
        return [
            Hook(f"{_TRAINING}:train", ("train_loader", "checkpoint_handler", "rank"), self.train),
            Hook(_EPOCH, _OF_EPOCH, self.train_one_epoch),
            Hook(_LOADER, ("dataset", "batch_size"), _keeping_a_small_set),
            Hook(f"{_TRAINING}:take_step", ("model", "loss_fn", "batch", "optimizer", "ema")),
            Hook(f"{_TRAINING}:evaluate", ("loss_fn", "data_loader"), self.evaluate),
            Hook("mace.cli.visualise_train:model_inference", ("all_data_loaders",), self.infer),
            Hook(
                "mace.tools.multihead_tools:generate_pseudolabels_for_configs",
                ("configs", "batch_size"),
                self.label,
            ),
        ]

    def train(self, stock: Any, **arguments: Any) -> None:
        """Run MACE's loop over the epochs, after measuring the model if there is a memory limit."""
        if self.limits.memory_limit:
            limit = self.limits.memory_limit
            self._calibration = _calibration_of_run(arguments, limit, self.is_restart)
        self._names = {
            loader: f"the validation set {head!r}"
            for head, loader in arguments["valid_loaders"].items()
        }
        self._names[arguments["train_loader"]] = "the training set"
        with contextlib.ExitStack() as stack:
            if rank := own_rank(None):
                # Only rank 0 counts MACE's patience, and so jumps to the second stage's epoch
                # alone. All ranks have the same figures, so all count here, but only rank 0 writes.
                arguments |= {"rank": 0, "log_wandb": False}
                stack.enter_context(replaced(arguments["logger"], log=nothing))
                stack.enter_context(replaced(arguments["checkpoint_handler"], save=nothing))
                if plotter := arguments.get("plotter"):
                    stack.enter_context(
                        wrapped(plotter, "plot", lambda plot, *a: plot(*a[:2], rank))
                    )
            stock(**arguments)

    def train_one_epoch(self, _: Any, *, data_loader: Any, epoch: int, **arguments: Any) -> None:
        """Run MACE's `take_step` on each planned batch, with its loss weighted."""
        optimiser, ema = arguments["optimizer"], arguments["ema"]
        if isinstance(optimiser, torch.optim.LBFGS):
            raise PlanError("--lbfgs takes one step on all data. Run it with mace_run_train.")
        loader = self._loader(data_loader, trains=True)
        loader.source.set_epoch(epoch)
        loader.source.compare_ranks()

        take_step = importlib.import_module(_TRAINING).take_step
        wanted = inspect.signature(take_step).parameters
        model = arguments["distributed_model"] or arguments["model"]
        shared = {name: arguments[name] for name in arguments if name in wanted} | {"model": model}
        paused = [] if ema is None else [(ema, {"update": nothing})]
        if self.watch:
            self.watch.options = loader.source.options
            loader.around = functools.partial(self.watch.epoch, model)
        for step in loader:
            loss = seconds = 0.0
            for batch, info in as_one_update(step, model, optimiser, *paused):
                loss_fn = functools.partial(self._weighted_loss, arguments["loss_fn"], info)
                _, metrics = take_step(**shared | {"batch": batch, "loss_fn": loss_fn})
                loss += float(metrics["loss"])
                seconds += metrics["time"]
            if own_rank(None) == 0:
                arguments["logger"].log(
                    {"loss": loss, "time": seconds, "mode": "opt", "epoch": epoch}
                )

    def _weighted_loss(
        self, loss_fn: Any, info: BatchInfo, pred: Mapping[str, Any], ref: Any
    ) -> Any:
        self._has_weighted = True
        return _weighted(loss_fn, info)(pred, ref)

    def refuse_unweighted(self, *_: Any) -> None:
        """Raise `PlanError` before an optimiser's step, if no loss has had its weights."""
        if self.limits and not self._has_weighted:
            cause = "MACE updates the model without our train_one_epoch, or without its loss"
            raise unweighted("mace-torch", cause, "Run it with mace_run_train.")

    def watch_one_epoch(self, stock: Any, *, data_loader: Any, **arguments: Any) -> None:
        """Run MACE's own epoch on its own batches, and watch it."""
        assert self.watch is not None
        if isinstance(arguments["optimizer"], torch.optim.LBFGS):
            raise PlanError("--lbfgs takes one step on all data, so no rank waits. Remove --watch.")
        model = arguments["distributed_model"] or arguments["model"]
        describe = functools.partial(batches_in, sizes=_sizes_in_batch)
        stock(data_loader=self.watch.epoch(model, data_loader, describe), **arguments)

    def evaluate(
        self, stock: Any, model: Any, loss_fn: Any, data_loader: Any, *others: Any, **options: Any
    ) -> Any:
        """Return MACE's figures, with the loss that the whole set would have as one batch."""
        loader = self._loader(data_loader, trains=False)
        samples = view_of(loader.batch_sampler.plan).samples
        mean_atoms = int(samples.sizes[samples.names.index("atoms")] @ samples.counts) / len(
            samples
        )

        def summed(pred: Mapping[str, Any], ref: Any) -> Any:
            """Return the batch's part of the loss. MACE adds those up, and divides by the count."""
            by_structure, by_atom = _terms_of(loss_fn, pred, ref)
            return by_structure * ref.num_graphs + by_atom * len(ref.positions) / mean_atoms

        return stock(model, summed, loader, *others, **options)

    def infer(self, stock: Any, all_data_loaders: Any, *others: Any, **options: Any) -> Any:
        """Run the model for MACE's plots, on planned batches."""
        self._names = {
            loader: repr(name) for name, loader in all_data_loaders.items()
        } | self._names
        loaders = {name: self._loader(loader, False) for name, loader in all_data_loaders.items()}
        return stock(loaders, *others, **options)

    def label(self, stock: Any, *arguments: Any, **options: Any) -> Any:
        """Let a foundation model label the replayed structures, within the limits."""
        call = inspect.signature(stock).bind(*arguments, **options).arguments
        # Their edges and their bytes are not known yet, so only a single one is sure to fit.
        count = 1
        if self.limits.max_atoms and not (self.limits.max_edges or self.limits.memory_limit):
            largest = max((len(config.atomic_numbers) for config in call["configs"]), default=1)
            count = max(min(self.limits.max_atoms // largest, call["batch_size"]), 1)
        return stock(**call | {"batch_size": count})

    def _loader(self, stock_loader: Any, trains: bool) -> BareLoader:
        """Return our loader in place of one of MACE's. For training, it yields whole steps."""
        if (stock_loader, trains) not in self._loaders:
            sampler = self._sampler(stock_loader, trains)
            loader = loader_like(stock_loader, stock_loader.dataset, batch_sampler=sampler)
            weighted = WeightedLoader(loader, "step" if self.keeps_batch_size else "epoch")
            self._loaders[stock_loader, trains] = BareLoader(weighted, whole_steps=trains)
            if not trains:  # MACE lists shards in an order that may differ by node
                self._loaders[stock_loader, trains].source.compare_ranks()
        return self._loaders[stock_loader, trains]

    def _sampler(self, stock_loader: Any, trains: bool) -> DistributedBatchSampler:
        """Plan the batches of one of MACE's loaders, with its seed and its batch size."""
        sizes = _sizes_of(stock_loader.dataset)
        options: dict[str, Any] = {"num_replicas": world_size(None), "rank": own_rank(None)}
        name = self._names.get(stock_loader, "a set that is evaluated")
        if not trains:
            return self.limits.sampler_without_fillers(sizes, self._calibration, name, **options)
        options["seed"] = stock_loader.generator.initial_seed() if stock_loader.generator else 0
        if self.keeps_batch_size:
            options["global_batch_size"] = stock_loader.batch_size * world_size(None)
        return self.limits.sampler(sizes, self._calibration, name, **options)


def _calibration_of_run(
    arguments: Mapping[str, Any], memory_limit: int, is_restart: bool
) -> Calibration:
    """Measure the model, unless the checkpoints that the run goes on from have the result.

    Args:
        arguments: those of MACE's `train`.
    """
    checkpoints = arguments["checkpoint_handler"].io
    path = Path(checkpoints.directory, f"{checkpoints.tag}_evenbatch-calibration.json")
    # Measuring takes all ranks, and they may not see the same folder.
    stored = Calibration.load(path) if own_rank(None) == 0 and path.is_file() else None
    stored = gathered(stored, None)[0]
    if stored and is_restart:
        return with_limit(stored, memory_limit)
    model, loader, wanted = (arguments[name] for name in ("model", "train_loader", "output_args"))
    options = {"compute_virials": wanted["virials"], "compute_stress": wanted["stress"]}

    def forward(batch: Any) -> list[Any]:
        inputs = batch.to(arguments["device"]).to_dict()
        outputs = model(inputs, training=True, compute_force=wanted["forces"], **options)
        return [outputs[name] for name in inputs if outputs.get(name) is not None]

    sizes = _sizes_of(loader.dataset)
    found = _limits.calibrated(
        model, forward, loader.dataset, loader.collate_fn, sizes, memory_limit
    )
    if own_rank(None) == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        found.save(path)
    return found


def _terms_of(loss_fn: Any, pred: Mapping[str, Any], ref: Any) -> tuple[Any, Any]:
    """Return the part of a loss that is a mean over structures, and the part over atoms."""
    # MACE's losses return only their sum. Given exact forces, the terms by atom are 0.
    exact = {name: ref[name] for name in _BY_ATOM if pred.get(name) is not None}
    by_structure = loss_fn(pred={**pred, **exact}, ref=ref, ddp=False)
    return by_structure, loss_fn(pred=pred, ref=ref, ddp=False) - by_structure


def _weighted(loss_fn: Any, info: BatchInfo) -> Any:
    """Return MACE's loss function with each term weighted, whichever loss it is."""

    def weighted(pred: Mapping[str, Any], ref: Any) -> Any:
        by_structure, by_atom = _terms_of(loss_fn, pred, ref)
        if info.filler:
            return weighted_loss(by_structure + by_atom, 0)
        structures, atoms = planned_weight(info, "samples"), planned_weight(info, "atoms")
        return by_structure * structures + by_atom * atoms

    return weighted


def _sizes_of(dataset: Any) -> Any:
    """Return each structure's atoms and edges. A dataset that does not know both is scanned."""
    with contextlib.suppress(NoSizes):
        if isinstance(sizes := sizes_of(dataset), dict):
            return sizes
    return sizes_of(dataset, graph_sizes)


def _sizes_in_batch(batch: Any) -> dict[str, Any]:
    return atoms_and_edges_in(batch.batch, batch.edge_index[0], len(batch.ptr) - 1)
