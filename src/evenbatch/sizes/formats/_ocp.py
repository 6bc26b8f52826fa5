"""Open Catalyst LMDB: pickled graphs under keys from 0."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._format import Structure
from ._lmdb import LmdbFormat, check_count
from ._pickles import Inert, Unpickler, fields_in, tensor_in


class OcpLmdb(LmdbFormat):
    name = "ocp-lmdb"

    def keys(self, path: Path, transaction: Any) -> Sequence[int]:
        length = transaction.get(b"length")
        if length is not None:
            return range(check_count(path, Unpickler(io.BytesIO(length)).load(), transaction))
        return range(transaction.stat()["entries"] - (transaction.get(b"metadata") is not None))

    def atoms_in(self, value: bytes) -> int:
        fields = fields_in(value)
        if isinstance(atoms := fields.get("natoms"), int):
            return atoms
        return int(fields["pos"].arguments[2][0])  # a tensor's third argument is its shape

    def structure_in(self, value: bytes) -> Structure:
        fields = fields_in(value)
        pbc = fields.get("pbc", True)
        pbc = tensor_in(pbc) if isinstance(pbc, Inert) else pbc
        return Structure(tensor_in(fields["pos"]), tensor_in(fields["cell"]), pbc)
