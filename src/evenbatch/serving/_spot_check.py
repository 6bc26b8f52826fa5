"""Check, before the first batch, that a plan's sizes are those of the dataset that is loaded.

`spot_check` loads a few samples, the *spots*. It compares their *planned* sizes with every number
*seen* in them that could be a size, such as the length of a field. The planned sizes may be in
another unit, or be upper bounds, so a difference alone proves nothing.

`Samples` is the plan's table of sizes. Samples of equal sizes form a *class*, and the table has a
column for each class, in ascending order.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..planning import Ints, Samples, derive, permuted
from ..sizes import SPOTS, TEXT, random_state_kept, seen_sizes
from ..support import PlanError

# For a planned size whose name says what it counts, the name under which that is seen in a sample.
_NAMED = {
    "nodes": "nodes",
    "atoms": "nodes",
    "natoms": "nodes",
    "edges": "edges",
    "input_ids": "input_ids",
}
_USUAL_SIZES = ("nodes", "atoms", "input_ids")  # where a sample has one, a cap is meant for it
# Rank correlations between planned and seen sizes:
_RELATED = 0.7  # from here on, they may measure one thing in two units
_SAME_ORDER = 0.9  # below this, the same values have been put in another order
_TURN_OFF = "If the sizes are right, pass spot_check=False."


def check_length(samples: Samples, dataset: Any) -> None:
    """Raise `PlanError` unless there are as many sizes as the dataset has samples."""
    if not hasattr(type(dataset), "__len__") or len(dataset) == len(samples):
        return
    counts = f"There are {len(samples):,} sizes for the dataset's {len(dataset):,} samples"
    fix = "Take the sizes from the dataset itself, after any filtering or splitting"
    if len(samples) > len(dataset):
        raise PlanError(f"{counts}, so they belong to other samples. {fix}.")
    raise PlanError(
        f"{counts}, so the last {len(dataset) - len(samples):,} would never be loaded. {fix}, or "
        f"wrap it in torch.utils.data.Subset(dataset, range({len(samples)})) if that is meant."
    )


def _choose_spots(samples: Samples) -> list[int]:
    """Return the indices of a few samples to check, ascending by size.

    They are the smallest sample, the largest, the first, the last, and random ones.
    """
    count = len(samples)
    seed = derive("spots")
    size_classes = np.flatnonzero(samples.counts)  # those that have samples, ascending
    # `deal` picks a sample from each class given: here member 0 of the smallest and the largest.
    extremes = samples.deal(size_classes[[0, -1]], np.zeros(2, np.int64), seed).tolist()
    random = permuted(np.arange(min(SPOTS, count)), count, seed).tolist()
    distinct = list(dict.fromkeys([*extremes, 0, count - 1, *random]))
    spots = np.array(distinct[:SPOTS])
    ascending: list[int] = spots[np.argsort(samples.classes_of(spots), kind="stable")].tolist()
    return ascending


def loaded(loader: Any, indices: list[int], use: Callable[[list[Any]], Any]) -> Any:
    """Load these samples of the loader's dataset, and return `use` of them.

    If the loader has workers, a worker loads them: a dataset may open a file at its first load,
    and one that the main process had opened would be shared by all later workers.
    """
    import torch  # only loaders need it, and a sampler works without
    from torch.utils.data import DataLoader

    options: dict[str, Any] = {"generator": torch.Generator()}
    if getattr(loader, "num_workers", 0):
        options["num_workers"] = 1
        for name in ("worker_init_fn", "multiprocessing_context", "timeout"):
            options[name] = getattr(loader, name)
    with random_state_kept(loader.dataset):
        (result,) = DataLoader(loader.dataset, batch_sampler=[indices], collate_fn=use, **options)
    return result


def _sizes_seen_in(samples: list[Any]) -> list[dict[str, int]]:
    """Return for each sample every number in it that could be its size, by name."""
    return [seen_sizes(sample) for sample in samples]


def spot_check(samples: Samples, loader: Any) -> None:
    """Load a few samples, and compare them with their sizes.

    Raise `PlanError` if the sizes are certainly wrong, and warn if they may be.
    """
    spots = _choose_spots(samples)
    seen_by_spot = None
    with contextlib.suppress(Exception):  # the loader will say so itself, if it fails too
        seen_by_spot = loaded(loader, spots, _sizes_seen_in)
    if seen_by_spot:
        _report(_find_mismatch(samples, spots, seen_by_spot))


class _Mismatch(NamedTuple):
    """A sample that is larger than planned, in words, and whether that proves the sizes wrong."""

    certain: bool
    words: str


def _report(mismatch: _Mismatch | None) -> None:
    """Raise `PlanError` if the sizes are of other samples, and warn if they may be."""
    if mismatch is None:
        return
    if mismatch.certain:
        raise PlanError(
            f"The sizes do not belong to this dataset: {mismatch.words}. They are stale or in "
            "another order. Take them from the dataset itself, after any shuffling or filtering. "
            + _TURN_OFF
        )
    warnings.warn(
        f"The sizes may not be this dataset's: {mismatch.words}, so batches may exceed the cap. "
        f"Measure the samples as the model gets them. {_TURN_OFF}",
        stacklevel=4,
    )


def _find_mismatch(
    samples: Samples, spots: list[int], seen_by_spot: Sequence[dict[str, int]]
) -> _Mismatch | None:
    """Compare each of the plan's sizes with what was seen in the spots, and return a mismatch."""
    in_all_spots = [name for name in seen_by_spot[0] if all(name in one for one in seen_by_spot)]
    seen = {name: np.array([one[name] for one in seen_by_spot]) for name in in_all_spots}
    # `_NAMED` looks for a structure's atoms under the name "nodes".
    if "atoms" in seen:
        seen["nodes"] = seen["atoms"]
    planned_at_spots = samples.sizes[:, samples.classes_of(np.array(spots))]
    # For each of the plan's sizes: its name, its value at each spot, and its value in each class.
    rows = list(zip(samples.names, planned_at_spots, samples.sizes, strict=True))

    # A size whose name says what it counts is compared with just that.
    verdicts = []
    for name, planned, all_planned in rows:
        seen_name = _NAMED.get(name)
        if seen_name is not None and seen_name in seen:
            verdicts.append(_mismatch(spots, planned, all_planned, {seen_name: seen[seen_name]}))
    if verdicts:
        return next(filter(None, verdicts), None)

    # Otherwise, one size that matches anything shows that the order is right.
    verdicts = [_mismatch(spots, planned, all_planned, seen) for _, planned, all_planned in rows]
    return verdicts[0] if all(verdicts) else None


def _mismatch(
    spots: list[int], planned: Ints, all_planned: Ints, seen: dict[str, Ints]
) -> _Mismatch | None:
    """Return how one of the plan's sizes contradicts the samples, or None if it may be right.

    Only a sample that is larger than planned counts against the sizes. That is certain if most
    spots match exactly (the sizes are stale) or the same values come in another order. Otherwise it
    is a doubt at most, as the plan may count in another unit.

    Args:
        planned: that size, for each spot.
        all_planned: the values that it has anywhere in the dataset.
        seen: by name, the numbers in each spot that could be that size.
    """
    if any(np.array_equal(planned, sizes) for sizes in seen.values()):
        return None
    if not np.ptp(planned):  # equal sizes are the same in any order
        return None
    varying = {name: sizes for name, sizes in seen.items() if np.ptp(sizes)}
    correlation = max((_rank_correlation(planned, sizes) for sizes in varying.values()), default=0)
    # Text may be a path or an id, so its length proves nothing.
    larger = {
        name: sizes
        for name, sizes in varying.items()
        if (sizes > planned).any() and not name.endswith(TEXT)
    }

    def largest_excess(name: str, certain: bool) -> _Mismatch:
        """Describe the spot at which what is seen under `name` exceeds the plan by most."""
        at = int((larger[name] - planned).argmax())
        return _Mismatch(
            certain,
            f"sample {spots[at]} has {larger[name][at]} ({name}), but its size is {planned[at]}",
        )

    for name, sizes in larger.items():
        # If only the plan's largest size is exceeded, a collator may cut samples to that size.
        is_truncated = (planned[sizes > planned] == all_planned.max()).all()
        is_stale = np.count_nonzero(sizes == planned) > len(spots) / 2  # only some have changed
        is_reordered = np.isin(sizes, all_planned).all() and correlation < _SAME_ORDER
        if (is_stale or is_reordered) and not is_truncated:
            return largest_excess(name, certain=True)
    if any(_never_falls(planned, sizes) for sizes in varying.values()):  # as in another unit
        return None
    # If the samples have a size that caps are usually meant for, that one alone decides.
    for name in _USUAL_SIZES:
        if name in varying:
            return largest_excess(name, certain=False) if name in larger else None
    # No doubt remains if the plan loosely follows one of the numbers, or is an upper bound of one.
    if correlation >= _RELATED or len(larger) < len(varying) or not larger:
        return None
    return largest_excess(next(iter(larger)), certain=False)


def _never_falls(first: Ints, second: Ints) -> bool:
    """Return whether `second` never gets smaller where `first` gets larger."""
    return bool((np.diff(second[np.lexsort((second, first))]) >= 0).all())


def _rank_correlation(first: Ints, second: Ints) -> float:
    """Return how alike two arrays order their entries, from -1 to 1."""
    ranks = [np.searchsorted(np.sort(values), values) for values in (first, second)]
    return float(np.corrcoef(ranks[0], ranks[1])[0, 1])
