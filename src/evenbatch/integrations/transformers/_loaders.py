"""Loaders for the Trainer, which can also give a few samples to try the loss on."""

import collections
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...loader import WeightedLoader, source_of
from ...planning import PLAIN, Options
from ...sampler import cursor_of
from ...serving import spot_check
from ...streaming import StreamedSource
from ...support import gathered
from ._reduction import Trial, trials_of

Collate = Callable[[list[Any]], Any]

_CANDIDATES = 64  # samples whose sizes are looked at
_TRIED = 5  # of those


class Tried(NamedTuple):
    """Batches of a few samples, and those samples' sizes by name. All ranks have the same."""

    trials: list[Trial]
    sizes: dict[str, list[int]]


class TrainerLoader(WeightedLoader):
    """A `WeightedLoader` whose collate function is known."""

    collate_fn: Collate

    def tried(self, collate: Collate) -> Tried:
        """Collate a few samples for the trials of the loss. All ranks must call this."""
        raise NotImplementedError


class PlanLoader(TrainerLoader):
    """Of a dataset with an index.

    Attributes:
        mixes: the collate function may get any two samples of one group of the plan.
    """

    mixes = True

    def tried(self, collate: Collate) -> Tried:
        problem = cursor_of(self.batch_sampler).plan.problem
        spots = np.array(spot_check.spots_of(problem.samples, _CANDIDATES))
        groups, sources = problem.grouping.groups, problem.grouping.sources
        kinds = np.zeros(len(spots)) if groups is None else groups[spots]
        if problem.options.one_source_per_batch and sources is not None:
            kinds = np.searchsorted(np.cumsum(sources), spots, side="right")
        ((commonest, _),) = collections.Counter(kinds.tolist()).most_common(1)
        spots = spots[kinds == commonest] if self.mixes else spots[:1]
        chosen = _chosen(spot_check.sizes_at(problem.samples, spots.tolist()), problem.options)
        indices = spots[chosen].tolist()
        trials = spot_check.loaded(
            self.loader, indices, functools.partial(trials_of, collate=collate)
        )
        return Tried(trials, spot_check.sizes_at(problem.samples, indices))


class FirstSamples:
    """Stands in for a stream's measure and collate function, and keeps its first few samples.

    A stream may be readable only once, and only in a loader worker. So those samples travel with
    the first batches.

    Attributes:
        options: the stream's, once it exists.
        carriers: how many more batches bring the samples. Any of those may be served first.
    """

    options: Options
    carriers = 0

    def __init__(self, measure: Callable[[Any], Any], collate: Collate) -> None:
        self._measure, self._collate = measure, collate
        self._kept: list[tuple[Any, Any]] = []

    def measure(self, sample: Any) -> Any:
        """Measure a sample, and keep it if it is among the first."""
        sizes = self._measure(sample)
        if len(self._kept) < _CANDIDATES and self.carriers > 0:
            self._kept.append((copy.copy(sample), sizes))  # some collators edit their samples
        return sizes

    def collate(self, samples: list[Any]) -> tuple[Any, Any]:
        """Return the batch, and for an early one also the chosen samples with their sizes."""
        self.carriers -= 1
        if self.carriers < 0 or not self._kept:
            return self._collate(samples), None
        return self._collate(samples), self._chosen_of(self._kept)

    def chosen_of(self, samples: list[Any]) -> Any:
        """Return a few of these samples with their sizes, or None if there are none."""
        return (
            self._chosen_of([(each, self._measure(each)) for each in samples]) if samples else None
        )

    def _chosen_of(self, kept: list[tuple[Any, Any]]) -> tuple[list[Any], dict[str, list[int]]]:
        named = [s if isinstance(s, Mapping) else {PLAIN: s} for _, s in kept]
        sizes = {name: [int(each[name]) for each in named] for name in named[0]}
        chosen = _chosen(sizes, self.options)
        by_name = {name: [column[at] for at in chosen] for name, column in sizes.items()}
        return [kept[at][0] for at in chosen], by_name


class StreamLoader(TrainerLoader):
    """Of a stream whose measure and collate function are those of a `FirstSamples`."""

    first: FirstSamples
    _first_samples: Any = None

    def __iter__(self) -> Iterator[Any]:
        for (batch, first_samples), info in source_of(self).pairs():
            self._first_samples = self._first_samples or first_samples
            yield batch, info

    def tried(self, collate: Collate) -> Tried:
        source = source_of(self)
        assert isinstance(source, StreamedSource)
        # Under a fixed count, the workers that collate are not those that measure.
        own = self._first_samples or self.first.chosen_of(source.samples_nearby(_CANDIDATES))
        samples, sizes = next(filter(None, gathered(own, None)))
        return Tried(trials_of(samples, collate), sizes)


def _chosen(sizes: Mapping[str, list[int]], options: Options) -> list[int]:
    """Choose samples from small to large, of which any two keep the caps together.

    Only samples of different sizes show what a loss is a mean over. If no two such fit, the
    smallest two are taken all the same: a trial keeps no gradients, and so needs little memory.
    """
    multiple = options.pad_to_multiple_of
    caps = {name: cap for name, cap in (options.max_total or {}).items() if name in sizes}
    columns = {name: -(-np.array(sizes[name]) // multiple) * multiple for name in caps}
    first = np.array(next(iter(sizes.values())))
    shares = np.max([0 * first, *(columns[name] / cap for name, cap in caps.items())], axis=0)
    order = np.lexsort((first, shares))
    first_larger = int(np.argmax(first[order] != first[order[0]]))
    order = order[: max(int((shares <= 0.5).sum()), first_larger + 1, 2)]
    spread: list[int] = order[np.unique(np.linspace(0, len(order) - 1, _TRIED, dtype=int))].tolist()
    return spread
