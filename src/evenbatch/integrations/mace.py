"""MACE's own training, with planned batches.

    python -m evenbatch.integrations.mace --max-atoms N [--max-edges N] <MACE's own arguments>

MACE has no option for a sampler. This replaces its loop over an epoch and the loaders of its
evaluation, and leaves the rest to `mace_run_train`.
"""

import argparse
import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import _atomistic
from ..calibration import Calibration
from ..loader import BatchInfo, WeightedLoader
from ..sampler import DistributedBatchSampler, cursor_of
from ..sizes import NoSizes, graph_sizes, sizes_of
from ..support import PlanError, check_trainer, own_rank, world_size

__all__ = ["main"]

_BY_ATOM = ("forces", "magforces")  # every other output in a loss has an entry for each structure
_LOADER_OPTIONS = ("collate_fn", "num_workers", "pin_memory", "multiprocessing_context")
_TRAINING = "mace.tools.train"
_HOOKS = {
    f"{_TRAINING}:train": ("model", "train_loader", "output_args", "device"),
    f"{_TRAINING}:train_one_epoch": (
        "model",
        "loss_fn",
        "data_loader",
        "epoch",
        "logger",
        "distributed_model",
    ),
    f"{_TRAINING}:take_step": ("model", "loss_fn", "batch", "optimizer", "ema", "max_grad_norm"),
    f"{_TRAINING}:evaluate": ("loss_fn", "data_loader"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run `mace_run_train` with the arguments that are not evenbatch's."""
    parser = argparse.ArgumentParser(
        "python -m evenbatch.integrations.mace",
        description="Train with MACE on full, even batches. Other arguments are mace_run_train's.",
        allow_abbrev=False,
    )
    _atomistic.add_limit_flags(parser)
    parser.add_argument(
        *_atomistic.spellings("keep_batch_size"),
        action="store_true",
        help="a step has --batch_size structures a rank",
    )
    ours, theirs = parser.parse_known_args(argv)
    if not (limits := _atomistic.limits_from(parser, ours)):
        parser.error("give --max-atoms, --max-edges or --memory-limit")
    _Batching(limits, ours.keep_batch_size).install()
    sys.argv[1:] = theirs  # MACE reads them from there more than once
    importlib.import_module("mace.cli.run_train").main()


class _Batching:
    """Stands in for MACE's `train`, `train_one_epoch` and `evaluate`."""

    def __init__(self, limits: _atomistic.Limits, keeps_batch_size: bool) -> None:
        check_trainer("mace-torch", _HOOKS)
        self._limits, self._keeps_batch_size = limits, keeps_batch_size
        self._module: Any = importlib.import_module(_TRAINING)
        self._stock_evaluate = self._module.evaluate
        self._calibration: Calibration | None = None
        self._loaders: dict[tuple[Any, bool], WeightedLoader] = {}

    def install(self) -> None:
        self._module.train_one_epoch = self.train_one_epoch
        vars(importlib.import_module("mace.tools"))["train"] = self.train
        # The tables of errors at the end have imported `evaluate` by name.
        for module in (self._module, importlib.import_module("mace.tools.tables_utils")):
            vars(module)["evaluate"] = self.evaluate

    def train(self, **given: Any) -> None:
        if limit := self._limits.memory_limit:
            model, stock, wanted = given["model"], given["train_loader"], given["output_args"]
            options = {"compute_virials": wanted["virials"], "compute_stress": wanted["stress"]}

            def forward(batch: Any) -> list[Any]:
                inputs = batch.to(given["device"]).to_dict()
                outputs = model(inputs, training=True, compute_force=wanted["forces"], **options)
                return [outputs[name] for name in inputs if outputs.get(name) is not None]

            self._calibration = _atomistic.calibrated(
                model, forward, stock.dataset, stock.collate_fn, _sizes_of(stock.dataset), limit
            )
        self._module.train(**given)

    def train_one_epoch(self, *, data_loader: Any, epoch: int, logger: Any, **given: Any) -> None:
        if isinstance(given["optimizer"], torch.optim.LBFGS):
            raise PlanError("--lbfgs takes one step on all data. Run it with mace_run_train.")
        loader, model = (
            self._loader(data_loader, True),
            given["distributed_model"] or given["model"],
        )
        loader.set_epoch(epoch)
        wanted = inspect.signature(self._module.take_step).parameters
        usual = {name: value for name, value in given.items() if name in wanted} | {"model": model}
        opens_step, loss, seconds = True, 0.0, 0.0
        for batch, info in loader:
            own = {
                "batch": batch,
                "loss_fn": _weighted(given["loss_fn"], info),
                "optimizer": _PartOfStep(given["optimizer"], opens_step, info.ends_step),
                **({} if info.ends_step else {"ema": None, "max_grad_norm": None}),
            }
            waits = not info.ends_step and hasattr(model, "no_sync")
            with model.no_sync() if waits else contextlib.nullcontext():
                metrics = self._module.take_step(**usual | own)[1]
            loss, seconds = loss + float(metrics["loss"]) * info.weight, seconds + metrics["time"]
            if opens_step := info.ends_step:
                if own_rank(None) == 0:
                    logger.log({"loss": loss, "time": seconds, "mode": "opt", "epoch": epoch})
                loss = seconds = 0.0

    def evaluate(
        self, model: Any, loss_fn: Any, data_loader: Any, *others: Any, **given: Any
    ) -> Any:
        """MACE's figures, with the loss that the whole set would have as one batch."""
        loader = self._loader(data_loader, False)
        samples = cursor_of(loader.batch_sampler).plan.samples
        atoms_each = int(samples.sizes[samples.names.index("atoms")] @ samples.counts) / len(
            samples
        )

        def summed(pred: Mapping[str, Any], ref: Any) -> Any:
            """MACE adds this up over the batches, and divides by the structures."""
            exact = {name: ref[name] for name in _BY_ATOM if pred.get(name) is not None}
            whole, by_structure = (
                loss_fn(pred=p, ref=ref, ddp=False) for p in (pred, {**pred, **exact})
            )
            atoms = len(ref.positions) / atoms_each
            return by_structure * ref.num_graphs + (whole - by_structure) * atoms

        return self._stock_evaluate(model, summed, _Bare(loader), *others, **given)

    def _loader(self, stock: Any, trains: bool) -> WeightedLoader:
        if (stock, trains) not in self._loaders:
            sampler = self._sampler(stock, trains)
            options = {name: getattr(stock, name) for name in _LOADER_OPTIONS}
            loader = DataLoader(stock.dataset, batch_sampler=sampler, **options)
            keeps = trains and self._keeps_batch_size
            self._loaders[stock, trains] = WeightedLoader(loader, "step" if keeps else "epoch")
        return self._loaders[stock, trains]

    def _sampler(self, stock: Any, trains: bool) -> DistributedBatchSampler:
        given: Any = self._limits, _sizes_of(stock.dataset), self._calibration
        ranks = world_size(None)
        place: Any = {"num_replicas": ranks, "rank": own_rank(None)}
        if trains:
            seed = stock.generator.initial_seed() if stock.generator else 0
            count = stock.batch_size * ranks if self._keeps_batch_size else None
            sampler = _atomistic.sampler_within(*given, seed=seed, global_batch_size=count, **place)
        else:
            sampler = _atomistic.sampler_without_fillers(*given, **place)
        # MACE lists shards in the file system's order, which may differ by node.
        if sampler.num_replicas > 1:
            sampler.check_ranks()
        return sampler


class _Bare:
    """A loader's batches without their `BatchInfo`."""

    def __init__(self, loader: WeightedLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self._loader)


class _PartOfStep:
    """The optimiser for `take_step`: only a step's first batch clears, and its last steps."""

    def __init__(self, optimiser: Any, opens_step: bool, ends_step: bool) -> None:
        self.zero_grad = optimiser.zero_grad if opens_step else lambda **_: None
        self.step = optimiser.step if ends_step else lambda: None


def _weighted(loss_fn: Any, info: BatchInfo) -> Any:
    """Each term of MACE's losses is a mean over the atoms or the structures of one output.

    So weighting the gradient of each output weights each term, whichever loss it is.
    """

    def weighted(pred: Mapping[str, Any], ref: Any) -> Any:
        scaled = {
            name: _atomistic.with_gradient_scaled(
                output, info.weights["atoms" if name in _BY_ATOM else "samples"]
            )
            for name, output in pred.items()
        }
        return loss_fn(pred=scaled, ref=ref, ddp=False)

    return weighted


def _sizes_of(dataset: Any) -> Any:
    with contextlib.suppress(NoSizes):
        if isinstance(sizes := sizes_of(dataset), dict):
            return sizes
    return sizes_of(dataset, graph_sizes)


if __name__ == "__main__":
    main()
