"""NequIP's LMDB: pickled dicts of tensors under keys from 0, beside `__metadata__`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._format import Structure
from ._lmdb import LmdbFormat, check_count, reading
from ._pickles import fields_in, tensor_in

_METADATA = b"__metadata__"


class NequipLmdb(LmdbFormat):
    name = "nequip-lmdb"

    def claims(self, path: Path) -> bool:
        with reading(path) as transaction:
            return transaction.get(_METADATA) is not None

    def keys(self, path: Path, transaction: Any) -> Sequence[int]:
        if (metadata := transaction.get(_METADATA)) is None:  # as older versions wrote it
            return range(transaction.stat()["entries"])
        return range(check_count(path, fields_in(metadata).get("num_frames"), transaction))

    def atoms_in(self, value: bytes) -> int:
        return int(fields_in(value)["pos"].arguments[2][0])  # the third argument is the shape

    def structure_in(self, value: bytes) -> Structure:
        fields = fields_in(value)
        if "cell" not in fields:
            return Structure(tensor_in(fields["pos"]), np.zeros((3, 3)), False)
        return Structure(*(tensor_in(fields[name]) for name in ("pos", "cell", "pbc")))
