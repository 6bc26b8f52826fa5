"""`Watch`: what the user iterates in place of a loader.

It passes the loader's items through a `Recorder`, and has `_report` make a report of that.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..planning import Form
from ..serving import find_host
from ..support import PlanError, never_rewound
from ._batches import batches_in, options_of
from ._recorder import Recorder
from ._report import WatchReport, report_of


class Watch:
    """Yields a loader's batches, and measures where the time of training on them goes.

    It changes no batch and no result. It has the loader's length, `set_epoch`, state and other
    attributes. The model has hooks only while a pass is under way.

    >>> model = torch.nn.Linear(4, 1)
    >>> watch = Watch(model, [torch.ones(8, 4)] * 20)
    >>> for batch in watch:
    ...     model(batch).sum().backward()
    >>> watch.report().waiting
    0.0

    Args:
        model: the module that is trained, with or without DDP around it.
        loader: any iterable of batches.
        sizes: a function that gives the sizes of a batch's samples, as a list or a tensor, or as a
            dict of those by name. A `WeightedLoader` needs none; if it has one, that gets the
            batch without its `BatchInfo`.
        process_group: the ranks that wait for each other. By default, all.
    """

    def __new__(cls, model: Any = None, loader: Any = None, *_: Any, **__: Any) -> "Watch":
        """Make a watch that has `__next__` if the loader has, and only then."""
        is_iterator = cls is Watch and isinstance(loader, Iterator)
        return super().__new__(_WatchOfIterator if is_iterator else cls)

    def __init__(
        self,
        model: torch.nn.Module,
        loader: Any,
        *,
        sizes: Callable[[Any], Any] | None = None,
        process_group: Any = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise PlanError(
                f"model must be a torch.nn.Module, not a {type(model).__name__}. "
                "Call Watch(model, loader)."
            )
        if not (sizes is None or callable(sizes)):
            raise PlanError("sizes must be a function, which gives the sizes in one batch.")
        self.loader, self._model, self._group = loader, model, process_group
        self._describe = functools.partial(batches_in, sizes=sizes)
        self._recorder = Recorder()
        # These are real attributes, since a framework's check for a protocol skips `__getattr__`.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(loader, name):
                setattr(self, name, getattr(loader, name))
        # Offer the first `set_epoch` that is found: the loader's, or else that of a sampler of it.
        samplers: Any = [getattr(loader, name, None) for name in ("batch_sampler", "sampler")]
        for owner in (loader, *samplers):
            if hasattr(owner, "set_epoch"):
                self.set_epoch = owner.set_epoch
                break

    def __getattr__(self, name: str) -> Any:
        """Give the loader's attributes, such as `dataset`."""
        # `loader` is missing during unpickling or copying, and looking it up would recurse.
        if name == "loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        """Return True. Without this, Python would ask for the length, which a stream lacks."""
        return True

    def __iter__(self) -> Iterator[Any]:
        """Begin a pass over the loader, and record it."""
        find_host().check_wrapped(self.loader)
        options = options_of(self.loader)
        self._recorder.form = Form.of(options)
        # The loader begins at once, so that it draws its seed when it would without the watch.
        return self._recorder.watched(self._model, never_rewound(iter(self.loader)), self._describe)

    def report(self) -> WatchReport:
        """Return what the last 2,048 batches of each rank show. Call it on every rank.

        Only here do the ranks communicate. All get the same report.
        """
        return report_of(self._recorder, options_of(self.loader), self._group)


class _WatchOfIterator(Watch):
    """A watch of a generator or another iterator, on which a loop may call `next`."""

    _pass: Iterator[Any] | None = None  # the recorded pass that is under way

    def __iter__(self) -> Iterator[Any]:
        self._pass = super().__iter__()
        return self._pass

    def __next__(self) -> Any:
        """Return the next item, and begin to record a pass if none is under way."""
        if self._pass is None:
            items = never_rewound(self.loader)
            self._pass = self._recorder.watched(self._model, items, self._describe)
        try:
            return next(self._pass)
        except StopIteration:
            self._pass = None  # some loaders begin their next epoch by themselves
            raise
