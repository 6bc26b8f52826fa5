"""`sizes_of` and `check_sizes`: sizes from a dataset object."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import PlanError
from ..planning._columns import as_columns
from ..planning._options import PLAIN, whole
from ..planning._sorting import cores
from ._measure import SPOTS, first_mismatch, measured, usual_size
from ._protocols import stored_sizes
from ._read import warn_all_zero


def sizes_of(
    dataset: Any,
    measure: Callable[[Any], Any] | None = None,
    *,
    column: str | None = None,
    cache: bool | str = True,
    workers: int | None = None,
) -> NDArray[np.int64] | dict[str, NDArray[np.int64]]:
    """One size a sample, or a dict of such arrays, in the dataset's order.

    Without `measure`, no sample is loaded. The dataset must then have `data_sizes(indices)`, be
    of a known framework, or be a `Subset` or `ConcatDataset` of such.

    >>> from torch.utils.data import Subset
    >>> sizes_of(Subset([1, 9, 5], [1, 2, 0])).tolist()
    [9, 5, 1]

    Args:
        dataset: map-style.
        measure: scan every sample with this function, which returns a size or a dict of sizes.
        column: of a Hugging Face dataset, where several fit.
        cache: keep the scan under a digest of the dataset and of `measure`; or under this name,
            which you change when they change; or, if False, not at all.
        workers: processes to scan with. By default, one for each core.
    """
    if measure is None:
        columns = stored_sizes(dataset, column)
    elif not callable(measure) or column is not None:
        raise PlanError("measure must be a function of a sample, such as len, without column.")
    else:
        # Once polars has run, it hangs in a forked process.
        usual = 1 if "polars" in sys.modules else cores()
        processes = usual if workers is None else whole("workers", workers, 1)
        columns = measured(dataset, measure, cache, processes)
    for name, sizes in columns.items():
        if len(sizes) and not sizes.any():
            warn_all_zero(type(dataset).__name__ + f" in {name!r}" * (name != PLAIN))
    wide = {name: np.asarray(sizes, np.int64) for name, sizes in columns.items()}
    return wide[PLAIN] if list(wide) == [PLAIN] else wide


def check_sizes(
    dataset: Any,
    sizes: ArrayLike | Mapping[str, ArrayLike] | None = None,
    *,
    measure: Callable[[Any], Any] | None = None,
    samples: int = SPOTS,
) -> None:
    """Load a few samples, and raise `PlanError` at the first whose stored size is wrong.

    Args:
        dataset: map-style.
        sizes: by default, `sizes_of(dataset)`.
        measure: a sample's true size. By default its nodes and edges, atoms, tokens or length.
        samples: how many to load: the first, the last, the largest and random ones.
    """
    columns = stored_sizes(dataset, None) if sizes is None else as_columns(sizes, "sizes")
    mismatch = None
    for stored in columns.values():
        if len(stored) != len(dataset):
            mismatch = f"there are {len(stored):,} sizes for {len(dataset):,} samples"
    if len(dataset) and not mismatch:
        spots = whole("samples", samples, 1)
        mismatch = first_mismatch(dataset, columns, measure or usual_size, spots)
    if mismatch:
        raise PlanError(
            f"The sizes do not match the dataset: {mismatch}. They are stale, in another order or "
            "in another unit. Make them again, or pass the measure that they were made with."
        )
