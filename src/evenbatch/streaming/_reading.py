"""Read and measure a user's source, so that all passes, workers and ranks that should agree do.

This is a batch's first stage. `_packing` asks for a buffer of samples at a time.

Words used here:

- A *pass* is one iteration over the stream. A *look* is one that only peeks, as
  `next(iter(loader))`.
- A source's *state* is what its own `state_dict` gives.
- A source *splits* workers or ranks if it gives each of them other samples, its *part*.
"""

import contextlib
import copy
import inspect
import itertools
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..calibration import MEMORY, Calibration
from ..planning import Ints
from ..sizes import Measurer
from ..support import (
    PlanError,
    attributes_of,
    check_samples,
    each_sample,
    held_by,
    holds_samples,
    replaced,
)
from . import _libraries
from ._libraries import PassSeed

_TORCH_WORKER = "torch.utils.data._utils.worker"  # the module that holds a worker's info
# The modules whose iterators are known never to start anew.
_ITERATOR_MODULES = ("builtins", "itertools", "_io", "_csv", "csv", "gzip")
_SEED_RANGE = 1 << 32
_WRAPPER_DEPTH = 3  # how far down a user's class may keep a count of epochs
_STATE_DEPTH = 4  # how far down its state_dict may keep its position
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

Seeds = tuple[int, ...]
"""A number for each global generator: Python's, NumPy's and torch's."""


class IterableSource:
    """`Stream`'s argument `source`: an iterable, or a function that gives one.

    Attributes:
        splits_workers: inside a loader worker it gives only that worker's part.
    """

    _stated: bool | None = None  # the user's `splits_workers`
    _is_as_in_0_2 = _gave_samples = _was_a_look = False
    _unfinished_from: Any = None  # the source's own state at the start of a pass that has not ended

    def __init__(self, source: Any, splits_workers: bool | None) -> None:
        self._is_function = callable(source) and not holds_samples(source)
        if not self._is_function:
            check_samples(source)
        self._given = source
        self._opened = False
        self._stated = splits_workers
        known = _libraries.splits_workers(source)
        self.splits_workers = known if splits_workers is None else splits_workers

    def as_in_0_2(self) -> "IterableSource":
        """Return the source as evenbatch 0.2 read it, to finish an epoch that was begun then."""
        if self.is_read_once:  # it must remember that it was opened
            return self
        older = copy.copy(self)
        older._is_as_in_0_2 = True  # noqa: SLF001
        if self._stated is None:
            older.splits_workers = _libraries.split_workers_in_0_2(self._given)
        return older

    def for_a_look(self) -> "IterableSource":
        """Return a source of the same samples, whose reading does not move this one.

        A source that keeps a position is copied. One that can be read only once, or only by all
        ranks together, raises `PlanError`.
        """
        if self.is_read_once:
            raise PlanError(
                f"The source is a {type(self._given).__name__}, which can be read only once, so a "
                "look at its batches would take samples from training. Pass the function that "
                "makes it instead."
            )
        if _libraries.is_mosaic(self._given):
            raise PlanError(
                "All ranks must begin each pass over MosaicML's StreamingDataset together, so it "
                "cannot be looked at during training. Read single samples, as dataset[0]."
            )
        has_position = _has_state(self._given) or isinstance(self._given, Iterator)
        # Each pass over one of Hugging Face's datasets has its own copy already.
        if has_position and not _libraries.is_hugging_face(self._given):
            return IterableSource(copy.deepcopy(self._given), self._stated)
        return IterableSource(self._given, self._stated)

    @property
    def is_read_once(self) -> bool:
        """Whether the source can be read only once, as a generator or a file can.

        An iterator of the user's own class does not count: it may start anew in its `__iter__`.
        """
        return (
            isinstance(self._given, Iterator) and type(self._given).__module__ in _ITERATOR_MODULES
        )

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
        """The properties of the source that must be the same on all ranks, by name."""
        return {"the source's seed": _libraries.seeds_before_split(self._given) or None}

    @property
    def why_no_state(self) -> str | None:
        """Why a restart cannot use the source's own state, to follow "the source"; else None."""
        if not _has_state(self._given):
            return "has no state_dict and load_state_dict that work without being told the position"
        if _libraries.has_shuffle_buffer(self._given):
            return "has a shuffle buffer, whose samples its state_dict leaves out"
        return None

    @property
    def users_source(self) -> Any:
        """What the user passed as `source`."""
        return self._given

    def carried_between_passes(self) -> list[Any]:
        """Return the counts of epochs and the generators' states that the source keeps.

        A source that can be told the epoch needs none of those to last, and gives nothing.
        """
        if hasattr(self._given, "set_epoch") or _libraries.is_mosaic(self._given):
            return []
        carried: list[Any] = []
        for part in held_by(self._given, _WRAPPER_DEPTH):
            for name, value in attributes_of(part).items():
                if "epoch" in name and type(value) is int:
                    carried.append(value)
                # The parts of libraries that we know draw by the stream's epoch.
                elif type(value) in _GENERATORS and not _libraries.is_known(part):
                    carried.append(pickle.dumps(value))
        return carried

    def open(self, pass_seed: PassSeed, state: Any, seeds: Seeds) -> "SourcePass":
        """Begin a pass over the source.

        The source is told the epoch and given the state. It raises `PlanError` for a second pass
        over a source that can be read only once, or that would lose samples which were read ahead.

        Args:
            pass_seed: the epoch, and what a known library's shuffles follow from.
            state: what the source's `state_dict` gave, to go on from there; or None for its start.
            seeds: of the global generators while the source is opened.
        """
        if self._opened and self.is_read_once:
            raise PlanError(
                f"The source is a {type(self._given).__name__}, which can be read only once, and "
                "this is a second pass. Pass the function that makes it instead."
            )
        self._opened = True
        source = self._for_pass(self._given, pass_seed)
        # A copy for this pass has no position from an earlier one.
        if source is self._given and not self.why_no_state:
            self._keep_what_was_read_ahead(pass_seed.epoch, seeds)
        # Give the source its epoch and state, call it if it is a function, and begin to iterate.
        with self.reading(seeds):
            if pass_seed.epoch is not None and hasattr(source, "set_epoch"):
                source.set_epoch(pass_seed.epoch)
            if state is not None:
                source.load_state_dict(copy.deepcopy(state))
            iterable = source() if self._is_function else source
            # If no epoch is set, seeding what the function made would make all passes alike.
            if self._is_function and pass_seed.epoch is not None:
                iterable = self._for_pass(iterable, pass_seed)
            _libraries.tell_epoch(iterable, pass_seed.epoch or 0, self.splits_workers)
            samples = each_sample(iterable)
        stateful = None if self.why_no_state else source
        return SourcePass(self, samples, stateful, _libraries.splits_ranks(iterable))

    def note_end(self) -> None:
        """Remember that the last pass has left nothing that it read unserved."""
        self._unfinished_from = None

    def note_look(self) -> None:
        """Remember that the last pass was left in its first step."""
        self._was_a_look = True

    def _keep_what_was_read_ahead(self, epoch: int | None, seeds: Seeds) -> None:
        """Deal with a source that would go on from where an unfinished pass has left it.

        After a look it is put back. After a longer pass this raises `PlanError`, since it cannot
        be put at the very sample that was served last.
        """
        source = self._given
        was_a_look = self._was_a_look
        self._was_a_look = False
        if self._unfinished_from is not None:  # the last pass was left before its end
            with self.reading(seeds):
                goes_on = _goes_on_from_its_position(source, epoch)
            if goes_on and not was_a_look:
                raise PlanError(
                    "The last pass was left before its end, and the source goes on from its own "
                    "position, so the samples that were read ahead would be lost. Keep one "
                    "iterator, batches = iter(loader), and take each round's batches from that. "
                    "If the loss does no harm, pass `lambda: source` as the source."
                )
            if goes_on:
                source.load_state_dict(self._unfinished_from)
        # Remember where this pass starts, in case it too is left early.
        # A source that sets its position only in `__iter__` has none yet, and needs no care.
        with contextlib.suppress(AttributeError):
            self._unfinished_from = copy.deepcopy(source.state_dict())

    def check_not_used_up(self, first_samples: int) -> None:
        """Raise `PlanError` if a pass begins with no samples, though an earlier one had some."""
        if self._gave_samples and not first_samples:
            raise PlanError(
                "The source gives no samples in this pass, though it did before. If it reads from "
                "a generator or a file that was opened once, let it open that anew in each pass."
            )
        self._gave_samples = first_samples > 0

    def _for_pass(self, source: Any, pass_seed: PassSeed) -> Any:
        """Return what one pass reads: a copy of a known library's source, or else the source."""
        if self._is_as_in_0_2 and not _libraries.is_hugging_face(source):
            return source
        return _libraries.copy_for_pass(source, pass_seed)

    @contextlib.contextmanager
    def reading(self, seeds: Seeds) -> Iterator[None]:
        """Seed the global generators for a block of code in which the source runs.

        Unless the source is known to split itself between workers, it is not told that it is in
        one: torch's `get_worker_info` returns the `_worker_info` that is hidden here.

        The caller puts the process's generators back, once for a whole buffer, as that is slow.
        """
        of_python, of_numpy, of_torch = seeds
        with contextlib.ExitStack() as stack:
            worker_module = sys.modules.get(_TORCH_WORKER)
            if worker_module and not self.splits_workers:
                stack.enter_context(replaced(worker_module, _worker_info=None))
            random.seed(of_python)
            np.random.seed(of_numpy % _SEED_RANGE)  # noqa: NPY002
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(of_torch)
            yield


class SourcePass:
    """One pass over a source.

    Args:
        stateful: the object whose `state_dict` gives the position, or None.

    Attributes:
        splits_ranks: it is known to give only this rank's part.
    """

    def __init__(
        self, source: IterableSource, samples: Iterator[Any], stateful: Any, splits_ranks: bool
    ) -> None:
        self._source, self._samples, self._stateful = source, samples, stateful
        self.splits_ranks = splits_ranks

    def state(self) -> Any:
        """Return a copy of the source's own state, or None if it has none that can be used."""
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())

    def take(self, count: int, seeds: Seeds, first: int = 0, stride: int = 1) -> list[Any]:
        """Read the next `count` samples, and return every `stride`-th from the `first` on."""
        with self._source.reading(seeds):
            return list(itertools.islice(self._samples, first, count, stride))

    def take_with_head(
        self, count: int, seeds: Seeds, first: int, stride: int, head_length: int
    ) -> tuple[list[Any], list[Any]]:
        """Return what `take` would, and also the first `head_length` of the samples read."""
        with self._source.reading(seeds):
            head = list(itertools.islice(self._samples, head_length))
            has_ended = len(head) < head_length  # then it must not be asked again
            samples = itertools.chain(head, () if has_ended else self._samples)
            return list(itertools.islice(samples, first, count, stride)), head


def _goes_on_from_its_position(source: Any, epoch: int | None) -> bool:
    """Return whether a new pass over a source goes on where the last was left.

    It reads the start of one. The source goes on if a count in its state rose, and none fell.
    """
    before = _counts_in(source.state_dict())
    if epoch is not None and hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    list(itertools.islice(each_sample(source), 2))  # it may count a sample only at the next
    pairs = list(zip(before, _counts_in(source.state_dict()), strict=False))
    # A count that stood at 0 or 1 shows nothing: a fresh start could pass it in two samples.
    one_rose = any(now > then > 1 for then, now in pairs)
    return one_rose and all(now >= then for then, now in pairs)


def _counts_in(state: Any) -> list[int]:
    """Return the whole numbers in a source's state."""
    return [value for value in held_by(state, _STATE_DEPTH) if type(value) is int]


class TorchIterable:
    """Counts as torch's `IterableDataset` without importing torch.

    `isinstance` looks up `__class__`, so that is the moment to tell torch, if it is there by then.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if dataset := sys.modules.get("torch.utils.data.dataset"):
            dataset.IterableDataset.register(type(self))
        return type(self)


class StandsForSource(TorchIterable):
    """A dataset of ours which, in a loader worker, passes public attributes on to the source.

    A `worker_init_fn` sets up `get_worker_info().dataset`, and means the user's source by that.
    """

    def _users_source(self) -> Any:
        """Return the user's source, which gets the attributes."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self._is_workers_dataset():
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._users_source(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in vars(self) or not self._is_workers_dataset():
            super().__setattr__(name, value)
        else:
            setattr(self._users_source(), name, value)

    def _is_workers_dataset(self) -> bool:
        """Return whether this process is a loader worker, and this object is its dataset."""
        info = worker_info()
        return bool(info) and info.dataset is self


def global_seeds() -> Seeds:
    """Return digests of the global generators, which are equal on ranks that seeded alike."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    of_torch = torch.default_generator.initial_seed() if torch else 0
    return *(zlib.crc32(pickle.dumps(state)) for state in states), of_torch


def worker_info() -> Any:
    """Return torch's `WorkerInfo` inside a loader worker, and else None. It imports no torch."""
    module = sys.modules.get(_TORCH_WORKER)
    return module.get_worker_info() if module else None


def _has_state(source: Any) -> bool:
    """Return whether a source can store and load its own position.

    litData's and Mosaic's cannot: their `state_dict` takes the position as an argument.
    """
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    try:
        inspect.signature(source.state_dict).bind()
    except TypeError:
        return False
    except ValueError:  # it is compiled, and shows no signature
        pass
    return True


class BufferMeasurer(Measurer):
    """Measures the samples of a stream.

    Args:
        place_of: says where the source has the sample of an index.
    """

    def __init__(
        self,
        measure: Callable[[Any], Any],
        calibration: Calibration | None,
        place_of: Callable[[int], str],
    ) -> None:
        super().__init__(measure, lambda index: f"The sample at {place_of(index)}")
        self._calibration = calibration

    @property
    def all_names(self) -> tuple[str, ...]:
        """The names of the table's rows. With a calibration, the last is the predicted memory."""
        return (*self.names, MEMORY) if self._calibration and self.names else self.names

    def sizes_of(self, samples: list[Any], indices: Any) -> Ints:
        """Return a table with a row for each size, and a column for each of these samples.

        `indices` serve to name a sample in an error.
        """
        if not samples:
            return np.empty((len(self.all_names), 0), np.int64)
        table = self.table_of(samples, indices[: len(samples)])
        if self._calibration is None:
            return table
        memory = self._calibration.sizes(dict(zip(self.names, table, strict=True)))[MEMORY]
        return np.vstack([table, memory])
