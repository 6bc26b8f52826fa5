"""The limits on a batch of structures, which the four trainers of potentials share."""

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

# The planner's names for a bound, and those that the trainers' options have for it.
_OWN_WORDS = {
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
        """Make limits from what a user gave."""
        return cls(
            None if max_atoms is None else whole("max_atoms", max_atoms, 1),
            None if max_edges is None else whole("max_edges", max_edges, 1),
            None if memory_limit is None else bytes_in(memory_limit),
            learnt_cost(cost),
        )

    def __bool__(self) -> bool:
        return bool(self.max_atoms or self.max_edges or self.memory_limit)

    def caps(self, form: Form) -> dict[str, int]:
        """Return the limits on sizes, as a sampler's `max_total`.

        A model that pads each atom's neighbours computes the padded pairs, so those are its edges.
        """
        pairs = "neighbors" if form.padded_per == "atoms" else "edges"
        caps = {"atoms": self.max_atoms, pairs: self.max_edges}
        return {name: cap for name, cap in caps.items() if cap}

    def options(self, sizes: Sizes, calibration: Calibration | None) -> dict[str, Any]:
        """Return a sampler's options for these limits. Ranks are balanced on what takes time."""
        form = form_of(sizes, calibration)
        options = {"max_total": self.caps(form) or None, **form.options()}
        if calibration:
            return options | {"calibration": calibration, "cost": self.cost or calibration.cost}
        costliest = next(name for name in ("neighbors", "edges", "atoms") if name in sizes)
        return options | {"cost": self.cost or costliest}

    def exceeded(
        self, sizes: Sizes, calibration: Calibration | None, options: Mapping[str, Any]
    ) -> dict[str, NDArray[np.bool_]]:
        """Return, for each capped size, which structures are above its cap even alone.

        Args:
            options: the sampler's, since several ranks and cut steps leave a batch less memory.
        """
        form = form_of(sizes, calibration)
        caps = self.caps(form)
        if calibration:
            ranks = options.get("num_replicas") or world_size(None)
            given = {**options, "max_total": caps, "cost": calibration.cost}
            sizes, given = calibrated_arguments(calibration, sizes, given, ranks)
            caps = given["max_total"]
        exceeded = {}
        for name, cap in caps.items():
            entries = sizes[form.padded_per] if form.padded_per not in (None, name) else 1
            exceeded[name] = np.asarray(sizes[name], np.int64) * entries > cap
        return exceeded

    def warn_of_lone(self, exceeded: Mapping[str, Any], sizes: Sizes, dataset: str) -> None:
        """Warn of the structures that get a batch to themselves, which is then above a limit."""
        words = {"atoms": f"max_atoms={self.max_atoms}", MEMORY: "memory_limit"}
        for name, is_over in exceeded.items():
            if is_over.any():
                warnings.warn(
                    f"{is_over.sum():,} of {len(is_over):,} structures of {dataset} exceed "
                    f"{words.get(name, f'max_edges={self.max_edges}')}, and each gets a batch to "
                    f"itself. They have up to {sizes['atoms'][is_over].max():,} atoms: raise the "
                    "limit to hold those.",
                    stacklevel=3,
                )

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
        """Plan for figures that would count a filler. If one is needed, every rank takes all."""
        given = sizes, calibration, dataset
        try:
            return self.sampler(*given, shuffle=False, remainder="error", **ranks)
        except PlanError:
            return self.sampler(*given, shuffle=False, num_replicas=1, rank=0)

    def in_order(
        self, indices: Iterable[int], sizes: Sizes, calibration: Calibration | None
    ) -> list[list[int]]:
        """Cut `indices` into batches within the limits, for a trainer that needs their order."""
        if not len(sizes["atoms"]):
            return []
        # Nothing is balanced here, and a learnt cost may be of other sizes.
        options = dataclasses.replace(self, cost=None).options(sizes, calibration)
        if options.pop("calibration", None):
            assert calibration is not None
            sizes, options = calibrated_arguments(calibration, sizes, options)
        return batches_in_order(Plan(sizes, oversize="alone", **options), indices)


def form_of(sizes: Sizes, calibration: Calibration | None = None) -> Form:
    """Return how sizes add up in a batch. Neighbours are counted only for models that pad them."""
    if calibration:
        return calibration.form
    return Form(True, "atoms") if "neighbors" in sizes else Form()


@contextlib.contextmanager
def in_trainers_words() -> Iterator[None]:
    """Let the planner's refusals name the trainer's options, since it has none of the planner's."""
    try:
        yield
    except PlanError as error:
        message = str(error)
        for planners, trainers in _OWN_WORDS.items():
            message = re.sub(planners, trainers, message)
        raise PlanError(message) from None


def learnt_cost(given: Any) -> LearntCost | None:
    """Return what a trainer's option `cost` stands for: it may be the path of a saved one."""
    return given if given is None or isinstance(given, LearntCost) else LearntCost.load(given)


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
    """Measure `forward`, which gives the outputs that the loss needs, and their backward pass.

    Args:
        knows_form: the sizes were chosen for this model, so they show how it adds them up.
    """

    # The trainer's own loss keeps records and talks to other ranks, so this stands in for it.
    def loss_of(batch: Any) -> Any:
        return sum(output.square().sum() for output in forward(batch) if output.requires_grad)

    form = form_of(sizes)._asdict() if knows_form else {}
    return _calibration.calibrate_model(
        model, loss_of, dataset, collate, memory_limit, trains, sizes=sizes, **form
    )
