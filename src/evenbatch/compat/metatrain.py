"""Drop-ins for metatrain's batch samplers.

`python -m evenbatch.compat.metatrain train options.yaml` is `mtt train options.yaml` with them.
"""

from typing import Any

from ..sizes import NoSizes, sizes_of
from ..support import need
from ._base import MaxAtoms, atoms_in, single_size

__all__ = ["MaxAtomBatchSampler", "MaxAtomDistributedBatchSampler", "install"]


class MaxAtomDistributedBatchSampler(MaxAtoms):
    """Batches of `min_atoms` to `max_atoms` atoms, packed anew in each epoch."""

    def __init__(
        self,
        dataset: Any,
        max_atoms: int,
        num_replicas: int = 1,
        rank: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        min_atoms: int = 0,
        *,
        algorithm: int = 1,
    ) -> None:
        try:
            atoms = single_size(sizes_of(dataset))
        except NoSizes:
            # metatrain's systems are opaque to the cache's digest, and mostly in memory anyway.
            atoms = single_size(sizes_of(dataset, atoms_in, cache=False, workers=1))
        options = {"num_replicas": num_replicas, "rank": rank, "algorithm": algorithm}
        super().__init__(dataset, atoms, max_atoms, min_atoms, shuffle, drop_last, **options)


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


def install() -> None:
    """Make metatrain's trainers use these samplers. It has no setting for that."""
    loaders = need("metatrain.utils.data.dataloaders", "This drop-in", extra="")
    loaders.MaxAtomDistributedBatchSampler = MaxAtomDistributedBatchSampler


if __name__ == "__main__":
    install()
    need("metatrain.__main__", "This drop-in", extra="").main()
