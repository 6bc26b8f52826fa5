"""This release's version, and the oldest frameworks that work with it."""

import re
from types import ModuleType

VERSION = "0.4.0"

# `scripts/test-oldest` tests with exactly these.
OLDEST = {
    "torch": "2.2.0",
    "transformers": "4.49.0",
    "lightning": "2.2.0",
    "pytorch-lightning": "2.2.0",
    "accelerate": "1.0.0",
    "deepspeed": "0.19.0",
}


def is_too_old(name: str, module: ModuleType) -> bool:
    """Return whether the imported `module` is older than `OLDEST` says for `name`."""
    installed = _numbers(getattr(module, "__version__", ""))
    return bool(installed) and installed < _numbers(OLDEST[name])


def check_version(name: str, module: ModuleType) -> None:
    """Raise `ImportError` if the imported `module` is too old."""
    if is_too_old(name, module):
        installed, oldest = module.__version__, OLDEST[name]
        raise ImportError(
            f"evenbatch needs {name} {oldest} or later, and {installed} is installed. "
            f"Upgrade it with: pip install '{name}>={oldest}'"
        )


def _numbers(version: str) -> list[int]:
    """Return a version's major and minor number, such as [2, 4] for "2.4.1+cpu"."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
