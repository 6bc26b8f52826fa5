"""MACE's own training, with planned batches.

MACE has no option for a sampler. This replaces its loop over an epoch and the loaders of all that
runs the model, and leaves the rest to `mace_run_train`. `train` reads the flags and installs the
hooks, which are the methods of `_Batching`.

A sample is one structure, such as a molecule or a crystal. As in MACE's losses, `pred` is the
model's outputs, and `ref` the batch with its labels.

Other words used here:
- `stock` is the library's own function, which a stand-in gets as its first argument.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
- To watch is to time the training batches, log where the time went, and fit a cost to that.
- A loader's `source` serves its planned batches, each with a `BatchInfo` that has its loss weights.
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
from .._patching import Hook, Stock, install_hooks, nothing, replaced, unweighted, wrapped
from .._potentials import BareLoader, Paused, as_one_update, planned_weight
from .._watching import EpochWatch, atoms_and_edges_in, usage_of_flags

# Every other output in a loss has an entry for each sample.
_PER_ATOM_OUTPUTS = ("forces", "magforces")
_TRAINING = "mace.tools.train"
_EPOCH = f"{_TRAINING}:train_one_epoch"
_LOADER = "mace.tools.torch_geometric.dataloader:DataLoader.__init__"
# How MACE's log lines about its own batches begin.
_STOCK_BATCH_LOG_LINES = ("Batch size", "Validation batch size", "Number of gradient updates")
_EPOCH_ARGUMENTS = ("model", "loss_fn", "data_loader", "epoch", "logger", "distributed_model")


def train(arguments: list[str]) -> None:
    """Run `mace_run_train` with evenbatch's flags among its own."""
    parser = argparse.ArgumentParser(
        "python -m evenbatch.integrations.mace",
        description="Train with MACE on full, even batches. Other arguments are mace_run_train's.",
        epilog="To label structures, begin the arguments with eval.",
        allow_abbrev=False,
    )
    _limits.add_flags(parser)
    # This first parse only serves --help, and names a bad value before MACE takes long to load.
    parser.parse_known_args(arguments)
    batching = _Batching()
    install_hooks("mace-torch", batching.hooks())
    tools = importlib.import_module("mace.tools")
    # MACE's own parser reads our flags too, so that they may stand in its YAML file.
    with wrapped(tools, "build_default_arg_parser", _with_our_flags):
        flags = tools.build_default_arg_parser().parse_args(arguments)
        batching.limits = _limits.limits_from(parser, flags)
        batching.keeps_batch_size = flags.keep_batch_size
        batching.is_restart = flags.restart_latest
        if flags.watch:
            folder = flags.results_dir or Path(flags.work_dir, "results")
            batching.watch = EpochWatch(folder, usage_of_flags)
        # `--keep-batch-size` and `--cost` act on planned batches, and those need a limit.
        needs_a_limit = flags.keep_batch_size or flags.cost or not flags.watch
        has_limit = bool(batching.limits)  # on atoms, edges or memory
        if has_limit:
            logging.getLogger().addFilter(_keeps_log_line)
        elif not needs_a_limit:
            # The run is only watched, on MACE's own batches. This call removes the hooks above.
            install_hooks("mace-torch", [Hook(_EPOCH, _EPOCH_ARGUMENTS, batching.watch_one_epoch)])
        else:
            parser.error("give --max-atoms, --max-edges or --memory-limit; or only --watch")
        sys.argv[1:] = arguments  # MACE reads them from there more than once
        with register_optimizer_step_pre_hook(batching.refuse_unweighted):
            importlib.import_module("mace.cli.run_train").main()


def _keeps_log_line(record: logging.LogRecord) -> bool:
    """Return False for MACE's log lines about its own batches, which are not the ones that run."""
    return not str(record.msg).startswith(_STOCK_BATCH_LOG_LINES)


def _keeping_a_small_set(
    stock: Stock, loader: Any, dataset: Any, *others: Any, **options: Any
) -> None:
    """Stand in for the `__init__` of MACE's DataLoader, so that a small set still has a batch.

    Under `drop_last`, a set of fewer structures than `--batch_size` would have none.
    """
    if options.get("drop_last") and len(dataset) < options.get("batch_size", 1):
        options["drop_last"] = False
    stock(loader, dataset, *others, **options)


def _with_our_flags(stock: Stock) -> Any:
    """Stand in for MACE's `build_default_arg_parser`, and add our flags to its parser."""
    parser = stock()
    _limits.add_flags(parser)
    return parser


class _Batching:
    """Stands in for those functions of MACE that take batches. Each gets the stock one first."""

    def __init__(self) -> None:
        # `train` sets these four from the flags, which can be read only once MACE is imported.
        self.limits = _limits.Limits()
        self.keeps_batch_size = False
        self.is_restart = False
        self.watch: EpochWatch | None = None
        self._has_weighted = False  # whether MACE has ever called a loss of ours
        self._calibration: Calibration | None = None
        self._names: dict[Any, str] = {}  # for each of MACE's loaders, its set's name in our log
        self._loaders: dict[tuple[Any, bool], BareLoader] = {}  # by MACE's loader and `trains`

    def hooks(self) -> list[Hook]:
        """Return the functions of MACE that we need, each with what runs in its place."""
        return [
            Hook(f"{_TRAINING}:train", ("train_loader", "checkpoint_handler", "rank"), self.train),
            Hook(_EPOCH, _EPOCH_ARGUMENTS, self.train_one_epoch),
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

    def train(self, stock: Stock, **arguments: Any) -> None:
        """Stand in for MACE's `train`, its loop over the epochs, and prepare for that.

        Under a memory limit, the model is measured first.
        """
        if self.limits.memory_limit:
            limit = self.limits.memory_limit
            self._calibration = _calibration_of_run(arguments, limit, self.is_restart)
        self._names = {
            loader: f"the validation set {head!r}"
            for head, loader in arguments["valid_loaders"].items()
        }
        self._names[arguments["train_loader"]] = "the training set"
        if own_rank() == 0:
            stock(**arguments)
        else:
            _train_as_rank_0(stock, arguments)

    def train_one_epoch(self, _: Any, *, data_loader: Any, epoch: int, **arguments: Any) -> None:
        """Stand in for MACE's epoch: run its `take_step` on each planned batch, with loss weights.

        The model is updated, and a line is logged, once for each step. L-BFGS is refused.
        """
        optimiser, ema = arguments["optimizer"], arguments["ema"]
        if isinstance(optimiser, torch.optim.LBFGS):
            raise PlanError("--lbfgs takes one step on all data. Run it with mace_run_train.")
        loader = self._loader(data_loader, trains=True)
        loader.source.set_epoch(epoch)
        loader.source.compare_ranks()

        model = arguments["distributed_model"] or arguments["model"]
        take_step = importlib.import_module(_TRAINING).take_step
        # MACE's `train_one_epoch` hands on those of its arguments that `take_step` has too.
        parameters = inspect.signature(take_step).parameters
        step_arguments = {name: arguments[name] for name in arguments if name in parameters}
        step_arguments["model"] = model
        # Like the optimiser, the moving average of the weights waits for a step's last batch.
        paused = [] if ema is None else [Paused(ema, {"update": nothing})]
        if self.watch:
            self.watch.options = loader.source.options
            loader.around = functools.partial(self.watch.epoch, model)  # times each batch
        for step in loader:
            loss = seconds = 0.0
            for batch, info in as_one_update(step, model, optimiser, *paused):
                loss_fn = functools.partial(self._weighted_loss, arguments["loss_fn"], info)
                _, metrics = take_step(**{**step_arguments, "batch": batch, "loss_fn": loss_fn})
                loss += float(metrics["loss"])
                seconds += metrics["time"]
            if own_rank() == 0:
                arguments["logger"].log(
                    {"loss": loss, "time": seconds, "mode": "opt", "epoch": epoch}
                )

    def _weighted_loss(
        self, loss_fn: Any, info: BatchInfo, pred: Mapping[str, Any], ref: Any
    ) -> Any:
        """Return MACE's loss of a batch, with its means over samples and over atoms weighted."""
        self._has_weighted = True
        per_sample_terms, per_atom_terms = _terms_of(loss_fn, pred, ref)
        if info.filler:
            return weighted_loss(per_sample_terms + per_atom_terms, 0)
        sample_weight = planned_weight(info, "samples")
        atom_weight = planned_weight(info, "atoms")
        return per_sample_terms * sample_weight + per_atom_terms * atom_weight

    def refuse_unweighted(self, *_: Any) -> None:
        """Raise `PlanError` before an optimiser's step, if no loss has had its weights.

        That would mean that MACE trains past our hooks. A run without limits only watches, and
        needs no weights.
        """
        if self.limits and not self._has_weighted:
            cause = "MACE updates the model without our train_one_epoch, or without its loss"
            raise unweighted("mace-torch", cause, "Run it with mace_run_train.")

    def watch_one_epoch(self, stock: Stock, *, data_loader: Any, **arguments: Any) -> None:
        """Run MACE's own epoch on its own batches, and watch it."""
        assert self.watch is not None
        if isinstance(arguments["optimizer"], torch.optim.LBFGS):
            raise PlanError("--lbfgs takes one step on all data, so no rank waits. Remove --watch.")
        model = arguments["distributed_model"] or arguments["model"]
        describe = functools.partial(batches_in, sizes=_sizes_in_batch)
        stock(data_loader=self.watch.epoch(model, data_loader, describe), **arguments)

    def evaluate(
        self, stock: Stock, model: Any, loss_fn: Any, data_loader: Any, *others: Any, **options: Any
    ) -> Any:
        """Run MACE's `evaluate` on planned batches. The loss is that of the set as one batch."""
        loader = self._loader(data_loader, trains=False)
        mean_atoms = _mean_atoms(loader.batch_sampler)

        def summed(pred: Mapping[str, Any], ref: Any) -> Any:
            """Return the batch's part of the loss. MACE divides their sum by the samples."""
            per_sample_terms, per_atom_terms = _terms_of(loss_fn, pred, ref)
            num_samples, num_atoms = ref.num_graphs, len(ref.positions)
            # Samples × mean atoms is the set's atoms, so the second part ends as a mean over those.
            return per_sample_terms * num_samples + per_atom_terms * num_atoms / mean_atoms

        return stock(model, summed, loader, *others, **options)

    def infer(self, stock: Stock, all_data_loaders: Any, *others: Any, **options: Any) -> Any:
        """Run the model for MACE's plots, on planned batches."""
        for name, loader in all_data_loaders.items():
            self._names.setdefault(loader, repr(name))
        loaders = {
            name: self._loader(loader, trains=False) for name, loader in all_data_loaders.items()
        }
        return stock(loaders, *others, **options)

    def label(self, stock: Stock, *arguments: Any, **options: Any) -> Any:
        """Stand in for `generate_pseudolabels_for_configs`, with a batch size within the limits.

        When fine-tuning, MACE has the foundation model label the old structures that it replays.
        """
        call = inspect.signature(stock).bind(*arguments, **options).arguments
        limits = self.limits
        needs_edges = limits.max_edges or limits.memory_limit
        if limits.max_atoms and not needs_edges:  # take as many as would fit if all were largest
            most_atoms = max((len(config.atomic_numbers) for config in call["configs"]), default=1)
            sure_to_fit = limits.max_atoms // most_atoms
            call["batch_size"] = max(min(sure_to_fit, call["batch_size"]), 1)
        else:  # their edges and their bytes are not known yet, so only a single one is sure to fit
            call["batch_size"] = 1
        return stock(**call)

    def _loader(self, stock_loader: Any, trains: bool) -> BareLoader:
        """Return our loader in place of one of MACE's. For training, it yields whole steps."""
        key = stock_loader, trains
        if key not in self._loaders:
            sampler = self._sampler(stock_loader, trains)
            loader = loader_like(stock_loader, stock_loader.dataset, batch_sampler=sampler)
            # Steps of a fixed count weigh the same. Otherwise a fuller step weighs more.
            weighted = WeightedLoader(loader, over="step" if self.keeps_batch_size else "epoch")
            self._loaders[key] = BareLoader(weighted, whole_steps=trains)
            # MACE lists a set's files in an order that may differ by node, so check that all ranks
            # have one plan. For training, `train_one_epoch` does that in each epoch.
            if not trains:
                self._loaders[key].source.compare_ranks()
        return self._loaders[key]

    def _sampler(self, stock_loader: Any, trains: bool) -> DistributedBatchSampler:
        """Plan the batches of one of MACE's loaders.

        Training keeps that loader's seed, and under `--keep-batch-size` its batch size too.
        """
        sizes = _sizes_of(stock_loader.dataset)
        options: dict[str, Any] = {"num_replicas": world_size(), "rank": own_rank()}
        name = self._names.get(stock_loader, "a set that is evaluated")
        if not trains:
            return self.limits.sampler_without_fillers(sizes, self._calibration, name, **options)
        options["seed"] = stock_loader.generator.initial_seed() if stock_loader.generator else 0
        if self.keeps_batch_size:
            options["global_batch_size"] = stock_loader.batch_size * world_size()
        return self.limits.sampler(sizes, self._calibration, name, **options)


def _train_as_rank_0(stock: Stock, arguments: Mapping[str, Any]) -> None:
    """Run MACE's `train` on another rank as if that were rank 0, but let it write nothing.

    In MACE only rank 0 counts the epochs without improvement, and so would jump to the second
    stage's epoch alone. All ranks have the same validation loss, so here all of them count.
    """
    rank = own_rank()

    def plot_as_own_rank(plot: Stock, epoch: int, model: Any, *_: Any) -> Any:
        return plot(epoch, model, rank)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(arguments["logger"], log=nothing))
        stack.enter_context(replaced(arguments["checkpoint_handler"], save=nothing))
        if plotter := arguments.get("plotter"):
            stack.enter_context(wrapped(plotter, "plot", plot_as_own_rank))
        stock(**{**arguments, "rank": 0, "log_wandb": False})


def _mean_atoms(sampler: DistributedBatchSampler) -> float:
    """Return the mean number of atoms in the structures of a sampler's dataset."""
    samples = view_of(sampler.plan).samples  # each distinct size once, with how many have it
    atoms = samples.sizes[samples.names.index("atoms")]
    return int(atoms @ samples.counts) / len(samples)


def _calibration_of_run(
    arguments: Mapping[str, Any], memory_limit: int, is_restart: bool
) -> Calibration:
    """Return the run's calibration: at a restart the stored one, if any, and else a new one.

    A new one is saved beside the checkpoints. Measuring again would give slightly other numbers,
    and so other batches.

    Args:
        arguments: those of MACE's `train`.
    """
    checkpoints = arguments["checkpoint_handler"].io
    path = Path(checkpoints.directory, f"{checkpoints.tag}_evenbatch-calibration.json")
    # The ranks may not see the same folder, and either all must measure or none. So rank 0 reads.
    stored = None
    if own_rank() == 0 and path.is_file():
        stored = Calibration.load(path)
    stored = gathered(stored)[0]
    if stored and is_restart:  # for a new run, the file may be that of another model
        return with_limit(stored, memory_limit)
    model = arguments["model"]
    loader = arguments["train_loader"]
    wanted = arguments["output_args"]

    def forward(batch: Any) -> list[Any]:
        """Return those of the model's outputs that the batch has labels for."""
        inputs = batch.to(arguments["device"]).to_dict()
        outputs = model(
            inputs,
            training=True,
            compute_force=wanted["forces"],
            compute_virials=wanted["virials"],
            compute_stress=wanted["stress"],
        )
        return [outputs[name] for name in inputs if outputs.get(name) is not None]

    sizes = _sizes_of(loader.dataset)
    calibration = _limits.calibrated(
        model, forward, loader.dataset, loader.collate_fn, sizes, memory_limit
    )
    if own_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        calibration.save(path)
    return calibration


def _terms_of(loss_fn: Any, pred: Mapping[str, Any], ref: Any) -> tuple[Any, Any]:
    """Split MACE's loss into its means over samples, as of energies, and those over atoms."""
    # MACE's losses return only their sum. With the labels as predicted forces, the terms over
    # atoms are 0, which leaves those over samples. `ddp=False` takes the means on this rank alone.
    exact = {name: ref[name] for name in _PER_ATOM_OUTPUTS if pred.get(name) is not None}
    per_sample_terms = loss_fn(pred={**pred, **exact}, ref=ref, ddp=False)
    return per_sample_terms, loss_fn(pred=pred, ref=ref, ddp=False) - per_sample_terms


def _sizes_of(dataset: Any) -> Any:
    """Return each structure's atoms and edges. A dataset that does not know both is scanned."""
    with contextlib.suppress(NoSizes):
        sizes = sizes_of(dataset)
        if isinstance(sizes, dict):
            return sizes
    return sizes_of(dataset, graph_sizes)


def _sizes_in_batch(batch: Any) -> dict[str, Any]:
    """Return the atoms and the edges of each structure in one of MACE's collated batches."""
    # `batch.batch` has each atom's structure, and `ptr` the offsets between the structures.
    return atoms_and_edges_in(batch.batch, batch.edge_index[0], len(batch.ptr) - 1)
