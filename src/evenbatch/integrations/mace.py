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
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..loader import BatchInfo, WeightedLoader
from ..sampler import DistributedBatchSampler, cursor_of
from ..sizes import NoSizes, sizes_of
from ..support import PlanError, is_started, own_rank, world_size

__all__ = ["main"]

_TESTED = "0.3.17"
_BY_ATOM = ("forces", "magforces")  # every other output in a loss has an entry for each structure
_LOADER_OPTIONS = ("collate_fn", "num_workers", "pin_memory", "multiprocessing_context")
_HOOKS = {
    "train_one_epoch": {"model", "loss_fn", "data_loader", "epoch", "logger", "distributed_model"},
    "take_step": {"model", "loss_fn", "batch", "optimizer", "ema", "max_grad_norm"},
    "evaluate": {"loss_fn", "data_loader"},
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run `mace_run_train` with the arguments that are not evenbatch's."""
    parser = argparse.ArgumentParser(
        "python -m evenbatch.integrations.mace",
        description="Train with MACE on full, even batches. Other arguments are mace_run_train's.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--max-atoms", type=int, required=True, metavar="N", help="in a batch")
    add("--max-edges", type=int, metavar="N", help="in a batch")
    add("--keep-batch-size", action="store_true", help="a step has --batch_size structures a rank")
    ours, theirs = parser.parse_known_args(argv)
    caps = {"atoms": ours.max_atoms, "edges": ours.max_edges}
    if min(cap for cap in caps.values() if cap is not None) < 1:
        parser.error("--max-atoms and --max-edges must be at least 1")
    _Batching({name: cap for name, cap in caps.items() if cap}, ours.keep_batch_size).install()
    sys.argv[1:] = theirs  # MACE reads them from there more than once
    importlib.import_module("mace.cli.run_train").main()


class _Batching:
    """Stands in for MACE's `train_one_epoch` and `evaluate`."""

    def __init__(self, caps: dict[str, int], keeps_batch_size: bool) -> None:
        self._caps, self._keeps_batch_size = caps, keeps_batch_size
        self._module = _training_module()
        self._stock_evaluate = self._module.evaluate
        self._loaders: dict[tuple[Any, bool], WeightedLoader] = {}

    def install(self) -> None:
        self._module.train_one_epoch = self.train_one_epoch
        # The tables of errors at the end have imported `evaluate` by name.
        for module in (self._module, importlib.import_module("mace.tools.tables_utils")):
            vars(module)["evaluate"] = self.evaluate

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
        sizes, ranks = _sizes_of(stock.dataset), world_size(None)
        over = np.any([sizes[name] > cap for name, cap in self._caps.items()], axis=0)
        if over.any():
            warnings.warn(
                f"{over.sum():,} of {len(over):,} structures exceed a cap, and each gets a batch "
                f"to itself. The largest have {sizes['atoms'].max():,} atoms and "
                f"{sizes['edges'].max():,} edges: raise --max-atoms and --max-edges to those.",
                stacklevel=2,
            )
        options: Any = {"max_total": self._caps, "cost": "edges", "oversize": "alone"}
        options |= {"num_replicas": ranks, "rank": own_rank(None), "shuffle": trains}
        if trains:
            options["seed"] = stock.generator.initial_seed() if stock.generator else 0
            options["global_batch_size"] = (
                stock.batch_size * ranks if self._keeps_batch_size else None
            )
            sampler = DistributedBatchSampler(sizes, **options)
        else:
            try:
                sampler = DistributedBatchSampler(sizes, remainder="error", **options)
            except PlanError:  # a filler would count in MACE's figures, so every rank takes all
                return DistributedBatchSampler(sizes, **options | {"num_replicas": 1, "rank": 0})
        if is_started():  # MACE lists shards in the file system's order, which may differ by node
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
        scaled = dict(pred)
        for name, output in pred.items():
            if torch.is_tensor(output) and output.requires_grad:
                weight = info.weights["atoms" if name in _BY_ATOM else "samples"]
                scaled[name] = output.detach() + weight * (output - output.detach())
        return loss_fn(pred=scaled, ref=ref, ddp=False)

    return weighted


def _sizes_of(dataset: Any) -> Any:
    with contextlib.suppress(NoSizes):
        if isinstance(sizes := sizes_of(dataset), dict):
            return sizes
    return sizes_of(dataset, _atoms_and_edges)


def _atoms_and_edges(graph: Any) -> dict[str, int]:
    return {"atoms": len(graph.positions), "edges": graph.edge_index.shape[1]}


def _training_module() -> Any:
    try:
        version = importlib.import_module("mace").__version__
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs MACE: pip install mace-torch=={_TESTED}") from error
    module = importlib.import_module("mace.tools.train")
    for name, needed in _HOOKS.items():
        hook = getattr(module, name, None)
        if hook is None or not needed <= inspect.signature(hook).parameters.keys():
            raise PlanError(
                f"MACE {version} has no mace.tools.train.{name} with the arguments "
                f"{sorted(needed)}. Install mace-torch=={_TESTED}, or upgrade evenbatch."
            )
    if version != _TESTED:
        warnings.warn(
            f"evenbatch is tested with MACE {_TESTED}, and not with {version}.", stacklevel=2
        )
    return module


if __name__ == "__main__":
    main()
