"""Planning warns that fillers need loss weights. An integration applies those, so it is quiet."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def without_filler_warnings() -> Iterator[None]:
    """Leave out the warnings whose advice is to multiply the loss by the weights."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fillers.*Multiply the loss by")
        yield
