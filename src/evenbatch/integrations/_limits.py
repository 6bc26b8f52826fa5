"""The limits on a batch of structures, which the four trainers of potentials share."""

import argparse
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .. import calibration as _calibration
from ..calibration import MEMORY, Calibration
from ..planning import LearntCost, bytes_in, whole, whole_in
from ..sampler import DistributedBatchSampler
from ..support import PlanError
from ._fillers import without_filler_warnings

Sizes = Mapping[str, Any]
"""Each structure's "atoms", and its "edges" where those are known."""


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

    @property
    def caps(self) -> dict[str, int]:
        """The limits on sizes, as a sampler's `max_total`."""
        caps = {"atoms": self.max_atoms, "edges": self.max_edges}
        return {name: cap for name, cap in caps.items() if cap}

    def __bool__(self) -> bool:
        return bool(self.caps or self.memory_limit)

    def capped(self, sizes: Sizes, calibration: Calibration | None) -> list[tuple[Any, int]]:
        """Return each size that has a cap, with that cap. Predicted bytes are one such."""
        capped = [(sizes[name], cap) for name, cap in self.caps.items()]
        if calibration:
            capped.append((calibration.sizes(sizes)[MEMORY], calibration.cap))
        return capped

    def sampler(
        self, sizes: Sizes, calibration: Calibration | None, **options: Any
    ) -> DistributedBatchSampler:
        """Plan batches that are balanced on edges, or on measured time."""
        is_over = np.any([column > cap for column, cap in self.capped(sizes, calibration)], axis=0)
        if is_over.any():
            warnings.warn(
                f"{is_over.sum():,} of {len(is_over):,} structures exceed a limit, and each gets a "
                f"batch to itself. The largest have {sizes['atoms'].max():,} atoms and "
                f"{sizes['edges'].max():,} edges: raise the limits to hold those.",
                stacklevel=2,
            )
        options |= balanced_by(calibration, self.cost)
        with without_filler_warnings():
            return DistributedBatchSampler(sizes, max_total=self.caps, oversize="alone", **options)

    def sampler_without_fillers(
        self, sizes: Sizes, calibration: Calibration | None, **ranks: Any
    ) -> DistributedBatchSampler:
        """Plan for figures that would count a filler. If one is needed, every rank takes all."""
        try:
            return self.sampler(sizes, calibration, shuffle=False, remainder="error", **ranks)
        except PlanError:
            return self.sampler(sizes, calibration, shuffle=False, num_replicas=1, rank=0)

    def in_order(
        self, indices: Iterable[int], sizes: Sizes, calibration: Calibration | None
    ) -> list[list[int]]:
        """Cut `indices` into batches within the limits, for a trainer that needs their order."""
        columns, caps = zip(*self.capped(sizes, calibration), strict=True)
        table = np.transpose(columns).astype(np.int64)
        batches: list[list[int]] = []
        room = np.zeros(len(caps), np.int64)
        for index in indices:
            if not batches or (table[index] > room).any():
                batches.append([])
                room = np.array(caps)
            batches[-1].append(index)
            room -= table[index]
        return batches


def learnt_cost(given: Any) -> LearntCost | None:
    """Return what a trainer's option `cost` stands for: it may be the path of a saved one."""
    return given if given is None or isinstance(given, LearntCost) else LearntCost.load(given)


def balanced_by(calibration: Calibration | None, cost: LearntCost | None = None) -> dict[str, Any]:
    """Return a sampler's options for balancing ranks, where its sizes are atoms and edges."""
    if calibration:
        return {"calibration": calibration} | ({"cost": cost} if cost else {})
    return {"cost": cost or "edges"}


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
) -> Calibration:
    """Measure `forward`, which gives the outputs that the loss needs, and their backward pass."""

    # The trainer's own loss keeps records and talks to other ranks, so this stands in for it.
    def loss_of(batch: Any) -> Any:
        return sum(output.square().sum() for output in forward(batch) if output.requires_grad)

    return _calibration.calibrate_model(
        model, loss_of, dataset, collate, memory_limit, trains, sizes=sizes
    )
