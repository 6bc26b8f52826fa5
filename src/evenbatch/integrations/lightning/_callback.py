"""The base class of our callbacks, which is a `Callback` of each installed Lightning."""

import importlib
from typing import TYPE_CHECKING

from ...support import check_version

__all__ = ["Callback"]

# The same code is published under two names, and each Trainer wants its own base class.
_MODULES = {"lightning": "lightning.pytorch", "pytorch-lightning": "pytorch_lightning"}


def _callback_classes() -> tuple[type, ...]:
    """Return `Callback` of each Lightning that is installed and is new enough.

    If there is none, raise `ImportError`: that of an unusable version, if one is installed.
    """
    classes = []
    error = ImportError("This needs Lightning: pip install lightning")
    for package, module_name in _MODULES.items():
        try:
            module = importlib.import_module(module_name)
            check_version(package, module)
            classes.append(module.Callback)
        except ModuleNotFoundError:
            continue
        except ImportError as failure:
            error = failure
    if not classes:
        raise error
    return tuple(classes)


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _callback_classes(), {})
