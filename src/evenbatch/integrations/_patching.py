"""The one way to step into another library, where it has no hook for what we need.

`replaced` and `wrapped` change an attribute at once, and return what undoes that: use them in a
`with` statement, or call `close` later. `install_hooks` checks a trainer's version, and wraps its
functions for the rest of the process.

Throughout the integrations, `stock` is the library's own function that a wrapper stands in for.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from ..support import PlanError, replaced

__all__ = [
    "TESTED",
    "Hook",
    "Stock",
    "check_trainer",
    "install_hooks",
    "nothing",
    "replaced",
    "unweighted",
    "wrapped",
]

TESTED = {
    "mace-torch": "0.3.17",
    "nequip": "0.19.1",
    "metatrain": "2026.4.1",
    "fairchem-core": "2.24.0",
    "trl": "1.20.0",
}
"""The version of each trainer that `scripts/test-trainers` tests with."""

Stock = Callable[..., Any]
"""A library's own function, which a wrapper gets as its first argument."""

_installed: dict[str, contextlib.ExitStack] = {}  # for each package, what undoes its hooks


class Hook(NamedTuple):
    """A function of another library that we rely on.

    Attributes:
        path: such as "package.module:Class.method".
        arguments: the names of the arguments that it must have.
        wrapper: runs in its place, and gets the stock function before its arguments. Without one,
            we only check that the function is there.
    """

    path: str
    arguments: Collection[str] = ()
    wrapper: Callable[..., Any] | None = None


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.ExitStack:
    """Let `owner.name(...)` call `wrapper(stock, ...)`, until the result is closed.

    A module's function is also replaced in the modules of its package that imported it by name.
    """
    stock = getattr(owner, name)
    if not isinstance(owner, (type, types.ModuleType)):
        # An instance may be pickled with its attributes. A partial can be, and a closure cannot.
        return replaced(owner, **{name: functools.partial(wrapper, stock)})

    @functools.wraps(stock)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(stock, *arguments, **options)

    undo = replaced(owner, **{name: call})
    if isinstance(owner, types.ModuleType):
        package = owner.__name__.partition(".")[0]
        for path, module in list(sys.modules.items()):
            if path.partition(".")[0] == package and vars(module).get(name) is stock:
                undo.enter_context(replaced(module, **{name: call}))
    return undo


def install_hooks(package: str, hooks: Collection[Hook]) -> None:
    """Wrap a trainer's functions for the rest of the process, after checking that it has them.

    The wrappers of an earlier call for the same package are removed first.
    """
    check_trainer(package, hooks)
    if package in _installed:
        _installed[package].close()
    undo = _installed[package] = contextlib.ExitStack()
    for hook in hooks:
        if hook.wrapper:
            undo.enter_context(wrapped(*_owner_and_name(hook.path), hook.wrapper))


def check_trainer(package: str, hooks: Iterable[Hook]) -> None:
    """Check that an installed trainer has the functions that we rely on.

    Raise `ImportError` if it is not installed, and `PlanError` if it lacks one of them. Warn of a
    version that is not tested.
    """
    tested, version = TESTED[package], _version_of(package)
    for hook in hooks:
        module = hook.path.partition(":")[0]
        top_package = module.partition(".")[0]
        try:
            importlib.import_module(top_package)
        except ModuleNotFoundError as error:
            raise ImportError(f"This needs {package}: pip install {package}=={tested}") from error
        if not _exists(hook):
            arguments = f" with the arguments {sorted(hook.arguments)}" if hook.arguments else ""
            raise PlanError(
                f"{package} {version} has no {hook.path.replace(':', '.')}{arguments}. Install "
                f"{package}=={tested}, or upgrade evenbatch."
            )
    if version != tested:
        warnings.warn(
            f"evenbatch is tested with {package} {tested}, and not with {version}.", stacklevel=2
        )


def unweighted(package: str, cause: str, way_past: str) -> PlanError:
    """Return the error for a trainer that has trained without our loss weights.

    That a wrapped function exists does not show that it is called. So each integration checks, as
    it trains, that the weights have reached the loss.

    Args:
        cause: which of the wrapped functions the trainer has not called.
        way_past: a sentence that tells the user how to train all the same.
    """
    tested, version = TESTED[package], _version_of(package)
    if version != tested:
        way_past += f" Or install {package}=={tested}, which is tested: this is {version}."
    return PlanError(
        f"evenbatch's loss weights do not reach {package}'s loss: {cause}. Without them, batches "
        f"of different sizes give a wrong gradient, and fillers are trained on. {way_past}"
    )


def _version_of(package: str) -> str:
    """Return a package's installed version, as it is to stand in a message."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown version"


def nothing(*_: Any, **__: Any) -> None:
    """Do nothing, in the place of a method that must not run."""


def _exists(hook: Hook) -> bool:
    """Return whether the hook's function is there, and takes the arguments that we need."""
    try:
        function = getattr(*_owner_and_name(hook.path))
    except (ModuleNotFoundError, AttributeError):
        return False
    return not hook.arguments or set(hook.arguments) <= set(inspect.signature(function).parameters)


def _owner_and_name(path: str) -> tuple[Any, str]:
    """Return the module or class that holds the function at a `Hook.path`, and its name there."""
    module, _, names = path.partition(":")
    *classes, name = names.split(".")
    return functools.reduce(getattr, classes, importlib.import_module(module)), name
