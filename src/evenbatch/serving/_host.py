"""The framework that drives the training loop, if there is one: the *host*.

Samplers and loaders call `find_host()` and then one of `Host`'s methods. Lightning and Accelerate
have subclasses in `integrations/`, so nothing here knows either.

A *source* is what a `WeightedLoader` draws its batches from: a plan or a stream. A *pass* is one
iteration over it. A `Cursor` holds a sampler's plan and position.
"""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ..support import running_methods
from ._source import Source

# For each library, the folder in `integrations` whose module `_host` recognises it.
# That has `CALLERS`, the library's modules to look for on the stack, and `host_of`.
_FOLDERS = {
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "accelerate": "accelerate",
}


class Host:
    """What a sampler or a loader tells the framework, and asks of it.

    This class stands for the user's own loop, which needs nothing. A framework overrides what it
    must. `loader` is always a `WeightedLoader`, and `source` is what it draws from.
    """

    owns_the_loop = False  # the framework makes the iterators, and knows which of them trains

    def replicas(self) -> tuple[int, int] | None:
        """Return the number of model replicas and this one's, if the framework knows them."""
        return None

    def check_sharing(self, ranks: int) -> None:
        """Raise `PlanError` if the framework splits batches that we have split among `ranks`."""

    def check_pass(self, cursor: Any) -> None:
        """Raise `PlanError` if the framework cannot use the pass that this `Cursor` begins."""

    def check_wrapped(self, loader: Any) -> None:
        """Raise `PlanError` if the framework would have changed a loader that a `Watch` hides.

        A `Watch` wraps a loader to time it, and the framework then no longer sees a DataLoader.
        """

    def expected_attributes(self) -> Mapping[str, Any]:
        """Return attributes that the framework takes every loader or sampler to have."""
        return {}

    def note_length(self, loader_or_cursor: Any) -> None:
        """React to `len()` of a loader, or of the sampler that has this `Cursor`."""

    def takes_whole_steps(self, loader: Any) -> bool:
        """Return whether steps that differ in their batches must each be handed out as one item."""
        return False

    def iterate(self, loader: Any, source: Source) -> Iterator[Any]:
        """Return the items of the loader's next pass, in the form that the framework needs."""
        return source.pairs()

    def batches_ahead(self, loader: Any) -> int:
        """Return how many batches the framework has fetched, and not yet trained on."""
        return 0

    def load_state(self, loader: Any, source: Source, state: Mapping[str, Any]) -> None:
        """Move the source to a stored position."""
        source.load_state_dict(state)


_OWN_LOOP = Host()


def find_host() -> Host:
    """Return the nearest framework that has a method on the stack.

    Frameworks give a loader no other sign of themselves, and some would lose data in silence.
    """
    folders = dict.fromkeys(_FOLDERS[library] for library in _FOLDERS if library in sys.modules)
    if not folders:
        return _OWN_LOOP
    modules = [importlib.import_module(f"evenbatch.integrations.{name}._host") for name in folders]
    callers = [name for module in modules for name in module.CALLERS]
    for variables in running_methods(*callers):
        for module in modules:
            host: Host | None = module.host_of(variables.get("self"))
            if host:
                return host
    return _OWN_LOOP


class IfHostExpects:
    """A class attribute whose value depends on the framework that reads it.

    A host that lists the name in `expected_attributes` gets its value from there. All other readers
    get `usual`, or an `AttributeError` if none was given. An instance's own value overrides both.
    """

    def __init__(self, *usual: Any) -> None:
        self._usual = usual  # one value or none, since None is a value too

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        expected = find_host().expected_attributes()
        if self._name in expected:
            return expected[self._name]
        if not self._usual:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return self._usual[0]
