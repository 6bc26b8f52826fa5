"""Stepping into a trainer that has no setting for it."""

import contextlib
import importlib
import importlib.metadata
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ._errors import PlanError

TESTED = {
    "mace-torch": "0.3.17",
    "nequip": "0.19.1",
    "metatrain": "2026.4.1",
    "fairchem-core": "2.24.0",
    "trl": "1.20.0",
}
"""`scripts/test-trainers` tests with exactly these."""


def check_trainer(package: str, hooks: Mapping[str, Collection[str]]) -> None:
    """Raise `PlanError` if a hook is missing, and warn of a version that is not tested.

    `hooks` has the arguments that are needed of each function, by "module:name".
    """
    tested = TESTED[package]
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        version = "of an unknown version"
    for path, needed in hooks.items():
        module, _, names = path.partition(":")
        try:
            importlib.import_module(module.partition(".")[0])
        except ModuleNotFoundError as error:
            raise ImportError(f"This needs {package}: pip install {package}=={tested}") from error
        if not _has_hook(module, names, needed):
            arguments = f" with the arguments {sorted(needed)}" if needed else ""
            raise PlanError(
                f"{package} {version} has no {module}.{names}{arguments}. Install "
                f"{package}=={tested}, or upgrade evenbatch."
            )
    if version != tested:
        warnings.warn(
            f"evenbatch is tested with {package} {tested}, and not with {version}.", stacklevel=2
        )


def _has_hook(module: str, names: str, needed: Collection[str]) -> bool:
    try:
        hook: Any = importlib.import_module(module)
        for name in names.split("."):
            hook = getattr(hook, name)
    except (ModuleNotFoundError, AttributeError):
        return False
    return not needed or set(needed) <= inspect.signature(hook).parameters.keys()


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give `owner` these attributes for a while."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
