"""Check, before the first batch, that a plan's sizes are those of the dataset that is loaded."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..planning import Ints, Samples, derive, permuted
from ..sizes import SPOTS, TEXT, random_state_kept, seen_sizes
from ..support import PlanError

_NAMED = {
    "nodes": "nodes",
    "atoms": "nodes",
    "natoms": "nodes",
    "edges": "edges",
    "input_ids": "input_ids",
}
_CERTAIN = ("nodes", "atoms", "input_ids")  # where a sample has one, a cap is meant for it
_RELATED, _SAME_ORDER = 0.7, 0.9  # rank correlations
TURN_OFF = "If the sizes are right, pass spot_check=False."


def check_length(samples: Samples, dataset: Any) -> None:
    """Raise `PlanError` unless there are as many sizes as the dataset has samples."""
    if not hasattr(type(dataset), "__len__") or len(dataset) == len(samples):
        return
    fact = f"There are {len(samples):,} sizes for the dataset's {len(dataset):,} samples"
    fix = "Take the sizes from the dataset itself, after any filtering or splitting"
    if len(samples) > len(dataset):
        raise PlanError(f"{fact}, so they belong to other samples. {fix}.")
    raise PlanError(
        f"{fact}, so the last {len(dataset) - len(samples):,} would never be loaded. {fix}, or "
        f"wrap it in torch.utils.data.Subset(dataset, range({len(samples)})) if that is meant."
    )


def spots_of(samples: Samples, most: int = SPOTS) -> list[int]:
    """Choose the smallest sample, the largest, the first, the last and random ones, by size."""
    count, present = len(samples), np.flatnonzero(samples.counts)
    ends = samples.deal(present[[0, -1]], np.zeros(2, np.int64), derive("spots")).tolist()
    random = permuted(np.arange(min(most, count)), count, derive("spots")).tolist()
    spots = np.array([*dict.fromkeys([*ends, 0, count - 1, *random])][:most])
    ascending: list[int] = spots[np.argsort(samples.classes_of(spots), kind="stable")].tolist()
    return ascending


def sizes_at(samples: Samples, spots: list[int]) -> dict[str, list[int]]:
    sizes = samples.sizes[:, samples.classes_of(np.array(spots))]
    return dict(zip(samples.names, sizes.tolist(), strict=True))


def loaded(loader: Any, indices: list[int], use: Callable[[list[Any]], Any]) -> Any:
    """Load these samples of the loader's dataset, and return `use` of them.

    If the loader has workers, a worker loads them: a dataset may open a file at its first load,
    and one that the main process had opened would be shared by all later workers.
    """
    import torch  # only loaders need it, and a sampler works without
    from torch.utils.data import DataLoader

    options: dict[str, Any] = {"generator": torch.Generator()}
    if getattr(loader, "num_workers", 0):
        kept = ("worker_init_fn", "multiprocessing_context", "timeout")
        options |= {"num_workers": 1, **{name: getattr(loader, name) for name in kept}}
    with random_state_kept(loader.dataset):
        (result,) = DataLoader(loader.dataset, batch_sampler=[indices], collate_fn=use, **options)
    return result


def sizes_seen_in(samples: list[Any]) -> list[dict[str, int]]:
    return [seen_sizes(sample) for sample in samples]


def spot_check(samples: Samples, loader: Any) -> None:
    """Load a few samples, and compare them with their sizes."""
    spots, seen = spots_of(samples), None
    with contextlib.suppress(Exception):  # the loader will say so itself, if it fails too
        seen = loaded(loader, spots, sizes_seen_in)
    if seen:
        compare(samples, spots, seen)


class _Mismatch(NamedTuple):
    certain: bool
    words: str


def compare(samples: Samples, spots: list[int], seen: Sequence[dict[str, int]]) -> None:
    """Raise `PlanError` if the sizes are of other samples, and warn if they may be."""
    shared = [name for name in seen[0] if all(name in other for other in seen)]
    real = {name: np.array([sizes[name] for sizes in seen]) for name in shared}
    if "atoms" in real:
        real["nodes"] = real["atoms"]
    stored = samples.sizes[:, samples.classes_of(np.array(spots))]
    judge = functools.partial(_mismatch, spots)
    rows = list(zip(samples.names, stored, samples.sizes, strict=True))
    named = [
        judge(mine, every, {_NAMED[n]: real[_NAMED[n]]})
        for n, mine, every in rows
        if _NAMED.get(n) in real
    ]
    found = next(filter(None, named), None)
    if not named:  # of several sizes, one that matches shows that the order is right
        verdicts = [judge(mine, every, real) for _, mine, every in rows]
        found = verdicts[0] if all(verdicts) else None
    if found and found.certain:
        raise PlanError(
            f"The sizes do not belong to this dataset: {found.words}. They are stale or in another "
            "order. Take them from the dataset itself, after any shuffling or filtering. "
            + TURN_OFF
        )
    if found:
        warnings.warn(
            f"The sizes may not be this dataset's: {found.words}, so batches may exceed the cap. "
            f"Measure the samples as the model gets them. {TURN_OFF}",
            stacklevel=4,
        )


def _mismatch(
    spots: list[int], stored: Ints, every: Ints, real: dict[str, Ints]
) -> _Mismatch | None:
    """Sizes may be in another unit than anything in a sample, or be upper bounds."""
    if any(np.array_equal(stored, sizes) for sizes in real.values()) or not np.ptp(stored):
        return None
    varying = {name: sizes for name, sizes in real.items() if np.ptp(sizes)}
    likeness = {name: _rank_correlation(stored, sizes) for name, sizes in varying.items()}
    related = max(likeness.values(), default=0)
    # Text may be a path or an id, so its length proves nothing.
    larger = {n: s for n, s in varying.items() if (s > stored).any() and not n.endswith(TEXT)}

    def mismatch(name: str, certain: bool) -> _Mismatch:
        at = int((larger[name] - stored).argmax())
        return _Mismatch(
            certain,
            f"sample {spots[at]} has {larger[name][at]} ({name}), but its size is {stored[at]}",
        )

    for name, sizes in larger.items():
        truncated = (stored[sizes > stored] == every.max()).all()
        stale = 2 * np.count_nonzero(sizes == stored) > len(spots) and not truncated
        if stale or (np.isin(sizes, every).all() and related < _SAME_ORDER and not truncated):
            return mismatch(name, certain=True)
    if any(_never_falls(stored, sizes) for sizes in varying.values()):
        return None
    if name := next((name for name in _CERTAIN if name in varying), ""):
        return mismatch(name, certain=False) if name in larger else None
    if related >= _RELATED or len(larger) < len(varying) or not larger:
        return None
    return mismatch(next(iter(larger)), certain=False)


def _never_falls(first: Ints, second: Ints) -> bool:
    return bool((np.diff(second[np.lexsort((second, first))]) >= 0).all())


def _rank_correlation(first: Ints, second: Ints) -> float:
    ranks = [np.searchsorted(np.sort(values), values) for values in (first, second)]
    return float(np.corrcoef(ranks[0], ranks[1])[0, 1])
