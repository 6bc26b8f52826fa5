"""Drop-ins for metatrain's batch samplers.

`python -m evenbatch.compat.metatrain train options.yaml` is `mtt train options.yaml` with them.
"""

import argparse
import functools
import sys
from typing import Any

from .. import _atomistic
from ..calibration import Calibration
from ..sizes import NoSizes, atoms_and_edges, sizes_of
from ..support import need
from ._base import MaxAtoms, atoms_in, single_size

__all__ = ["MaxAtomBatchSampler", "MaxAtomDistributedBatchSampler", "install"]


class MaxAtomDistributedBatchSampler(MaxAtoms):
    """Batches of `min_atoms` to `max_atoms` atoms, packed anew in each epoch."""

    def __init__(
        self,
        dataset: Any,
        max_atoms: int | None,
        num_replicas: int = 1,
        rank: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        min_atoms: int = 0,
        *,
        algorithm: int | None = 1,
        cutoff: float | None = None,
        max_edges: int | None = None,
        calibration: Calibration | str | None = None,
    ) -> None:
        sizes = _atoms(dataset) if cutoff is None else _sizes_at(dataset, cutoff)
        options: Any = {"num_replicas": num_replicas, "rank": rank, "algorithm": algorithm}
        options |= {"max_edges": max_edges, "calibration": calibration}
        super().__init__(dataset, sizes, max_atoms, min_atoms, shuffle, drop_last, **options)


def _sizes_at(dataset: Any, cutoff: float) -> Any:
    return sizes_of(dataset, functools.partial(_atoms_and_edges, cutoff), workers=1)


def _atoms(dataset: Any) -> Any:
    try:
        return single_size(sizes_of(dataset))
    except NoSizes:
        # metatrain's systems are opaque to the cache's digest, and mostly in memory anyway.
        return single_size(sizes_of(dataset, atoms_in, cache=False, workers=1))


def _atoms_and_edges(cutoff: float, sample: Any) -> dict[str, int]:
    system = sample.system
    positions, cell, pbc = (
        part.detach().cpu().numpy() for part in (system.positions, system.cell, system.pbc)
    )
    return atoms_and_edges(positions, cell, pbc, cutoff)


class MaxAtomBatchSampler(MaxAtomDistributedBatchSampler):
    """The same for a single process."""

    def __init__(
        self,
        dataset: Any,
        max_atoms: int,
        shuffle: bool = True,
        drop_last: bool = False,
        min_atoms: int = 0,
        *,
        algorithm: int = 1,
    ) -> None:
        super().__init__(
            dataset, max_atoms, 1, 0, shuffle, drop_last, min_atoms, algorithm=algorithm
        )


def install(
    *,
    edges: bool = False,
    max_atoms: int | None = None,
    max_edges: int | None = None,
    memory_limit: int | str | None = None,
) -> None:
    """Make metatrain's trainers use these samplers and their loss weights.

    Args:
        edges: balance the ranks on edges, at the model's own cutoff.
        max_atoms: in place of the option `max_atoms_per_batch`.
        max_edges: a cap on a batch's edges. It implies `edges`.
        memory_limit: measure the model, and fill this many bytes, such as "20GB".
    """
    need("metatrain", "This drop-in", extra="")
    from . import _metatrain_training  # it needs torch

    limits = _atomistic.Limits.checked(max_atoms, max_edges, memory_limit)
    _metatrain_training.install(MaxAtomDistributedBatchSampler, _sizes_at, limits, edges)


def _main() -> None:
    parser = argparse.ArgumentParser(
        "python -m evenbatch.compat.metatrain", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--edges", action="store_true")
    _atomistic.add_limit_flags(parser)
    ours, sys.argv[1:] = parser.parse_known_args()
    install(edges=ours.edges, **vars(_atomistic.limits_from(parser, ours)))
    need("metatrain.__main__", "This drop-in", extra="").main()


if __name__ == "__main__":
    _main()
