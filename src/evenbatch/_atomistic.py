"""What the trainers of interatomic potentials share: limits on a batch, and weights in a loss."""

import argparse
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from . import calibration as _calibration
from .calibration import MEMORY, Calibration
from .planning import bytes_in, whole, whole_in
from .sampler import DistributedBatchSampler
from .support import PlanError, own_rank

_OPTIMISER_COPIES = 3  # of the parameters: Adam's two moments, and the maximum that AMSGrad keeps


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a batch may hold: atoms, edges, and the bytes that a step on it may need."""

    max_atoms: int | None = None
    max_edges: int | None = None
    memory_limit: int | None = None

    @classmethod
    def checked(cls, max_atoms: Any, max_edges: Any, memory_limit: Any) -> "Limits":
        return cls(
            None if max_atoms is None else whole("max_atoms", max_atoms, 1),
            None if max_edges is None else whole("max_edges", max_edges, 1),
            None if memory_limit is None else bytes_in(memory_limit),
        )

    @property
    def caps(self) -> dict[str, int]:
        caps = {"atoms": self.max_atoms, "edges": self.max_edges}
        return {name: cap for name, cap in caps.items() if cap}

    def __bool__(self) -> bool:
        return bool(self.caps or self.memory_limit)


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(*spellings("max_atoms"), type=whole_in, metavar="N", help="in a batch")
    add(*spellings("max_edges"), type=whole_in, metavar="N", help="in a batch")
    add(*spellings("memory_limit"), metavar="BYTES", help="measure the model, and fill this")


def spellings(option: str) -> tuple[str, str]:
    """An option's flag with hyphens, and with underscores as MACE writes its own."""
    return "--" + option.replace("_", "-"), "--" + option


def limits_from(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> Limits:
    try:
        return Limits.checked(flags.max_atoms, flags.max_edges, flags.memory_limit)
    except PlanError as error:
        parser.error(str(error))


def sampler_within(
    limits: Limits, sizes: Mapping[str, Any], calibration: Calibration | None, **options: Any
) -> DistributedBatchSampler:
    """Balanced on edges, or on measured time. A structure above a limit gets a batch to itself."""
    over = [sizes[name] > cap for name, cap in limits.caps.items()]
    if calibration:
        over.append(calibration.sizes(sizes)[MEMORY] > calibration.cap)
    if count := int(np.any(over, axis=0).sum()):
        warnings.warn(
            f"{count:,} of {len(sizes['atoms']):,} structures exceed a limit, and each gets a "
            f"batch to itself. The largest have {sizes['atoms'].max():,} atoms and "
            f"{sizes['edges'].max():,} edges: raise the limits to hold those.",
            stacklevel=2,
        )
    options |= {"calibration": calibration} if calibration else {"cost": "edges"}
    return DistributedBatchSampler(sizes, max_total=limits.caps, oversize="alone", **options)


def sampler_without_fillers(
    limits: Limits, sizes: Mapping[str, Any], calibration: Calibration | None, **options: Any
) -> DistributedBatchSampler:
    """For figures that would count a filler. If one is needed, every rank takes all instead."""
    try:
        return sampler_within(
            limits, sizes, calibration, shuffle=False, remainder="error", **options
        )
    except PlanError:
        return sampler_within(limits, sizes, calibration, shuffle=False, num_replicas=1, rank=0)


def calibrated(
    model: Any,
    forward: Callable[[Any], Iterable[Any]],
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    sizes: Mapping[str, Any],
    memory_limit: int,
    trains: bool = True,
) -> Calibration:
    """Measure `forward`, which gives the outputs that the loss needs, and their backward pass.

    The trainer's own loss and optimiser keep records and talk to other ranks, so a sum of squares
    stands in for the loss, and room is left for the optimiser.
    """

    def step(batch: Any) -> None:
        outputs = list(forward(batch))
        if trains:
            model.zero_grad()
            loss: Any = sum(output.square().sum() for output in outputs if output.requires_grad)
            loss.backward()

    weights = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
    room = max(memory_limit - _OPTIMISER_COPIES * weights, 1)
    found = _calibration.calibrate(step, dataset, collate, room, state=model, sizes=sizes)
    if own_rank(None) == 0:
        logging.getLogger("evenbatch").info(f"evenbatch: {found}")
    gradients = found.gradients if trains else 0
    return dataclasses.replace(found, memory_limit=memory_limit, gradients=gradients)


def with_limit(found: Calibration, memory_limit: int) -> Calibration:
    """The same fit under another limit. Its sizes are the same, so a stored position holds."""
    change = int((memory_limit - found.memory_limit) * (1 - found.headroom))
    if found.cap + change < 1:
        raise PlanError(f"A memory limit of {memory_limit:,} bytes holds no batch. Raise it.")
    return dataclasses.replace(found, memory_limit=memory_limit, cap=found.cap + change)


def with_gradient_scaled(value: Any, weight: float) -> Any:
    """The same value. A loss term that is a mean over it then counts `weight` times."""
    if not getattr(value, "requires_grad", False):
        return value
    return value.detach() + weight * (value - value.detach())
