"""The limits on a batch of structures, which the four trainers of potentials share.

A structure is one sample: a molecule or a crystal. MACE, NequIP, metatrain and fairchem each turn
their flags or config into `Limits`, which then makes the sampler for each of their datasets.

Other words used here:
- A cap is the most that a batch may hold of one size. A sampler takes its caps as `max_total`.
- The size "neighbors" is the most neighbours that any one atom of a structure has.
- A `Form` says how a batch's total of a size is found: as a plain sum, or with padding. Under
  `padded_per="atoms"`, that total is the batch's atoms × the largest value, as for neighbours.
- A cost is a formula for a sample's time. The ranks get batches of like cost.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
"""

import argparse
import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import calibration as _calibration
from ..calibration import MEMORY, Calibration, calibrated_arguments
from ..planning import Form, LearntCost, Plan, batches_in_order, bytes_in, whole, whole_in
from ..sampler import DistributedBatchSampler
from ..serving import DatasetSizes
from ..support import PlanError, world_size
from ._fillers import without_filler_warnings

Sizes = Mapping[str, Any]
"""Each structure's "atoms", and its "edges" or its most "neighbors" where those are known."""

# Patterns in the planner's messages, each with what stands in its place for a trainer's user.
_TRAINERS_WORDS = {
    r"max_total\['(edges|neighbors)'\]": "max_edges",
    r"max_total\['memory'\]=(\d+)": r"the \1 bytes that memory_limit leaves for a batch",
    r"max_total(\['atoms'\])?": "max_atoms",
    r"min_total(\['atoms'\])?": "min_atoms",
    r",? or pass oversize='alone'[^.]*": "",
}


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a batch may hold: atoms, edges, and the bytes that a step on it may need.

    Beside that, `cost` is what ranks are balanced on, if the user has given one.
    """

    max_atoms: int | None = None
    max_edges: int | None = None
    memory_limit: int | None = None
    cost: LearntCost | None = None

    @classmethod
    def checked(
        cls, max_atoms: Any, max_edges: Any, memory_limit: Any, cost: Any = None
    ) -> "Limits":
        """Make limits from a user's values, or raise `PlanError` for a bad one."""
        if max_atoms is not None:
            max_atoms = whole("max_atoms", max_atoms, 1)
        if max_edges is not None:
            max_edges = whole("max_edges", max_edges, 1)
        if memory_limit is not None:
            memory_limit = bytes_in(memory_limit)
        return cls(max_atoms, max_edges, memory_limit, learnt_cost(cost))

    def __bool__(self) -> bool:
        """Return whether there is a limit on atoms, edges or memory. A cost is no limit."""
        return bool(self.max_atoms or self.max_edges or self.memory_limit)

    def caps(self, form: Form) -> dict[str, int]:
        """Return the limits on sizes, as a sampler's `max_total`.

        For a model that pads each atom's neighbours, `max_edges` caps the padded pairs, since it
        computes all of those.
        """
        pairs = "neighbors" if form.padded_per == "atoms" else "edges"
        caps = {"atoms": self.max_atoms, pairs: self.max_edges}
        return {name: cap for name, cap in caps.items() if cap}

    def options(self, sizes: Sizes, calibration: Calibration | None) -> dict[str, Any]:
        """Return a sampler's options for these limits. Ranks are balanced on what takes time."""
        form = form_of(sizes, calibration)
        options: dict[str, Any] = {"max_total": self.caps(form) or None, **form.options()}
        if calibration:  # it has measured the time too, but the user's own cost comes first
            options["calibration"] = calibration
            options["cost"] = self.cost or calibration.cost
        else:  # the first of these that was counted says most about the time
            costliest = next(name for name in ("neighbors", "edges", "atoms") if name in sizes)
            options["cost"] = self.cost or costliest
        return options

    def exceeded(
        self, sizes: Sizes, calibration: Calibration | None, options: Mapping[str, Any]
    ) -> dict[str, NDArray[np.bool_]]:
        """Return, for each capped size, which structures are above its cap even alone.

        Args:
            options: the sampler's. Several ranks, or several batches in a step, leave a batch less
                memory.
        """
        form = form_of(sizes, calibration)
        caps = self.caps(form)
        if calibration:
            ranks = options.get("num_replicas") or world_size()
            uncalibrated = {**options, "max_total": caps, "cost": calibration.cost}
            # This adds each structure's bytes to the sizes, and a cap on those to the caps.
            sizes, with_memory = calibrated_arguments(calibration, sizes, uncalibrated, ranks)
            caps = with_memory["max_total"]
        exceeded = {}
        for name, cap in caps.items():
            total_alone = np.asarray(sizes[name], np.int64)
            # Under padding, each size but the atoms themselves counts once for each atom.
            if form.padded_per is not None and form.padded_per != name:
                total_alone = total_alone * sizes[form.padded_per]
            exceeded[name] = total_alone > cap
        return exceeded

    def warn_of_lone(self, exceeded: Mapping[str, Any], sizes: Sizes, dataset: str) -> None:
        """Warn of the structures that get a batch to themselves, which is then above a limit.

        Args:
            exceeded: the result of the method of that name.
            dataset: names the structures in the message.
        """
        for name, is_over in exceeded.items():
            if is_over.any():
                warnings.warn(
                    f"{is_over.sum():,} of {len(is_over):,} structures of {dataset} exceed "
                    f"{self._option_for(name)}, and each gets a batch to "
                    f"itself. They have up to {sizes['atoms'][is_over].max():,} atoms: raise the "
                    "limit to hold those.",
                    stacklevel=3,
                )

    def _option_for(self, size: str) -> str:
        """Return the option that caps this size, as it is to stand in a message."""
        if size == "atoms":
            return f"max_atoms={self.max_atoms}"
        if size == MEMORY:
            return "memory_limit"
        return f"max_edges={self.max_edges}"

    def sampler(
        self, sizes: Sizes, calibration: Calibration | None, dataset: str, **options: Any
    ) -> DistributedBatchSampler:
        """Plan batches within the limits. `dataset` names the structures in the log."""
        self.warn_of_lone(self.exceeded(sizes, calibration, options), sizes, dataset)
        options |= self.options(sizes, calibration)
        with without_filler_warnings(), in_trainers_words():
            return DistributedBatchSampler(
                DatasetSizes(sizes, dataset), oversize="alone", **options
            )

    def sampler_without_fillers(
        self, sizes: Sizes, calibration: Calibration | None, dataset: str, **ranks: Any
    ) -> DistributedBatchSampler:
        """Plan an evaluation with no fillers, which the trainer's metrics would count.

        If the ranks cannot get equally many batches without one, every rank takes the whole set.
        """
        try:
            return self.sampler(
                sizes, calibration, dataset, shuffle=False, remainder="error", **ranks
            )
        except PlanError:
            return self.sampler(sizes, calibration, dataset, shuffle=False, num_replicas=1, rank=0)

    def in_order(
        self, indices: Iterable[int], sizes: Sizes, calibration: Calibration | None
    ) -> list[list[int]]:
        """Cut `indices` into batches within the limits, for a trainer that needs their order."""
        if not len(sizes["atoms"]):
            return []
        # Nothing is balanced here, and a learnt cost may be of other sizes.
        options = dataclasses.replace(self, cost=None).options(sizes, calibration)
        # Turn the calibration into one more size, each structure's bytes, and a cap on that.
        if options.pop("calibration", None):
            assert calibration is not None
            sizes, options = calibrated_arguments(calibration, sizes, options)
        return batches_in_order(Plan(sizes, oversize="alone", **options), indices)


def form_of(sizes: Sizes, calibration: Calibration | None = None) -> Form:
    """Return how sizes add up in a batch. Neighbours are counted only for models that pad them."""
    if calibration:
        return calibration.form
    if "neighbors" in sizes:
        return Form(padded=True, padded_per="atoms")
    return Form()


@contextlib.contextmanager
def in_trainers_words() -> Iterator[None]:
    """Reword any `PlanError` to name the trainer's options, such as max_atoms for max_total."""
    try:
        yield
    except PlanError as error:
        message = str(error)
        for pattern, replacement in _TRAINERS_WORDS.items():
            message = re.sub(pattern, replacement, message)
        raise PlanError(message) from None


def learnt_cost(cost: Any) -> LearntCost | None:
    """Return a trainer's option `cost` as a `LearntCost`, which is loaded if it is a path."""
    if cost is None or isinstance(cost, LearntCost):
        return cost
    return LearntCost.load(cost)


def add_flags(parser: argparse.ArgumentParser, trains: bool = True) -> None:
    """Add the flags for the limits and, if the command trains, those of training."""

    def add(option: str, **details: Any) -> None:
        # Also with underscores, as MACE writes its own.
        parser.add_argument("--" + option.replace("_", "-"), "--" + option, **details)

    add("max_atoms", type=whole_in, metavar="N", help="in a batch")
    add("max_edges", type=whole_in, metavar="N", help="in a batch")
    add("memory_limit", metavar="BYTES", help="measure the model, and fill this")
    if trains:
        add("keep_batch_size", action="store_true", help="a step has batch_size structures a rank")
        add("watch", action="store_true", help="log where the time goes, and save the cost")
        add("cost", metavar="FILE", help="balance the ranks on a cost that --watch has saved")


def limits_from(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> Limits:
    """Return the limits that the flags give, or exit with the parser's message."""
    try:
        cost = getattr(flags, "cost", None)  # only training has it
        return Limits.checked(flags.max_atoms, flags.max_edges, flags.memory_limit, cost)
    except PlanError as error:
        parser.error(str(error))


def calibrated(
    model: Any,
    forward: Callable[[Any], Iterable[Any]],
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    sizes: Sizes,
    memory_limit: int,
    trains: bool = True,
    knows_form: bool = True,
) -> Calibration:
    """Measure a model's memory and time on batches of `dataset`, to plan under `memory_limit`.

    Args:
        forward: runs the model on a batch, and gives the outputs that the loss needs.
        collate: makes such a batch from a list of the dataset's samples.
        trains: measure the backward pass too.
        knows_form: the sizes were chosen for this model, so they show whether it pads. Otherwise
            that is found out by measuring.
    """

    # The trainer's own loss keeps records and talks to other ranks, so this stands in for it.
    def loss_of(batch: Any) -> Any:
        return sum(output.square().sum() for output in forward(batch) if output.requires_grad)

    form = form_of(sizes)._asdict() if knows_form else {}
    return _calibration.calibrate_model(
        model, loss_of, dataset, collate, memory_limit, trains, sizes=sizes, **form
    )
