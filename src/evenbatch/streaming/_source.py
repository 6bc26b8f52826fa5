"""Read a user's source so that every pass, worker and rank that should agree sees the same."""

import contextlib
import copy
import itertools
import pickle
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..sizes import random_state_kept
from ..support import PlanError, attributes_of, held_by, replaced
from . import _libraries
from ._libraries import Luck

_TORCH_WORKER = "torch.utils.data._utils.worker"  # the module that holds a worker's info
_ITERATORS = ("builtins", "itertools", "_io", "_csv", "csv", "gzip")  # modules
_SEED_RANGE = 1 << 32
_WRAPPER_DEPTH = 3  # how far down a user's class may keep a count of epochs

Seeds = tuple[int, ...]
"""A number for each global generator: Python's, NumPy's and torch's."""


class Source:
    """An iterable, or a function that gives one.

    Attributes:
        splits_workers: inside a loader worker it gives only that worker's part.
    """

    _stated: bool | None = None  # the user's `splits_workers`
    _is_as_in_0_2 = False

    def __init__(self, given: Any, splits_workers: bool | None) -> None:
        self._is_function = callable(given) and not _is_iterable(given)
        if isinstance(given, (str, bytes, Mapping)) or not (
            self._is_function or _is_iterable(given)
        ):
            raise PlanError(
                f"A {type(given).__name__} is no stream of samples. Pass an iterable of them, such "
                "as one split of a dataset, or a function that returns one."
            )
        self._given, self._opened, self._stated = given, False, splits_workers
        known = _libraries.splits_workers(given)
        self.splits_workers = known if splits_workers is None else splits_workers

    def as_in_0_2(self) -> "Source":
        """Return it as release 0.2 read it, to finish an epoch that was begun under that."""
        if self.is_read_once:  # it must remember that it was opened
            return self
        older = copy.copy(self)
        older._is_as_in_0_2 = True  # noqa: SLF001
        if self._stated is None:
            older.splits_workers = _libraries.split_workers_in_0_2(self._given)
        return older

    def for_a_look(self) -> "Source":
        """Return a source of the same samples, whose reading does not move this one."""
        if self.is_read_once:
            raise PlanError(
                f"The source is a {type(self._given).__name__}, which can be read only once, so a "
                "look at its batches would take samples from training. Pass the function that "
                "makes it instead."
            )
        has_position = _has_state(self._given) or isinstance(self._given, Iterator)
        # Each pass over one of Hugging Face's datasets has its own copy already.
        if has_position and not _libraries.is_hugging_face(self._given):
            return Source(copy.deepcopy(self._given), self._stated)
        return Source(self._given, self._stated)

    @property
    def is_read_once(self) -> bool:
        """As a generator or a file is. A class of the user's may start anew in its `__iter__`."""
        return isinstance(self._given, Iterator) and type(self._given).__module__ in _ITERATORS

    @property
    def splits_ranks(self) -> bool:
        """Whether it is known to give each rank its own part."""
        return _libraries.splits_ranks(self._given)

    @property
    def changes_by_itself(self) -> bool:
        """Whether it is known to give other samples in each pass, without `set_epoch`."""
        return _libraries.changes_by_itself(self._given)

    @property
    def facts(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        return {"the source's seed": _libraries.seeds_before_split(self._given) or None}

    @property
    def why_no_state(self) -> str | None:
        if not _has_state(self._given):
            return "has no state_dict and load_state_dict"
        if _libraries.has_shuffle_buffer(self._given):
            return "has a shuffle buffer, whose samples its state_dict leaves out"
        return None

    def own_epochs(self) -> list[int]:
        """Return the counts of epochs that it keeps, unless it can be told the epoch."""
        if hasattr(self._given, "set_epoch"):
            return []
        return [
            value
            for part in held_by(self._given, _WRAPPER_DEPTH)
            for name, value in attributes_of(part).items()
            if "epoch" in name and type(value) is int
        ]

    def open(self, luck: Luck, state: Any, seeds: Seeds) -> "Reading":
        """From its start, or from a state that it gave."""
        if self._opened and self.is_read_once:
            raise PlanError(
                f"The source is a {type(self._given).__name__}, which can be read only once, and "
                "this is a second pass. Pass the function that makes it instead."
            )
        self._opened = True
        source = self._for_pass(self._given, luck)
        with self.reading(seeds):
            if luck.epoch is not None and hasattr(source, "set_epoch"):
                source.set_epoch(luck.epoch)
            if state is not None:
                source.load_state_dict(copy.deepcopy(state))
            made = source() if self._is_function else source
            # Without epochs, what a function makes must go on drawing by the clock.
            if self._is_function and luck.epoch is not None:
                made = self._for_pass(made, luck)
            samples = iter(made)
        return Reading(self, samples, None if self.why_no_state else source)

    def _for_pass(self, source: Any, luck: Luck) -> Any:
        if self._is_as_in_0_2 and not _libraries.is_hugging_face(source):
            return source
        return _libraries.copy_for_pass(source, luck)

    @contextlib.contextmanager
    def reading(self, seeds: Seeds) -> Iterator[None]:
        """While the source runs, global random numbers come from `seeds`, and not from the process.

        Unless it is known to split itself between workers, it is not told that it is in one.
        """
        worker = None if self.splits_workers else sys.modules.get(_TORCH_WORKER)
        with (
            random_state_kept(),
            replaced(worker, _worker_info=None) if worker else contextlib.nullcontext(),
        ):
            random.seed(seeds[0])
            np.random.seed(seeds[1] % _SEED_RANGE)  # noqa: NPY002
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(seeds[2])
            yield


class Reading:
    """One pass over a source."""

    def __init__(self, source: Source, samples: Iterator[Any], stateful: Any) -> None:
        self._source, self._samples, self._stateful = source, samples, stateful

    def state(self) -> Any:
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())

    def take(self, count: int, seeds: Seeds, first: int = 0, stride: int = 1) -> list[Any]:
        """Of the next `count` samples, every `stride`-th from the `first` on."""
        with self._source.reading(seeds):
            return list(itertools.islice(self._samples, first, count, stride))

    def take_noting(self, count: int, seeds: Seeds, first: int, stride: int, noted: int) -> Any:
        """`take`, and also all of the first `noted` samples, which are at most `count`."""
        with self._source.reading(seeds):
            head = list(itertools.islice(self._samples, noted))
            samples = itertools.chain(head, self._samples if len(head) == noted else ())
            return list(itertools.islice(samples, first, count, stride)), head


class TorchIterable:
    """Counts as torch's `IterableDataset` without importing torch.

    `isinstance` looks up `__class__`, so that is the moment to tell torch, if it is there by then.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if dataset := sys.modules.get("torch.utils.data.dataset"):
            dataset.IterableDataset.register(type(self))
        return type(self)


def global_seeds() -> Seeds:
    """Digests of the global generators. They are equal on ranks where those are seeded alike."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    of_torch = torch.default_generator.initial_seed() if torch else 0
    return *(zlib.crc32(pickle.dumps(state)) for state in states), of_torch


def worker_info() -> Any:
    """torch's, inside a loader worker."""
    module = sys.modules.get(_TORCH_WORKER)
    return module and module.get_worker_info()


def _is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def _has_state(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
